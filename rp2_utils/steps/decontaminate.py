"""`decontaminate`: drop the documents that share a run of words with any of some texts."""

import hashlib
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from rp2_utils.corpus.columns import TEXT
from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import UsageError
from rp2_utils.options import values
from rp2_utils.read import arrays
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.step import Step
from rp2_utils.steps.recipe import CONTAMINATED
from rp2_utils.stored.manifests import TextsUsed
from rp2_utils.stored.settings import Settings

if TYPE_CHECKING:  # numba is imported only when the step is asked for
    from rp2_utils.kernels.phrases import Phrases
    from rp2_utils.kernels.words import Hashes
    from rp2_utils.test_sets.files import Listing

# Raise this when the comparison changes, so that earlier work is not mixed with new.
_VERSION = 2
# A document is dropped if it shares RUN words in a row with a text. A shorter text must match
# whole, and one of fewer than SHORTEST words is not used.
RUN, SHORTEST = 13, 8
_BATCH_CHARACTERS = 1 << 22
_PATHS_SHOWN = 5
log = logging.getLogger("rp2_utils")


def decontamination_steps(given: Sequence[Path], fields: Sequence[str]) -> Iterator[Step]:
    if fields and not given:
        raise UsageError("decontaminate_fields names fields of files. Add decontaminate.")
    if given:
        from rp2_utils.test_sets.files import list_test_sets

        listing = list_test_sets(given)
        step = _index_of(listing, _field_names(listing.paths, fields))
        _warn_of_short_texts(step.files)
        yield step


@dataclass(frozen=True)
class Decontaminate(Step):
    phrases: "Phrases"
    # For each phrase, the position in `files` of the first file that has it.
    owners: NDArray[np.uint16]
    files: dict[str, TextsUsed]
    digest: str
    paths: Sequence[Path]  # the files that gave texts

    @property
    def reasons(self) -> Sequence[str]:
        return (CONTAMINATED,)

    def needs(self, shard: Shard) -> Collection[str]:
        return (TEXT,)

    def identity(self, languages: Collection[str]) -> Settings:
        return Settings.of(decontaminate=[_VERSION, self.digest])

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        from rp2_utils.kernels.characters import folded_characters
        from rp2_utils.kernels.phrases import find_phrases
        from rp2_utils.kernels.words import word_hashes, words_of

        words, names = words_of(rows.column(TEXT), folded_characters()), list(self.files)
        hashes = word_hashes(words.data, words.starts)
        counts, owners = find_phrases(hashes, words.of_documents, self.phrases, self.owners)
        tally.details[CONTAMINATED].update(names[owner] for owner in owners[counts > 0].tolist())
        return tally.keep(CONTAMINATED, rows, counts == 0)


def _index_of(listing: "Listing", fields: Sequence[str]) -> Decontaminate:
    from rp2_utils.kernels.phrases import phrases_from_keys
    from rp2_utils.test_sets.texts import TextFile

    keys, counts, lengths, found = [], {}, set[int](), set[str]()
    lacks: dict[Path, str] = {}
    without_fields = []
    for path in listing.paths:
        file = TextFile(path, fields)
        own, sizes = _keys_in(file.texts())
        found |= file.fields_found
        if fields and file.has_fields and not file.fields_found:
            lacks[path] = f"has no field {', '.join(fields)}. Check the names."
            without_fields.append(path)
        elif not len(own):
            lacks[path] = (
                f"has no text of {SHORTEST} words or more, so it would drop nothing. Check the "
                "file and decontaminate_fields."
            )
        else:
            keys.append(own)
            lengths.update(np.minimum(sizes[sizes >= SHORTEST], RUN).tolist())
            used = int((sizes >= SHORTEST).sum())
            counts[path] = TextsUsed(used, len(sizes) - used)
    _check_each_gives_a_text(listing, lacks)
    for path in without_fields:
        if len(_keys_in(TextFile(path, ()).texts())[0]):
            raise UsageError(
                f"decontaminate: {path} has texts, but no field {', '.join(fields)}, so it would "
                "be ignored. Add its field to decontaminate_fields. If it is no test set, move it "
                "away, or name the other files."
            )
    if unfound := [name for name in fields if name not in found]:
        raise UsageError(
            f"decontaminate_fields: no file has {', '.join(unfound)}. Check the names."
        )
    is_ambiguous = len({path.name for path in counts}) < len(counts)
    files = {str(path) if is_ambiguous else path.name: one for path, one in counts.items()}
    distinct, firsts = np.unique(np.concatenate(keys), return_index=True)
    owners = np.repeat(np.arange(len(keys), dtype=np.uint16), list(map(len, keys)))[firsts]
    digest = hashlib.sha256(distinct.tobytes() + owners.tobytes()).hexdigest()[:16]
    phrases = phrases_from_keys(distinct, lengths)
    return Decontaminate(phrases, owners, files, digest, list(counts))


def _check_each_gives_a_text(listing: "Listing", lacks: Mapping[Path, str]) -> None:
    """Refuse a file, folder or pattern that the user gave in vain, and warn of other unused files.

    `lacks` says, for each file that was read and gave no text, why and what to do.
    """
    for given, paths in listing.files.items():
        if all(path in lacks for path in paths):
            whole = "" if paths == [given] else f"{given} gives no text. For example, "
            raise UsageError(f"decontaminate: {whole}{paths[0]} {lacks[paths[0]]}")
    # The files that were read come first, since one of them may be a test set.
    if unused := list(dict.fromkeys([*lacks, *listing.passed_over])):
        log.warning(
            "decontaminate: %d path(s) are not used, such as %s. Each is no test set by its name, "
            "has no text of %d words, or is an output of rp2.",
            *(len(unused), ", ".join(map(str, unused[:_PATHS_SHOWN])), SHORTEST),
        )


def _keys_in(texts: Iterator[str]) -> tuple["Hashes", arrays.Ints]:
    """The keys of the texts' runs of words, and each text's number of words."""
    from rp2_utils.kernels.characters import folded_characters
    from rp2_utils.kernels.phrases import keys_of
    from rp2_utils.kernels.words import word_hashes, words_of

    keys, sizes = [np.empty(0, np.uint64)], [np.empty(0, np.int64)]
    for batch in _batches(texts):
        words = words_of(arrays.strings(batch), folded_characters())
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


def _field_names(paths: Sequence[Path], given: Sequence[str]) -> list[str]:
    """A name such as "best answer" is one field if a file has it. Otherwise it may be a list."""
    unfound = _absent(paths, {name for name in given if values.words(name) != [name]})
    # A misspelt name stays whole, so that the refusal quotes it as it was typed.
    lists = {name for name in unfound if not _absent(paths, set(values.words(name)))}
    return [part for name in given for part in (values.words(name) if name in lists else [name])]


def _absent(paths: Sequence[Path], names: set[str]) -> set[str]:
    """The names that no file has as a field. Reading stops when all are found."""
    from rp2_utils.test_sets.texts import TextFile

    for path in paths:
        file = TextFile(path, names)
        if not names or (file.has_fields and any(names <= file.fields_found for _ in file.texts())):
            return set()
        names = names - file.fields_found
    return names


def _warn_of_short_texts(files: dict[str, TextsUsed]) -> None:
    if short := {name: counts.not_used for name, counts in files.items() if counts.not_used}:
        where = next(iter(short)) if len(short) == 1 else f"{len(short):,} decontamination files"
        total = sum(short.values())
        log.warning("%s: %d text(s) under %d words are not used.", where, total, SHORTEST)
