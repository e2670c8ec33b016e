"""From a build's options to its reader, format and quotas. Unusable options are refused here."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa

from rp2_utils.corpus.columns import INPUT_IDS, LISTED_DIGEST, LISTED_URL, ROW
from rp2_utils.corpus.estimates import counts_of
from rp2_utils.corpus.shard import Shard
from rp2_utils.dest.lineage import Lineage
from rp2_utils.dest.writers import Writer, format_named
from rp2_utils.errors import UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.selection import Demands, refuse_whole_corpus
from rp2_utils.read.step import Step
from rp2_utils.reports import advise
from rp2_utils.run.memory import spare_bytes
from rp2_utils.steps.continuing import continuing
from rp2_utils.steps.document_keys import KeyColumns
from rp2_utils.steps.pipeline import open_reader, recipes_for, with_steps_and_columns
from rp2_utils.steps.tokenize import BoundTokens, Tokenize
from rp2_utils.steps.tokenizer_files import TokenizerFiles, open_tokenizer
from rp2_utils.steps.validation import IS_HELD_OUT, TRAIN, VALIDATION, MarkSplit, reading_split
from rp2_utils.storage.source import TOKENIZER_FOLDER
from rp2_utils.stored.manifests import BuildManifest
from rp2_utils.stored.settings import Settings
from rp2_utils.token_builds.budget import Quota, quotas_of, with_mixed_languages
from rp2_utils.token_builds.copies import COPIES, counting_copies
from rp2_utils.token_builds.earlier_builds import used_up_by_excluded
from rp2_utils.token_builds.file_sizes import stored_file_size
from rp2_utils.token_builds.formats import BUILD_FORMATS, LLMC
from rp2_utils.token_builds.llmc_limits import check_file_size
from rp2_utils.token_builds.special_tokens import start_and_end

# The options that decide a build's files, beside those that decide its rows.
_OWN_SETTINGS = (
    *(Settings.tokens, Settings.rows, Settings.mix, Settings.spread, Settings.seed),
    Settings.format,
)
ID_COLUMNS = ("doc_id", "url", "digest")


@dataclass(frozen=True)
class BuildSetup:
    reader: Reader  # its columns are those that are staged
    tokenize: Tokenize | None
    writer: Writer
    schema: pa.Schema  # of the files
    quotas: list[Quota]
    settings: Settings  # without `file_size`, until that is known
    tokenizer_files: TokenizerFiles | None

    @classmethod
    def of(
        cls, options: Options, earlier: BuildManifest | None, stand_in: Reader | None = None
    ) -> Self:
        """Set a build up. `earlier` is DEST's manifest, if it has one.

        With a `stand_in`, that reader is used and the source is not opened.
        """
        finished = earlier if earlier and earlier.complete else None
        options = with_mixed_languages(options)
        default_format = "megatron" if options.tokenizer else "parquet"
        name = format_named(options.format or default_format, BUILD_FORMATS)
        writer, options = BUILD_FORMATS[name], replace(options, format=name)
        _check(options, writer)
        files, tokenize, named = None, None, Settings()
        if options.tokenizer:
            files = open_tokenizer(
                options.tokenizer, finished.settings.tokenizer if finished else None
            )
            tokenize = Tokenize.of(files, *start_and_end(files, options, earlier))
            if name == LLMC:
                check_file_size(options.file_size, files.tokenizer.dtype.itemsize)
            if name == "nanotron":
                # A finished build keeps its name for the tokenizer, even if that has moved.
                recorded = finished and finished.settings.tokenizer_name
                named = Settings.of(tokenizer_name=recorded or _name_for_nanotron(files))
        if writer.holds_tokens_alone:
            options = replace(options, columns=("doc_id",))
        if stand_in:
            partition = stand_in.options.partition
            bare = replace(stand_in, options=replace(options, partition=partition))
            reader = with_steps_and_columns(bare, recipes_for(options, bare.origin))
        else:
            reader = open_reader(options, Demands(default_partition="head_middle"))
        if earlier:
            reader = continuing(reader, earlier.settings, earlier.step_files, not finished)
        reader.refuse_selection_dedupe("a build")
        reader = counting_copies(reader)
        if writer.holds_tokens_alone:
            _refuse_unused_scores(reader)
        if options.split == VALIDATION:
            reader = reading_split(reader, VALIDATION)

        columns = [name for name in reader.columns if not tokenize or name != INPUT_IDS]
        steps = [MarkSplit(options.validation), *([tokenize] if tokenize else [])]
        steps += [BoundTokens(*options.doc_tokens)] if options.doc_tokens else []
        staged = reader.with_steps(steps, (*columns, *(tokenize.adds if tokenize else ())))
        schema = staged.schema
        if tokenize and writer.holds_tokens_alone:
            schema = pa.schema([schema.field(INPUT_IDS)], named)
        elif tokenize:
            schema = schema.set(len(schema) - 1, pa.field(INPUT_IDS, pa.list_(pa.int32())))
        settings = staged.identity() | Settings.of(
            **{key: getattr(options, key) for key in _OWN_SETTINGS}
        )
        if file_size := options.file_size or stored_file_size(earlier, settings):
            settings |= Settings.of(file_size=file_size)
        marks = (ROW, IS_HELD_OUT, *([COPIES] if options.copies else []))
        staged = staged.with_steps([], (*staged.columns, *marks))
        if writer.holds_tokens_alone:
            urls = KeyColumns(url="url" if reader.origin.offers("url") else None)
            digests = KeyColumns(digest=KeyColumns.of(reader.origin).digest)
            listings = _ListKey("url", LISTED_URL, urls), _ListKey("digest", LISTED_DIGEST, digests)
            staged = staged.with_steps(listings, (*staged.columns, LISTED_URL, LISTED_DIGEST))
        quotas = quotas_of(reader.options, reader.selection)
        return cls(staged, tokenize, writer, schema, quotas, settings | named, files)

    def without_used_up_shards(self) -> Self:
        is_used_up = used_up_by_excluded(self.reader, self.settings)
        return replace(self, quotas=[replace(one, is_used_up=is_used_up) for one in self.quotas])

    @property
    def splits(self) -> list[str]:
        options = self.reader.options
        has_both = options.validation and options.split == TRAIN
        return [TRAIN, VALIDATION] if has_both else [options.split]

    def lineage(self) -> Lineage:
        """The command lacks `file_size`, which is settled once the shards are drawn."""
        options = replace(self.reader.options, file_size=None)
        if self.writer.holds_tokens_alone:  # the user gave none
            options = replace(options, columns=())
        return Lineage.of("build", self.reader, options, self.tokenizer_files)

    def tokenizer_copies(self) -> dict[str, bytes]:
        """The content of each file in the build's copy of its tokenizer, by its path."""
        contents = self.tokenizer_files.contents() if self.tokenizer_files else {}
        return {f"{TOKENIZER_FOLDER}/{name}": data for name, data in contents.items()}

    @property
    def work_compression(self) -> str | None:
        """How work files are compressed. Token ids hardly compress, so theirs are not."""
        return None if self.writer.holds_tokens_alone else "zstd"

    def warn_of_shortfalls(self) -> None:
        for quota in (one for one in self.quotas if one.target < math.inf):
            if_average = quota.estimate(counts_of(quota.selection))
            estimate = if_average * self.reader.origin.fullness(quota.selection)
            # The source's size is a rough guide, so alone it must fall short tenfold.
            if estimate < quota.target and min(if_average, 10 * estimate) < quota.target:
                rounded = float(f"{estimate:.2g}")
                advise(
                    "By the corpus's averages and the source's size, there are about %s %s (%s) "
                    "before any filter, and %s are asked for. If they fall short, the build fails "
                    "once every shard has been read.",
                    *(f"{rounded:,.0f}", quota.unit, quota.name, f"{quota.target:,}"),
                )


