"""Counting what each step takes away in rows, characters and tokens, and not in rows alone."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import TEXT
from rp2_utils.corpus.shard import Shard
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Ints, Mask
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.scores import Scores
from rp2_utils.steps.apply_recipe import ApplyRecipe, kept_lines, without_lines
from rp2_utils.steps.recipe import Rule
from rp2_utils.text.tokenizer import Tokenizer

# Rows, characters and tokens.
Size = Ints
_CHARACTERS, _TOKENS = "_characters", "_tokens"


def no_size() -> Size:
    return np.zeros(3, np.int64)


def _numbers(rows: Rows, column: str) -> Ints:
    return arrays.as_numpy(rows.column(column), np.int64)


def size_of(rows: Rows) -> Size:
    return np.array([len(rows), _numbers(rows, _CHARACTERS).sum(), _numbers(rows, _TOKENS).sum()])


def _with_sizes(rows: Rows, characters: Ints, tokens: Ints) -> Rows:
    rows = rows.with_column(_CHARACTERS, arrays.numbers(characters))
    return rows.with_column(_TOKENS, arrays.numbers(tokens))


def _text_sizes(
    texts: pa.Array, tokenizer: Tokenizer | None, shard: Shard, numbers: Ints
) -> tuple[Ints, Ints]:
    """A document's end token counts, as it does in a build's budget."""
    import pyarrow.compute as pc

    characters = arrays.as_numpy(pc.utf8_length(texts), np.int32).astype(np.int64)
    if not tokenizer:
        return characters, 0 * characters
    _, offsets = tokenizer.encode(texts, lambda place: f"{shard.id_prefix}{numbers[place]}")
    return characters, np.diff(offsets) + 1


def measured(rows: Rows, tokenizer: Tokenizer | None) -> Rows:
    """The rows with their sizes: by the text if it is read, and otherwise by the signals."""
    if rows.has_text:
        sizes = _text_sizes(rows.column(TEXT), tokenizer, rows.shard, rows.numbers)
        return _with_sizes(rows, *sizes)
    if isinstance(rows.scores, Scores):  # a document's span covers its whole text
        lengths = [spans[0].end if spans else 0 for spans in rows.scores.spans("ccnet_length")]
    else:
        lengths = [length or 0 for length in rows.values("length")]
    return _with_sizes(rows, np.array(lengths, np.int64), np.zeros(len(rows), np.int64))


@dataclass
class SizeTally(Tally):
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


def _reason_of(line_rule: Rule) -> str:
    return f"lines.{line_rule.name}"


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


def _characters_left(rows: Rows, rules: Sequence[Rule]) -> Ints:
    """The lengths that `without_lines` would give, from the spans of the lines alone."""
    kept = kept_lines(rules, rows.scores)
    spans = rows.scores.line_spans(rules[0].signal) or []
    lengths = np.array([end - start for lines in spans for start, end in lines])
    left = np.add.reduceat(lengths * kept.scores, kept.offsets[:-1]).astype(np.int64)
    # A text that ends in a newline has one line more, by CCNet's count. Any other text must not
    # come to end in one.
    ends_in_newline = rows.scores.of_documents("ccnet_nlines") > np.diff(kept.offsets)
    lost_last_line = kept.scores[kept.offsets[1:] - 1] == 0
    result: Ints = left - (lost_last_line & ~ends_in_newline)
    return result
