"""`--within snapshot`: a pool is its snapshots, deduplicated one by one."""

import contextlib
import json
import random
import shutil
import sys
from collections import Counter

import pytest

import rp2_utils
from rp2_utils import CorruptFileError, UsageError
from rp2_utils.dest.cards import UNFINISHED
from tests.support import corpora, plain
from tests.support.interrupts import Killed, killed_at_write
from tests.support.running import rp2
from tests.support.server import Server
from tools import made_up

OLD, MIDDLE, NEW = SNAPSHOTS = ("2022-49", "2023-06", "2023-14")
LONG, OTHER = (corpora.text(random.Random(seed), 400) for seed in (0, 1))
# Languages come first in row order, so the shards of a snapshot are not next to each other.
TEXTS = {
    f"{OLD}/0000/en_head": [LONG, "Everywhere.", OTHER],
    f"{OLD}/0000/it_head": [LONG + " Old.", "Everywhere.", "Only old."],
    f"{MIDDLE}/0000/en_head": [LONG + " Middle.", "Everywhere."],
    f"{MIDDLE}/0000/it_head": [LONG, "Everywhere.", "Only middle."],
    f"{NEW}/0000/en_head": [LONG + " New.", "Everywhere.", OTHER],
    f"{NEW}/0000/it_head": [OTHER, "Only new."],
}
SELECTORS = {"languages": "en,it", "partition": "head_middle", "progress": False}


@pytest.fixture
def root(tmp_path):
    made_up.write_corpus(tmp_path / "in", TEXTS)
    (tmp_path / "in/listing.txt").write_text("\n".join(TEXTS))
    return tmp_path / "in"


@pytest.fixture
def served(root):
    with Server(root) as server:
        yield server, {"source": server.url, "listing": root / "listing.txt"}


def pool(dest, source, snapshots=SNAPSHOTS, **options):
    options = SELECTORS | {"within": "snapshot", "columns": "default,cluster_size"} | options
    return rp2_utils.near_dedupe(dest, source=source, snapshots=snapshots, **options)


def data(dest):
    return plain.files(dest, "data", "clusters")


def manifest(dest):
    return json.loads((dest / "manifest.json").read_text())


def asked_for(server):
    """The snapshots of the requests since the last call."""
    found = {snapshot for snapshot in SNAPSHOTS if server.requests(snapshot)}
    server.reset()
    return found


def documents(root, snapshot, name="it_head"):
    return root / f"documents/{snapshot}/0000/{name}.json.gz"


@pytest.mark.parametrize("dedupe", [False, "selection"])
def test_a_pool_equals_its_snapshots_one_by_one(root, out, tmp_path, dedupe):
    report, apart, sizes = pool(out, root, dedupe=dedupe), {}, Counter()
    for snapshot in SNAPSHOTS:
        pool(tmp_path / snapshot, root, snapshot, within=None, dedupe=dedupe)
        apart |= data(tmp_path / snapshot)
        rows = plain.rows_of(root, snapshot)
        rows = plain.first_copies(rows) if dedupe else rows
        sizes.update(plain.survivors(root, rows, "0.8").values())
    assert data(out) == apart
    assert {row["doc_id"]: row["cluster_size"] for row in plain.exported(out)} == sizes
    assert report.cluster_sizes == Counter(sizes.values())
    assert (report.shards, report.rows_read, report.rows_written) == (6, 16, 11)
    assert report.within == manifest(out)["options"]["within"] == "snapshot"
    assert b"within" not in (tmp_path / NEW / "manifest.json").read_bytes()


def test_exact_dedupe_keeps_a_copy_in_each_snapshot(root, out):
    rp2_utils.export(out, source=root, dedupe="selection", within="snapshot")
    kept = (row for one in SNAPSHOTS for row in plain.first_copies(plain.rows_of(root, one)))
    assert sorted(plain.ids(plain.exported(out))) == sorted(plain.ids(kept))


