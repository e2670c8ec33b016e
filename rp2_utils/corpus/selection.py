"""Sets of shards, and the listings that users write them in.

A set is held as runs in row order, so that the whole corpus takes a few kilobytes.
"""

import hashlib
import io
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import accumulate, product
from pathlib import Path
from typing import IO, Self

from rp2_utils.corpus.shard import NUMBERS, Shard
from rp2_utils.errors import UsageError, without_secrets

MAX_LINE = 4096
# A comment, or a URL's query string.
_TRAILER = re.compile(r"(?:^|\s)#.*|\?.*")


class Selection:
    """A set of shards, in row order.

    Each run is (first ordinal, length). Runs are sorted and as long as possible, but stay within a
    block: the shards of one language, snapshot and bucket.
    """

    def __init__(self, runs: Iterable[tuple[int, int]]) -> None:
        self.runs = tuple(runs)
        self._before = tuple(accumulate((length for _, length in self.runs), initial=0))

    @staticmethod
    def of(shards: Iterable[Shard]) -> "Selection":
        builder = SelectionBuilder()
        for shard in shards:
            builder.add(shard)
        return builder.build()

    @classmethod
    def grid(
        cls,
        languages: Iterable[str],
        snapshots: Iterable[str],
        buckets: Iterable[str],
        numbers: Iterable[int],
    ) -> Self:
        """Every combination of these coordinates."""
        blocks = product(languages, snapshots, buckets)
        return cls._in_blocks((Shard(*block, 0).ordinal for block in blocks), numbers)

    @classmethod
    def _in_blocks(cls, starts: Iterable[int], numbers: Iterable[int]) -> Self:
        marks = bytearray(NUMBERS)
        for number in numbers:
            marks[number] = 1
        runs = _marked_runs(marks, 0)
        return cls((start + first, length) for start in sorted(starts) for first, length in runs)

    def __len__(self) -> int:
        return self._before[-1]

    def __getitem__(self, position: int) -> Shard:
        run = bisect_right(self._before, position) - 1
        return Shard.at(self.runs[run][0] + position - self._before[run])

    def __iter__(self) -> Iterator[Shard]:
        for first, length in self.runs:
            yield from map(Shard.at, range(first, first + length))

    def __contains__(self, shard: Shard) -> bool:
        run = bisect_right(self.runs, (shard.ordinal, NUMBERS)) - 1
        return run >= 0 and shard.ordinal < sum(self.runs[run])

    def position(self, shard: Shard) -> int:
        """The place of one of its shards in row order."""
        run = bisect_right(self.runs, (shard.ordinal, NUMBERS)) - 1
        return self._before[run] + shard.ordinal - self.runs[run][0]

    def in_language(self, language: str) -> Self:
        return self.having("language", language)

    def having(self, coordinate: str, value: str) -> Self:
        """The shards of one "language", "snapshot" or "bucket"."""
        return type(self)(
            run for run in self.runs if getattr(Shard.at(run[0]), coordinate) == value
        )

    def in_buckets(self, buckets: Collection[str]) -> Self:
        return type(self)(run for run in self.runs if Shard.at(run[0]).bucket in buckets)

    def with_numbers(self, numbers: Iterable[int]) -> Self:
        """These numbers of every block of which the selection has a shard."""
        return self._in_blocks({first - first % NUMBERS for first, _ in self.runs}, numbers)

    def covers(self, other: "Selection") -> bool:
        """Whether every shard of `other` is in this selection."""
        for first, length in other.runs:
            run = bisect_right(self.runs, (first, NUMBERS)) - 1
            if run < 0 or first + length > sum(self.runs[run]):
                return False
        return True

    def examples(self) -> Iterator[Shard]:
        """A shard of each language and bucket that the selection has."""
        firsts = (Shard.at(first) for first, _ in self.runs)
        return iter({(shard.language, shard.bucket): shard for shard in firsts}.values())

    def sample(self, most: int) -> list[Shard]:
        """Up to this many shards, evenly spaced."""
        count = min(most, len(self))
        return [self[place * len(self) // count] for place in range(count)]

    def count_by(self, coordinate: str) -> Counter[str]:
        """How many shards each "language", "snapshot" or "bucket" has."""
        counts: Counter[str] = Counter()
        for first, length in self.runs:
            counts[getattr(Shard.at(first), coordinate)] += length
        return counts

    def digest(self) -> str:
        """A digest of the set, however it was asked for. It is stored, so it must not change."""
        text = ",".join(f"{first}+{length}" for first, length in self.runs)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


class SelectionBuilder:
    """Collects shards in any order, as a byte for each shard number of each block."""

    def __init__(self) -> None:
        self._blocks: defaultdict[int, bytearray] = defaultdict(lambda: bytearray(NUMBERS))

    def add(self, shard: Shard) -> None:
        self._blocks[shard.ordinal - shard.number][shard.number] = 1

    def build(self) -> Selection:
        blocks = sorted(self._blocks.items())
        return Selection(run for start, marks in blocks for run in _marked_runs(marks, start))


def _marked_runs(marks: bytearray, start: int) -> list[tuple[int, int]]:
    return [(start + run.start(), len(run[0])) for run in re.finditer(b"\x01+", marks)]


def read_listing(path: Path) -> Iterator[Shard]:
    try:
        with path.open("rb") as file:
            yield from parse_listing(file, str(path))
    except OSError as error:
        raise UsageError(f"listing {path}: {error.strerror}. Check the path.") from None


def parse_listing(file: IO[bytes], name: str) -> Iterator[Shard]:
    """The shards of a listing, which has a tag, path or URL on each line. `name` is for errors."""
    text = io.TextIOWrapper(file, encoding="utf-8-sig")
    try:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise UsageError(
                    f"{name}, line {number}: longer than {MAX_LINE} characters. "
                    "Put one tag, path or URL on each line."
                )
            if entry := _TRAILER.sub("", line).strip().strip("\"',; \t"):
                yield _shard(entry, f"{name}, line {number}")
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None


def _shard(entry: str, place: str) -> Shard:
    entry = entry.lower().replace("\\", "/")
    shard = Shard.named(entry)
    # Two entries on one line would otherwise count as the last alone.
    if shard is None or len(re.findall(r"/[a-z]{2}_(?:head|middle|tail)\b", entry)) > 1:
        shown = without_secrets(entry)[:120]
        raise UsageError(
            f"{place}: {shown!r} does not name one shard of the corpus. Write a tag such as "
            "2023-06/0708/en_middle, or a file's path or URL, or start the line with #."
        )
    return shard
