"""How the kernels are compiled. The machine code is cached, so only a first run waits for it."""

import os
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rp2_utils.errors import missing_extra

try:
    import numba
except ImportError as error:
    raise missing_extra("compute and decontaminate need numba", "text", error) from None

F = TypeVar("F", bound=Callable[..., Any])
_HOW = {"nogil": True, "error_model": "numpy"}


def kernel(function: F) -> F:
    try:
        return cast(F, numba.njit(cache=True, **_HOW)(function))
    except RuntimeError:  # numba could write neither beside the package nor in the user's cache
        folder = os.path.join(tempfile.gettempdir(), f"rp2-numba-{os.getuid()}")
        os.makedirs(folder, mode=0o700, exist_ok=True)
        # The cache holds code, so it must not be in a folder that another user made.
        is_ours = os.lstat(folder).st_uid == os.getuid()
        if is_ours:
            numba.config.CACHE_DIR = folder
        return cast(F, numba.njit(cache=is_ours, **_HOW)(function))


def inlined(function: F) -> F:
    """For a small function that kernels call in their inner loops."""
    return cast(F, numba.njit(forceinline=True, **_HOW)(function))
