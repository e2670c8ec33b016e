"""The builder behind both the loading script and `rp2_utils.load_dataset`.

`datasets` patches `open`, `os.path` and `Path` in this module, so it does no I/O of its own.
"""

import inspect
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, ClassVar

import datasets
import pyarrow as pa
from datasets.exceptions import DatasetGenerationError

from rp2_utils.corpus.estimates import Counts, counts_of
from rp2_utils.corpus.shard import HUB_REPOSITORY
from rp2_utils.dest.reuse import digest_of_inputs
from rp2_utils.digests import digest_of
from rp2_utils.errors import Rp2Error, UsageError, storage_error, storage_errors
from rp2_utils.loading import cache
from rp2_utils.loading.datasets_stream import ShardStream, groups_of, spools
from rp2_utils.loading.spool import Journal, warn_of_nulls
from rp2_utils.options.declared import CONFIGS
from rp2_utils.options.parsed import ACCEPTED, Options
from rp2_utils.read.large_fetch import tell_of_reading, tell_of_stream
from rp2_utils.read.reader import Reader, ShardReader
from rp2_utils.read.selection import Demands
from rp2_utils.reports import ReadReport
from rp2_utils.run.loop import job_loop
from rp2_utils.steps.continuing import has_unidentified_steps
from rp2_utils.steps.exclude import exclusion_in
from rp2_utils.steps.pipeline import open_reader
from rp2_utils.steps.validation import TRAIN, VALIDATION, reading_split
from rp2_utils.stored.migrations import EDITION
from rp2_utils.work.look import after_look, refuse_urls

# Our own `load_dataset` passes this, so that a split which is not asked for is not built.
WANTED_SPLITS = "_wanted_splits"
_OWN_ARGUMENTS = set(inspect.signature(datasets.DatasetBuilder.__init__).parameters)


class Config(datasets.BuilderConfig):
    """Names the folder in the cache by `cache_key`, in place of a hash of the arguments."""

    cache_key: str = ""

    def create_config_id(self, config_kwargs: dict[str, Any], custom_features: Any = None) -> str:
        return str(super().create_config_id({"rows": self.cache_key}, custom_features))


