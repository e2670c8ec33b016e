"""`copies`: the step that says how often a build takes each document.

The count travels in a column, so that a document is tokenised and staged once. The shuffle makes
the copies.
"""

import logging
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import ALL_COLUMNS, TEXT_ALIAS
from rp2_utils.corpus.permutation import draw, key_of
from rp2_utils.corpus.shard import Shard
from rp2_utils.corpus.signals import ALL_SIGNALS, FIELD_SIGNALS, LIST_SIGNALS, SPELLINGS, exists_in
from rp2_utils.errors import UsageError
from rp2_utils.options.copies import CopyRule, has_chance
from rp2_utils.options.values import unknown
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Floats, Ints
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.step import Step, step_of
from rp2_utils.steps.apply_recipe import numbers_in
from rp2_utils.steps.compute import why_not_computed
from rp2_utils.steps.decontaminate import Decontaminate
from rp2_utils.steps.mask import MaskAddresses
from rp2_utils.steps.recipe import NO_COPIES
from rp2_utils.steps.user_steps import OwnStep
from rp2_utils.steps.validation import IS_HELD_OUT
from rp2_utils.stored.manifests import CopyBound
from rp2_utils.stored.settings import Settings

COPIES = "_copies"
# The kinds of step that follow `filter` and `exclude`.
LATER_STEPS = (OwnStep, Decontaminate, MaskAddresses)


@dataclass(frozen=True)
class CountCopies(Step):
    rules: tuple[CopyRule, ...]
    seed: int
    # The signals among its columns, unless they are an export's, which serve as they are stored.
    judged: tuple[str, ...]
    # What to warn of, once the build is sure to read shards.
    warnings: tuple[str, ...]
    # For each language, a bound for each step of each rule in turn. See `quantiles.bounds_of`.
    bounds: Mapping[str, Sequence[float | None]] | None = None

    @property
    def adds(self) -> Mapping[str, str]:
        return {COPIES: "int64"}

    @property
    def reasons(self) -> Sequence[str]:
        return (NO_COPIES,)

    def needs(self, shard: Shard) -> Collection[str]:
        return [rule.column for rule in self.rules]

    def judges(self, language: str) -> Sequence[str]:
        return self.judged

    def identity(self, languages: Collection[str]) -> Settings:
        """Once it has its bounds, it covers those too. A build's settings are from before."""
        found = [self.bounds.get(name) for name in languages] if self.bounds else []
        identity = Settings.of(copies=[*self.rules, *found])
        return identity | Settings.of(seed=self.seed) if has_chance(self.rules) else identity

    def prepare(self) -> None:
        for warning in self.warnings:
            logging.getLogger("rp2_utils").warning("%s", warning)

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        assert self.bounds, "the bounds come first"
        bounds, product = iter(self.bounds[rows.shard.language]), np.ones(len(rows))
        for rule in self.rules:
            values, factors = values_in(rows, rule.column), np.zeros(len(rows))
            for step in rule.steps:
                if (bound := next(bounds)) is not None:
                    factors[values >= bound] = step.copies
            product *= factors
        fractions, whole = np.modf(product)
        draws = draw(key_of(self.seed, "copies", rows.shard.tag), rows.numbers.astype(np.uint64))
        counts = whole.astype(np.int64) + ((draws >> np.uint64(11)) / 2.0**53 < fractions)
        return tally.keep(NO_COPIES, rows.with_column(COPIES, arrays.numbers(counts)), counts > 0)


def values_in(rows: Rows, column: str) -> Floats:
    """NaN stands for null. They are finite and have one zero, so that any can be a bound."""
    values: Floats = np.clip(numbers_in(rows, column), -sys.float_info.max, sys.float_info.max)
    return values + 0.0


def copies_of(batch: pa.RecordBatch) -> Ints:
    """How often each row of a staged batch is written. A held-out one is so only once."""
    if COPIES not in batch.schema.names:
        return np.ones(len(batch), np.int64)
    counts = arrays.as_numpy(batch.column(COPIES), np.int64)
    return np.where(arrays.as_mask(batch.column(IS_HELD_OUT)), 1, counts)


