"""Fetch one small shard, and check each thing that the package assumes of the host.

make check-host [SOURCE=URL] [SHARD=2023-06/0000/it_head]
"""

import argparse
import io
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any, TypeVar

import requests

from rp2_utils.corpus.index import Index
from rp2_utils.corpus.shard import COMPONENTS, DOCUMENTS, PUBLIC_HOST, Shard
from rp2_utils.errors import MissingFileError, Rp2Error, TransferError, UsageError, printable
from rp2_utils.options.parsed import Options
from rp2_utils.storage import http
from rp2_utils.storage.fetch import Transfer
from rp2_utils.storage.locate import locate, remote_settings, scheme_of
from rp2_utils.storage.source import Body, Changed, Version, temporary_file
from tools.shard_checks import Check, Failed, Remark, ShardFiles, Unchecked

T = TypeVar("T")
# Italian shards are the smallest.
DEFAULT_SHARD = "2023-06/0000/it_head"
# A sound host gets six: four files, a listed missing file, and a range.
MOST_REQUESTS = 12
_OPTIONS = Options(retry_for=10.0)
_RANGE_BYTES = 1000
OK, REMARK, FAILED, UNCHECKED = "ok", "remark", "FAILED", "unchecked"


class _CountingSession(requests.Session):
    """Every request passes through `send`, even one that follows a redirect."""

    sent = 0

    def send(self, request: requests.PreparedRequest, **how: Any) -> requests.Response:
        if self.sent == MOST_REQUESTS:
            raise Unchecked(f"retries and redirects have used up the {MOST_REQUESTS} requests")
        self.sent += 1
        return super().send(request, **how)


@dataclass(frozen=True)
class _CountedSource(http.HttpSource):
    session: _CountingSession = field(default_factory=lambda: http.widen(_CountingSession()))

    @contextmanager
    def open(self, path: str, offset: int, version: Version | None) -> Iterator[Body]:
        base, mark, query = self.url.partition("?")
        url = f"{base.rstrip('/')}/{path}{mark}{query}"
        with http.get(self.session, url, {}, path, offset, version, self.timeout) as body:
            yield body


class Host:
    """The checks that send requests. They fill `files` for the checks of the content."""

    def __init__(self, source: _CountedSource, shard: Shard, stack: ExitStack) -> None:
        self.source, self.shard, self._stack = source, shard, stack
        self.files: dict[str, IO[bytes]] = {}
        self._versions: dict[str, Version] = {}
        self._has_refused = False

    def checks(self) -> Iterator[tuple[str, Check]]:
        for component in COMPONENTS:
            yield f"path of {component}", partial(self._fetch, component)
        yield "listed missing file", self._listed_file
        yield "ETag", self._etag
        yield "Range", self._range

    def _ask(self, request: Callable[[], T]) -> T:
        """A host that has refused us, or keeps failing, is asked for nothing more."""
        if self._has_refused:
            raise Unchecked("not requested, after the failure above")
        try:
            return request()
        except Rp2Error as error:
            self._has_refused = not isinstance(error, MissingFileError)
            raise

    def _fetch(self, component: str) -> str:
        path, file = self.shard.path(component), self._stack.enter_context(temporary_file())
        transfer = Transfer(self.source, path, file)
        try:
            self._ask(transfer.run)
        except MissingFileError as error:
            hint = (
                self.source.hint() or " Try another SHARD, to tell a lost file from a new layout."
            )
            raise Failed(f"{error}.{hint}") from None
        assert transfer.version
        self.files[component], self._versions[component] = file, transfer.version
        return f"{path}, {file.seek(0, io.SEEK_END):,} bytes"

    def _listed_file(self) -> str:
        if not (path := min(Index.in_force().files, default="")):
            raise Remark("the index lists no file")

        def attempt() -> None:
            with self.source.open(path, 0, None):  # the body is never read
                pass

        try:
            self._ask(partial(self.source.retry, path, attempt))
        except MissingFileError as error:
            return str(error)
        raise Failed(f"{path} is served, and jobs leave it out. Run `rp2 index refresh`.")

    def _etag(self) -> str:
        if not self._versions:
            raise Unchecked("no file came")
        for component, version in self._versions.items():
            if not version.is_strong:
                seen = f"the weak ETag {version.etag}" if version.etag else "no ETag"
                raise Remark(f"{component} has {seen}. Without a strong one, only gzip is resumed.")
        return f"strong on every file, such as {version.etag}"

    def _range(self) -> str:
        """Ask for the end of the documents, as a transfer that was cut there would."""
        if DOCUMENTS not in self.files:
            raise Unchecked("the documents did not come")
        path, file = self.shard.path(DOCUMENTS), self.files[DOCUMENTS]
        version, size = self._versions[DOCUMENTS], file.seek(0, io.SEEK_END)
        if version.encoding not in ("", "identity") and version.size != size:
            raise Remark(f"not tried, because files come with Content-Encoding {version.encoding}")
        offset = file.seek(max(size - _RANGE_BYTES, 1))

        def attempt() -> bytes:
            with self.source.open(path, offset, version) as body:
                if body.start == 0:
                    raise Changed("the whole file came")
                if (body.start, body.version) != (offset, version):
                    raise Changed("another version or range came")
                return b"".join(body.chunks)

        try:
            end = self._ask(partial(self.source.retry, path, attempt))
        except Changed as change:
            raise Remark(f"{change}, so a cut transfer starts again") from None
        except TransferError as error:
            raise Remark(f"a range was refused: {error}") from None
        if end != file.read():
            raise Failed(f"the range from byte {offset:,} of {path} has other bytes than the file")
        return f"HTTP 206, with the right {len(end):,} bytes from byte {offset:,}"


