import itertools
import os
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rp2_utils
from rp2_utils import CorruptFileError, MissingFileError, UsageError
from rp2_utils.exports.dedupe import band_records
from rp2_utils.exports.graph import cluster, rows_in, to_nodes
from rp2_utils.exports.sorted_runs import Workspace, write_run
from rp2_utils.run.loop import JobLoop, ThisThread
from rp2_utils.storage.folder import Folder
from rp2_utils.work.staging import Stages
from tests.support import corpora, plain
from tests.support.corpora import PLAIN, SHARD
from tests.support.running import export_rows, python
from tools import made_up

SIZED = {"columns": "doc_id,cluster_size"}


def check(root, out, report, eligible, similarity):
    best = plain.survivors(root, eligible, similarity)
    sizes = Counter(best.values())
    kept = [
        {"doc_id": one, "cluster_size": sizes[one]} for one in plain.ids(eligible) if one in sizes
    ]
    assert plain.exported(out) == kept
    pairs = [row for path in out.glob("clusters/*/*/*") for row in pq.read_table(path).to_pylist()]
    dropped = {one: other for one, other in best.items() if one != other}
    assert {row["doc_id"]: row["survivor_id"] for row in pairs} == dropped
    assert report.dropped.get("near_duplicate", 0) == len(pairs) == len(dropped)
    assert report.cluster_sizes == Counter(sizes.values())
    return dropped


@pytest.mark.parametrize("similarity", ["0.7", "0.8", "0.9", "1.0"])
def test_survivors_equal_those_of_a_plain_union_find(corpus, tmp_path, similarity):
    workers = 1 + (similarity == "0.8")
    report = rp2_utils.near_dedupe(
        tmp_path, source=corpus, similarity=float(similarity), workers=workers, **SIZED
    )
    eligible = [row for row in plain.rows(corpus) if row["meta"]["partition"] != "tail"]
    assert len(check(corpus, tmp_path, report, eligible, similarity)) > 15
    assert rp2_utils.verify(tmp_path, workers=1).files_intact == 18


@pytest.mark.parametrize("dedupe", [True, "selection"])
def test_the_filter_and_dedupe_apply_first(corpus, tmp_path, dedupe):
    options = {"source": corpus, "filter": "lucie", "dedupe": dedupe}
    eligible = export_rows(tmp_path / "exact", **options)
    report = rp2_utils.near_dedupe(tmp_path / "near", **options, **SIZED)
    assert check(corpus, tmp_path / "near", report, eligible, "0.8")
    assert report.rows_read - sum(report.dropped.values()) == report.rows_written


def test_exact_copies_with_no_minhash_join_the_cluster_of_their_text(tmp_path):
    root, long = tmp_path / "in", corpora.text(random.Random(0), 200)
    texts = {
        "2023-14/0000/es_head": ["Short.", long + " More.", "Alone."],
        "2023-06/0000/es_head": ["Short.", long],
        corpora.NO_SIGNALS: [long, "Short."],
    }
    made_up.write_corpus(root, texts)
    os.remove(root / corpora.Shard.named(corpora.NO_SIGNALS).path("minhash"))
    report = rp2_utils.near_dedupe(tmp_path / "out", source=root, **SIZED)
    check(root, tmp_path / "out", report, plain.rows(root), "0.8")
    assert [row["cluster_size"] for row in plain.exported(tmp_path / "out")] == [3, 3, 1]

    rp2_utils.export(bare := tmp_path / "bare", source=root, columns="raw_content,doc_id")
    rp2_utils.near_dedupe(tmp_path / "by-text", source=bare, compute="all", **SIZED)
    assert plain.exported(tmp_path / "by-text") == plain.exported(tmp_path / "out")


@pytest.mark.parametrize("seed", range(6))
def test_chains_stars_and_clusters_across_shards(tmp_path, seed):
    rng, root = random.Random(seed), tmp_path / "in"
    tags = [
        f"{s}/000{n}/{name}"
        for s in ("2019-04", "2023-06")
        for n in (0, 3)
        for name in ("it_head", "de_middle")
    ]
    made_up.write_corpus(root, {tag: [f"{tag} {n}" for n in range(12)] for tag in tags})
    places = [(tag, row) for tag in tags for row in range(12)]
    rng.shuffle(places)
    bands = {place: [rng.randbytes(52) for _ in range(9)] for place in places}
    chain, star, copies, crossed = places[:30], places[30:40], places[40:55], places[55:57]
    for n in range(1, len(chain)):
        bands[chain[n]][n % 9] = bands[chain[n - 1]][n % 9]
    for n, leaf in enumerate(star[1:]):
        bands[leaf][n] = bands[star[0]][n]
    bands |= dict.fromkeys(copies, bands[copies[0]]) | dict.fromkeys(places[60:65])
    bands[crossed[0]][0] = bands[crossed[1]][1]  # one value in two different bands joins nothing
    for tag in tags:
        signatures = {
            row: {"0.8": bands[tag, row]} for row in range(12) if (tag, row) != places[-1]
        }
        made_up.write_minhash(root, corpora.Shard.named(tag), signatures)
    report = rp2_utils.near_dedupe(tmp_path / "out", source=root, **SIZED)
    check(root, tmp_path / "out", report, plain.rows(root), "0.8")
    assert report.cluster_sizes == {1: 41, 10: 1, 15: 1, 30: 1}
    assert report.gaps == {"rows_without_minhash": 1}


