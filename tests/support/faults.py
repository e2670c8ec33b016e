"""Faults for the test server."""

import gzip
import io
import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.server import ranged

ALWAYS = 10**9


def changing(**fields):
    return lambda reply: vars(reply).update(fields)


def status(code, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return changing(status=code, headers=headers, body=b"")


def s3_error(status, code, message=""):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return changing(status=status, headers={}, body=body.encode())


def halfway(then):
    return lambda reply: vars(reply).update(stop_at=len(reply.body) // 2, then=then)


def serving(change):
    """Serves other bytes as the whole file, with consistent headers."""

    def fault(reply):
        if reply.status == 200:
            whole = ranged(change(reply.body), {})
            reply.headers, reply.body = whole.headers, whole.body

    return fault


def altered(data):
    # In parquet, a byte of an id: only the comparison with other files can find that.
    if data.startswith(b"PAR1"):
        return _rewritten(data, lambda ids: [ids[0].rpartition("/")[0] + "/9999", *ids[1:]])
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 0x10]) + data[middle + 1 :]


def wrong_columns(data):
    if data.startswith(b"PAR1"):
        return _parquet(pa.table({"something": ["else"]}))
    return gzip.compress(b'{"something": "else"}\n')


def foreign_ids(data):
    if data.startswith(b"PAR1"):
        return _rewritten(data, lambda ids: [one.replace("/0000/", "/0001/") for one in ids])
    return gzip.compress(gzip.decompress(data).replace(b"/0000/", b"/0001/"))


def _rewritten(data, change):
    table = pq.ParquetFile(io.BytesIO(data)).read()
    ids = pa.array(change(table.column(1).to_pylist()))
    return _parquet(table.set_column(1, table.column_names[1], ids))


def _parquet(table):
    pq.write_table(table, sink := io.BytesIO())
    return sink.getvalue()


cut = halfway("close")
TRANSIENT = {
    **{str(code): status(code) for code in (408, 429, 500, 502, 503, 504, 520, 524)},
    "reset": changing(silent=True, then="reset"),
    "cut": cut,
    "stall-before-reply": changing(silent=True, then="stall"),
    "stall": halfway("stall"),
    "drip": halfway("drip"),
    "drip-in-headers": changing(silent=True, then="drip headers"),
    "drip-in-a-redirect": changing(
        status=302, headers={"location": "/elsewhere"}, body=bytes(10**5), stop_at=0, then="drip"
    ),
}
DAMAGE = {
    "html": lambda data: b"<!DOCTYPE html><html>Just a moment...</html>",
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) * 2 // 3],
    "altered": altered,
    "junk": lambda data: data + b"junk",
    "wrong-columns": wrong_columns,
    "foreign-ids": foreign_ids,
}


def is_slow(name):
    """Whether only the timeout ends this one of TRANSIENT."""
    return "stall" in name or "drip" in name


def at_random(seed, share):
    """A server policy. A file is damaged at most once, since three times is an error.

    The nth request for a path always gets the same fault, however the threads interleave.
    """
    requests, damaged = Counter(), set()
    quick = [fault for name, fault in TRANSIENT.items() if not is_slow(name)]
    damage = [serving(DAMAGE[name]) for name in ("html", "empty", "truncated", "junk")]

    def policy(method, path):
        requests[path] += 1
        rng = random.Random(f"{seed} {path} {requests[path]}")
        if rng.random() >= share:
            return None
        policy.count += 1
        if path not in damaged and path.endswith((".gz", ".parquet")) and rng.random() < 0.4:
            damaged.add(path)
            return rng.choice(damage)
        return rng.choice([*quick, cut, cut])

    policy.count = 0
    return policy
