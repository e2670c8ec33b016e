"""Measuring one shard: its sizes, its signals, and what each recipe would remove."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import TEXT
from rp2_utils.corpus.shard import Shard
from rp2_utils.corpus.signals import DOCUMENT_SIGNALS, LINE_SIGNALS
from rp2_utils.kernels.tokenizer import Tokenizer
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Floats, Ints, Mask
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Outcome, Rows, Tally
from rp2_utils.read.scores import JsonScores
from rp2_utils.read.step import Step, step_of, through
from rp2_utils.statistics.sketches import COLUMN_DIGITS, DIGITS, Sketch, TopDomains
from rp2_utils.steps.apply_recipe import (
    ApplyRecipe,
    kept_lines,
    numbers_in,
    passes,
    value_of,
    without_lines,
)
from rp2_utils.steps.exclude import exclusion_in
from rp2_utils.steps.mask import MaskAddresses, mask_in
from rp2_utils.steps.recipe import Rule
from rp2_utils.steps.score import Score
from rp2_utils.stored.settings import Settings
from rp2_utils.timing import spent, step_named

# An array of three counts: rows, characters and tokens.
Size = Ints
# The columns in which `measured` puts each row's size.
_CHARACTERS, _TOKENS = "_characters", "_tokens"

DOMAIN = "source_domain"

Sketches = defaultdict[str, Sketch]


def no_size() -> Size:
    return np.zeros(3, np.int64)


@dataclass
class RecipeMeasures:
    """What one recipe does to some shards."""

    tally: Tally = field(default_factory=Tally)
    removed: defaultdict[str, Size] = field(default_factory=lambda: defaultdict(no_size))
    # For each rule, the values that it judges.
    values: Sketches = field(default_factory=lambda: defaultdict(Sketch))
    # For each rule, how many rows fail it, even if an earlier rule drops them.
    failing: Counter[str] = field(default_factory=Counter)
    domains: TopDomains = field(default_factory=TopDomains)

    def add(self, other: "RecipeMeasures") -> None:
        self.tally.add(other.tally)
        for reason, size in other.removed.items():
            self.removed[reason] += size
        _add_sketches(self.values, other.values)
        self.failing += other.failing
        self.domains.add(other.domains.counts)


@dataclass
class Measures:
    """Everything that is measured of some shards. Those of several shards can be added up."""

    total: Size = field(default_factory=no_size)
    signals: Sketches = field(default_factory=lambda: defaultdict(Sketch))
    domains: TopDomains = field(default_factory=TopDomains)
    recipes: defaultdict[str, RecipeMeasures] = field(
        default_factory=lambda: defaultdict(RecipeMeasures)
    )

    def add(self, other: "Measures") -> None:
        self.total = self.total + other.total
        _add_sketches(self.signals, other.signals)
        self.domains.add(other.domains.counts)
        for name, recipe in other.recipes.items():
            self.recipes[name].add(recipe)


def _add_sketches(mine: Sketches, theirs: Sketches) -> None:
    for name, sketch in theirs.items():
        mine[name] += sketch


class ItemisedRecipe(ApplyRecipe):
    """Removes lines one rule at a time, so that each line rule gets its own count."""

    @property
    def reasons(self) -> Sequence[str]:
        line_rules = (rule for rules in self.recipe.line_rules.values() for rule in rules)
        return [*super().reasons, *dict.fromkeys(map(_reason_of, line_rules))]

    def needs(self, shard: Shard) -> Collection[str]:
        return [name for name in super().needs(shard) if name != TEXT]

    def remove_lines(self, rows: Rows, rules: Sequence[Rule], tally: Tally) -> Rows:
        assert isinstance(tally, SizeTally)
        current = rows
        for count, rule in enumerate(rules if rows else (), 1):
            if rows.has_text:
                pairs = enumerate(
                    zip(current.values(TEXT), without_lines(rows, rules[:count]), strict=True)
                )
                changes = {place: new.encode() for place, (old, new) in pairs if new != old}
                current = tally.edit(_reason_of(rule), current, changes)
            else:
                left = _with_sizes(
                    rows, _characters_left(rows, rules[:count]), _numbers(rows, _TOKENS)
                )
                current = tally.shrink(_reason_of(rule), current, left)
        return current


def _reason_of(line_rule: Rule) -> str:
    return f"lines.{line_rule.name}"


def _characters_left(rows: Rows, rules: Sequence[Rule]) -> Ints:
    """The lengths that `without_lines` would give, from the spans of the lines alone."""
    kept = kept_lines(rules, rows.scores)
    assert isinstance(rows.scores, JsonScores)  # with any others, the text is read
    spans = rows.scores.line_spans(rules[0].signal)
    lengths = np.array([end - start for lines in spans for start, end in lines])
    left = np.add.reduceat(lengths * kept.scores, kept.offsets[:-1]).astype(np.int64)
    # If the last line is removed, the newline before it goes too, unless the text ended in a
    # newline. CCNet counts one line more for such a text, which is how to tell without reading it.
    ends_in_newline = rows.scores.of_documents("ccnet_nlines") > np.diff(kept.offsets)
    lost_last_line = kept.scores[kept.offsets[1:] - 1] == 0
    result: Ints = left - (lost_last_line & ~ends_in_newline)
    return result


@dataclass(frozen=True)
class Comparison(Step):
    """The steps of an export, with several recipes side by side in the place of one.

    The reader sees it as one step that changes nothing, and so fetches and sets up what all the
    steps need. `measure` applies them.
    """

    before: tuple[Step, ...]
    # With no filter, there is one entry, whose value is None.
    recipes: Mapping[str, ItemisedRecipe | None]
    after: tuple[Step, ...]
    tokenizer: Tokenizer | None

    @property
    def label(self) -> None:
        return None

    @property
    def _steps(self) -> list[Step]:
        return [*self.before, *filter(None, self.recipes.values()), *self.after]

    @property
    def adds(self) -> Mapping[str, str]:
        return {name: kind for step in self._steps for name, kind in step.adds.items()}

    @property
    def mask(self) -> MaskAddresses | None:
        """For whatever is shown of rows that have not come as far as that step."""
        return mask_in(self.after)

    def steps_of(self, name: str) -> list[Step | None]:
        """A recipe's step and, if the job scores rows, the step that applies its rules on those."""
        recipe, score = self.recipes[name], step_of(self.before, Score)
        return [recipe, score and score.with_recipe(recipe)]

    def judged_by(self, recipe: ItemisedRecipe, rows: Rows) -> Rows:
        """The rows, with the values that this recipe's rules judge."""
        if score := step_of(self.before, Score):
            rows = score.with_recipe(recipe).as_after_line_rules(rows)
        return recipe.with_its_signals(rows)

    def reasons_of(self, name: str) -> list[str]:
        steps = [*self.before, *self.steps_of(name), *self.after]
        reasons = [reason for step in filter(None, steps) for reason in step.reasons]
        # A rule on a score is listed twice, and applies at its later place.
        return list(dict.fromkeys(reasons[::-1]))[::-1]

    def needs(self, shard: Shard) -> Collection[str]:
        return {name for step in self._steps for name in step.needs(shard)}

    def judges(self, language: str) -> Sequence[str]:
        return [name for step in self._steps for name in step.judges(language)]

    def identity(self, languages: Collection[str]) -> Settings:
        return Settings()

    def prepare(self) -> None:
        for step in self._steps:
            with step.timed():
                step.prepare()

    def setup(self) -> None:
        for step in self._steps:
            with step.timed():
                step.setup()

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        return rows


