"""Blends with another tool's files, in Trainer, in Megatron's dataset builder, and for nanotron."""

import argparse
import json
import os
import shlex
import shutil
from collections import Counter

import numpy as np
import pytest
import tokenizers
import yaml

import rp2_utils
from rp2_utils import CorruptFileError, TokenDataset, UsageError
from tests.support import builds, clouds
from tests.support.isolation import ROOT
from tests.support.other_tools import tokenised
from tests.support.running import python, rp2
from tools.fetch_models import GPT2, T5, folder_of

CODE = [f"def add_{n}(x):\n    return x + {n}\n" * (1 + n % 4) for n in range(120)]
GPT2_FILE = folder_of(GPT2) / "tokenizer.json"


@pytest.fixture(scope="module")
def made(corpus, tmp_path_factory):
    root = tmp_path_factory.mktemp("it's here")  # a path that a shell must be given in quotes
    options = {"source": corpus, "tokenizer": folder_of(GPT2), "validation": 0.2}
    rp2_utils.build(root / "main", languages="en", file_size="12kB", **options)
    rp2_utils.build(root / "italian", languages="it", tokens=1000, **options)
    for name in ("es", "de"):
        rp2_utils.build(root / name, languages=name, format="nanotron", **options)
    for kind in ("megatron", "nanotron"):
        tokenised(root / kind, kind, CODE, GPT2_FILE, ranks=2)
    return root


@pytest.mark.parametrize(
    "name", ["megatron/00000_tokens", "megatron/00000_tokens.bin", "megatron", "nanotron"]
)
def test_another_tools_files_give_their_tokens_and_documents(made, s3, name):
    tokenizer = tokenizers.Tokenizer.from_file(str(GPT2_FILE))
    texts = CODE[::2] + ([] if "/" in name else CODE[1::2])
    documents = [[*tokenizer.encode(text).ids, 50256] for text in texts]
    clouds.upload(s3.put, made / name.partition("/")[0], f"code/{name.partition('/')[0]}")
    for part in (made / name, f"s3://corpus/code/{name}"):
        whole = TokenDataset(part, sum(map(len, documents)), reset_positions=True)
        assert whole[0]["input_ids"].tolist() == [token for one in documents for token in one]
        assert whole[0]["position_ids"].tolist() == [
            n for one in documents for n in range(len(one))
        ]
        first = {
            "part": str(part),
            "doc_id": None,
            "url": None,
            "start": 0,
            "stop": len(documents[0]),
        }
        assert whole.documents(0)[0] == first
    blend = {made / "main": 1, made / name: 99}
    assert rp2_utils.inspect(blend, seq_len=5, items=0).items[0][0]["text"] in "".join(texts)


