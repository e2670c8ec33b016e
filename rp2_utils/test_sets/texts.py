"""Reading the texts of one file of a test set."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from rp2_utils.errors import UsageError

MAX_TEXT_BYTES = 64 << 20
_ARROW_KINDS = (".arrow", ".arrows", ".feather", ".ipc")
KINDS = (".jsonl", ".ndjson", ".json", ".parquet", *_ARROW_KINDS, ".csv", ".tsv", ".txt")
_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pa.input_stream(path, compression="zstd"),
}
_UNREADABLE = (
    *(OSError, EOFError, zlib.error, lzma.LZMAError),
    *(csv.Error, pa.ArrowException, RecursionError),
)
_DELIMITERS = ",;\t"
_ROWS_TO_JUDGE_BY = 100
# A cell with this many words is a text, and no column's name.
_WORDS_OF_A_TEXT = 8
# A table's row: the number of the line on which it starts, and its cells.
Row = tuple[int, list[str]]


def kind_of(path: Path) -> str:
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in _DECOMPRESSORS else name).suffix


class TextFile:
    """One file of a test set, of any kind.

    With `fields`, only the strings at or under a key of that name or dotted path count.
    """

    def __init__(self, path: Path, fields: Collection[str]) -> None:
        self.path, self._fields = path, fields
        self.fields_found: set[str] = set()
        self._kind = kind_of(path)
        self.has_fields = self._kind != ".txt"

    def texts(self) -> Iterator[str]:
        if self._kind not in KINDS:
            raise self._refusal(f"its name does not end in one of {', '.join(KINDS)}. Rename it")
        try:
            for record in self._records():
                yield from self._strings(record, "", not (self._fields and self.has_fields))
        except UnicodeDecodeError:
            raise self._refusal("it is not UTF-8 text. Save it as UTF-8") from None
        except _UNREADABLE as error:
            raise self._refusal(f"{error}. Check the file") from None

    def _refusal(self, text: str) -> UsageError:
        return UsageError(f"decontaminate: {self.path}: {text}.")

    def _strings(self, value: Any, place: str, counts: bool) -> Iterator[str]:
        if isinstance(value, str) and counts:
            # A lone surrogate becomes U+FFFD, as it does in the corpus.
            yield value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        elif isinstance(value, dict):
            for key, item in value.items():
                inner = f"{place}.{key.strip().lower()}"
                named = {name for name in self._fields if inner.endswith(f".{name}")}
                self.fields_found |= named
                yield from self._strings(item, inner, counts or bool(named))
        elif isinstance(value, list | tuple):
            for item in value:
                yield from self._strings(item, place, counts)

    def _open(self) -> IO[str]:
        return io.TextIOWrapper(self._open_bytes(), encoding="utf-8-sig", newline="")

    def _open_bytes(self) -> Any:
        decompress = _DECOMPRESSORS.get(self.path.suffix.lower())
        return decompress(self.path) if decompress else self.path.open("rb")

    def _batches(self) -> Iterator[pa.RecordBatch]:
        with self.path.open("rb") as file:
            # pandas users name a file x.parquet.gz if it is compressed inside.
            is_plain = file.read(4) == b"PAR1" or self.path.suffix.lower() not in _DECOMPRESSORS
        with self.path.open("rb") if is_plain else self._open_bytes() as file:
            source = file if is_plain else io.BytesIO(file.read())
            is_arrow_file = source.read(6) == b"ARROW1"
            source.seek(0)
            if self._kind == ".parquet":
                yield from pq.ParquetFile(source).iter_batches(1024)
            elif is_arrow_file:
                reader = pa.ipc.open_file(source)
                yield from map(reader.get_batch, range(reader.num_record_batches))
            else:  # the stream format, which `datasets` writes
                yield from pa.ipc.open_stream(source)

    def _lines(self) -> Iterator[str]:
        with self._open() as file:
            while line := file.readline(MAX_TEXT_BYTES + 1):
                if len(line) > MAX_TEXT_BYTES:
                    raise self._refusal(f"a line is over {MAX_TEXT_BYTES >> 20} MiB. Split it")
                yield line

    def _records(self) -> Iterator[Any]:
        if self._kind in (".parquet", *_ARROW_KINDS):
            for batch in self._batches():
                yield from batch.to_pylist()
        elif self._kind in (".csv", ".tsv"):
            csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_BYTES))
            yield from self._table_records()
        elif self._kind == ".txt":
            yield from self._lines()
        else:
            yield from self._json_records()

    def _json_records(self) -> Iterator[Any]:
        lines = (pair for pair in enumerate(self._lines(), 1) if pair[1].strip())
        for place, (number, line) in enumerate(lines):
            try:
                yield json.loads(line)
            except ValueError as error:
                if place or self._kind != ".json":
                    raise self._refusal(f"line {number} is not JSON ({error}). Mend it") from None
                break
        else:
            return
        try:  # it is not JSON lines, so it may be one value over many lines
            yield json.loads("".join(self._lines()))
        except ValueError as error:
            raise self._refusal(f"it is not JSON ({error}). Mend it") from None

    def _table_records(self) -> Iterator[Any]:
        rows = self._tsv_rows() if self._kind == ".tsv" else self._csv_rows(self._delimiter())
        if self._fields:
            yield from self._named_cells(row for row in rows if any(row[1]))
        else:  # the first row counts too, since it may not be a header
            yield from (row for _, row in rows)

    def _named_cells(self, rows: Iterator[Row]) -> Iterator[list[dict[str, str]]]:
        first, header = self._header(rows)
        unread = [column for column, name in enumerate(header) if name not in self._fields]
        # The unread columns in which a later row names a field, each with that row's line.
        renamed: dict[int, int] = {}
        for line, row in rows:
            if any(map(str.strip, row[len(header) :])):
                raise self._refusal(_why_too_wide(line, row, first, header))
            for column in (column for column in unread if column < len(row)):
                if column in renamed and _is_text(row[column]):
                    raise self._refusal(_why_two_headers(first, renamed[column]))
                if _name(row[column]) in self._fields and not any(map(_is_text, row)):
                    renamed.setdefault(column, line)
            yield [{name: cell} for name, cell in zip(header, row, strict=False)]

    def _header(self, rows: Iterator[Row]) -> Row:
        """Take the rows up to the first that names a field. Those above it must be titles."""
        fullest = fullest_line = 0
        for line, row in rows:
            names, filled = list(map(_name, row)), sum(bool(cell.strip()) for cell in row)
            if any(name in self._fields for name in names):
                if fullest >= filled > 1:
                    raise self._refusal(_why_no_title(fullest_line, line))
                return line, names
            if filled > fullest and any(map(_is_text, row)):
                fullest, fullest_line = filled, line
        return 0, []

    def _quoted_rows(self, delimiter: str) -> Iterator[tuple[int, list[str], list[str]]]:
        """Each row's first line number, its cells if quotes enclose cells, and its lines."""
        taken, first = list[str](), 1

        def lines() -> Iterator[str]:
            # The extra line makes a quote left open on the last line span two, so it is checked.
            for line in chain(self._lines(), ["\n"]):
                taken.append(line)
                yield line

        for row in csv.reader(lines(), delimiter=delimiter):
            yield first, row, taken.copy()
            first += len(taken)
            taken.clear()

    def _csv_rows(self, delimiter: str) -> Iterator[Row]:
        for first, row, lines in self._quoted_rows(delimiter):
            # A stray quote within one line swallows no row, and is let pass.
            if len(lines) > 1 and not _is_well_quoted(lines, delimiter):
                raise self._refusal(_why_badly_quoted(first, lines, delimiter))
            yield first, row

    def _delimiter(self) -> str:
        """The delimiter that cuts the most rows into the same number of cells.

        Any but the comma must cut at least half of the rows, since a text may have semicolons.
        """
        scores = {}
        for delimiter in _DELIMITERS:
            rows = filter(None, csv.reader(self._lines(), delimiter=delimiter))
            widths = Counter(map(len, islice(rows, _ROWS_TO_JUDGE_BY)))
            uncut = widths.pop(1, 0)
            if delimiter == "," or widths.total() >= uncut:
                scores[delimiter] = max(widths.values(), default=0)
        return max(scores, key=scores.__getitem__)

    def _tsv_rows(self) -> Iterator[Row]:
        if self._quotes_enclose_cells():
            return self._csv_rows("\t")
        return enumerate(csv.reader(self._lines(), delimiter="\t", quoting=csv.QUOTE_NONE), 1)

    def _quotes_enclose_cells(self) -> bool:
        """Spreadsheets quote a cell with a tab or a line break, but other writers quote nothing.

        Where that matters, the reading is the one that gives all rows the same number of cells.
        """
        plain, quoted, pair_up, first_in_doubt = set[int](), set[int](), True, 0
        for first, row, lines in self._quoted_rows("\t"):
            pair_up = pair_up and _is_well_quoted(lines, "\t")
            widths = [line.count("\t") + 1 for line in lines if line.strip()]
            if widths and (len(lines) > 1 or widths != [len(row)]):
                first_in_doubt = first_in_doubt or first
            elif widths in ([], [1]):  # an empty row, a title or a note tells nothing
                continue
            plain.update(widths)
            quoted.add(len(row))
        if not first_in_doubt:  # the cells are the same either way, but for their quotes
            return pair_up and not quoted
        # If pairs of quotes change the width of every row, even lines are no evidence.
        if _is_even(plain) and (plain <= quoted or not pair_up):
            return False
        if pair_up and (_is_even(plain) or not _is_even(quoted)):
            raise self._refusal(_why_quotes_in_doubt(first_in_doubt))
        return _is_even(quoted)


