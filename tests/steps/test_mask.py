"""A mask covers every string that a job writes or yields, and nothing that other code relies on."""

import gzip
import json
import random
from dataclasses import asdict
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rp2_utils
from rp2_utils import Annotate, Keep
from rp2_utils.corpus.columns import REAL_URL
from rp2_utils.options.parsed import ACCEPTED, Options
from rp2_utils.steps.mask import MaskAddresses
from rp2_utils.steps.pipeline import open_reader
from tests.support import builds, plain
from tests.support.corpora import PLAIN, SHARD
from tests.support.running import export_rows, rp2
from tests.support.stored import as_manifest_version_1
from tools import made_up

BOTH = "emails,ips"
IP = "93.184.216.34"
# Parts of the planted addresses that no way of writing them changes.
PLANTED = (b"zelda", b"hyrule", IP.encode())
URLS = [
    "https://a.example/?to=zelda%40hyrule.example&n=0",
    f"http://{IP}/people/zelda@hyrule.example",
    "https://b.example/plain",
]
MASKED_URLS = ["https://a.example/?to=<EMAIL>&n=0", "http://<IP>/people/<EMAIL>", URLS[2]]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = tmp_path_factory.mktemp("planted")
    texts = [
        f"Write to zelda@hyrule.example\nor call {IP}.",
        # The stats page would cut this text inside the address.
        "long " * 118 + "zelda@hyrule.example and more",
        "Nothing here.",
    ]
    documents = [
        made_up.document(SHARD, row, text) | {"url": url, "source_domain": url.split("/")[2]}
        for row, (text, url) in enumerate(zip(texts, URLS, strict=True))
    ]
    documents[1]["cc_segment"], documents[2]["title"] = "segments/1.2.3.4/wet", None
    made_up.write_corpus(root, {PLAIN: texts})
    made_up.write_lines(root, SHARD, "documents", documents)
    signals = (made_up.signals(SHARD, *pair) for pair in enumerate(documents))
    made_up.write_lines(root, SHARD, "quality_signals", signals)
    return root


def words_of(row):
    return None if row["title"] is None else [None, *row["raw_content"].split()[-5:]]


STEPS = [
    Annotate(lambda row: row["raw_content"][-50:], name="ending", type="string"),
    Annotate(words_of, name="words", type="list:string", columns=["title"]),
]


def content_of(path):
    if path.suffix == ".parquet":
        return repr(pq.ParquetFile(path).read().to_pylist()).encode()
    if path.suffix == ".arrow":
        return repr(pa.ipc.open_stream(path.read_bytes()).read_all().to_pylist()).encode()
    if path.suffix == ".gz":
        return gzip.decompress(path.read_bytes())
    return path.read_bytes().replace(b"\0", b"")  # so that byte tokens read as text


def leaks(folder, *results):
    """The files in the folder that hold a planted address, and the results that do."""
    found = {path.name: content_of(path) for path in folder.rglob("*") if path.is_file()}
    found |= {f"result {n}": repr(one).encode() for n, one in enumerate(results)}
    return [name for name, data in found.items() if any(part in data for part in PLANTED)]


def stats(out, **options):
    (recipe := out / "short.toml").write_text("[rules.word_count]\nmax = 3")
    return rp2_utils.stats(filter=recipe, html=out / "page.html", samples=3, **options)


TYPED = {"layout": "typed", "steps": STEPS}
JOBS = {
    "export": rp2_utils.export,
    "typed export": lambda out, **how: rp2_utils.export(out, format="jsonl", **TYPED, **how),
    "dedupe": lambda out, **how: rp2_utils.export(out, dedupe="selection", **TYPED, **how),
    "near-dedupe": lambda out, **how: rp2_utils.near_dedupe(out, **TYPED, **how),
    "tokens": lambda out, **how: rp2_utils.build(out, tokenizer="bytes", rows=3, **how),
    "build": lambda out, **how: rp2_utils.build(out, format="parquet", rows=3, **TYPED, **how),
    "cache": lambda out, **how: list(
        rp2_utils.load_dataset(cache_dir=out, split="train", **TYPED, **how)
    ),
    "stream": lambda _, **how: list(rp2_utils.load_dataset(streaming=True, split="train", **how)),
    "training stream": lambda _, **how: list(rp2_utils.TrainingStream(**TYPED, **how)),
    "stats": lambda out, **how: asdict(stats(out, **how)),
}


