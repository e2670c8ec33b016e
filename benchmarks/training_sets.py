"""Blends, exclusion, copies and llmc. As a module, it prints one measurement as JSON."""

import base64
import gzip
import hashlib
import io
import json
import pickle
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.builds import building
from benchmarks.measure import RP2, Measured, agree, once, script, table

SEQ_LEN, FILE_TOKENS, SHARD_TOKENS = 4096, 500_000_000, 7_700_000
STAGE_TOKENS = 20_000_000
EXCLUDED_DOCUMENTS, LIST_ENTRIES, EXCLUDING_SHARDS = 10_000_000, 1_000_000, 2
RANKED_SHARDS, RANKED_ROWS = 4000, 25_000


def blend(bench: Bench) -> None:
    def built(name: str, shards: str) -> Path:
        words = ["--source", bench.mirror(30, 4000), "--snapshots=2023-06", "--languages=en"]
        words += ["--partition=head", f"--shards={shards}", "--tokenizer=bytes"]
        once([RP2, "build", bench.work / "builds" / name, *words])
        return bench.work / "builds" / name

    large, small, third = built("large", "0-19"), built("small", "20-21"), built("third", "22")
    parts = json.dumps({str(large): 75, str(small): 15, str(third): 10})
    ways = {"One build": json.dumps(str(large)), "Three parts, two of them repeated": parts}
    ways = {name: _measuring("items", way) for name, way in ways.items()}
    results = bench.compare(ways | {"The same in five stages": _measuring("items", parts, "5")})
    table("Items of 4,096 tokens, in random order", results, **_figures(results, "Items a second"))
    ways = {"2 shards": small, "20 shards": large}
    results = bench.compare({name: _measuring("documents", way) for name, way in ways.items()})
    table("documents(i), in random order", results, **_figures(results, "Calls a second"))
    ways = {
        f"{name} tokens": json.dumps(
            {
                str(
                    _pretend_build(
                        small, bench.work / f"builds/{name}-{share}", size * share // 100
                    )
                ): share
                for share in (85, 10, 5)
            }
        )
        for name, size in (("1T", 10**12), ("10T", 10**13))
    }
    staged = {"10T tokens, in five stages": _measuring("start", ways["10T tokens"], "5")}
    results = bench.compare({name: _measuring("start", way) for name, way in ways.items()} | staged)
    table(
        "A simulated blend, to its last item",
        results,
        **_figures(results, "Seconds beyond imports"),
    )
    shutil.rmtree(bench.work / "builds")


