"""`TrainingStream`: the corpus as a deterministic, resumable and elastic iterable."""

import math
import mmap
import weakref
from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate
from multiprocessing.context import get_spawning_popen
from typing import Any, Self

from rp2_utils.corpus import values
from rp2_utils.corpus.options import READING, Options, parse_value
from rp2_utils.corpus.stored import digest_of
from rp2_utils.errors import UsageError
from rp2_utils.read.reader import Reader
from rp2_utils.read.request import Request
from rp2_utils.train.checkpoint import Checkpoint, checkpoints_in, starting_point
from rp2_utils.train.order import draw, key_of
from rp2_utils.train.prefetch import Prefetch
from rp2_utils.train.track import Course, Row, Track
from rp2_utils.train.world import Slot, launcher, loader_worker, process_group

try:
    from torch.utils.data import IterableDataset
except ImportError:
    IterableDataset = object  # type: ignore[assignment,misc,unused-ignore]

# How many shards a worker mixes: in all, or for each language where there are weights.
WINDOW, WEIGHTED_WINDOW = 4, 2


class TrainingStream(IterableDataset):  # type: ignore[type-arg,unused-ignore]
    """Yields row dicts: each row once an epoch, across all ranks and DataLoader workers.

    Takes the options of `load_dataset`, and:

    - `seed` and `shuffle`: the order, which differs by epoch.
    - `epochs`: how many passes to make. None never ends.
    - `weights`: each language's share of rows, as in {"en": 3, "it": 1}. Needs `epochs=None`.
    - `rank` and `world_size`: by default from `torch.distributed`, or else RANK and WORLD_SIZE.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        seed: int = 0,
        shuffle: bool = True,
        epochs: int | None = 1,
        weights: Mapping[str, float] | None = None,
        **options: Any,
    ) -> None:
        seed = parse_value("seed", seed, values.whole(0))
        shuffle = parse_value("shuffle", shuffle, values.flag)
        epochs = None if epochs is None else parse_value("epochs", epochs, values.whole(1))
        shares = {} if weights is None else parse_value("weights", weights, _shares)
        if shares and epochs is not None:
            raise UsageError("with weights, a language repeats when it runs out. Pass epochs=None.")
        options["languages"] = options.get("languages") or list(shares)
        parsed = Options.parse({"name": name, **options}, (*READING, "rank", "world_size"))
        if shares and set(shares) != set(parsed.languages):
            raise UsageError(
                "weights and languages differ. Weigh each language, or drop languages."
            )
        request = Request.of(parsed)
        request.refuse_selection_dedupe("TrainingStream")
        request.announce()

        self._reader, self._shares = request.reader, shares or {"the selection": 1.0}
        window = (WEIGHTED_WINDOW if shares else WINDOW) if shuffle else 1
        self._courses = [
            Course(
                track,
                request.selection.in_language(track) if shares else request.selection,
                seed if shuffle else None,
                epochs,
                window,
            )
            for track in self._shares
        ]
        rows = {key: digest_of(value) for key, value in request.rows_identity().items()}
        self._identity = rows | {
            "seed": str(seed),
            "shuffle": shuffle,
            "weights": digest_of(shares),
        }
        self._given = None if parsed.rank is None else (parsed.rank, parsed.world_size or 1)
        self._loaded: list[Checkpoint] = []
        self._checkpoint: Checkpoint | None = None
        # Shared with forked workers, which set it.
        self._in_workers = mmap.mmap(-1, 1)

    def _start(self) -> Checkpoint:
        ranks = self._given or process_group() or launcher()
        slot = Slot(*ranks, *(loader_worker() or (0, 1)))
        sizes = {course.name: len(course.selection) for course in self._courses}
        return starting_point(self._loaded, slot, self._identity, sizes)

    def __iter__(self) -> "_Rows":
        """Starts from the state just loaded, or else from the beginning."""
        self._checkpoint, self._loaded = self._start(), []
        self._in_workers[0] = loader_worker() is not None
        return _Rows(self._reader, self._courses, self._shares, self._checkpoint)

    def state_dict(self) -> dict[str, Any]:
        """Small JSON that says where this process's latest iterator stands."""
        if self._in_workers[0] and loader_worker() is None:
            raise UsageError(
                "this stream is being read by DataLoader workers, and only they know their "
                "positions. Use torchdata's StatefulDataLoader, and save the loader's state_dict()."
            )
        return (self._checkpoint or self._start()).to_json()

    def load_state_dict(self, state: Mapping[str, Any] | list[Any]) -> None:
        """Resume from a state or, on any number of ranks and workers, from all ranks' states.

        Each state is one from `state_dict()`, or from a StatefulDataLoader's.
        """
        self._loaded, self._checkpoint = checkpoints_in(state, self._identity), None
        self._in_workers[0] = loader_worker() is not None

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key != "_in_workers"}
        if get_spawning_popen() is not None:
            self._in_workers[0] = 1
            # A spawned worker has no process group of its own.
            state["_given"] = self._given or process_group()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _in_workers=mmap.mmap(-1, 1))


def _shares(weights: Any) -> dict[str, float]:
    if not isinstance(weights, Mapping) or not weights:
        raise ValueError('give a dict such as {"en": 3, "it": 1}.')
    if not all(isinstance(w, int | float) and 0 < w < math.inf for w in weights.values()):
        raise ValueError("each must be a number above 0. Leave a language out to drop it.")
    by_code = {values.language(name): weight for name, weight in weights.items()}
    if len(by_code) < len(weights):
        raise ValueError("a language is named twice. Keep one.")
    total = math.fsum(by_code.values())
    return {code: round(by_code[code] / total, 12) for code in sorted(by_code)}


class _Rows:
    """Every choice is a function of the checkpoint, so that resuming repeats it."""

    def __init__(
        self, reader: Reader, courses: list[Course], shares: dict[str, float], at: Checkpoint
    ) -> None:
        self._at, self._key = at, key_of(at.identity["seed"], "mix", at.slot.index)
        self._limits = [int(share * 2**32) for share in accumulate(shares.values())][:-1]
        prefetches = [Prefetch(reader) for _ in courses]
        self._tracks = [
            Track(course, at.work[course.name], prefetch)
            for course, prefetch in zip(courses, prefetches, strict=True)
        ]
        self._closers = [weakref.finalize(self, prefetch.close) for prefetch in prefetches]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Row:
        if not self._tracks:
            raise StopIteration
        language, luck = divmod(draw(self._key, self._at.yielded), 1 << 32)
        row = self._tracks[bisect_right(self._limits, language)].next_row(luck)
        if row is None:
            raise StopIteration
        self._at.yielded += 1
        return row

    def close(self) -> None:
        self._tracks = []
        for closer in self._closers:
            closer()