@pytest.mark.parametrize("job", JOBS)
def test_no_output_of_a_job_holds_an_address(source, tmp_path, job):
    for mask in (None, BOTH):
        (out := tmp_path / str(mask)).mkdir()
        result = JOBS[job](out, source=source, mask=mask)
        assert bool(leaks(out, result)) == (mask is None)


def test_only_addresses_change_and_nulls_stay(source, tmp_path):
    real = export_rows(tmp_path / "real", source=source, **TYPED)
    masked = export_rows(tmp_path / "masked", source=source, mask=BOTH, **TYPED)
    assert [row["url"] for row in masked] == MASKED_URLS
    assert [row["source_domain"] for row in masked] == ["a.example", "<IP>", "b.example"]
    assert masked[0]["title"] == "Write to <EMAIL>"
    assert masked[0]["words"] == [None, "to", "<EMAIL>", "or", "call", "<IP>."]
    assert masked[2] == real[2] and masked[2]["title"] is masked[2]["words"] is None
    changed = {name for a, b in zip(real, masked, strict=True) for name in a if a[name] != b[name]}
    assert changed == {"raw_content", "url", "source_domain", "title", "ending", "words"}


@pytest.mark.parametrize(
    "columns", ["doc_id,meta", "doc_id,url,source_domain,date_download,digest"]
)
def test_an_export_without_text_is_masked_as_its_source_would_be(source, tmp_path, columns):
    rp2_utils.export(pool := tmp_path / "pool", source=source, layout="typed", columns=columns)
    options = {"mask": BOTH, "layout": "typed", "columns": "doc_id,url,meta"}
    rows = export_rows(tmp_path / "a", source=pool, **options)
    assert rows == export_rows(tmp_path / "b", source=source, **options)
    assert [row["meta"]["url"] for row in rows] == [row["url"] for row in rows] == MASKED_URLS


def test_json_in_a_column_stays_json(source, tmp_path):
    value = {"josé@x.example": ["a\nbob@x.example", f"\t{IP}", '\\"\ud800 c@x.example', 1.50]}
    step = Annotate(lambda row: json.dumps(value), name="found", type="string")
    row = export_rows(tmp_path, source=source, steps=step, mask=BOTH)[0]
    assert json.loads(row["found"]) == {
        "<EMAIL>": ["a\n<EMAIL>", "\t<IP>", '\\"\ud800 <EMAIL>', 1.5]
    }


def test_json_that_escapes_the_at_sign_is_masked(source, tmp_path):
    step = Annotate(lambda row: r'{"a":"bob\u0040example.org"}', name="found", type="string")
    row = export_rows(tmp_path, source=source, steps=step, mask="emails")[0]
    assert row["found"] == '{"a":"<EMAIL>"}'


def test_a_url_with_a_user_keeps_its_host_for_a_later_list(tmp_path):
    fields = {"url": "https://zelda@login.example/a", "source_domain": "zelda@login.example"}
    made_up.write_lines(
        tmp_path / "in", SHARD, "documents", [made_up.document(SHARD, 0, "A") | fields]
    )
    options = {"layout": "typed", "columns": "doc_id,raw_content,meta,url,source_domain"}
    [row] = export_rows(pool := tmp_path / "pool", source=tmp_path / "in", mask=BOTH, **options)
    assert row["url"] == row["meta"]["url"] == "https://<EMAIL>@login.example/a"
    assert row["source_domain"] == row["meta"]["source_domain"] == "<EMAIL>@login.example"
    (listed := tmp_path / "list.txt").write_text("login.example")
    assert rp2_utils.export(tmp_path / "out", source=pool, exclude=listed).rows_written == 0


def test_steps_and_lists_see_the_real_url(source, tmp_path):
    (listed := tmp_path / "list.txt").write_text(IP)
    step = Keep(lambda row: "zelda%40" in row["url"] or IP in row["url"], columns=["url"])
    rows = export_rows(tmp_path / "out", source=source, mask=BOTH, exclude=listed, steps=step)
    assert [row["meta"]["url"] for row in rows] == MASKED_URLS[:1]


def test_a_reader_gives_the_real_url_beside_the_masked_one(source, tmp_path):
    rp2_utils.export(tmp_path, source=source)
    for place in (source, tmp_path):
        reader = open_reader(Options.parse({"source": place, "mask": BOTH}, ACCEPTED["export"]))
        reader = reader.with_steps([], ["url", REAL_URL])
        [batch] = reader.read(SHARD, list).value
        assert (batch["url"].to_pylist(), batch[REAL_URL].to_pylist()) == (MASKED_URLS, URLS)


