"""`steps`: running a user's `Keep`, `Edit` and `Annotate`, and checking what they return."""

import logging
import struct
from collections.abc import Awaitable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import ALL_COLUMNS, CLUSTER_SIZE, INPUT_IDS, TEXT, TEXT_ALIAS
from rp2_utils.corpus.shard import Shard
from rp2_utils.corpus.signals import SPELLINGS
from rp2_utils.errors import UsageError
from rp2_utils.options.declared import UserStep
from rp2_utils.options.values import unknown
from rp2_utils.read.arrays import type_named
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.step import Step
from rp2_utils.steps.declarations import Annotate, Edit, FilesOfSteps
from rp2_utils.steps.exclude import EXCLUDED_COPY
from rp2_utils.steps.read_files import ReadFiles
from rp2_utils.steps.recipe import (
    EXCLUDED,
    NO_COPIES,
    REASONS,
    STEP_REASONS,
    TOO_FEW_TOKENS,
    TOO_MANY_TOKENS,
    Recipe,
)
from rp2_utils.steps.step_inputs import StepInputs
from rp2_utils.steps.user_function import FAILURES, UserFunction
from rp2_utils.stored.manifests import StepFiles
from rp2_utils.stored.settings import PlacedStep, Settings, StepDescription, step_key


def user_steps(reader: Reader, recipes: Sequence[Recipe]) -> Iterator[Step]:
    files, taken = FilesOfSteps(), {*REASONS, *STEP_REASONS}
    if reader.options.exclude:
        taken.update((EXCLUDED, EXCLUDED_COPY))
    if reader.options.doc_tokens:
        taken.update((TOO_FEW_TOKENS, TOO_MANY_TOKENS))
    if reader.options.copies:
        taken.add(NO_COPIES)
    for recipe in recipes:
        taken.update(rule.name for rules in recipe.rules.values() for rule in rules)
    known = [*ALL_COLUMNS, *reader.origin.stored_columns, *reader.options.score_names]
    has_own_text_column = TEXT_ALIAS in known and TEXT_ALIAS in reader.origin.column_types
    declared = (
        (given, step)
        for given, one in enumerate(reader.options.steps)
        for step in (files.steps(one) if isinstance(one, str) else [one])
    )
    for place, (given, step) in enumerate(declared):
        is_column = isinstance(step, Annotate)
        name = _name_of(step, taken | {*known, CLUSTER_SIZE, INPUT_IDS} if is_column else taken)
        columns = {TEXT: TEXT, "doc_id": "doc_id"}
        for column in step.columns:
            columns[column] = (
                column if column in known else SPELLINGS.get(column.lower(), column.lower())
            )
            if columns[column] == TEXT_ALIAS and not has_own_text_column:
                columns[column] = TEXT
            if columns[column] not in known:
                raise UsageError(f"step {name}: the column {unknown(column, known)}")
        kind = _Annotate if is_column else _Edit if isinstance(step, Edit) else _Keep
        function = UserFunction(name, step.function, step.batched, gives_lists=is_column)
        description = StepDescription(type(step).__name__, "", None, step.batched, step.type_name)
        own = kind(function, columns, place, given, description.with_version(step.version or ""))
        yield (
            own if step.version is not None else own.identified_by(_inputs_of(step, name, columns))
        )
        taken.add(name)
        if is_column:
            known.append(name)
            has_own_text_column |= name == TEXT_ALIAS


def _name_of(step: UserStep, taken: Collection[str]) -> str:
    """The name that the user gave, or else the function's, with a number if that is taken."""
    if step.name in taken:
        raise UsageError(
            f"the name {step.name!r} is taken by a rule, step or column. Give another."
        )
    own = getattr(step.function, "__name__", type(step.function).__name__)
    name = stem = step.name or (
        type(step).__name__.lower() if own in ("<lambda>", "partial") else own
    )
    number = 1
    while name in taken:
        name = f"{stem}_{(number := number + 1)}"
    return str(name)


