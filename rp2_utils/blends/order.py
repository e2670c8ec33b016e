"""Which part each item of a blend comes from, computed from the item's number alone.

The parts are the leaves of a binary tree. Each node deals its items to its two sides as evenly as
their weights allow, which is to within half an item. The tree is Huffman's: going up from a leaf,
the weights grow at least as the Fibonacci numbers do, so the leaf's errors add up to less than
(1 + 1 + 1/2 + 1/3 + 1/5 + ...) / 2, or 1.7 items.

Trainers resume by item numbers, so this order must never change.
"""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple


class _Node(NamedTuple):
    # Each side is another node, or a part's number.
    left: "_Node | int"
    right: "_Node | int"
    left_weight: int
    weight: int

    def dealt_left(self, count: int) -> int:
        """How many of the node's first `count` items go to its left."""
        return (2 * count * self.left_weight + self.weight) // (2 * self.weight)


class Order:
    def __init__(self, weights: Sequence[Fraction], sort_keys: Sequence[str] = ()) -> None:
        """`sort_keys` break ties between parts, so that their order here does not matter."""
        scale, self._parts = math.lcm(*(weight.denominator for weight in weights)), len(weights)
        in_order = sorted(range(self._parts), key=lambda part: sort_keys[part] if sort_keys else "")
        # The second number breaks ties, and is never the same for two entries.
        heap: list[tuple[int, int, _Node | int]]
        heap = sorted((int(weights[part] * scale), tie, part) for tie, part in enumerate(in_order))
        while len(heap) > 1:
            (light, tie, left), (heavy, _, right) = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, (light + heavy, tie, _Node(left, right, light, light + heavy)))
        self._root = heap[0][2]

    def locate(self, item: int) -> tuple[int, int]:
        """The item's part, and how many earlier items came from that part."""
        node = self._root
        while not isinstance(node, int):
            before = node.dealt_left(item)
            is_left = node.dealt_left(item + 1) > before
            node, item = (node.left, before) if is_left else (node.right, item - before)
        return node, item

    def counts(self, items: int) -> list[int]:
        """How many of the first `items` come from each part."""
        counts, waiting = [0] * self._parts, [(self._root, items)]
        while waiting:
            node, count = waiting.pop()
            if isinstance(node, int):
                counts[node] = count
            else:
                left = node.dealt_left(count)
                waiting += [(node.left, left), (node.right, count - left)]
        return counts

    def longest_within(self, limits: Sequence[int]) -> int:
        """The most items there can be, if each part may give at most so many."""
        low, high = 0, sum(limits)
        while low < high:
            middle = (low + high + 1) // 2
            fits = all(n <= most for n, most in zip(self.counts(middle), limits, strict=True))
            low, high = (middle, high) if fits else (low, middle - 1)
        return low