def counting_in(reader: Reader) -> CountCopies | None:
    return step_of(reader.steps, CountCopies)


def counting_copies(reader: Reader) -> Reader:
    """The reader with the step, if the options ask for it. Refuses a rule that cannot apply."""
    options = reader.options
    if not options.copies:
        return reader
    rules = tuple(_checked(rule, reader) for rule in options.copies)
    columns = dict.fromkeys(rule.column for rule in rules)
    signals = tuple(name for name in columns if name in ALL_SIGNALS)
    are_stored = reader.origin.manifest and not options.compute
    warnings = tuple(_warnings_of_nulls(signals, reader))
    step = CountCopies(rules, options.seed, () if are_stored else signals, warnings)
    # As early as it can be, so that no costly step works on rows that get no copy.
    steps, place = reader.steps, len(reader.steps)
    for number, other in reversed(list(enumerate(steps))):
        if not columns.keys().isdisjoint(other.adds):
            break
        if isinstance(other, LATER_STEPS):
            place = number
    return replace(reader, steps=(*steps[:place], step, *steps[place:]))


def with_bounds(reader: Reader, bounds: Iterable[CopyBound]) -> Reader:
    """The reader, with a step that knows the value at which each FROM lies."""
    if not (step := counting_in(reader)):
        return reader
    by_language: dict[str, list[float | None]] = {}
    for one in bounds:
        by_language.setdefault(one.language, []).append(one.bound)
    done = replace(step, bounds=by_language)
    return replace(reader, steps=tuple(done if one is step else one for one in reader.steps))


def _checked(rule: CopyRule, reader: Reader) -> CopyRule:
    """The rule, with its column's full name."""
    added = [name for step in reader.steps for name in step.adds]
    own = [*reader.origin.stored_columns, *added]
    schema = arrays.schema_of(dict.fromkeys([*own, *ALL_COLUMNS, TEXT_ALIAS]), reader.added)
    numeric = [
        one.name
        for one in schema
        if pa.types.is_integer(one.type) or pa.types.is_floating(one.type)
    ]
    spellings = SPELLINGS | {name.lower(): name for name in own}
    column = rule.column
    if column not in own:
        column = spellings.get(column.lower(), column.lower())
    if column not in schema.names:
        raise UsageError(f"copies: the column {unknown(rule.column, numeric)}")
    if column not in numeric:
        raise UsageError(
            f"copies: {column} holds {schema.field(column).type}, and not one number for each "
            "document. Name a numeric column, or a signal of whole documents."
        )
    if column not in own and not reader.origin.offers(column):  # a signal may repeat the field
        same = (signal for signal, name in FIELD_SIGNALS.items() if name == column)
        column = next(filter(reader.origin.offers, same), column)
    if cause := why_not_computed(column, reader):
        lists = ", or compute it with --compute all --word-lists" * (column in LIST_SIGNALS)
        raise UsageError(
            f"copies: {column} {cause}, so no document with computed signals would be taken. Name "
            f"another column{lists}."
        )
    if rule.has_quantiles and column in added:
        raise UsageError(
            f"copies: a quantile of {column} needs its values before the build begins, and this "
            "job only adds that column. Write it to an export first and give that as the source, "
            "or give FROM as a value, without %."
        )
    if rule.has_quantiles and not reader.origin.manifest:
        raise UsageError(
            f"copies: a quantile of {column} needs an export as the source, and "
            f"{reader.source.label} is none. Run `rp2 export` first and give its DEST as the "
            "source, or give FROM as a value, without %. `rp2 stats` estimates quantiles."
        )
    return rule._replace(column=column)


def _warnings_of_nulls(signals: Iterable[str], reader: Reader) -> Iterator[str]:
    lacks_signals = "tail" in reader.selection.count_by("bucket") and not reader.all_have_signals
    for signal in signals:
        where = [name for name in reader.languages if not exists_in(signal, name)]
        if where := where + ["tail"] * lacks_signals:
            yield f"{signal} is null in {', '.join(where)}, so copies takes no document from there."
