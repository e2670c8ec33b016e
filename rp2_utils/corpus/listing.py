"""Listings: text files of tags, paths or URLs, one a line."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import UsageError, without_secrets

MAX_LINE = 4096
_TRAILER = re.compile(r"(?:^|\s)#.*|\?.*")


def parse_listing(file: IO[bytes], name: str) -> Iterator[Shard]:
    text = io.TextIOWrapper(file, encoding="utf-8-sig")
    try:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise UsageError(
                    f"{name}, line {number}: longer than {MAX_LINE} characters. "
                    "Put one tag, path or URL on each line."
                )
            if entry := _TRAILER.sub("", line).strip().strip("\"',; \t"):
                yield _shard(entry, f"{name}, line {number}")
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None


def read_listing(path: Path) -> Iterator[Shard]:
    try:
        with path.open("rb") as file:
            yield from parse_listing(file, str(path))
    except OSError as error:
        raise UsageError(f"listing {path}: {error.strerror}. Check the path.") from None


def _shard(entry: str, place: str) -> Shard:
    entry = entry.lower().replace("\\", "/")
    shard = Shard.named(entry)
    # Two entries on one line would otherwise count as the last alone.
    if shard is None or len(re.findall(r"/[a-z]{2}_(?:head|middle|tail)\b", entry)) > 1:
        shown = without_secrets(entry)[:120]
        raise UsageError(
            f"{place}: {shown!r} does not name one shard of the corpus. Write a tag such as "
            "2023-06/0708/en_middle, or a file's path or URL, or start the line with #."
        )
    return shard
