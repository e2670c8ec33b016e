"""The ids are those of the `tokenizers` library. Run on both of its interfaces."""

import hashlib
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
from tests.support.server import Server, as_the_hub
from tests.support.stored import as_manifest_version_1
from tools import made_up
from tools.fetch_models import CHAT, CLASSIFIER, GPT2, T5, XLM_R, folder_of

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
    options["bos_token"] = "none"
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
    options = {"source": tmp_path / "in", "tokenizer": folder_of(name), "bos_token": "none"}
    report = rp2_utils.build(tmp_path / "out", **options)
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


def with_config(name, folder, **fields):
    """A copy of a real tokenizer, with other fields in its tokenizer_config.json."""
    path = shutil.copytree(folder_of(name), folder, dirs_exist_ok=True) / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return folder


@pytest.fixture
def source(tmp_path):
    texts = ["The mill still turns on windy days, although it grinds nothing. " * 9, "a b"]
    made_up.write_corpus(tmp_path / "in", {corpora.PLAIN: texts})
    return tmp_path / "in"


def test_a_chat_models_end_token_is_refused_until_one_is_given(source, host, tmp_path, out):
    done = rp2("build", out, "--source", host.url, "--tokenizer", folder_of(CHAT), "--quiet")
    assert (done.returncode, out.exists(), host.log) == (2, False, [])
    assert "most likely --eos-token '<|endoftext|>'" in done.stderr
    for token, number in (("<|endoftext|>", 0), ("<|im_end|>", 2)):
        dest = tmp_path / str(number)
        rp2_utils.build(dest, source=source, tokenizer=folder_of(CHAT), eos_token=token)
        assert by_id(dest) == expected_ids(CHAT, number, source)
    with pytest.raises(UsageError, match="eos_token cannot be none"):
        rp2_utils.build(out, source=source, tokenizer=folder_of(GPT2), eos_token="none")


def test_a_base_model_with_a_chat_template_needs_no_flag(source, tmp_path, out):
    template = "{{ messages[0].content + eos_token }}"
    base = with_config(CHAT, tmp_path / "base", eos_token="<|endoftext|>", chat_template=template)
    rp2_utils.build(out, source=source, tokenizer=base)
    assert by_id(out) == expected_ids(CHAT, 0, source)


def test_the_end_of_a_turn_is_known_by_its_name_or_by_the_chat_template(source, tmp_path, out):
    for number, (fields, in_own_file) in enumerate(
        [
            ({"eos_token": None, "chat_template": None}, None),  # config.json has its id
            ({"eos_token": "<file_sep>", "chat_template": "{{ text }}<file_sep>"}, None),
            ({"eos_token": "<file_sep>", "chat_template": None}, "{{ text + eos_token }}"),
        ]
    ):
        folder = with_config(CHAT, tmp_path / str(number), **fields)
        if in_own_file:
            (folder / "chat_template.jinja").write_text(in_own_file)
        with pytest.raises(UsageError, match="ends a turn of a chat"):
            rp2_utils.build(out, source=source, tokenizer=folder)
    (folder / "chat_template.jinja").unlink()
    assert rp2_utils.build(out, source=source, tokenizer=folder).eos_token == "<file_sep>"


def test_a_start_token_that_the_files_ask_for_must_be_named_or_declined(source, tmp_path, out):
    folder = with_config(GPT2, tmp_path / "own", add_bos_token=True, bos_token={"content": "!"})
    done = rp2("build", out, "--source", source, "--tokenizer", folder, "--quiet")
    assert (done.returncode, out.exists()) == (2, False)
    assert "--bos-token '!'" in done.stderr and "--bos-token none" in done.stderr
    expected = expected_ids(GPT2, 50256, source)
    for given, start in (("!", [0]), ("None", [])):
        dest = tmp_path / str(len(start))
        report = rp2_utils.build(dest, source=source, tokenizer=folder, bos_token=given)
        assert by_id(dest) == {key: [*start, *ids] for key, ids in expected.items()}
        assert report.bos_token == (given if start else None)

    # With a damaged config, it is not known whether the files ask for one.
    (folder / "tokenizer_config.json").write_text("{")
    with pytest.raises(UsageError, match=r"tokenizer_config\.json cannot be read.*--bos-token"):
        rp2_utils.build(out, source=source, tokenizer=folder, eos_token="!")
    rp2_utils.build(out, source=source, tokenizer=folder, eos_token="!", bos_token="none")


