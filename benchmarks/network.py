"""Jobs against a local server that caps each connection: python -m benchmarks.network URL COUNT

Run so, it fetches the first shards' files and keeps nothing: the time on the wire alone.
"""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import urlopen

from benchmarks.bench import FILTERED, Bench, selectors
from benchmarks.generate import shard
from benchmarks.measure import RP2, agree, script, table
from rp2_utils.corpus.shard import DEFAULT_COMPONENTS

_PIECE = 1 << 16


@contextmanager
def serving(root: Path, rate: float) -> Iterator[str]:
    class Handler(SimpleHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def log_message(self, *_) -> None:
            pass

        def copyfile(self, source, sink) -> None:
            due = time.monotonic()
            while piece := source.read(_PIECE):
                # A client that stops reading gains no more than a moment's burst afterwards.
                due = max(due, time.monotonic() - 0.02) + len(piece) / rate
                time.sleep(max(0, due - time.monotonic()))
                sink.write(piece)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=root)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def overlap(bench: Bench) -> None:
    count = 8
    mirror = bench.mirror(count, 13_000)
    with serving(mirror, 25e6) as url:
        commands = {"The wire alone": script("network", url, count)}
        for place, source in (("the server", url), ("disk", mirror)):
            commands[f"Export from {place}"] = bench.exporting(source, *FILTERED, *selectors(count))
            commands[f"Download from {place}"] = [
                RP2,
                "download",
                "OUT",
                "--source",
                source,
                *selectors(count),
            ]
            commands[f"load_dataset from {place}"] = script(
                "loaders", "datasets-ours", source, "OUT", count
            )
        results = bench.compare(commands)
    agree("exports", {name: bench.checksum(name) for name in results if name.startswith("Export")})
    ratios, wire = {}, results["The wire alone"].clock
    for job in ("Export", "Download", "load_dataset"):
        floor = max(wire, results[f"{job} from disk"].clock)
        ratios[f"{job} from the server"] = f"{results[f'{job} from the server'].clock / floor:.2f}"
    table("25 MB/s, 8 half shards", results, **{"Against the larger of wire and disk": ratios})


def connections(bench: Bench) -> None:
    count = 32
    with serving(bench.mirror(count, 1000), 2e6) as url:
        words = bench.exporting(url, *FILTERED, *selectors(count), "--connections")
        results = bench.compare({f"{number} connection(s)": [*words, number] for number in (8, 1)})
    agree("exports", {name: bench.checksum(name) for name in results})
    table("Filtered export at 2 MB/s a connection, 32 shards of 1,000 rows", results)


if __name__ == "__main__":
    for number in range(int(sys.argv[2])):
        for component in DEFAULT_COMPONENTS:
            with urlopen(f"{sys.argv[1]}/{shard(number).path(component)}") as reply:
                while reply.read(1 << 20):
                    pass
