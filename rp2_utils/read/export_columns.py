"""Which columns an export offers: those that it holds, and those that follow from them."""

from collections.abc import Collection
from dataclasses import dataclass

from rp2_utils.corpus.columns import ALL_COLUMNS, META_FIELDS, ROW, TEXT, UPSTREAM
from rp2_utils.corpus.shard import BANDS, bands_column
from rp2_utils.corpus.signals import ALL_SIGNALS, FIELD_SIGNALS
from rp2_utils.errors import UsageError
from rp2_utils.read.signals import WHOLE
from rp2_utils.selecting.exported import ExportSource

# A shard's name gives these.
FROM_SHARD = ("language", "bucket")
FROM_TEXT = ("length", "nlines")
_COMPUTED = (*ALL_SIGNALS, WHOLE, *map(bands_column, BANDS))
# A row has signals if and only if it has any one of these.
NEVER_NULL_SIGNALS = (
    "ccnet_length",
    "ccnet_nlines",
    "ccnet_bucket",
    "rps_doc_word_count",
    "rps_doc_num_sentences",
)


@dataclass(frozen=True)
class ExportColumns:
    export: ExportSource
    compute: str | None = None

    @property
    def held(self) -> list[str]:
        return list(self.export.settings["columns"])

    def _holders(self, column: str) -> list[str] | None:
        """The stored columns to read for this one, or None if the export cannot give it."""
        if not (self.compute and column in _COMPUTED and TEXT in self.held):
            return self._stored_in(column)
        fields = [*FIELD_SIGNALS, *FIELD_SIGNALS.values()]
        return [
            TEXT,
            *(self._stored_in(column) or ()),
            *(one for one in fields if one in self.held),
        ]

    def stores(self, column: str) -> bool:
        return self._stored_in(column) is not None

    def _stored_in(self, column: str) -> list[str] | None:
        held = self.held
        if column in held:
            return [column]
        if column == ROW:  # without ids, a row's place in its file stands in for its number
            return ["doc_id"] if "doc_id" in held else []
        if column in FROM_SHARD or (
            column == "is_duplicate" and self.export.settings["dedupe"] is True
        ):
            return []
        if column in META_FIELDS and "meta" in held:
            return ["meta"]
        if column in (*ALL_SIGNALS, "is_duplicate") and WHOLE in held:
            return [WHOLE]
        if column == "meta" and all(name in (*held, *FROM_SHARD) for name in META_FIELDS):
            return [name for name in META_FIELDS if name in held]
        return None

    def offers(self, column: str) -> bool:
        return self._holders(column) is not None

    def to_read(self, columns: Collection[str]) -> list[str]:
        wanted = {name for column in (*columns, ROW) for name in self._holders(column) or ()}
        if WHOLE not in wanted and wanted & set(ALL_SIGNALS) and (witness := self._witness()):
            wanted.add(witness)
        return [name for name in self.held if name in wanted] or self.held[:1]

    @property
    def shows_who_lacks_signals(self) -> bool:
        return bool(self._witness()) or not self.export.head["gaps"].get("rows_without_signals")

    def _witness(self) -> str | None:
        """A column that tells a row with no signals from one with a signal that is null."""
        return next((name for name in (*NEVER_NULL_SIGNALS, WHOLE) if name in self.held), None)

    def check(self, columns: Collection[str], for_rules: Collection[str] = ()) -> None:
        """Refuse the columns that cannot be had, and say how to export them."""
        lacking = [name for name in columns if not self.offers(name)]
        # Computing cannot make up for a field that the export has in no form.
        for signal, name in FIELD_SIGNALS.items():
            is_lost = not (name in FROM_TEXT or self.stores(name) or self.stores(signal))
            if self.compute and signal in for_rules and is_lost:
                lacking.append(name)
        if for_rules and not self.compute and not lacking and not self.shows_who_lacks_signals:
            lacking = [NEVER_NULL_SIGNALS[0]]
        if not lacking:
            return
        shown = ", ".join(lacking[:5]) + (f" and {len(lacking) - 5} more" if lacking[5:] else "")
        wanted = [name for name in (*self.held, *lacking) if name in (*ALL_COLUMNS, *self.held)]
        layout = "" if set(wanted) <= set(UPSTREAM) else "--layout typed "
        raise UsageError(
            f"the export {self.export.store.label} does not hold {shown}, which this job needs. "
            f"Export again to a new DEST with {layout}--columns {','.join(wanted)}, or use the "
            "export's own source."
        )