def _name(cell: str) -> str:
    return cell.strip().strip('"').lower()


def _is_text(cell: str) -> bool:
    return len(cell.split()) >= _WORDS_OF_A_TEXT


def _is_even(widths: set[int]) -> bool:
    """A single column is no evidence, since it is even however its lines are joined."""
    return len(widths) == 1 and widths != {1}


def _is_well_quoted(lines: list[str], delimiter: str) -> bool:
    try:
        next(csv.reader(lines, delimiter=delimiter, strict=True))
    except csv.Error:
        return False
    return True


def _why_badly_quoted(first: int, lines: list[str], delimiter: str) -> str:
    trimmed = [re.sub(f'" +(?=[{delimiter}\r\n]|$)', '"', line) for line in lines]
    if _is_well_quoted(trimmed, delimiter):
        return f"the row on line {first} has a space after a closing quote. Remove the space"
    return (
        f"the row on line {first} opens a quote that is not closed at the end of its cell. Close "
        'it, and write a quote inside a cell as ""'
    )


def _why_quotes_in_doubt(line: int) -> str:
    return (
        f"the row on line {line} has quotes around a tab or a line break, and the number of cells "
        "does not tell whether they enclose one cell. If they do, save the table as CSV. If they "
        "are part of the texts, remove them, since matching ignores quotes"
    )


def _why_two_headers(first: int, second: int) -> str:
    return (
        f"lines {first} and {second} both look like the header, and name a field in different "
        f"columns. If line {first} is a title, remove it. If line {second} starts another table, "
        "give that its own file. If it is data, reword its cell that names the field"
    )


def _why_no_title(line: int, header: int) -> str:
    return (
        f"line {line} has a text, and stands above line {header}, the first that names a field. "
        "If it is a title, remove it. If it is data, put a header that names the field above it"
    )


def _why_too_wide(line: int, row: list[str], first: int, header: list[str]) -> str:
    if any(re.match(' +"[^"]*$', cell) for cell in row):
        return (
            f"line {line} has a space before an opening quote, so the quote counts as text and "
            "its cell is cut at the separator. Remove the space"
        )
    return (
        f"line {line} has {len(row)} cells and the header on line {first} has {len(header)}, so "
        f"its fields cannot be told apart. If line {first} is a title, remove it. If not, put a "
        "cell that holds the separator in double quotes"
    )
