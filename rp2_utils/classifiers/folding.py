"""A classifier's folded table in the cache, which all workers of a machine map and so share."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import filelock
import numpy as np
import xxhash
from numpy.typing import NDArray

from rp2_utils.cache_folder import cache_folder
from rp2_utils.classifiers.model_file import ModelFile
from rp2_utils.digests import digest_of
from rp2_utils.errors import MissingFileError, UsageError, storage_errors
from rp2_utils.kernels.scoring import LABEL_PREFIX, Folded, slots_for
from rp2_utils.reports import advise
from rp2_utils.storage.fetch import fetch_struct, put_struct
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.source import sha256_of
from rp2_utils.stored.codec import Damaged, TooNew, version_of
from rp2_utils.stored.records import FoldedSizes


def label_number(model: ModelFile, label: str) -> int:
    """`label` is without its prefix. It is never guessed."""
    labels = [one.removeprefix(LABEL_PREFIX) for one in model.labels]
    if label not in labels:
        cause = f"has no label {label!r}" if label else "is given with no label"
        raise UsageError(
            f"score: {model.name} {cause}. Put one of these after a colon: {', '.join(labels)}."
        )
    if len(labels) < 2 and not model.header.is_one_vs_all:
        raise UsageError(
            f"score: {model.name} has only one label, so every score would be 1. Train it with two."
        )
    return labels.index(label)


@dataclass(frozen=True)
class CachedTable:
    """The table for one label of the model that has this SHA-256."""

    sha256: str
    label: str

    @property
    def _folder(self) -> Folder:
        name = f"classifiers-{version_of(FoldedSizes)}"
        return Folder.without_records(cache_folder().absolute() / name)

    def _name(self, suffix: str) -> str:
        return f"{self.sha256[:32]}-{digest_of(self.label)}{suffix}"

    @property
    def is_there(self) -> bool:
        return self._folder.holds(self._name(".json"))

    def open(self, find_model: Callable[[], Path]) -> Folded:
        """Map the table. If it is absent or damaged, it is made first."""
        root = self._folder.root
        with storage_errors(f"{root} (set by RP2_CACHE)"):
            if folded := self._mapped():
                return folded
            root.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(root / self._name(".lock")):  # so that only one worker folds
                if not (folded := self._mapped()):
                    self._fold(find_model())
                    folded = self._mapped()
        assert folded
        return folded

    def _mapped(self) -> Folded | None:
        with suppress(MissingFileError, FileNotFoundError, Damaged, TooNew):
            sizes = fetch_struct(FoldedSizes, self._folder, self._name(".json"))
            with (self._folder.root / self._name(".table")).open("rb") as file:
                if _checksum_of(file) == sizes.table:
                    return Folded.of(sizes, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return None

    def _fold(self, path: Path) -> None:
        advise(
            "Making a table of scores from %s, in %s. This is done once.", path, self._folder.label
        )
        # The name is fixed, so that the next attempt overwrites what a killed one left.
        unfinished = self._folder.root / self._name(".tmp")
        with path.open("rb") as file, unfinished.open("w+b") as table:
            sizes = fold(ModelFile(file, str(path)), self.label, table)
            if sha256_of(file) != self.sha256:
                raise UsageError(
                    f"score: {path} is not the model that this job began with. Put the same one on "
                    "every machine, and leave it unchanged while the job runs."
                )
            self._folder.put(self._name(".table"), table)
        put_struct(self._folder, self._name(".json"), sizes)


def fold(model: ModelFile, label: str, table: IO[bytes]) -> FoldedSizes:
    """Write the slots of the model's dictionary into `table`, and then its folded rows."""
    header, weights = model.header, _weights(model, label_number(model, label))
    slots, mask = slots_for(model.entries(), header.words + header.labels)
    table.write(slots.data)
    table.writelines(_folded_pieces(model, weights))
    return FoldedSizes(
        table=_checksum_of(table),
        slot_count=len(slots),
        slot_mask=mask,
        words=header.words,
        buckets=header.buckets,
        width=len(weights),
        word_ngrams=header.word_ngrams,
        shortest=header.shortest,
        longest=header.longest,
    )


def _weights(model: ModelFile, label: int) -> NDArray[np.float64]:
    """Rows that give the d in 1 / (1 + the sum of each e to the d), which is the probability."""
    output = model.output_matrix().astype(np.float64)
    if model.header.is_one_vs_all:
        return -output[label : label + 1]
    weights: NDArray[np.float64] = np.delete(output, label, axis=0) - output[label]
    return weights


def _folded_pieces(model: ModelFile, weights: NDArray[np.float64]) -> Iterator[bytes]:
    # The order of a BLAS's additions depends on the processor. In 64 bits, that hardly ever shows
    # in the 32 that are kept, so machines get the same table.
    for piece in model.input_pieces():
        yield (piece.astype(np.float64) @ weights.T).astype(np.float32).tobytes()


def _checksum_of(file: IO[bytes]) -> str:
    file.seek(0)
    found = xxhash.xxh3_64()
    while piece := file.read(1 << 20):
        found.update(piece)
    return found.hexdigest()
