"""A timeout for a reply that comes as a trickle.

A socket's timeout limits each wait for more bytes, so a server that sends a few at a time never
meets it. These connections also limit the whole of the headers, and the pace of the body.
"""

import http.client
import io
import time
from functools import cache
from typing import Any

# Bytes a second, averaged over the timeout, below which a body counts as stalled.
SLOWEST = 1024


class TooSlow(TimeoutError):
    """The HTTP libraries take it for a socket's timeout, and wrap it in errors of their own."""


class _PacedReader(io.RawIOBase):
    """Raises TooSlow if fewer bytes than expected come in `timeout` seconds."""

    def __init__(self, raw: Any, timeout: float) -> None:
        self._raw, self._timeout = raw, timeout
        self.expect(float("inf"))  # no amount of headers earns more time

    def expect(self, bytes_a_second: float) -> None:
        self._rate, self._since, self._count = bytes_a_second, time.monotonic(), 0

    def readinto(self, buffer: Any) -> int:
        count: int = self._raw.readinto(buffer)
        self._count += count
        if count and time.monotonic() - self._since > self._timeout:
            if self._count < self._rate * self._timeout:
                raise TooSlow
            self.expect(self._rate)
        return count

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._raw.fileno())

    def close(self) -> None:
        self._raw.close()
        super().close()


class _PacedResponse(http.client.HTTPResponse):
    def __init__(self, sock: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(sock, *args, **kwargs)
        self._reader = _PacedReader(self.fp.detach(), sock.gettimeout() or float("inf"))
        self.fp = io.BufferedReader(self._reader)
        # S3 sends a few spaces, for minutes, in reply to the POST that ends an upload in parts.
        self._slowest = 0 if kwargs.get("method") == "POST" else SLOWEST

    def begin(self) -> None:
        super().begin()
        self._reader.expect(self._slowest)


def paced(pool_classes: dict[str, type]) -> dict[str, type]:
    """A urllib3 manager's `pool_classes_by_scheme`, with connections that time a trickle out."""
    return {scheme: _paced_pool(pool) for scheme, pool in pool_classes.items()}


@cache
def _paced_pool(pool: Any) -> Any:
    plain = pool.ConnectionCls
    if plain.response_class is _PacedResponse:
        return pool
    connection = type(plain.__name__, (plain,), {"response_class": _PacedResponse})
    return type(pool.__name__, (pool,), {"ConnectionCls": connection})