def test_a_start_token_in_the_post_processor_counts_whatever_the_config_says(source, tmp_path, out):
    folder = with_config(CLASSIFIER, tmp_path / "bert", add_bos_token=False)
    with pytest.raises(UsageError, match=r"--bos-token '\[CLS\]'"):
        rp2_utils.build(out, source=source, tokenizer=folder, eos_token="[SEP]")


def test_an_earlier_build_is_intact_or_is_told_how_to_continue(source, tmp_path, out, caplog):
    """An earlier release chose these tokens by default, and wrote the same files."""
    folder = with_config(CHAT, tmp_path / "own", add_bos_token=True)
    options = {"source": source, "tokenizer": folder}
    chosen = {"eos_token": "<|im_end|>", "bos_token": "none"}
    with pytest.raises(UsageError, match="too few"):
        rp2_utils.build(out, tokens="1M", **options, **chosen)
    with pytest.raises(UsageError, match=r"ends a turn.*ask for a start token") as refusal:
        rp2_utils.build(out, **options)
    assert "continues with --eos-token '<|im_end|>' --bos-token none." in str(refusal.value)
    report, whole = rp2_utils.build(out, **options, **chosen), plain.files(out)
    (out / "train/00000.bin").unlink()
    assert rp2_utils.build(out, **options) == report == rp2_utils.build(out, **options, **chosen)
    assert plain.files(out) == whole and "finished and intact" in caplog.text


def test_dropout_is_off_in_the_ids_and_in_the_builds_copy(source, tmp_path, out):
    folder = gpt2_copy(tmp_path / "own", dropout=0.5)
    report = rp2_utils.build(out, source=source, tokenizer=folder)
    assert by_id(out) == expected_ids(GPT2, 50256, source)
    assert json.loads((out / "tokenizer/tokenizer.json").read_text())["model"]["dropout"] is None
    # Work with random ids is known by the file's own SHA-256, and so is never reused.
    assert builds.manifest(out)["settings"]["tokenizer"] != sha256_of(folder / "tokenizer.json")
    assert rp2_utils.build(out, source=source, tokenizer=folder) == report


def sha256_of(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_a_finished_build_that_had_dropout_is_intact_and_decodes(source, tmp_path, out):
    definition = gpt2_copy(tmp_path / "own", dropout=0.5) / "tokenizer.json"
    report = rp2_utils.build(out, source=source, tokenizer=definition.parent)
    as_manifest_version_1(out)  # an earlier release recorded and copied the file as it is
    copy = out / "tokenizer/tokenizer.json"
    manifest = (out / "manifest.json").read_text().replace(sha256_of(copy), sha256_of(definition))
    sizes = (f'"bytes": {path.stat().st_size}' for path in (copy, definition))
    (out / "manifest.json").write_text(manifest.replace(*sizes))
    copy.unlink()
    assert rp2_utils.build(out, source=source, tokenizer=definition.parent) == report
    assert copy.read_bytes() == definition.read_bytes()
    [first] = rp2_utils.inspect(out, seq_len=1, items=0).items[0]
    assert first["text"] in ("The", "a")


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


def test_a_tokenizer_that_cannot_be_used_gets_its_true_cause(tmp_path):
    made_up.write_corpus(source := tmp_path / "in", {corpora.PLAIN: ["a", "b"]})
    options = {"source": source, "tokenizer": gpt2_copy(tmp_path / "own")}
    lacks_unknown = {"type": "WordLevel", "vocab": {"a": 0, "!": 1}, "unk_token": "?"}
    for content, cause in (
        ('{"model": {"ty', "Fetch it again"),
        ('{"model": {"type": "New"}}', "another version of tokenizers"),
        (json.dumps({"model": lacks_unknown}), "en_head.json.gz/1: tokenizer|cannot be loaded"),
    ):
        (tmp_path / "own/tokenizer.json").write_text(content)
        with pytest.raises(rp2_utils.Rp2Error, match=cause):
            rp2_utils.build(tmp_path / "out", eos_token="!", **options)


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
    rp2_utils.build(tmp_path / "new", tokenizer="again/other.json", **options)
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
