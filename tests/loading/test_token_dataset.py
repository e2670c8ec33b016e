import os
import pickle

import pytest

import rp2_utils
from rp2_utils import TokenDataset, UsageError
from tests.support import builds


@pytest.mark.parametrize("kind", ["megatron", "nanotron"])
@pytest.mark.parametrize("length", [7, 1, 2900])
def test_items_are_consecutive_windows_across_files(corpus, tmp_path, kind, length):
    options = {"tokenizer": "bytes", "format": kind, "file_size": "2kB", "tokens": "6k"}
    rp2_utils.build(tmp_path, source=corpus, **options)
    documents = [row["input_ids"] for row in builds.rows(tmp_path)]
    tokens = [(token, n) for document in documents for n, token in enumerate(document)]
    dataset = pickle.loads(pickle.dumps(TokenDataset(tmp_path, length, reset_positions=True)))
    assert len(dataset) == len(tokens) // length
    for number, item in enumerate(dataset):
        window = tokens[number * length :][:length]
        assert item["input_ids"].tolist() == item["labels"].tolist() == [one for one, _ in window]
        assert item["position_ids"].tolist() == [min(n, at) for at, (_, n) in enumerate(window)]
    assert (number, item["input_ids"].dtype) == (len(dataset) - 1, "int64")


def test_what_is_no_whole_token_build_is_refused(tmp_path):
    rp2_utils.build(tmp_path / "text", source="demo")
    rp2_utils.build(tmp_path / "tokens", source="demo", tokenizer="bytes")
    for arguments, message in [
        ((tmp_path, 8), "DEST of `rp2 build`"),
        ((tmp_path / "text", 8), "--tokenizer"),
        ((tmp_path / "tokens", 8, "validation"), "Valid values: train"),
        ((tmp_path / "tokens", 10**6), "Lower seq_len"),
    ]:
        with pytest.raises(UsageError, match=message):
            TokenDataset(*arguments)
    os.truncate(tmp_path / "tokens/train/00000.bin", 100)
    with pytest.raises(rp2_utils.CorruptFileError, match=r"00000\.bin"):
        TokenDataset(tmp_path / "tokens", 8)
