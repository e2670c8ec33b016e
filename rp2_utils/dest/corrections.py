"""Which earlier work a correction of our rules has outdated, so that a rerun does it again.

Work that no correction touches is reused, whichever release did it. A corrected bound of a shipped
recipe changes the options instead, so such work is refused, with the recipe that continues it.
"""

from collections.abc import Mapping
from dataclasses import replace
from os.path import abspath, exists
from typing import Any

from rp2_utils.corpus.columns import INPUT_IDS
from rp2_utils.corpus.shard import BANDS, Shard, bands_column
from rp2_utils.dest.provenance import same_where_both_apply
from rp2_utils.read.json_lines import STRAY_LINES, are_too_many
from rp2_utils.read.reader import Reader
from rp2_utils.read.signals import WHOLE
from rp2_utils.steps.apply_recipe import ApplyRecipe
from rp2_utils.steps.exclude import Exclude
from rp2_utils.steps.mask import is_maskable, mask_in
from rp2_utils.steps.recipe import Rule

# The edition of the rules that decide rows. Raise it with each correction that changes the rows
# which some options give, and say below which those are.
EDITION = 2
_BAD_LINES = ("bad_document_lines", "bad_signal_lines")
# A rule of the recipe `gopher`, with its bound today and in edition 1.
_RULE, _BOUND, _EARLIER_BOUND = "frac_no_alph_words", 0.4, 0.2


def correction_of(
    edition: int, counts: Mapping[str, Any], reader: Reader, shard: Shard, exclusion: Exclude | None
) -> str | None:
    """What today's rules would do otherwise for this shard, or None if they give the same rows.

    `edition` and `counts` are those that the earlier work recorded. `exclusion` is the job's, which
    the reader of a first pass lacks.
    """
    if edition >= EDITION:
        return None
    needed, gaps = reader.needs(shard), counts["gaps"]
    if max(gaps.get(name, 0) for name in _BAD_LINES) > STRAY_LINES:
        return "a file with many bad lines is now refused"
    is_near_dedupe = not needed.isdisjoint(map(bands_column, BANDS))
    if reader.options.dedupe != "selection" and is_near_dedupe:
        return "near-dedupe now joins exact copies that have no minhash"
    if exclusion and (exclusion.drops_more_than_edition_1 or (is_near_dedupe and exclusion.builds)):
        return "exclude now takes the copies of a text, and a first www. no longer matters"
    if mask_in(reader.steps) and any(
        one.name == INPUT_IDS or is_maskable(one.name, one.type) for one in reader.schema
    ):
        return "a mask now covers every column, and escaped addresses"
    if WHOLE in needed and any(step.changes_text for step in reader.steps):
        return "the signals of an edited row now have no offsets"
    if WHOLE in needed and counts.get("computed", {}).get("signals"):
        return "computed counts of words are now floats"
    if any(isinstance(step, ApplyRecipe) and step.earlier_digests for step in reader.steps):
        return "a recipe's lists now match without a first www., and under IDNA 2008"
    return None


def left_copies_in(edition: int, exclusion: Exclude | None) -> bool:
    """Whether work of this edition kept rows that the exclusion drops today."""
    return edition < 2 and bool(exclusion and exclusion.drops_more_than_edition_1)


def came_from_a_damaged_file(counts: Mapping[str, Any]) -> bool:
    """Whether a shard's recorded counts show a file that today's rules refuse."""
    bad = max(counts["gaps"].get(name, 0) for name in _BAD_LINES)
    return are_too_many(bad, counts["rows_read"] + counts["gaps"].get(_BAD_LINES[0], 0))


def with_earlier_bound(reader: Reader) -> Reader:
    """The reader with the filter that its options gave in edition 1, to recognise stored work."""

    def earlier(rule: Rule) -> Rule:
        is_corrected = (rule.name, rule.max) == (_RULE, _BOUND)
        return replace(rule, max=_EARLIER_BOUND) if is_corrected else rule

    steps = list(reader.steps)
    for place, step in enumerate(steps):
        if isinstance(step, ApplyRecipe):
            rules = {name: tuple(map(earlier, found)) for name, found in step.recipe.rules.items()}
            steps[place] = replace(step, recipe=replace(step.recipe, rules=rules))
    return replace(reader, steps=tuple(steps))


def has_earlier_bound(recorded_filter: Any, reader: Reader) -> bool:
    """Whether a manifest's description of a recipe is that of `with_earlier_bound`."""
    earlier = with_earlier_bound(reader).identity()["filter"]
    return bool(recorded_filter and earlier) and same_where_both_apply(recorded_filter, earlier)


def earlier_bound_advice(reader: Reader) -> str:
    """Sentences to end a refusal with, for work that has the filter of `with_earlier_bound`."""
    given = str(reader.options.filter)
    return (
        f" It was made with {_RULE} at most {_EARLIER_BOUND}, which `gopher` has since corrected "
        f"to {_BOUND}. To continue or restore it, give as the filter a .toml file with the lines "
        f'`extends = "{abspath(given) if exists(given) else given}"` and '
        f"`rules.{_RULE}.max = {_EARLIER_BOUND}`."
    )
