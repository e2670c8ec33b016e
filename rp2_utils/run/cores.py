"""How many cores this process may use, and each worker's share of them."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path

# Each of these libraries would start a thread for each core, in each worker. Arrow, torch and MKL
# follow OMP_NUM_THREADS, tokenizers RAYON_NUM_THREADS, and Apple's BLAS VECLIB_MAXIMUM_THREADS.
_THREAD_VARIABLES = (
    "NUMBA_NUM_THREADS",
    "OMP_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "RAYON_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def usable_cores() -> int:
    """The cores that this process is bound to, within any quota of its container."""
    cores = os.cpu_count() or 1
    if sys.platform == "linux":
        cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # with no quota, the first word is "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores


def environment_with_threads(threads: int) -> dict[str, str]:
    """The environment for a worker with this many cores. What the user has set stays as it is."""
    limits = dict.fromkeys(_THREAD_VARIABLES, str(max(1, threads)))
    return limits | blas_limit() | dict(os.environ)


def blas_limit() -> dict[str, str]:
    """Keeps numpy from starting threads as it loads, for linear algebra that we never do."""
    is_set = any(f"{name}_NUM_THREADS" in os.environ for name in ("OPENBLAS", "GOTO", "OMP"))
    return {} if is_set else {"OPENBLAS_NUM_THREADS": "1"}
