"""What decides a step's results: its code, the user's modules, and the files that it names."""

import functools
import hashlib
import os
import socket
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any, Self

from rp2_utils.corpus.versions import digest_of
from rp2_utils.errors import StepError
from rp2_utils.steps.code_identity import STEP_FILE_MODULE, Survey, imports_of
from rp2_utils.steps.file_digests import digest_of_file
from rp2_utils.steps.named_files import MOST_FILES, NamedFiles, Project, named_files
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

_LISTING_CALLS = frozenset({"listdir", "scandir", "iterdir", "walk", "glob", "iglob", "rglob"})
_EMPTY = hashlib.sha256().hexdigest()[:16]
_SETTING = str | int | float | PurePath


@dataclass(frozen=True)
class StepInputs:
    # Digests of the step's own code and values, of each module by its name, and of each file by
    # its label.
    code: str
    modules: dict[str, str]
    files: dict[str, str]
    # What cannot be compared between runs, if anything.
    unidentified: str | None
    named: NamedFiles
    written: WrittenFiles
    # What a worker's copy of each module must have as its `UserModule.digest`.
    sources: dict[str, str]
    assigned: set[str]  # the attributes that the step sets, which may be a module's
    # The job's working folder, and when it began.
    folder: str
    began: float

    @classmethod
    def of(cls, function: Any, columns: list[str]) -> Self:
        project = Project(_source_of(function))
        survey = Survey(function, project.shortened)
        modules, held, used, named = _follow(survey, project)
        code = digest_of([survey.digest, columns])
        digests = {
            name: digest_of([one.digest, _digest_of_settings(held.get(name, {}), project)])
            for name, one in modules.items()
        }
        written = WrittenFiles(digest_of([code, digests]), project, named, used.strings, used.names)
        # A worker imports the step's own module too, unless that is a script or a file of steps.
        imported = (one for one in survey.own_files if not STEP_FILE_MODULE.fullmatch(one))
        own = (user_module(one, (), survey.assigned) for one in imported)
        sources = {one.name: one.digest for one in (*filter(None, own), *modules.values())}
        code_files = [*survey.own_files.values(), *(str(one.file) for one in modules.values())]
        labels = _labels_that_count(named, written, code_files)
        sizes = Counter(named.found_in[label] for label in labels if label in named.found_in)
        too_large = [folder for folder, size in sizes.items() if size > MOST_FILES]
        files = {
            label: _digest_of_all(named.files[label])
            for label in labels
            if named.found_in.get(label) not in too_large
        }
        unknown = [f"folder of over {MOST_FILES:,} files ({folder})" for folder in too_large]
        unidentified = next(filter(None, [survey.unidentified, *unknown]), None)
        place = os.getcwd(), time.time()
        return cls(
            code, digests, files, unidentified, named, written, sources, survey.assigned, *place
        )

    def to_json(self) -> dict[str, Any]:
        """`folders` are those in which a new file is a change."""
        whole = (self.named.models | self.named.listed) & {
            self.named.found_in.get(label) for label in self.files
        }
        folders = sorted(whole | self.named.models)
        return {"code": self.code, "modules": self.modules, "files": self.files, "folders": folders}

    def changes_since(self, recorded: Mapping[str, Any], counts_new_files: bool) -> list[str]:
        """What has changed since work began with the inputs that `to_json` gave, in words."""
        modules, files = recorded["modules"], recorded["files"]
        changes = [
            f"the module {name}"
            for name in sorted(self.modules.keys() | modules.keys())
            if self.modules.get(name) != modules.get(name)
        ]
        if self.code != recorded["code"]:
            return ["its code, or a value that it uses, or the order of a dict", *changes]
        within = "" if counts_new_files else tuple(f"{folder}/" for folder in recorded["folders"])
        labels = {*files, *(label for label in self.files if label.startswith(within))}
        for label in sorted(labels):
            # An empty file that has gone was a flag, such as one that pauses the step.
            is_same = self.files.get(label, _EMPTY) == files.get(label)
            if not is_same and label not in self.written:
                how = " (gone)" if label not in self.files else "" if label in files else " (new)"
                changes.append(f"the file {label}{how}")
        return changes

    def check_modules_here(self, step: str) -> None:
        """Refuse, in a worker, if a module is not the job's."""
        for name, digest in self.sources.items():
            module = user_module(name, self.named.folders, self.assigned)
            if module and module.digest != digest:
                raise _other_input(step, f"the module {name} ({module.file})")

    def check_files_here(self, step: str, labels: Iterable[str]) -> None:
        """Refuse, in a worker, if one of these files is not the job's."""
        for label in labels:
            if label in self.files and label not in self.written and self._differs_here(label):
                raise _other_input(step, f"the file {label}")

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
        if any(os.path.getmtime(one) > self.began - 1 for one in suspects):
            return False
        return _digest_of_all(here) != self.files[label]


