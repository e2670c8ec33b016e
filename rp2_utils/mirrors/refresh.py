"""`rp2 index refresh`: rebuild the index of missing files from the producer's lists."""

import datetime
import io

from rp2_utils.corpus.index import LISTS, Index, refreshed_index_path
from rp2_utils.corpus.selection import parse_listing
from rp2_utils.errors import CorruptFileError, MissingFileError, UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.read.selection import forget_sample_list
from rp2_utils.reports import RefreshReport
from rp2_utils.storage.fetch import fetch_bytes, put_bytes
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.hub import hub_source
from rp2_utils.storage.locate import locate, remote_settings
from rp2_utils.storage.source import Source

_UNCHANGED = "The old index stays in force."


def index_refresh(options: Options) -> RefreshReport:
    if options.source:
        lists = locate(options.source, options.network)
    else:
        lists = hub_source("urls", None, remote_settings(options.network))
    new, path = build_index(lists), refreshed_index_path()
    try:
        old = Index.in_force()
    except UsageError:  # a damaged index is a reason to refresh, not an obstacle
        old = Index.bundled()
    put_bytes(Folder.without_records(path.parent), path.name, new.to_json())
    if not options.source:
        forget_sample_list()
    added, removed = sorted(new.files - old.files), sorted(old.files - new.files)
    return RefreshReport(new.source, str(path), len(new.files), added, removed)


def build_index(lists: Source) -> Index:
    """Read the producer's three lists of missing files from this source."""
    files = set()
    for component, word in LISTS.items():
        name = f"missing-{word}.txt"
        data = _fetch(lists, name)
        try:
            found = {shard.path(component) for shard in parse_listing(io.BytesIO(data), name)}
        except UsageError as error:
            raise CorruptFileError(f"{lists.label}: {error} {_UNCHANGED}") from None
        if not found:
            raise CorruptFileError.about(name, f"empty at {lists.label}. {_UNCHANGED}")
        files |= found
    return Index(frozenset(files), lists.label, datetime.date.today().isoformat())


def _fetch(lists: Source, name: str) -> bytes:
    for path in (name, f"urls/{name}"):
        try:
            return fetch_bytes(lists, path)
        except MissingFileError:
            continue
    cure = "Give the folder or URL that holds the three lists."
    raise MissingFileError.about(name, f"not found at {lists.label}. {_UNCHANGED} {cure}")
