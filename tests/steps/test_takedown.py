"""Skips, selectors, filters and lost records: a named text is gone, or is not vouched for."""

import os
import random
import shutil

import pytest

import rp2_utils
from rp2_utils.corpus.shard import Shard
from tests.support import builds, corpora, plain
from tests.support.running import export_rows, rp2
from tools import made_up

NEW, OLD, TAIL = "2023-14/0000/en_head", "2023-06/0000/en_head", "2023-06/0000/en_tail"
# Rows of NEW and OLD. The last has a text of its own in each.
COPY, NEAR, ADDRESS, OWN = 0, 1, 2, 3
NO_DIGESTS = {"layout": "typed", "columns": "doc_id,raw_content,url"}


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    rng, root = random.Random(0), tmp_path_factory.mktemp("takedown")
    copy, near, other, *own = (corpora.text(rng, 200) for _ in range(5))
    other += " Write to bob@mail.example.org now."
    texts = {NEW: [copy, near, other, own[0]], OLD: [copy, near + " x", other, own[1]]}
    made_up.write_corpus(root, texts | {TAIL: [copy]})
    return root


@pytest.fixture
def listed(tmp_path):
    def write(*lines, name="list.txt"):
        (tmp_path / name).write_text("\n".join(lines))
        return tmp_path / name

    return write


def id_of(tag, row):
    return f"{tag}.json.gz/{row}"


def page(mirror, tag, row):
    return plain.json_lines(mirror / Shard.named(tag).path("documents"))[row]


def found(entries, source, **options):
    return [one.doc_id for one in rp2_utils.find(entries, source=source, **options).documents]


def outcome(entries, source):
    report = rp2_utils.find(entries, source=source)
    return len(report.documents), report.entries_without_hits, report.entries_unknown


def test_a_shard_that_fails_in_the_look_is_not_skipped_except_by_find(
    corpus, host, listing, listed, tmp_path
):
    options = {"source": host.url, "listing": listing, "on_error": "skip"}
    options |= {"partition": "head", "languages": "en"}
    entries = listed(page(corpus, OLD, 0)["url"])

    def fail_once():
        host.inject(f"documents/{OLD}", lambda reply: setattr(reply, "status", 404), 1)

    for job in (rp2_utils.export, rp2_utils.build):
        fail_once()
        with pytest.raises(rp2_utils.Rp2Error, match=f"{OLD}.*rp2 find.*cannot be skipped"):
            job(tmp_path / job.__name__, exclude=entries, **options)
    fail_once()
    report = rp2_utils.find(entries, **options)
    assert (len(report.failed), report.entries_unknown, report.ok) == (1, 1, False)


def test_selectors_hide_nothing_that_a_pool_shows_or_remembers(mirror, listed, tmp_path):
    url, pool, part = page(mirror, OLD, COPY)["url"], tmp_path / "pool", tmp_path / "part"
    rp2_utils.export(tmp_path / "whole", source=mirror)
    rp2_utils.export(pool, source=mirror, dedupe="selection")
    rp2_utils.export(part, source=pool, snapshots="2023-14")
    for entry in (url, id_of(OLD, COPY)):
        for source in (tmp_path / "whole", pool, part):
            assert found(listed(entry), source, snapshots="2023-14") == [id_of(NEW, COPY)]


def test_no_hit_says_that_it_does_not_cover_an_unselected_page(mirror, listed, tmp_path, out):
    entries = listed(page(mirror, TAIL, 0)["url"])
    done = rp2("build", out, "--source", mirror, "--exclude", entries)
    assert "a page that was not selected" in done.stdout and "rp2 find" in done.stdout
    assert id_of(NEW, COPY) in found(entries, mirror)


@pytest.mark.parametrize("compute", [None, "all"])
def test_a_named_page_that_the_filter_drops_takes_its_near_copies(
    mirror, listed, tmp_path, compute, caplog
):
    named, build = page(mirror, OLD, NEAR), tmp_path / "build"
    block = listed(named["url"], name="block.txt")
    recipe = listed(f'domains.block_file = "{block}"', name="r.toml")
    options = {"source": mirror, "partition": "head", "filter": recipe, "compute": compute}
    rp2_utils.near_dedupe(pool := tmp_path / "pool", **options)
    kept = plain.ids(plain.exported(pool))
    report = rp2_utils.near_dedupe(tmp_path / "a", exclude=listed(named["url"]), **options)
    assert set(kept) - set(plain.ids(plain.exported(tmp_path / "a"))) == {id_of(NEW, NEAR)}
    assert report.excluded == {named["url"]: 1}
    rp2_utils.build(build, source=mirror, snapshots="2023-06")
    rp2_utils.near_dedupe(tmp_path / "b", exclude=build, **options)
    assert plain.ids(plain.exported(tmp_path / "b")) == [id_of(NEW, OWN)]

    assert outcome(listed(named["url"]), pool) == (0, 0, 1)
    assert outcome(listed(named["url"]), tmp_path / "a") == (0, 1, 0)
    caplog.clear()
    rp2_utils.export(tmp_path / "c", source=pool, exclude=build)
    assert "near-copies may stay" in caplog.text


