"""Histories that broke the five rules of docs/errors.md, each with its right result."""

import gzip
import json
import os
import random
import re
import shlex
import shutil
from pathlib import Path

import pytest

import rp2_utils
from rp2_utils import CorruptFileError, MissingFileError, StorageError, UsageError
from rp2_utils.storage.locate import DEMO
from tests.support import builds, corpora, faults, plain
from tests.support.corpora import ONLY_PLAIN, PLAIN, SHARD
from tests.support.interrupts import kill_once
from tests.support.running import export_rows, rp2
from tools import made_up

DOCUMENTS, DATA = SHARD.path("documents"), f"data/{PLAIN}.parquet"
TOKENS = {"tokenizer": "bytes"}


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(DEMO, tmp_path / "copy")


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def fall_short(out, **options):
    with pytest.raises(UsageError, match="too few") as raised:
        rp2_utils.build(out, **{"rows": 10**4} | options)
    return str(raised.value)


# Rule 1: a job deletes or replaces only what it wrote.


def test_a_build_leaves_files_and_linked_folders_that_are_not_its_own(out, tmp_path):
    fall_short(out, source="demo", **TOKENS)
    mine = [put(out / "validation/notes"), put(out / "train/00000/cache/index.npy")]
    mine.append(put(tmp_path / "elsewhere/00000.bin"))
    (out / "train/link").symlink_to(tmp_path / "elsewhere")
    assert rp2_utils.build(out, source="demo", rows=5, **TOKENS).ok
    assert [path.read_text() for path in mine] == ["mine"] * 3


def test_a_build_removes_the_files_of_its_own_unfinished_run(out, tmp_path):
    earlier = {"source": "demo", "validation": 0.3, "file_size": 9000, **TOKENS}
    kill_once((out / "validation/00000.bin").exists, lambda: rp2_utils.build(out, **earlier))
    rp2_utils.build(out, source="demo", rows=5)
    rp2_utils.build(tmp_path / "fresh", source="demo", rows=5)
    assert plain.files(out) == plain.files(tmp_path / "fresh")
    assert not (out / "validation").exists()


def test_a_build_deletes_nothing_through_a_link(out, tmp_path):
    earlier = {"source": "demo", "validation": 0.3}
    kill_once((out / "validation/00000.parquet").exists, lambda: rp2_utils.build(out, **earlier))
    shutil.rmtree(out / "validation")
    mine = put(tmp_path / "elsewhere/00000.parquet")
    (out / "validation").symlink_to(mine.parent)
    with pytest.raises(UsageError, match="validation is a link"):
        rp2_utils.build(out, source="demo")
    assert mine.read_text() == "mine"


@pytest.mark.parametrize("name", ["train/00000.idx", "ids/train/00001.parquet", "README.md"])
def test_a_file_in_a_builds_way_is_a_refusal(out, name):
    fall_short(out, source="demo", **TOKENS)
    put(out / name)
    before = plain.files(out)
    with pytest.raises(UsageError, match=f"{name} is in the way.*Move it away"):
        rp2_utils.build(out, source="demo", file_size=9000, **TOKENS)
    assert plain.files(out) == before


def test_an_export_with_other_options_leaves_a_users_file(copy, out):
    mine = put(out / "clusters/x.npy")
    (copy / DOCUMENTS).write_bytes(b"")
    with pytest.raises(CorruptFileError, match=f"{DOCUMENTS}: an empty file"):
        rp2_utils.export(out, source=copy)
    assert rp2_utils.export(out, source=copy, languages="it", format="jsonl").ok
    assert mine.read_text() == "mine"


def test_a_file_in_an_exports_way_is_a_refusal(out):
    rp2_utils.export(out, source="demo", languages="it")
    put(out / DATA)
    before = plain.files(out)
    with pytest.raises(UsageError, match=f"{DATA} is in the way"):
        rp2_utils.export(out, source="demo")
    assert plain.files(out) == before


def test_a_copy_of_an_export_without_its_hidden_folder_owns_what_its_manifest_names(copy, out):
    rp2_utils.export(out, source=copy)
    shutil.rmtree(out / ".rp2")
    corpora.one_shard(copy)
    assert export_rows(out, source=copy) == plain.rows(copy)


@pytest.mark.parametrize("job", [rp2_utils.export, rp2_utils.near_dedupe, rp2_utils.build])
def test_a_mirror_is_no_dest(copy, job):
    before = sorted(copy.rglob("*"))
    for source in (copy, "demo"):
        with pytest.raises(UsageError, match="is a mirror"):
            job(copy, source=source, languages="it")
    assert sorted(copy.rglob("*")) == before