def measure(reader: Reader, comparison: Comparison, shard: Shard) -> Outcome[Measures]:
    """Read a shard once, and measure it under every recipe. The tally is the first recipe's."""

    def domains_of(rows: Rows) -> Iterator[str]:
        if comparison.mask:
            rows = comparison.mask.cover(rows)
        return filter(None, rows.values(DOMAIN) if DOMAIN in reader.columns else ())

    def consume(blocks: Iterator[Rows], tally: Tally) -> Measures:
        found, shared = Measures(), SizeTally()
        tallies = {name: SizeTally(tokenizer=comparison.tokenizer) for name in comparison.recipes}
        signals, bounded = _Columns(), {name: _Columns() for name in comparison.recipes}
        columns, numeric = _Columns(), reader.numeric_columns
        for rows in blocks:
            rows = measured(rows, comparison.tokenizer)
            found.total += size_of(rows)
            found.domains.add(domains_of(rows))
            if not (rows := through(comparison.before, rows, shared)):
                continue
            # Bounds at quantiles are for the documents that a job with this exclusion can have.
            left = through([exclusion_in(comparison.after)], rows, Tally())
            signals.add_signals(left, reader.columns)
            for name in numeric:
                columns[name].append(numbers_in(left, name))
            for name, step in comparison.recipes.items():
                if step:
                    judged = comparison.judged_by(step, rows)
                    if step.recipe.signals(shard.language):
                        judged = judged.where(judged.scores.present)
                    for rule in step.recipe.rules[shard.language]:
                        bounded[name][rule.name].append(values := value_of(rule, judged))
                        found.recipes[name].failing[rule.name] += int((~passes(rule, values)).sum())
                kept = through([*comparison.steps_of(name), *comparison.after], rows, tallies[name])
                found.recipes[name].domains.add(domains_of(kept))

        found.signals = signals.sketches() | columns.sketches(COLUMN_DIGITS)
        for name, own in tallies.items():
            recipe = found.recipes[name]
            recipe.tally.add(shared)
            recipe.tally.add(own)
            recipe.removed |= shared.removed | own.removed
            recipe.values = bounded[name].sketches()
        tally.add(found.recipes[next(iter(tallies))].tally)
        return found

    return reader.read_rows(shard, consume)


