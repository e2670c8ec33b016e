"""Megatron's dataset builder on the words that `--for megatron` prints, fed as Megatron-LM does."""

import argparse
import os
import shlex
from contextlib import contextmanager

import numpy as np


def parsed(text):
    parser = argparse.ArgumentParser()
    for option in ("--train-data-path", "--valid-data-path"):
        parser.add_argument(option, nargs="*")
    for option in ("--data-cache-path", "--object-storage-cache-path"):
        parser.add_argument(option)
    for option in ("--no-mmap-bin-files", "--full-validation"):
        parser.add_argument(option, action="store_true")
    return parser.parse_args(shlex.split(text))


@contextmanager
def _as_rank_0():
    """A blend that has a cache asks for its rank."""
    from torch import distributed

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def datasets(text, train_samples, validation_samples=1, seq_len=32):
    """The train and validation datasets."""
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import get_blend_from_list
    from megatron.core.tokenizers import MegatronTokenizer

    given = parsed(text)
    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=seq_len,
        blend_per_split=[
            *map(get_blend_from_list, (given.train_data_path, given.valid_data_path, None))
        ],
        full_validation=given.full_validation,
        path_to_cache=given.data_cache_path,
        object_storage_cache_path=given.object_storage_cache_path,
        mmap_bin_files=not given.no_mmap_bin_files,
        tokenizer=MegatronTokenizer.from_pretrained(
            metadata_path={"library": "null"}, vocab_size=50257
        ),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    sizes = [train_samples, None if given.full_validation else validation_samples, 0]
    with _as_rank_0():
        return BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config).build()[:2]


def samples(dataset):
    return [dataset[n]["tokens"].tolist() for n in range(len(dataset))]


def blend_order(weights, size):
    """Each sample's dataset, and its number there. nanotron blends with a copy of this function."""
    from megatron.core.datasets import helpers

    parts, numbers = np.zeros(size, np.int16), np.zeros(size, np.int64)
    helpers.build_blending_indices(parts, numbers, weights, len(weights), size, False)
    return list(zip(parts.tolist(), numbers.tolist(), strict=True))