def test_an_export_is_no_dest_for_a_download_or_for_its_own_child(out):
    rp2_utils.export(out, source="demo")
    with pytest.raises(UsageError, match="holds an export or a build"):
        rp2_utils.download(out, source="demo")
    with pytest.raises(UsageError, match="is the source"):
        rp2_utils.export(out, source=out)


def test_a_cache_is_not_built_again_over_a_users_file(copy, tmp_path):
    options = {"source": copy, "split": "train", "cache_dir": str(tmp_path / "cache")}
    loaded = rp2_utils.load_dataset(**options)
    loaded.map(lambda row: {"n": 1})
    mine = put(Path(loaded.cache_files[0]["filename"]).with_name("my-train.parquet"))
    corpora.one_shard(copy)
    with pytest.raises(UsageError, match=r"my-train\.parquet is in the way"):
        rp2_utils.load_dataset(**options)
    mine.unlink()
    assert plain.parsed(rp2_utils.load_dataset(**options)) == plain.rows(copy)


def test_a_link_that_leads_in_a_circle_stops_no_rerun(out):
    rp2_utils.export(out, source="demo")
    (out / "data/latest").symlink_to(".")
    assert rp2_utils.export(out, source="demo").shards_reused == 9


def test_an_edited_card_is_not_overwritten(out):
    rp2_utils.export(out, source="demo", languages="it")
    card = put(out / "README.md", (out / "README.md").read_text() + "My notes.")
    assert rp2_utils.export(out, source="demo", languages="it").ok
    with pytest.raises(UsageError, match=r"README\.md has been edited"):
        rp2_utils.export(out, source="demo")
    assert card.read_text().endswith("My notes.")


def test_a_link_in_place_of_a_builds_folder_is_refused_before_any_work(
    host, listing, out, tmp_path
):
    out.mkdir()
    (tmp_path / "big").mkdir()
    (out / "train").symlink_to(tmp_path / "big")
    with pytest.raises(UsageError, match="train is a link"):
        rp2_utils.build(out, source=host.url, listing=listing)
    assert not host.log


def test_a_mirror_that_an_earlier_release_exported_into_is_refused_with_a_cure(copy, out):
    rp2_utils.export(out, source=copy, languages="it")
    shutil.copytree(out, copy, dirs_exist_ok=True)
    with pytest.raises(UsageError, match="both a mirror and an export"):
        rp2_utils.stats(source=copy)


# Rule 2: a finished build never changes.


def change_a_shard(copy):
    corpora.one_shard(copy)


def lose_a_shard(copy):
    for path in copy.glob(f"*/{PLAIN}.*"):
        path.unlink()


@pytest.mark.parametrize("harm", [change_a_shard, lose_a_shard, shutil.rmtree])
@pytest.mark.parametrize("is_from_export", [False, True])
def test_a_finished_build_is_untouched_whatever_became_of_its_source(
    copy, out, tmp_path, caplog, harm, is_from_export
):
    source = tmp_path / "pool" if is_from_export else copy
    if is_from_export:
        rp2_utils.export(source, source=copy, layout="typed", partition="head_middle")
    options = {"source": source, "filter": "c4", "validation": 0.2}
    report, before = rp2_utils.build(out, **options), plain.files(out)
    harm(source)
    assert (rp2_utils.build(out, **options), plain.files(out)) == (report, before)
    assert "finished and intact" in caplog.text
    with pytest.raises(UsageError, match="finished build that differs in filter and seed"):
        rp2_utils.build(out, **options | {"seed": 1, "filter": "gopher"})


def test_a_finished_build_takes_another_source_only_if_it_is_a_true_copy(copy, out):
    report = rp2_utils.build(out, source="demo")
    assert rp2_utils.build(out, source=copy) == report
    change_a_shard(copy)
    with pytest.raises(UsageError, match=f"does not have the same files of {PLAIN}"):
        rp2_utils.build(out, source=copy)


def test_a_skip_is_final_in_a_finished_build_even_without_the_flag(host, listing, out):
    options = {"source": host.url, "listing": listing}
    host.inject(DOCUMENTS, faults.status(404))
    report, before = rp2_utils.build(out, on_error="skip", **options), plain.files(out)
    host.reset()
    assert (rp2_utils.build(out, **options), plain.files(out), host.log) == (report, before, [])
    os.remove(out / "train/00000.parquet")
    assert (rp2_utils.build(out, **options), plain.files(out)) == (report, before)
    listing_now = put(out.with_name("tags.txt"), PLAIN)
    with pytest.raises(UsageError, match="differs in shards"):
        rp2_utils.build(out, source=host.url, listing=listing_now)


