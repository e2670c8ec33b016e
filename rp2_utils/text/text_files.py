"""The texts in the files that a user decontaminates against."""

import csv
import gzip
import json
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from rp2_utils.errors import UsageError

MAX_TEXT_BYTES = 64 << 20
_KINDS = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt")
_DELIMITERS = ",;\t"
_ROWS_TO_JUDGE_BY = 100


class TextFile:
    """With `fields`, only the strings at or under a key of that name or dotted path count."""

    def __init__(self, path: Path, fields: Collection[str]) -> None:
        self.path, self._fields = path, fields
        self.fields_found: set[str] = set()
        self._kind = Path(path.name.lower().removesuffix(".gz")).suffix
        self.has_fields = self._kind != ".txt"

    def texts(self) -> Iterator[str]:
        if self._kind not in _KINDS:
            raise self._refusal(f"its name does not end in one of {', '.join(_KINDS)}. Rename it")
        try:
            for record in self._records():
                yield from self._strings(record, "", not (self._fields and self.has_fields))
        except UnicodeDecodeError:
            raise self._refusal("it is not UTF-8 text. Save it as UTF-8") from None
        except (OSError, EOFError, csv.Error, pa.ArrowException, RecursionError) as error:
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
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        file: IO[str] = opener(self.path, "rt", encoding="utf-8-sig", newline="")
        return file

    def _lines(self) -> Iterator[str]:
        with self._open() as file:
            while line := file.readline(MAX_TEXT_BYTES + 1):
                if len(line) > MAX_TEXT_BYTES:
                    raise self._refusal(f"a line is over {MAX_TEXT_BYTES >> 20} MiB. Split it")
                yield line

    def _records(self) -> Iterator[Any]:
        if self._kind == ".parquet":
            for batch in pq.ParquetFile(self.path).iter_batches(1024):
                yield from batch.to_pylist()
        elif self._kind in (".csv", ".tsv"):
            yield from self._table_rows()
        elif self._kind == ".txt":
            yield from self._lines()
        else:
            yield from self._json_records()

    def _json_records(self) -> Iterator[Any]:
        for number, line in enumerate(self._lines(), 1):
            try:
                yield json.loads(line) if line.strip() else None
            except ValueError as error:
                if number > 1 or self._kind != ".json":
                    raise self._refusal(f"line {number} is not JSON ({error}). Mend it") from None
                break
        else:
            return
        try:  # one value over many lines
            yield json.loads("".join(self._lines()))
        except ValueError as error:
            raise self._refusal(f"it is not JSON ({error}). Mend it") from None

    def _table_rows(self) -> Iterator[Any]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_BYTES))
        delimiter = "\t" if self._kind == ".tsv" else max(_DELIMITERS, key=self._regularity)
        rows = csv.reader(self._lines(), delimiter=delimiter)
        if not self._fields:  # the header too, since there may be none
            yield from rows
            return
        # A title may come before the header.
        header = next(
            (row for row in rows if {c.strip().lower() for c in row} & set(self._fields)), []
        )
        yield from ([{name: cell} for name, cell in zip(header, row, strict=False)] for row in rows)

    def _regularity(self, delimiter: str) -> int:
        """How many of the first rows this delimiter cuts into the same number of cells."""
        rows = islice(csv.reader(self._lines(), delimiter=delimiter), _ROWS_TO_JUDGE_BY)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return max(widths.values(), default=0)
