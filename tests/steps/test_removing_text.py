"""Whatever the source, the dedupe and the job, what is named is gone, and nothing else is."""

import base64
import hashlib
import random
import shutil
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

import rp2_utils
from rp2_utils.corpus.shard import Shard
from tests.support import builds, corpora, plain
from tools import made_up

TAGS = ["2023-14/0000/en_head", "2023-06/0000/en_head", "2023-06/0001/en_head"]
DEDUPES = (None, "published", "selection", "near")
BLOCKED = "site3.example"


def published_cluster(text):
    """The mirror's minhash joins a text to that with a "!". A computed one joins all four forms."""
    return text.rstrip("!")


def computed_cluster(text):
    return text.rstrip("?!")


def signature(text):
    """One that shares no band with that of any other text."""
    return made_up.signature(" ".join(hashlib.sha1(text.encode()).hexdigest()))


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A mirror with copies and near-copies, and a build of a few of its rows."""
    rng, root = random.Random(0), tmp_path_factory.mktemp("world")
    originals = [corpora.text(rng, 30) for _ in range(10)]
    variants = [one + end for one in originals for end in ("", "!", "?", "?!")]
    texts = {tag: rng.choices(variants, k=22) for tag in TAGS}
    texts[TAGS[-1]] = texts[TAGS[0]][:6]  # dedupe leaves this shard no row
    made_up.write_corpus(mirror := root / "mirror", texts)
    for shard in map(Shard.named, TAGS):
        documents = plain.json_lines(mirror / shard.path("documents"))
        for row, one in enumerate(documents):
            # As in the corpus, the digest is not that of the text. Some URLs have an address.
            salted = hashlib.sha1(b"WET" + one["raw_content"].encode()).digest()
            one["digest"] = "sha1:" + base64.b32encode(salted).decode()
            one["url"] += f"?to=user{row}@mail.example.org" * (row % 3 == 0)
        made_up.write_lines(mirror, shard, "documents", documents)
        near = (published_cluster(one["raw_content"]) for one in documents)
        made_up.write_minhash(mirror, shard, dict(enumerate(map(signature, near))))
        listed = pq.read_table(mirror / shard.path("duplicates"))["doc_id"].to_pylist()
        rows = [int(one.rpartition("/")[2]) for one in listed]
        made_up.write_duplicates(mirror, shard, {row: documents[row]["digest"] for row in rows})
    rp2_utils.build(root / "build", source=mirror, rows=3, tokenizer="bytes")
    (root / "recipe.toml").write_text(f'domains.block = ["{BLOCKED}"]')
    return SimpleNamespace(root=root, mirror=mirror, rows=plain.rows(mirror))


def digest(row):
    return row["meta"]["digest"]


def deduped(rows, dedupe, is_mirror):
    """The rows that are left, and the digest of each near-duplicate beside its survivor's."""
    if dedupe == "published":
        return [row for row in rows if not row["quality_signals"]["is_duplicate"]], []
    if dedupe != "near":
        return (plain.first_copies(rows) if dedupe else rows), []
    cluster = published_cluster if is_mirror else computed_cluster
    best = {cluster(row["raw_content"]): row for row in reversed(plain.best_first(rows))}
    pairs = [(row, best[cluster(row["raw_content"])]) for row in rows]
    return [a for a, b in pairs if a is b], [(digest(a), digest(b)) for a, b in pairs]


def export(dest, dedupe, is_mirror, **options):
    if dedupe == "near":
        return rp2_utils.near_dedupe(dest, compute=None if is_mirror else "all", **options)
    return rp2_utils.export(dest, dedupe={"published": True}.get(dedupe, dedupe), **options)