@pytest.mark.parametrize("dedupe", [False, True])
def test_it_is_refused_where_no_rows_are_compared(root, out, dedupe):
    with pytest.raises(UsageError, match="this export compares none"):
        rp2_utils.export(out, source=root, dedupe=dedupe, within="snapshot")
    assert not out.exists()


def test_a_pool_grows_with_no_request_for_a_finished_snapshot(root, served, out, tmp_path):
    server, remote = served
    pool(out, snapshots=MIDDLE, **remote)
    rp2_utils.export(child := tmp_path / "child", source=out)
    assert asked_for(server) == {MIDDLE}
    grown = pool(out, **remote)
    assert asked_for(server) == {OLD, NEW}
    fresh = pool(tmp_path / "fresh", root)
    assert data(out) == data(tmp_path / "fresh") and manifest(out)["complete"]
    assert (grown.shards_reused, grown.dropped, grown.shards) == (2, fresh.dropped, 6)
    assert pool(out, **remote).shards_reused == 6 and not asked_for(server)
    assert rp2_utils.export(child, source=out).shards_reused == 2
    assert plain.exported(child) == plain.exported(out)


def test_other_shards_of_a_finished_snapshot_are_refused(root, out):
    pool(out, root, OLD, languages="en")
    before = plain.files(out)
    with pytest.raises(UsageError, match=f"snapshot {OLD}.* adds {OLD}/0000/it_head"):
        pool(out, root)
    with pytest.raises(UsageError, match="differs in snapshots"):
        pool(out, root, NEW, languages="en")
    with pytest.raises(UsageError, match="differs in within"):
        pool(out, root, OLD, languages="en", within=None)
    (out / ".rp2/export.json").unlink()
    with pytest.raises(UsageError, match=r"export\.json is lost"):
        pool(out, root)
    assert plain.files(out) == before
    assert pool(out, root, languages="en").shards_reused == 1


def test_a_snapshot_that_left_no_files_is_compared_again_with_its_new_shards(root, out, tmp_path):
    (gone := tmp_path / "gone.txt").write_text(f"{NEW}/0000/it_head.json.gz/0\n")
    tags = [f"{OLD}/0000/en_head", f"{NEW}/0000/en_head", f"{NEW}/0000/it_head"]
    made_up.write_corpus(root, {tags[1]: [OTHER], tags[2]: [OTHER]})
    options = {"source": root, "dedupe": "selection", "within": "snapshot", "exclude": gone}
    documents(root, OLD).write_bytes(b"")
    # An unfinished export may leave out shards that have no file.
    (listing := tmp_path / "listing.txt").write_text("\n".join([*tags, f"{OLD}/0000/it_head"]))
    rp2_utils.export(out, listing=listing, on_error="skip", **options)
    listing.write_text("\n".join([tags[0], tags[2], f"{OLD}/0000/it_head"]))
    reports = [
        rp2_utils.export(dest, listing=listing, on_error="skip", **options)
        for dest in (out, tmp_path / "fresh")
    ]
    assert reports[0].dropped == reports[1].dropped


def test_a_changed_shard_or_a_lost_file_redoes_only_its_snapshot(root, served, out, tmp_path):
    server, remote = served
    pool(out, **remote)
    whole, _ = data(out), asked_for(server)
    (out / f"data/{NEW}/0000/en_head.parquet").unlink()
    assert pool(out, **remote).shards_reused == 5
    assert (asked_for(server), data(out)) == ({NEW}, whole)

    made_up.write_corpus(root, {f"{MIDDLE}/0000/en_head": ["Another text."]})
    assert pool(out, root).shards_reused == 4
    pool(tmp_path / "fresh", root)
    assert data(out) == data(tmp_path / "fresh") != whole


