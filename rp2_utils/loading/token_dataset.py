"""`TokenDataset`: a build's tokens as windows of equal length."""

import bisect
import operator
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rp2_utils.corpus.versions import load_versioned
from rp2_utils.errors import CorruptFileError, UsageError, storage_errors
from rp2_utils.options import values
from rp2_utils.options.declared import StrPath
from rp2_utils.options.parsed import parse_value
from rp2_utils.options.values import suggests_keywords
from rp2_utils.read.arrays import Ints
from rp2_utils.storage.manifests import BUILD, FORMAT_VERSION, MANIFEST
from rp2_utils.storage.source import sha256_of
from rp2_utils.token_builds.formats import HEADER

# For each format, the suffixes of its tokens and of its index.
_SUFFIXES = {"megatron": (".bin", ".idx"), "nanotron": (".ds", ".ds.index")}
# The most files to keep mapped, since each map holds a file descriptor.
_MOST_MAPS = 128


class TokenDataset:
    """The tokens of a megatron or nanotron build in the folder `dest`, memory-mapped.

    Item `i` has `input_ids` and `labels`: both are tokens `i * seq_len` to `(i + 1) * seq_len` of
    the `split`, as int64. With `reset_positions`, it also has `position_ids`, which restart at
    each document. The tokens after the last whole item are not used. It has a length and an index,
    so Trainer, Accelerate and DistributedSampler divide and resume it by themselves.
    """

    @suggests_keywords
    def __init__(
        self, dest: StrPath, seq_len: int, split: str = "train", reset_positions: bool = False
    ) -> None:
        self._seq_len: int = parse_value("seq_len", seq_len, values.whole(1))
        self._reset_positions = parse_value("reset_positions", reset_positions, values.flag)
        self._root: Path = parse_value("dest", dest, values.path)
        manifest = _manifest_in(self._root, dest)
        self._format = manifest["options"]["format"]
        self._width = manifest["tokenizer"]["token_bytes"]
        split = parse_value("split", split, values.choice(*manifest["rows"]))
        entries = [entry for entry in manifest["files"] if entry["path"].startswith(f"{split}/")]
        self._entries = {entry["path"]: entry for entry in entries}
        # Each file's size and time, when it was last known to be the one that the manifest names.
        self._stamps = {path: self._stamp(path) for path in self._entries}
        self._files = [one for one in entries if one["path"].endswith(_SUFFIXES[self._format][0])]
        self._starts = np.cumsum([0, *(one["bytes"] // self._width for one in self._files)])
        self._maps: dict[str, NDArray[Any]] = {}
        if not len(self):
            raise UsageError(
                f"the {split} split of {self._root} has {self._starts[-1]:,} tokens, too few for "
                f"one item of {seq_len:,}. Lower seq_len, or build a larger split."
            )

    def __len__(self) -> int:
        return int(self._starts[-1]) // self._seq_len

    def __getitem__(self, index: int) -> dict[str, Ints]:
        start = range(len(self))[operator.index(index)] * self._seq_len
        stop, tokens, document_starts = start + self._seq_len, [], [np.zeros(1, np.int64)]
        first, last = self._starts.searchsorted([start, stop - 1], "right") - 1
        for number in range(first, last + 1):
            entry, offset = self._files[number], int(self._starts[number])
            low, high = max(start - offset, 0), stop - offset
            tokens.append(self._mapped(entry["path"]).view(f"<u{self._width}")[low:high])
            if self._reset_positions:
                document_starts.append(self._document_starts(entry, low, high) + offset - start)
        ids = np.concatenate(tokens, dtype=np.int64)
        item = {"input_ids": ids, "labels": ids.copy()}
        if self._reset_positions:
            starts, places = np.concatenate(document_starts), np.arange(self._seq_len)
            item["position_ids"] = places - starts[starts.searchsorted(places, "right") - 1]
        return item

    def _document_starts(self, entry: dict[str, Any], low: int, high: int) -> Ints:
        """Where documents start among a file's tokens `low` to `high`."""
        tokens_suffix, index_suffix = _SUFFIXES[self._format]
        index = self._mapped(entry["path"].removesuffix(tokens_suffix) + index_suffix)
        unit, count = 1, entry["rows"]
        if self._format == "megatron":  # its index has each document's length, then its first byte
            unit, index = self._width, index[HEADER.size + 4 * count :][: 8 * count]
        edges = index.view("<i8")
        # Megatron's offsets are not aligned in the file, so numpy's own search would copy them all.
        first, stop = (bisect.bisect_left(edges, place * unit) for place in (low, high))
        found = np.array(edges[first:stop]) // unit
        return np.append(0, found) if low == 0 else found

    def _stamp(self, path: str) -> tuple[int, int]:
        """A file's size and time. Raises if it is absent, or its size is not the manifest's."""
        with storage_errors(self._root), suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(f"{self._root}/{path}")
            if status.st_size == self._entries[path]["bytes"]:
                return status.st_size, status.st_mtime_ns
        cause = "absent, or not of the size in the manifest. Run the same build again."
        raise CorruptFileError.about(str(self._root / path), cause)

    def _mapped(self, path: str) -> NDArray[Any]:
        """A file's bytes, after checking that it is still the file that the manifest names."""
        if (stamp := self._stamp(path)) != self._stamps[path]:
            # A file that was restored or copied has another time, and the same bytes.
            with storage_errors(self._root / path), open(self._root / path, "rb") as file:
                if sha256_of(file) != self._entries[path]["sha256"]:
                    raise CorruptFileError.about(
                        str(self._root / path),
                        "it has changed since this TokenDataset was opened. Run the same build "
                        "again to restore it or, if it is of another build, open a new one.",
                    )
            self._stamps[path] = stamp
            self._maps.pop(path, None)
        if path not in self._maps:
            if len(self._maps) >= _MOST_MAPS:
                del self._maps[next(iter(self._maps))]
            with storage_errors(self._root / path):
                self._maps[path] = np.asarray(np.memmap(self._root / path, np.uint8, "r"))
        return self._maps[path]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_maps": {}}


def _manifest_in(root: Path, dest: object) -> dict[str, Any]:
    path = root / MANIFEST
    if not os.path.isfile(path):
        raise UsageError(
            f"{dest} is not a folder with a {MANIFEST}. Give the DEST of `rp2 build`; copy one "
            "that is in a bucket to a disk first."
        )
    with storage_errors(path):
        manifest = load_versioned(path.read_bytes(), FORMAT_VERSION, path)
    if manifest.get("kind") != BUILD or manifest["options"]["format"] not in _SUFFIXES:
        raise UsageError(
            f"{root} is not a megatron or nanotron build. Make one with `rp2 build --tokenizer`."
        )
    if not manifest["complete"]:
        raise UsageError(f"the build in {root} is not finished. Run the same build again.")
    return manifest
