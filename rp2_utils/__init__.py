"""Load, download, dedupe, filter and stream RedPajama-Data-V2.

`__all__` is the whole public surface. Every submodule is private.
"""

from typing import TYPE_CHECKING

from rp2_utils.api.describing import find, inspect, plan, recipes, show, stats
from rp2_utils.api.mirroring import download, index_refresh, verify, withdraw
from rp2_utils.api.writing import build, export, near_dedupe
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
    FindReport,
    FoundDocument,
    InspectReport,
    PlanReport,
    ReadReport,
    RecipesReport,
    RecipeStats,
    RefreshReport,
    Report,
    Seconds,
    ShowReport,
    StatsReport,
    StepOfCopies,
    VerifyReport,
    WithdrawReport,
)
from rp2_utils.version import __version__ as __version__

if TYPE_CHECKING:
    from rp2_utils.api.load_dataset import load_dataset, report_of
    from rp2_utils.api.training_stream import TrainingStream
    from rp2_utils.loading.token_dataset import TokenDataset
    from rp2_utils.steps.declarations import Annotate, Edit, Keep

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
    "FindReport",
    "FoundDocument",
    "InspectReport",
    "Keep",
    "MissingFileError",
    "PlanReport",
    "ReadReport",
    "RecipeStats",
    "RecipesReport",
    "RefreshReport",
    "Report",
    "Rp2Error",
    "Seconds",
    "ShowReport",
    "StatsReport",
    "StepError",
    "StepOfCopies",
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
    "find",
    "index_refresh",
    "inspect",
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

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Imported on first use: Arrow, `datasets` and torch take seconds."""
        if name in ("load_dataset", "report_of"):
            from rp2_utils.api import load_dataset as module
        elif name == "TrainingStream":
            from rp2_utils.api import training_stream as module
        elif name == "TokenDataset":
            import rp2_utils.loading.token_dataset as module
        elif name in ("Annotate", "Edit", "Keep"):
            from rp2_utils.steps import declarations as module
        else:
            raise AttributeError(f"module 'rp2_utils' has no attribute {name!r}")
        return getattr(module, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