class RedPajamaV2Builder(datasets.ArrowBasedBuilder):
    BUILDER_CONFIG_CLASS = Config
    BUILDER_CONFIGS: ClassVar = [Config(name, datasets.Version("1.0.0")) for name in CONFIGS]
    DEFAULT_CONFIG_NAME = "default"

    def __init__(self, **arguments: Any) -> None:
        # Parsed here, because `datasets` would set them on the config unchecked.
        given = {key: arguments.pop(key) for key in set(arguments) - _OWN_ARGUMENTS}
        if arguments.get("data_dir") or arguments.get("data_files"):
            raise UsageError("data_dir and data_files do not apply. Use source and listing.")
        wanted = given.pop(WANTED_SPLITS, None) or (TRAIN, VALIDATION)
        given["name"] = arguments.get("config_name")
        options = Options.parse(given, ACCEPTED["load_dataset"])
        self.reader = reader = open_reader(options, Demands(token=arguments.get("token")))
        self._splits = wanted if options.validation else [TRAIN]
        reading_split(reader, self._splits[0]).announce()
        self.journals = {split: Journal.temporary(reader) for split in self._splits}
        self.reports: dict[str, ReadReport] = {}
        arguments["config_name"] = options.name
        self._readers = {split: reading_split(reader, split) for split in self._splits}
        self._survivors: dict[str, ShardReader] = {}
        # The sample is the same through any endpoint of the Hub.
        is_on_hub = reader.options.name == "sample" and not reader.options.source
        source = HUB_REPOSITORY if is_on_hub else reader.source.label
        identities = [one.identity() for one in self._readers.values()]
        # A correction of the rules gives another key, so that the rows are made again.
        self._key = digest_of([EDITION, identities, source, reader.origin.index.digest()])
        if has_unidentified_steps(reader):  # its rows are of use to this call alone
            self._key = uuid.uuid4().hex[:16]
        with storage_errors(arguments.get("cache_dir") or "the datasets cache"):
            super().__init__(**arguments, cache_key=self._key)

    def as_streaming_dataset(self, *args: Any, **arguments: Any) -> Any:
        refuse_urls(self.reader, "A stream")
        self._look()
        tell_of_stream(self.reader)
        return super().as_streaming_dataset(*args, **arguments)

    def _look(self, workers: int | None = None) -> None:
        """Find the texts that `exclude` names. The folder in the cache stays the same."""
        if exclusion_in(self.reader.steps):
            with job_loop(replace(self.reader.options, workers=workers).running) as loop:
                self.reader = after_look(self.reader, loop)
            self._readers = {split: reading_split(self.reader, split) for split in self._splits}
            self.journals = {split: Journal.temporary(self.reader) for split in self._splits}

    def _cached(self, folder: str) -> cache.CachedBuild:
        return cache.CachedBuild(self._fs, folder, self.dataset_name)

    def _info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo(
            description="RedPajama-Data-V2: web text in five languages, with quality signals.",
            homepage="https://github.com/togethercomputer/RedPajama-Data",
            features=datasets.Features.from_arrow_schema(self.reader.schema),
        )

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        """Sends no request. The bundled index says which of the selection's files do not exist."""
        selection = self.reader.selection
        missing = self.reader.origin.index.within(selection)
        generators = []
        for split, reader in self._readers.items():
            reader = reader.leaving_out(missing)
            if len(selection) <= len(missing.files) and not any(map(reader.paths, selection)):
                raise UsageError(
                    f"the documents of every selected shard ({selection[0].tag}) are listed as "
                    "missing, so there are no rows. Select more shards."
                )
            arguments = {"groups": groups_of(selection), "reader": reader}
            arguments |= {"survivors": self._survivors.get(split), "journal": self.journals[split]}
            generators.append(datasets.SplitGenerator(split, arguments))
        return generators

    def _generate_tables(
        self, groups: list[range], reader: Reader, survivors: ShardReader | None, journal: Journal
    ) -> Iterator[tuple[str, pa.Table]]:
        """With dedupe="selection", the `survivors` of a first pass take the reader's place."""
        shards = (reader.selection[position] for group in groups for position in group)
        for shard, spool in spools(survivors or reader, shards, journal, reads_ahead=True):
            for number in range(spool.page_count):
                yield f"{shard.tag}/{number}", spool.page(number)

    def _get_examples_iterable_for_split(self, split_generator: Any) -> ShardStream:
        self.reader.refuse_selection_dedupe("streaming")
        warn_of_nulls(self.reader)
        arguments = split_generator.gen_kwargs
        # The stream yields single rows, because a stream of tables loses rows when it resumes after
        # `map` or `filter`.
        features = self._info().features
        return ShardStream(
            arguments,
            features if features == self.info.features else None,
            reads_ahead=self.reader.options.connections is not None,
        )

    def download_and_prepare(self, output_dir: Any = None, **arguments: Any) -> None:
        """Build the dataset in the cache, unless the one that is there can be reused."""
        self._look(arguments.get("num_proc"))
        self._inputs, self.reports = digest_of_inputs(self.reader), {}
        if (exclusion := exclusion_in(self.reader.steps)) and exclusion.takes_copies:
            self._inputs = digest_of([self._inputs, exclusion.identity(())])
        with storage_errors(output_dir or self._cache_dir_root):
            if output_dir is None and self.reader.skips_errors:
                # A build that may lack shards goes beside a whole one, and does not replace it.
                cached = self._cached(self._cache_dir)
                if cached.is_whole() and not cached.reusable_reports(self._inputs):
                    output_dir = f"{self._cache_dir}-with-skips"
            super().download_and_prepare(output_dir, **arguments)
            # Checked afterwards: another process may have built it while we waited for the lock.
            cached = self._cached(self._output_dir)
            self.reports = self.reports or cached.reusable_reports(self._inputs)
            if not self.reports:
                arguments["download_mode"] = datasets.DownloadMode.FORCE_REDOWNLOAD
                super().download_and_prepare(output_dir, **arguments)

    def _download_and_prepare(
        self, dl_manager: Any, verification_mode: Any, **arguments: Any
    ) -> None:
        if self._output_dir.endswith(".incomplete"):
            self._cached(self._output_dir.removesuffix(".incomplete")).refuse_foreign_files()
        # A forced rebuild may rightly differ from the counts of the last one.
        self.info.splits = None
        root, workers = self._cache_dir_root, arguments.get("num_proc")
        with ExitStack() as stack:
            if self.reader.options.dedupe == "selection":
                for split, reader in self._readers.items():
                    first_pass = cache.survivors_of(reader, root, f"{self._key}-{split}", workers)
                    self._survivors[split] = stack.enter_context(first_pass)
            else:  # each split reads every shard
                counts = sum((counts_of(one.selection) for one in self._readers.values()), Counts())
                tell_of_reading(self._readers[self._splits[0]], counts)
            super()._download_and_prepare(dl_manager, verification_mode, **arguments)
        for split in self._readers:
            if not self.info.splits[split].num_examples:
                raise UsageError(
                    f"no row is left for the {split} split: every document was dropped, skipped or "
                    "in the other split. Loosen the filter or select more shards; `rp2 stats` "
                    "shows what each rule drops."
                )
        self.reports = {split: journal.report() for split, journal in self.journals.items()}
        self._cached(self._output_dir).save(self._inputs, self.reports)

    def _prepare_split_single(self, *args: Any, **arguments: Any) -> Iterator[Any]:
        """Write one process's part of a split, and let our own errors through.

        `datasets` would hide them behind an error whose message names no cause.
        """
        try:
            yield from super()._prepare_split_single(*args, **arguments)
            return
        except (DatasetGenerationError, OSError) as error:
            cause = error if isinstance(error, OSError) else error.__cause__
            if not isinstance(cause, Rp2Error | OSError):
                raise
        # Raised out here, so that the two errors do not refer to each other, which breaks pickling.
        # `datasets` would take an OSError for a missing data file.
        raise storage_error(self._cache_dir_root, cause) if isinstance(cause, OSError) else cause
