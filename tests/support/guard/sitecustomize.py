"""Stops and records any connection that is not to loopback. Every test process loads this."""

import os
import sys


def _check(event, args):
    if event == "socket.connect" and isinstance(args[1], tuple):
        host = args[1][0]
    elif event == "socket.getaddrinfo":
        host = args[0].decode() if isinstance(args[0], bytes) else args[0]
    else:
        return
    # A test that makes network namespaces of its own names the start of their addresses.
    allowed = ("127.", os.environ.get("RP2_TEST_NETWORK") or "127.")
    if host not in (None, "", "localhost", "::1") and not str(host).startswith(allowed):
        with open(os.environ["RP2_TEST_ESCAPES"], "a") as log:
            print(host, sys.argv, file=log)
        raise PermissionError(f"the tests may not connect to {host}")


sys.addaudithook(_check)