def test_a_skipped_shard_is_tried_alone_and_then_redoes_its_snapshot(root, served, out, tmp_path):
    server, remote = served
    pool(tmp_path / "fresh", root)
    (path := documents(root, MIDDLE, "en_head")).rename(away := tmp_path / "away")
    first = pool(out, on_error="skip", **remote)
    assert not list(out.glob(".rp2/work*")) and asked_for(server)
    again = pool(out, on_error="skip", **remote)
    assert (again.failed, again.dropped, again.shards) == (first.failed, first.dropped, 6)
    assert server.requests() == server.requests(f"{MIDDLE}/0000/en_head")
    assert manifest(out)["shards"] == {"selected": 6, "finished": 5, "skipped": 1, "outstanding": 0}
    away.rename(path)
    assert pool(out, **remote).shards_reused == 4
    assert (asked_for(server), data(out)) == ({MIDDLE}, data(tmp_path / "fresh"))


def test_a_failure_leaves_a_manifest_of_the_finished_snapshots(root, out):
    pool(out, root, OLD)
    before, sound = plain.files(out), documents(root, NEW).read_bytes()
    documents(root, NEW).write_bytes(sound[:40])
    with pytest.raises(CorruptFileError):
        pool(out, root, [OLD, NEW])
    assert plain.files(out) == before
    with pytest.raises(CorruptFileError):
        pool(out, root, [OLD, NEW, MIDDLE], work_dir=out.parent / "work")
    assert manifest(out)["shards"] == {"selected": 6, "finished": 4, "skipped": 0, "outstanding": 2}
    card = (out / "README.md").read_text()
    assert UNFINISHED in card and "4 of 6 shards" in card
    documents(root, NEW).write_bytes(sound)
    assert pool(out, root).shards_reused == 4 and manifest(out)["complete"]


def test_the_snapshot_at_which_a_run_stopped_keeps_its_work(root, served, out):
    server, remote = served
    documents(root, NEW).rename(away := root / "away")
    with pytest.raises(rp2_utils.MissingFileError):
        pool(out, snapshots=NEW, work_dir=out.parent / "work", **remote)
    away.rename(documents(root, NEW))
    server.reset()
    pool(out, work_dir=out.parent / "work", **remote)
    assert not server.requests(f"{NEW}/0000/en_head")


@pytest.mark.parametrize("stride", [31, pytest.param(1, marks=pytest.mark.slow)])
def test_a_kill_at_any_write_gives_the_same_bytes(root, tmp_path, stride):
    pool(tmp_path / "fresh", root)
    pool(tmp_path / "start", root, MIDDLE)
    for write in range(0, 1000, stride):
        shutil.copytree(tmp_path / "start", out := tmp_path / str(write))
        report = None
        with contextlib.suppress(Killed), killed_at_write(write):
            report = pool(out, root)
        if UNFINISHED not in (out / "README.md").read_text():
            assert data(out) in (data(tmp_path / "start"), data(tmp_path / "fresh"))
        assert pool(out, root).shards_reused >= 2
        assert plain.files(out) == plain.files(tmp_path / "fresh")
        assert not list(out.glob(".rp2/work*"))
        if report:
            break
    assert report and write > 30


def test_the_work_folder_holds_one_snapshot_at_a_time(root, out):
    held, is_watching = set(), True

    def watch(event, _):
        if is_watching and event == "os.rename":
            files = out.glob(".rp2/work-1/*/20*/*/*")
            held.add(frozenset(path.parts[-3] for path in files))

    sys.addaudithook(watch)
    try:
        pool(out, root)
    finally:
        is_watching = False
    assert held == {frozenset(), *(frozenset([one]) for one in SNAPSHOTS)}


def test_the_card_tells_of_it_and_its_command_gives_the_same_bytes(root, out, tmp_path):
    pool(out, root, NEW)
    pool(out, root)
    assert "only within each snapshot" in (out / "README.md").read_text()
    places = {"DEST": tmp_path / "again", "SOURCE": root}
    words = [places.get(word, word) for word in manifest(out)["lineage"][0]["command"][1:]]
    done = rp2(*words, "--workers", 2)
    assert "Rows were compared only within each snapshot." in done.stdout, done.stderr
    assert data(tmp_path / "again") == data(out)


