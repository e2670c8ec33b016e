"""`word_lists`: the stop words and the obscene words that two signals count."""

import json
import logging
import re
import string
from pathlib import Path

from rp2_utils.corpus.shard import LANGUAGES
from rp2_utils.corpus.signals import LIST_SIGNALS
from rp2_utils.errors import UsageError

MAX_BYTES = 16 << 20
# By signal and language.
WordLists = dict[str, dict[str, list[str]]]
# Of several files for one language, the first in this order is read.
_SUFFIXES = (".txt", ".json", "")
# The entries that can equal what each list is compared with: a piece, or a run of words.
_CAN_MATCH = {
    "stopwords": re.compile(r"\w+|[^\w\s]+"),
    "ldnoobw": re.compile(f"[^\t{re.escape(string.punctuation)}]+"),
}
_TITLE = re.compile(r"((stop|bad)[ _-]?)?words?|terms?|tokens?|entry|entries|ldnoobw", re.I)


def list_files(folder: Path | None) -> dict[tuple[str, str], Path]:
    """By signal and language. The letter case of file and folder names does not matter."""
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


def read_word_lists(files: dict[tuple[str, str], Path]) -> WordLists:
    lists: WordLists = {signal: {} for signal in LIST_SIGNALS}
    for (signal, language), path in files.items():
        entries = [entry for entry in map(str.strip, _entries(path)) if entry]
        _check(path, entries, _CAN_MATCH[LIST_SIGNALS[signal]])
        lists[signal][language] = sorted(set(entries))
    return lists


def _refusal(path: Path, text: str) -> UsageError:
    return UsageError(f"word_lists: {path} {text}.")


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
    if _TITLE.fullmatch(entries[0]):
        logging.getLogger("rp2_utils").warning(
            "word_lists: %s starts with %r, which counts as an entry. If it is a title, remove it.",
            *(path, entries[0]),
        )
