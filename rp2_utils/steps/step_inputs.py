"""What decides a step's results: its code, the user's modules, its values and its files."""

import functools
import hashlib
import logging
import os
import socket
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from rp2_utils.digests import digest_of
from rp2_utils.errors import StepError
from rp2_utils.steps.code_identity import STEP_FILE_MODULE, Survey, imports_of
from rp2_utils.steps.file_digests import digest_of_file, stamp_of
from rp2_utils.steps.module_values import (
    globals_among,
    is_same_in_workers,
    settings_in,
    variables_read,
)
from rp2_utils.steps.named_files import MOST_FILES, NamedFiles, Project, named_files
from rp2_utils.steps.read_files import ReadFiles, is_users_data
from rp2_utils.steps.user_modules import (
    Mentions,
    UserModule,
    globals_of,
    imported_by,
    imported_by_string,
    is_users_file,
    reached_from,
    user_module,
)
from rp2_utils.steps.written_files import WrittenFiles, open_for_writing
from rp2_utils.stored.settings import InputDigests

_LISTING_CALLS = frozenset({"listdir", "scandir", "iterdir", "walk", "glob", "iglob", "rglob"})
_EMPTY = hashlib.sha256().hexdigest()[:16]


@dataclass(frozen=True)
class StepInputs:
    # Digests of the step's own code and values, of each module by its name, of each global by
    # its description, and of each named file by its label.
    code: str
    modules: dict[str, str]
    values: dict[str, str]
    files: dict[str, str]
    # What cannot be compared between runs, if anything.
    unidentified: str | None
    named: NamedFiles
    written: WrittenFiles
    # What a worker's copy of each module must have as its `UserModule.digest`.
    sources: dict[str, str]
    # The digest that a worker must find for a global, by its module and name.
    shared_globals: dict[tuple[str, str], str]
    assigned: set[str]  # the attributes that the step sets, which may be a module's
    changed: set[str]  # those, and the globals and attributes that its modules change as it runs
    project: Project
    # The job's working folder, machine and process.
    folder: str
    process: tuple[str, int]
    # The files of the step's own code and of its modules.
    code_files: list[str]
    # Digests of the files that have changed since other work with these inputs read them. They
    # give this work an identity of its own.
    renewed: list[dict[str, str]] = field(default_factory=list)
    # The stamp that each named file, and each file that was read, had at its last comparison.
    _stamps: dict[str, object] = field(default_factory=dict)
    _read_stamps: dict[str, object] = field(default_factory=dict)
    # Digests from the batch in hand. They are noted only if it succeeds, and so gives rows.
    _unnoted: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, function: Any, columns: list[str]) -> Self:
        project = Project(_source_of(function))
        survey = Survey(function, project.shortened)
        modules, used, named = _follow(survey, project)
        code = digest_of([survey.digest, columns])
        digests = {name: one.digest for name, one in modules.items()}
        # A worker imports the step's own module too, unless that is a script or a file of steps.
        imported = (one for one in survey.own_files if not STEP_FILE_MODULE.fullmatch(one))
        own = filter(None, (user_module(one, (), survey.assigned) for one in imported))
        every = {one.name: one for one in own} | modules
        sources = {name: one.digest for name, one in every.items()}
        start = Mentions(
            names={*used.names, getattr(function, "__name__", type(function).__name__)}
        )
        changed = reached_from(start, every.values()).changed | survey.assigned
        values, shared, unknown = {}, {}, [survey.unidentified]
        loaded = {*_loaded(survey), *survey.own_files}
        for module, name in globals_among(used.names_in_functions - changed, every, loaded):
            value = globals_of(module.name)[name]
            digest = _digest_of_global(value, changed, project)
            if is_same_in_workers(module, name):
                shared[module.name, name] = digest
            if name in module.reassigned:  # the program has set it, perhaps to a model
                whole = Survey(value, project.shortened)
                digest, unknown = whole.digest, [*unknown, whole.unidentified]
            if module.name in modules:
                values[f"the global {name} of the module {module.name}"] = digest
        written = WrittenFiles(digest_of([code, digests]), project, named, used.names)
        code_files = [*survey.own_files.values(), *(str(one.file) for one in modules.values())]
        labels = _labels_that_count(named, written, code_files)
        sizes = Counter(named.found_in[label] for label in labels if label in named.found_in)
        too_large = [folder for folder, size in sizes.items() if size > MOST_FILES]
        files = {
            label: _digest_of_all(named.files[label])
            for label in labels
            if named.found_in.get(label) not in too_large
        }
        unknown += [f"folder of over {MOST_FILES:,} files ({folder})" for folder in too_large]
        unidentified = next(filter(None, unknown), None)
        for_workers = sources, shared, survey.assigned, changed, project, os.getcwd(), _process()
        inputs = cls(
            code, digests, values, files, unidentified, named, written, *for_workers, code_files
        )
        return inputs.apart_from(ReadFiles(inputs.digests(), {}))

    def apart_from(self, read: ReadFiles) -> Self:
        """With an identity under which no work has read a file that has changed since."""
        inputs = self
        while stale := inputs._now_otherwise(read):
            inputs = replace(inputs, renewed=[*inputs.renewed, stale])
            read = ReadFiles(inputs.digests(), {})
        return inputs

    def digests(self) -> InputDigests:
        folders = sorted(self.named.listed & set(map(self.named.found_in.get, self.files)))
        return InputDigests(self.code, self.modules, self.values, self.files, folders, self.renewed)

    def _now_otherwise(self, read: ReadFiles) -> dict[str, str]:
        """The present digest of each file that has changed since it was read."""
        then = {label: one for label, one in read.digests().items() if label not in self.written}
        now = {label: digest_of_file(self.project.path(label)) for label in then}
        return {label: digest for label, digest in now.items() if digest != then[label]}

    def changes_since(
        self, recorded: InputDigests, read: ReadFiles, counts_new_files: bool
    ) -> list[str]:
        """What has changed since work began with the `recorded` inputs, in words."""
        modules = _differing(self.modules, recorded.modules)
        changes = [f"the module {name}" for name in modules]
        if self.code != recorded.code:
            return ["its code, or a value that it uses, or the order of a dict", *changes]
        files, stale = recorded.files, self._now_otherwise(read)
        within = "" if counts_new_files else tuple(f"{folder}/" for folder in recorded.folders)
        labels = {*files, *(label for label in self.files if label.startswith(within))}
        for label in sorted(labels - stale.keys()):
            # An empty file that has gone was a flag, such as one that pauses the step.
            is_same = self.files.get(label, _EMPTY) == files.get(label)
            if not is_same and label not in self.written:
                how = " (gone)" if label not in self.files else "" if label in files else " (new)"
                changes.append(f"the file {label}{how}")
        changes += [f"the file {label}" for label in stale]
        return changes + ([] if modules else _differing(self.values, recorded.values))

    def check_modules_here(self, step: str) -> None:
        """Refuse, in a worker, if a module or one of its globals is not the job's."""
        for name, digest in self.sources.items():
            module = user_module(name, self.named.folders, self.assigned)
            if module and module.digest != digest:
                raise _other_input(step, f"the module {name} ({module.file})")
        self._stamps.clear()  # they may have come from another machine
        for (home, name), digest in self.shared_globals.items():
            held = globals_of(home) if _process() != self.process else {}
            if name in held and _digest_of_global(held[name], self.changed, self.project) != digest:
                raise _other_input(step, f"the global {name} of the module {home}")

    def watching(self, read: ReadFiles) -> AbstractContextManager[None]:
        return self.written.watching(functools.partial(self._note_read, read))

    def _note_read(self, read: ReadFiles, path: str) -> None:
        label = self.project.label(path)
        is_named = self.written.label_of(path) in self.files
        if is_named or label in self._read_stamps or len(self._read_stamps) > MOST_FILES:
            return
        if not is_users_data(path, label) or label in self.written:
            return
        if not read.first_digest(label):
            if not self.written.is_older(path):
                return
            self._unnoted[label] = digest_of_file(path)
        self._read_stamps[label] = None
        if len(self._read_stamps) > MOST_FILES:
            logging.getLogger("rp2_utils").warning(
                "A step reads over %d files, and a change to the others will go unnoticed. Give "
                "it a version, and raise that when they change.",
                MOST_FILES,
            )

    def check_files_here(self, step: str, labels: Iterable[str], read: ReadFiles) -> None:
        """Refuse, in a worker, if one of these files, or one that it has read, is not the job's."""
        for label in self.files.keys() & labels:
            stamps = list(map(stamp_of, self.named.files[label]))
            if self._stamps.get(label) != stamps:
                if label not in self.written and self._differs_here(label):
                    raise _other_input(step, f"the file {label}")
                self._stamps[label] = stamps
        for label, known in list(self._read_stamps.items()):
            if (stamp := stamp_of(path := self.project.path(label))) != known:
                if (seen := self._unnoted.pop(label, None)) and not read.first_digest(label):
                    read.note(label, seen)
                first = read.first_digest(label)
                is_other = first and {seen or first, digest_of_file(path)} != {first}
                if is_other and label not in self.written:
                    raise _other_input(step, f"the file {label}")
                self._read_stamps[label] = stamp

    def _differs_here(self, label: str) -> bool:
        # A relative name is opened from the worker's own working folder.
        relative = os.path.normpath(os.path.join(self.folder, label))
        paths = self.named.files[label]
        here = [label if one == relative and os.path.isfile(label) else one for one in paths]
        if not (here := list(filter(os.path.isfile, here))):
            # The step may not need a file here, but the Hub would stand in for a model's folder.
            return self.named.found_in.get(label) in self.named.models
        # Another worker may be writing it, and mark it only when its batch is done.
        suspects = (one for one in here if os.path.realpath(one) in self.written.suspects)
        if any(os.path.getmtime(one) > self.written.began - 1 for one in suspects):
            return False
        return _digest_of_all(here) != self.files[label]


