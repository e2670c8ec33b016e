"""How large a build's files are, if its user does not say."""

import math
from typing import NamedTuple

from rp2_utils.stored.manifests import BuildManifest
from rp2_utils.stored.settings import Settings

_GB = 10**9


class _Growth(NamedTuple):
    """The size is the lowest multiple of `step` that gives at most `files`, up to `largest`."""

    step: int
    files: int
    largest: int


# Megatron holds six descriptors for each file, so four such builds open under the usual limit of
# 1,024. A file has one writer, so fewer would leave workers idle. At the largest size, the footer
# of a file in `ids/` takes 80 MB to write, and an upload to S3 has 6,000 of its 10,000 parts.
_INDEXED = _Growth(_GB, 32, 100 * _GB)
# Readers of text share files out among their ranks, so these grow only to stay under the Hub's
# 10,000 files in a folder.
_TEXT = _Growth(_GB, 9000, 32 * _GB)
_BY_FORMAT = {
    "megatron": _INDEXED,
    "nanotron": _INDEXED,
    # llm.c's own files have 200 MB. modded-nanogpt holds two in each rank's memory, and reads each
    # with one call, which Linux ends at 2.147 GB.
    "llmc": _Growth(_GB // 5, 9000, 2 * _GB),
    "parquet": _TEXT,
    "jsonl": _TEXT,
}


def default_file_size(format: str, build_bytes: float) -> int:
    step, files, largest = _BY_FORMAT[format]
    return min(largest, step * math.ceil(build_bytes / files / step))


def stored_file_size(earlier: BuildManifest | None, settings: Settings) -> int | None:
    """The size that DEST's build has, unless that is unfinished and `settings` make another."""
    if not earlier:
        return None
    then = earlier.settings
    is_same = earlier.complete or not then.without(Settings.file_size).differences(settings)
    return then.file_size if is_same and then.file_size else None
