"""One client a process. One that is inherited across a fork returns other requests' bodies."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any

# More than any sensible `connections`; sockets are opened only when needed.
POOL_SIZE = 512

_clients: dict[Hashable, Any] = {}
_locks: dict[int, threading.RLock] = {}


def client(key: Hashable, make: Callable[[], Any]) -> Any:
    # Keyed by process, and never dropped: closing the parent's TLS sockets would break them.
    pid = os.getpid()
    with _locks.setdefault(pid, threading.RLock()):
        if (pid, key) not in _clients:
            _clients[pid, key] = make()
        return _clients[pid, key]


def environment(*prefixes: str) -> Hashable:
    """The variables that shape a client, as part of its key."""
    return tuple(sorted(item for item in os.environ.items() if item[0].startswith(prefixes)))


def replace_client(key: Hashable, new: Any) -> None:
    _clients[os.getpid(), key] = new