@pytest.mark.slow
def test_megatrons_own_files_of_sentences_are_read_by_document(tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(str(tmp_path / "text.bin"), np.int32)
    for tokens, lengths in (([5, 6, 70_000, 0], [1, 3]), ([], [0]), ([8, 9, 0], [1, 1, 1])):
        builder.add_document(tokens, lengths)
    builder.finalize(str(tmp_path / "text.idx"))
    item = TokenDataset(tmp_path / "text", 7, reset_positions=True)[0]
    assert item["input_ids"].tolist() == [5, 6, 70_000, 0, 8, 9, 0]
    assert item["position_ids"].tolist() == [0, 1, 2, 3, 0, 1, 2]


def test_parts_that_do_not_share_a_tokenizer_are_refused(made, tmp_path):
    rp2_utils.build(tmp_path / "bytes", source="demo", tokenizer="bytes")
    tokenised(tmp_path / "t5", "megatron", CODE, folder_of(T5) / "tokenizer.json", "</s>")
    tokenised(tmp_path / "endless", "nanotron", CODE, GPT2_FILE, None)
    for parts, message in [
        ([made / "main", tmp_path / "bytes"], "different tokenizers"),
        ([tmp_path / "bytes", made / "megatron"], "has the id 50,256, .* has only 257"),
        ([made / "main", tmp_path / "t5"], "end in id 50256, .* most often in 1,"),
        ([made / "nanotron", tmp_path / "endless"], "or no end token"),
    ]:
        with pytest.raises(UsageError, match=message):
            TokenDataset(parts, 8)


@pytest.mark.parametrize(("kind", "index"), [("megatron", ".idx"), ("nanotron", ".index")])
def test_another_tools_file_that_is_cut_or_lacks_its_index_is_refused(made, tmp_path, kind, index):
    for path in (copy := shutil.copytree(made / kind, tmp_path / kind)).glob("00000*"):
        if path.suffix in (".bin", ".ds", index):
            data = path.read_bytes()
            for size in (len(data) - 8, len(data) // 2 + 1):
                os.truncate(path, size)
                with pytest.raises(CorruptFileError, match=f"no {kind} index of"):
                    TokenDataset(copy, 8)
            path.write_bytes(data)
    tokens = next(path for path in copy.glob("00001*") if path.suffix in (".bin", ".ds"))
    with pytest.raises(UsageError, match="hold the same tokens"):
        TokenDataset([copy, tokens], 8)
    for lose in (lambda: os.truncate(tokens, 0), tokens.unlink):
        lose()
        with pytest.raises(UsageError, match="is absent or empty"):
            TokenDataset(copy, 8)
    next(copy.glob(f"00000*{index}")).unlink()
    with pytest.raises(UsageError, match="Put its index there"):
        TokenDataset(copy, 8)


@pytest.mark.slow
def test_trainer_stops_and_resumes_on_a_blend_to_the_same_weights(made, s3, tmp_path):
    from safetensors.numpy import load_file

    clouds.upload(s3.put, made / "main", "main")
    parts = ["s3://corpus/main=50", f"{made}/italian=25", f"{made}/megatron/00000_tokens=25"]
    code = f"""import runpy, sys
main = runpy.run_path({str(ROOT / "examples/train_tokens.py")!r})["main"]
for words in ("calm", "stopped --stop-after 2", "stopped"):
    main([*sys.argv[1:], *words.split(), "--steps", "4", "--max-epochs", "3"])"""
    s3.server.reset()
    assert python(code, *parts, cwd=tmp_path).count("'loss'") == 8
    calm, stopped = (
        load_file(tmp_path / f"{one}/checkpoint-4/model.safetensors") for one in ("calm", "stopped")
    )
    assert all(np.array_equal(calm[name], stopped[name]) for name in calm)
    # It takes the items in order, which is what lets a user go from a step to its items.
    ranges = [one.headers.get("range") for one in s3.server.requests("train/00000.bin")]
    ranges = [one for one in ranges if one and one != "bytes=0-0"]
    assert ranges[:16] == [f"bytes={128 * n}-{128 * n + 127}" for n in range(16)]


@pytest.mark.slow
def test_megatrons_builder_draws_from_every_file_in_the_right_shares(made):
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import get_blend_from_list
    from megatron.core.tokenizers import MegatronTokenizer

    weights, size = {"main": 0.7, "italian": 0.2, "megatron": 0.1}, 2000
    words = [f"{name}={weight}" for name, weight in weights.items()]
    done = rp2("inspect", *words, "--for", "megatron", "--max-epochs", 3, cwd=made)
    longest = len(TokenDataset({made / name: w for name, w in weights.items()}, 1, max_epochs=3))
    assert f"at most {longest:,} tokens" in done.stderr and done.stdout.count("\n") == 1
    parser = argparse.ArgumentParser()
    for option in ("--train-data-path", "--valid-data-path"):
        parser.add_argument(option, nargs="*")
    given = vars(parser.parse_args(shlex.split(done.stdout))).values()
    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=32,
        blend_per_split=[*map(get_blend_from_list, given), None],
        tokenizer=MegatronTokenizer.from_pretrained(
            metadata_path={"library": "null"}, vocab_size=50257
        ),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    builder = BlendedMegatronDatasetBuilder(GPTDataset, [size, size, 0], lambda: True, config)
    train = {
        name: [*made.glob(f"{name}/train/*.bin"), *made.glob(f"{name}/*.bin")] for name in weights
    }
    expected = [
        [(weights[name], files) for name, files in train.items()],
        [(1, list(made.glob("[mi]*/validation/*.bin")))],
    ]
    assert len(train["main"]) > 2
    for dataset, groups in zip(builder.build(), expected, strict=False):
        drawn = Counter(
            dataset.datasets[dataset[n]["dataset_id"]].dataset_path for n in range(size)
        )
        shares = {
            str(file.with_suffix("")): weight
            * file.stat().st_size
            / sum(one.stat().st_size for one in files)
            for weight, files in groups
            for file in files
        }
        assert drawn == pytest.approx({name: share * size for name, share in shares.items()}, abs=2)


def test_nanotron_gets_its_yaml_and_a_word_on_what_it_would_never_read(made, caplog):
    report = rp2_utils.inspect({made / "es": 99_999, made / "de": 1}, trainer="nanotron")
    assert yaml.safe_load(report.arguments) == {
        "dataset_folder": [f"{made}/es/train", f"{made}/de/train"],
        "dataset_weights": [0.99999, 0.00001],
        "tokenizer_name_or_path": str(folder_of(GPT2)),
    }
    size = sum(len(row["input_ids"]) for row in builds.rows(made / "de"))
    assert f"never read {size - 1:,} tokens (100.0%) of {made}/de" in caplog.text


def test_what_a_trainer_could_not_read_is_refused(made, s3):
    clouds.upload(s3.put, made / "italian", "italian")
    for parts, trainer, message in [
        ([made / "es", made / "nanotron"], "nanotron", "name the tokenizer differently"),
        ([made / "main", made / "es"], "megatron", "es is in the nanotron format"),
        ([made / "main", made / "es"], "nanotron", "main is in the megatron format"),
        ("s3://corpus/italian", "megatron", "in a bucket"),
    ]:
        with pytest.raises(UsageError, match=message):
            rp2_utils.inspect(parts, trainer=trainer)


def test_megatron_is_not_given_a_validation_split_that_it_may_train_on(tmp_path):
    for name, share in (("en", 0.3), ("it", 0)):
        options = {"source": "demo", "tokenizer": "bytes", "languages": name, "validation": share}
        rp2_utils.build(tmp_path / name, **options)
    done = rp2("inspect", "en", "it", "--for=megatron", "--json", cwd=tmp_path)
    assert "--valid-data-path" not in json.loads(done.stdout)["arguments"]
    assert "may train on its validation split" in done.stderr


def test_a_folder_with_more_tokens_in_its_subfolders_is_refused(made, s3, tmp_path):
    copy = shutil.copytree(made / "nanotron", tmp_path / "code")
    (copy / "model").mkdir()
    (copy / "model/weights.bin").write_bytes(b"no tokens, since it has no index")
    assert len(TokenDataset(copy, 8)) == len(TokenDataset(made / "nanotron", 8))
    shutil.copytree(made / "nanotron", copy / "more/python")
    clouds.upload(s3.put, copy, "nested")
    for part in (copy, "s3://corpus/nested"):
        with pytest.raises(UsageError, match="in subfolders, such as more/python/"):
            TokenDataset(part, 8)


def test_another_name_for_the_tokenizer_is_warned_of(made, caplog):
    TokenDataset([made / "es", made / "nanotron"], 8)
    assert "name their tokenizer differently" in caplog.text