def test_a_mask_moves_no_document_to_another_split(source, tmp_path):
    for mask in (None, BOTH):
        rp2_utils.build(tmp_path / str(mask), source=source, validation=0.5, mask=mask)
    for split in ("train", "validation"):
        assert builds.ids(tmp_path / BOTH, split) == builds.ids(tmp_path / "None", split) != []


def test_stats_counts_masked_domains_together_and_prints_no_address(source, tmp_path):
    report = rp2_utils.stats(source=source, mask=BOTH)
    assert report.domains == {"<IP>": 1, "a.example": 1, "b.example": 1}
    assert report.masked == {"emails": 2, "ips": 1}
    done = rp2("stats", "--source", source, "--mask", BOTH, "--workers", 1)
    assert done.returncode == 0 and not leaks(tmp_path, done.stdout, done.stderr)


WRITTEN = {
    "?to=first%2Blast%40mail%2Eexample%2eorg%26n%3D1": "?to=<EMAIL>%26n%3D1",
    "?next=%2Fuser%3Fto%253Djos%25C3%25A9%2540x.example": "?next=%2Fuser%3Fto%253D<EMAIL>",
    "%E2%80%9Cbob%40x.example%E2%80%9D 100%25": "%E2%80%9C<EMAIL>%E2%80%9D 100%25",
    "&#98;ob&#64;x&#x2E;example&#1;": "<EMAIL>&#1;",
    "bob [at] x [dot] example, ann(AT)x.example, jo{@}x (punkt) de": "<EMAIL>, <EMAIL>, <EMAIL>",
    'Ask "Bob Smith"@x.example or /bob@x.example.png': "Ask <EMAIL> or /<EMAIL>",
    "ip%3D8.8.8.8%20 /ip_8.8.4.4_x": "ip%3D<IP>%20 /ip_<IP>_x",
    "8%2E8%2E8%2E8\n2606%3A4700%3a%3A1111\n8[.]8[.]8[.]8": "<IP>\n<IP>\n<IP>",
    "093.184.216.034": "<IP>",
    "IPv6:2606:4700::1111 Source:2606:4700::1111": "IPv6:<IP> Source:<IP>",
    "jose\u0301@example.org": "<EMAIL>",
    "bob@example.org2019": "<EMAIL>2019",
    r"\u003cbob\u0040x.example\u003e": r"\u003c<EMAIL>\u003e",
    "bob (AT) x.example, Bob (AT) gmail.Com, jo (AT) x.org.See": "<EMAIL>, <EMAIL>, <EMAIL>",
    "a@s.de b@s.Com c@self.com d@163.com e@www.x.example": " ".join(["<EMAIL>"] * 5),
    "Wien (AT) www.galerie.example, Assistive Technology (AT) resources.See more": None,
    "Hola a tod@s.Hoy, A@self.weight, pkg@1.0.0-beta.rc, clip@2x.mp4": None,
    "fe80::2606:4700:1:1 and fd00:1:2606:4700::1": None,
    "1.000.000.000, 100.000.000.000, 01.02.20.21 and 010.000.000.001": None,
    'icon@2x.png, %2F%40some.one, {"a":"@b.core"}, look at the dot com era': None,
}


def test_escaped_and_disguised_addresses_are_masked_and_their_lookalikes_are_not(tmp_path):
    made_up.write_corpus(tmp_path / "in", {PLAIN: list(WRITTEN)})
    rows = export_rows(tmp_path / "out", source=tmp_path / "in", mask=BOTH)
    assert [row["raw_content"] for row in rows] == [new or old for old, new in WRITTEN.items()]


