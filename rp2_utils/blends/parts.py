"""The parts of a blend: a token build, or another tool's Megatron or nanotron files."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rp2_utils.blends.files import Expected, Files
from rp2_utils.blends.split import Split
from rp2_utils.blends.token_files import (
    EMPTY_INDEX_BYTES,
    MASK_SUFFIX,
    NANOTRON,
    SUFFIXES,
    TYPES_BY_WIDTH,
    TokenFile,
)
from rp2_utils.digests import digest_of
from rp2_utils.errors import UsageError, storage_errors, without_secrets
from rp2_utils.options.groups import Network
from rp2_utils.steps.validation import TRAIN, VALIDATION
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.locate import locate
from rp2_utils.storage.manifests import finished_build
from rp2_utils.storage.source import Bucket, Store
from rp2_utils.stored.manifests import BuildManifest, ListedFile, TokenizerUsed
from rp2_utils.token_builds.formats import LLMC_HEADER, LLMC_STARTS

_WHAT_TO_GIVE = (
    "Give the DEST of `rp2 build`, a Megatron prefix, or a folder of .bin or .ds files, on a disk "
    "or in a bucket. Its subfolders are not read."
)
_ENDINGS = tuple(suffix for suffixes in SUFFIXES.values() for suffix in suffixes)


@dataclass(frozen=True)
class Part:
    name: str  # as the user wrote it, without any password
    address: str  # in full. A later stage that names this address continues the part
    store: Store
    format: str
    # What shows that two parts share tokens: a digest of a build's, or the paths of other files.
    contents: frozenset[str]
    # A build's manifest, without its list of shards. None for another tool's files.
    manifest: BuildManifest | None = field(default=None, repr=False)
    # For another tool's files: the size of each.
    sizes: dict[str, int] = field(default_factory=dict, repr=False)
    # The same for its loss masks, if it has any.
    masks: dict[str, int] = field(default_factory=dict, repr=False)

    @property
    def splits(self) -> list[str]:
        """The splits that have documents."""
        rows = self.manifest.rows if self.manifest else {TRAIN: {"": 1}}
        return [split for split, by_language in rows.items() if any(by_language.values())]

    @property
    def tokenizer(self) -> TokenizerUsed | None:
        return self.manifest.tokenizer if self.manifest else None

    @property
    def held_out_share(self) -> float | None:
        """None for another tool's files, which are not from this corpus."""
        return self.manifest.settings.validation if self.manifest else None

    @property
    def sort_key(self) -> str:
        """What orders parts of equal weight. It does not change when they are moved."""
        return digest_of(self.sizes) if self.sizes else min(self.contents)

    def open(self, split: str) -> Split:
        suffix = SUFFIXES[self.format][0]
        if not (self.manifest and self.tokenizer):
            sizes = self.sizes | self.masks
            files = Files.open(self.store, {path: Expected(n) for path, n in sizes.items()})
            stems = (path.removesuffix(suffix) for path in self.sizes if path.endswith(suffix))
            token_files = [TokenFile.by_its_index(files, stem, self.format) for stem in stems]
            return Split(files, token_files, ids={})
        entries = [one for one in self.manifest.files if one.path.startswith(f"{split}/")]
        files = Files.open(self.store, _expected(entries))
        dtype = TYPES_BY_WIDTH[self.tokenizer.token_bytes]
        token_files = []
        for entry in entries:
            if entry.path.endswith(suffix):
                stem, tokens = entry.path.removesuffix(suffix), entry.bytes // dtype.itemsize
                documents = sequences = entry.rows or 0
                token_files.append(
                    TokenFile(stem, self.format, dtype, tokens, documents, sequences)
                )
        ids = (one for one in self.manifest.files if one.path.startswith(f"ids/{split}/"))
        return Split(files, token_files, _expected(ids))


def _expected(entries: Iterable[ListedFile]) -> dict[str, Expected]:
    return {entry.path: Expected(entry.bytes, entry.sha256) for entry in entries}


def open_part(written: str, network: Network, opened: Sequence[Part] = ()) -> Part:
    """The part at an address, which is one of `opened` if that has it."""
    store, name = locate(written, network), without_secrets(written)
    address = store.label
    if known := next((part for part in opened if part.address == address), None):
        return known
    if not isinstance(store, Store):
        raise UsageError(f"{store.label} is on a web server. {_WHAT_TO_GIVE}")
    if manifest := finished_build(store, without=[BuildManifest.USED_SHARDS]):
        if (format := manifest.settings.format) not in SUFFIXES:
            raise UsageError(
                f"{name} is a build in the {format} format, which cannot be blended. Build it "
                "again in another DEST, with --tokenizer and --format megatron or nanotron."
            )
        suffix = SUFFIXES[format][0]
        hashes = (entry.sha256 for entry in manifest.files if entry.path.endswith(suffix))
        return Part(name, address, store, format, frozenset([digest_of(list(hashes))]), manifest)
    store, sizes = _other_tools_files(store)
    _refuse_inside_build(name, store)
    _refuse_llmc_files(store, sizes)
    formats = [one for one in SUFFIXES if any(path.endswith(SUFFIXES[one]) for path in sizes)]
    used = _with_tokens(store, sizes, formats[0]) if len(formats) == 1 else {}
    if not used:
        found = "files of both formats" if formats[1:] else "no build, and no file of tokens"
        raise UsageError(f"{name} has {found}. {_WHAT_TO_GIVE}")
    place = os.path.realpath(store.root) if isinstance(store, Folder) else store.label
    contents, masks = frozenset(f"{place}/{path}" for path in used), _masks(store, used, sizes)
    return Part(name, address, store, formats[0], contents, sizes=used, masks=masks)


