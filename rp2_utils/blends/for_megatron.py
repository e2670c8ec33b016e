"""A blend as Megatron-LM's arguments. The facts are from megatron-core 0.16.1 and 0.19.2."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from rp2_utils.blends.blend import Blend, Weighted, limits_of, validation_parts
from rp2_utils.blends.parts import Part
from rp2_utils.cache_folder import cache_folder
from rp2_utils.dest.records import size_and_stamp
from rp2_utils.digests import digest_of
from rp2_utils.errors import UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.reports import advise
from rp2_utils.steps.validation import VALIDATION
from rp2_utils.storage.source import Bucket

# Megatron numbers the datasets of a blend in 16 bits.
_MOST_FILES = 32_766
# For each file it keeps the .bin open, and maps it, the .idx and three cached indexes. Without the
# map of the .bin it needs two fewer, and on S3 one of those goes to a connection.
_DESCRIPTORS, _DESCRIPTORS_WITHOUT_MAP = 6, 5
# What is left for the rest of the training process, and what most systems allow a process.
_SPARE_DESCRIPTORS, _USUAL_LIMIT = 256, 1024
# On S3 it fetches the block of this size that holds a document, and keeps one for each file.
_S3_BLOCK = 256 << 20
log = logging.getLogger("rp2_utils")


class _File(NamedTuple):
    prefix: str
    tokens: int
    weight: Fraction


def arguments(parts: Weighted, options: Options) -> tuple[Blend, int, str]:
    blend = Blend.of(parts, options.seq_len or 1, options)
    in_bucket = any(isinstance(part.store, Bucket) for part, _ in parts)
    cache = cache_folder().absolute() / "megatron" / _digest_of_files(parts)
    words = ["--data-cache-path", str(cache)]
    advise("Every node must see %s, or else set RP2_CACHE to a shared folder.", cache.parent)
    if in_bucket:
        words += ["--object-storage-cache-path", str(cache / "s3"), "--no-mmap-bin-files"]
    if options.split == VALIDATION:
        words += ["--full-validation", "--valid-data-path", *_prefixes_with_a_sample(blend)]
        return blend, blend.length, shlex.join(words)
    train, held_out = _files_of(blend), _held_out(parts, options)
    words += ["--train-data-path", *_weighted(train)]
    if held_out:
        # --full-validation refuses weights. Yet without them Megatron reads several files only
        # once, and a run whose evaluations ask for more than that stops midway.
        listed = _weighted(held_out) if held_out[1:] else [held_out[0].prefix]
        words += ["--valid-data-path", *listed]
    if held_out[1:]:
        advise("For --full-validation, add the arguments that --split validation gives.")
    _warn_of_descriptors(len(train) + len(held_out), in_bucket)
    _warn_of_s3_blocks(blend)
    limits = limits_of([member.items for member in blend.members], options.max_epochs)
    log.warning(
        "megatron gets the shares, but no limit. To stay within %g epoch(s) of every part, train "
        "for at most %s tokens.",
        *(options.max_epochs, f"{blend.order.longest_within(limits) * blend.seq_len:,}"),
    )
    return blend, blend.length, shlex.join(words)


def _digest_of_files(parts: Weighted) -> str:
    """Megatron finds a cached index by the file's path, so other contents need another cache."""
    return digest_of(sorted(digest_of([part.store.label, _versions(part)]) for part, _ in parts))


def _versions(part: Part) -> dict[str, object]:
    if part.manifest:
        files = (one for one in part.manifest.files if one.path.endswith((".bin", ".idx")))
        return {one.path: one.sha256 for one in files}
    return {path: size_and_stamp(part.store, path) for path in part.sizes}


def _files_of(blend: Blend) -> list[_File]:
    files = [
        _File(
            f"{member.part.store.label}/{file.stem}",
            file.tokens,
            member.share * file.tokens / member.split.tokens,
        )
        for member in blend.members
        for file in member.split.token_files
    ]
    if len(files) > _MOST_FILES:
        raise UsageError(
            f"the blend has {len(files):,} files, and Megatron takes {_MOST_FILES:,}. Build with a "
            "larger --file-size, in another DEST."
        )
    return files


def _weighted(files: Sequence[_File]) -> list[str]:
    return [word for file in files for word in (f"{float(file.weight):.9g}", file.prefix)]


def _held_out(parts: Weighted, options: Options) -> list[_File]:
    if not validation_parts(parts):
        log.warning("No part has a validation split, so pass Megatron --eval-iters 0.")
        return []
    try:
        return _files_of(Blend.of(parts, 1, replace(options, split=VALIDATION)))
    except UsageError as error:
        log.warning("--valid-data-path is left out, so pass Megatron --eval-iters 0: %s", error)
        return []


def _prefixes_with_a_sample(blend: Blend) -> list[str]:
    """In a list without weights, a file with no sample of `seq_len + 1` tokens stops Megatron."""
    files = _files_of(blend)
    short = [file.prefix for file in files if file.tokens <= blend.seq_len]
    if len(short) == len(files):
        raise UsageError(
            f"no validation file has the {blend.seq_len + 1:,} tokens of one of Megatron's "
            "samples. Lower seq_len, or build a larger split."
        )
    if short:
        log.warning("Too short for one sample, and left out: %s.", ", ".join(short))
    return [file.prefix for file in files if file.tokens > blend.seq_len]


def _warn_of_descriptors(files: int, in_bucket: bool) -> None:
    held = files * (_DESCRIPTORS_WITHOUT_MAP if in_bucket else _DESCRIPTORS)
    if held + _SPARE_DESCRIPTORS > _USUAL_LIMIT:
        log.warning(
            "Megatron holds up to %s descriptors for these %s files. On every node, start it under "
            "`ulimit -n %d` or more, or else build with a larger --file-size, in another DEST.",
            *(f"{held:,}", f"{files:,}", held + _SPARE_DESCRIPTORS),
        )


def _warn_of_s3_blocks(blend: Blend) -> None:
    for member in blend.members:
        sizes = [file.tokens * file.dtype.itemsize for file in member.split.token_files]
        if isinstance(member.part.store, Bucket) and sum(sizes) > _S3_BLOCK:
            log.warning(
                "On S3, each of Megatron's loader workers keeps up to 256 MiB of every file in "
                "memory, which is %.1f GB for %s.%s Copy that part to a disk if you can.",
                sum(min(size, _S3_BLOCK) for size in sizes) / 1e9,
                member.part.name,
                " It fetches 256 MiB again for each document that lies elsewhere in the file."
                if max(sizes) > _S3_BLOCK
                else "",
            )
