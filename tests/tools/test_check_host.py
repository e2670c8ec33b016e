import gzip
import os
import random
import re
import shutil
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rp2_utils.corpus.index import Index
from rp2_utils.corpus.shard import COMPONENTS, Shard
from tests.support import corpora, faults, plain, plain_signals
from tests.support.faults import ALWAYS
from tests.support.isolation import ROOT
from tests.support.server import Server, ranged
from tools import check_host, made_up

SHARD = Shard.named(check_host.DEFAULT_SHARD)
LISTED = min(Index.bundled().files)
ASSUMPTIONS = 16


def write_shard(root, shard):
    """With signals and minhash as they are defined. As on the host, a row may lack them."""
    rng = random.Random(3)
    texts = [*(corpora.text(rng, words) for words in (90, 8, 60, 150, 40)), *corpora.AWKWARD]
    documents = [made_up.document(shard, *pair) for pair in enumerate(texts)]
    lines = [made_up.signals(shard, *pair) for pair in enumerate(documents)]
    for line, text in zip(lines, texts, strict=True):
        line["quality_signals"] |= plain_signals.signals(text, {"to"}, {"as"})
    bands = {row: plain_signals.bands(text) for row, text in enumerate(texts)}
    del lines[4], bands[4]
    made_up.write_lines(root, shard, "documents", documents)
    made_up.write_lines(root, shard, "quality_signals", lines)
    made_up.write_minhash(root, shard, bands)
    made_up.write_duplicates(root, shard, {row: documents[row]["digest"] for row in (2, 3)})
    return root


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return write_shard(tmp_path_factory.mktemp("sound"), SHARD)


@pytest.fixture
def host(sound, tmp_path):
    with Server(shutil.copytree(sound, tmp_path / "host")) as server:
        yield server


def verdicts(host, printed):
    """The lines that are not ok, as {assumption: "verdict: what was seen"}."""
    _, *lines, summary = printed.splitlines()
    assert len(lines) == ASSUMPTIONS
    assert len(host.log) <= 12 and summary.endswith(f"with {len(host.log)} request(s).")
    assert {entry.method for entry in host.log} == {"GET"}
    cells = (re.split(" {2,}", line) for line in lines)
    return {name: f"{verdict}: {seen}" for verdict, name, seen in cells if verdict != "ok"}


@pytest.fixture
def run(host, capsys):
    return lambda: (
        check_host.main(["--source", host.url]),
        verdicts(host, capsys.readouterr().out),
    )


def test_the_make_target_passes_a_sound_host_with_six_requests(host):
    write_shard(host.root, other := Shard.named("2023-14/0007/en_middle"))
    settings = [f"SOURCE={host.url}", f"SHARD={other.tag}"]
    make = ["make", "-sn", "-o", ".venv-check/ready", "check-host", *settings]
    recipe = subprocess.check_output(make, cwd=ROOT, text=True)
    assert host.url in recipe
    command = recipe.replace(".venv-check/bin/python", sys.executable)
    assert not verdicts(host, subprocess.check_output(command, shell=True, cwd=ROOT, text=True))
    paths = [*map(other.path, COMPONENTS), LISTED, other.path("documents")]
    assert [entry.path for entry in host.log] == [f"/{path}" for path in paths]


def lines(component, change):
    def spoil(host):
        found = list(plain.json_lines(host.root / SHARD.path(component)))
        for line in found:
            change(line)
        made_up.write_lines(host.root, SHARD, component, found)

    return spoil


def signals(**spans):
    return lines("quality_signals", lambda line: line["quality_signals"].update(spans))


def column(component, name, change):
    def spoil(host):
        table = pq.read_table(path := host.root / SHARD.path(component))
        values = pa.array(change(table[name].to_pylist()), table[name].type)
        pq.write_table(table.set_column(table.column_names.index(name), name, values), path)

    return spoil


def replying(part, fault):
    return lambda host: host.inject(part, fault, ALWAYS)


def damaged(component, name):
    return replying(component, faults.serving(faults.DAMAGE[name]))


def to_ranges(fault):
    return replying("documents", lambda reply: "range" in reply.asked and fault(reply))


def shifted_id(line):
    prefix, _, row = line["id"].rpartition("/")
    line["id"] = f"{prefix}/{(int(row) + 1) % 8}"


def one_more_word(line):
    if line["id"].endswith("/2"):
        line["quality_signals"]["rps_lines_num_words"][-1][2] += 1


def one_other_band(signatures):
    signatures[3][-1] = signatures[3][-1][::-1]
    return signatures


def reversed_body(reply):
    reply.body = reply.body[::-1]


def whole_file(host):
    whole = ranged((host.root / SHARD.path("documents")).read_bytes(), {})
    to_ranges(faults.changing(status=200, headers=whole.headers, body=whole.body))(host)


def encoded(reply):
    if reply.status == 200:
        reply.body, reply.headers["content-encoding"] = gzip.compress(reply.body), "gzip"


