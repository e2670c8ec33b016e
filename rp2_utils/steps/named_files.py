"""The files and folders that a step's strings name.

Each gets a label, which stays the same when the project is moved: its path from the project's
folder, or from the folder in which a relative name was found.
"""

import fnmatch
import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from rp2_utils.test_sets.files import holds_our_work

MOST_FILES = 1000  # in one folder
_PROJECT_FILES = (".git", "pyproject.toml", "setup.py")
# A folder that has one of these directly in it is a model, which a library loads as a whole.
_MODEL_SETTINGS = frozenset(
    {"config.json", "adapter_config.json", "tokenizer.json", "config.cfg", "saved_model.pb"}
)
_WEIGHTS = (".bin", ".ftz", ".safetensors", ".onnx", ".pt", ".pth", ".gguf", ".arpa", ".model")
# What stands for a part of a name in a pattern or a template.
_PLACEHOLDER = re.compile(r"\{\w*\}|%[sd]|\*+")
# The end of a name that is put together, as in f"{folder}/{language}.txt".
_ENDING = re.compile(r"([_-][\w-]+)?(\.\w+)+")
# How many strings may be joined to a folder, as in HERE / "models" / "en" / "model.bin".
_MOST_JOINS = 4
_MOST_PAIRS = 100_000
_NO_FILES = ("/proc/", "/sys/", "/dev/fd/", "/dev/std")


class Project:
    """The folder that holds a step's code, and that may be moved as a whole."""

    def __init__(self, file: Path | None) -> None:
        """It is the repository that the file is in, or else the folder of its package or itself."""
        folder = file.parent if file else Path.cwd()
        while (folder / "__init__.py").exists() and folder != folder.parent:
            folder = folder.parent
        above = (one for one in (folder, *folder.parents) if not Path.home().is_relative_to(one))
        marked = (one for one in above if any(os.path.exists(one / x) for x in _PROJECT_FILES))
        self.root = os.path.normpath(next(marked, folder))
        self._short_forms = [
            (spelling, short)
            for path, short in ((self.root, "."), (str(Path.home()), "~"))
            for spelling in (path, os.path.realpath(path))
            if spelling != "/"
        ]

    def shortened(self, text: str) -> str:
        """The text with "." for the project's folder at its start, or "~" for the home folder."""
        for path, short in self._short_forms:
            if text == path or text.startswith(f"{path}/"):
                return f"{short}{text[len(path) :]}"
        return text

    def label(self, path: str) -> str:
        return os.path.normpath(self.shortened(os.path.normpath(path)))

    def path(self, label: str) -> str:
        return os.path.join(self.root, os.path.expanduser(label))


@dataclass
class NamedFiles:
    # The paths of each label. A relative name may be found in more than one folder.
    files: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    # The label of each folder in which names were looked up, by its path.
    folders: dict[str, str] = field(default_factory=dict)
    # The labels of the model folders, and of the other folders whose every file counts.
    models: set[str] = field(default_factory=set)
    listed: set[str] = field(default_factory=set)
    # For a file that no string names by itself, the label of the folder through which it counts.
    found_in: dict[str, str] = field(default_factory=dict)

    def is_of_a_model(self, label: str) -> bool:
        is_in_model = self.found_in.get(label) in self.models
        return is_in_model or label.endswith(_WEIGHTS)

    def add(self, label: str, path: str) -> None:
        if path not in self.files[label]:
            self.files[label].append(path)


def joined(label: str, name: str) -> str:
    return os.path.normpath(os.path.join(label, name))


