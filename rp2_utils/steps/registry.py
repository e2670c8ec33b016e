"""Every kind of step, in the order in which they apply."""

import importlib
from collections.abc import Iterable

from rp2_utils.read.step import Step
from rp2_utils.selecting.scope import Scope

# Modules of this folder. Each has a `steps_for(scope)`, which yields what the options ask for.
_KINDS = (
    "published_dedupe",
    "compute_signals",
    "recipe",
    "users",
    "decontaminate",
    "mask",
    "compute_bands",
)


def steps_for(scope: Scope, kinds: Iterable[str] = _KINDS) -> tuple[Step, ...]:
    modules = (importlib.import_module(f"{__package__}.{kind}") for kind in kinds)
    return tuple(step for module in modules for step in module.steps_for(scope))


def steps_around_recipe(scope: Scope) -> tuple[tuple[Step, ...], tuple[Step, ...]]:
    """Those before it and those after it, for a job that tries several recipes."""
    place = _KINDS.index("recipe")
    return steps_for(scope, _KINDS[:place]), steps_for(scope, _KINDS[place + 1 :])
