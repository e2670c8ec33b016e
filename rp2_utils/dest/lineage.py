"""How a set was made: for each job, a command that gives the same rows, and the files it read."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import NUMBERS
from rp2_utils.dest.provenance import source_name, step_of
from rp2_utils.dest.publishing import tokenizer_name
from rp2_utils.errors import storage_errors
from rp2_utils.kernels.tokenizer import BYTES
from rp2_utils.options.declared import PARTITIONS, Declared
from rp2_utils.options.flags import ranges_of, words_of
from rp2_utils.options.parsed import Options
from rp2_utils.read.reader import Reader
from rp2_utils.steps.apply_recipe import ApplyRecipe
from rp2_utils.steps.compute import ComputeSignals
from rp2_utils.steps.continuing import own_steps
from rp2_utils.steps.decontaminate import Decontaminate
from rp2_utils.steps.file_digests import sha256_of_file
from rp2_utils.steps.recipe_files import SHIPPED
from rp2_utils.steps.tokenizer_files import TokenizerFiles
from rp2_utils.storage.copies import with_file
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.locate import label_of, locate, scheme_of
from rp2_utils.storage.manifests import MANIFEST
from rp2_utils.storage.source import Store, sha256_of
from rp2_utils.stored.manifests import DEST, SOURCE, InputFile, Manifest, Stage, short_names
from rp2_utils.version import __version__

# The options that say where and how a job runs, and change none of its rows.
_OF_THE_RUN = (
    *("source", "connections", "retry_for", "timeout", "anonymous", "workers", "scheduler"),
    *("rank", "world_size", "memory", "work_dir", "progress"),
)


@dataclass(frozen=True)
class Lineage:
    """It is taken as a job starts, so that it has the files as the job read them."""

    reader: Reader
    command: list[str]
    # The SHA-256 of each of the user's files, and its name, by its path.
    checksums: dict[str, str | None]
    names: dict[str, str]
    runs: list[tuple[int, int]] | None

    @classmethod
    def of(
        cls, job: str, reader: Reader, options: Options, tokenizer: TokenizerFiles | None = None
    ) -> Self:
        """`options` are as the user gave them, with the partition that applies."""
        files = _UsersFiles(reader, tokenizer)
        narrowed, runs = _selectors(reader, options)
        values = {
            one.name: getattr(options, one.name)
            for one in fields(Declared)
            if one.name in options.accepted and one.name not in _OF_THE_RUN
        }
        defaults = Declared()
        given = {name: value for name, value in values.items() if value != getattr(defaults, name)}
        given |= narrowed | files.as_options()
        words = (word for name in values if given.get(name) for word in words_of(name, given[name]))
        command = ["rp2", job, DEST, "--source", SOURCE, *words]
        return cls(reader, command, files.checksums, files.names, runs)

    def stages(self, manifest: Manifest) -> list[Stage]:
        """Those before this job, and this one's, from the rest of its manifest."""
        parent, tokenizer = self.reader.origin.manifest, self.reader.options.tokenizer
        stage = Stage(
            version=__version__,
            command=self.command,
            inputs=self._inputs(),
            settings=manifest.settings.published(),
            rows_read=manifest.rows_read,
            rows_written=manifest.rows_written,
            is_of_demo=source_name(self.reader.options) == "demo",
            runs=self.runs,
            recipe=manifest.recipe.name if manifest.recipe else None,
            test_sets=list(short_names(manifest.decontamination).values()),
            exclusions=manifest.exclusions,
            mask_covers=manifest.mask_covers,
            tokenizer=tokenizer and tokenizer_name(tokenizer),
        )
        return [*(parent.lineage if parent else ()), stage]

    def _inputs(self) -> list[InputFile]:
        """With the files that steps have since been seen to read, and without those they wrote."""
        checksums = dict(self.checksums)
        for step in own_steps(self.reader):
            if not step.inputs:
                continue
            files, path_of = step.files, step.inputs.project.path
            for label, digest in files.read.items():
                checksum = sha256_of_file(path := _whole_path(path_of(label)))
                checksums[path] = checksum if checksum and checksum.startswith(digest) else None
            for label in files.written:
                checksums.pop(_whole_path(path_of(label)), None)
        names = short_names(checksums) | self.names
        inputs = (InputFile(names[path], checksum) for path, checksum in checksums.items())
        return sorted(inputs, key=lambda one: one.name)


