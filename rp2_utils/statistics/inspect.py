"""`rp2 inspect`: what a blend is made of, the documents in some items, or a trainer's arguments."""

import logging
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from msgspec import structs

from rp2_utils.blends.blend import Blend, Member, Weighted, open_parts
from rp2_utils.blends.token_files import StartOf
from rp2_utils.blends.tokenizers import decoder_for
from rp2_utils.blends.trainers import for_trainer
from rp2_utils.errors import UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.reports import InspectReport
from rp2_utils.steps.validation import VALIDATION

# A build is shuffled, so its first documents are a fair sample. This many are read of each part.
_MOST_DOCUMENTS = 100_000
# The fewest tokens of each class of length.
_LENGTHS = (1, 256, 1024, 4096, 16_384, 65_536)
_UNKNOWN = "unknown"


def inspect(given: object, options: Options) -> InspectReport:
    if options.items and not options.seq_len:
        raise UsageError("items are numbered for a length. Add seq_len (--seq-len).")
    if options.items and options.trainer:
        raise UsageError(
            f"item numbers are TokenDataset's alone: {options.trainer} cuts and shuffles samples "
            "of its own. Drop items (--items) or trainer (--for)."
        )
    if options.tokens and options.split == VALIDATION:
        logging.getLogger("rp2_utils").warning("tokens is the size of the train split alone.")
    parts = open_parts(given, options)
    asked: dict[str, Any] = {}
    if options.trainer:
        blend, length, asked["arguments"] = for_trainer(options.trainer, parts, options)
        counts = blend.order.counts(length)
    else:
        blend = Blend.of(parts, options.seq_len or 1, options)
        length, counts = blend.length, [member.given for member in blend.members]
        if options.items:
            asked["items"] = _items(parts, blend, options.items)
        else:
            asked = _make_up(blend, options.split)
    return InspectReport(
        split=options.split,
        tokens=length * blend.seq_len,
        length=length if options.seq_len else None,
        tokenizer=next(
            (structs.asdict(part.tokenizer) for part, _ in parts if part.tokenizer), None
        ),
        parts={
            member.part.name: {
                "tokens": member.split.tokens,
                "tokens_given": count * blend.seq_len,
                "share": float(member.share),
                "epochs": count / member.items,
            }
            for member, count in zip(blend.members, counts, strict=True)
        },
        **asked,
    )


def _items(
    parts: Weighted, blend: Blend, numbers: Sequence[int]
) -> dict[int, list[dict[str, Any]]]:
    if max(numbers) >= blend.length:
        raise UsageError(
            f"item {max(numbers):,} is past the end: there are {blend.length:,}, counted from 0. "
            "Give the parts, seq_len, tokens and max_epochs that the training run had."
        )
    opened = [(member.part, member.split) for member in blend.members]
    decode, found = decoder_for([part for part, _ in parts], opened), {}
    for number in numbers:
        member, start = blend.locate(number)
        ids = member.split.read(start, start + blend.seq_len).tolist()
        found[number] = [
            one | {"text": decode(ids[one["start"] : one["stop"]]) if decode else None}
            for one in blend.documents(number)
        ]
    return found


def _make_up(blend: Blend, split: str) -> dict[str, Any]:
    """The shares of the blend's tokens by language, snapshot and length of document."""
    shares = {
        name: defaultdict[str, float](float) for name in ("languages", "snapshots", "lengths")
    }
    is_sampled = False
    for member in blend.members:
        own = {name: Counter[str]() for name in shares}
        for snapshot, length in _first_documents(member):
            own["snapshots"][snapshot] += length
            own["lengths"][_class_of(length)] += length
        manifest = member.part.manifest
        own["languages"].update(manifest.tokens[split] if manifest else {_UNKNOWN: 1})
        is_sampled |= own["lengths"].total() < member.split.tokens
        for name, counts in own.items():
            scale = member.given / blend.length / counts.total()
            for key, count in counts.items():
                shares[name][key] += count * scale
    order = {"lengths": list(map(_class_of, _LENGTHS))}
    return {"is_sampled": is_sampled} | {
        name: {key: found[key] for key in order.get(name, sorted(found)) if found[key]}
        for name, found in shares.items()
    }


def _first_documents(member: Member) -> Iterator[tuple[str, int]]:
    """Each one's snapshot and number of tokens."""
    left = _MOST_DOCUMENTS
    for file in member.split.token_files:
        if not (count := min(left, file.documents)):
            return
        left -= count
        lengths = file.search_index(member.split.files, partial(_first_lengths, count))
        ids = (one["doc_id"] or _UNKNOWN for one in member.split.ids(file, 0, count))
        yield from zip((one.partition("/")[0] for one in ids), lengths, strict=True)


def _first_lengths(count: int, start_of: StartOf) -> list[int]:
    return [stop - start for start, stop in pairwise(map(start_of, range(count + 1)))]


def _class_of(length: int) -> str:
    place = max(bisect_right(_LENGTHS, length), 1)
    low = _LENGTHS[place - 1]
    return f"{low}-{_LENGTHS[place] - 1}" if place < len(_LENGTHS) else f"{low} or more"
