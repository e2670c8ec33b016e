"""Why a source may lack a file of the corpus or of an export, and what to do about it."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from rp2_utils.corpus.shard import DOCUMENTS, PUBLIC_HOST, Shard, shard_of_file
from rp2_utils.errors import MissingFileError
from rp2_utils.storage.download_requests import FOLDER as REQUESTS
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.source import (
    Source,
    Store,
)


@contextmanager
def explaining_absence(source: Source, path: str) -> Iterator[None]:
    """Add the likely cause and the cure to a MissingFileError about a shard's file."""
    try:
        yield
    except MissingFileError as error:
        if path.startswith("data/"):
            cause = f"not in {source.label}. Run the command that made the export again."
            raise MissingFileError.about(path, cause) from None
        if not (shard := shard_of_file(path)):
            raise
        raise MissingFileError.about(
            path,
            f"not found ({error.cause}), and not in the index of missing "
            f"files.{source.hint()} {_cure_for_absence(source, shard)}",
        ) from None


def _cure_for_absence(source: Source, shard: Shard) -> str:
    """The index tells what the public host lacks. What a copy lacks is for its owner to mend."""
    if source.label == PUBLIC_HOST:
        return "Run `rp2 index refresh`, in case the producer has listed it since."
    if not isinstance(source, Store):
        return (
            "A web server cannot be listed, so every selected shard must be on it. Put the file "
            "there, or select only what it holds, with the selectors or --listing."
        )
    if not isinstance(source, Folder):
        return "Copy the file to the bucket, or narrow the selection."
    cure = "Fetch it with `rp2 download`, or narrow the selection."
    if not source.holds(shard.path(DOCUMENTS)) and any(source.walk(REQUESTS)):
        withdraw = f"rp2 withdraw {shlex.quote(source.label)}"
        cure = f"If its source lacks the shard, withdraw the request with `{withdraw}`. If not, "
        cure += "run `rp2 download` again."
    return cure
