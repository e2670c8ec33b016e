"""The folder in which the package keeps what it can make again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("RP2_CACHE") or Path(base, "rp2_utils")).expanduser()
