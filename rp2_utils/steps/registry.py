"""Every kind of step, in the order in which they apply."""

from collections.abc import Iterable
from types import ModuleType

from rp2_utils.selecting.scope import Scope
from rp2_utils.steps import (
    compute_bands,
    compute_signals,
    decontaminate,
    mask,
    published_dedupe,
    recipe,
    users,
)
from rp2_utils.steps.step import Step

_KINDS = (
    published_dedupe,
    compute_signals,
    recipe,
    users,
    decontaminate,
    mask,
    compute_bands,
)


def steps_for(scope: Scope, kinds: Iterable[ModuleType] = _KINDS) -> tuple[Step, ...]:
    return tuple(step for kind in kinds for step in kind.steps_for(scope))


def steps_around_recipe(scope: Scope) -> tuple[tuple[Step, ...], tuple[Step, ...]]:
    """Those before it and those after it, for a job that tries several recipes."""
    place = _KINDS.index(recipe)
    return steps_for(scope, _KINDS[:place]), steps_for(scope, _KINDS[place + 1 :])