def test_a_lost_file_is_restored_with_its_own_bytes_or_not_at_all(copy, out):
    options = {"source": copy, "tokens": "12k", "mix": "en=3,it=1", "file_size": 5000, **TOKENS}
    rp2_utils.build(out, **options)
    whole = plain.files(out)
    os.remove(out / "train/00001.bin")
    os.remove(out / "README.md")
    (out / "train/00002.idx").write_bytes(bytes(len(whole["train/00002.idx"])))
    before = plain.files(out)
    shutil.copytree(copy, copy.with_name("kept"))
    for harm in (change_a_shard, lose_a_shard, shutil.rmtree):
        harm(copy)
        with pytest.raises(CorruptFileError, match=r"train/0000\d.*left as it was"):
            rp2_utils.build(out, **options)
        assert plain.files(out) == before
    copy.with_name("kept").rename(copy)
    made_up.write_corpus(copy, {"2023-14/0007/en_head": ["a shard that came later"]})
    rp2_utils.build(out, **options)
    assert plain.files(out) == whole


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_file_that_changes_under_an_open_token_dataset_is_an_error(out, is_mapped):
    rp2_utils.build(out, source="demo", **TOKENS)
    tokens, path = rp2_utils.TokenDataset(out, 64), out / "train/00000.bin"
    first = (tokens if is_mapped else rp2_utils.TokenDataset(out, 64))[0]["input_ids"].tolist()
    data = path.read_bytes()
    for other in (data[::-1], data[:100]):
        path.write_bytes(other)
        with pytest.raises(CorruptFileError, match=r"00000\.bin.*same build"):
            tokens[0]
    rp2_utils.build(out, source="demo", **TOKENS)
    assert tokens[0]["input_ids"].tolist() == first


# Rule 3: a run that fails takes nothing away.


@pytest.mark.parametrize("job", [rp2_utils.export, rp2_utils.near_dedupe])
def test_a_good_file_waits_among_the_records_while_its_source_is_damaged(copy, out, job):
    job(out, source=copy)
    before, documents = plain.files(out), (copy / DOCUMENTS).read_bytes()
    (copy / DOCUMENTS).write_bytes(b"")
    report = job(out, source=copy, on_error="skip")
    assert [failure.path for failure in report.failed] == [DOCUMENTS]
    assert DATA not in plain.files(out)
    assert (out / f".rp2/stale/{DATA}.stale").read_bytes() == before[DATA]
    manifest, verified = builds.manifest(out), rp2_utils.verify(out, workers=1)
    assert (manifest["complete"], manifest["stale_files"][0]["path"]) == (False, DATA)
    assert (verified.shards_unfinished, verified.damaged) == (1, [])
    (copy / DOCUMENTS).write_bytes(documents)
    report = job(out, source=copy)
    assert plain.files(out) == before and not list(out.glob(".rp2/stale/**/*.stale"))
    assert job is rp2_utils.near_dedupe or report.shards_reused == report.shards


def test_a_wider_export_that_gets_nothing_leaves_the_finished_one_as_it_was(copy, out):
    rp2_utils.export(out, source=copy, languages="it")
    before = plain.files(out)
    for path in copy.glob("documents/*/*/es_*"):
        path.write_bytes(b"")
    with pytest.raises(CorruptFileError, match=r"/es_.*: an empty file"):
        rp2_utils.export(out, source=copy, languages="es,it")
    assert not rp2_utils.export(out, source=copy, languages="es,it", on_error="skip").ok
    assert rp2_utils.export(out, source=copy, languages="it").shards_reused == 3
    assert plain.files(out) == before


def test_a_source_that_lacks_the_files_leaves_a_finished_export_as_it_was(host, listing, out):
    rp2_utils.export(out, source=host.url, listing=listing)
    before = plain.files(out)
    with pytest.raises(MissingFileError, match=r"not found.*/typo"):
        rp2_utils.export(out, source=f"{host.url}/typo", listing=listing)
    assert plain.files(out) == before