def absent(component):
    return lambda host: os.remove(host.root / SHARD.path(component))


# How to spoil the host, the assumption that must fail, and a part of its line.
UNSOUND = [
    *((absent(name), f"path of {name}", f"{SHARD.path(name)}: HTTP 404") for name in COMPONENTS),
    *((damaged(name, "truncated"), f"schema of {name}", SHARD.path(name)) for name in COMPONENTS),
    (replying(LISTED, faults.status(200)), "listed missing file", f"{LISTED} is served"),
    (replying(LISTED, faults.status(403)), "listed missing file", "HTTP 403"),
    (to_ranges(reversed_body), "Range", "other bytes"),
    (lines("documents", lambda line: line.pop("title")), "schema of documents", "has title"),
    (signals(rps_doc_wikipedia_importance=None), "schema of quality_signals", "no row has a score"),
    (signals(rps_doc_ml_palm_score=[[0, 1, 0.5]]), "schema of quality_signals", "to be null"),
    (damaged("duplicates", "wrong-columns"), "schema of duplicates", "wrong columns"),
    (
        column("minhash", "signature_sim0.7", lambda rows: [one[1:] for one in rows]),
        *("schema of minhash", "14 band(s)"),
    ),
    (damaged("quality_signals", "foreign-ids"), "schema of quality_signals", "another shard"),
    (lines("quality_signals", shifted_id), "ids of quality_signals", "another source_domain"),
    (column("duplicates", "digest", lambda rows: rows[::-1]), "ids of duplicates", "digest"),
    (damaged("minhash", "altered"), "ids of minhash", "past the last document"),
    (lines("quality_signals", one_more_word), "computed signals", "rps_lines_num_words in 1."),
    (column("minhash", "signature_sim0.9", one_other_band), "computed minhash", "sim0.9 in 1."),
]


@pytest.mark.parametrize(("spoil", "assumption", "seen"), UNSOUND, ids=[one[1] for one in UNSOUND])
def test_a_wrong_assumption_fails_on_its_own_line(host, run, spoil, assumption, seen):
    spoil(host)
    status, found = run()
    failed = [name for name, line in found.items() if line.startswith("FAILED")]
    # Signals that belong to other documents cannot equal ours.
    assert failed == [assumption, *["computed signals"] * ("source_domain" in seen)]
    assert status == 1 and seen in found[assumption]


@pytest.mark.parametrize(
    ("spoil", "assumption", "seen"),
    [
        (replying("", lambda reply: reply.headers.pop("etag", None)), "ETag", "no ETag"),
        (replying("minhash", lambda reply: reply.headers.update(etag='W/"1"')), "ETag", "weak"),
        (whole_file, "Range", "the whole file came"),
        (to_ranges(faults.status(416)), "Range", "HTTP 416"),
        (to_ranges(faults.status(501)), "Range", "HTTP 501"),
        (replying("", encoded), "Range", "Content-Encoding gzip"),
        (signals(rps_doc_new=[[0, 1, 2]]), "schema of quality_signals", "rps_doc_new"),
    ],
)
def test_what_the_package_copes_with_is_a_remark(host, run, spoil, assumption, seen):
    spoil(host)
    status, found = run()
    assert (status, list(found)) == (0, [assumption])
    assert found[assumption].startswith("remark") and seen in found[assumption]


def test_a_fault_that_passes_costs_one_more_request(host, run):
    host.inject("documents", faults.cut)
    host.inject("minhash", faults.status(502))
    assert run() == (0, {})
    assert len(host.log) == 8


@pytest.mark.parametrize("retries", [0, 2])
def test_retries_and_redirects_count_towards_the_twelve_requests(host, run, retries):
    host.inject("documents", faults.status(502), retries)
    host.inject("duplicates", faults.status(302, location=f"/{SHARD.path('duplicates')}"), ALWAYS)
    status, found = run()
    assert (status, len(host.log)) == (1, 12)
    assert "used up the 12 requests" in found["path of duplicates"]


@pytest.mark.parametrize("refusal", [faults.status(403), faults.status(429, retry_after="3600")])
def test_a_host_that_refuses_is_asked_only_once(host, run, refusal):
    host.inject("", refusal, ALWAYS)
    status, found = run()
    assert (status, len(host.log), len(found)) == (1, 1, ASSUMPTIONS)


@pytest.mark.parametrize("tag", ["2023-06/it_head", corpora.TAIL, corpora.NO_DUPLICATES])
def test_a_shard_that_cannot_serve_is_refused_before_any_request(host, capsys, tag):
    assert check_host.main(["--source", host.url, "--shard", tag]) == 2
    assert f"Give one like {SHARD.tag}" in capsys.readouterr().err
    assert not host.log


def test_a_folder_is_refused(sound, capsys):
    assert check_host.main(["--source", str(sound)]) == 2
    assert "rp2 verify" in capsys.readouterr().err
