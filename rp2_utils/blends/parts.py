"""The parts of a blend: a token build, or another tool's Megatron or nanotron files."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from rp2_utils.blends.files import Expected, Files
from rp2_utils.blends.split import Split
from rp2_utils.blends.token_files import MEGATRON, SUFFIXES, TYPES_BY_WIDTH, TokenFile
from rp2_utils.corpus.versions import digest_of
from rp2_utils.errors import UsageError, storage_errors, without_secrets
from rp2_utils.options.parsed import Options
from rp2_utils.steps.validation import TRAIN
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.locate import locate
from rp2_utils.storage.manifests import finished_build
from rp2_utils.storage.source import Bucket, Store

_WHAT_TO_GIVE = (
    "Give the DEST of `rp2 build`, a Megatron prefix, or a folder of .bin or .ds files, on a disk "
    "or in a bucket."
)


@dataclass(frozen=True)
class Part:
    name: str  # as the user wrote it, without any password
    store: Store
    format: str
    # What tells it from other parts. A copy of a build has the same.
    identity: str
    # A build's manifest, without its list of shards. Empty for another tool's files.
    manifest: dict[str, Any] = field(default_factory=dict, repr=False)
    # For another tool's files: the size of each.
    sizes: dict[str, int] = field(default_factory=dict, repr=False)

    @property
    def splits(self) -> list[str]:
        """The splits that have documents."""
        rows = self.manifest.get("rows", {TRAIN: {"": 1}})
        return [split for split, by_language in rows.items() if any(by_language.values())]

    @property
    def tokenizer(self) -> dict[str, Any] | None:
        return self.manifest.get("tokenizer")

    @property
    def held_out_share(self) -> float | None:
        """None for another tool's files, which are not from this corpus."""
        return self.manifest["settings"]["validation"] if self.manifest else None

    def open(self, split: str) -> Split:
        suffix = SUFFIXES[self.format][0]
        if not self.tokenizer:
            files = Files.open(self.store, {path: Expected(n) for path, n in self.sizes.items()})
            stems = (path.removesuffix(suffix) for path in self.sizes if path.endswith(suffix))
            return Split(
                files, [TokenFile.by_its_index(files, one, self.format) for one in stems], {}
            )
        entries = [one for one in self.manifest["files"] if one["path"].startswith(f"{split}/")]
        files = Files.open(self.store, _expected(entries))
        dtype = TYPES_BY_WIDTH[self.tokenizer["token_bytes"]]
        token_files = [
            TokenFile(stem, self.format, dtype, one["bytes"] // dtype.itemsize, *[one["rows"]] * 2)
            for one in entries
            if (stem := one["path"].removesuffix(suffix)) != one["path"]
        ]
        ids = (one for one in self.manifest["files"] if one["path"].startswith(f"ids/{split}/"))
        return Split(files, token_files, _expected(ids))


def _expected(entries: Iterable[dict[str, Any]]) -> dict[str, Expected]:
    return {entry["path"]: Expected(entry["bytes"], entry["sha256"]) for entry in entries}


def open_part(written: str, options: Options) -> Part:
    store, name = locate(written, options), without_secrets(written)
    if not isinstance(store, Store):
        raise UsageError(f"{store.label} is on a web server. {_WHAT_TO_GIVE}")
    if manifest := finished_build(store, without=["used_shards"]):
        if (format := manifest["options"]["format"]) not in SUFFIXES:
            raise UsageError(
                f"{name} is not a megatron or nanotron build. Make one with `rp2 build "
                "--tokenizer`, in one of those formats."
            )
        first_files = [entry["sha256"] for entry in manifest["files"][:2]]
        return Part(name, store, format, digest_of(first_files), manifest)
    store, sizes = _other_tools_files(store)
    formats = [one for one in SUFFIXES if any(path.endswith(SUFFIXES[one][0]) for path in sizes)]
    if len(formats) != 1:
        found = "both .bin and .ds files" if formats else "no build, and no file of tokens"
        raise UsageError(f"{name} has {found}. {_WHAT_TO_GIVE}")
    suffix, index_suffix = SUFFIXES[formats[0]]
    used: dict[str, int] = {}
    for path in sorted(path for path in sizes if path.endswith(suffix) and sizes[path]):
        if (index := path.removesuffix(suffix) + index_suffix) not in sizes:
            raise UsageError(f"{store.label}/{path} has no {index} beside it. Put its index there.")
        used |= {path: sizes[path], index: sizes[index]}
    place = os.path.realpath(store.root) if isinstance(store, Folder) else store.label
    return Part(name, store, formats[0], digest_of([place, used]), sizes=used)


def _other_tools_files(store: Store) -> tuple[Store, dict[str, int]]:
    """The folder that holds the files which an address names, and their sizes by name.

    The address is a Megatron prefix, one of a prefix's two files, or a folder.
    """
    if parent := _parent_of(store):
        name = store.label.rpartition("/")[2]
        for stem in (name, name.removesuffix(".bin").removesuffix(".idx")):
            paths = (stem + suffix for suffix in SUFFIXES[MEGATRON])
            if sizes := {path: n for path in paths if (n := parent.size(path)) is not None}:
                return parent, sizes
    return store, dict(_files_directly_in(store))


def _parent_of(store: Store) -> Store | None:
    if isinstance(store, Folder):
        return Folder.at(store.root.parent)
    assert isinstance(store, Bucket)
    above = store.prefix.rstrip("/").rpartition("/")
    label = store.label.rpartition("/")[0]
    return replace(store, label=label, prefix="".join(above[:2])) if store.prefix else None


def _files_directly_in(store: Store) -> Iterator[tuple[str, int]]:
    if isinstance(store, Bucket):
        yield from ((path, size) for path, size, _ in store.objects("") if "/" not in path)
    elif isinstance(store, Folder) and store.root.is_dir():
        with storage_errors(store.root):
            yield from (
                (one.name, one.stat().st_size) for one in store.root.iterdir() if one.is_file()
            )