def test_a_load_that_skips_a_shard_leaves_the_whole_cache(copy, tmp_path):
    options = {"source": copy, "split": "train", "cache_dir": str(tmp_path / "cache")}
    file = Path(rp2_utils.load_dataset(**options).cache_files[0]["filename"])
    stamp, documents = file.stat().st_mtime_ns, (copy / DOCUMENTS).read_bytes()
    (copy / DOCUMENTS).write_bytes(b"")
    skipping = plain.parsed(rp2_utils.load_dataset(on_error="skip", **options))
    assert skipping == [row for row in plain.rows(DEMO) if PLAIN not in row["doc_id"]]
    (copy / DOCUMENTS).write_bytes(documents)
    assert plain.parsed(rp2_utils.load_dataset(**options)) == plain.rows(DEMO)
    assert file.stat().st_mtime_ns == stamp


# Rule 4: reused work equals fresh work.


def test_text_that_was_redacted_in_an_export_is_gone_from_all_that_is_made_from_it(tmp_path):
    mirror, pool, rng = tmp_path / "mirror", tmp_path / "pool", random.Random(0)
    filler = [rng.randbytes(50_000).hex() for _ in range(4)]  # so that the file's end stays equal
    options, found = {"columns": "doc_id,raw_content"}, []
    for secret in ("call 555-0100", "call ###-####"):
        made_up.write_corpus(mirror, {PLAIN: [secret, *filler]})
        rp2_utils.export(pool, source=mirror, format="jsonl", **options)
        if not found:
            fall_short(tmp_path / "build", source=pool)
        child = export_rows(tmp_path / "child", source=pool)
        cached = rp2_utils.load_dataset(source=pool, split="train", cache_dir=str(tmp_path / "c"))
        found += [child[0]["raw_content"], cached[0]["raw_content"]]
    assert found == ["call 555-0100"] * 2 + ["call ###-####"] * 2
    rp2_utils.build(tmp_path / "build", source=pool)
    assert "call ###-####" in [row["raw_content"] for row in builds.rows(tmp_path / "build")]


def test_a_bucket_file_that_changed_and_kept_its_size_is_read_again(bucket, out, tmp_path):
    made_up.write_corpus(tmp_path / "in", {PLAIN: ["abc"]})
    lines = gzip.decompress((tmp_path / "in" / DOCUMENTS).read_bytes())
    options = bucket.options | {"source": bucket.options["source"] + "-edited"}
    options["columns"] = "raw_content"
    for text in ("abc", "abd"):  # stored, not compressed, so the sizes are equal
        edited = lines.replace(b'"abc"', b'"%b"' % text.encode())
        bucket.put(f"v1-edited/{DOCUMENTS}", gzip.compress(edited, 0))
        cached = rp2_utils.load_dataset(split="train", cache_dir=str(tmp_path / "c"), **options)
        assert export_rows(out, **options) == list(cached) == [{"raw_content": text}]
    assert rp2_utils.export(out, **options).shards_reused == 1


def test_a_bucket_file_that_another_run_replaced_is_written_again(s3, tmp_path):
    def fail_at(name, seed, work):
        s3.server.inject(name, faults.status(403), method="PUT")
        with pytest.raises(rp2_utils.AccessError, match=f"{name}.*403"):
            rp2_utils.build(dest, source="demo", seed=seed, work_dir=tmp_path / work, **TOKENS)

    dest = "s3://corpus/two-seeds"
    fail_at("build.json", 0, "one")
    fail_at("two-seeds/train/00000.idx", 1, "two")  # its .bin has the same size
    rp2_utils.build(dest, source="demo", work_dir=tmp_path / "one", **TOKENS)
    assert rp2_utils.verify(dest, workers=1).ok
    assert not list(tmp_path.glob("*/work-1*"))


def test_refusals_name_a_parent_that_changed_and_shards_that_left(copy, out, tmp_path):
    rp2_utils.export(out, source=copy)
    rp2_utils.export(tmp_path / "child", source=out)
    lose_a_shard(copy)
    with pytest.raises(UsageError, match=r"no longer has.*--listing"):
        rp2_utils.export(out, source=copy)
    listing = put(tmp_path / "tags.txt", "\n".join(plain.tags(DEMO)))
    assert rp2_utils.export(out, source=copy, listing=listing).shards_reused == 9
    shutil.rmtree(out)
    rp2_utils.export(out, source="demo", mask="emails")
    with pytest.raises(UsageError, match=r"may hold rows that are gone.*Delete it"):
        rp2_utils.export(tmp_path / "child", source=out)