@pytest.mark.parametrize("shape", ["chain", "star", "random", "copies"])
@pytest.mark.parametrize("limit", [9, 20, 40])
@pytest.mark.any_version
def test_clusters_are_right_when_little_fits_in_memory(shape, limit):
    rng, count = random.Random(limit), 60
    order = rng.sample(range(count), count)
    groups = {
        "chain": [order[n : n + 2] for n in range(count - 1)],
        "star": [[order[0], other] for other in order[1:]],
        "random": [rng.sample(order, rng.randint(1, 3)) for _ in range(35)],
        "copies": [order[:50]] * 2,
    }[shape]
    nodes = np.array([(n // 4) << 32 | n for n in range(count)], np.uint64)
    # Different fingerprints often have one half in common, or all of it but the last bits.
    halves = [top << 61 | bottom for top in range(4) for bottom in range(3)]
    prints = rng.sample(list(itertools.product(halves, halves)), len(groups))
    records = [(*mark, nodes[n]) for mark, group in zip(prints, groups, strict=True) for n in group]
    table = np.array(rng.sample(records, len(records)), np.uint64).T
    with tempfile.TemporaryDirectory() as work:
        folder = Folder.at(Path(work))
        parts = enumerate(np.array_split(table, 9, axis=1))
        files = [write_run(folder, f"in/{n}", part) for n, part in parts]
        workspace = Workspace(Stages(folder, "steps", JobLoop(ThisThread())), limit, most_files=4)
        found = cluster(workspace.runs_of(files, 3), workspace)
        members, (keys, sizes) = to_nodes(found.members.read()) & 0xFF, found.sizes.read()
    roots = plain.union_find(count, [(group[0], n) for group in groups for n in group])
    assert sorted(members.T.tolist()) == [[n, root] for n, root in enumerate(roots) if n != root]
    expected = {root: size for root, size in Counter(roots).items() if size > 1}
    assert dict(zip((keys & 0xFF).tolist(), sizes.tolist(), strict=True)) == expected


@pytest.mark.any_version
def test_clusters_are_right_in_a_shard_of_several_blocks(tmp_path):
    rng, count = random.Random(0), 8000
    bands = [[rng.randbytes(52) for _ in range(9)] for _ in range(count)]
    pairs = [(row, rng.randrange(row)) for row in range(1, count, 3)]
    for row, other in pairs:
        bands[row][row % 7] = bands[other][row % 7]
    records = band_records(SHARD, np.arange(count), pa.array(bands), 9)
    folder = Folder.at(tmp_path)
    workspace = Workspace(Stages(folder, "steps", JobLoop(ThisThread())), 100_000)
    found = cluster(workspace.runs_of([write_run(folder, "in", records)], 3), workspace)
    roots = plain.union_find(count, pairs)
    expected = [[row, root] for row, root in enumerate(roots) if row != root]
    assert sorted(rows_in(found.members.read()).T.tolist()) == expected


@pytest.mark.parametrize("disabled", ["", "AVX512_SKX X86_V4"], ids=["as_found", "no_avx512"])
@pytest.mark.any_version
def test_the_sort_is_the_same_on_any_processor(disabled):
    code = """
import numpy as np
from rp2_utils.exports.sorted_runs import sorted_with_places
values = np.random.default_rng(0).integers(0, 2**64, 70_000, np.uint64)
expected = sorted(value >> 17 << 17 | place for place, value in enumerate(values.tolist()))
print(sorted_with_places(values, 17).tolist() == expected)
"""
    assert python(code, env=os.environ | {"NPY_DISABLE_CPU_FEATURES": disabled}) == "True\n"


@pytest.mark.parametrize("number", ["", "01", "-1", "+1", "1\n", "١", "1234567890", None])
def test_a_minhash_id_with_an_odd_row_number_stops_the_job(tmp_path, number):
    corpora.one_shard(root := tmp_path / "in", count=2)
    table = pq.read_table(path := root / SHARD.path("minhash"))
    ids = [f"{SHARD.id_prefix}0", None if number is None else SHARD.id_prefix + number]
    pq.write_table(table.set_column(1, "id", pa.array(ids)), path)
    with pytest.raises(CorruptFileError, match=r"id of another shard|id is not all text"):
        rp2_utils.near_dedupe(tmp_path / "out", source=root, workers=1)


def test_an_absent_minhash_file_follows_on_error_and_a_rerun_fetches_only_that_shard(
    mirror, host, listing, tmp_path
):
    # A web server is never asked for this file, which the host has lost.
    os.remove(mirror / corpora.Shard.named(corpora.NO_SIGNALS).path("minhash"))
    corpus = shutil.copytree(mirror, tmp_path / "whole")
    os.remove(mirror / SHARD.path("minhash"))
    out, options = tmp_path / "out", {"listing": listing, **SIZED}
    with pytest.raises(MissingFileError, match=SHARD.path("minhash")):
        rp2_utils.near_dedupe(out, source=mirror, **options)
    rows = [row for row in plain.rows(corpus) if row["meta"]["partition"] != "tail"]
    report = rp2_utils.near_dedupe(out, source=mirror, on_error="skip", **options)
    check(corpus, out, report, [row for row in rows if PLAIN not in row["doc_id"]], "0.8")
    assert report.failed[0].path == SHARD.path("minhash")
    check(corpus, out, rp2_utils.near_dedupe(out, source=host.url, **options), rows, "0.8")
    # Beside the skipped shard, one is fetched to show that the new source is a true copy.
    fetched = {corpora.Shard.named(one.path).tag for one in host.log}
    assert fetched == {PLAIN, "2023-06/0000/en_middle"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partition": "tail"}, "no quality signals or minhash"),
        ({"similarity": 0.85}, "0.7, 0.8, 0.9, 1.0"),
        ({"memory": "1GB", "workers": 8}, "lower --workers"),
        ({"rank": 0, "world_size": 1}, "option 'rank' is not known"),
    ],
)
def test_what_cannot_work_is_refused_before_any_transfer(host, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        rp2_utils.near_dedupe(tmp_path, source=host.url, **options)
    assert not host.log
