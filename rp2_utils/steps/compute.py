"""`compute`: signals and minhash from the document itself, and the word lists that two signals use.

They are computed for the rows that the host has none for, or for every row.
"""

import json
import re
import string
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import TEXT
from rp2_utils.corpus.shard import BANDS, LANGUAGES, SIGNALS, Shard, bands_column
from rp2_utils.corpus.signals import (
    ALL_SIGNALS,
    FIELD_SIGNALS,
    LINE_SIGNALS,
    LIST_SIGNALS,
    NOT_COMPUTED,
)
from rp2_utils.digests import digest_of
from rp2_utils.errors import UsageError
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Floats
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Rows, Tally, field_signal
from rp2_utils.read.scores import LineScores, NumberScores, TextLayout, filled_in
from rp2_utils.read.signals import WHOLE
from rp2_utils.read.step import Step
from rp2_utils.steps.recipe import Recipe
from rp2_utils.stored.manifests import ComputedSignals
from rp2_utils.stored.settings import Settings

if TYPE_CHECKING:  # numba is imported only when the step is asked for
    from rp2_utils.kernels.phrases import Phrases
    from rp2_utils.kernels.signals import Measurements

# Raise this when a definition changes, so that earlier work is not mixed with new.
_VERSION = 1
MAX_BYTES = 16 << 20
# Of several files for one language, the first in this order is read.
_SUFFIXES = (".txt", ".json", "")
# The form that an entry needs in order to match anything. Stop words are compared with runs of
# word characters or of symbols, and bad words with text whose punctuation has been deleted.
_CAN_MATCH = {
    "stopwords": re.compile(r"\w+|[^\w\s]+"),
    "ldnoobw": re.compile(f"[^\t{re.escape(string.punctuation)}]+"),
}
# The report's name for the count of published minhash signatures that differ from our own.
DIFFERENT = "published_minhash_differs"
# How many published signatures of each batch are computed again, as a check.
_ROWS_COMPARED = 2

# The entries of each list, by signal and then by language.
WordLists = dict[str, dict[str, list[str]]]


def signal_steps(reader: Reader, recipes: Sequence[Recipe]) -> Iterator[Step]:
    options, check = reader.options, partial(_refuse_rules_on_null, recipes, reader)
    if options.word_lists and not options.compute:
        other = "" if reader.origin.computed_with is not None else ' or "missing"'
        raise UsageError(f'word_lists is for computing signals. Add compute="all"{other}.')
    if reader.origin.computed_with is not None and options.compute != "all":
        check(reader.origin.computed_with)
    if options.compute:
        import rp2_utils.kernels.characters  # noqa: F401  (it refuses if numba is absent)

        files = _list_files(options.word_lists)
        lists = _read_word_lists(files)
        check(lists)
        yield ComputeSignals(options.compute, lists, files)


@dataclass(frozen=True)
class ComputeSignals(Step):
    mode: str
    lists: WordLists
    # The file of each list, by signal and language.
    paths: Mapping[tuple[str, str], Path] = field(default_factory=dict)
    _phrases: dict[tuple[str, str], "Phrases"] = field(default_factory=dict, compare=False)

    def null_signals(self, language: str) -> list[str]:
        return [*NOT_COMPUTED, *(name for name in LIST_SIGNALS if language not in self.lists[name])]

    @property
    def described(self) -> ComputedSignals:
        return ComputedSignals(self.mode, {name: list(one) for name, one in self.lists.items()})

    def needs(self, shard: Shard) -> Collection[str]:
        return (TEXT,)

    def identity(self, languages: Collection[str]) -> Settings:
        lists = digest_of(self.lists) if any(self.lists.values()) else None
        return Settings.of(compute=[_VERSION, self.mode], word_lists=lists)

    def setup(self) -> None:
        from rp2_utils.kernels.phrases import phrases_of

        for signal, by_language in self.lists.items():
            for language, entries in by_language.items():
                self._phrases[signal, language] = phrases_of(entries)

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        from rp2_utils.kernels.signals import Measurements

        names = [name for name in ALL_SIGNALS if name in rows.needed or WHOLE in rows.needed]
        if not names or rows.scores.present.all():
            return rows
        lacking, language = rows.where(~rows.scores.present), rows.shard.language
        tally.details["computed"]["signals"] += len(lacking)
        lists = (self._phrases.get((signal, language)) for signal in LIST_SIGNALS)
        measured = Measurements(lacking.column(TEXT), *lists)
        columns = {name: self._signal(name, lacking, measured) for name in names}
        scores = NumberScores.of_every_row(columns, len(lacking), rows.shard.path(SIGNALS))
        if WHOLE in rows.needed:
            lines = measured.lines
            layout = TextLayout(
                measured.lengths, lines.of_documents, measured.line_starts, lines.ends
            )
            scores = replace(scores, write_json=layout.write_json)
        return replace(rows, scores=scores if lacking is rows else filled_in(rows.scores, scores))

    def _signal(self, name: str, rows: Rows, measured: "Measurements") -> Floats | LineScores:
        from rp2_utils.kernels.signals import DEFINITIONS

        if name in FIELD_SIGNALS:
            return field_signal(rows, name)
        if name in self.null_signals(rows.shard.language):
            return np.full(len(rows), np.nan)
        values = DEFINITIONS[name](measured).astype(float)
        if name not in LINE_SIGNALS:
            return values
        offsets = measured.lines.of_documents
        if name == "rps_lines_start_with_bulletpoint":  # an empty text has one null span
            is_empty = np.diff(offsets) == 0
            values = np.insert(values, offsets[:-1][is_empty], np.nan)
            offsets = offsets + np.append(0, np.cumsum(is_empty))
        return LineScores(values, offsets, np.ones(len(rows), bool))