@pytest.mark.parametrize("kinds", [("emails",), ("ips",), ("emails", "ips")])
def test_the_quick_scan_misses_nothing_that_the_patterns_find(tmp_path, kinds):
    rng = random.Random(0)
    addresses = ["bob@x.example", "8.8.8.8", "2606:4700::1111", "2a00::1", "é", "(", "%", "1."]

    def spelled(character):
        words = {"@": [" [at] ", "(AT)", "{@}"], ".": ["[.]", " (Dot) "]}.get(character, [])
        code = f"%{ord(character):02X}" if character.isascii() else quote(character)
        other = [code, quote(code), f"&#{ord(character)};", *words]
        return rng.choice(other) if rng.random() < 0.15 else character

    def text():
        parts = (rng.choice(addresses) + rng.choice(["", " ", " ", "\n"]) for _ in range(3))
        return "".join(map(spelled, "".join(parts)))

    texts = [text() for _ in range(1500)]
    documents = (made_up.document(SHARD, *pair) for pair in enumerate(texts))
    made_up.write_lines(tmp_path / "in", SHARD, "documents", documents)
    rows = export_rows(tmp_path / "out", source=tmp_path / "in", mask=kinds, columns="raw_content")
    expected = list(map(MaskAddresses(kinds).of_string, texts))
    assert [row["raw_content"] for row in rows] == expected != texts


def test_a_finished_build_that_masked_its_text_alone_is_intact_with_a_warning(source, out, caplog):
    options = {"source": source, "tokenizer": "bytes", "rows": 3, "mask": BOTH}
    rp2_utils.build(out, **options)
    rp2_utils.build(out, **options)
    assert "intact" in caplog.text and "may hold addresses" not in caplog.text
    as_manifest_version_1(out, without=["mask_covers"])
    before = plain.files(out)
    assert rp2_utils.build(out, **options).ok
    assert "may hold addresses" in caplog.text and plain.files(out) == before


@pytest.fixture(scope="module")
def pool(source, tmp_path_factory):
    root = tmp_path_factory.mktemp("pool")
    rp2_utils.export(root, source=source, mask=BOTH)
    return root


def with_list(tmp_path, kind, *entries):
    (recipe := tmp_path / "mine.toml").write_text(f"domains.{kind} = {list(entries)}")
    return {"filter": recipe, "layout": "typed", "columns": "url"}


@pytest.mark.parametrize(
    ("kind", "entry"),
    [("allow", IP), ("allow", URLS[1]), ("block", URLS[0]), ("block", "a.example/?to=zel*")],
)
def test_a_recipe_is_refused_where_a_mask_hides_its_answer(pool, tmp_path, kind, entry):
    with pytest.raises(rp2_utils.UsageError, match=f"mask hides .* {kind} list .* own source"):
        rp2_utils.export(tmp_path / "out", source=pool, **with_list(tmp_path, kind, entry))


@pytest.mark.parametrize(
    ("entries", "kept", "warns"),
    [
        (["b.example", "10.0.0.1", "a.example/x*", "c.example/bob@x.example"], [0, 1], False),
        (["a.example/?to=*"], [1, 2], False),
        (["b.example", IP, "http://[2606:4700::1111]/*"], [0], True),
        (["8.8.8.8/other"], [0, 1, 2], True),
    ],
)
def test_a_block_list_applies_to_a_masked_pool(pool, tmp_path, caplog, entries, kept, warns):
    rows = export_rows(tmp_path / "out", source=pool, **with_list(tmp_path, "block", *entries))
    assert [row["url"] for row in rows] == [MASKED_URLS[number] for number in kept]
    assert ("Each row with the host <IP>" in caplog.text) == warns


def test_stats_judges_a_recipe_s_list_before_its_own_mask(source, tmp_path):
    rp2_utils.export(real := tmp_path / "real", source=source)
    recipe = with_list(tmp_path, "allow", IP)["filter"]
    assert rp2_utils.stats(source=real, filter=recipe, mask=BOTH).recipes["mine"].kept.rows == 1


def test_a_list_of_domains_judges_the_url_of_an_export_that_has_no_domains(source, tmp_path):
    columns = "doc_id,raw_content,url"
    rp2_utils.export(urls := tmp_path / "urls", source=source, layout="typed", columns=columns)
    rows = export_rows(tmp_path / "out", source=urls, **with_list(tmp_path, "block", "a.example"))
    assert [row["url"] for row in rows] == URLS[1:]


def test_a_source_that_masked_its_text_alone_gets_a_warning(source, tmp_path, caplog):
    rp2_utils.export(old := tmp_path / "old", source=source, mask=BOTH)
    rp2_utils.export(tmp_path / "a", source=old)
    as_manifest_version_1(old, without=["mask_covers"])
    rp2_utils.export(tmp_path / "b", source=old, mask=BOTH)
    assert "may hold addresses" not in caplog.text
    rp2_utils.export(tmp_path / "c", source=old)
    assert "may hold addresses" in caplog.text and "add --mask emails,ips" in caplog.text
