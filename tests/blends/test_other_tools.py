"""Parts that Megatron's and datatrove's own writers made: their order, repeats and loss masks."""

import os
import random
import shutil
from collections import Counter

import numpy as np
import pytest
import tokenizers

import rp2_utils
from rp2_utils import CorruptFileError, TokenDataset, UsageError
from tests.support import clouds
from tests.support.other_tools import tokenised
from tools.fetch_models import GPT2, folder_of

GPT2_FILE, END = folder_of(GPT2) / "tokenizer.json", 256


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    dest = tmp_path_factory.mktemp("built")
    rp2_utils.build(dest, source="demo", tokenizer="bytes")
    return dest


def written(prefix, documents=(), merge_of=()):
    """A pair of files from Megatron's own writer."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    prefix.parent.mkdir(exist_ok=True)
    builder = IndexedDatasetBuilder(f"{prefix}.bin", np.uint16)
    for ids in documents:
        builder.add_document([*ids, END], [len(ids) + 1])
    for piece in merge_of:
        builder.add_index(str(piece))
    builder.finalize(f"{prefix}.idx")
    return prefix


def documents(seed, count, length=None):
    rng = random.Random(seed)
    return [list(rng.randbytes(length or rng.randint(5, 60))) for _ in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize(("pieces", "count"), [(1, 9), (2, 9), (12, 9), (12, 400)])
def test_pieces_beside_their_merge_are_refused_with_the_prefix(tmp_path, s3, pieces, count):
    """The names are those of `preprocess_data.py --partitions`."""
    folder = tmp_path / "code"
    parts = [
        written(folder / f"code_{n}_text_document", documents(n, count)) for n in range(pieces)
    ]
    size = len(TokenDataset(folder, 1))
    merged = written(folder / "code_text_document", merge_of=parts)
    clouds.upload(s3.put, folder, f"code-{pieces}-{count}")
    for part in (folder, f"s3://corpus/code-{pieces}-{count}"):
        with pytest.raises(UsageError, match=f"twice.* Give the prefix {part}/code_(0_)?text_doc"):
            TokenDataset(part, 1)
    assert len(TokenDataset(merged, 1)) == size
    with pytest.raises(UsageError, match="hold the same tokens"):
        TokenDataset([merged, *parts], 1)


@pytest.mark.slow
def test_pieces_of_any_names_are_known_and_the_cure_loses_no_other_file(tmp_path):
    parts = [written(tmp_path / name, documents(name, 900)) for name in ("wiki", "books")]
    written(tmp_path / "merged", merge_of=parts)
    with pytest.raises(UsageError, match=f"Give the prefix {tmp_path}/merged "):
        TokenDataset(tmp_path, 8)
    for suffix in (".bin", ".idx"):
        (tmp_path / f"wiki{suffix}").rename(tmp_path / f"c_0{suffix}")
        (tmp_path / f"books{suffix}").rename(tmp_path / f"c_1{suffix}")
    written(tmp_path / "other", documents("other", 9))
    with pytest.raises(UsageError, match=r"their merge\. Move one of the two"):
        TokenDataset(tmp_path, 8)


@pytest.mark.slow
@pytest.mark.parametrize("count", [20, 4000])
def test_datatroves_shuffled_merge_is_known_for_its_pieces(tmp_path, count, caplog):
    from datatrove.pipeline.tokens import DocumentTokenizerMerger

    texts = [f"def add_{n}(x):\n    return x + {n}\n" * (1 + n % 7) for n in range(count)]
    pieces, merged = tokenised(tmp_path / "pieces", "nanotron", texts, GPT2_FILE, ranks=3), "merged"
    DocumentTokenizerMerger(str(pieces), str(tmp_path / merged), "code", seed=1).run(None)
    with pytest.raises(UsageError, match="hold the same tokens"):
        TokenDataset([pieces, tmp_path / merged], 8)
    rp2_utils.inspect(pieces, trainer="nanotron")
    assert "a share of it takes only the first" in caplog.text
    shutil.copytree(tmp_path / merged, pieces, dirs_exist_ok=True)
    with pytest.raises(UsageError, match=f"Give the prefix {pieces}/000_code "):
        TokenDataset(pieces, 8)


@pytest.mark.slow
def test_a_shuffled_merge_is_known_though_the_first_piece_is_tiny(tmp_path):
    tiny, large = documents(0, 2), documents(1, 4000)
    written(tmp_path / "pieces/a_0", tiny)
    written(tmp_path / "pieces/a_1", large)
    merged = written(tmp_path / "merged", random.Random(0).sample(tiny + large, 4002))
    with pytest.raises(UsageError, match="hold the same tokens"):
        TokenDataset([tmp_path / "pieces", merged], 8)


@pytest.mark.slow
@pytest.mark.parametrize("count", [5, 700])
def test_other_documents_of_the_same_sizes_are_no_repeats(tmp_path, count):
    for seed, name in enumerate(["web_0", "web_1", "code_0", "code_1"]):
        written(tmp_path / "packed" / name, [*documents(seed, count, length=63), [seed]])
    assert len(TokenDataset(tmp_path / "packed", 1)) == 4 * (64 * count + 2)
    for name, shift in (("a", 0), ("b", 1)):
        shifted = [[(one + shift) % 256 for one in ids] for ids in documents(0, 2 * count)]
        written(tmp_path / "uneven" / name, shifted)
    assert len(TokenDataset(tmp_path / "uneven", 1)) == 2 * sum(len(ids) + 1 for ids in shifted)


@pytest.mark.parametrize("make", [shutil.copy, os.link, os.symlink])
def test_a_part_that_is_given_under_two_paths_is_refused(built, tmp_path, s3, make):
    first = shutil.copytree(built / "train", tmp_path / "first")
    second = shutil.copytree(first, tmp_path / "second", copy_function=make)
    clouds.upload(s3.put, first, "first")
    for parts in ([first, second], [built, second], [second / "00000", "s3://corpus/first"]):
        with pytest.raises(UsageError, match="hold the same tokens"):
            TokenDataset(parts, 8)


@pytest.mark.slow
def test_a_share_of_another_tools_part_is_drawn_from_all_its_files(built, tmp_path):
    for number in range(4):
        written(tmp_path / f"code_{number}", [[number, *ids] for ids in documents(number, 400, 6)])

    def drawn(parts, **options):
        blend = TokenDataset(parts, 8, **options)
        mine = (n for n in range(len(blend)) if blend.documents(n)[0]["part"] == str(tmp_path))
        return [tuple(blend[n]["input_ids"].tolist()) for n in mine]

    stored, weights = drawn(tmp_path), {built: 1, tmp_path: 1}
    assert [ids[0] for ids in stored] == sorted(list(range(4)) * 400)
    share = drawn(weights, tokens=8 * 400)
    assert all(35 < count < 65 for count in Counter(ids[0] for ids in share).values())
    assert share == drawn(weights)[:200] != drawn(weights, tokens=8 * 400, seed=1)
    assert sorted(drawn([built, tmp_path])) == sorted(stored)


@pytest.fixture
def masked(tmp_path):
    """Two files whose documents have no loss on their prompts, and the labels of all tokens."""
    from datatrove.data import Document
    from datatrove.pipeline.tokens import DocumentTokenizer

    tokenizer, labels = tokenizers.Tokenizer.from_file(str(GPT2_FILE)), []
    for rank in range(2):
        pairs = [(f"What is {rank} and {n}?", f" It is {rank + n}.") for n in range(9)]
        how = {"save_loss_metadata": True, "shuffle_documents": False, "eos_token": "<|endoftext|>"}
        step = DocumentTokenizer(str(tmp_path), str(GPT2_FILE), **how)
        ranges = ({"no_loss_ranges": [(0, len(prompt))]} for prompt, _ in pairs)
        step.run(map(Document, map("".join, pairs), "123456789", [[]] * 9, ranges), rank, 2)
        for prompt, answer in pairs:
            labels += [
                *[-100] * len(tokenizer.encode(prompt)),
                *tokenizer.encode(answer).ids,
                50256,
            ]
    return tmp_path, labels


def test_datatroves_loss_masks_are_applied_to_the_labels(masked, s3):
    folder, labels = masked
    clouds.upload(s3.put, folder, "masked")
    for part, files in ((folder, 2), ("s3://corpus/masked", 2), (min(folder.glob("*.ds")), 1)):
        items = list(TokenDataset(part, 7))
        found = np.concatenate([item["labels"] for item in items]).tolist()
        assert found == labels[: len(labels) * files // 2 // 7 * 7]
        assert min(item["input_ids"].min() for item in items) >= 0


def test_loss_masks_that_would_be_ignored_or_do_not_fit_are_refused(masked):
    folder, mask = masked[0], max(masked[0].glob("*.loss"))
    with pytest.raises(UsageError, match=r"loss masks.* which nanotron would ignore"):
        rp2_utils.inspect(folder, trainer="nanotron")
    os.truncate(mask, 10)
    with pytest.raises(CorruptFileError, match=f"{mask.name}: it has 10 bytes, for the"):
        TokenDataset(folder, 7)
    mask.unlink()
    with pytest.raises(UsageError, match=f"{mask.name} is absent"):
        TokenDataset(folder, 7)
