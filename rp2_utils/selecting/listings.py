"""Selections that come from a list: the user's `listing`, and that of the `sample` config."""

import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rp2_utils.corpus.selection import Selection, parse_listing, read_listing
from rp2_utils.corpus.shard import Shard
from rp2_utils.corpus.versions import cache_folder
from rp2_utils.errors import MissingFileError, StorageError, TransferError, UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.storage.damage import local_copy
from rp2_utils.storage.fetch import fetch_bytes, put_bytes
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.locate import locate, scheme_of, source_of
from rp2_utils.storage.source import Source

SAMPLE_LIST = "sample_listings.txt"


def listed_shards(listing: str, options: Options) -> Iterator[Shard]:
    if not scheme_of(listing):
        yield from read_listing(Path(listing))
        return
    address, mark, query = listing.partition("?")
    folder, _, name = address.rpartition("/")
    source = locate(f"{folder}{mark}{query}", options)
    try:
        file = local_copy(source, name)
    except MissingFileError as error:
        raise UsageError(f"listing {error}. Check the URL.") from None
    with file:
        file.seek(0)
        yield from parse_listing(file, f"{source.label}/{name}")


def sample_shards(options: Options, source: Source | None, token: str | bool | None) -> Selection:
    """From the source's own copy of the list, or else from our cache, or else from the Hub."""
    if source and options.source:
        with suppress(MissingFileError):
            return _parsed(fetch_bytes(source, SAMPLE_LIST))
    with suppress(MissingFileError, UsageError):
        return _parsed(fetch_bytes(_cache(), SAMPLE_LIST))
    try:
        data = fetch_bytes(source_of(replace(options, source=None), token), SAMPLE_LIST)
        selection = _parsed(data)
    except (MissingFileError, UsageError) as error:
        cure = "Check HF_ENDPOINT, or use sample-10B."
        raise TransferError(
            f"the Hub gave no usable list of the sample ({error}). {cure}"
        ) from None
    with suppress(StorageError):  # without a cache, the next run asks the Hub again
        put_bytes(_cache(), SAMPLE_LIST, data)
    return selection


def forget_sample_list() -> None:
    _cache().delete(SAMPLE_LIST)


def _cache() -> Folder:
    return replace(Folder.at(cache_folder()), temporary=".")


def _parsed(data: bytes) -> Selection:
    if not (selection := Selection.of(parse_listing(io.BytesIO(data), SAMPLE_LIST))):
        raise UsageError(f"{SAMPLE_LIST} names no shard. Fetch it again from the Hub.")
    return selection