@dataclass(frozen=True)
class _ListKey(Step):
    """Adds a key for `ids/`. It decides no row, and so is no part of the build's settings.

    A source that lacks the key gives null for a URL, and our digest of the text for a digest.
    """

    key: str
    listed_as: str
    columns: KeyColumns

    @property
    def label(self) -> None:
        return None

    @property
    def adds(self) -> Mapping[str, str]:
        return {self.listed_as: "string"}

    def needs(self, shard: Shard) -> Collection[str]:
        return self.columns.needed

    def identity(self, languages: Collection[str]) -> Settings:
        return Settings()

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        return rows.with_column(self.listed_as, self.columns.keys_of(rows).column(self.key))


def _name_for_nanotron(files: TokenizerFiles) -> str:
    """The tokenizer's name for `.ds.metadata`, with a warning if nanotron could not use it.

    nanotron splits the file's first line at the bar, and hands the name to `AutoTokenizer`.
    """
    if not files.is_found_at_home or {"|", "\n"} & set(files.home):
        advise(
            "nanotron cannot load tokenizer %s, though datatrove reads this build. For nanotron, "
            "give a Hub name, or a folder with a tokenizer.json and no | in its path.",
            files.tokenizer.name,
        )
    return files.home


def _check(options: Options, writer: Writer) -> None:
    if not (options.tokens or options.rows):
        refuse_whole_corpus(options)
    spare_bytes(options.running)  # raises if --memory is too low
    needs_tokenizer = {
        "a budget in tokens": options.tokens,
        f"format {options.format}": writer.holds_tokens_alone,
        "eos_token": options.eos_token,
        "bos_token": options.bos_token,
        "doc_tokens": options.doc_tokens,
    }
    for what, is_given in needs_tokenizer.items():
        if is_given and not options.tokenizer:
            too = ", and --format parquet to keep the columns" if options.columns else ""
            raise UsageError(
                f"{what} needs a tokenizer. Pass one, as in --tokenizer openai-community/gpt2{too}."
            )
    if writer.holds_tokens_alone and options.columns:
        raise UsageError(
            f"format {options.format} holds tokens alone. Drop columns, or use format parquet."
        )
    if options.file_size == 0:
        raise UsageError("file_size is 0. Write a size such as 1GB.")


def _refuse_unused_scores(reader: Reader) -> None:
    examples = list(reader.selection.examples())
    used = {name for step in reader.steps for shard in examples for name in step.needs(shard)}
    for name in reader.options.score_names:
        if name not in used:
            raise UsageError(
                f"score: nothing uses {name}, and a {reader.options.format} build has no place for "
                "it. Name it in --copies or in a recipe, or leave it out."
            )
