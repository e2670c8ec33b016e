"""The producer's repository on the Hugging Face Hub.

huggingface_hub gives the address and the token. Its own downloader would send HEAD requests, and
would bypass our retries and validation.
"""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from huggingface_hub import hf_hub_url
from huggingface_hub.utils import build_hf_headers

from rp2_utils.corpus.shard import HUB_REPOSITORY
from rp2_utils.errors import AccessError, without_secrets
from rp2_utils.storage.http import HttpSource
from rp2_utils.storage.source import Body, Version


@dataclass(frozen=True)
class HubSource(HttpSource):
    def open(self, path: str, offset: int, version: Version | None) -> AbstractContextManager[Body]:  # type: ignore[override]
        # The values that huggingface_hub takes for true.
        if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
            raise AccessError(
                f"{path}: it is on the Hub, and HF_HUB_OFFLINE is set. Unset that, or give a local "
                "copy as the source."
            )
        return super().open(path, offset, version)


def hub_source(folder: str, token: str | bool | None, settings: dict[str, Any]) -> HubSource:
    endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or None
    url = hf_hub_url(HUB_REPOSITORY, folder, repo_type="dataset", endpoint=endpoint)
    headers = build_hf_headers(token=token, library_name="rp2_utils")
    return HubSource(without_secrets(url), url=url, headers=headers, **settings)
