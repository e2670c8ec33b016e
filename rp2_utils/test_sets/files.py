"""Finding the files that a user decontaminates against."""

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path

from rp2_utils.errors import UsageError
from rp2_utils.storage.folder import RECORDS, Folder
from rp2_utils.storage.manifests import MANIFEST, holds_our_manifest
from rp2_utils.test_sets.texts import KINDS, kind_of

MAX_FILES = 1 << 16
# The words that may stand beside "license" in a licence's name.
_TERMS = r"(data(set)?|code|model|mit|apache|bsd|[al]?gpl|mpl|odc|cc|by|sa|nc|nd)?v?\d{0,2}"
# The papers and bookkeeping that come with a test set.
_PAPERS = re.compile(
    rf"(readme([._-][a-z][a-z]){{0,2}}|({_TERMS}[._-])*licen[cs]es?([._-]{_TERMS})*|copying|notice"
    r"|citation|authors|changelog|contributing|code_of_conduct|security|data(sheet|_?card))"
    r"(\.(txt|md|rst|html|pdf))?|([\w-]*[_-])?(readme|licen[cs]e)([_-][\w-]*)?|readme.*\.md"
    r"|makefile|dockerfile|requirements\.txt|thumbs\.db|desktop\.ini|(md5|sha\d+)sums"
    r"|dataset_(infos?|dict)\.json|.*\.(bib|cff|pyc|lock|md5|sha\d+)"
)
_CODE_AND_MEDIA = re.compile(
    r"pyproject\.toml|setup\.cfg|.*\.(py|ipynb|sh|png|jpe?g|gif|svg|webp|wav|mp3|flac|mp4)"
)


@dataclass(frozen=True)
class Listing:
    # For each file, folder or pattern that the user gave, the files to read.
    files: dict[Path, list[Path]]
    # Code, pictures, sounds and our own outputs that were found in a folder or by a pattern.
    passed_over: list[Path]

    @property
    def paths(self) -> list[Path]:
        return list(dict.fromkeys(chain.from_iterable(self.files.values())))


def list_test_sets(given: Iterable[Path]) -> Listing:
    """The files that these files, folders and patterns such as mmlu/*.csv stand for."""
    listing = Listing({}, [])
    for path in given:
        if os.path.lexists(path) and not os.path.isdir(path):
            listing.files[path] = [path]
            continue
        usable = listing.files[path] = []
        for found in files_found_by(path):
            if os.path.isdir(found) or _CODE_AND_MEDIA.fullmatch(found.name.lower()):
                listing.passed_over.append(found)
            elif not _is_paperwork(found):
                usable.append(found)
        if not usable:
            raise UsageError(
                f"decontaminate: {path} has no file that ends in one of {', '.join(KINDS)}, "
                "outside any export or build. Check the path."
            )
        if unknown := [one for one in usable if not has_known_suffix(one)]:
            raise UsageError(
                f"decontaminate: {unknown[0]} may be a test set, and is of a kind that cannot be "
                f"read. Unpack it, or save it as one of {', '.join(KINDS)}. If it is no test set, "
                "move it away, or name the other files with a pattern such as FOLDER/*.jsonl."
            )
    if len(listing.paths) > MAX_FILES:
        raise UsageError(f"decontaminate takes up to {MAX_FILES:,} files. Join some of them.")
    return listing


def _is_paperwork(path: Path) -> bool:
    # Beside a dataset's own files, `datasets` keeps a list of them and the results of `map`.
    if path.with_name("dataset_info.json").exists():
        if path.name == "state.json":
            _check_has_all_files(path)
            return True
        if re.fullmatch(r"cache-[0-9a-f]{16}\w*\.arrow", path.name):
            return True
    return bool(_PAPERS.fullmatch(path.name.lower()))


def _check_has_all_files(state: Path) -> None:
    try:
        names = [one["filename"] for one in json.loads(state.read_bytes())["_data_files"]]
    except (OSError, ValueError, LookupError, TypeError):
        raise UsageError(f"decontaminate: {state} is damaged. Save the dataset again.") from None
    if absent := [name for name in names if not (state.parent / name).exists()]:
        raise UsageError(
            f"decontaminate: {state.parent} lacks {absent[0]}, which its {state.name} lists. Copy "
            "or save the dataset again."
        )


def files_found_by(path: Path) -> list[Path]:
    """The files of a folder or pattern. An output of ours is listed itself, and not entered."""
    if os.path.isdir(path):
        found: Iterable[Path] = _files_under(path)
    elif matches := sorted(map(Path, glob.glob(str(path), recursive=True))):
        found = _files_of_matches(matches, path)
    else:
        raise UsageError(f"decontaminate: {path}: no such file or folder. Check the path.")
    files: set[Path] = set()
    for file in found:
        files.add(file)
        if len(files) > MAX_FILES:
            raise UsageError(f"decontaminate: {path} has over {MAX_FILES:,} files. Name fewer.")
    return sorted(files)


def _files_of_matches(matches: list[Path], pattern: Path) -> Iterator[Path]:
    is_ours = cache(holds_our_work)
    for match in matches:
        # A folder that the pattern spells out was named, and is entered whatever it holds.
        folders = (one for one in (match, *match.parents) if one not in pattern.parents)
        if output := next(filter(is_ours, folders), None):
            yield output
        else:
            yield from _files_under(match) if os.path.isdir(match) else [match]


def _files_under(folder: Path) -> Iterator[Path]:
    """Hidden names, such as .git, are no part of a test set."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"decontaminate: {error.filename}: {error.strerror}. Check the folder.")

    seen = set()
    for place, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(place)) in seen:  # links may form a loop
            folders.clear()
        elif Path(place) != folder and holds_our_work(Path(place)):
            folders.clear()
            yield Path(place)
        else:
            seen.add(real)
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            yield from (Path(place, name) for name in names if not name.startswith("."))


def holds_our_work(folder: Path) -> bool:
    """Whether it is an export, a build or a mirror, finished or not."""
    has_manifest = os.path.isfile(folder / MANIFEST) and holds_our_manifest(Folder.at(folder))
    return has_manifest or os.path.isdir(folder / RECORDS)


def has_known_suffix(path: Path) -> bool:
    return kind_of(path) in KINDS
