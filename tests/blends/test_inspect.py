import json
import os
import shutil
from collections import Counter

import pytest

import rp2_utils
from rp2_utils import UsageError
from tests.support import builds, corpora, plain
from tests.support.running import rp2
from tools import made_up
from tools.fetch_models import GPT2, folder_of


def test_the_make_up_is_that_of_the_parts_by_their_weights(corpus, tmp_path):
    weights, expected = {"en": 0.75, "it": 0.25}, Counter()
    for name, weight in weights.items():
        rp2_utils.build(tmp_path / f"lang={name}", source=corpus, languages=name, tokenizer="bytes")
        rows = builds.rows(tmp_path / f"lang={name}")
        total = sum(len(row["input_ids"]) for row in rows)
        for row in rows:
            length = len(row["input_ids"])
            for key in (name, row["doc_id"][:7], "1-255" if length < 256 else "longer"):
                expected[key] += weight * length / total
    words = ["inspect", "lang=en=3", "lang=it=1", "--tokens=60k", "--max-epochs=2"]
    report = json.loads(rp2(*words, "--json", cwd=tmp_path).stdout)
    found = report["languages"] | report["snapshots"] | {"1-255": report["lengths"]["1-255"]}
    assert found == pytest.approx({key: n for key, n in expected.items() if key != "longer"})
    own = {"tokens": total, "tokens_given": 15_000, "share": 0.25, "epochs": 15_000 / total}
    assert (report["parts"]["lang=it"], report["is_sampled"]) == (own, False)
    assert "by language: en: 75.0%, it: 25.0%" in rp2(*words, cwd=tmp_path).stdout


def test_from_an_items_number_to_its_documents_with_no_source_or_tokenizer(mirror, tmp_path, out):
    tokenizer = shutil.copytree(folder_of(GPT2), tmp_path / "gpt2")
    rp2_utils.build(out, source=mirror, tokenizer=tokenizer, languages="it", file_size="8kB")
    rows = {row["doc_id"]: row for row in plain.rows(mirror)}
    shutil.rmtree(mirror), shutil.rmtree(tokenizer)
    count, texts = len(rp2_utils.TokenDataset(out, 64)), Counter()
    report = rp2_utils.inspect(out, seq_len=64, items=range(count))
    for found in (one for documents in report.items.values() for one in documents):
        texts[found["doc_id"]] = (texts[found["doc_id"]] or "") + found["text"]
        assert found["url"] == rows[found["doc_id"]]["meta"]["url"]
    whole = builds.ids(out)[: len(texts) - 1]
    assert len(whole) > 40
    assert [texts[one] for one in whole] == [
        rows[one]["raw_content"] + "<|endoftext|>" for one in whole
    ]
    for options, message in [
        ({"seq_len": 64, "items": [0, count]}, f"item {count} is past the end"),
        ({"items": 0}, "Add seq_len"),
        ({"seq_len": 64, "items": "0-99999999999"}, "Ask for fewer"),
        ({"seq_len": 64, "items": 0, "trainer": "megatron"}, "TokenDataset's alone"),
    ]:
        with pytest.raises(UsageError, match=message):
            rp2_utils.inspect(out, **options)
    os.truncate(out / "tokenizer/tokenizer.json", 9)
    with pytest.raises(rp2_utils.CorruptFileError, match=r"tokenizer\.json: absent or damaged"):
        rp2_utils.inspect(out, seq_len=64, items=0)


def test_printed_text_and_urls_stay_text(tmp_path, out):
    text, url = "a\x1b[2J\rItem 9, from x\u2028Item 8\x9b", "https://a.example/\x1b]0;x\x07\nItem 7"
    document = made_up.document(corpora.SHARD, 0, text) | {"url": url}
    made_up.write_lines(tmp_path / "in", corpora.SHARD, "documents", [document])
    rp2_utils.build(out, source=tmp_path / "in", tokenizer="bytes")
    printed = rp2("inspect", out, "--seq-len", len(text.encode()), "--items", 0).stdout
    assert printed.replace("\n", "").isprintable() and r"a\x1b[2J" in printed
    assert [line for line in printed.splitlines() if line.startswith("Item")] == [
        f"Item 0, from {out}"
    ]


def test_a_build_with_no_copy_of_its_tokenizer_loads_it_by_name_and_checks_it(tmp_path, out):
    tokenizer = shutil.copytree(folder_of(GPT2), tmp_path / "gpt2")
    out.mkdir()
    (out / "tokenizer").write_text("mine")
    rp2_utils.build(out, source="demo", tokenizer=tokenizer)
    [first, *_] = rp2_utils.inspect(out, seq_len=8, items=0).items[0]
    assert (out / "tokenizer").read_text() == "mine"
    assert rp2_utils.show(first["doc_id"], source="demo").text.startswith(first["text"])
    with (tokenizer / "tokenizer.json").open("a") as file:
        file.write(" ")
    with pytest.raises(UsageError, match="has changed since the build"):
        rp2_utils.inspect(out, seq_len=8, items=0)
