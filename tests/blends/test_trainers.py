"""Blends with another tool's files, in Trainer, in Megatron's dataset builder, and for nanotron."""

import json
import os
import re
import shutil
from collections import Counter

import numpy as np
import pytest
import tokenizers
import yaml

import rp2_utils
from rp2_utils import CorruptFileError, TokenDataset, UsageError
from tests.support import builds, clouds, megatron, plain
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
    weights, size = {"main": 0.7, "italian": 0.2, "megatron": 0.1}, 2000
    words = [f"{name}={weight}" for name, weight in weights.items()]
    done = rp2("inspect", *words, "--for", "megatron", "--max-epochs", 3, cwd=made)
    longest = len(TokenDataset({made / name: w for name, w in weights.items()}, 1, max_epochs=3))
    assert f"at most {longest:,} tokens" in done.stderr and done.stdout.count("\n") == 1
    before = plain.files(made)
    built = megatron.datasets(done.stdout, size, size)
    assert plain.files(made) == before, "Megatron wrote its indexes into a part"
    train = {
        name: [*made.glob(f"{name}/train/*.bin"), *made.glob(f"{name}/*.bin")] for name in weights
    }
    expected = [
        [(weights[name], files) for name, files in train.items()],
        [(1, list(made.glob("[mi]*/validation/*.bin")))],
    ]
    assert len(train["main"]) > 2
    for dataset, groups in zip(built, expected, strict=True):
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


def for_megatron(parts, **options):
    return rp2_utils.inspect(parts, trainer="megatron", **options).arguments


