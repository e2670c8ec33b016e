"""`load_dataset` for every version of `datasets`, those that refuse scripts included."""

from typing import Any

from datasets.utils.info_utils import is_small_dataset

from rp2_utils.errors import UsageError
from rp2_utils.hub.builder import RedPajamaV2Builder

_FOR_PREPARING = ("download_config", "download_mode", "verification_mode", "num_proc")
# These concern fetching a script, and there is none to fetch.
_FOR_SCRIPTS = ("trust_remote_code", "revision", "save_infos")
_NAME = "red_pajama_data_v2"
_PRODUCERS_PATH = "togethercomputer/redpajama-data-v2"


class _InstalledBuilder(RedPajamaV2Builder):
    """`datasets` 2 and 3 make a lock file beside a builder's package, unless it is their own.

    Ours may be installed read-only, so the instance names a module of theirs that does no I/O.
    """

    def __init__(self, **arguments: Any) -> None:
        self.__module__ = "datasets.exceptions"
        super().__init__(dataset_name=_NAME, **arguments)
        self.name = self.info.builder_name = _NAME


def load_dataset(
    name: str | None = None,
    *,
    split: Any = None,
    streaming: bool = False,
    keep_in_memory: bool | None = None,
    **arguments: Any,
) -> Any:
    """Load a subset of RedPajama-Data-V2 as `datasets.load_dataset` would, and return its types.

    `name` is the config. Our options are `source`, `snapshots`, `languages`, `partition`, `shards`,
    `listing`, `dedupe`, `filter`, `layout`, `columns`, `on_error`, `retry_for`, `timeout` and
    `anonymous`. The other arguments, such as `cache_dir` and `num_proc`, are those of `datasets`.
    """
    if str(name).lower() == _PRODUCERS_PATH:
        raise UsageError("the first argument is the config, such as 'default'. Drop the path.")
    preparing = {key: arguments.pop(key, None) for key in _FOR_PREPARING}
    if streaming and preparing["num_proc"] is not None:
        raise UsageError("num_proc does not apply to a stream. Use a DataLoader with workers.")
    for key in _FOR_SCRIPTS:
        arguments.pop(key, None)
    if "token" not in arguments and preparing["download_config"]:
        arguments["token"] = preparing["download_config"].token
    builder = _InstalledBuilder(config_name=name, **arguments)
    if streaming:
        return builder.as_streaming_dataset(split=split)
    builder.download_and_prepare(storage_options=arguments.get("storage_options"), **preparing)
    if keep_in_memory is None:
        keep_in_memory = is_small_dataset(builder.info.dataset_size)
    return builder.as_dataset(split=split, in_memory=keep_in_memory)