def _selectors(
    reader: Reader, options: Options
) -> tuple[dict[str, Any], list[tuple[int, int]] | None]:
    """Selectors that name just the job's shards and, if there are none, the shards as runs.

    A mirror gives what it has, so the typed selectors might take more from another one.
    """
    selection, is_strict = reader.selection, options.on_error == "skip" and not options.in_ranges
    # A range takes the shards that a mirror has, where single numbers would skip the others.
    typed: dict[str, Any] = {
        "shards": options.shards if is_strict else [*ranges_of(options.shards)]
    }
    if options.snapshots:
        typed.update(snapshots=sorted(selection.count_by("snapshot")))
    is_mirror = isinstance(reader.source, Store) and not reader.origin.manifest
    if not is_mirror or options.listing or options.name != "default":
        return typed, None
    languages, snapshots, buckets = map(selection.count_by, ("language", "snapshot", "bucket"))
    block = selection.runs[0][0] // NUMBERS
    runs = ((first % NUMBERS, n) for first, n in selection.runs if first // NUMBERS == block)
    numbers = [number for first, length in runs for number in range(first, first + length)]
    partition = next((name for name in PARTITIONS if {*PARTITIONS[name]} == {*buckets}), None)
    if (
        not partition
        or Selection.grid(languages, snapshots, buckets, numbers).runs != selection.runs
    ):
        return typed, list(selection.runs)
    shards = typed["shards"] or [*ranges_of(numbers)]
    return {
        "languages": [*languages],
        "snapshots": sorted(snapshots),
        "partition": partition,
        "shards": shards,
    }, None


def _whole_path(given: object) -> str:
    text = str(given)
    return label_of(text) if scheme_of(text) else os.path.abspath(os.path.expanduser(text))


class _UsersFiles:
    """The files and folders that a job's options name, under names that show no place."""

    def __init__(self, reader: Reader, tokenizer: TokenizerFiles | None) -> None:
        self._reader, options = reader, reader.options
        recipe, test_sets = step_of(reader, ApplyRecipe), step_of(reader, Decontaminate)
        computing = step_of(reader, ComputeSignals)
        # In place of a pattern, the command has the files that it gave.
        self._test_sets: Sequence[Path] = options.decontaminate
        if test_sets and not all(map(os.path.lexists, self._test_sets)):
            self._test_sets = test_sets.paths
        self._recipe = recipe and options.filter
        if options.filter and options.filter.strip().lower().replace("_", "-") in SHIPPED:
            self._recipe = None
        is_local = tokenizer and os.path.isabs(tokenizer.home)
        self._tokenizer = options.tokenizer if is_local else None

        read: list[object] = [
            *(recipe.recipe.files if recipe else ()),
            *filter(None, [options.listing]),
        ]
        read += [*(test_sets.paths if test_sets else ()), *(computing.paths if computing else ())]
        read += tokenizer.paths() if tokenizer and is_local else []
        self.checksums = {path: _checksum_of(path) for path in map(_whole_path, read)}
        self.checksums |= self._of_exclusions()
        self.checksums |= {
            path: sha256_of_file(path) for path in map(_whole_path, self._of_steps())
        }
        named = (*self._test_sets, *options.exclude, options.word_lists, self._tokenizer)
        self.names = _names_of([*map(_whole_path, filter(None, named))], self.checksums)
        if tokenizer and not is_local and tokenizer.tokenizer.definition:
            name = tokenizer.tokenizer.name
            self.checksums[name], self.names[name] = tokenizer.tokenizer.sha256, name

    def _of_exclusions(self) -> dict[str, str | None]:
        """A build is known by its manifest, which has the checksum of each of its files."""
        options, found = self._reader.options, dict[str, str | None]()
        for given in options.exclude:
            place, path = locate(given, options.network), _whole_path(given)
            if isinstance(place, Folder) and not place.root.is_dir():
                found[path] = _checksum_of(str(place.root))
            else:
                found[f"{path}/{MANIFEST}"] = with_file(place, MANIFEST, sha256_of)
        return found

    def _of_steps(self) -> Iterator[str]:
        references = (one for one in self._reader.options.steps if isinstance(one, str))
        yield from (one.strip().rpartition(":")[0] for one in references)
        for inputs in (step.inputs for step in own_steps(self._reader) if step.inputs):
            yield from filter(os.path.isfile, inputs.code_files)
            yield from (path for label in inputs.files for path in inputs.named.files[label])

    def _word(self, given: object) -> str:
        name = self.names[_whole_path(given)]
        is_taken = name.startswith("-") or name.lower() == BYTES or name.lower() in SHIPPED
        return f"./{name}" if is_taken else name

    def as_options(self) -> dict[str, Any]:
        options, steps = self._reader.options, {}
        for step in own_steps(self._reader):
            if isinstance(given := options.steps[step.given], str):
                file, _, name = given.strip().rpartition(":")
                steps[step.given] = f"{self._word(file)}:{name}"
            else:  # no command can make an object
                steps[step.given] = f"{step.name}@{step.description.version}"
        single = {
            "listing": options.listing,
            "filter": self._recipe,
            "word_lists": options.word_lists,
            "tokenizer": self._tokenizer,
        }
        return dict(
            {option: self._word(given) for option, given in single.items() if given},
            steps=list(steps.values()),
            exclude=list(map(self._word, options.exclude)),
            decontaminate=list(map(self._word, self._test_sets)),
        )


def _checksum_of(path: str) -> str | None:
    if not os.path.isfile(path):
        return None
    with storage_errors(path), open(path, "rb") as file:
        return sha256_of(file)


def _names_of(named: list[str], files: Iterable[str]) -> dict[str, str]:
    """A file in a folder that an option names keeps its path within that folder."""
    folders = {
        path: next((one for one in named if path.startswith(f"{one}/")), None) for path in files
    }
    names = short_names({*named, *(path for path, folder in folders.items() if not folder)})
    return names | {
        path: names[folder] + path.removeprefix(folder)
        for path, folder in folders.items()
        if folder
    }
