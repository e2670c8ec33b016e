"""The user's files that a job reads, with their checksums, under names that show no place."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from rp2_utils.errors import storage_errors
from rp2_utils.kernels.tokenizer import BYTES
from rp2_utils.read.reader import Reader
from rp2_utils.read.step import step_of
from rp2_utils.steps.apply_recipe import ApplyRecipe
from rp2_utils.steps.compute import ComputeSignals
from rp2_utils.steps.continuing import own_steps
from rp2_utils.steps.decontaminate import Decontaminate
from rp2_utils.steps.file_digests import sha256_of_file
from rp2_utils.steps.recipe_files import SHIPPED
from rp2_utils.steps.score import Classifier, Score
from rp2_utils.steps.tokenizer_files import TokenizerFiles
from rp2_utils.steps.user_steps import OwnStep
from rp2_utils.storage.copies import sha256_at
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.locate import label_of, locate, scheme_of
from rp2_utils.storage.manifests import MANIFEST
from rp2_utils.storage.source import sha256_of
from rp2_utils.stored.manifests import DEST, SOURCE, InputFile, base_name, numbered

# The SHA-256 of some files, by path or by name. It is None for a pipe or a URL.
Checksums = dict[str, str | None]


@dataclass(frozen=True)
class _Group:
    """A file or folder that an option names, and the files that are read through it."""

    path: str
    files: Checksums
    # Its names are in the folder of this number, unless that is 1.
    number: int = 1

    def name_of(self, path: str) -> str:
        """A file in or beside the group's own keeps its place, so that a recipe finds it."""
        own, folder = base_name(self.path), f"{os.path.dirname(self.path)}/"
        if path.startswith(f"{self.path}/"):
            return numbered(own + path.removeprefix(self.path), self.number)
        # From a folder above the home folder, the way down would show the user's name.
        is_beside = path.startswith(folder) and not str(Path.home()).startswith(folder)
        is_beside = is_beside and os.path.isabs(path)
        return numbered(path.removeprefix(folder) if is_beside else base_name(path), self.number)

    def named(self) -> list[InputFile]:
        return [InputFile(self.name_of(path), checksum) for path, checksum in self.files.items()]

    def clashes_with(self, taken: Checksums) -> bool:
        """Whether one folder could not hold both its files and those that have their names."""
        own, inside = {one.name: one.sha256 for one in self.named()}, f"{self.name_of(self.path)}/"
        return any(
            name in taken and (taken[name] != own[name] or not own[name]) for name in own
        ) or any(name.startswith(inside) for name in taken.keys() - own.keys())


