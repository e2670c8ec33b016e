"""A clear error for a mistyped keyword, in place of Python's TypeError."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from rp2_utils.errors import UsageError
from rp2_utils.options.values import unknown

P = ParamSpec("P")
R = TypeVar("R")


def suggests_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """Raise UsageError with the nearest name when the function gets a keyword that it lacks."""

    @functools.wraps(function)
    def checked(*args: P.args, **keywords: P.kwargs) -> R:
        known = [name for name in inspect.signature(function).parameters if name != "self"]
        for name in keywords:
            if name not in known:
                raise UsageError(f"option {unknown(name, known)}")
        return function(*args, **keywords)

    return checked
