"""Load, download, dedupe, filter and stream RedPajama-Data-V2.

`__all__` is the whole public surface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING

from rp2_utils.errors import (
    AccessError,
    CorruptFileError,
    FileError,
    MissingFileError,
    Rp2Error,
    StorageError,
    TransferError,
    UsageError,
)

if TYPE_CHECKING:
    from rp2_utils.hub.load import load_dataset
    from rp2_utils.jobs.download import download
    from rp2_utils.jobs.export import export
    from rp2_utils.jobs.plan import plan
    from rp2_utils.jobs.recipes import recipes
    from rp2_utils.jobs.refresh import index_refresh
    from rp2_utils.jobs.stats import stats
    from rp2_utils.jobs.verify import verify
    from rp2_utils.neardup.job import near_dedupe
    from rp2_utils.train.stream import TrainingStream

__version__ = "0.1.0"
__all__ = [
    "AccessError",
    "CorruptFileError",
    "FileError",
    "MissingFileError",
    "Rp2Error",
    "StorageError",
    "TrainingStream",
    "TransferError",
    "UsageError",
    "download",
    "export",
    "index_refresh",
    "load_dataset",
    "near_dedupe",
    "plan",
    "recipes",
    "stats",
    "verify",
]

# Imported on first use: `datasets` and torch take seconds, and most commands need neither.
_HOMES = {
    "TrainingStream": "train.stream",
    "download": "jobs.download",
    "export": "jobs.export",
    "index_refresh": "jobs.refresh",
    "load_dataset": "hub.load",
    "near_dedupe": "neardup.job",
    "plan": "jobs.plan",
    "recipes": "jobs.recipes",
    "stats": "jobs.stats",
    "verify": "jobs.verify",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'rp2_utils' has no attribute {name!r}")
        return getattr(importlib.import_module(f"rp2_utils.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
