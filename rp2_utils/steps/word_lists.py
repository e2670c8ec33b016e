"""`word_lists`: the stop words and the obscene words that two signals count."""

from pathlib import Path

from rp2_utils.corpus.shard import LANGUAGES
from rp2_utils.corpus.signals import LIST_SIGNALS
from rp2_utils.errors import UsageError

MAX_BYTES = 16 << 20
# By signal and language.
WordLists = dict[str, dict[str, list[str]]]


def read_word_lists(folder: Path | None) -> WordLists:
    """Those that the folder has. The letter case of file and folder names does not matter."""
    lists: WordLists = {signal: {} for signal in LIST_SIGNALS}
    if folder is None:
        return lists
    files = {path.relative_to(folder).as_posix().lower(): path for path in folder.glob("*/*")}
    for signal, name in LIST_SIGNALS.items():
        for language in LANGUAGES:
            if path := files.get(f"{name}/{language}.txt"):
                lists[signal][language] = _entries(path)
    if not any(lists.values()):
        raise UsageError(
            f"word_lists: {folder} has no list. Give a folder with files such as stopwords/en.txt "
            "and ldnoobw/en.txt, with one entry on each line."
        )
    return lists


def _entries(path: Path) -> list[str]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"word_lists: {path} is over {MAX_BYTES >> 20} MiB. Shorten it.")
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise UsageError(f"word_lists: {path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"word_lists: {path}: {error.strerror}. Check the file.") from None
    if not (entries := sorted({line.strip() for line in lines} - {""})):
        raise UsageError(
            f"word_lists: {path} is empty, so it would count nothing. Fill or remove it."
        )
    return entries
