"""Work in stages, where each task writes files. It resumes after a kill."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from rp2_utils.corpus.versions import digest_of
from rp2_utils.errors import MissingFileError
from rp2_utils.request.freshness import FileEntry, Receipt, are_intact
from rp2_utils.run.loop import JobLoop
from rp2_utils.transfer.fetch import fetch_bytes, put_bytes
from rp2_utils.transfer.folder import Folder
from rp2_utils.transfer.source import Store

Item = TypeVar("Item")
# Given an item and the start of a path that is its own, writes files and returns their entries.
Task = Callable[[Item, str], list[FileEntry]]


def read_receipt(folder: Folder, path: str) -> Receipt:
    """Empty if it is absent or damaged: the work is then done again."""
    try:
        return dict(json.loads(fetch_bytes(folder, path)))
    except (MissingFileError, ValueError):
        return {}


@dataclass(frozen=True)
class Stages:
    """A task is done again if its files have changed, or if any task of an earlier stage was.

    `name` must change whenever the inputs of the first stage do.
    """

    folder: Folder
    name: str
    loop: JobLoop
    # A digest of each earlier stage's files. All copies made by `within` share the list.
    history: list[str] = field(default_factory=list)

    def within(self, name: str) -> "Stages":
        return replace(self, name=f"{self.name}/{name}")

    def run(
        self, name: str, task: Task[Item], items: Iterable[Item], store: Store | None = None
    ) -> list[FileEntry]:
        """The files of all tasks, in the items' order. They are in `store`, or else our folder."""
        place, after = f"{self.name}/{name}", digest_of(self.history)
        files: dict[int, list[FileEntry]] = {}

        def is_done(numbered: tuple[int, Item]) -> bool:
            receipt = read_receipt(self.folder, f"{place}/{numbered[0]}.json")
            if receipt.get("after") != after or not are_intact(
                store or self.folder, receipt["files"]
            ):
                return False
            files[numbered[0]] = receipt["files"]
            return True

        def record(numbered: tuple[int, Item], made: list[FileEntry]) -> None:
            receipt = json.dumps({"after": after, "files": made}).encode()
            put_bytes(self.folder, f"{place}/{numbered[0]}.json", receipt)
            files[numbered[0]] = made

        with self.loop.progress(name, None, "part") as progress:
            progress.leaves_a_line = False
            self.loop.run(partial(_run, task, place), enumerate(items), record, progress, is_done)
        entries = [entry for number in sorted(files) for entry in files[number]]
        self.history.append(digest_of(entries))
        return entries


def _run(task: Task[Any], place: str, numbered: tuple[int, Any]) -> list[FileEntry]:
    return task(numbered[1], f"{place}/{numbered[0]}")
