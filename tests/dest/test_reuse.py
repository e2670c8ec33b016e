"""Whatever is reused is checked against what it was made from, and against what it made."""

import gzip
import json
import os
import shutil
import signal
import sys

import pytest

import rp2_utils
from rp2_utils import StorageError, UsageError
from tests.support import corpora, faults, plain
from tests.support.corpora import ONLY_PLAIN, PLAIN, SHARD
from tests.support.running import command, export_rows, started, wait_until
from tests.support.server import Server
from tools import made_up

TWO_PASSES = {"dedupe": "selection"}


@pytest.mark.parametrize("options", [{}, TWO_PASSES], ids=str)
@pytest.mark.parametrize("kind", ["folder", "http", "s3"])
def test_rows_from_another_corpus_are_not_kept(request, corpus, out, tmp_path, kind, options):
    source = {"source": corpus} if kind == "folder" else request.getfixturevalue(kind).options
    rp2_utils.export(out, source="demo", **ONLY_PLAIN, **options)
    report = rp2_utils.export(out, **source, **ONLY_PLAIN, **options)
    expected = export_rows(tmp_path / "fresh", source=corpus, **ONLY_PLAIN, **options)
    assert (report.shards_reused, plain.exported(out)) == (0, expected)


def test_a_true_copy_on_a_web_server_costs_one_shard(corpus, host, listing, out):
    rp2_utils.export(out, source=corpus, listing=listing)
    assert rp2_utils.export(out, source=host.url, listing=listing).shards_reused == 11
    assert len({corpora.Shard.named(one.path) for one in host.log}) == 1


def test_a_changed_input_or_output_of_the_same_size_is_done_again(tmp_path, out):
    root, path = tmp_path / "in", SHARD.path("documents")
    made_up.write_corpus(root, {PLAIN: ["abc"]})
    lines = gzip.decompress((root / path).read_bytes())
    for text in (b"abc", b"abd"):  # stored, not compressed, so the sizes are equal
        (root / path).write_bytes(gzip.compress(lines.replace(b'"abc"', b'"%b"' % text), 0))
        rp2_utils.export(out, source=root)
    assert plain.exported(out)[0]["raw_content"] == "abd"
    before, data = plain.files(out), out / f"data/{PLAIN}.parquet"
    data.write_bytes(data.read_bytes().replace(b"PAR1", b"PAR2"))
    assert (rp2_utils.export(out, source=root).shards_reused, plain.files(out)) == (0, before)


def test_a_changed_shard_changes_which_copies_survive_in_the_others(tmp_path, out):
    root, newest = tmp_path / "in", "2023-14/0000/en_head"
    made_up.write_corpus(root, {newest: ["same"], PLAIN: ["same", "other"]})
    assert export_rows(out, source=root, **TWO_PASSES) == plain.rows(root)[1:]
    made_up.write_corpus(root, {newest: ["changed"]})
    assert export_rows(out, source=root, **TWO_PASSES) == plain.rows(root)


@pytest.mark.parametrize("pattern", ["links/*.u64", "digests/*/*/en_head.u64", "rows/*/*/*.arrow"])
@pytest.mark.parametrize(
    "harm", [os.remove, lambda path: os.truncate(path, 0)], ids=["gone", "cut"]
)
def test_a_work_file_that_was_lost_is_made_again(corpus, out, tmp_path, pattern, harm):
    # A file in the way of the first output stops the job in its second pass.
    (out / "data").mkdir(parents=True)
    (out / "data/2023-06").symlink_to(tmp_path / "nowhere")
    (out / ".rp2").mkdir()
    rp2_utils.export(tmp_path / "calm", source=corpus, **TWO_PASSES)
    shutil.copy(tmp_path / "calm/.rp2/export.json", out / ".rp2")
    with pytest.raises(UsageError, match="data/2023-06 is a link"):
        rp2_utils.export(out, source=corpus, **TWO_PASSES)
    (out / "data/2023-06").unlink()
    harm(sorted((out / ".rp2").rglob(pattern))[-1])
    rp2_utils.export(out, source=corpus, **TWO_PASSES)
    assert plain.files(out) == plain.files(tmp_path / "calm")


def test_of_two_runs_into_one_bucket_the_second_is_told_who_holds_the_work(s3, host, listing):
    dest, options = "s3://corpus/twice", {"source": host.url, "listing": listing, **TWO_PASSES}
    host.inject("es_head", faults.halfway("stall"))
    words = [f"--{name}={value}" for name, value in options.items()]
    with started(command("export", dest, *words)) as first:
        wait_until(lambda: host.requests("es_head"))
        with pytest.raises(StorageError, match=f"being written by process {first.pid}"):
            rp2_utils.export(dest, **options)
    assert rp2_utils.export(dest, **options).ok


def test_an_export_that_wrote_no_row_takes_the_corrected_command(host, corpus, out):
    with pytest.raises(rp2_utils.MissingFileError, match="0009/en_head"):
        rp2_utils.export(out, source=host.url, **ONLY_PLAIN | {"shards": 9}, format="jsonl")
    assert export_rows(out, source=host.url, **ONLY_PLAIN) == plain.rows_of(corpus, PLAIN)
    assert rp2_utils.verify(out, workers=1).ok


def test_a_refusal_names_only_what_the_user_changed(corpus, out):
    options = {"source": corpus, "filter": "c4", **TWO_PASSES}
    rp2_utils.export(out, languages="en", **options)
    with pytest.raises(UsageError, match="differs in languages, so"):
        rp2_utils.export(out, languages="en,it", **options)
    state = rp2_utils.TrainingStream(source=corpus, filter="c4", languages="en").state_dict()
    with pytest.raises(UsageError, match=r"differs in shards\."):
        rp2_utils.TrainingStream(source=corpus, filter="c4").load_state_dict(state)


def test_an_export_grows_but_does_not_shrink(host, corpus, listing, out, tmp_path):
    options = {"source": host.url, "listing": listing, "filter": "c4"}
    first = rp2_utils.export(out, languages="en", **options)
    host.reset()
    assert rp2_utils.export(out, **options).shards_reused == first.shards
    assert not host.requests("/en_")
    rp2_utils.export(tmp_path / "whole", **options)
    assert plain.files(out) == plain.files(tmp_path / "whole")
    with pytest.raises(UsageError, match="differs in languages, so some of its shards"):
        rp2_utils.export(out, languages="en", **options)


def test_a_cached_dataset_that_lost_its_file_is_built_again(corpus, tmp_path):
    options = {"source": corpus, "split": "train", "cache_dir": str(tmp_path)}
    os.remove(rp2_utils.load_dataset(**options).cache_files[0]["filename"])
    assert plain.parsed(rp2_utils.load_dataset(**options)) == plain.rows(corpus)


def test_a_terminated_load_with_selection_dedupe_resumes_and_cleans_up(corpus, listing, tmp_path):
    with Server(corpus) as host:
        options = {"source": host.url, "listing": str(listing), "cache_dir": str(tmp_path)}
        options |= {"split": "train", **TWO_PASSES}
        host.inject("es_head", faults.halfway("stall"))
        code = "import json, sys, rp2_utils; rp2_utils.load_dataset(**json.loads(sys.argv[1]))"
        with started([sys.executable, "-c", code, json.dumps(options)]) as process:
            wait_until(lambda: host.requests("es_head"))
            process.send_signal(signal.SIGTERM)
            process.wait()
        host.reset()
        rows = plain.parsed(rp2_utils.load_dataset(**options))
        assert rows == plain.first_copies(plain.rows(corpus))
        assert not host.requests("/en_")
    assert not list(tmp_path.glob("rp2-work*"))
