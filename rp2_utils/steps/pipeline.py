"""Every kind of step, in the order in which they apply."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from rp2_utils.corpus.shard import DUPLICATES, Shard
from rp2_utils.errors import UsageError
from rp2_utils.read.arrays import as_mask
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.step import Step
from rp2_utils.steps.apply_recipe import recipe_steps
from rp2_utils.steps.compute import band_steps, signal_steps
from rp2_utils.steps.decontaminate import decontamination_steps
from rp2_utils.steps.mask import mask_steps
from rp2_utils.steps.recipe import DUPLICATE
from rp2_utils.steps.scope import Scope
from rp2_utils.steps.users import user_steps

# A key in the settings of work that was done on a mirror with no duplicates files.
NO_DUPLICATES = "the source's duplicates files"


def unknown_duplicates(what: str) -> UsageError:
    return UsageError(
        f"{what} comes from a mirror with no duplicates files, so dedupe=True (--dedupe) could "
        'drop nothing. Export with dedupe="selection" (--dedupe selection), or download those '
        "files and export the mirror again."
    )


class PublishedDedupe(Step):
    @property
    def reasons(self) -> Sequence[str]:
        return (DUPLICATE,)

    def needs(self, shard: Shard) -> Collection[str]:
        return ("is_duplicate",)

    def identity(self, languages: Collection[str]) -> dict[str, Any]:
        return {"dedupe": True}

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        marks = rows.column("is_duplicate")
        if marks.null_count and rows.shard.has(DUPLICATES):  # as in an export of such an export
            raise unknown_duplicates(f"the source's shard {rows.shard.tag}")
        return tally.keep(DUPLICATE, rows, ~as_mask(marks))


def dedupe_steps(scope: Scope) -> Iterator[Step]:
    if scope.options.dedupe is True:
        yield PublishedDedupe()


def steps_for(scope: Scope) -> tuple[Step, ...]:
    before, after = steps_around_recipe(scope)
    return (*before, *recipe_steps(scope), *after)


def steps_around_recipe(scope: Scope) -> tuple[tuple[Step, ...], tuple[Step, ...]]:
    """Those before it and those after it, for a job that tries several recipes."""
    before = (*dedupe_steps(scope), *signal_steps(scope))
    after = (*user_steps(scope), *decontamination_steps(scope), *mask_steps(scope))
    return before, (*after, *band_steps(scope))
