"""`decontaminate`: drop the documents that share a run of words with any of some texts."""

import hashlib
import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rp2_utils.corpus.columns import TEXT
from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import UsageError
from rp2_utils.filters.recipe import CONTAMINATED
from rp2_utils.read import arrays
from rp2_utils.read.rows import Rows
from rp2_utils.read.tally import Tally
from rp2_utils.selecting.scope import Scope
from rp2_utils.steps.step import Step

if TYPE_CHECKING:  # numba is imported only when the step is asked for
    from rp2_utils.text.phrases import Phrases
    from rp2_utils.text.words import Hashes

# A text of at least RUN words gives each run of that many. A shorter one must match whole.
RUN, SHORTEST = 13, 8
_MOST_FILES, _BATCH_CHARACTERS = 1 << 16, 1 << 22
log = logging.getLogger("rp2_utils")


@dataclass(frozen=True)
class Decontaminate(Step):
    phrases: "Phrases"
    # For each phrase, the first of the files that has it.
    owners: NDArray[np.uint16]
    # For each file, how many of its texts are used, and how many are too short.
    files: dict[str, dict[str, int]]
    digest: str

    @property
    def reasons(self) -> Sequence[str]:
        return (CONTAMINATED,)

    @property
    def manifest_fields(self) -> dict[str, Any]:
        return {"decontamination": self.files}

    def needs(self, shard: Shard) -> Collection[str]:
        return (TEXT,)

    def identity(self, languages: Collection[str]) -> dict[str, Any]:
        return {"decontaminate": self.digest}

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        from rp2_utils.text.phrases import find_phrases
        from rp2_utils.text.words import word_hashes, words_of

        words, names = words_of(rows.column(TEXT)), list(self.files)
        hashes = word_hashes(words.data, words.starts)
        counts, owners = find_phrases(hashes, words.of_documents, self.phrases, self.owners)
        tally.details[CONTAMINATED].update(names[owner] for owner in owners[counts > 0].tolist())
        return tally.keep(CONTAMINATED, rows, counts == 0)


def _index_of(paths: Sequence[Path], fields: Collection[str]) -> Decontaminate:
    from rp2_utils.text.phrases import phrases_from_keys
    from rp2_utils.text.text_files import TextFile

    keys, files, lengths, found = [], {}, set[int](), set[str]()
    is_ambiguous = len({path.name for path in paths}) < len(paths)
    for path in paths:
        file = TextFile(path, fields)
        own, sizes = _keys_in(file.texts())
        found |= file.fields_found
        if fields and file.has_fields and not file.fields_found:
            raise UsageError(
                f"decontaminate: {path} has no field {', '.join(fields)}. Check the names."
            )
        counts = {
            "texts": int((sizes >= SHORTEST).sum()),
            "not_used": int((sizes < SHORTEST).sum()),
        }
        if not len(own):
            raise UsageError(
                f"decontaminate: {path} has no text of {SHORTEST} words or more, so it would drop "
                "nothing. Check the file and decontaminate_fields."
            )
        if counts["not_used"]:
            log.warning(
                "%s: %d text(s) under %d words are not used.", path, counts["not_used"], SHORTEST
            )
        keys.append(own)
        lengths.update(np.minimum(sizes[sizes >= SHORTEST], RUN).tolist())
        files[str(path) if is_ambiguous else path.name] = counts
    if unfound := [name for name in fields if name not in found]:
        raise UsageError(
            f"decontaminate_fields: no file has {', '.join(unfound)}. Check the names."
        )
    distinct, firsts = np.unique(np.concatenate(keys), return_index=True)
    owners = np.repeat(np.arange(len(keys), dtype=np.uint16), list(map(len, keys)))[firsts]
    digest = hashlib.sha256(distinct.tobytes() + owners.tobytes()).hexdigest()[:16]
    return Decontaminate(phrases_from_keys(distinct, lengths), owners, files, digest)


def _keys_in(texts: Iterator[str]) -> tuple["Hashes", arrays.Ints]:
    """The keys of the texts' runs of words, and each text's number of words."""
    from rp2_utils.text.phrases import keys_of
    from rp2_utils.text.words import word_hashes, words_of

    keys, sizes = [np.empty(0, np.uint64)], [np.empty(0, np.int64)]
    for batch in _batches(texts):
        words = words_of(arrays.strings(batch))
        sizes.append(counts := np.diff(words.of_documents))
        runs = np.where(counts >= SHORTEST, np.maximum(counts - RUN + 1, 1), 0)
        firsts = np.arange(runs.sum()) + np.repeat(
            words.of_documents[:-1] - np.cumsum(runs) + runs, runs
        )
        lengths = np.repeat(np.minimum(counts, RUN), runs)
        keys.append(keys_of(word_hashes(words.data, words.starts), firsts, lengths))
    return np.concatenate(keys), np.concatenate(sizes)


def _batches(texts: Iterator[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in filter(str.strip, texts):
        batch.append(text)
        if (size := size + len(text)) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def steps_for(scope: Scope) -> Iterator[Step]:
    paths, fields = scope.options.decontaminate, scope.options.decontaminate_fields
    if fields and not paths:
        raise UsageError("decontaminate_fields names fields of files. Add decontaminate.")
    if len(paths) > _MOST_FILES:
        raise UsageError(f"decontaminate takes up to {_MOST_FILES:,} files. Join some of them.")
    if paths:
        yield _index_of(paths, fields)
