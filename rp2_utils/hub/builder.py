"""The builder behind both the loading script and `rp2_utils.load_dataset`.

`datasets` patches `open`, `os.path` and `Path` in this module, so it does no I/O of its own.
"""

import inspect
from collections.abc import Iterator
from typing import Any, ClassVar

import datasets
import pyarrow as pa
from datasets.exceptions import DatasetGenerationError

from rp2_utils.corpus.options import CONFIGS, READING, Options
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import DOCUMENTS
from rp2_utils.corpus.stored import digest_of
from rp2_utils.errors import Rp2Error, UsageError
from rp2_utils.hub import builds
from rp2_utils.hub.stream import ShardStream, groups_of
from rp2_utils.read.reader import ShardReader
from rp2_utils.read.request import Request
from rp2_utils.read.schema import schema_of
from rp2_utils.read.spool import Spool

# Raise this when the same options come to give other rows, so that old caches are not reused.
ROWS_VERSION = 1
_OWN_ARGUMENTS = set(inspect.signature(datasets.DatasetBuilder.__init__).parameters)


class Config(datasets.BuilderConfig):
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
        options = Options.parse({"name": arguments.get("config_name"), **given}, READING)
        self.request = Request.of(options, token=arguments.get("token"))
        self._reader: ShardReader = self.request.reader
        reader, selection = self.request.reader, self.request.selection
        if len(reader.index.gaps(selection, DOCUMENTS)) == len(selection):
            raise UsageError(
                f"the documents of every selected shard ({selection[0].tag}) are listed as "
                "missing, so there are no rows. Select more shards."
            )
        self.request.announce()
        key = [
            ROWS_VERSION,
            self.request.rows_identity(),
            reader.source.label,
            reader.index.digest(),
        ]
        super().__init__(**arguments | {"config_name": options.name}, cache_key=digest_of(key))

    def _info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo(
            description="RedPajama-Data-V2: web text in five languages, with quality signals.",
            homepage="https://github.com/togethercomputer/RedPajama-Data",
            features=datasets.Features.from_arrow_schema(schema_of(self.request.reader.columns)),
        )

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        selection = self.request.selection
        gen_kwargs = {
            "groups": groups_of(selection),
            "selection": selection,
            "reader": self._reader,
        }
        return [datasets.SplitGenerator(datasets.Split.TRAIN, gen_kwargs)]

    def _generate_tables(
        self, groups: list[range], selection: Selection, reader: ShardReader
    ) -> Iterator[tuple[str, pa.Table]]:
        for shard in (selection[position] for group in groups for position in group):
            with Spool(reader, shard) as spool:
                if spool.skipped:
                    builds.mark_skipped(self._fs, self._output_dir, shard)
                for number in range(spool.page_count):
                    yield f"{shard.tag}/{number}", spool.page(number)

    def _get_examples_iterable_for_split(self, split_generator: Any) -> ShardStream:
        self.request.refuse_selection_dedupe("streaming")
        # Rows one by one: a stream of tables loses rows when it resumes after map or filter.
        features = self._info().features
        identity = digest_of(self.request.rows_identity())
        typed = features if features == self.info.features else None
        return ShardStream(split_generator.gen_kwargs, identity, typed)

    def download_and_prepare(self, output_dir: Any = None, **arguments: Any) -> None:
        self._inputs, self._built = builds.inputs_stamp(self.request), False
        super().download_and_prepare(output_dir, **arguments)
        # Checked afterwards, since another process may have built it while we waited for the lock.
        if not self._built and builds.is_stale(self._fs, self._output_dir, self._inputs):
            arguments["download_mode"] = datasets.DownloadMode.FORCE_REDOWNLOAD
            super().download_and_prepare(output_dir, **arguments)

    def _download_and_prepare(
        self, dl_manager: Any, verification_mode: Any, **arguments: Any
    ) -> None:
        # A forced rebuild may rightly differ from the counts of the last one.
        self.info.splits, self._built = None, True
        workers = arguments.get("num_proc")
        with builds.reader_for(self.request, self._cache_dir_root, workers) as self._reader:
            super()._download_and_prepare(dl_manager, verification_mode, **arguments)
        if not self.info.splits["train"].num_examples:
            raise UsageError(
                "no row is left: every document of the selection was dropped or skipped. "
                "Loosen the filter or select more shards; `rp2 stats` shows what each rule drops."
            )
        builds.record_inputs(self._fs, self._output_dir, self._inputs)

    def _prepare_split_single(self, *args: Any, **arguments: Any) -> Iterator[Any]:
        """Runs in each process. `datasets` would hide our error behind one with no cause in it."""
        try:
            yield from super()._prepare_split_single(*args, **arguments)
        except DatasetGenerationError as error:
            if isinstance(error.__cause__, Rp2Error):
                raise error.__cause__ from None
            raise