def test_a_page_that_an_earlier_pool_filtered_out_is_unknown_to_near_dedupe(
    mirror, listed, tmp_path, out
):
    named, pool = page(mirror, OLD, NEAR), tmp_path / "pool"
    block = listed(named["url"], name="block.txt")
    recipe = listed(f'domains.block_file = "{block}"', name="r.toml")
    rp2_utils.export(pool, source=mirror, partition="head", filter=recipe)
    entries = listed(named["url"])
    assert outcome(entries, pool) == (0, 1, 0)
    report = rp2_utils.near_dedupe(out, source=pool, compute="all", exclude=entries)
    assert (report.entries_unknown, outcome(entries, out)) == (1, (0, 0, 1))


def test_a_named_page_that_the_filter_drops_joins_no_clusters(mirror, listed, tmp_path, out):
    """Its signature has a band of one row and the other bands of another, so both go."""
    source = shutil.copytree(mirror, tmp_path / "mirror")
    rng = random.Random(1)
    one, two, three = (made_up.signature(corpora.text(rng, 50)) for _ in range(3))
    bridge = {name: [one[name][0], *two[name][1:]] for name in one}
    made_up.write_minhash(source, Shard.named(OLD), {0: one, 1: two, 2: three, OWN: bridge})
    named = page(mirror, OLD, OWN)
    recipe = listed(f'domains.block = ["{named["source_domain"]}"]', name="r.toml")
    options = {"source": source, "snapshots": "2023-06", "partition": "head", "filter": recipe}
    report = rp2_utils.near_dedupe(out, exclude=listed(named["digest"]), **options)
    assert plain.ids(plain.exported(out)) == [id_of(OLD, 2)]
    assert (report.dropped["excluded_copy"], report.dropped.get("near_duplicate")) == (2, None)


def test_a_build_of_masked_texts_without_digests_warns_on_another_pool(mirror, tmp_path, caplog):
    masked, unmasked, build = tmp_path / "masked", tmp_path / "unmasked", tmp_path / "build"
    rp2_utils.export(unmasked, source=mirror, **NO_DIGESTS)
    rp2_utils.export(masked, source=mirror, mask="emails", **NO_DIGESTS)
    rp2_utils.build(build, source=masked, snapshots="2023-14", tokenizer="bytes")
    assert id_of(OLD, ADDRESS) in found(build, masked) and "by text" not in caplog.text
    export_rows(tmp_path / "out", source=unmasked, exclude=build)
    assert "compared by text" in caplog.text


@pytest.mark.parametrize("job", ["near_dedupe", "export"])
def test_a_build_that_cannot_judge_a_digest_takes_what_find_gives_on_its_source(
    mirror, listed, tmp_path, job
):
    """One pool has clusters, and the other has no digests."""
    pool, child, clean, old, new = (tmp_path / name for name in "abcde")
    entries = listed(page(mirror, OLD, NEAR)["digest"])
    getattr(rp2_utils, job)(pool, source=mirror, **NO_DIGESTS if job == "export" else {})
    rp2_utils.export(child, source=pool)
    rp2_utils.export(clean, source=child, exclude=entries)
    for build, source in ((old, child), (new, clean)):
        rp2_utils.build(build, source=source, tokenizer="bytes")
    assert outcome(entries, old) == (0, 0, 1)
    texts = listed(rp2("find", entries, "--source", pool).stdout, name="texts.txt")
    assert (outcome(texts, old), outcome(texts, new)) == ((1, 0, 0), (0, 1, 0))


def test_a_build_without_digests_takes_the_ids_in_the_output_of_find(mirror, listed, out):
    rp2_utils.build(out, source=mirror, snapshots="2023-14", columns="doc_id,raw_content")
    done = rp2("find", listed(page(mirror, OLD, COPY)["url"]), "--source", mirror)
    assert outcome(listed(done.stdout), out) == (1, 2, 0)


def test_an_empty_output_of_find_is_a_list_and_an_empty_file_is_not(mirror, listed, out):
    nothing = listed(rp2("find", listed("nowhere.example"), "--source", mirror).stdout)
    rp2_utils.build(out, source=mirror, exclude=nothing)
    assert len(builds.rows(out)) == 8
    assert len(list(rp2_utils.TrainingStream(source=mirror, exclude=nothing))) == 9
    assert outcome(nothing, out) == outcome(nothing, mirror) == (0, 0, 0)
    with pytest.raises(rp2_utils.UsageError, match="names nothing"):
        rp2_utils.find(listed("# to do"), source=mirror)


def test_a_pool_that_would_refuse_digests_is_not_told_to_take_them(mirror, listed, out, caplog):
    rp2_utils.export(out, source=mirror, dedupe="selection", **NO_DIGESTS)
    shutil.rmtree(out / ".rp2")
    assert outcome(listed(page(mirror, OLD, COPY)["url"]), out) == (0, 0, 1)
    assert "Make the pool again" in caplog.text and "exclude its output" not in caplog.text


@pytest.mark.parametrize("name", [".rp2/remembered.json", f".rp2/remembered/{OLD}.rows"])
def test_verify_finds_a_damaged_or_lost_record_and_its_cure_works(mirror, out, name):
    rp2_utils.export(out, source=mirror, dedupe=True)
    before, data = (out / name).stat(), bytearray((out / name).read_bytes())
    data[40] ^= 1
    (out / name).write_bytes(data)
    os.utime(out / name, ns=(before.st_atime_ns, before.st_mtime_ns))
    [failure] = rp2_utils.verify(out).damaged
    assert name in failure.error and "Delete it" in failure.error
    (out / name).unlink()
    assert rp2_utils.verify(out).absent == [name]
    rp2_utils.export(out, source=mirror, dedupe=True)
    assert rp2_utils.verify(out).ok