def why_not_computed(signal: str, reader: Reader) -> str | None:
    """Why the signal is null in rows whose signals this job or its source computed, if it is."""
    computed = [step.lists for step in reader.steps if isinstance(step, ComputeSignals)]
    stored = reader.origin.computed_with if reader.options.compute != "all" else None
    for lists in (*computed, stored):
        for language in reader.languages:
            if lists is not None and (cause := _why_null(signal, language, lists)):
                return cause
    return None


def _why_null(signal: str, language: str, lists: Mapping[str, Collection[str]]) -> str | None:
    if signal in LIST_SIGNALS and language not in lists[signal]:
        return f"is computed only with the list {LIST_SIGNALS[signal]}/{language}.txt"
    return "cannot be computed from the text" if signal in NOT_COMPUTED else None


def _refuse_rules_on_null(
    recipes: Sequence[Recipe], reader: Reader, lists: Mapping[str, Collection[str]]
) -> None:
    """A signal that cannot be computed is null, so its rule would drop every row, or none."""
    options = reader.options
    for recipe, given in zip(recipes, options.filters, strict=True):
        null = [
            (rule.name, signal, language)
            for language in reader.languages
            for rule in recipe.rules[language]
            for signal in rule.signals
            if _why_null(signal, language, lists)
        ]
        if not null:
            continue
        name, signal, language = null[0]
        cause, cure = _why_null(signal, language, lists), "Turn"
        if signal in LIST_SIGNALS:
            is_stored = reader.origin.computed_with is not None and options.compute != "all"
            again = ' and compute="all" (--compute all)' if is_stored else ""
            cure = f"Compute it with word_lists=FOLDER (--word-lists){again}"
            never = dict.fromkeys(one[0] for one in null if one[1] in NOT_COMPUTED)
            cure += f" and turn off {' and '.join(never)}, or turn" if never else ", or turn"
        rules = dict.fromkeys(f"`rules.{one[0]}.enabled = false`" for one in null)
        raise UsageError(
            f"the rule {name} of recipe {recipe.name} needs {signal}, which {cause}. {cure} "
            f"{'such rules' if len(rules) > 1 else 'the rule'} off: write a recipe with the lines "
            f'`extends = "{given}"` and {" and ".join(rules)}.'
        )


class ComputeBands(Step):
    """Computes minhash bands from the unedited text. It runs last, to spare the dropped rows."""

    def needs(self, shard: Shard) -> Collection[str]:
        return (TEXT,)

    def identity(self, languages: Collection[str]) -> Settings:
        return Settings()  # the identity of ComputeSignals covers the `compute` option

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        for similarity in BANDS:
            if (name := bands_column(similarity)) in rows.needed:
                rows = rows.with_column(name, _completed(rows, name, similarity, tally))
        return rows