class _Columns(defaultdict[str, list[Floats]]):
    """A shard's values by name, in blocks."""

    def __init__(self) -> None:
        super().__init__(list)

    def add_signals(self, rows: Rows, columns: Collection[str]) -> None:
        scores = rows.scores.of(rows.scores.present)
        for name in columns:
            if name in LINE_SIGNALS:
                self[name].append(scores.of_lines(name).aggregate("mean"))
            elif name in DOCUMENT_SIGNALS:
                self[name].append(scores.of_documents(name))

    def sketches(self, digits: int = DIGITS) -> Sketches:
        return defaultdict(
            Sketch, {name: Sketch.of(np.concatenate(parts), digits) for name, parts in self.items()}
        )


@dataclass
class SizeTally(Tally):
    """A Tally that also counts the rows, characters and tokens that each reason removes."""

    tokenizer: Tokenizer | None = None
    removed: defaultdict[str, Size] = field(default_factory=lambda: defaultdict(no_size))

    def keep(self, reason: str, rows: Rows, keep: Mask) -> Rows:
        return self.shrink(reason, rows, super().keep(reason, rows, keep))

    def edit(self, reason: str, rows: Rows, changes: Mapping[int, bytes]) -> Rows:
        characters, tokens = (_numbers(rows, name).copy() for name in (_CHARACTERS, _TOKENS))
        new_texts, places = arrays.encoded(list(changes.values())), list(changes)
        characters[places], tokens[places] = _text_sizes(
            new_texts, self.tokenizer, rows.shard, rows.numbers[places]
        )
        edited = _with_sizes(super().edit(reason, rows, changes), characters, tokens)
        return self.shrink(reason, rows, edited)

    def shrink(self, reason: str, before: Rows, after: Rows) -> Rows:
        if after is not before:
            self.removed[reason] += size_of(before) - size_of(after)
        return after


def measured(rows: Rows, tokenizer: Tokenizer | None) -> Rows:
    """The rows with their sizes: by the text if it is read, and otherwise by the signals."""
    if rows.has_text:
        sizes = _text_sizes(rows.column(TEXT), tokenizer, rows.shard, rows.numbers)
        return _with_sizes(rows, *sizes)
    if isinstance(rows.scores, JsonScores):
        lengths = rows.scores.text_lengths()
    else:
        lengths = np.array([length or 0 for length in rows.values("length")], np.int64)
    return _with_sizes(rows, lengths, np.zeros(len(rows), np.int64))


def size_of(rows: Rows) -> Size:
    return np.array([len(rows), _numbers(rows, _CHARACTERS).sum(), _numbers(rows, _TOKENS).sum()])


def _numbers(rows: Rows, column: str) -> Ints:
    return arrays.as_numpy(rows.column(column), np.int64)


def _with_sizes(rows: Rows, characters: Ints, tokens: Ints) -> Rows:
    rows = rows.with_column(_CHARACTERS, arrays.numbers(characters))
    return rows.with_column(_TOKENS, arrays.numbers(tokens))


def _text_sizes(
    texts: pa.Array, tokenizer: Tokenizer | None, shard: Shard, numbers: Ints
) -> tuple[Ints, Ints]:
    """Each text's characters and tokens. The end token counts, as it does in a build's budget."""
    import pyarrow.compute as pc

    characters = arrays.as_numpy(pc.utf8_length(texts), np.int32).astype(np.int64)
    if not tokenizer:
        return characters, 0 * characters
    with spent(step_named("tokenize")):
        counts = tokenizer.lengths(texts, lambda place: f"{shard.id_prefix}{numbers[place]}")
    return characters, counts + 1
