"""Every kind of step, in the order in which they apply."""

from rp2_utils.selecting.scope import Scope
from rp2_utils.steps import published_dedupe, recipe
from rp2_utils.steps.step import Step

_KINDS = (
    published_dedupe,
    recipe,
)


def steps_for(scope: Scope) -> tuple[Step, ...]:
    return tuple(step for kind in _KINDS for step in kind.steps_for(scope))
