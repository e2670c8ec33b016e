"""`score`: a column with a label's probability under a fastText classifier."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from rp2_utils.classifiers.finding import DEMO_MODEL, find_model
from rp2_utils.classifiers.folding import CachedTable, label_number
from rp2_utils.classifiers.model_file import Header, ModelFile
from rp2_utils.corpus.columns import ALL_COLUMNS, CLUSTER_SIZE, INPUT_IDS, TEXT, TEXT_ALIAS
from rp2_utils.corpus.shard import Shard
from rp2_utils.corpus.signals import SPELLINGS
from rp2_utils.errors import UsageError, storage_errors
from rp2_utils.kernels import scoring
from rp2_utils.kernels.scoring import LABEL_PREFIX, Folded
from rp2_utils.read import arrays
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.step import Step
from rp2_utils.reports import advise
from rp2_utils.steps.apply_recipe import ApplyRecipe, kept_lines, without_lines
from rp2_utils.steps.file_digests import sha256_of_file
from rp2_utils.stored.settings import Settings

# "default" and "lines" are groups in `columns`.
_TAKEN = (*ALL_COLUMNS, *SPELLINGS, CLUSTER_SIZE, INPUT_IDS, "default", "lines", TEXT_ALIAS)


def check_score_names(names: Sequence[str], stored_columns: Collection[str]) -> None:
    taken = {name.lower() for name in (*_TAKEN, *stored_columns)}
    for name in names:
        if name.lower() in taken:
            raise UsageError(f"score: {name} is already a column or a signal. Give another name.")
        taken.add(name.lower())


def score_steps(
    given: Sequence[tuple[str, str, str]], recipe: ApplyRecipe | None
) -> Iterator[Step]:
    if given:
        yield Score(tuple(Classifier.of(*one) for one in given), recipe)


@dataclass(frozen=True)
class Classifier:
    column: str
    # An absolute path, ORG/REPO/FILE@COMMIT on the Hub, or DEMO_MODEL.
    model: str
    table: CachedTable

    @classmethod
    def of(cls, column: str, model: str, label: str) -> Self:
        """Refuses a model or a label that cannot be used."""
        name, path = find_model(model)
        with storage_errors(path), path.open("rb") as file:
            Header.read(file, name)
            table = CachedTable(str(sha256_of_file(str(path))), label.removeprefix(LABEL_PREFIX))
            if not table.is_there:  # or else this has been checked, which can take seconds
                label_number(ModelFile(file, name), table.label)
        if name == DEMO_MODEL:
            logging.getLogger("rp2_utils").warning(
                "The model %s is a toy, so the column %s says nothing of quality.", name, column
            )
        return cls(column, name, table)

    def open(self) -> Folded:
        return self.table.open(lambda: find_model(self.model)[1])


@dataclass(frozen=True)
class Score(Step):
    classifiers: tuple[Classifier, ...]
    # The recipe's step. It comes first, but leaves its rules on these columns to this one.
    recipe: ApplyRecipe | None
    _tables: dict[str, Folded] = field(default_factory=dict, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tables": {}}  # each worker maps the tables itself

    def with_recipe(self, recipe: ApplyRecipe | None) -> Self:
        return replace(self, recipe=recipe)

    @property
    def adds(self) -> Mapping[str, str]:
        return {one.column: "float64" for one in self.classifiers}

    @property
    def reasons(self) -> Sequence[str]:
        if not (step := self.recipe):
            return ()
        rules = (rule for some in step.recipe.rules.values() for rule in some)
        return list(dict.fromkeys(rule.name for rule in rules if step.is_on_scores(rule)))

    def needs(self, shard: Shard) -> Collection[str]:
        return (TEXT,)

    def identity(self, languages: Collection[str]) -> Settings:
        return Settings.of(
            score=[(one.column, one.table.sha256, one.table.label) for one in self.classifiers]
        )

    def prepare(self) -> None:
        if not scoring.is_compiled():
            advise(
                "The scorer was not compiled, so it is some hundred times slower. Install a C "
                "compiler and Python's headers, and then rp2_utils again."
            )
        self.setup()

    def setup(self) -> None:
        for one in self.classifiers:
            if one.column not in self._tables:
                self._tables[one.column] = one.open()

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        for column, table in self._tables.items():
            if column not in rows.built or rows.is_edited:  # `stats` scores before its recipes too
                if column not in rows.built:
                    tally.details["computed"][f"score {column}"] += len(rows)
                rows = rows.with_column(column, arrays.floats(table.scores(rows.column(TEXT))))
        return self.recipe.apply_rules_on_scores(rows, tally) if self.recipe else rows

    def as_after_line_rules(self, rows: Rows) -> Rows:
        """The unedited rows, with the scores that a job gives them: none if no line is left."""
        if not (self.recipe and (rules := self.recipe.recipe.line_rules[rows.shard.language])):
            return rows
        self.setup()
        left = rows.where(rows.scores.present)
        left = left.where(kept_lines(rules, left.scores).aggregate("sum") > 0)
        texts = arrays.strings(without_lines(left, rules))
        for column, table in self._tables.items():
            scores = np.full(len(rows), np.nan)
            scores[np.isin(rows.numbers, left.numbers)] = table.scores(texts)
            rows = rows.with_column(column, arrays.floats(scores))
        return rows
