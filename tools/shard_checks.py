"""What the package assumes of a shard's files, checked with its own reader and kernels.

A check returns what it saw, or raises one of the three exceptions below.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from operator import eq
from typing import IO, Any

import numpy as np

from rp2_utils.corpus.shard import (
    BANDS,
    DOCUMENTS,
    DUPLICATES,
    MINHASH,
    SIGNALS,
    Shard,
    bands_column,
)
from rp2_utils.corpus.signals import ALL_SIGNALS, LIST_SIGNALS, NOT_COMPUTED, exists_in
from rp2_utils.read.documents import Document, check_within, read_documents
from rp2_utils.read.joins import (
    CheckedDocuments,
    DuplicatesFile,
    MinhashFile,
    SignalsFile,
    rows_from_signals,
)
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.scores import JsonScores
from rp2_utils.read.signals import WHOLE
from rp2_utils.steps.compute import ComputeBands, ComputeSignals
from rp2_utils.storage.damage import Damage, true_cause

Check = Callable[[], str]
_BAND_COLUMNS = tuple(map(bands_column, BANDS))
# The others need models or word lists, which the package does not have.
_COMPUTED = [name for name in ALL_SIGNALS if name not in (*NOT_COMPUTED, *LIST_SIGNALS)]
# Scores are rounded to 8 decimals, and a sum in another order can round the other way.
_TOLERANCE = 2e-8
# A file may lack a row here and there. To name less than this share of the documents is a remark.
_FEW = 0.8


class Failed(Exception):
    """The assumption is wrong."""


class Remark(Exception):
    """Not as expected, but the package copes."""


class Unchecked(Exception):
    """An earlier failure left no way to check it."""


class ShardFiles:
    """`files` has those that came, by component."""

    def __init__(self, shard: Shard, files: Mapping[str, IO[bytes]]) -> None:
        self._shard, self._files = shard, files
        self._unusable = {DOCUMENTS, SIGNALS, DUPLICATES, MINHASH} - files.keys()
        self._tally = Tally()

    def checks(self) -> Iterator[tuple[str, Check]]:
        for name, check, *needs in (
            (f"schema of {DOCUMENTS}", self._documents_schema, DOCUMENTS),
            (f"schema of {SIGNALS}", self._signals_schema, SIGNALS),
            (f"schema of {DUPLICATES}", self._duplicates_schema, DUPLICATES),
            (f"schema of {MINHASH}", self._minhash_schema, MINHASH),
            (f"ids of {SIGNALS}", self._signals_ids, SIGNALS, DOCUMENTS),
            (f"ids of {DUPLICATES}", self._duplicates_ids, DUPLICATES, DOCUMENTS),
            (f"ids of {MINHASH}", self._minhash_ids, MINHASH, DOCUMENTS),
            ("computed signals", self._computed_signals, SIGNALS, DOCUMENTS),
            ("computed minhash", self._computed_minhash, MINHASH, DOCUMENTS),
        ):
            yield name, partial(self._run, check, *needs)

    def _run(self, check: Check, *needs: str) -> str:
        """Damage is blamed on the first of the files that the check needs."""
        if lacking := [name for name in needs if name in self._unusable]:
            raise Unchecked(f"needs a sound file of {' and of '.join(lacking)}")
        try:
            return check()
        except Damage as damage:
            self._unusable.add(needs[0])
            files = {self._shard.path(name): file for name, file in self._files.items()}
            cause = true_cause(damage, files)
            raise Failed(f"{cause.suspects[0]}: {cause}") from None

    # The files, as the reader gives them.

    @cached_property
    def _documents(self) -> list[Rows]:
        blocks = list(read_documents(self._files[DOCUMENTS], self._shard, self._tally.gaps))
        self._lines, path = blocks[-1].stop, self._shard.path(SIGNALS)
        return [
            Rows(self._shard, one.rows, one.documents, JsonScores.absent(len(one.rows), (), path))
            for one in blocks
            if len(one.rows)
        ]

    @cached_property
    def _checked_documents(self) -> CheckedDocuments:
        return CheckedDocuments.read(self._files[DOCUMENTS], self._shard)

    @cached_property
    def _signals(self) -> list[Rows]:
        columns = (WHOLE, "source_domain")
        return list(rows_from_signals(self._files[SIGNALS], self._shard, columns, self._tally))

    @cached_property
    def _signal_maps(self) -> dict[int, bytes]:
        return {row: one for rows in self._signals for row, one in _maps_of(rows)}

    @cached_property
    def _duplicates(self) -> DuplicatesFile:
        return DuplicatesFile(self._files[DUPLICATES], self._shard)

    @cached_property
    def _minhash(self) -> MinhashFile:
        return MinhashFile(self._files[MINHASH], self._shard, _BAND_COLUMNS)

    # Schemas. The reader takes an absent field or signal for null, so those are looked for here.

    def _documents_schema(self) -> str:
        blocks, fields = self._documents, Document.__struct_fields__
        count = sum(map(len, blocks))
        nulls = {name: sum(rows.column(name).null_count for rows in blocks) for name in fields}
        if absent := [name for name in fields if nulls[name] == count]:
            raise Failed(f"no document has {', '.join(absent)}")
        seen = f"{count:,} documents, with all {len(fields)} fields"
        if bad := self._tally.gaps["bad_document_lines"]:
            raise Remark(f"{seen}, and {bad:,} other line(s), which jobs count and skip")
        return seen

    def _signals_schema(self) -> str:
        names, scored, language = set[str](), set[str](), self._shard.language
        for signals in map(json.loads, self._signal_maps.values()):
            names.update(signals)
            scored.update(name for name in signals.keys() - scored if _has_score(signals[name]))
        # The blacklist is null for every clean domain.
        optional = {"rps_doc_ut1_blacklist"} & names
        expected = {name for name in ALL_SIGNALS if exists_in(name, language)}
        if absent := expected - scored - optional:
            raise Failed(f"no row has a score for {', '.join(sorted(absent))}")
        if surplus := scored.intersection(ALL_SIGNALS) - expected:
            listed = ", ".join(sorted(surplus))
            raise Failed(f"we take {listed} to be null in the language {language!r}, and it is not")
        seen = f"{len(self._signal_maps):,} rows, with all {len(expected)} expected signals"
        if unknown := names.difference(ALL_SIGNALS):
            raise Remark(f"{seen}, and {', '.join(sorted(unknown))}, which no recipe can name")
        if bad := self._tally.gaps["bad_signal_lines"]:
            raise Remark(f"{seen}, and {bad:,} other line(s), which jobs count and skip")
        return seen

    def _duplicates_schema(self) -> str:
        return f"{len(self._duplicates.digests):,} rows of shard_id, doc_id and digest"

    def _minhash_schema(self) -> str:
        counts = ", ".join(f"{count} at {similarity}" for similarity, count in BANDS.items())
        return f"{len(self._minhash.numbers):,} rows, with these numbers of bands: {counts}"

    # Ids. Reading a file has already shown that its ids are this shard's, and that none repeats.

    def _signals_ids(self) -> str:
        ours, theirs = (_by_row(one, "source_domain") for one in (self._documents, self._signals))
        check_within(max(theirs), self._lines, self._shard, SIGNALS)
        both = sorted(ours.keys() & theirs.keys())
        if wrong := [row for row in both if ours[row] != theirs[row]]:
            raise Failed(
                f"{len(wrong):,} row(s) have another source_domain than their document. "
                f"Row {wrong[0]} has {theirs[wrong[0]]!r}, and its document {ours[wrong[0]]!r}."
            )
        SignalsFile(self._files[SIGNALS], self._shard).check(self._checked_documents)
        seen = f"{len(both):,} of {len(ours):,} documents are named, each with its source_domain"
        if len(both) < _FEW * len(ours):
            raise Remark(f"{seen}. A filter drops the others, as no_signals")
        return seen

    def _duplicates_ids(self) -> str:
        self._duplicates.check(self._checked_documents)
        count, total = len(self._duplicates.digests), len(self._checked_documents.digests)
        return f"{count:,} of {total:,} documents are named, each with its digest"

    def _minhash_ids(self) -> str:
        count = sum(map(len, self._documents))
        self._minhash.finish(self._lines, self._tally)
        seen = f"{len(self._minhash.numbers):,} of {count:,} documents are named"
        if len(self._minhash.numbers) < _FEW * count:
            raise Remark(f"{seen}. Near-dedupe compares the others with none")
        return seen

    # What `compute` gives, against what is published.

    def _computed_signals(self) -> str:
        step, differences = (
            ComputeSignals("all", {name: {} for name in LIST_SIGNALS}),
            _Differences(),
        )
        for rows in self._documents:
            for row, computed in _maps_of(step.apply(_needing(rows, WHOLE), self._tally)):
                if row in self._signal_maps:
                    ours, theirs = json.loads(computed), json.loads(self._signal_maps[row])
                    for name in _COMPUTED:
                        differences.compare(row, name, ours[name], theirs.get(name), _are_close)
        return differences.verdict(f"{len(_COMPUTED)} signals")

    def _computed_minhash(self) -> str:
        differences = _Differences()
        for rows in self._documents:
            computed = ComputeBands().apply(_needing(rows, *_BAND_COLUMNS), self._tally)
            published = self._minhash.join(rows, 0, self._tally)
            for similarity in BANDS:
                columns = (one.values(bands_column(similarity)) for one in (computed, published))
                for row, ours, theirs in zip(rows.numbers.tolist(), *columns, strict=True):
                    if theirs is not None and (ours or theirs):
                        ours, theirs = ([band.hex() for band in one] for one in (ours, theirs))
                        differences.compare(row, f"signature_sim{similarity}", ours, theirs, eq)
        return differences.verdict(f"the bands of {len(BANDS)} similarities")


class _Differences:
    """Counts the rows in which each computed value is not the published one."""

    def __init__(self) -> None:
        self._rows, self._counts, self._example = set[int](), Counter[str](), ""

    def compare(
        self, row: int, name: str, ours: Any, theirs: Any, is_same: Callable[[Any, Any], bool]
    ) -> None:
        self._rows.add(row)
        if is_same(ours, theirs):
            return
        self._counts[name] += 1
        if not self._example:
            if isinstance(theirs, list) and len(ours) == len(theirs):  # show the item that differs
                pairs = zip(ours, theirs, strict=True)
                ours, theirs = next((a, b) for a, b in pairs if not is_same([a], [b]))
            self._example = f"In row {row}, {name} is {theirs!s:.60}, and we compute {ours!s:.60}."

    def verdict(self, what: str) -> str:
        if not self._rows:
            raise Failed("no document has a published value to compare with. Try another SHARD.")
        if self._counts:
            counts = ", ".join(f"{name} in {count:,}" for name, count in self._counts.most_common())
            raise Failed(f"of {len(self._rows):,} rows, these differ: {counts}. {self._example}")
        return f"{what} equal the published ones in all {len(self._rows):,} rows"


def _needing(rows: Rows, *columns: str) -> Rows:
    return Rows(rows.shard, rows.numbers, rows.documents, rows.scores, needed=columns)


def _maps_of(rows: Rows) -> Iterator[tuple[int, bytes]]:
    return zip(rows.numbers.tolist(), map(bytes, rows.scores.json_maps()), strict=True)


def _by_row(blocks: list[Rows], column: str) -> dict[int, Any]:
    pairs = (zip(rows.numbers.tolist(), rows.values(column), strict=True) for rows in blocks)
    return {row: value for block in pairs for row, value in block}


def _numbers(spans: Any) -> np.ndarray | None:
    """A row of start, end and score for each span, with NaN for null. None for any other value."""
    try:
        table = np.array(spans, float)
    except (TypeError, ValueError, OverflowError):
        return None
    return table if table.shape[1:] == (3,) else None


def _has_score(spans: Any) -> bool:
    table = _numbers(spans)
    return table is not None and not np.isnan(table[:, 2]).all()


def _are_close(ours: Any, theirs: Any) -> bool:
    if ours == theirs:
        return True
    left, right = _numbers(ours), _numbers(theirs)
    if left is None or right is None or left.shape != right.shape:
        return False
    return np.allclose(left, right, rtol=0, atol=_TOLERANCE, equal_nan=True)