def _completed(rows: Rows, name: str, similarity: str, tally: Tally) -> pa.Array:
    """The column of bands: the published ones, and computed ones for the rows that have none."""
    from rp2_utils.kernels.minhash import bands_of, signatures_of
    from rp2_utils.kernels.words import words_of

    def computed(places: arrays.Ints) -> pa.Array:
        texts = rows.original_text().take(arrays.numbers(places))
        return bands_of(*signatures_of(words_of(texts)), similarity)

    published = (
        rows.column(name) if name in rows.built else pa.nulls(len(rows), pa.list_(pa.binary()))
    )
    is_published = arrays.is_valid(published)
    is_signed = is_published & (np.diff(arrays.as_numpy(published.offsets, np.int32)) > 0)
    if len(compared := np.flatnonzero(is_signed)[:_ROWS_COMPARED]):
        pairs = zip(computed(compared), published.take(arrays.numbers(compared)), strict=True)
        tally.gaps[DIFFERENT] += sum(ours.as_py() != theirs.as_py() for ours, theirs in pairs)
    if not len(lacking := np.flatnonzero(~is_published)):
        return published
    tally.details["computed"]["minhash"] += len(lacking)
    places = np.where(is_published, np.arange(len(rows)), len(rows) + np.cumsum(~is_published) - 1)
    return pa.concat_arrays([published, computed(lacking)]).take(arrays.numbers(places))


def _list_files(folder: Path | None) -> dict[tuple[str, str], Path]:
    """The files, by signal and language. The letter case of their names does not matter."""
    if folder is None:
        return {}
    files = {path.relative_to(folder).as_posix().lower(): path for path in folder.glob("*/*")}
    found: dict[tuple[str, str], Path] = {}
    for signal, name in LIST_SIGNALS.items():
        for language in LANGUAGES:
            for suffix in _SUFFIXES:
                if (path := files.get(f"{name}/{language}{suffix}")) and not path.is_dir():
                    found.setdefault((signal, language), path)
    if not found:
        raise UsageError(
            f"word_lists: {folder} has no list. Give a folder with files such as stopwords/en.json "
            "(an array) and ldnoobw/en or ldnoobw/en.txt (one entry on each line)."
        )
    return found


def _read_word_lists(files: dict[tuple[str, str], Path]) -> WordLists:
    lists: WordLists = {signal: {} for signal in LIST_SIGNALS}
    for (signal, language), path in files.items():
        entries = [entry for entry in map(str.strip, _entries(path)) if entry]
        _check(path, entries, _CAN_MATCH[LIST_SIGNALS[signal]])
        lists[signal][language] = sorted(set(entries))
    return lists


def _entries(path: Path) -> list[str]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise _refusal(path, f"is over {MAX_BYTES >> 20} MiB. Shorten it")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise _refusal(path, "is not UTF-8 text. Save it as UTF-8") from None
    except OSError as error:
        raise UsageError(f"word_lists: {path}: {error.strerror}. Check the file.") from None
    is_json = path.suffix.lower() == ".json"
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        if is_json:
            raise _refusal(path, f"is not JSON ({error}). Mend it") from None
        value = None
    if not is_json:
        if isinstance(value, list | dict):
            raise _refusal(path, f"is JSON, not one entry a line. Rename it to {path.stem}.json")
        return text.split("\n")
    if not isinstance(value, list) or not all(isinstance(entry, str) for entry in value):
        raise _refusal(path, 'is not an array of strings. Write it as ["a", "about"]')
    if re.search("[\ud800-\udfff]", "".join(value)):
        raise _refusal(path, "has half of a surrogate pair. Mend that entry")
    return value


def _check(path: Path, entries: list[str], can_match: re.Pattern[str]) -> None:
    """The signals take entries as they are, so a list in another form would count nothing."""
    if not entries:
        raise _refusal(path, "is empty, so it would count nothing. Fill or remove it")
    # The published lists have some entries with a capital, and those must stay as they are.
    has_no_lower = not any(map(str.islower, entries)) and any(map(str.isupper, "".join(entries)))
    if has_no_lower or 2 * sum(map(str.isupper, entries)) > len(entries):
        raise _refusal(
            path, "is in capitals, and entries are compared as they are. Write it in lower case"
        )
    if not any(map(can_match.fullmatch, entries)):
        raise _refusal(
            path,
            f"has no entry that a text can match, such as {entries[-1][:80]!r}. "
            "Give one entry a line, with no quotes or other columns",
        )


def _refusal(path: Path, text: str) -> UsageError:
    return UsageError(f"word_lists: {path} {text}.")