@pytest.mark.slow
def test_dask_gives_the_same_bytes(root, out, tmp_path, scheduler):
    pool(out, root, scheduler=scheduler)
    pool(tmp_path / "fresh", root)
    assert data(out) == data(tmp_path / "fresh")


@pytest.mark.slow
def test_a_pool_grows_in_a_bucket(root, s3, tmp_path):
    pool(dest := "s3://corpus/grown", root, OLD)
    assert pool(dest, root).shards_reused == 2
    pool(tmp_path / "fresh", root)
    rp2_utils.export(tmp_path / "copy", source=dest)
    assert plain.exported(tmp_path / "copy") == plain.exported(tmp_path / "fresh")


@pytest.mark.parametrize("is_later", [False, True])
def test_a_takedown_takes_each_snapshots_copies_and_their_clusters(
    root, out, tmp_path, caplog, is_later
):
    (legal := tmp_path / "legal.txt").write_text(f"{OLD}/0000/en_head.json.gz/0\n")
    if is_later:
        pool(tmp_path / "pool", root)
        report = rp2_utils.export(out, source=tmp_path / "pool", exclude=legal)
    else:
        report = pool(out, root, exclude=legal)
    left = [row["raw_content"] for row in plain.exported(out)]
    assert [text for text in left if text.startswith(LONG)] == [LONG + " New."]
    assert (report.rows_written, report.entries_unknown) == (9, 0)
    assert "may stay in a snapshot that has no exact copy" in caplog.text
    assert "without --within" in caplog.text and "a URL or id that was found" in caplog.text
    # The near-copy is still there, so the entry must not pass for one that names nothing.
    found = rp2_utils.find(legal, source=out)
    assert (found.documents, found.entries_without_hits, found.entries_unknown) == ([], 0, 1)


def test_a_url_that_is_found_in_a_new_snapshot_takes_its_copies_in_finished_ones(root, out):
    named = plain.rows_of(root, NEW)[2]
    (legal := root / "legal.txt").write_text(named["meta"]["url"])
    for snapshots, count in ((OLD, 1), (SNAPSHOTS, 0)):
        pool(out, root, snapshots, exclude=legal)
        assert [row["raw_content"] for row in plain.exported(out)].count(OTHER) == count


@pytest.mark.parametrize("why", ["names other texts", "is lost", "can be read now"])
def test_a_snapshot_is_not_redone_without_its_source_files(root, out, tmp_path, caplog, why):
    (legal := tmp_path / "legal.txt").write_text(f"{NEW}/0000/en_head.json.gz/2\n")
    options = {"listing": root / "listing.txt", "exclude": legal, "on_error": "skip"}
    late = {"names other texts": (NEW, "en_head"), "can be read now": (OLD, "it_head")}.get(why)
    if late:
        documents(root, *late).rename(tmp_path / "late")
    pool(out, root, OLD if why == "names other texts" else [OLD, MIDDLE], **options)
    if late:
        (tmp_path / "late").rename(documents(root, *late))
    else:
        (out / f"data/{OLD}/0000/it_head.parquet").unlink()
    shutil.rmtree(out / ".rp2/work-1", ignore_errors=True)
    (path := documents(root, OLD, "en_head")).rename(tmp_path / "away")
    before = plain.files(out)
    with pytest.raises(UsageError, match=f"{OLD}.* {why}.* no longer has documents/{OLD}/0000/en"):
        pool(out, root, **options)
    assert plain.files(out) == before
    if why == "can be read now":
        (listing := tmp_path / "less.txt").write_text(
            "\n".join(tag for tag in TEXTS if tag != f"{OLD}/0000/it_head")
        )
        shutil.copytree(out, less := tmp_path / "less")
        assert pool(less, root, **options | {"listing": listing}).shards_reused == 3
    (tmp_path / "away").rename(path)
    pool(out, root, **options)
    assert why in caplog.text
    pool(tmp_path / "fresh", root, **options)
    assert data(out) == data(tmp_path / "fresh")


