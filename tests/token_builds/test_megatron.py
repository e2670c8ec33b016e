"""Megatron's own dataset builder, given the arguments that the manual's snippet prints."""

import argparse
import re
import subprocess
from collections import Counter

import rp2_utils
from tests.support import builds, corpora
from tests.support.isolation import ROOT
from tools import made_up

LENGTH, EPOCHS = 32, 3


def numbers_in(tokens):
    text = bytes(token for token in tokens if token < 256)
    return [int(number) for number in re.findall(rb"<(\d+)>", text)]


def test_the_manuals_arguments_train_on_every_file_for_several_epochs(tmp_path, monkeypatch):
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import get_blend_from_list
    from megatron.core.tokenizers import MegatronTokenizer

    monkeypatch.chdir(tmp_path)
    texts = [f"<{number:03}>" * 20 for number in range(200)]
    made_up.write_corpus(tmp_path / "in", {corpora.PLAIN: texts})
    options = {"tokenizer": "bytes", "validation": 0.2, "file_size": "4kB"}
    report = rp2_utils.build("built", source="in", **options)
    assert len(list(tmp_path.glob("built/train/*.bin"))) > 10

    manual = (ROOT / "docs/building.md").read_text()
    snippet = re.search(r"### Megatron\n.*?```sh\n(.*?)```", manual, re.S)[1]
    parser = argparse.ArgumentParser()
    for option in ("--train-data-path", "--valid-data-path"):
        parser.add_argument(option, nargs="*")
    given = parser.parse_args(subprocess.check_output(["bash", "-euc", snippet], text=True).split())
    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=LENGTH,
        blend_per_split=[*map(get_blend_from_list, vars(given).values()), None],
        tokenizer=MegatronTokenizer.from_pretrained(
            metadata_path={"library": "null"}, vocab_size=257
        ),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    sizes = {split: EPOCHS * tokens["en"] // LENGTH for split, tokens in report.tokens.items()}
    builder = BlendedMegatronDatasetBuilder(GPTDataset, [*sizes.values(), 0], lambda: True, config)
    for (split, size), dataset in zip(sizes.items(), builder.build(), strict=False):
        seen = Counter(n for at in range(size) for n in numbers_in(dataset[at]["tokens"].tolist()))
        rows = builds.rows(tmp_path / "built", split)
        assert set(seen) == {numbers_in(row["input_ids"])[0] for row in rows}
        # A document has its number 20 times, and the end of a sample cuts a few.
        assert 15 * (EPOCHS - 1) <= min(seen.values()) <= max(seen.values()) <= 20 * (EPOCHS + 1)