def _masks(store: Store, used: dict[str, int], sizes: dict[str, int]) -> dict[str, int]:
    """The sizes of the loss masks that datatrove may write. All files must have one, or none."""
    paths = [path + MASK_SUFFIX for path in used if path.endswith(SUFFIXES[NANOTRON][0])]
    absent = [path for path in paths if path not in sizes]
    if 0 < len(absent) < len(paths):
        raise UsageError(
            f"{store.label}/{absent[0]} is absent, and the other files have such a loss mask. Put "
            "it back, or move the files that have none to a part of their own."
        )
    return {} if absent else {path: sizes[path] for path in paths}


def _refuse_inside_build(name: str, folder: Store) -> None:
    """Read as another tool's, a build's files would lose their ids and escape its checks."""
    parent = _parent_of(folder) if folder.label.endswith((f"/{TRAIN}", f"/{VALIDATION}")) else None
    if parent and finished_build(parent, without=[BuildManifest.USED_SHARDS]):
        raise UsageError(f"{name} is inside the build {parent.label}. Give that as the part.")


def _refuse_llmc_files(store: Store, sizes: dict[str, int]) -> None:
    """They end in .bin too, and their header must not be taken for tokens."""
    size = LLMC_HEADER.size
    paths = {path: Expected(n) for path, n in sizes.items() if path.endswith(".bin") and n > size}
    files = Files.open(store, paths)
    for path in paths:
        if LLMC_HEADER.unpack(files.read(path, 0, size).data)[:2] in LLMC_STARTS.values():
            raise UsageError(
                f"{store.label}/{path} is in llm.c's format, which has no index of its documents. "
                "Make it again in the megatron or nanotron format."
            )


def _with_tokens(store: Store, sizes: dict[str, int], format: str) -> dict[str, int]:
    """The sizes of the pairs of files that have tokens. A file that lacks its other is refused."""
    suffix, index_suffix = SUFFIXES[format]
    stems = {
        path.removesuffix(end) for path in sizes for end in SUFFIXES[format] if path.endswith(end)
    }
    used: dict[str, int] = {}
    for path, index in ((stem + suffix, stem + index_suffix) for stem in sorted(stems)):
        if sizes.get(path) and index in sizes:
            used |= {path: sizes[path], index: sizes[index]}
        elif sizes.get(path):
            raise UsageError(f"{store.label}/{path} has no {index} beside it. Put its index there.")
        elif sizes.get(index, 0) > EMPTY_INDEX_BYTES[format]:
            raise UsageError(
                f"{store.label}/{path} is absent or empty, and {index} lists documents. Put the "
                "file back or, to do without it, remove its index."
            )
    return used


def _other_tools_files(store: Store) -> tuple[Store, dict[str, int]]:
    """The folder that holds the files which an address names, and their sizes by name.

    The address is a folder, one file of tokens or its index, or the prefix of such a pair.
    """
    if parent := _parent_of(store):
        name = store.label.rpartition("/")[2]
        for suffixes in SUFFIXES.values():
            for stem in dict.fromkeys([name, *map(name.removesuffix, suffixes)]):
                paths = (stem + suffix for suffix in (*suffixes, suffixes[0] + MASK_SUFFIX))
                if sizes := {path: n for path in paths if (n := parent.size(path)) is not None}:
                    return parent, sizes
    found = dict(_files_in(store))
    top = {path: size for path, size in found.items() if "/" not in path}
    deeper = (
        path
        for path in sorted(found.keys() - top.keys())
        for suffix, index_suffix in SUFFIXES.values()
        if path.endswith(suffix) and path.removesuffix(suffix) + index_suffix in found
    )
    if any(path.endswith(_ENDINGS) for path in top) and (example := next(deeper, None)):
        raise UsageError(
            f"{store.label} also has files of tokens in subfolders, such as {example}, which may "
            "be more data, copies or another split. Move those subfolders out, or give each file "
            "that you want as a part."
        )
    return store, top


def _parent_of(store: Store) -> Store | None:
    if isinstance(store, Folder):
        return Folder.at(store.root.parent)
    assert isinstance(store, Bucket)
    above = store.prefix.rstrip("/").rpartition("/")
    label = store.label.rpartition("/")[0]
    return replace(store, label=label, prefix="".join(above[:2])) if store.prefix else None


def _files_in(store: Store) -> Iterator[tuple[str, int]]:
    """The path and size of each file. A folder with no tokens at its top is not searched deeper."""
    if isinstance(store, Folder):
        with storage_errors(store.root):
            paths = list(store.root.glob("*"))
            if any(path.name.endswith(_ENDINGS) for path in paths):
                paths += (one for one in store.root.glob("*/**/*") if one.name.endswith(_ENDINGS))
            for path in filter(Path.is_file, paths):
                yield str(path.relative_to(store.root)), path.stat().st_size
    elif isinstance(store, Bucket):
        yield from ((path, size) for path, size, _ in store.objects(""))
