"""Suggestions for a source that is given too high or too low in the tree."""

import re
from collections.abc import Iterable

from rp2_utils.corpus.shard import COMPONENTS, PUBLIC_HOST

_COMPONENT = "|".join(COMPONENTS)


def level_hint(label: str, paths_below: Iterable[str] = ()) -> str:
    roots = (re.match(rf"(.*?)/?\b(?:{_COMPONENT})/\d{{4}}-\d\d/", path) for path in paths_below)
    if root := next(filter(None, roots), None):
        better = f"{label}/{root[1]}".rstrip("/")
    elif PUBLIC_HOST.startswith(label):
        better = PUBLIC_HOST
    else:
        better = re.sub(rf"(?<!/)/(?:{_COMPONENT})(?:/[\d-]+){{0,2}}$", "", label)
    return "" if better == label else f" Did you mean the source {better}?"
