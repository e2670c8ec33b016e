"""Naming what a user changed between two runs."""

import json
import re
from collections.abc import Iterable
from typing import Any


def differing_options(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The keys in which two identities differ, without those that differ only as a consequence."""
    changed = [key for key in now | earlier if earlier.get(key) != now.get(key)]
    if "shards" in changed and "filter" in changed:
        filters = [earlier.get("filter"), now.get("filter")]
        # A recipe is described for the selected languages. A checkpoint has only its digest.
        is_digest = all(isinstance(one, str) for one in filters)
        if is_digest or (all(filters) and _same_where_both_apply(*filters)):
            changed.remove("filter")
    return changed


def _same_where_both_apply(one: Any, other: Any) -> bool:
    shared = one["rules"].keys() & other["rules"].keys()
    same_rules = all(
        one[key][name] == other[key][name] for key in ("rules", "lines") for name in shared
    )
    return same_rules and (one["allow"], one["block"]) == (other["allow"], other["block"])


def step_advice(changed: Iterable[str], earlier: dict[str, Any]) -> str:
    """Sentences to end a refusal with, if a user's step is among what changed."""
    for name in changed:
        found = re.search(r'"version (auto-\w+)"', json.dumps(earlier.get(name)))
        if name.startswith("step ") and found:
            return (
                f" The code of {name} has changed, or a value that it uses, or the order of a "
                f'dict. If its results are the same, give it version="{found[1]}" to continue.'
            )
    return ""