class InputFiles:
    """The checksums are taken as a job starts, so that they are of the files as it read them."""

    def __init__(
        self, reader: Reader, tokenizer: TokenizerFiles | None, earlier: Iterable[InputFile]
    ) -> None:
        """`earlier` are the inputs of the stages before, so that all fit into one folder."""
        self._reader, options = reader, reader.options
        self._taken: Checksums = {one.name: one.sha256 for one in earlier}
        self._groups: dict[str, _Group] = {}
        self._from_the_hub: list[InputFile] = []
        # The value of each option that names files, with their names in place of their paths.
        self.options: dict[str, Any] = {"steps": self._add_steps()}
        if options.listing:
            self.options["listing"] = self._add_file(options.listing)
        if (recipe := step_of(reader.steps, ApplyRecipe)) and (files := recipe.recipe.files):
            self.options["filter"] = self._add(files[0], _checksums(files))
        if options.word_lists and (computing := step_of(reader.steps, ComputeSignals)):
            self.options["word_lists"] = self._add(
                options.word_lists, _checksums(computing.paths.values())
            )
        if test_sets := step_of(reader.steps, Decontaminate):
            self.options["decontaminate"] = self._add_test_sets(
                options.decontaminate, test_sets.paths
            )
        if score := step_of(reader.steps, Score):
            self.options["score"] = list(map(self._add_classifier, score.classifiers))
        self.options["exclude"] = list(map(self._add_exclusion, options.exclude))
        if tokenizer and os.path.isabs(tokenizer.home):
            self.options["tokenizer"] = self._add(options.tokenizer, _checksums(tokenizer.paths()))
        elif tokenizer and tokenizer.tokenizer.definition:
            self._from_the_hub += [InputFile(tokenizer.tokenizer.name, tokenizer.tokenizer.sha256)]

    def _add(self, given: object, files: Checksums) -> str:
        """Note a group, and return the word by which a command names it."""
        path = _whole_path(given)
        if path not in self._groups:
            groups = (_Group(path, files, number) for number in count(1))
            self._groups[path] = next(one for one in groups if not one.clashes_with(self._taken))
        (group := self._groups[path]).files.update(files)
        self._taken |= {one.name: one.sha256 for one in group.named()}
        name = group.name_of(path)
        has_other_meaning = name in (SOURCE, DEST) or name.lower() in (BYTES, *SHIPPED)
        return f"./{name}" if has_other_meaning or name.startswith("-") else name

    def _add_file(self, given: str) -> str:
        if scheme_of(given) == "file":
            given = locate(given, self._reader.options.network).label
        return self._add(given, _checksums([given]))

    def _add_test_sets(self, given: Sequence[Path], read: Sequence[Path]) -> list[str]:
        """In place of a pattern, the command has the files that it gave."""
        if not all(map(os.path.lexists, given)):
            return [self._add(path, _checksums([path])) for path in read]
        return [
            self._add(one, _checksums(path for path in read if path.is_relative_to(one)))
            for one in given
        ]

    def _add_classifier(self, classifier: Classifier) -> str:
        model, table = classifier.model, classifier.table
        if os.path.isabs(model):
            model = self._add(model, {model: table.sha256})
        elif (listed := InputFile(model, table.sha256)) not in self._from_the_hub:
            self._from_the_hub.append(listed)
        return f"{classifier.column}={model}:{table.label}"

    def _add_exclusion(self, given: str) -> str:
        """A build is known by its manifest, which has the checksum of each of its files."""
        place = locate(given, self._reader.options.network)
        if isinstance(place, Folder) and not place.root.is_dir():
            return self._add_file(given)
        checksum = sha256_at(place, MANIFEST)
        return self._add(place.label, {f"{_whole_path(place.label)}/{MANIFEST}": checksum})

    def _add_steps(self) -> list[str]:
        words = {}
        for step in own_steps(self._reader):
            given, inputs = self._reader.options.steps[step.given], step.inputs
            paths = [*filter(os.path.isfile, inputs.code_files)] if inputs else []
            paths += (
                (path for label in inputs.files for path in inputs.named.files[label])
                if inputs
                else ()
            )
            paths += [self._home_of(step)] if isinstance(given, str) else []
            file = self._add(
                self._home_of(step), {_whole_path(one): sha256_of_file(one) for one in paths}
            )
            if isinstance(given, str):
                words[step.given] = f"{file}:{given.strip().rpartition(':')[2]}"
            else:  # no command can make an object
                words[step.given] = f"{step.name}@{step.description.version}"
        return list(words.values())

    def _home_of(self, step: OwnStep) -> str:
        """The file that has the step, if it has one."""
        if isinstance(given := self._reader.options.steps[step.given], str):
            return _whole_path(given.strip().rpartition(":")[0])
        return _whole_path(next(iter(step.inputs.code_files if step.inputs else ()), step.name))

    def listed(self) -> list[InputFile]:
        """With the files that steps have been seen to read by now, and without those they wrote."""
        groups = {
            path: _Group(path, dict(one.files), one.number) for path, one in self._groups.items()
        }
        for step in own_steps(self._reader):
            if not step.inputs:
                continue
            seen, own = step.files, groups[self._home_of(step)].files
            for label, digest in seen.read.items():
                checksum = sha256_of_file(path := _whole_path(step.inputs.project.path(label)))
                own[path] = checksum if checksum and checksum.startswith(digest) else None
            for label in seen.written:
                own.pop(_whole_path(step.inputs.project.path(label)), None)
        inputs = {one for group in groups.values() for one in group.named()}
        return sorted([*inputs, *self._from_the_hub], key=lambda one: (one.name, one.sha256 or ""))


def _whole_path(given: object) -> str:
    text = str(given)
    return label_of(text) if scheme_of(text) else os.path.abspath(os.path.expanduser(text))


def _checksums(paths: Iterable[object]) -> Checksums:
    return {path: _checksum_of(path) for path in map(_whole_path, paths)}


def _checksum_of(path: str) -> str | None:
    if not os.path.isfile(path):
        return None
    with storage_errors(path), open(path, "rb") as file:
        return sha256_of(file)