def _other_input(step: str, what: str) -> StepError:
    return StepError(
        f"step {step}: on {socket.gethostname()}, {what} is not the one that this job began with. "
        "Put the same one on every machine, leave it unchanged while the job runs, and start "
        "again any process that imported an older one. "
        "A worker does not get what the program sets in a module, so pass that to the step. "
        "If the difference is harmless, give the step a version."
    )


def _process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def _differing(now: Mapping[str, str], then: Mapping[str, str]) -> list[str]:
    return sorted(name for name in {*now, *then} if now.get(name) != then.get(name))


def _digest_of_global(value: Any, changed: Collection[str], project: Project) -> str:
    return Survey(settings_in(value, changed), project.shortened).digest


def _digest_of_all(paths: Iterable[str]) -> str:
    return "+".join(dict.fromkeys(map(digest_of_file, paths)))


def _source_of(function: Any) -> Path | None:
    """The file that defines the step, if that is the user's. A notebook has none."""
    while isinstance(function, functools.partial):
        function = function.func
    for module in (getattr(function, "__module__", None), "__main__"):
        file = globals_of(str(module)).get("__file__")
        if file and is_users_file(path := Path(file).absolute()):
            return path
    return None


def _loaded(survey: Survey) -> set[str]:
    return {name for module in survey.modules for name in imports_of(module)}