def _report(assumption: str, check: Check) -> str:
    """Print the assumption's line, and return its verdict."""
    try:
        verdict, seen = OK, check()
    except Remark as remark:
        verdict, seen = REMARK, str(remark)
    except Unchecked as reason:
        verdict, seen = UNCHECKED, str(reason)
    except (Failed, Rp2Error) as failure:
        verdict, seen = FAILED, str(failure)
    print(f"{verdict:<9}  {assumption:<25}  {printable(' '.join(seen.split()))}", flush=True)
    return verdict


def _source_at(url: str) -> _CountedSource:
    if scheme_of(url) not in ("http", "https"):
        raise UsageError("SOURCE must be an http(s):// address. For a mirror, run `rp2 verify`.")
    return _CountedSource(
        locate(url, _OPTIONS.network).label, url=url, **remote_settings(_OPTIONS.network)
    )


def _shard_named(tag: str) -> Shard:
    cure = f"Give one like {DEFAULT_SHARD}."
    if not (shard := Shard.named(tag)):
        raise UsageError(f"SHARD: {tag} is no shard of the corpus. {cure}")
    if len(Index.in_force().expected(shard, COMPONENTS)) < len(COMPONENTS):
        raise UsageError(f"SHARD: the host is known to lack some files of {shard.tag}. {cure}")
    return shard


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--source", default=PUBLIC_HOST)
    parser.add_argument("--shard", default=DEFAULT_SHARD)
    args = parser.parse_args(words)
    try:
        source, shard = _source_at(args.source), _shard_named(args.shard)
    except UsageError as error:
        print(error, file=sys.stderr)
        return 2
    print(f"Checking {shard.tag} at {source.label}", flush=True)
    with source.session, ExitStack() as stack:
        host = Host(source, shard, stack)
        verdicts = Counter(_report(*check) for check in host.checks())
        verdicts.update(_report(*check) for check in ShardFiles(shard, host.files).checks())
    print(
        f"{verdicts[OK]} ok, {verdicts[REMARK]} remark(s), {verdicts[FAILED]} failed and "
        f"{verdicts[UNCHECKED]} unchecked, with {source.session.sent} request(s)."
    )
    return int(bool(verdicts[FAILED] or verdicts[UNCHECKED]))


if __name__ == "__main__":
    sys.exit(main())