@pytest.mark.slow
def test_the_run_that_megatron_is_advised_stays_within_the_epochs(made):
    parts = {made / "main": 3, made / "italian": 1}
    report = rp2_utils.inspect(parts, trainer="megatron", max_epochs=3)
    train, _ = megatron.datasets(report.arguments, size := report.tokens // 32)
    drawn = Counter(train.dataset_index[:size].tolist())
    beyond = [
        drawn[n] - 3 * one.dataset.sequence_lengths.sum() / 32
        for n, one in enumerate(train.datasets)
    ]
    assert -2 < max(beyond) < 1


@pytest.mark.slow
def test_megatrons_full_validation_has_every_held_out_sample_once(made, caplog):
    parts = [made / "main", made / "italian"]
    sizes = sorted(one.stat().st_size // 2 for one in made.glob("[mi]*/validation/*.bin"))
    for seq_len in (32, sizes[0]):
        more = for_megatron(parts, split="validation", seq_len=seq_len)
        _, held_out = megatron.datasets(f"{for_megatron(parts)} {more}", 10, seq_len=seq_len)
        samples = set(map(tuple, megatron.samples(held_out)))
        assert len(held_out) == len(samples) == sum((size - 1) // seq_len for size in sizes) > 0
    assert "Too short for one sample" in caplog.text
    # The list of a single file serves both kinds of evaluation.
    text = for_megatron(made / "italian")
    assert len(megatron.datasets(text, 10, 5000)[1]) >= 5000
    [file] = made.glob("italian/validation/*.bin")
    _, held_out = megatron.datasets(f"{text} --full-validation", 10)
    assert len(held_out) == (file.stat().st_size // 2 - 1) // 32


@pytest.mark.slow
def test_megatron_takes_no_index_of_an_earlier_build_at_the_same_path(corpus, tmp_path):
    for language in ("en", "de"):
        shutil.rmtree(tmp_path / "web", ignore_errors=True)
        rp2_utils.build(tmp_path / "web", source=corpus, tokenizer="bytes", languages=language)
        train, _ = megatron.datasets(for_megatron(tmp_path / "web"), 10)
        tokens = sum(len(row["input_ids"]) for row in builds.rows(tmp_path / "web"))
        assert len(train) == (tokens - 1) // 32


def test_megatrons_cache_changes_with_the_files_and_with_nothing_else(made, tmp_path):
    def cache(parts, **options):
        return megatron.parsed(for_megatron(parts, **options)).data_cache_path

    web, code = tmp_path / "web", shutil.copytree(made / "megatron", tmp_path / "code")
    shutil.copytree(made / "main", web)
    first = cache([web, code])
    assert first.startswith(os.environ["RP2_CACHE"])
    shutil.rmtree(web)
    shutil.copytree(made / "main", web, copy_function=shutil.copy)
    assert first == cache({code: 1, web: 5}) == cache([web, code], split="validation")
    shutil.rmtree(web)
    shutil.copytree(made / "italian", web)
    second = cache([web, code])
    tokenised(code, "megatron", CODE[::-1], GPT2_FILE, ranks=2)
    assert len({first, second, cache([web, code])}) == 3


@pytest.mark.slow
def test_the_limit_of_open_files_that_is_named_is_needed_and_is_enough(made, tmp_path):
    tokenised(tmp_path / "one", "megatron", CODE, GPT2_FILE)
    (many := tmp_path / "many").mkdir()
    code = f"""import resource, sys
sys.path.insert(0, {str(ROOT)!r})
from tests.support import megatron
hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
for text, limit in zip(sys.argv[1::2], sys.argv[2::2]):
    megatron.datasets(text, 2000)  # all ranks but the first find the cache filled, and map it
    resource.setrlimit(resource.RLIMIT_NOFILE, (int(limit), hard))
    try:
        print(len(megatron.samples(megatron.datasets(text, 2000)[0])) >= 2000)
    except Exception as error:
        print((error.__cause__ or error).strerror)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))"""
    done = {}
    for count in (128, 200):
        for number in range(count):
            for file in (tmp_path / "one").iterdir():
                shutil.copy(file, many / f"{number}{file.suffix}")
            with (many / f"{number}.bin").open("r+b") as tokens:  # true copies would be refused
                tokens.write(bytes([number]))
        done[count] = rp2("inspect", many, "--for", "megatron")
        assert done[count].returncode == 0, done[count].stderr
    assert "ulimit" not in done[128].stderr
    [limit] = re.findall(r"`ulimit -n (\d+)`", done[200].stderr)
    runs = (done[128].stdout, 1024, done[200].stdout, limit, done[200].stdout, 1024)
    assert python(code, *runs).splitlines() == ["True", "True", "Too many open files"]


def test_megatron_gets_what_it_needs_for_s3(made, s3):
    clouds.upload(s3.put, made / "italian", "italian")
    given = megatron.parsed(for_megatron([made / "main", "s3://corpus/italian"]))
    assert given.train_data_path[-1] == "s3://corpus/italian/train/00000"
    assert given.no_mmap_bin_files
    assert given.object_storage_cache_path.startswith(given.data_cache_path)
    assert not megatron.parsed(for_megatron(made / "main")).no_mmap_bin_files


def test_nanotron_gets_its_yaml_and_no_length_without_seq_len(made, caplog):
    report = rp2_utils.inspect({made / "es": 99_999, made / "de": 1}, trainer="nanotron")
    assert yaml.safe_load(report.arguments) == {
        "dataset_folder": [f"{made}/es/train", f"{made}/de/train"],
        "dataset_weights": [0.99999, 0.00001],
        "tokenizer_name_or_path": str(folder_of(GPT2)),
    }
    assert "Add --seq-len" in caplog.text and "at most" not in caplog.text


def test_nanotron_is_told_the_tokenizer_of_a_part_on_s3(made, s3):
    for name, folder, tokenizer in (("es", "/train", folder_of(GPT2)), ("nanotron", "", GPT2_FILE)):
        clouds.upload(s3.put, made / name, f"for/{name}")
        report = rp2_utils.inspect(f"s3://corpus/for/{name}", trainer="nanotron")
        assert yaml.safe_load(report.arguments) == {
            "dataset_folder": [f"s3://corpus/for/{name}{folder}"],
            "dataset_weights": [1.0],
            "token_size_in_bytes": 2,
            "tokenizer_name": str(tokenizer),
            "vocab_size": 50_257,
            "tokenizer_name_or_path": str(tokenizer),
        }


@pytest.mark.slow
@pytest.mark.parametrize("seq_len", [7, 64, 500])
def test_the_run_that_nanotron_is_advised_fits_and_a_longer_one_does_not(
    made, corpus, tmp_path, caplog, seq_len
):
    from datatrove.utils.dataset import DatatroveFolderDataset

    options = {"source": corpus, "tokenizer": folder_of(GPT2), "format": "nanotron"}
    rp2_utils.build(
        tmp_path / "it", languages="it", file_size="6kB", copies="word_count=0:3", **options
    )
    names = [tmp_path / "it", made / "es", made / "de"]
    for parts in (names[0], names, dict(zip(names, (80, 15, 5), strict=True))):
        report = rp2_utils.inspect(parts, trainer="nanotron", seq_len=seq_len)
        assert f"at most {report.length:,} samples, or {report.tokens:,} tokens" in caplog.text
        given = yaml.safe_load(report.arguments)
        folders = [DatatroveFolderDataset(one, seq_len, "*.ds") for one in given["dataset_folder"]]
        weights = given["dataset_weights"]
        order = megatron.blend_order(weights, report.length + 2 * round(1 / min(weights)))
        for part, number in order[: report.length]:
            assert len(folders[part][number]["input_ids"]) == seq_len + 1
        with pytest.raises(IndexError):
            [folders[part][number] for part, number in order[report.length :]]


def test_a_run_that_nanotron_could_not_finish_is_refused(made):
    def inspect(**options):
        return rp2_utils.inspect(made / "es", trainer="nanotron", **options)

    size = (made / "es/train/00000.ds").stat().st_size // 2
    most = size // 9 * 8
    assert inspect(seq_len=8).tokens == inspect(seq_len=8, tokens=most).tokens == most
    assert inspect(seq_len=8, max_epochs=0.5).length == size // 9 // 2
    for options, message in [
        ({"max_epochs": 3}, "IndexError.*--copies"),
        ({"seq_len": 8, "tokens": most + 8}, f"at most {most:,} tokens.*--copies"),
        ({"seq_len": size}, "gives nanotron no sample"),
    ]:
        with pytest.raises(UsageError, match=message):
            inspect(**options)


def test_what_a_trainer_could_not_read_is_refused(made, gcs):
    for name in ("italian", "es"):
        clouds.upload(gcs.put, made / name, name)
    for parts, trainer, message in [
        ([made / "es", made / "nanotron"], "nanotron", "name the tokenizer differently"),
        ([made / "main", made / "es"], "megatron", "es is in the nanotron format"),
        ([made / "main", made / "es"], "nanotron", "main is in the megatron format"),
        (min(made.glob("nanotron/*.ds")), "nanotron", "would also read .*/nanotron/00001"),
        ("gs://corpus/italian", "megatron", "is on gs://.* mount the bucket"),
        ("gs://corpus/es", "nanotron", "is on gs://.* mount the bucket"),
    ]:
        with pytest.raises(UsageError, match=message):
            rp2_utils.inspect(parts, trainer=trainer, anonymous=True)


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