def case_of(seed):
    """Each source meets each kind of dedupe. All else is drawn."""
    rng = random.Random(seed)
    stages = [rng.choice(DEDUPES) for _ in range(seed % 3 + 1)]
    stages[0] = DEDUPES[seed // 3 % 4]
    # An export refuses the published dedupe once the marks are gone.
    stages[1:] = [None if one == "published" else one for one in stages[1:]]
    jobs = ["export"] if stages[-1] in ("selection", "near") else ["export", "build", "stream"]
    return rng, stages, rng.choice(jobs)


@pytest.mark.parametrize("seed", range(24))
def test_no_named_text_is_left_and_every_other_row_is(world, tmp_path, seed):
    rng, stages, job = case_of(seed)
    source, rows, links = world.mirror, world.rows, []
    has_uncompared_rows = False
    for depth, dedupe in enumerate(stages[:-1]):
        options = {"source": source, "format": rng.choice(["parquet", "jsonl"])}
        if rng.random() < 0.3:
            options["mask"] = "emails"
        if rng.random() < 0.3:
            options["filter"] = world.root / "recipe.toml"
            rows = [row for row in rows if row["meta"]["source_domain"] != BLOCKED]
            has_uncompared_rows |= "near" in stages[depth:]
        if "selection" not in stages[depth + 1 :] and rng.random() < 0.4:
            options |= {"layout": "typed", "columns": "doc_id,raw_content,url,source_domain"}
        export(source := tmp_path / f"pool-{depth}", dedupe, not depth, **options)
        rows, more = deduped(rows, dedupe, not depth)
        links.append(more)
    is_mirror, selectors, options = source == world.mirror, {}, {}
    if rng.random() < 0.4:
        selectors = {"snapshots": rng.choice(["2023-14", "2023-06"])}
    selected = selectors.get("snapshots", "")
    rows = [row for row in rows if row["doc_id"].startswith(selected)]
    if is_mirror and rng.random() < 0.5:
        source = shutil.copytree(source, tmp_path / "damaged")
        (source / Shard.named(TAGS[1]).path("quality_signals")).write_bytes(b"junk")
        options["on_error"] = "skip"
        rows = [row for row in rows if not row["doc_id"].startswith(TAGS[1])]
    unfiltered = rows
    if rng.random() < 0.5:
        options["filter"] = world.root / "recipe.toml"
        rows = [row for row in rows if row["meta"]["source_domain"] != BLOCKED]
    rows, _ = deduped(rows, stages[-1], is_mirror)
    if stages[-1] == "near":  # a row that the filter dropped takes its cluster too
        cluster = published_cluster if is_mirror else computed_cluster
        best = {cluster(row["raw_content"]): digest(row) for row in rows}
        links.append([(digest(row), best.get(cluster(row["raw_content"]))) for row in unfiltered])

    by_url, by_id, by_digest = rng.sample(world.rows, 3)
    if is_mirror and (job == "stream" or not by_url["doc_id"].startswith(selected)):
        by_url = None
    site = rng.choice(["site1.example", "nowhere.example"])
    lines = [by_url and by_url["meta"]["url"], by_id["doc_id"], digest(by_digest), site]
    (tmp_path / "list").write_text("\n".join(filter(None, lines)))
    exclude, named = [tmp_path / "list"], {*map(digest, filter(None, (by_url, by_id, by_digest)))}
    if rng.random() < 0.5:
        exclude.append(world.root / "build")
        named |= {row["digest"] for row in builds.rows(world.root / "build")}
    for stage in links:
        named |= {survivor for member, survivor in stage if member in named}
    left = [r for r in rows if digest(r) not in named and r["meta"]["source_domain"] != site]

    is_what_find_reads = not (stages[-1] or options)
    options |= {"source": source, "exclude": exclude, **selectors}
    if job == "export":
        report = export(tmp_path / "out", stages[-1], is_mirror, **options)
        found = plain.exported(tmp_path / "out")
    elif job == "build":
        report = rp2_utils.build(tmp_path / "out", dedupe=bool(stages[-1]), **options)
        found = builds.rows(tmp_path / "out")
    else:
        stream = rp2_utils.TrainingStream(dedupe=bool(stages[-1]), **options)
        found, report = list(stream), stream.report()
    texts = sorted((row["doc_id"], row["raw_content"]) for row in found)
    assert texts == sorted((row["doc_id"], row["raw_content"]) for row in left)
    dropped = sum(report.dropped.get(reason, 0) for reason in ("excluded", "excluded_copy"))
    assert dropped == len(rows) - len(left)
    assert has_uncompared_rows or not report.entries_unknown
    if is_what_find_reads:
        listed = [
            one.doc_id for one in rp2_utils.find(exclude, source=source, **selectors).documents
        ]
        assert listed == [one for one in plain.ids(rows) if one not in plain.ids(left)]
