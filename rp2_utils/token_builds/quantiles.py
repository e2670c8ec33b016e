"""The bounds of `copies`: the value at which each FROM lies, in each language.

For quantiles, the workers first stage just the values of every selected shard. A rerun reuses
those, even with other quantiles.
"""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.shard import Shard
from rp2_utils.corpus.signals import ALL_SIGNALS
from rp2_utils.dest.records import entry_of
from rp2_utils.errors import FileError, Rp2Error, UsageError, storage_errors
from rp2_utils.options.copies import CopyRule
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Floats
from rp2_utils.read.large_fetch import tell_of_reading
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.step import Step
from rp2_utils.run.loop import JobLoop
from rp2_utils.steps.compute import ComputeSignals
from rp2_utils.steps.validation import KeepSplit
from rp2_utils.storage.folder import Folder
from rp2_utils.stored.manifests import CopyBound
from rp2_utils.stored.records import FileEntry, Record
from rp2_utils.stored.settings import Settings
from rp2_utils.token_builds.copies import LATER_STEPS, CountCopies, counting_in, values_in
from rp2_utils.token_builds.ranking import exact_quantiles
from rp2_utils.work.staging import Notes, Stager, Staging, batches_in, rows_path

# Fewer values at a time would spend their time in Python, and more fall out of the cache.
_PIECE = 1 << 16
# Ties that add more than this share of the rows to a step get a warning.
_NOTABLE_TIES = 0.01
_NO_SKIPPING = "select only other shards. None can be skipped, since that would move the quantiles"


def bounds_of(reader: Reader, work: Folder, loop: JobLoop) -> list[CopyBound]:
    """A bound for each language, rule and step, in that order. The look must be done."""
    if not (counting := counting_in(reader)):
        return []
    folder = replace(work, label=str(work.root / "values"), root=work.root / "values")
    if columns := sorted({rule.column for rule in counting.rules if rule.has_quantiles}):
        _stage_values(_reading_values(reader, counting, columns), folder, loop)
    bounds = []
    for language in reader.languages:
        for rule in counting.rules:
            if rule.has_quantiles:
                shards = reader.selection.in_language(language)
                bounds += _measured(rule, language, folder, shards)
            else:
                bounds += [
                    CopyBound(language, rule.column, step.start, step.copies, step.number, None)
                    for step in rule.steps
                ]
    return bounds


def _measured(
    rule: CopyRule, language: str, folder: Folder, shards: Iterable[Shard]
) -> list[CopyBound]:
    pieces = partial(_pieces, folder, shards, rule.column)
    found = iter(exact_quantiles(pieces, [one.quantile for one in rule.steps if one.is_quantile]))
    bounds = [next(found) if step.is_quantile else step.number for step in rule.steps]
    for (earlier, low), (later, high) in pairwise(zip(rule.steps, bounds, strict=True)):
        if low is not None and high is not None and low > high:
            raise UsageError(
                f"copies: the steps of {rule.column} are out of order in {language}: "
                f"{earlier.start} lies at {low:g}, and {later.start} at {high:g}. Give every FROM "
                "as a quantile, or reorder them: a rerun reuses the values that were read."
            )
    total, reaching = 0, np.zeros(len(bounds) + 1, np.int64)
    for piece in pieces():
        total += len(piece)
        reaching[:-1] += [np.count_nonzero(piece >= bound) for bound in bounds if bound is not None]
    for number, step in enumerate(rule.steps if total else ()):
        asked = total - min(total - 1, int(step.quantile * total))
        if step.is_quantile and reaching[number] - asked > max(1, total * _NOTABLE_TIES):
            logging.getLogger("rp2_utils").warning(
                "copies: in %s, so many documents tie at %s = %s that %.1f%% reach the step from "
                "%s. To leave the tied ones out of it, give a higher value in its place, with no "
                "%%. Check too that the column suits this language.",
                *(
                    language,
                    rule.column,
                    bounds[number],
                    100 * reaching[number] / total,
                    step.start,
                ),
            )
    shares = ((reaching[:-1] - reaching[1:]) / max(total, 1)).tolist()
    return [
        CopyBound(language, rule.column, step.start, step.copies, bound, share)
        for step, bound, share in zip(rule.steps, bounds, shares, strict=True)
    ]


def _pieces(folder: Folder, shards: Iterable[Shard], column: str) -> Iterator[Floats]:
    """The column's staged values, without the nulls."""
    held, count = [], 0
    for shard in shards:
        for batch in batches_in(folder, rows_path(shard)):
            values = arrays.as_numpy(batch.column(_staged_name(column)), np.float64)
            held.append(values[~np.isnan(values)])
            if (count := count + len(held[-1])) >= _PIECE:
                yield np.concatenate(held)
                held, count = [], 0
    if count:
        yield np.concatenate(held)


def _reading_values(reader: Reader, counting: CountCopies, columns: Sequence[str]) -> Reader:
    """A reader of these columns, with only the steps that choose the rows or give the values."""
    last = _Values(tuple(columns))
    steps: list[Step] = [last]
    needed, examples = set(columns), list(reader.selection.examples())
    for step in reversed(reader.steps[: reader.steps.index(counting)]):
        gives = ALL_SIGNALS if isinstance(step, ComputeSignals) else step.adds
        is_needed = step.reasons or not needed.isdisjoint(gives)
        if is_needed and not isinstance(step, (KeepSplit, *LATER_STEPS)):
            steps.insert(0, step)
            needed.update(*map(step.needs, examples))
    options = replace(reader.options, on_error="raise", accepted=())
    return replace(reader, options=options, steps=tuple(steps), columns=tuple(last.adds))


def _stage_values(reader: Reader, folder: Folder, loop: JobLoop) -> None:
    def finished(_: Shard, result: Record | Rp2Error) -> None:
        if isinstance(result, FileError):
            raise result.with_cure(_NO_SKIPPING)
        if isinstance(result, Rp2Error):
            raise result

    with storage_errors(folder.root):
        (folder.root / folder.temporary).mkdir(parents=True, exist_ok=True)
    staging = Staging(Stager(reader, folder, reader.schema, _NoNotes(), None))
    note = " for the quantiles in copies, which need every selected shard"
    tell_of_reading(reader, done=lambda: staging.counts_done(reader.selection), note=note)
    with loop.progress("quantiles", len(reader.selection)) as progress:
        staging.run(loop, reader.selection, finished, progress)


def _staged_name(column: str) -> str:
    return f"_value_of_{column}"


@dataclass(frozen=True)
class _Values(Step):
    """Adds the values of some columns, just as `CountCopies` will compare them."""

    columns: tuple[str, ...]

    @property
    def label(self) -> None:
        return None

    @property
    def adds(self) -> Mapping[str, str]:
        return dict.fromkeys(map(_staged_name, self.columns), "float64")

    def needs(self, shard: Shard) -> Collection[str]:
        return self.columns

    def identity(self, languages: Collection[str]) -> Settings:
        return Settings()  # the names of its columns say it all

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        for column in self.columns:
            rows = rows.with_column(_staged_name(column), arrays.numbers(values_in(rows, column)))
        return rows


class _NoNotes(Notes[None]):
    def paths(self, shard: Shard) -> list[str]:
        return [rows_path(shard)]

    def of_batch(self, rows: Rows, batch: pa.RecordBatch, tally: Tally) -> None:
        return None

    def save(self, folder: Folder, shard: Shard, notes: list[None]) -> list[FileEntry]:
        return [entry_of(folder, rows_path(shard))]