def exclude(bench: Bench) -> None:
    mirror, folder = bench.mirror(EXCLUDING_SHARDS), bench.work / "exclusions"
    ways = {
        "Nothing": [],
        **{
            f"A build of {documents:,} documents": [_build_of_ids(folder, mirror, documents)]
            for documents in (EXCLUDED_DOCUMENTS // 10, EXCLUDED_DOCUMENTS)
        },
        f"A list of {LIST_ENTRIES:,} domains, URLs, ids and digests": [_long_list(folder)],
    }
    results = bench.compare(
        {name: _measuring("shards", mirror, *way) for name, way in ways.items()}
    )
    found = {name: json.loads(one.printed[0]) for name, one in results.items()}
    agree("rows before exclusion", {name: one["rows"] for name, one in found.items()})
    figures = ("CPU s a shard", "CPU s of the load", "CPU s of the look", "Worker's MB")
    columns = _figures(results, *figures)
    columns["Rows excluded"] = {name: str(one["excluded"]) for name, one in found.items()}
    table("Filtered export, excluding", results, **columns)
    shutil.rmtree(folder)


def look(bench: Bench) -> None:
    mirror, folder = bench.mirror(EXCLUDING_SHARDS), bench.work / "pools"
    pools = {"The default columns": [], "Typed columns": ["--layout=typed"]}
    for number, words in enumerate(pools.values()):
        once([RP2, "export", folder / str(number), "--source", mirror, "--dedupe", *words])
    notice = folder / "list.txt"
    notice.write_text("\n".join(f"https://news.example/article-{n}" for n in range(100)))
    results = bench.compare(
        {name: _measuring("look", folder / str(n), notice, "OUT") for n, name in enumerate(pools)}
    )
    figures = ("CPU s of the look", "CPU s of exporting again", "Share")
    table("The look for URLs in a deduplicated export", results, **_figures(results, *figures))
    shutil.rmtree(folder)


def copies(bench: Bench) -> None:
    words = building(bench.tokenizers_1, bench.prose, "--copies")
    ways = {"One copy": [*words, "length=0:1"], "Three copies": [*words, "length=0:3"]}
    table("A build with copies", bench.compare(ways))
    pool = _pool_of_scores(bench.work / "scores")
    words = [RP2, "build", "OUT", "--source", pool, "--rows=1000", "--memory=300MB", "--copies"]
    ways = {
        "Values as bounds": [*words, "quality=0.4:1,0.8:3,0.95:7"],
        "Quantiles": [*words, "quality=40%:1,80%:3,95%:7"],
    }
    table(f"A small build from {RANKED_SHARDS * RANKED_ROWS:,} rows", bench.compare(ways))
    shutil.rmtree(pool)


def _measuring(*words: object) -> list[str]:
    return script("training_sets", *words)


def _figures(results: dict[str, Measured], *names: str) -> dict[str, dict[str, str]]:
    """The medians of what the runs printed. The first also gets its ratio to the first row."""
    columns = {}
    for figure in names:
        medians = {
            name: statistics.median(json.loads(line)[figure] for line in one.printed)
            for name, one in results.items()
        }
        first = next(iter(medians.values()))
        columns[figure] = {
            name: f"{value:.5g}" + (f" ({value / first:.2f})" if figure == names[0] else "")
            for name, value in medians.items()
        }
    return columns


def _write_manifest(model: Path, root: Path, files: list[dict], tags: list[str]) -> None:
    """The manifest of the build in `model`, with other files and shards."""
    from msgspec import structs

    from rp2_utils.stored.manifest_files import build_bytes, read_manifest
    from rp2_utils.stored.manifests import ListedFile

    with (model / "manifest.json").open("rb") as file:
        manifest = read_manifest(file, file.name)
    listed = [ListedFile(**one) for one in files]
    manifest = structs.replace(manifest, files=listed, used_shards=tags)
    (root / "manifest.json").write_bytes(build_bytes(manifest))


def _pretend_build(model: Path, root: Path, tokens: int) -> Path:
    """A manifest of the true size, and files that are all one hole."""
    from rp2_utils.corpus.shard import Shard

    files = []
    (root / "train").mkdir(parents=True)
    for number in range(tokens // FILE_TOKENS):
        sizes = {f"train/{number:05d}.bin": 2 * FILE_TOKENS, f"train/{number:05d}.idx": 6_800_042}
        for path, size in sizes.items():
            with (root / path).open("wb") as file:
                file.truncate(size)
        for path, size in (sizes | {f"ids/train/{number:05d}.parquet": 10**7}).items():
            checksum = hashlib.sha256(f"{root}/{path}".encode()).hexdigest()
            files.append({"path": path, "rows": 340_000, "bytes": size, "sha256": checksum})
    tags = [Shard.at(ordinal).tag for ordinal in range(tokens // SHARD_TOKENS)]
    _write_manifest(model, root, files, tags)
    return root


def _build_of_ids(folder: Path, mirror: Path, documents: int) -> Path:
    """A build's ids and manifest. It holds few of the measured rows, so that no work is saved."""
    import numpy as np
    import polars as pl

    from benchmarks.generate import ROWS, shard

    rng, root, files = np.random.default_rng(0), folder / f"build-{documents}", []
    once([RP2, "build", root, "--source=demo", "--tokenizer=bytes"])
    shards = EXCLUDING_SHARDS + 2 * documents // ROWS
    numbers = rng.permutation((shards - EXCLUDING_SHARDS) * ROWS)[:documents]
    numbers += EXCLUDING_SHARDS * ROWS
    numbers[: 100 * EXCLUDING_SHARDS] = np.arange(100 * EXCLUDING_SHARDS) * (ROWS // 100)
    real = []
    for number in range(EXCLUDING_SHARDS):
        with gzip.open(mirror / shard(number).path("documents")) as lines:
            real += [json.loads(line)["digest"] for line in islice(lines, 0, ROWS, ROWS // 100)]
    prefixes = pl.Series([shard(number).id_prefix for number in range(shards)])
    for place, some in enumerate(np.array_split(numbers, documents // 330_000)):
        written = pl.Series(some).cast(pl.String)
        ids = prefixes.gather(some // ROWS) + pl.Series(some % ROWS).cast(pl.String)
        path = f"ids/train/{place:05d}.parquet"
        digests = "sha1:" + written.str.zfill(32)
        if not place:
            digests = pl.concat([pl.Series(real), digests[len(real) :]])
        table = pl.DataFrame({"doc_id": ids, "digest": digests})
        table.write_parquet(root / path, row_group_size=1400)
        checksum = hashlib.sha256((root / path).read_bytes()).hexdigest()
        files.append({"path": path, "rows": len(some), "bytes": 0, "sha256": checksum})
    _write_manifest(root, root, files, [shard(number).tag for number in range(shards)])
    return root


def _pool_of_scores(root: Path) -> Path:
    """An export of one column of random numbers. Its files are links to one."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    import rp2_utils
    from rp2_utils.stored.manifest_files import ListWriter, read_manifest, with_lists, write_export
    from rp2_utils.stored.manifests import ExportManifest, ListedFile

    step = rp2_utils.Annotate(len, name="quality", type="float64", version="1")
    rp2_utils.export(root, source="demo", steps=step, columns="quality", progress=False)
    shutil.rmtree(root / "data")
    scores = pa.table({"quality": np.random.default_rng(0).random(RANKED_ROWS)})
    pq.write_table(scores, model := root / "scores.parquet")
    size, checksum = model.stat().st_size, hashlib.sha256(model.read_bytes()).hexdigest()
    lists = {key: ListWriter(io.BytesIO()) for key in ExportManifest.LISTS}
    for number in range(RANKED_SHARDS):
        path = f"data/2023-06/{number:04d}/en_head.parquet"
        (root / path).parent.mkdir(parents=True)
        (root / path).hardlink_to(model)
        lists[ExportManifest.FILES].append(ListedFile(path, RANKED_ROWS, size, checksum))
    with (root / "manifest.json").open("rb") as file:
        head = read_manifest(file, file.name)
    with (root / "manifest.json").open("wb") as file:
        write_export(file, with_lists(head, lists), lists)
    return root


def _long_list(folder: Path) -> Path:
    forms = (
        "site-{0:x}.example",
        "https://www.news-{0:x}.example/2021/an-article-with-a-long-name-{0}?page=2",
        "2023-06/0000/en_head.json.gz/{0}00",
        "sha1:{1}",
    )
    lines = (
        forms[number % 4].format(number, base64.b32encode(number.to_bytes(20)).decode())
        for number in range(LIST_ENTRIES)
    )
    (folder / "list.txt").write_text("\n".join(lines))
    return folder / "list.txt"


def _rate(call, count: int, calls: int) -> float:
    """Calls a second, once the same calls have warmed the caches."""
    numbers = random.Random(0).choices(range(count), k=calls)
    for _ in range(2):
        began = time.process_time()
        for number in numbers:
            call(number)
    return calls / (time.process_time() - began)


def _measure_blend(what: str, parts: str, stages: str = "1") -> dict[str, float]:
    from rp2_utils import TokenDataset

    began = time.perf_counter()
    if what == "documents":
        tokens = TokenDataset(parts, SEQ_LEN)
        return {"Calls a second": _rate(tokens.documents, len(tokens), 1000)}
    # Each stage but the last is short, and the last takes the rest.
    sizes = [*[STAGE_TOKENS] * (int(stages) - 1), None]
    epochs = 3 if parts[0] == "{" else 1
    tokens = TokenDataset(json.loads(parts), SEQ_LEN, tokens=sizes[0], max_epochs=epochs)
    for size in sizes[1:]:
        tokens = tokens.then(json.loads(parts), tokens=size)
    if what == "items":
        return {"Items a second": _rate(tokens.__getitem__, len(tokens), 50_000)}
    tokens[-1]
    return {"Seconds beyond imports": time.perf_counter() - began}


def _measure_shards(mirror: str, *exclude: str) -> dict[str, float]:
    """What comes before the filtered export's shards, and then those, in a worker of their own."""
    from rp2_utils.options.parsed import ACCEPTED, Options
    from rp2_utils.steps.pipeline import open_reader
    from rp2_utils.work.look import after_look

    given = {"source": mirror, "dedupe": True, "filter": "gopher-basic", "exclude": exclude}
    given |= {"layout": "typed", "columns": "doc_id,raw_content,url", "progress": False}
    began = time.process_time()
    reader = open_reader(Options.parse(given, ACCEPTED["export"]))
    reader.announce()
    loaded = time.process_time()
    reader = after_look(reader)
    before = {
        "CPU s of the load": loaded - began,
        "CPU s of the look": time.process_time() - loaded,
    }
    worker = subprocess.run(
        _measuring("worker"), input=pickle.dumps(reader), stdout=subprocess.PIPE, check=True
    )
    return before | json.loads(worker.stdout)


def _measure_worker() -> dict[str, float]:
    """The second round over the shards is timed, so that no import or first use counts."""
    from rp2_utils.dest.writers import Parquet

    reader = pickle.load(sys.stdin.buffer)

    def write(batches) -> None:
        with tempfile.TemporaryFile() as file:
            Parquet().write(batches, reader.schema, [file])

    for _ in range(2):
        began = time.process_time()
        tallies = [reader.read(shard, write).tally for shard in reader.selection]
    excluded = sum(one.dropped["excluded"] + one.dropped["excluded_copy"] for one in tallies)
    # Unlike ru_maxrss, this peak does not start at that of the parent.
    peak = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]
    return {
        "CPU s a shard": (time.process_time() - began) / len(tallies),
        "Worker's MB": int(peak) * 1024 // 10**6,
        "rows": sum(one.rows_kept for one in tallies) + excluded,
        "excluded": excluded,
    }


def _measure_look(pool: str, entries: str, out: str) -> dict[str, float]:
    """The second of two rounds is timed. Neither finds anything of the other's."""
    from rp2_utils import export
    from rp2_utils.options.parsed import ACCEPTED, Options
    from rp2_utils.steps.pipeline import open_reader
    from rp2_utils.storage.folder import Folder
    from rp2_utils.work.look import after_look

    options = Options.parse({"source": pool, "exclude": entries}, ACCEPTED["export"])
    for number in range(2):
        began = time.process_time()
        after_look(open_reader(options), dest=Folder.at(Path(out, f"look-{number}")))
        looking = time.process_time() - began
        export(Path(out, f"export-{number}"), source=pool)
        exporting = time.process_time() - began - looking
    return {
        "CPU s of the look": looking,
        "CPU s of exporting again": exporting,
        "Share": looking / exporting,
    }


if __name__ == "__main__":
    what, *words = sys.argv[1:]
    own = {"shards": _measure_shards, "worker": _measure_worker, "look": _measure_look}
    print(json.dumps(own[what](*words) if what in own else _measure_blend(what, *words)))
