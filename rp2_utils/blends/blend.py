"""A blend: which parts give to a split, how many items each, and where each item lies."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import groupby
from typing import Any, Self

from rp2_utils.blends.order import Order
from rp2_utils.blends.parts import Part, open_part
from rp2_utils.blends.repeats import refuse_repeats
from rp2_utils.blends.split import Split
from rp2_utils.blends.tokenizers import (
    check_builds_agree,
    check_other_tools_files,
    warn_of_other_names,
)
from rp2_utils.corpus.permutation import key_of, permuted
from rp2_utils.errors import UsageError
from rp2_utils.options import values
from rp2_utils.options.parsed import Options, parse_value
from rp2_utils.steps.validation import TRAIN, VALIDATION

# Each part, with its weight if the user gave one.
Weighted = Sequence[tuple[Part, Fraction | None]]


def open_parts(given: object, options: Options, earlier: Sequence[Part] = ()) -> Weighted:
    """`earlier` are the parts of the stages before this blend. They are not opened again."""
    parts = [
        (open_part(written, options.network, earlier), weight)
        for written, weight in parse_value("parts", given, values.weighted_places)
    ]
    addresses = {part.address for part, _ in parts}
    every = [one for one in earlier if one.address not in addresses] + [part for part, _ in parts]
    first_with: dict[str, Part] = {}
    for part in every:
        if shared := part.contents & first_with.keys():
            raise UsageError(
                f"{first_with[min(shared)].name} and {part.name} hold the same tokens. Give them "
                "under one path, and once in a stage, with a larger weight and max_epochs."
            )
        first_with |= dict.fromkeys(part.contents, part)
    for part, weight in parts:
        if weight and TRAIN not in part.splits:
            raise UsageError(
                f"{part.name} has only a validation split, so it takes no weight. Give it None "
                "or, on the command line, its name alone."
            )
    training = [(part, weight) for part, weight in parts if TRAIN in part.splits]
    bare = [part.name for part, weight in training if not weight]
    if 0 < len(bare) < len(training):
        raise UsageError(f"{bare[0]} has no weight. Give each part one or, to go by size, none.")
    check_builds_agree(every)
    return parts


@dataclass(frozen=True)
class Member:
    """A part in a blend."""

    part: Part
    split: Split
    # How many items the split has, and how many of the blend's are from it.
    items: int
    given: int
    share: Fraction
    # How many items it gave to the stages before this blend.
    before: int
    # Its first epoch starts with these, and goes on in a seeded order.
    items_in_stored_order: int


@dataclass(frozen=True)
class Blend:
    members: list[Member]
    order: Order
    seq_len: int
    seed: int
    length: int

    @classmethod
    def of(
        cls,
        parts: Weighted,
        seq_len: int,
        options: Options,
        earlier: Mapping[str, Member] | None = None,
    ) -> Self:
        """`earlier` has each part of the stages before this blend, by address, as it last gave."""
        is_train, earlier = options.split == TRAIN, earlier or {}
        chosen = _for_training(parts) if is_train else _for_validation(parts)
        opened = _opened(chosen, [part for part, _ in parts], options.split, earlier)
        has_weights = any(weight for _, weight in chosen)
        opened = _with_an_item(opened, seq_len, options.split, has_weights)
        sizes = [split.tokens // seq_len for _, split in opened]
        weights = [weight for _, weight in chosen if weight]
        weights = weights or _by_size(opened, sizes, earlier, options.max_epochs)
        order, length = Order(weights, [part.sort_key for part, _ in opened]), sum(sizes)
        is_alone = len(earlier.keys() | {part.address for part, _ in opened}) == 1
        members = [
            _joining(*one, size, weight / sum(weights), is_alone, earlier.get(one[0].address))
            for one, size, weight in zip(opened, sizes, weights, strict=True)
        ]
        if is_train:
            length = _training_length(order, members, seq_len, options)
        counts = zip(members, order.counts(length), strict=True)
        members = [replace(member, given=count) for member, count in counts]
        return cls(members, order, seq_len, options.seed, length)

    def locate(self, item: int) -> tuple[Member, int]:
        """The item's part, and the place of its first token in that part's split."""
        number, earlier = self.order.locate(item)
        member = self.members[number]
        epoch, own = divmod(member.before + earlier, member.items)
        if own >= (first := 0 if epoch else member.items_in_stored_order):
            # The key names no path, so that a part can be moved.
            key = key_of(self.seed, "epoch", epoch, member.items)
            own = first + permuted(own - first, member.items - first, key)
        return member, own * self.seq_len

    def documents(self, item: int) -> list[dict[str, Any]]:
        member, start = self.locate(item)
        found: list[dict[str, Any]] = []
        in_item = member.split.pieces(start, start + self.seq_len)
        for file, group in groupby(in_item, lambda piece: piece.file):
            first = (pieces := list(group))[0].number
            ids = member.split.ids(file, first, pieces[-1].number + 1)
            found += (
                {
                    "part": member.part.name,
                    **ids[one.number - first],
                    "start": one.start,
                    "stop": one.stop,
                }
                for one in pieces
            )
        return found


def _opened(
    chosen: Weighted, given: Sequence[Part], split: str, earlier: Mapping[str, Member]
) -> list[tuple[Part, Split]]:
    """The chosen parts with their splits, checked against each other and the earlier stages'."""
    every = {address: (member.part, member.split) for address, member in earlier.items()}
    if new := [part for part, _ in chosen if part.address not in every]:
        every |= {part.address: (part, part.open(split)) for part in new}
        parts = {part.address: part for part in (*(one for one, _ in every.values()), *given)}
        check_other_tools_files(list(parts.values()), list(every.values()))
        refuse_repeats(list(every.values()))
        warn_of_other_names(list(every.values()))
    return [every[part.address] for part, _ in chosen]


