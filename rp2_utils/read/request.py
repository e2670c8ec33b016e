"""From a user's options to a reader and the shards to give it."""

import logging
from dataclasses import dataclass
from typing import Any, Self

from rp2_utils.corpus.columns import choose_columns
from rp2_utils.corpus.index import Index
from rp2_utils.corpus.options import Options
from rp2_utils.corpus.recipe_file import load_recipe
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import DOCUMENTS, DUPLICATES, SIGNALS
from rp2_utils.errors import UsageError
from rp2_utils.read.reader import Reader
from rp2_utils.transfer.locate import source_of
from rp2_utils.transfer.select import select, without_tail

log = logging.getLogger("rp2_utils")


@dataclass(frozen=True)
class Request:
    options: Options
    selection: Selection
    reader: Reader

    @classmethod
    def of(
        cls, options: Options, extra_columns: tuple[str, ...] = (), token: str | bool | None = None
    ) -> Self:
        """Refuses all that cannot work, before any shard is transferred."""
        columns = choose_columns(options.layout, options.columns, extra_columns)
        recipe = load_recipe(options.filter) if options.filter else None
        if recipe:
            options = without_tail(options, "a filter")
            recipe.check_applies(options.languages)
        source = source_of(options, token)
        selection = select(options, source, token)
        if recipe:
            recipe.check_applies(selection.count_by("language"))
        skip = options.on_error == "skip"
        reader = Reader(source, Index.in_force(), columns, options.dedupe is True, recipe, skip)
        return cls(options, selection, reader)

    def rows_identity(self) -> dict[str, Any]:
        """The options that decide the rows, normalised. Stored formats compare and hash this."""
        recipe, languages = self.reader.recipe, self.selection.count_by("language")
        return {
            "shards": self.selection.digest(),
            "dedupe": self.options.dedupe,
            "filter": recipe.describe(languages) if recipe else None,
            "columns": list(self.reader.columns),
        }

    def refuse_selection_dedupe(self, what: str) -> None:
        if self.options.dedupe == "selection":
            raise UsageError(
                f'{what} cannot use dedupe="selection", which needs a full pass first. '
                "Run `rp2 export DEST --dedupe selection` and read the export, or use dedupe=True."
            )

    def announce(self) -> None:
        """Warn, once, of the gaps that are known before any transfer."""
        reader = self.reader
        effects = {
            DOCUMENTS: "They give no rows.",
            SIGNALS: "Their rows are "
            + ("dropped." if reader.recipe else "kept, with no signals."),
        }
        if reader.dedupe:
            effects[DUPLICATES] = (
                "By the producer's convention they have no duplicates, but the files may be lost. "
                'dedupe="selection" does not depend on them.'
            )
        for component, effect in effects.items():
            gaps = reader.index.gaps(self.selection, component)
            if shards := [shard for shard in gaps if component in reader.listed(shard)]:
                log.warning(
                    "The %s file of %d shard(s), such as %s, is listed as missing. %s",
                    *(component, len(shards), shards[0].tag, effect),
                )
        if reader.dedupe and (tails := self.selection.count_by("bucket")["tail"]):
            log.warning(
                "No duplicates are published for tail shards, so all rows of %d of them are kept. "
                'Use dedupe="selection", or partition="head_middle".',
                tails,
            )