def test_staged_rows_stand_in_for_source_files_that_are_gone(root, out, tmp_path, monkeypatch):
    pool(tmp_path / "fresh", root, OLD)
    with monkeypatch.context() as patch:
        patch.setattr("rp2_utils.exports.export.remove_work", lambda *_: None)
        pool(out, root, OLD)
    (out / f"data/{OLD}/0000/it_head.parquet").unlink()
    documents(root, OLD, "en_head").unlink()
    pool(out, root, OLD, listing=root / "listing.txt")
    assert data(out) == data(tmp_path / "fresh")


def test_excluding_from_the_pool_takes_a_survivors_copies_in_other_snapshots(out, tmp_path):
    root, near = tmp_path / "in", LONG + " Near."
    texts = {f"{OLD}/0000/en_head": [near, LONG, "Old."], f"{NEW}/0000/en_head": [near, "New."]}
    made_up.write_corpus(root, texts)
    (legal := tmp_path / "legal.txt").write_text(f"{OLD}/0000/en_head.json.gz/1\n")

    def left(dest):
        return [row["raw_content"] for row in plain.exported(dest)]

    pool(out, root, [OLD, NEW], languages="en", exclude=legal)
    assert left(out) == ["Old.", near, "New."]
    pool(tmp_path / "whole", root, [OLD, NEW], languages="en")
    for source in (out, tmp_path / "whole"):
        rp2_utils.export(later := tmp_path / f"{source.name}-clean", source=source, exclude=legal)
        assert left(later) == ["Old.", "New."]


def test_a_skipped_shard_can_be_left_out(root, served, out, tmp_path):
    server, remote = served
    bad = [f"{MIDDLE}/0000/en_head", f"{NEW}/0000/en_head", f"{NEW}/0000/it_head"]
    for tag in bad:
        (root / f"documents/{tag}.json.gz").unlink()
    pool(out, on_error="skip", **remote)
    remote["listing"].write_text("\n".join(tag for tag in TEXTS if tag not in bad))
    server.reset()
    assert pool(out, snapshots=[OLD, MIDDLE], **remote).shards_reused == 3
    assert manifest(out)["complete"] and not asked_for(server)
    pool(tmp_path / "fresh", root, [OLD, MIDDLE], listing=remote["listing"])
    assert data(out) == data(tmp_path / "fresh")


def test_the_last_snapshot_keeps_its_work_after_a_skip(root, served, out, tmp_path, caplog):
    server, remote = served
    documents(root, NEW).rename(away := tmp_path / "away")
    for _ in range(2):
        pool(out, snapshots=NEW, on_error="skip", **remote)
    assert f"Keep snapshot {NEW} in the source" in caplog.text
    away.rename(documents(root, NEW))
    server.reset()
    pool(out, snapshots=NEW, **remote)
    assert not server.requests(f"{NEW}/0000/en_head") and not list(out.glob(".rp2/work*"))
    pool(tmp_path / "fresh", root, NEW)
    assert data(out) == data(tmp_path / "fresh")


def test_growth_after_a_snapshot_has_left_the_mirror_is_told_to_use_a_listing(root, out):
    pool(out, root, OLD)
    for folder in root.glob(f"*/{OLD}"):
        shutil.rmtree(folder)
    for snapshots in (SNAPSHOTS, f"{OLD}..{NEW}", NEW):
        with pytest.raises(UsageError, match="--listing"):
            pool(out, root, snapshots)
    assert pool(out, root, listing=root / "listing.txt").shards_reused == 2
    assert manifest(out)["complete"]