def _follow(survey: Survey, project: Project) -> tuple[dict[str, UserModule], Mentions, NamedFiles]:
    """The user's modules, all that is mentioned, and the files that it names."""
    loaded = _loaded(survey)
    wanted = {*loaded, *survey.imports, *imported_by_string(survey.names, survey.strings)}
    own_files = (Path(file).absolute() for file in survey.own_files.values())
    own = {file.parent for file in own_files if "__file__" in survey.names and is_users_file(file)}

    def modules_with(folders: Iterable[str]) -> dict[str, UserModule]:
        return imported_by(wanted, lambda name: user_module(name, folders, survey.assigned))

    modules = modules_with(())
    while True:
        used = reached_from(Mentions(survey.strings, survey.names, survey.names), modules.values())
        changed = used.changed | survey.assigned
        for module, name in globals_among(used.names - changed, modules, loaded):
            settings = settings_in(globals_of(module.name)[name], changed)
            used.strings |= Survey(settings, project.shortened).strings
        used.strings.update(variables_read(used).values())  # one may hold a path
        if "expandvars" in used.names:
            used.strings.update(list(map(os.path.expandvars, used.strings)))
        homes = own | {one.file.parent for one in modules.values() if one.uses_its_place}
        near = sorted(str(folder) for home in homes for folder in _near(home, project))
        beside = {os.path.dirname(os.getcwd()): ".."} if ".." in used.strings else {}
        beside |= {str(Path.home()): "~"} if used.names & {"home", "expanduser"} else {}
        beside |= dict.fromkeys(near, ".")
        named = named_files(used.strings, project, beside, bool(_LISTING_CALLS & used.names))
        # Code that adds a folder to sys.path can import from there.
        more = modules_with(named.folders) if {"sys", "path"} <= used.names else modules
        if more.keys() <= modules.keys():
            return modules, used, named
        modules |= more


def _near(home: Path, project: Project) -> list[Path]:
    """The folders that code reaches from `__file__`: its own, its parent, and the project's."""
    return [home, home.parent, *(up for up in home.parents if up.is_relative_to(project.root))]


def _labels_that_count(
    named: NamedFiles, written: WrittenFiles, code_files: Iterable[str]
) -> list[str]:
    """Without the files that are written, or that count as code and so without their comments."""
    left_out = open_for_writing() | set(map(_inode_of, code_files))
    return [
        label
        for label, paths in sorted(named.files.items())
        if label not in written and left_out.isdisjoint(map(_inode_of, paths))
    ]


def _inode_of(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