def _inputs_of(step: UserStep, name: str, columns: Collection[str]) -> StepInputs:
    try:
        return StepInputs.of(step.function, sorted(columns))
    except RecursionError:
        raise UsageError(
            f"step {name} uses values that are nested too deep. Give it a version."
        ) from None


@dataclass(frozen=True)
class OwnStep(Step):
    """One of the user's steps."""

    function: UserFunction
    # Each column that the function gets, by the name that the user gave it.
    columns: Mapping[str, str]
    # Its position among the user's steps, and that of the value of `steps` which gave it.
    place: int
    given: int
    description: StepDescription
    # None if a version stands for them.
    inputs: StepInputs | None = None
    read: ReadFiles | None = None
    # Why it cannot continue the work that it was last compared with.
    changes: Sequence[str] = ()

    @property
    def name(self) -> str:
        return self.function.name

    @property
    def label(self) -> str:
        return step_key(self.name)

    @property
    def _recorded_files(self) -> Collection[str]:
        return self.description.inputs.files if self.description.inputs else ()

    @property
    def files(self) -> StepFiles:
        written = self.inputs.written if self.inputs else ()
        read = self.read.digests() if self.read else {}
        return StepFiles(read, [one for one in (*self._recorded_files, *read) if one in written])

    @property
    def reasons(self) -> Sequence[str]:
        return (self.name,)

    def needs(self, shard: Shard) -> Collection[str]:
        return list(self.columns.values())

    def identity(self, languages: Collection[str]) -> Settings:
        return Settings.of_step(self.name, (self.place, self.description))

    def identified_by(self, inputs: StepInputs) -> Self:
        """Their digest becomes its version, which a user can pass as `version=` to reuse work."""
        description = self.description.with_inputs(digests := inputs.digests())
        return replace(self, description=description, inputs=inputs, read=ReadFiles(digests, {}))

    @property
    def unidentified(self) -> str | None:
        """The type of a value that it uses and that cannot be compared between runs, if any."""
        return self.inputs.unidentified if self.inputs else None

    def continuing(self, recorded: PlacedStep, files: StepFiles, is_replaceable: bool) -> Self:
        """The step under the identity that some work has recorded, if it gives the same results.

        Work `is_replaceable` if another identity only has it done again.
        """
        (place, then), now = recorded, self.description
        if self.inputs:
            self.inputs.written.add(files.written)
        if (place, then.kind, then.batched, then.type) != (
            self.place,
            now.kind,
            now.batched,
            now.type,
        ):
            return self
        read = ReadFiles(then.inputs, files.read) if then.inputs else None
        if self.inputs and then.inputs and read:
            if not (changes := self.inputs.changes_since(then.inputs, read, is_replaceable)):
                return replace(self, description=then, read=read)
            # With another cache, only DEST may know of a file that was read.
            apart = self.identified_by(self.inputs.apart_from(read)) if then == now else self
            return replace(apart, changes=changes)
        if then.version != now.version:
            unknown = "perhaps its code, or something that it uses, which that work does not list"
            return replace(self, changes=[unknown if self.inputs else "its version"])
        return self if self.inputs else replace(self, description=then, read=read)

    def prepare(self) -> None:
        if self.unidentified:
            logging.getLogger("rp2_utils").warning(
                "Step %s uses a %s, which cannot be compared between runs. This run goes ahead. "
                'For a later one to reuse its work, give the step version="%s".',
                *(self.name, self.unidentified, self.description.version),
            )

    def setup(self) -> None:
        if self.inputs:
            self.inputs.check_modules_here(self.function.name)
        with self._watched():
            self.function.setup()

    def _watched(self) -> AbstractContextManager[None]:
        return self.inputs.watching(self.read) if self.inputs and self.read else nullcontext()

    def _results(self, rows: Rows) -> Sequence[Any]:
        columns = {key: rows.column(name) for key, name in self.columns.items()}
        with self._watched():
            results = self.function(columns)
        # By now the step has loaded what it reads, and shown what it writes.
        if self.inputs and self.read:
            self.inputs.check_files_here(self.function.name, self._recorded_files, self.read)
        return results

    def _refusal(self, rows: Rows, place: int, value: object, wanted: str) -> Exception:
        cause = f"it returned {repr(value)[:80]}, which is not {wanted}"
        return self.function.failure(f"on {rows.shard.id_prefix}{rows.numbers[place]}", cause)


