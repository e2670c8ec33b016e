"""Network clients, cached once for each process.

A client that is inherited across a fork shares its sockets with the parent, and can then return the
body of another process's request.
"""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any

# More than any sensible `connections`; sockets are opened only when needed.
POOL_SIZE = 512

_clients: dict[Hashable, Any] = {}
_locks: dict[int, threading.RLock] = {}


def client(key: Hashable, make: Callable[[], Any]) -> Any:
    """This process's client for `key`. The first call makes it."""
    # A child keeps the clients that it inherited, unused, because closing their TLS sockets would
    # break the parent's connections.
    pid = os.getpid()
    with _locks.setdefault(pid, threading.RLock()):
        if (pid, key) not in _clients:
            _clients[pid, key] = make()
        return _clients[pid, key]


def environment(*prefixes: str) -> Hashable:
    """The environment variables with these prefixes. In a key, they tell clients apart."""
    return tuple(sorted(item for item in os.environ.items() if item[0].startswith(prefixes)))


def replace_client(key: Hashable, new: Any) -> None:
    _clients[os.getpid(), key] = new
