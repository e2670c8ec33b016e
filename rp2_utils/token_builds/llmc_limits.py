"""What llm.c's format cannot hold, and what its trainers cannot read."""

from collections.abc import Mapping

from rp2_utils.errors import UsageError
from rp2_utils.reports import advise
from rp2_utils.steps.validation import TRAIN, VALIDATION
from rp2_utils.token_builds.formats import MOST_LLMC_TOKENS

# modded-nanogpt reads a file with one call, and this is the most that Linux gives for one.
_MOST_READ_BYTES = 0x7FFFF000
# Its default `val_tokens`. It needs two tokens more.
_VAL_TOKENS = 10_485_760


def check_file_size(file_size: int | None, token_bytes: int) -> None:
    if file_size and file_size > (most := MOST_LLMC_TOKENS * token_bytes):
        raise UsageError(
            f"file_size is {file_size:,} bytes, and the header of an llmc file can count only "
            f"{MOST_LLMC_TOKENS:,} tokens, which are {most:,} bytes with this tokenizer. Pass a "
            "smaller one (--file-size), or leave it out."
        )
    if token_bytes > 2:
        advise(
            "This vocabulary needs 32-bit ids. llm.c's train_llama3.py reads those, but its GPT-2 "
            "trainers and modded-nanogpt do not. For them, use at most 65,536 tokens."
        )
    elif file_size and file_size > _MOST_READ_BYTES:
        advise("modded-nanogpt cannot read files this large. For it, pass --file-size 2GB or less.")


def advise_on_splits(tokens: Mapping[str, int]) -> None:
    """`tokens` are by split. The trainers stop at a split that is too small, and do not say why."""
    for split in (TRAIN, VALIDATION):
        if 0 < tokens.get(split, 0) < _VAL_TOKENS + 2:
            more = f", and modded-nanogpt more than its val_tokens, {_VAL_TOKENS:,} by default"
            advise(
                "The %s split has only %s tokens. llm.c needs more in each file than one batch of "
                "all its processes%s. Lower that, or build a larger split in another DEST.",
                *(split, f"{tokens[split]:,}", more if split == VALIDATION else ""),
            )