def _by_size(
    opened: list[tuple[Part, Split]],
    sizes: list[int],
    earlier: Mapping[str, Member],
    max_epochs: float,
) -> list[Fraction]:
    """The weights of a list of parts. In a later stage, they go by the items that are left."""
    if not earlier:
        return list(map(Fraction, sizes))
    lasts = (earlier.get(part.address) for part, _ in opened)
    used = (last.before + last.given if last else 0 for last in lasts)
    pairs = zip(limits_of(sizes, max_epochs), used, strict=True)
    return [Fraction(max(limit - count, 1)) for limit, count in pairs]


def _joining(
    part: Part, split: Split, items: int, share: Fraction, is_alone: bool, last: Member | None
) -> Member:
    """A part that has yet to give to its blend. `last` is the part in the last stage that had it.

    Another tool's files may never have been shuffled together, and a share would take only the
    first of them. So once such a part is not alone, what is left of it is read in a seeded order.
    """
    before = last.before + last.given if last else 0
    items_in_stored_order = (
        items
        if part.manifest or is_alone
        else min(before, last.items_in_stored_order if last else 0)
    )
    return Member(part, split, items, 0, share, before, items_in_stored_order)


def _with_an_item(
    opened: list[tuple[Part, Split]], seq_len: int, name: str, has_weights: bool
) -> list[tuple[Part, Split]]:
    """The parts whose split fills an item. A shorter one could not give the share of a weight."""
    kept = [(part, split) for part, split in opened if split.tokens >= seq_len]
    for part, split in opened:
        if split.tokens >= seq_len:
            continue
        cause = (
            f"{name} split of {part.name} has {split.tokens:,} tokens, too few for one item of "
            f"{seq_len:,}"
        )
        if has_weights or not kept:
            leave_out = " leave that part out," if kept else ""
            raise UsageError(f"the {cause}. Lower seq_len,{leave_out} or build a larger split.")
        logging.getLogger("rp2_utils").warning("The %s, so that part is left out.", cause)
    return kept


def _for_training(parts: Weighted) -> Weighted:
    if chosen := [(part, weight) for part, weight in parts if TRAIN in part.splits]:
        return chosen
    raise UsageError(
        f'{parts[0][0].name} has only a validation split. Pass split="validation" (--split '
        "validation), or add a part to train on."
    )


def validation_parts(parts: Weighted) -> list[Part]:
    """Those that have a validation split or, if there are any, those that have no other."""
    holding = [part for part, _ in parts if VALIDATION in part.splits]
    return [part for part in holding if TRAIN not in part.splits] or holding


def _for_validation(parts: Weighted) -> Weighted:
    if not (chosen := validation_parts(parts)):
        raise UsageError(
            "split: no part has a validation split. Valid values: train. To make one, build with "
            "--validation 0.1%."
        )
    largest = max(chosen, key=lambda part: part.held_out_share or 0)
    for part, _ in parts:
        own, needed = part.held_out_share, largest.held_out_share or 0
        if TRAIN in part.splits and own is not None and own < needed:
            raise UsageError(
                f"{part.name} holds out {own * 100:g}% and {largest.name} {needed * 100:g}%, so "
                "the blend may train on its validation split. Build all parts with one share, or "
                "validate on one part alone."
            )
    return [(part, None) for part in chosen]


def limits_of(sizes: Sequence[int], max_epochs: float) -> list[int]:
    """The most items that parts of these sizes may give."""
    return [math.floor(size * Fraction(str(max_epochs))) for size in sizes]


def _training_length(
    order: Order, members: Sequence[Member], seq_len: int, options: Options
) -> int:
    limits = limits_of([member.items for member in members], options.max_epochs)
    left = [limit - member.before for limit, member in zip(limits, members, strict=True)]
    for member, room in zip(members, left, strict=True):
        if member.before and room <= 0:
            raise UsageError(
                f"the earlier stages take {_epochs(member, 0):g} epochs of {member.part.name}, and "
                f"max_epochs, which counts over all stages, is {options.max_epochs:g}. Raise it, "
                "give those stages fewer tokens, or leave that part out of this one."
            )
    most = order.longest_within(left)
    length = options.tokens // seq_len if options.tokens else most
    if not length:
        raise UsageError(
            f"the blend has no item of {seq_len:,} tokens. Raise tokens or max_epochs."
        )
    if length > most:
        counts = zip(members, order.counts(length), strict=True)
        member, count = max(counts, key=lambda pair: (pair[0].before + pair[1]) / pair[0].items)
        with_earlier = ", with those of the earlier stages" if member.before else ""
        raise UsageError(
            f"{options.tokens:,} tokens would take {_epochs(member, count):g} epochs of "
            f"{member.part.name}{with_earlier}, and max_epochs is {options.max_epochs:g}. Raise "
            "max_epochs (--max-epochs), lower that part's weight, or ask for at most "
            f"{most * seq_len:,} tokens."
        )
    return length


def _epochs(member: Member, more: int) -> float:
    """The epochs of a part once it has given so many more items, rounded up to a hundredth."""
    return math.ceil(Fraction(100 * (member.before + more), member.items)) / 100
