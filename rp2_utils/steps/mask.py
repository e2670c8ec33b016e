"""`mask`: replace e-mail addresses and public IP addresses by placeholders, in every string.

The text is edited at once, and its addresses are counted. Any other column is masked when it is
read, so one that a later step adds is covered too, and one that no one reads costs nothing.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import REAL_URL, TEXT
from rp2_utils.corpus.shard import Shard
from rp2_utils.read import arrays
from rp2_utils.read.rows import MASK_LABEL, Rows, Tally
from rp2_utils.read.signals import WHOLE
from rp2_utils.read.step import Step, step_of
from rp2_utils.steps.mask_patterns import EMAIL, marks_in, without_addresses
from rp2_utils.steps.recipe import MASK
from rp2_utils.stored.settings import Settings

# Raising this refuses checkpoints. A change of the patterns keeps the same rows, so it belongs in
# stored/migrations.py instead.
_VERSION = 1
# Other code relies on these as they are.
_NEVER_MASKED = ("doc_id", "digest", "cc_segment", WHOLE, REAL_URL)
# The columns, and the fields of `meta`, that lists judge by their host.
_WITH_HOST = ("url", "source_domain")
_USER = re.compile(r"^((?:[a-zA-Z][\w+.-]*+:)?//|)[^/?#@]++@")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')


def is_maskable(name: str, kind: pa.DataType) -> bool:
    """Whether a column of this name and type can hold an address."""
    item = kind.value_type if pa.types.is_list(kind) else kind
    return item == pa.string() and name not in _NEVER_MASKED


@dataclass(frozen=True)
class MaskAddresses(Step):
    kinds: tuple[str, ...]

    @property
    def label(self) -> str:
        return MASK_LABEL

    @property
    def changes_text(self) -> bool:
        return True

    @property
    def reasons(self) -> Sequence[str]:
        return (MASK,)

    def needs(self, shard: Shard) -> Collection[str]:
        return ()  # it masks whatever is read, so an export without the text will do

    def identity(self, languages: Collection[str]) -> Settings:
        return Settings.of(mask=[_VERSION, *self.kinds])

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        if rows.has_text:
            counts, changes = tally.details["masked"], {}
            for place, text, marks in self._candidates(rows.column(TEXT)):
                if (masked := self._of_lines(text, marks, counts)) != text:
                    changes[place] = masked
            rows = tally.edit(MASK, rows, changes)
        return self.cover(rows)

    def cover(self, rows: Rows) -> Rows:
        """The rows with every column masked, except for the text."""
        return replace(rows, mask=self._of_column)

    def of_string(self, value: str) -> str:
        lines = value.split("\n")
        return "\n".join(without_addresses(line, self.kinds, Counter()) for line in lines)

    def changed_in(self, strings: pa.Array) -> Iterator[str]:
        """The masked form of each string that holds an address."""
        for _, value, _ in self._candidates(strings):
            if (masked := self._of_url(value.decode())) != value.decode():
                yield masked

    def _of_url(self, url: str) -> str:
        """In bob@example.org/a the user alone is masked, so that a list can still name the host."""
        return self.of_string(_USER.sub(rf"\1{EMAIL}@", url) if "emails" in self.kinds else url)

    def _of_column(self, name: str, column: pa.Array) -> pa.Array:
        if name == TEXT or not is_maskable(name, column.type):
            return column
        if pa.types.is_list(column.type):
            items = self._of_column(name, column.values)
            offsets = arrays.as_numpy(column.offsets, np.int32)
            return arrays.lists(items, offsets, arrays.is_valid(column))
        changes = {}
        for place, value, marks in self._candidates(column):
            if _is_json(value):
                changes[place] = self._of_json(value.decode(), is_meta=name == "meta")
            elif name in _WITH_HOST:
                changes[place] = self._of_url(value.decode()).encode()
            else:
                changes[place] = self._of_lines(value, marks, Counter())
        if not changes:
            return column
        data, offsets = arrays.bytes_of(arrays.replaced(column, changes))
        return arrays.utf8(data, offsets, arrays.is_valid(column))

    def _of_json(self, value: str, is_meta: bool) -> bytes:
        """Each string is masked by itself, so that no address takes in part of an escape."""

        def masked(literal: re.Match[str]) -> str:
            if is_meta and value.endswith('"digest":', 0, literal.start()):
                return literal[0]
            old = json.loads(literal[0])
            keys = tuple(f'"{name}":' for name in _WITH_HOST)
            has_host = is_meta and value.endswith(keys, 0, literal.start())
            new = self._of_url(old) if has_host else self.of_string(old)
            return literal[0] if new == old else json.dumps(new, ensure_ascii=False)

        # A lone surrogate becomes an escape again.
        return _JSON_STRING.sub(masked, value).encode(errors="backslashreplace")

    def _candidates(self, strings: pa.Array) -> Iterator[tuple[int, bytes, list[int]]]:
        """Each string that may hold an address: its place, its UTF-8, and the marks in that."""
        data, offsets = arrays.bytes_of(strings)
        marks = marks_in(data, self.kinds)
        firsts = marks.searchsorted(offsets)
        for place in np.flatnonzero(np.diff(firsts)).tolist():
            start, end = offsets[place : place + 2]
            own = marks[firsts[place] : firsts[place + 1]] - start
            yield place, data[start:end].tobytes(), own.tolist()

    def _of_lines(self, text: bytes, marks: list[int], counts: Counter[str]) -> bytes:
        """The text with the lines masked that have a mark. No address spans two lines."""
        parts, end = [], 0
        for mark in marks:
            if mark >= end:
                start = text.rfind(b"\n", 0, mark) + 1
                parts.append(text[end:start])
                end = text.find(b"\n", mark) + 1 or len(text)
                line = without_addresses(text[start:end].decode(), self.kinds, counts)
                parts.append(line.encode())
        return b"".join([*parts, text[end:]])


def _is_json(value: bytes) -> bool:
    if not value.lstrip().startswith((b"{", b"[", b'"')):
        return False
    try:
        json.loads(value.decode())
    except (ValueError, RecursionError):
        return False
    return True


def mask_in(steps: Iterable[Step]) -> MaskAddresses | None:
    return step_of(steps, MaskAddresses)
