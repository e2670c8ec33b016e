"""Where a stream stands, as users save it. `loading.lanes` explains the positions."""

from typing import Annotated, Any

from msgspec import Meta, Struct, structs

Epoch = Annotated[int, Meta(ge=0)]
KIND = "rp2_utils.TrainingStream"
# The key of a PassNote in a loader's state.
PASS_NOTE = "rp2_utils.pass"


class Slot(Struct, frozen=True, order=True):
    """One DataLoader worker of one rank. `index` numbers it among the workers of all ranks."""

    rank: int
    world_size: int
    worker: int
    workers: int

    @property
    def index(self) -> int:
        # Consecutive indices are on different ranks, so that leftover work is spread over the
        # ranks.
        return self.worker * self.world_size + self.rank

    @property
    def count(self) -> int:
        return self.world_size * self.workers


class Piece(Struct, array_like=True):
    """Some rows of the shard at `position`: first, first + stride, ... in its shuffled order.

    `rows` is the shard's number of rows, which is None until it has been read.
    """

    position: int
    first: int = 0
    stride: int = 1
    rows: int | None = None


class Run(Struct, array_like=True):
    """Pieces like `next`, every `step` positions. `count` is None for a lane, which never ends."""

    next: Piece
    step: int
    count: int | None

    def advanced(self, pieces: int) -> "Run":
        piece = structs.replace(self.next, position=self.next.position + pieces * self.step)
        return Run(piece, self.step, None if self.count is None else self.count - pieces)


class Work(Struct):
    """What one worker has yet to read of one set of shards.

    `open` are the pieces that it is reading. `runs` are those to come, and the last is its lane.
    """

    open: list[Piece]
    runs: list[Run]

    def upcoming(self) -> Run:
        return min(self.runs, key=lambda run: run.next.position)

    def take_upcoming(self) -> None:
        place = self.runs.index(run := self.upcoming())
        self.open.append(run.next)
        self.runs[place : place + 1] = [] if run.count == 1 else [run.advanced(1)]


class Checkpoint(Struct):
    """Where one worker of a TrainingStream stands.

    `identity` has the `Settings.digests` of the rows, and a `StreamOrder`. `deal` is a digest of
    the checkpoints that the run started from. All its workers share it. `epoch` is the number from
    `set_epoch`, which decides the order that `work` refers to.
    """

    identity: dict[str, Any]
    deal: str
    slot: Slot
    yielded: int
    work: dict[str, Work]
    epoch: Epoch
    kind: str = KIND

    @property
    def seed(self) -> str:
        return str(self.identity["seed"])


def is_checkpoint(state: Any) -> bool:
    return bool(state.get("kind") == KIND)


class StreamOrder(Struct, frozen=True):
    """The options that decide the order of a TrainingStream's rows."""

    seed: str
    shuffle: bool
    weights: str


class PassNote(Struct):
    """What we add to the state of a stateful loader, to say which pass it was saved in.

    Accelerate does not save its count of passes. On several ranks it also hides the stream's own
    checkpoint from the loader, which then resumes by reading the pass again up to its batch. So
    the note also has the stream's `identity`, and a digest of where the pass had its `start`.
    """

    epoch: Epoch
    identity: dict[str, Any]
    start: str


class DatasetsState(Struct, frozen=True):
    """Where a stream of `datasets` stands."""

    # Digests of the settings, and of the order of the groups of shards if that is known.
    rows: str
    order: str | None
    # The settings of the user's steps, if known. They are JSON text, because `datasets` merges a
    # dict that it loads into the one that is there.
    steps: str | None
    group: int = 0
    shard: int = 0
    row: int = 0


def move_state(state: dict[str, Any], group: int, shard: int, row: int) -> None:
    """Change the position in a DatasetsState's JSON, which `datasets` holds on to."""
    state["group"], state["shard"], state["row"] = group, shard, row
