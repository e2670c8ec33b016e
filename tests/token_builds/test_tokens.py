"""The ids are those of the `tokenizers` library. Run on both of its interfaces."""

import json
import os
import resource
import shutil

import pytest
import tokenizers

import rp2_utils
from rp2_utils import UsageError
from tests.support import builds, corpora, plain
from tests.support.isolation import ROOT
from tests.support.running import rp2
from tests.support.server import Server
from tools import made_up
from tools.fetch_models import GPT2, T5, XLM_R, folder_of

TAIL = "2023-06/0000/en_tail"  # it has no signals, which are slow to make for a long text
IS_VERSION_1 = hasattr(tokenizers.Tokenizer, "compile")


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


@pytest.mark.slow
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


def gpt2_copy(folder, **model):
    shutil.copytree(folder_of(GPT2), folder)
    definition = json.loads((folder / "tokenizer.json").read_text())
    definition["model"] |= model
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return folder


def test_a_start_token_that_the_files_ask_for_is_warned_of_and_not_added(tmp_path, caplog):
    made_up.write_corpus(source := tmp_path / "in", {corpora.PLAIN: ["a b"]})
    config = {"add_bos_token": True, "bos_token": "<|endoftext|>", "eos_token": "!"}
    (gpt2_copy(folder := tmp_path / "own") / "tokenizer_config.json").write_text(json.dumps(config))
    done = rp2("build", tmp_path / "out", "--source", source, "--tokenizer", folder)
    assert "--bos-token '<|endoftext|>'" in done.stderr
    assert "no start token, and the end token '!'" in done.stdout
    assert by_id(tmp_path / "out") == expected_ids(GPT2, 0, source)

    report = rp2_utils.build(tmp_path / "given", source=source, tokenizer=folder, bos_token="?")
    assert (report.bos_token, report.eos_token) == ("?", "!")
    # The config is only advice once the end token is given.
    (folder / "tokenizer_config.json").write_text("{")
    rp2_utils.build(tmp_path / "damaged", source=source, tokenizer=folder, eos_token="!")
    rp2_utils.build(tmp_path / "t5", source=source, tokenizer=folder_of(T5))
    assert "--bos-token" not in caplog.text
    # Only its tokenizer.json asks for one.
    rp2_utils.build(tmp_path / "xlm", source=source, tokenizer=folder_of(XLM_R))
    assert "--bos-token '<s>'" in caplog.text


def test_documents_with_unknown_or_other_special_ids_are_counted(tmp_path, caplog):
    texts = ["ñ and ñ", "plain", "", "año", "a<pad>b", "a</s>b"]
    made_up.write_corpus(source := tmp_path / "in", {corpora.PLAIN: texts})
    report = rp2_utils.build(tmp_path / "out", source=source, tokenizer=folder_of(T5))
    assert by_id(tmp_path / "out") == expected_ids(T5, 1, source)
    assert report.gaps == {
        "rows_with_unknown_token": 2,
        "rows_with_special_token_inside": 1,
        "rows_with_end_token_inside": 1,
    }
    assert "2 document(s) gives the unknown token" in caplog.text


def test_a_tokenizer_that_cannot_be_used_gets_its_true_cause(tmp_path, caplog):
    made_up.write_corpus(source := tmp_path / "in", {corpora.PLAIN: ["a", "b"]})
    options = {"source": source, "tokenizer": gpt2_copy(tmp_path / "own", dropout=0.1)}
    if IS_VERSION_1:
        with pytest.raises(UsageError, match='Set "dropout" to null'):
            rp2_utils.build(tmp_path / "random", **options)
    else:
        rp2_utils.build(tmp_path / "random", **options)
        assert 'Set "dropout" to null' in caplog.text
    lacks_unknown = {"type": "WordLevel", "vocab": {"a": 0, "!": 1}, "unk_token": "?"}
    for content, cause in (
        ('{"model": {"ty', "Fetch it again"),
        ('{"model": {"type": "New"}}', "another version of tokenizers"),
        (json.dumps({"model": lacks_unknown}), "en_head.json.gz/1: tokenizer|cannot be loaded"),
    ):
        (tmp_path / "own/tokenizer.json").write_text(content)
        with pytest.raises(rp2_utils.Rp2Error, match=cause):
            rp2_utils.build(tmp_path / "out", eos_token="!", **options)


def as_the_hub(method, path):
    def answer(reply):
        reply.headers["x-repo-commit"] = "a" * 40
        if "/gated/" in path:
            reply.status, reply.headers["x-error-code"] = 403, "GatedRepo"
        elif "/denied/" in path:
            reply.status = 403
        elif reply.status == 404:
            reply.headers["x-error-code"] = (
                "EntryNotFound" if "/v1/" in path else "RevisionNotFound"
            )
        if method == "HEAD":
            reply.stop_at, reply.headers["connection"] = 0, "close"

    return answer


