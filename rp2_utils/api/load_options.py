"""The keywords of `load_dataset` that do not decide its return type, for its overloads."""

from collections.abc import Iterable
from typing import Any, TypedDict

from rp2_utils.options.kinds import StepLike, StrPath, Words


class LoadOptions(TypedDict, total=False):
    snapshots: int | Words | None
    languages: Words | None
    partition: str | None
    shards: int | str | Iterable[int] | None
    listing: StrPath | None
    source: StrPath | None
    retry_for: float
    timeout: float
    anonymous: bool
    connections: int | None
    dedupe: bool | str
    filter: StrPath | None
    compute: str | None
    word_lists: StrPath | None
    steps: StepLike | Iterable[StepLike] | None
    decontaminate: StrPath | Iterable[StrPath] | None
    decontaminate_fields: Words | None
    mask: Words | None
    layout: str | None
    columns: Words | None
    on_error: str
    validation: float | str
    progress: bool
    cache_dir: StrPath | None
    num_proc: int | None
    keep_in_memory: bool | None
    token: bool | str | None
    features: Any
    download_config: Any
    download_mode: Any
    verification_mode: Any
    storage_options: dict[str, Any] | None
    writer_batch_size: int | None
    data_dir: None
    data_files: None
    use_auth_token: bool | str | None
    trust_remote_code: bool | None
    revision: Any
    script_version: Any
    save_infos: bool | None
    ignore_verifications: Any
    task: Any
