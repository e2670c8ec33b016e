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
    StepError,
    StorageError,
    TransferError,
    UsageError,
)
from rp2_utils.reports import (
    Amount,
    BuildReport,
    DownloadReport,
    ExportReport,
    FailedRule,
    Failure,
    PlanReport,
    ReadReport,
    RecipesReport,
    RecipeStats,
    RefreshReport,
    Report,
    ShowReport,
    StatsReport,
    VerifyReport,
    WithdrawReport,
)

if TYPE_CHECKING:
    from rp2_utils.api.build import build
    from rp2_utils.api.download import download
    from rp2_utils.api.export import export
    from rp2_utils.api.index_refresh import index_refresh
    from rp2_utils.api.load_dataset import load_dataset, report_of
    from rp2_utils.api.near_dedupe import near_dedupe
    from rp2_utils.api.plan import plan
    from rp2_utils.api.recipes import recipes
    from rp2_utils.api.show import show
    from rp2_utils.api.stats import stats
    from rp2_utils.api.training_stream import TrainingStream
    from rp2_utils.api.verify import verify
    from rp2_utils.api.withdraw import withdraw
    from rp2_utils.steps.declarations import Annotate, Edit, Keep
    from rp2_utils.train.token_dataset import TokenDataset

__version__ = "0.1.0"
__all__ = [
    "AccessError",
    "Amount",
    "Annotate",
    "BuildReport",
    "CorruptFileError",
    "DownloadReport",
    "Edit",
    "ExportReport",
    "FailedRule",
    "Failure",
    "FileError",
    "Keep",
    "MissingFileError",
    "PlanReport",
    "ReadReport",
    "RecipeStats",
    "RecipesReport",
    "RefreshReport",
    "Report",
    "Rp2Error",
    "ShowReport",
    "StatsReport",
    "StepError",
    "StorageError",
    "TokenDataset",
    "TrainingStream",
    "TransferError",
    "UsageError",
    "VerifyReport",
    "WithdrawReport",
    "build",
    "download",
    "export",
    "index_refresh",
    "load_dataset",
    "near_dedupe",
    "plan",
    "recipes",
    "report_of",
    "show",
    "stats",
    "verify",
    "withdraw",
]

# Imported on first use: `datasets` and torch take seconds, and most commands need neither.
# A name that is not here has a module of the same name in `api`.
_MODULES = {
    **dict.fromkeys(("Annotate", "Edit", "Keep"), "steps.declarations"),
    "TokenDataset": "train.token_dataset",
    "TrainingStream": "api.training_stream",
    "report_of": "api.load_dataset",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'rp2_utils' has no attribute {name!r}")
        module = _MODULES.get(name, f"api.{name}")
        return getattr(importlib.import_module(f"rp2_utils.{module}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