def test_a_rerun_writes_a_lost_note_again_so_that_the_pool_can_grow(root, out):
    (gone := root / "gone.txt").write_text(
        "".join(f"{OLD}/0000/en_head.json.gz/{row}\n" for row in range(3))
    )
    options = {"source": root, "dedupe": "selection", "within": "snapshot", "exclude": gone}
    options |= SELECTORS | {"languages": "en"}
    rp2_utils.export(out, snapshots=[OLD, MIDDLE], **options)
    (out / ".rp2/export.json").unlink()
    with pytest.raises(UsageError, match=r"Run once with the options .* then widen"):
        rp2_utils.export(out, **options)
    rp2_utils.export(out, snapshots=[OLD, MIDDLE], **options)
    assert rp2_utils.export(out, **options).shards_reused == 2


def test_a_pool_across_snapshots_is_told_how_one_can_grow(root, out):
    pool(out, root, OLD, within=None)
    with pytest.raises(UsageError, match="made with --within snapshot can grow"):
        pool(out, root, within=None)


def test_a_snapshot_that_has_only_files_of_clusters_takes_no_more_shards(root, out):
    (gone := root / "gone.txt").write_text(
        "".join(f"{OLD}/0000/en_head.json.gz/{row}\n" for row in range(3))
    )
    tags = [f"{OLD}/0000/en_head", f"{MIDDLE}/0000/it_head"]
    options = {"snapshots": [OLD, MIDDLE], "exclude": gone, "listing": root / "listing.txt"}
    options["listing"].write_text("\n".join(tags))
    pool(out, root, **options)
    assert not list(out.glob(f"data/{OLD}/*/*"))
    options["listing"].write_text("\n".join([*tags, f"{OLD}/0000/it_head"]))
    with pytest.raises(UsageError, match=f"adds {OLD}/0000/it_head"):
        pool(out, root, **options)


def test_a_shard_that_was_compared_and_lost_all_its_rows_cannot_be_left_out(root, out):
    made_up.write_corpus(root, {f"{OLD}/0000/it_head": [OTHER]})
    documents(root, NEW).write_bytes(b"junk")
    pool(out, root, [OLD, NEW], on_error="skip")
    with pytest.raises(UsageError, match=f"lacks {OLD}/0000/it_head"):
        pool(out, root, [OLD, NEW], languages="en")


def test_a_failure_sets_aside_the_old_files_of_a_snapshot_that_it_did_not_write(root, served, out):
    _, remote = served
    remote["listing"].write_text(f"{NEW}/0000/en_head\n{OLD}/0000/it_head")
    pool(out, root, [OLD, NEW], listing=remote["listing"])
    # The new source cannot be compared with the old one, so both snapshots are to be done again.
    documents(root, NEW, "en_head").unlink()
    with pytest.raises(rp2_utils.MissingFileError):
        pool(out, snapshots=[OLD, NEW], **remote)
    assert manifest(out)["shards"]["finished"] == 1
    assert [path.parts[-3] for path in out.glob("data/*/*/*")] == [OLD]


def test_a_plain_export_is_not_redone_for_a_list_without_its_source_files(root, out):
    (legal := root / "legal.txt").write_text(f"{NEW}/0000/en_head.json.gz/2\n")
    options = SELECTORS | {"source": root, "listing": root / "listing.txt", "exclude": legal}
    documents(root, NEW, "en_head").rename(root / "late")
    rp2_utils.export(out, snapshots=OLD, **options)
    (root / "late").rename(documents(root, NEW, "en_head"))
    documents(root, OLD).rename(root / "away")
    before = plain.files(out)
    with pytest.raises(UsageError, match=f"names other texts.* no longer has documents/{OLD}"):
        rp2_utils.export(out, **options)
    assert plain.files(out) == before
    (root / "away").rename(documents(root, OLD))
    rp2_utils.export(out, **options)
    assert OTHER not in [row["raw_content"] for row in plain.exported(out)]
