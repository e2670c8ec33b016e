"""A blend as the arguments of Megatron-LM or nanotron, which read the files themselves."""

import json
import logging
import shlex
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rp2_utils.blends.blend import Blend, Member, Weighted, limits_of, validation_parts
from rp2_utils.blends.token_files import MEGATRON
from rp2_utils.blends.tokenizers import names_in_metadata
from rp2_utils.errors import UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.steps.validation import TRAIN, VALIDATION
from rp2_utils.storage.folder import Folder

# Megatron numbers the datasets of a blend in 16 bits.
_MOST_MEGATRON_FILES = 32_766
log = logging.getLogger("rp2_utils")


def check_can_read(trainer: str, parts: Weighted) -> None:
    for part, _ in parts:
        if not isinstance(part.store, Folder):
            raise UsageError(f"{part.name} is in a bucket. For {trainer}, copy it to a disk first.")
        if part.masks:
            raise UsageError(
                f"{part.name} has loss masks, such as {min(part.masks)}, which {trainer} would "
                "ignore. Use TokenDataset, which applies them, or move them out to do without."
            )
        if part.format != trainer:
            raise UsageError(
                f"{part.name} is in the {part.format} format, which {trainer} does not read. "
                f"Make it again in the {trainer} format (--format {trainer}), in another DEST."
            )


def arguments_for(trainer: str, parts: Weighted, blend: Blend, options: Options) -> str:
    text = _for_megatron(parts, blend, options) if trainer == MEGATRON else _for_nanotron(blend)
    if options.split == TRAIN:
        limits = limits_of([member.items for member in blend.members], options.max_epochs)
        log.warning(
            "%s gets the shares, but no limit. To stay within %g epoch(s) of every part, train for "
            "at most %s tokens.",
            *(
                trainer,
                options.max_epochs,
                f"{blend.order.longest_within(limits) * blend.seq_len:,}",
            ),
        )
    return text


def _for_megatron(parts: Weighted, blend: Blend, options: Options) -> str:
    if options.split == VALIDATION:
        return shlex.join(["--valid-data-path", *_weights_and_prefixes(blend)])
    words = ["--train-data-path", *_weights_and_prefixes(blend)]
    if not validation_parts(parts):
        log.warning("No part has a validation split, so pass Megatron --eval-iters 0.")
        return shlex.join(words)
    try:
        held_out = Blend.of(parts, 1, replace(options, split=VALIDATION))
    except UsageError as error:
        log.warning("--valid-data-path is left out, so pass Megatron --eval-iters 0: %s", error)
        return shlex.join(words)
    return shlex.join([*words, "--valid-data-path", *_weights_and_prefixes(held_out)])


def _weights_and_prefixes(blend: Blend) -> Iterator[str]:
    count = sum(len(member.split.token_files) for member in blend.members)
    if count > _MOST_MEGATRON_FILES:
        raise UsageError(
            f"the blend has {count:,} files, and Megatron takes {_MOST_MEGATRON_FILES:,}. Build "
            "with a larger --file-size, in another DEST."
        )
    for member in blend.members:
        for file in member.split.token_files:
            yield f"{float(member.share * file.tokens / member.split.tokens):.9g}"
            yield f"{member.part.store.label}/{file.stem}"


def _for_nanotron(blend: Blend) -> str:
    lines = {
        line: member.part.name
        for member in blend.members
        for line in sorted(names_in_metadata(member.part, member.split))
    }
    if len(lines) > 1:
        found = " and ".join(f"{line!r} in {name}" for line, name in lines.items())
        raise UsageError(
            f"the .ds.metadata files name the tokenizer differently, which nanotron refuses: "
            f"{found}. If it is one tokenizer, put a build's line first in the other tool's "
            ".ds.metadata files, or build again with one name for it."
        )
    total = sum(member.split.tokens for member in blend.members)
    for member in blend.members:
        if (unread := int(member.split.tokens - member.share * total)) >= blend.seq_len:
            log.warning(
                "nanotron replays one epoch as long as all parts together, so it would never read "
                "%s tokens (%.1f%%) of %s.",
                *(f"{unread:,}", 100 * unread / member.split.tokens, member.part.name),
            )
    fields = {
        "dataset_folder": list(map(_folder_of, blend.members)),
        "dataset_weights": [float(member.share) for member in blend.members],
        "tokenizer_name_or_path": next(iter(lines)).rpartition("|")[0] or next(iter(lines)),
    }
    return "\n".join(f"{key}: {_as_yaml(value)}" for key, value in fields.items())


def _folder_of(member: Member) -> str:
    return f"{member.part.store.label}/{member.split.token_files[0].path}".rpartition("/")[0]


def _as_yaml(value: object) -> str:
    """JSON is YAML, except that PyYAML takes a number such as 1e-05 for a string."""
    if isinstance(value, list):
        return f"[{', '.join(map(_as_yaml, value))}]"
    if isinstance(value, float):
        return np.format_float_positional(value, precision=12, trim="0")
    return json.dumps(value, ensure_ascii=False)
