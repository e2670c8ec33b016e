"""Damaged files: fetch them again a few times, then name them."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import IO, TypeVar

from rp2_utils.errors import SKIP_CURE, CorruptFileError, MissingFileError
from rp2_utils.transfer.fetch import Transfer
from rp2_utils.transfer.folder import Folder
from rp2_utils.transfer.retry import Watcher
from rp2_utils.transfer.scratch import scratch_errors, temporary_file
from rp2_utils.transfer.source import Source

T = TypeVar("T")
TRIES = 3
log = logging.getLogger("rp2_utils")


class Damage(Exception):
    """A file is not what it should be. Where two disagree, `suspects` has both."""

    def __init__(self, cause: str, *suspects: str, past_limit: bool = False) -> None:
        super().__init__(cause)
        self.suspects, self.past_limit = suspects, past_limit


def describe_start(file: IO[bytes], expected: str) -> str:
    """Say what a file is when it does not start as it should."""
    file.seek(0)
    start = file.read(512)
    if not start:
        return "an empty file"
    if start.lstrip(b"\xef\xbb\xbf \r\n\t").startswith(b"<"):
        return f"an HTML page, not {expected}"
    return f"not a {expected} file"


def until_intact(
    source: Source, use: Callable[[], T], fetch_again: Callable[[str], object], cure: str
) -> T:
    tries: Counter[str] = Counter()  # by file: one's damage must not use up another's tries
    while True:
        try:
            return use()
        except Damage as damage:
            cause, suspects, past_limit = str(damage), damage.suspects, damage.past_limit
        if isinstance(source, Folder):
            repair = f"Run `rp2 verify {source.label} --repair`, or {cure}."
            raise CorruptFileError.about(suspects[0], f"{cause}. {repair}")
        tries[suspects[0]] += 1
        if past_limit or tries[suspects[0]] == TRIES:
            count = "" if past_limit else f", on {TRIES} tries"
            advice = f"Try again later or from another source, or {cure}."
            raise CorruptFileError.about(suspects[0], f"{cause}{count}. {advice}")
        log.warning("%s: %s. Fetching it again.", suspects[0], cause)
        for path in reversed(suspects):
            fetch_again(path)


@contextmanager
def explaining_absence(source: Source, path: str, cure: str) -> Iterator[None]:
    try:
        yield
    except MissingFileError as error:
        finish = " If the mirror is unfinished, run `rp2 download` again." * isinstance(
            source, Folder
        )
        raise MissingFileError.about(
            path,
            f"not found ({str(error).removeprefix(path + ': ')}), and not in the index of missing "
            f"files.{source.hint()}{finish} Run `rp2 index refresh`, or {cure}.",
        ) from None


def with_files(
    source: Source,
    paths: list[str],
    use: Callable[[Mapping[str, IO[bytes]]], T],
    watcher: Watcher | None = None,
) -> T:
    """Call `use` on local copies of the files, and again after each Damage that it raises."""
    files: dict[str, IO[bytes]] = {}
    with ExitStack() as stack:

        def fetch(path: str) -> None:
            with explaining_absence(source, path, SKIP_CURE), scratch_errors():
                if isinstance(source, Folder):
                    files[path] = stack.enter_context(source.open_in_place(path))
                else:
                    files[path] = files.get(path) or stack.enter_context(temporary_file())
                    Transfer(source, path, files[path], watcher).run()

        def fetch_again(path: str) -> None:
            if path in files:
                fetch(path)

        for path in paths:
            fetch(path)
        return until_intact(source, lambda: use(files), fetch_again, SKIP_CURE)


def with_file(source: Source, path: str, use: Callable[[IO[bytes]], T]) -> T:
    return with_files(source, [path], lambda files: use(files[path]))
