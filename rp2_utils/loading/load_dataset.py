"""`load_dataset` for every version of `datasets`, those that refuse scripts included."""

import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import datasets
from datasets.utils.info_utils import is_small_dataset

from rp2_utils.errors import UsageError
from rp2_utils.loading.builder import WANTED_SPLITS, RedPajamaV2Builder
from rp2_utils.loading.spool import Journal
from rp2_utils.options.parsed import ACCEPTED
from rp2_utils.reports import ReadReport
from rp2_utils.steps.validation import TRAIN, VALIDATION

_FOR_BUILDING = (
    "cache_dir",
    "features",
    "storage_options",
    "writer_batch_size",
    "data_dir",
    "data_files",
)
_FOR_PREPARING = ("download_config", "download_mode", "verification_mode", "num_proc")
_NAME = "red_pajama_data_v2"
# The producer's repository, a fork or clone of it, or the script.
_REPOSITORY = re.compile(r"(?:^|/)redpajama-data-v2(?:\.py)?/?$", re.IGNORECASE)
_REPORT = "_rp2_report"


def load_dataset(given: dict[str, Any]) -> Any:
    """Load the dataset. `given` has every argument of `rp2_utils.load_dataset`, by name."""
    options = {key: given[key] for key in ACCEPTED["load_dataset"]}
    options["name"], clone = _config_and_clone(given["path"], given["name"])
    if options["source"] is None:
        options["source"] = clone
    if given["streaming"] and given["num_proc"] is not None:
        raise UsageError("num_proc does not apply to a stream. Use a DataLoader with workers.")
    tokens = (
        given["token"],
        given["use_auth_token"],
        getattr(given["download_config"], "token", None),
    )
    wanted = [split for split in (TRAIN, VALIDATION) if split in str(given["split"])]
    if VALIDATION in wanted and not given["validation"]:
        raise UsageError('split="validation" needs a share to hold out, as in validation="0.1%".')
    builder = _InstalledBuilder(
        config_name=options.pop("name"),
        token=next((token for token in tokens if token is not None), None),
        **{key: given[key] for key in _FOR_BUILDING if given[key] is not None},
        **options,
        **{WANTED_SPLITS: wanted},
    )
    if given["streaming"]:
        return _with_report(builder.as_streaming_dataset(split=given["split"]), builder.journals)
    with ExitStack() as stack:
        if not builder.reader.options.progress and datasets.is_progress_bar_enabled():
            datasets.disable_progress_bar()
            stack.callback(datasets.enable_progress_bar)
        preparing = {key: given[key] for key in _FOR_PREPARING}
        builder.download_and_prepare(storage_options=given["storage_options"], **preparing)
        in_memory = given["keep_in_memory"]
        if in_memory is None:
            in_memory = is_small_dataset(builder.info.dataset_size)
        loaded = builder.as_dataset(split=given["split"], in_memory=in_memory)
    return _with_report(loaded, builder.reports)


def report_of(loaded: Any) -> ReadReport:
    if isinstance(loaded, dict) and loaded:
        loaded = next(iter(loaded.values()))
    report: ReadReport | Journal | None = getattr(loaded, _REPORT, None)
    if report is None:
        raise UsageError(
            "report_of takes what rp2_utils.load_dataset returned, before any map, filter or "
            "shuffle. Keep that in a variable of its own."
        )
    return report.report() if isinstance(report, Journal) else report


class _InstalledBuilder(RedPajamaV2Builder):
    """`datasets` 2 and 3 make a lock file beside a builder's package, unless it is their own.

    Ours may be installed read-only, so the instance names a module of theirs that does no I/O.
    """

    def __init__(self, **arguments: Any) -> None:
        self.__module__ = "datasets.exceptions"
        super().__init__(dataset_name=_NAME, **arguments)
        self.name = self.info.builder_name = _NAME


def _config_and_clone(path: object, name: str | None) -> tuple[str | None, str | None]:
    """The config's name, and the sample's folder if `path` is a local clone that has it.

    The first argument is either the producer's path, as in `datasets`, or the config's name.
    """
    if path is None:
        return name, None
    if not _REPOSITORY.search(str(path)):
        if name is not None:
            raise UsageError(
                f"{path} is not togethercomputer/RedPajama-Data-V2. Give a mirror as source=."
            )
        return str(path), None
    sample = os.path.join(str(path), "sample")
    return name, sample if str(name).lower() == "sample" and os.path.isdir(sample) else None


def _with_report(loaded: Any, reports: Mapping[str, ReadReport | Journal]) -> Any:
    """Attach to each split its report, for `report_of` to find."""
    if isinstance(loaded, dict | list):
        for part in loaded.values() if isinstance(loaded, dict) else loaded:
            _with_report(part, reports)
    else:
        setattr(loaded, _REPORT, reports.get(str(loaded.split)) or next(iter(reports.values())))
    return loaded