def _other_input(step: str, what: str) -> StepError:
    return StepError(
        f"step {step}: on {socket.gethostname()}, {what} is not the one that this job began with. "
        "Put the same one on every machine, and start again any process that imported an older "
        "one. A worker does not get what the program sets in a module, so pass that to the step. "
        "If the difference is harmless, give the step a version."
    )


def _digest_of_settings(held: Mapping[str, Any], project: Project) -> str:
    """Of a module's plain globals. Any other may be a cache, and counts by its source."""
    plain = {name: value for name, value in held.items() if isinstance(value, _SETTING)}
    return Survey(plain, project.shortened).digest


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


def _follow(
    survey: Survey, project: Project
) -> tuple[dict[str, UserModule], dict[str, dict[str, Any]], Mentions, NamedFiles]:
    """The user's modules, the globals in use of each, all that is mentioned, and what it names."""
    loaded = {name for module in survey.modules for name in imports_of(module)}
    wanted = {*loaded, *survey.imports, *imported_by_string(survey.names, survey.strings)}
    own_files = (Path(file).absolute() for file in survey.own_files.values())
    own = {file.parent for file in own_files if "__file__" in survey.names and is_users_file(file)}

    def modules_with(folders: Iterable[str]) -> dict[str, UserModule]:
        return imported_by(wanted, lambda name: user_module(name, folders, survey.assigned))

    modules = modules_with(())
    while True:
        used = reached_from(Mentions(survey.strings, survey.names, survey.names), modules.values())
        held = _globals_in_use(modules, loaded, used.names_in_functions - survey.assigned)
        used.strings.update(_strings(held))
        if used.names & {"environ", "getenv"}:  # a variable that it reads may hold a path
            used.strings.update([os.environ[one] for one in used.strings & set(os.environ)])
        homes = own | {one.file.parent for one in modules.values() if one.uses_its_place}
        beside = {str(folder) for home in homes for folder in _near(home, project)}
        named = named_files(used.strings, project, beside, bool(_LISTING_CALLS & used.names))
        # Code that adds a folder to sys.path can import from there.
        more = modules_with(named.folders) if {"sys", "path"} <= used.names else modules
        if more.keys() <= modules.keys():
            return modules, held, used, named
        modules |= more


def _near(home: Path, project: Project) -> list[Path]:
    """The folders that code reaches from `__file__`: its own, its parent, and the project's."""
    return [home, home.parent, *(up for up in home.parents if up.is_relative_to(project.root))]


def _globals_in_use(
    modules: Mapping[str, UserModule], loaded: Collection[str], used: set[str]
) -> dict[str, dict[str, Any]]:
    """For each module that is loaded before the step runs, the globals that code reads.

    Such a value may come from the environment, or be set by the program, so the source lacks it.
    """
    found: dict[str, dict[str, Any]] = {}
    waiting = list(loaded)
    while waiting:
        if (module := modules.get(waiting.pop())) and module.name not in found:
            held = globals_of(module.name)
            keys = sorted(used.intersection(held) - module.reassigned)
            found[module.name] = {key: held[key] for key in keys if not key.startswith("__")}
            waiting += module.imports_at_once
    return found


def _strings(value: Any, depth: int = 5) -> Iterator[str]:
    """The strings and paths in a value, and in the containers and settings objects within it."""
    if isinstance(value, str | PurePath):
        yield str(value)
    elif depth:
        if is_dataclass(value) or isinstance(value, SimpleNamespace):
            value = getattr(value, "__dict__", ())
        if isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                yield from _strings(item, depth - 1)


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
