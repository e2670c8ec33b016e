"""Work in stages, where each task writes files. It resumes after a kill."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import msgspec

from rp2_utils.corpus.versions import digest_of
from rp2_utils.run.destination import check_seen
from rp2_utils.run.loop import JobLoop
from rp2_utils.run.records import FileEntry, Record
from rp2_utils.run.reuse import Basis, StoredFiles, can_reuse
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.source import Store

Item = TypeVar("Item")
# Given an item and the start of a path that is its own, writes files and returns their entries.
Task = Callable[[Item, str], list[FileEntry]]


def digest_of_files(files: object) -> str:
    """Of file entries, alone or among other values."""
    return digest_of(msgspec.to_builtins(files))


@dataclass(frozen=True)
class Stages:
    """A task is done again if its files have changed, or if any task of an earlier stage was."""

    folder: Folder
    name: str
    loop: JobLoop
    # A digest of the first stage's inputs, and then one of each stage's files. All copies made by
    # `within` share the list.
    history: list[str] = field(default_factory=list)

    def within(self, name: str) -> "Stages":
        return replace(self, name=f"{self.name}/{name}")

    def branch(self) -> "Stages":
        """For stages on whose files the later ones do not depend."""
        return replace(self, history=list(self.history))

    def run(
        self, name: str, task: Task[Item], items: Iterable[Item], store: Store | None = None
    ) -> list[FileEntry]:
        """The files of all tasks, in the items' order. They are in `store`, or else our folder."""
        place, basis = f"{self.name}/{name}", Basis(after=digest_of(self.history))
        files: dict[int, list[FileEntry]] = {}
        stored = StoredFiles(store or self.folder)

        def is_done(numbered: tuple[int, Item]) -> bool:
            record = Record.load(self.folder, f"{place}/{numbered[0]}.json")
            if is_usable := can_reuse(record, basis, stored):
                files[numbered[0]] = record.files or []
            elif record.files is not None:  # its files are about to be replaced
                self.folder.delete(f"{place}/{numbered[0]}.json")
            return is_usable

        def save(numbered: tuple[int, Item], made: list[FileEntry]) -> None:
            if isinstance(where := store or self.folder, Folder):
                check_seen(made, where)
            Record(made, after=basis.after).save(self.folder, f"{place}/{numbered[0]}.json")
            files[numbered[0]] = made

        with self.loop.progress(name, None, "part") as progress:
            progress.leaves_a_line = False
            self.loop.run(partial(_run, task, place), enumerate(items), save, progress, is_done)
        entries = [entry for number in sorted(files) for entry in files[number]]
        self.history.append(digest_of_files(entries))
        return entries


def _run(task: Task[Any], place: str, numbered: tuple[int, Any]) -> list[FileEntry]:
    return task(numbered[1], f"{place}/{numbered[0]}")