def test_a_hub_tokenizer_can_be_pinned_and_a_refusal_gives_its_cause(tmp_path):
    shutil.copytree(folder_of(GPT2), tmp_path / "hub/our/open/resolve/v1")
    with Server(tmp_path / "hub") as hub:
        hub.policy = as_the_hub
        env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache")}
        words = ["build", tmp_path / "out", "--source=demo", "--rows=1", "--format=nanotron"]
        for name, cause in (
            ("our/gated", "is gated. Ask for access"),
            ("our/open@v2", "has no revision v2"),
            ("our/denied", "403"),
        ):
            done = rp2(*words, "--tokenizer", name, env=env)
            assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
        done = rp2(*words, "--tokenizer=our/open@v1", env=env)
    assert done.returncode == 0, done.stderr
    assert builds.manifest(tmp_path / "out")["tokenizer"]["name"] == "our/open@v1"
    assert names_for_nanotron(tmp_path / "out") == {"our/open"}


def names_for_nanotron(dest):
    return {path.read_text().partition("|")[0] for path in dest.glob("*/*.ds.metadata")}


@pytest.mark.parametrize("typed", ["own", "own/tokenizer.json"])
def test_nanotron_is_given_a_name_that_loads_from_anywhere(tmp_path, monkeypatch, typed):
    transformers = pytest.importorskip("transformers")
    monkeypatch.chdir(gpt2_copy(tmp_path / "own").parent)
    rp2_utils.build("out", source="demo", rows=1, tokenizer=typed, format="nanotron")
    monkeypatch.chdir("out")
    [name] = names_for_nanotron(tmp_path / "out")
    assert len(transformers.AutoTokenizer.from_pretrained(name).get_vocab()) == 50257


def test_a_nanotron_build_has_one_name_and_keeps_it_once_finished(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(gpt2_copy(tmp_path / "own").parent)
    options = {"source": "demo", "rows": 9, "format": "nanotron", "file_size": "1kB"}
    (dest := tmp_path / "out").mkdir()
    # A run that wrote every file, and then failed to record them.
    (blocker := dest / ".rp2/build.json").mkdir(parents=True)
    with pytest.raises(rp2_utils.StorageError, match="Is a directory"):
        rp2_utils.build(dest, tokenizer="own", **options)
    assert names_for_nanotron(dest) == {str(tmp_path / "own")}
    blocker.rmdir()
    (dest / "train/00000.ds.metadata").unlink()
    os.rename("own", "moved")
    rp2_utils.build(dest, tokenizer="moved", **options)
    assert names_for_nanotron(dest) == {str(tmp_path / "moved")}

    (dest / "train/00000.ds.metadata").unlink()
    os.rename("moved/tokenizer.json", "moved/other.json")
    os.rename("moved", "again")
    rp2_utils.build(dest, tokenizer="again/other.json", **options)
    assert names_for_nanotron(dest) == {str(tmp_path / "moved")}
    assert rp2_utils.verify(dest, workers=1).ok
    assert "nanotron cannot load" in caplog.text


def test_a_large_document_has_the_same_ids(tmp_path):
    texts = ["small", "è una parola " * (1_200_000 if IS_VERSION_1 else 75_000), "last"]
    made_up.write_corpus(source := tmp_path / "in", {TAIL: texts})
    rp2_utils.build(tmp_path / "out", source=source, tokenizer=folder_of(GPT2), partition="all")
    assert by_id(tmp_path / "out") == expected_ids(GPT2, 50256, source)


@pytest.mark.slow
@pytest.mark.skipif(IS_VERSION_1, reason="it needs too little memory to run out")
def test_running_out_of_memory_names_the_document(tmp_path):
    made_up.write_corpus(tmp_path / "in", {TAIL: ["small", "a." * 4_000_000]})
    words = ["--source", tmp_path / "in", "--tokenizer", folder_of(GPT2), "--partition=all"]
    done = rp2(
        *("build", tmp_path / "out", *words),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (1200 << 20,) * 2),
    )
    assert done.returncode == 1, done.stderr
    assert "en_tail.json.gz/1: memory ran out" in done.stderr
    assert "backtrace" not in done.stderr.lower()


def test_a_nanotron_build_of_the_first_release_gets_its_own_name_back(tmp_path):
    stored = ROOT / "tests/formats/build_v1/nanotron-relative"
    shutil.copytree(stored, dest := tmp_path / "out")
    assert rp2_utils.verify(dest, workers=1).ok
    (dest / "train/00000.ds.metadata").unlink()
    rp2_utils.build(dest, source="demo", rows=1, tokenizer=folder_of(GPT2), format="nanotron")
    assert names_for_nanotron(dest) == {"own/tokenizer.json"}
    assert rp2_utils.verify(dest, workers=1).ok