class _Keep(OwnStep):
    def apply(self, rows: Rows, tally: Tally) -> Rows:
        keep = np.empty(len(rows), bool)
        for place, value in enumerate(self._results(rows)):
            # Arrow gives null for a comparison with null, and that must not pass for false.
            is_unknown = value is None and self.description.batched
            if is_unknown or (verdict := _truth_of(value)) is None:
                raise self._refusal(rows, place, value, "true or false")
            keep[place] = verdict
        return tally.keep(self.function.name, rows, keep)


def _truth_of(value: Any) -> bool | None:
    """The verdict, or None if Python would take the value for true whatever was meant by it."""
    if isinstance(value, pa.Scalar):
        return None if value.as_py() is None else _truth_of(value.as_py())
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return _truth_of(value.to_pylist())
    if isinstance(value, str | bytes):
        word = value.decode("latin-1") if isinstance(value, bytes) else value
        return None if word.strip().lower() == "false" else bool(value)
    if isinstance(value, Mapping | tuple | Iterator | Awaitable | BaseException) or callable(value):
        return None
    if isinstance(value, list | set) and any(map(_is_verdict, value)):
        return None
    try:
        return None if value != value else bool(value)  # NaN differs from itself
    except (ValueError, TypeError, RuntimeError):  # an array of several values
        return None


def _is_verdict(item: object) -> bool:
    """Whether a list's item is a classifier's answer, and not a finding as from `re.findall`."""
    if isinstance(item, list | tuple):
        return any(map(_is_verdict, item))
    return isinstance(item, bool | np.bool_ | pa.BooleanScalar | Mapping)


class _Edit(OwnStep):
    @property
    def changes_text(self) -> bool:
        return True

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        changes = {}
        for place, (old, new) in enumerate(
            zip(rows.values(TEXT), self._results(rows), strict=True)
        ):
            try:
                if new != old:
                    changes[place] = str.encode(new)
            except (TypeError, ValueError):
                raise self._refusal(rows, place, new, "a valid string") from None
        tally.details["edited"][self.function.name] += len(changes)
        return tally.edit(self.function.name, rows, changes)


class _Annotate(OwnStep):
    @property
    def adds(self) -> Mapping[str, str]:
        return {self.function.name: str(self.description.type)}

    @property
    def reasons(self) -> Sequence[str]:
        return ()

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        results, kind = self._results(rows), type_named(str(self.description.type))
        wanted, fitted = f"of type {self.description.type}", []
        for place, value in enumerate(results):
            try:
                fitted.append(_fitted(value, kind))
            except FAILURES as error:  # a generator runs the user's code only here
                raise self._refusal(rows, place, value, wanted) from error
        if (column := _as_column(fitted, kind)) is None:
            place = next(n for n, one in enumerate(fitted) if _as_column([one], kind) is None)
            raise self._refusal(rows, place, results[place], wanted)
        return rows.with_column(self.function.name, column)


def _as_column(values: Sequence[Any], kind: pa.DataType) -> pa.Array | None:
    """None if a value is not of the type."""
    try:
        return pa.array(values, kind)
    except (pa.ArrowException, TypeError, ValueError, ArithmeticError):
        return None


def _fitted(value: Any, kind: pa.DataType) -> Any:
    """The value as plain Python. Arrow would cut 1.5 down to 1, and take a string for a list."""
    if isinstance(value, pa.Scalar):
        value = value.as_py()
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None:
        return None
    if pa.types.is_list(kind):
        if isinstance(value, str | bytes | Mapping):
            raise TypeError
        return [_fitted(item, kind.value_type) for item in value]
    if pa.types.is_integer(kind) and value != int(value):
        raise ValueError
    if kind == pa.float32():
        struct.pack("<f", value)  # raises for a number that would become infinite
    return value