def named_files(
    strings: Iterable[str], project: Project, beside: Mapping[str, str], lists_folders: bool
) -> NamedFiles:
    """Look the strings up, as they are and within each folder that one of them names.

    `beside` has the label of each other folder that the code starts from, such as its own. With
    `lists_folders`, it calls something like `os.listdir`, so may read any file of a named folder.
    """
    texts = sorted({_as_pattern(one) for one in strings if _may_be_path(one)})
    if lists_folders:  # a pattern such as "lists/**/*" names the folder at its start
        folders = [os.path.dirname(text.partition("*")[0]) for text in texts if "*" in text]
        texts += filter(_may_be_path, folders)
    endings = list(filter(_ENDING.fullmatch, texts))
    # Names that may be put together, as in f"{name}.bin" or f"lists/bad_{language}.txt".
    if len(texts) * len(endings) <= _MOST_PAIRS:
        starts = [f"{text}*" if re.search(r"[_-]v?$", text) else text for text in texts]
        texts += [start + ending for start in starts for ending in endings if start[-1] != "/"]
    patterns = [text for text in texts if re.fullmatch(r"/?[^/]*\*[^/]*\.\w+", text)]
    by_first_part = defaultdict(list)
    for text in texts:
        by_first_part[text.lstrip("/").removeprefix("./").partition("/")[0]].append(text)
    found = NamedFiles(folders={**beside, os.getcwd(): "."})
    named: dict[str, str] = {}  # the label of each folder that a string names

    def texts_in(folder: str) -> list[str]:
        """The strings whose first part is in the folder. One listing spares a call for each."""
        names = _names_in(folder)
        firsts = sorted(by_first_part.keys() & {"..", *names})
        # A pattern such as "*.txt" counts only within a folder that is named.
        specific = (one.lstrip("/") for one in patterns if not one.lstrip("/").startswith("*"))
        matching = sorted(name for one in specific for name in fnmatch.filter(names, one))
        return [*(text for first in firsts for text in by_first_part[first]), *matching]

    def take(label: str, path: str, text: str) -> None:
        if os.path.isdir(path):
            named.setdefault(path, label)
        elif os.path.isfile(path) and not path.startswith(_NO_FILES):
            found.add(label, path)
            if "*" in text:
                found.found_in[label] = os.path.dirname(text)

    for text in map(os.path.expanduser, [*texts_in("/"), *by_first_part.get("~", ())]):
        for path in _matches("/", text) if text.startswith("/") else ():
            take(project.label(path), path, project.shortened(text))
    searched: set[str] = set()
    for _ in range(_MOST_JOINS):
        found.folders = found.folders | named | found.folders
        for folder, label in [one for one in found.folders.items() if one[0] not in searched]:
            searched.add(folder)
            is_joined_to = folder in named or folder in beside
            for text in texts_in(folder):
                # A slash at the start may be what follows a folder, as in f"{folder}/name".
                if is_joined_to or not text.startswith("/"):
                    for path in _matches(folder, text.lstrip("/")):
                        take(joined(label, os.path.relpath(path, folder)), path, text)
    patterns = [*(f"*{ending}" for ending in endings), *(one.lstrip("/") for one in patterns)]
    for folder, label in named.items():
        if not _is_too_general(folder, label, project):
            _add_contents(found, folder, label, patterns, lists_folders)
    return found


def _may_be_path(text: str) -> bool:
    return len(text) < 1024 and bool(text.strip("./~")) and text.isprintable()


def _as_pattern(text: str) -> str:
    """A template such as "lists/{}.txt" as a pattern, unless it would match any name."""
    pattern = _PLACEHOLDER.sub("*", text)
    return pattern if pattern == text or re.search(r"\*[^/]*\.\w+$", pattern) else text


def _matches(folder: str, text: str) -> list[str]:
    """The path itself if it exists, or else what it matches as a pattern of files."""
    path = os.path.normpath(os.path.join(folder, text))
    if os.path.exists(path) or not re.search(r"/.*\*[^/]*\.\w+$", text):
        return [path]
    matches = islice(glob.iglob(text, root_dir=folder), MOST_FILES + 1)
    return [os.path.normpath(os.path.join(folder, one)) for one in sorted(matches)]


def _names_in(folder: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []


def _is_too_general(folder: str, label: str, project: Project) -> bool:
    """Whether the folder holds the project, the user's home, or an export, build or mirror."""
    real = os.path.realpath(folder)
    return (
        label == "."
        or any(Path(one).resolve().is_relative_to(real) for one in (project.root, Path.home()))
        or f"{real}/".startswith(_NO_FILES)
        or holds_our_work(Path(folder))
    )


def _add_contents(
    found: NamedFiles, folder: str, label: str, patterns: list[str], lists_folders: bool
) -> None:
    """Add all the files of a model or a listed folder, and of another those that match."""
    names = [name for name in sorted(_names_in(folder)) if os.path.isfile(f"{folder}/{name}")]
    is_at_top = os.path.dirname(folder) == "/"  # as in a rule on URLs that hold "/media/"
    if not _MODEL_SETTINGS.isdisjoint(names):
        found.models.add(label)
        paths: Iterable[str] = _files_under(folder)
    elif lists_folders and not is_at_top:
        found.listed.add(label)
        paths = _files_under(folder)
    else:
        matching = {name for pattern in patterns for name in fnmatch.filter(names, pattern)}
        paths = (f"{folder}/{name}" for name in sorted(matching))
    for path in islice(paths, MOST_FILES + 1):
        if (inner := joined(label, os.path.relpath(path, folder))) not in found.files:
            found.found_in[inner] = label
        found.add(inner, path)


def _files_under(folder: str) -> Iterator[str]:
    """Without hidden names, Python's caches and our own outputs."""
    seen = set()
    for place, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(place)) in seen or holds_our_work(Path(place)):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(one for one in folders if not one.startswith((".", "__pycache__")))
        paths = (f"{place}/{name}" for name in sorted(names) if not name.startswith("."))
        yield from filter(os.path.isfile, paths)
