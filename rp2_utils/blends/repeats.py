"""Finding another tool's tokens that a blend has twice: as a copy, or as pieces and their merge.

Those files record no checksum. So groups of files are compared by their numbers of tokens and of
documents, and only groups that agree in both are read. A group is one file, one part, the files of
a folder whose names differ only in their numbers, or all but the largest of a folder's.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, product

import numpy as np

from rp2_utils.blends.parts import Part
from rp2_utils.blends.split import Split
from rp2_utils.blends.token_files import TokenFile
from rp2_utils.errors import UsageError

# A group of up to this many tokens is compared whole, and a larger one by as many in its middle.
_SAMPLE_TOKENS = 1 << 15
_SAMPLE_DOCUMENTS = 64


@dataclass(frozen=True, eq=False)
class _Placed:
    """A file, with its part and the place of its first token in that part's split."""

    part: Part
    split: Split
    start: int
    file: TokenFile

    @property
    def prefix(self) -> str:
        return f"{self.part.store.label}/{self.file.stem}"


_Group = tuple[_Placed, ...]


def refuse_repeats(opened: Sequence[tuple[Part, Split]]) -> None:
    if all(part.manifest for part, _ in opened):
        return
    by_size = defaultdict[tuple[int, int], list[_Group]](list)
    for group in _groups_in(opened):
        size = sum(one.file.tokens for one in group), sum(one.file.documents for one in group)
        by_size[size].append(group)
    for (tokens, _), groups in by_size.items():
        if len(groups) > 1 and not all(map(_is_of_a_build, groups)):
            for one, other in _alike(groups, tokens):
                if one != other and not (_is_of_a_build(one) and _is_of_a_build(other)):
                    raise _refusal(one, other)


def _groups_in(opened: Sequence[tuple[Part, Split]]) -> list[_Group]:
    groups: list[_Group] = []
    by_name = defaultdict[tuple[str, str], list[_Placed]](list)
    by_folder = defaultdict[str, list[_Placed]](list)
    for part, split in opened:
        starts = zip(split.starts, split.token_files, strict=False)
        groups.append(whole := tuple(_Placed(part, split, *one) for one in starts))
        by_folder[part.store.label] += whole
        for one in whole:
            groups.append((one,))
            by_name[part.store.label, re.sub(r"\d+", "0", one.file.stem)].append(one)
    for files in by_folder.values():
        largest = max(files, key=lambda one: one.file.tokens)
        if others := tuple(one for one in files if one is not largest):
            groups.append(others)
    return list(dict.fromkeys([*groups, *map(tuple, by_name.values())]))


def _is_of_a_build(group: _Group) -> bool:
    return group[0].part.manifest is not None


def _alike(groups: list[_Group], tokens: int) -> Iterator[tuple[_Group, _Group]]:
    """The pairs, among groups of one size, that are taken to have the same documents."""
    by_sample = defaultdict[int, list[_Group]](list)
    for group in groups:
        earlier = by_sample[_sample_of(group, max(tokens - _SAMPLE_TOKENS, 0) // 2)]
        yield from ((one, group) for one in earlier)
        earlier.append(group)
    # A merge may shuffle, which changes a sample. Sizes alone then decide, but not where they may
    # agree by chance: between two of many single files, or for rows that were packed to one length.
    largest = max(chain(*groups), key=lambda one: one.file.tokens)
    if tokens > _SAMPLE_TOKENS and not _is_packed(largest):
        yield from product(groups, [group for group in groups if len(group) > 1])


def _is_packed(one: _Placed) -> bool:
    """Whether most of the file's first documents have the same length."""
    count = min(one.file.documents, _SAMPLE_DOCUMENTS)
    starts = one.file.search_index(one.split.files, lambda start: list(map(start, range(count))))
    return count < 2 or 2 * max(Counter(np.diff(starts).tolist()).values()) >= count


def _sample_of(group: _Group, start: int) -> int:
    """A hash of the group's tokens from `start` on, whatever their order in the sample."""
    found = []
    for one in group:
        low, high = max(start, 0), min(start + _SAMPLE_TOKENS, one.file.tokens)
        if low < high:
            found.append(one.split.read(one.start + low, one.start + high))
        start -= one.file.tokens
    return hash(np.sort(np.concatenate(found)).tobytes())


def _refusal(one: _Group, other: _Group) -> UsageError:
    places = " and in ".join(
        group[0].prefix + (f" with {len(group) - 1:,} more file(s)" if group[1:] else "")
        for group in (one, other)
    )
    if one[0].part is not other[0].part:
        return UsageError(
            f"{one[0].part.name} and {other[0].part.name} hold the same tokens, in {places}. Give "
            "them once, under one path."
        )
    merged = min(other, one, key=len)
    is_all = len(merged) == 1 and len(one) + len(other) == len(one[0].split.token_files)
    cure = f"Give the prefix {merged[0].prefix} as the part, or move" if is_all else "Move"
    return UsageError(
        f"{one[0].part.name} holds the same documents twice, in {places}, as when pieces lie "
        f"beside their merge. {cure} one of the two out of the folder."
    )