def test_a_shortfall_names_its_skips_and_the_repaired_build_finishes(copy, out):
    options = {"source": copy, "rows": 40, "on_error": "skip"}
    (copy / DOCUMENTS).write_bytes(b"")
    assert f"1 shard(s) were skipped. {DOCUMENTS}: an empty file" in fall_short(out, **options)
    shutil.copy(DEMO / DOCUMENTS, copy / DOCUMENTS)
    assert (rp2_utils.build(out, **options).ok, len(builds.ids(out))) == (True, 40)


def test_a_skipped_shards_record_is_not_written_through_a_link(copy, out, tmp_path):
    (copy / DOCUMENTS).write_bytes(b"")
    fall_short(out, source=copy, on_error="skip")
    record = next(out.glob(f".rp2/*/rows/{PLAIN}.json"))
    record.unlink()
    record.symlink_to(mine := put(tmp_path / "mine.txt"))
    fall_short(out, source=copy, on_error="skip")
    assert mine.read_text() == "mine"


@pytest.mark.parametrize(
    "earlier",
    [{"steps": rp2_utils.Edit(lambda row: "other")}, {"mask": "emails"}, {"validation": 0.5}],
    ids=["step", "mask", "validation"],
)
def test_rows_that_were_staged_under_other_options_are_not_used(tmp_path, out, earlier):
    made_up.write_corpus(tmp_path / "in", {PLAIN: [f"me{n}@example.org" for n in range(9)]})
    fall_short(out, source=tmp_path / "in", **earlier)
    rp2_utils.build(out, source=tmp_path / "in")
    rp2_utils.build(tmp_path / "fresh", source=tmp_path / "in")
    assert plain.files(out) == plain.files(tmp_path / "fresh")


@pytest.mark.parametrize(
    "harm", [lambda data: data[:-1], lambda data: bytes(len(data))], ids=["cut", "zeros"]
)
def test_a_shard_whose_record_a_crash_spoiled_is_staged_again(copy, out, tmp_path, harm):
    fall_short(out, source=copy)
    record = next(out.glob(".rp2/*/rows/*/*/*.json"))
    record.write_bytes(harm(record.read_bytes()))
    record.with_suffix(".arrow").write_bytes(b"")
    rp2_utils.build(out, source=copy)
    rp2_utils.build(tmp_path / "fresh", source=copy)
    assert plain.files(out) == plain.files(tmp_path / "fresh")


def test_rows_that_were_staged_without_the_duplicates_files_are_read_again(copy, out, tmp_path):
    options = {"source": copy, "compute": "all", "layout": "typed"}
    options["columns"] = "doc_id,is_duplicate"
    shutil.rmtree(copy / "duplicates")
    fall_short(out, **options)
    shutil.copytree(DEMO / "duplicates", copy / "duplicates")
    rp2_utils.build(out, **options)
    rp2_utils.build(tmp_path / "fresh", **options)
    assert plain.files(out) == plain.files(tmp_path / "fresh")


def test_a_first_pass_is_done_again_if_it_lacks_what_is_now_compared(copy, out, tmp_path):
    last = "documents/2023-14/0000/it_head.json.gz"
    (copy / last).write_bytes(b"")
    with pytest.raises(CorruptFileError, match=f"{last}: an empty file"):
        rp2_utils.near_dedupe(out, source=copy, layout="typed")
    shutil.copy(DEMO / last, copy / last)
    for dest in (out, tmp_path / "fresh"):
        rp2_utils.near_dedupe(dest, source=copy, layout="typed", dedupe="selection")
    assert plain.files(out) == plain.files(tmp_path / "fresh")


# Rule 5: "complete" means that every file was seen.


@pytest.mark.slow
@pytest.mark.parametrize("job", [rp2_utils.export, rp2_utils.near_dedupe, rp2_utils.build])
@pytest.mark.parametrize("is_late", [False, True])
def test_workers_with_a_disk_of_their_own_are_an_error(
    scheduler, tmp_path, monkeypatch, job, is_late
):
    import distributed

    # This path leads each process to its own working directory.
    dest, theirs, driver = "/proc/self/cwd/out", str(tmp_path / "theirs"), os.getpid()

    class MovesItsWorker:
        """A worker loads its steps once its folders have passed their check."""

        def __getstate__(self):
            return True

        def __setstate__(self, _):
            if os.getpid() != driver:
                os.chdir(theirs)

        def __call__(self, row):
            return True

    monkeypatch.chdir(tmp_path)
    os.mkdir(theirs)
    options = {
        "source": "demo",
        "steps": rp2_utils.Keep(MovesItsWorker(), version="1"),
        **ONLY_PLAIN,
    }
    message = "the workers have a disk of their own" if is_late else "does not see DEST"
    with distributed.Client(scheduler, set_as_default=False) as client:
        before = next(iter(client.run(os.getcwd).values()))
        client.run(os.chdir, tmp_path if is_late else theirs)
        try:
            with pytest.raises(StorageError, match=message):
                job(dest, scheduler=scheduler, **options)
        finally:
            client.run(os.chdir, before)
    assert not is_late or not builds.manifest(tmp_path / "out")["complete"]


