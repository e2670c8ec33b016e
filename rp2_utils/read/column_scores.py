"""Signals that are already numbers: those of a typed export, and those that are computed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from rp2_utils.read import arrays
from rp2_utils.read.arrays import Floats, Ints, Mask
from rp2_utils.read.scores import LineScores


@dataclass(frozen=True)
class ColumnScores:
    """Offers what `Scores` does. `places` picks this batch's rows among those of the columns."""

    columns: Mapping[str, Floats | LineScores]
    places: Ints
    present: Mask
    path: str

    @classmethod
    def from_arrow(
        cls, columns: Mapping[str, pa.Array], present: Mask, path: str
    ) -> "ColumnScores":
        converted = {
            name: _line_scores(column) if pa.types.is_list(column.type) else _floats(column)
            for name, column in columns.items()
        }
        return cls(converted, np.arange(len(present)), present, path)

    def __len__(self) -> int:
        return len(self.places)

    def of(self, chosen: Ints | Mask) -> "ColumnScores":
        return replace(self, places=self.places[chosen], present=self.present[chosen])

    def has(self, name: str) -> bool:
        return name in self.columns

    def of_documents(self, name: str) -> Floats:
        column = self.columns[name]
        assert isinstance(column, np.ndarray)
        return column[self.places]

    def of_lines(self, name: str) -> LineScores:
        column = self.columns[name]
        assert isinstance(column, LineScores)
        starts, counts = column.offsets[self.places], np.diff(column.offsets)[self.places]
        offsets = np.append(0, np.cumsum(counts))
        lines = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts)
        return LineScores(column.scores[lines], offsets, column.present[self.places])

    def line_spans(self, name: str) -> None:
        """The columns do not say where the lines are, so those are found in the text."""

    def json_maps(self) -> list[Any]:
        raise NotImplementedError("an export offers quality_signals only if it holds that column")


def _floats(column: pa.Array) -> Floats:
    return np.where(arrays.is_valid(column), arrays.as_numpy(column, np.float64), np.nan)


def _line_scores(column: pa.Array) -> LineScores:
    offsets = arrays.as_numpy(column.offsets, np.int32).astype(np.int64)
    return LineScores(_floats(column.values), offsets, arrays.is_valid(column))
