"""The ids are those of the `tokenizers` library. Run on both of its interfaces."""

import json
import os
import shutil

import pytest
import tokenizers

import rp2_utils
from rp2_utils import UsageError
from tests.support import builds, corpora, plain
from tests.support.running import rp2
from tools import made_up
from tools.fetch_models import GPT2, XLM_R, folder_of


def library_ids(name, texts):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder_of(name) / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):
        how = {"add_special_tokens": False, "encode_special_tokens": True}
        return [one.ids for one in tokenizer.compile().encode_batch(texts, **how)]
    tokenizer.encode_special_tokens = True
    return [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]


def expected_ids(name, end, root):
    rows = plain.rows(root)
    found = library_ids(name, [row["raw_content"] for row in rows])
    return {row["doc_id"]: [*ids, end] for row, ids in zip(rows, found, strict=True)}


def by_id(dest):
    return {row["doc_id"]: row["input_ids"] for row in builds.rows(dest)}


@pytest.mark.parametrize("kind", ["megatron", "nanotron", "parquet", "jsonl"])
def test_every_format_has_the_librarys_ids_and_one_end_token(corpus, tmp_path, kind):
    options = {
        "tokenizer": folder_of(GPT2),
        "format": kind,
        "partition": "all",
        "file_size": "20kB",
    }
    report = rp2_utils.build(tmp_path, source=corpus, **options)
    assert by_id(tmp_path) == expected_ids(GPT2, 50256, corpus)
    assert sum(report.tokens["train"].values()) == sum(map(len, by_id(tmp_path).values()))
    assert rp2_utils.verify(tmp_path, workers=1).files_intact == report.files > 3


@pytest.mark.parametrize(("name", "end", "width"), [(GPT2, 50256, 2), (XLM_R, 2, 4)])
def test_the_trainers_own_readers_read_a_build(corpus, tmp_path, name, end, width):
    indexed = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    from datatrove.utils.dataset import DatatroveFolderDataset

    options = {"source": corpus, "tokenizer": folder_of(name), "partition": "all"}
    expected = expected_ids(name, end, corpus)
    rp2_utils.build(tmp_path / "m", file_size="40kB", **options)
    prefixes = sorted(path.with_suffix("") for path in tmp_path.glob("m/train/*.bin"))
    files = [indexed.IndexedDataset(str(prefix)) for prefix in prefixes]
    found = [file[n].tolist() for file in files for n in range(len(file))]
    assert found == [expected[doc_id] for doc_id in builds.ids(tmp_path / "m")]
    assert files[0].document_indices.tolist() == list(range(len(files[0]) + 1))

    rp2_utils.build(tmp_path / "n", format="nanotron", **options)
    documents = [expected[doc_id] for doc_id in builds.ids(tmp_path / "n")]
    tokens = [token for document in documents for token in document]
    folder = str(tmp_path / "n/train")
    [window] = [
        DatatroveFolderDataset(folder, len(tokens) - 1, token_size=width, return_positions=True)[0]
    ]
    assert window["input_ids"].tolist() == tokens
    assert window["positions"].tolist() == [n for one in documents for n in range(len(one))]
    lines = (tmp_path / "n/train/00000.ds.metadata").read_text().splitlines()
    assert lines[:2] == [f"{folder_of(name)}|{width}", str(len(tokens))]


@pytest.mark.parametrize(
    ("name", "text", "inside"), [(GPT2, "<|endoftext|>", 0), (XLM_R, "</s>", 1)]
)
def test_text_that_spells_the_end_token_stays_text_or_is_counted(tmp_path, name, text, inside):
    made_up.write_corpus(tmp_path / "in", {corpora.PLAIN: [f"a{text}b", "other"]})
    report = rp2_utils.build(tmp_path / "out", source=tmp_path / "in", tokenizer=folder_of(name))
    end = builds.manifest(tmp_path / "out")["tokenizer"]["eos_token_id"]
    assert by_id(tmp_path / "out") == expected_ids(name, end, tmp_path / "in")
    assert sum(ids.count(end) for ids in by_id(tmp_path / "out").values()) == 2 + inside
    assert report.gaps.get("rows_with_end_token_inside", 0) == inside


def test_a_hub_name_is_read_from_the_hubs_cache(tmp_path):
    words = ["build", tmp_path, "--source=demo", "--tokenizer", GPT2, "--eos-token=<|endoftext|>"]
    assert rp2(*words, env=os.environ | {"HF_HUB_OFFLINE": "1"}).returncode == 0
    assert builds.manifest(tmp_path)["tokenizer"]["vocabulary_size"] == 50257
    done = rp2(*words[:3], "--tokenizer=no/such", env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert (done.returncode, "Check the name" in done.stderr) == (2, True)


def test_the_end_token_is_never_guessed_and_truncation_is_off(corpus, host, tmp_path):
    definition = json.loads((folder_of(GPT2) / "tokenizer.json").read_text())
    definition["truncation"] = {"max_length": 4, "strategy": "LongestFirst", "stride": 0}
    (file := tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    options = {"source": host.url, "tokenizer": file, **corpora.ONLY_PLAIN}
    for config, given in (({}, None), ({"eos_token_id": [1, 2]}, None), ({}, "<nope>")):
        (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(UsageError, match="--eos-token"):
            rp2_utils.build(tmp_path / "out", eos_token=given, **options)
    assert not host.log
    shutil.copy(folder_of(GPT2) / "config.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "!"}}')
    rp2_utils.build(tmp_path / "out", bos_token="<|endoftext|>", **options)
    expected = expected_ids(GPT2, 0, corpus)
    assert [ids == [50256, *expected[key]] for key, ids in by_id(tmp_path / "out").items()] == [
        True
    ] * 23