def test_the_last_rank_does_not_call_complete_an_export_that_lost_another_ranks_file(out):
    rp2_utils.export(out, source="demo", rank=0, world_size=2)
    os.remove(out / DATA)
    assert rp2_utils.export(out, source="demo", rank=1, world_size=2).shards_outstanding == 1
    assert builds.manifest(out)["outstanding"] == {"ranks": [0], "first_shards": [PLAIN]}


# Work that must not be lost, or left behind.


def test_a_build_that_was_killed_in_its_clean_up_removes_its_work_folder(out):
    def is_finished():
        return (out / "manifest.json").exists() and builds.manifest(out)["complete"]

    kill_once(is_finished, lambda: rp2_utils.build(out, source="demo"))
    assert list(out.glob(".rp2/work*"))
    rp2_utils.build(out, source="demo")
    assert not list(out.glob(".rp2/work*")) + list(out.glob(".rp2/claims/*"))


@pytest.mark.slow
@pytest.mark.parametrize("memories", [("2GB", "300MB"), ("300MB", "2GB")], ids=str)
def test_a_shuffle_continues_with_other_workers_and_memory(tmp_path, out, memories):
    rng = random.Random(1)
    texts = (rng.randbytes(50_000).hex() for _ in range(60))  # two buckets in the least memory
    documents = (made_up.document(SHARD, *pair) | {"title": ""} for pair in enumerate(texts))
    made_up.write_lines(tmp_path / "in", SHARD, "documents", documents)
    options = {"source": tmp_path / "in", **TOKENS}

    def shuffled():
        paths = out.glob(".rp2/work-1/build/shuffle-train-1/*")
        return {path: path.stat().st_mtime_ns for path in paths}

    kill_once(
        lambda: any(path.suffix == ".json" for path in shuffled()),
        lambda: rp2_utils.build(out, memory=memories[0], **options),
    )
    before = shuffled()
    kill_once(
        (out / "train/00000.bin").exists,
        lambda: rp2_utils.build(out, memory=memories[1], **options),
    )
    assert shuffled() == before
    rp2_utils.build(out, workers=2, **options)
    rp2_utils.build(tmp_path / "calm", **options)
    assert plain.files(out) == plain.files(tmp_path / "calm")


def test_a_mirror_loads_once_a_shard_whose_documents_never_came_is_withdrawn(host, tmp_path, out):
    mirror, options = tmp_path / "mirror", {"snapshots": "2023-06", "languages": "en", "shards": 0}
    host.inject(DOCUMENTS, faults.status(404))
    assert not rp2_utils.download(mirror, source=host.url, **options).ok
    assert (mirror / SHARD.path("quality_signals")).exists()
    with pytest.raises(MissingFileError) as raised:
        rp2_utils.export(out, source=mirror)
    cure = re.search(r"`rp2 (withdraw .*?)`", str(raised.value))[1]
    assert json.loads(rp2(*shlex.split(cure), "--json").stdout)["withdrawn"] == [DOCUMENTS]
    assert rp2_utils.verify(mirror, workers=1).ok
    assert export_rows(out, source=mirror) == plain.rows(mirror)
    assert len(plain.tags(mirror)) == 2
    assert rp2_utils.download(mirror, source=host.url, **options).ok
    assert export_rows(out, source=mirror) == plain.rows(mirror)
    assert len(plain.tags(mirror)) == 3


@pytest.mark.parametrize("job", [rp2_utils.export, rp2_utils.build])
def test_the_files_of_a_copy_are_read_by_one_rerun_and_not_by_the_next(out, tmp_path, job):
    job(tmp_path / "first", source="demo", languages="it")
    shutil.copytree(tmp_path / "first", out, copy_function=shutil.copy)
    job(out, source="demo", languages="it")
    path = max(out.glob("[dt]*/**/*.parquet"))
    time = path.stat().st_mtime_ns
    path.write_bytes(zeros := bytes(path.stat().st_size))
    os.utime(path, ns=(time, time))
    job(out, source="demo", languages="it")
    assert path.read_bytes() == zeros
