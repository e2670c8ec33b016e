"""A blend as lines of nanotron's configuration. docs/blend.md names the commits that were read."""

import json
import logging
import math
from dataclasses import replace

import numpy as np

from rp2_utils.blends.blend import Blend, Member, Weighted, limits_of
from rp2_utils.blends.tokenizers import names_in_metadata
from rp2_utils.errors import UsageError
from rp2_utils.kernels.tokenizer import BYTES
from rp2_utils.options.parsed import Options
from rp2_utils.steps.tokenizer_files import open_tokenizer
from rp2_utils.steps.validation import TRAIN
from rp2_utils.storage.source import Bucket

_NO_SECOND_EPOCH = "nanotron reads a part once, and stops with an IndexError at its end"
_COPIES = "build it with --copies, as in --copies word_count=0:3 for three of each document"
log = logging.getLogger("rp2_utils")


def arguments(parts: Weighted, options: Options) -> tuple[Blend, int, str]:
    is_train = options.split == TRAIN
    if is_train and options.max_epochs > 1:
        raise UsageError(
            f"max_epochs is {options.max_epochs:g}, but {_NO_SECOND_EPOCH}. Drop max_epochs "
            f"(--max-epochs). To repeat a part, {_COPIES}."
        )
    if is_train and options.seq_len:
        # nanotron cuts fewer samples than TokenDataset does, so `tokens` is checked against those.
        blend = Blend.of(parts, options.seq_len, replace(options, tokens=None))
        text = _lines(blend)
        return blend, _run_length(blend, options), text
    blend = Blend.of(parts, options.seq_len or 1, options)
    text = _lines(blend)
    if is_train:
        log.warning("%s. Add --seq-len to learn the longest run that fits.", _NO_SECOND_EPOCH)
    return blend, blend.length, text


def _run_length(blend: Blend, options: Options) -> int:
    """The number of samples. Each has `seq_len + 1` tokens of its own, from a single file."""
    seq_len = blend.seq_len
    samples = [
        sum(file.tokens // (seq_len + 1) for file in member.split.token_files)
        for member in blend.members
    ]
    # nanotron draws next from the part that is furthest behind its share, so of n samples a part
    # never gives more than n times its share, rounded up.
    most, name = min(
        (math.floor(limit / member.share), member.part.name)
        for member, limit in zip(blend.members, limits_of(samples, options.max_epochs), strict=True)
    )
    if not most:
        raise UsageError(
            f"{name} gives nanotron no sample, which takes {seq_len + 1:,} tokens of one file. "
            "Lower seq_len, or leave that part out."
        )
    length = options.tokens // seq_len if options.tokens else most
    if not length:
        raise UsageError(f"the blend has no item of {seq_len:,} tokens. Raise tokens.")
    if length > most:
        raise UsageError(
            f"{options.tokens:,} tokens would take more than {options.max_epochs:g} epoch of "
            f"{name}, and {_NO_SECOND_EPOCH}. Ask for at most {most * seq_len:,} tokens, lower "
            f"that part's weight, or {_COPIES}."
        )
    log.warning(
        "%s. Keep train_steps times the global batch size to at most %s samples, or %s tokens.",
        *(_NO_SECOND_EPOCH, f"{most:,}", f"{most * seq_len:,}"),
    )
    return length


def _lines(blend: Blend) -> str:
    name, bar, _ = (line := _metadata_line(blend)).rpartition("|")
    name = name or line
    if name == BYTES:
        log.warning("nanotron cannot load the tokenizer bytes. Build with one from the Hub.")
    for member in blend.members:
        if not member.part.manifest and member.split.token_files[1:]:
            log.warning(
                "nanotron reads the files of %s one after another, so a share of it takes only the "
                "first. Unless they were shuffled together, run datatrove's "
                "DocumentTokenizerMerger on them.",
                member.part.name,
            )
    fields: dict[str, object] = {
        "dataset_folder": list(map(_folder_of, blend.members)),
        "dataset_weights": [float(member.share) for member in blend.members],
    }
    # nanotron fills these in only from a .ds.metadata that is on a disk and has the size of an id.
    if not bar or any(isinstance(member.part.store, Bucket) for member in blend.members):
        known = next((one.part.tokenizer for one in blend.members if one.part.tokenizer), None)
        fields |= {
            "token_size_in_bytes": blend.members[0].split.token_files[0].dtype.itemsize,
            "tokenizer_name": name,
            "vocab_size": known.vocabulary_size if known else len(open_tokenizer(name).vocabulary),
        }
    fields["tokenizer_name_or_path"] = name
    return "\n".join(f"{key}: {_as_yaml(value)}" for key, value in fields.items())


def _metadata_line(blend: Blend) -> str:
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
    return next(iter(lines))


def _folder_of(member: Member) -> str:
    """nanotron reads every .ds file of a folder, so the part must have them all."""
    store, own = member.part.store, {file.path for file in member.split.token_files}
    folder = min(own).rpartition("/")[0]
    for path in store.walk(folder):
        is_beside = path.endswith(".ds") and path.rpartition("/")[0] == folder
        if is_beside and path not in own and store.size(path):
            raise UsageError(
                f"nanotron reads whole folders, so with {member.part.name} it would also read "
                f"{store.label}/{path}. Move that file out, or give its folder as the part."
            )
    return f"{store.label}/{min(own)}".rpartition("/")[0]


def _as_yaml(value: object) -> str:
    """JSON is YAML, except that PyYAML takes a number such as 1e-05 for a string."""
    if isinstance(value, list):
        return f"[{', '.join(map(_as_yaml, value))}]"
    if isinstance(value, float):
        return np.format_float_positional(value, trim="0")
    return json.dumps(value, ensure_ascii=False)
