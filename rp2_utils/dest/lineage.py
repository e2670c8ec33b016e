"""How a set was made: for each job, a command that gives the same rows, and the files it read."""

from dataclasses import dataclass, fields
from typing import Any, Self

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import Shard
from rp2_utils.dest.input_files import InputFiles
from rp2_utils.dest.provenance import source_name
from rp2_utils.dest.publishing import tokenizer_name
from rp2_utils.options.declared import PARTITIONS, Declared
from rp2_utils.options.flags import ranges_of, words_of
from rp2_utils.options.parsed import Options
from rp2_utils.read.reader import Reader
from rp2_utils.steps.tokenizer_files import TokenizerFiles
from rp2_utils.storage.source import Store
from rp2_utils.stored.manifests import DEST, SOURCE, Manifest, Stage, short_names
from rp2_utils.version import __version__

# The options that say where and how a job runs, and change none of its rows.
_OF_THE_RUN = (
    *("source", "connections", "retry_for", "timeout", "anonymous", "workers", "scheduler"),
    *("rank", "world_size", "memory", "work_dir", "progress"),
)


@dataclass(frozen=True)
class Lineage:
    reader: Reader
    command: list[str]
    files: InputFiles
    # `Stage.shards`.
    shards: dict[str, list[tuple[int, int]]]

    @classmethod
    def of(
        cls, job: str, reader: Reader, options: Options, tokenizer: TokenizerFiles | None = None
    ) -> Self:
        """Call this as the job starts. `options` are as typed, with the partition that applies."""
        files = InputFiles(
            reader, tokenizer, (one for stage in _earlier(reader) for one in stage.inputs)
        )
        selectors, are_exact = _selectors(reader, options)
        values = {
            one.name: getattr(options, one.name)
            for one in fields(Declared)
            if one.name in options.accepted and one.name not in _OF_THE_RUN
        }
        defaults = Declared()
        given = {name: value for name, value in values.items() if value != getattr(defaults, name)}
        given |= selectors | files.options
        words = (word for name in values if given.get(name) for word in words_of(name, given[name]))
        command = ["rp2", job, DEST, "--source", SOURCE, *words]
        return cls(reader, command, files, {} if are_exact else _ranges(reader.selection))

    def stages(self, manifest: Manifest, shards_skipped: int) -> list[Stage]:
        """The stages of the source, and then this job's, with the counts in its manifest."""
        options = self.reader.options
        stage = Stage(
            version=__version__,
            command=self.command,
            inputs=self.files.listed(),
            settings=manifest.settings.published(),
            rows_read=manifest.rows_read,
            rows_written=manifest.rows_written,
            is_of_demo=source_name(options) == "demo",
            shards_skipped=shards_skipped,
            shards=self.shards,
            recipe=manifest.recipe.name if manifest.recipe else None,
            test_sets=list(short_names(manifest.decontamination).values()),
            test_set_fields=list(options.decontaminate_fields),
            exclusions=manifest.exclusions,
            mask_covers=manifest.mask_covers,
            tokenizer=options.tokenizer and tokenizer_name(options.tokenizer),
        )
        return [*_earlier(self.reader), stage]


def _earlier(reader: Reader) -> list[Stage]:
    return reader.origin.manifest.lineage if reader.origin.manifest else []


def _selectors(reader: Reader, options: Options) -> tuple[dict[str, Any], bool]:
    """The selectors for the command, and whether they take no other shards from any source.

    A mirror gives what it has, so the typed selectors might take more from another one.
    """
    selection = reader.selection
    languages, snapshots, buckets = map(selection.count_by, ("language", "snapshot", "bucket"))
    # If a mirror lacks a shard, a range leaves it out, and a single number is an error or a skip.
    keeps_singles = options.on_error == "skip" and not options.in_ranges
    selectors = dict[str, Any](
        shards=options.shards if keeps_singles else [*ranges_of(options.shards)]
    )
    if options.snapshots:
        selectors.update(snapshots=sorted(snapshots))
    is_mirror = isinstance(reader.source, Store) and not reader.origin.manifest
    if not is_mirror or options.listing or options.name != "default":
        return selectors, True
    selectors.update(languages=[*languages], snapshots=sorted(snapshots))
    numbers = [
        n for first, last in next(iter(_ranges(selection).values())) for n in range(first, last + 1)
    ]
    partition = next((name for name in PARTITIONS if {*PARTITIONS[name]} == {*buckets}), None)
    if (
        not partition
        or Selection.grid(languages, snapshots, buckets, numbers).runs != selection.runs
    ):
        return selectors, False
    selectors.update(
        partition=partition,
        shards=numbers if keeps_singles and options.shards else [*ranges_of(numbers)],
    )
    return selectors, True


def _ranges(selection: Selection) -> dict[str, list[tuple[int, int]]]:
    """The first and last number of each run of shards, by their tag with {} for the number."""
    ranges: dict[str, list[tuple[int, int]]] = {}
    for first, length in selection.runs:
        shard = Shard.at(first)
        tag = f"{shard.snapshot}/{{}}/{shard.language}_{shard.bucket}"
        ranges.setdefault(tag, []).append((shard.number, shard.number + length - 1))
    return ranges
