"""`steps`: running a user's `Keep`, `Edit` and `Annotate`, and checking what they return."""

import struct
from collections.abc import Awaitable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import ALL_COLUMNS, CLUSTER_SIZE, INPUT_IDS, TEXT
from rp2_utils.corpus.shard import Shard
from rp2_utils.corpus.signals import SPELLINGS
from rp2_utils.digests import digest_of
from rp2_utils.errors import UsageError
from rp2_utils.options.declared import UserStep
from rp2_utils.options.values import unknown
from rp2_utils.read.arrays import type_named
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.step import Step, Unidentified, Work
from rp2_utils.steps.code_identity import digest_of_code, version_1_digest
from rp2_utils.steps.declarations import Annotate, Edit, StepFiles
from rp2_utils.steps.exclude import EXCLUDED_COPY
from rp2_utils.steps.read_files import ReadFiles
from rp2_utils.steps.recipe import (
    EXCLUDED,
    REASONS,
    STEP_REASONS,
    TOO_FEW_TOKENS,
    TOO_MANY_TOKENS,
    Recipe,
)
from rp2_utils.steps.step_inputs import StepInputs
from rp2_utils.steps.user_function import FAILURES, UserFunction


def user_steps(reader: Reader, recipes: Sequence[Recipe]) -> Iterator[Step]:
    files, taken = StepFiles(), {*REASONS, *STEP_REASONS}
    if reader.options.exclude:
        taken.update((EXCLUDED, EXCLUDED_COPY))
    if reader.options.doc_tokens:
        taken.update((TOO_FEW_TOKENS, TOO_MANY_TOKENS))
    for recipe in recipes:
        taken.update(rule.name for rules in recipe.rules.values() for rule in rules)
    known = [*ALL_COLUMNS, *reader.origin.stored_columns]
    declared = (
        step
        for one in reader.options.steps
        for step in (files.steps(one) if isinstance(one, str) else [one])
    )
    for place, step in enumerate(declared):
        is_column = isinstance(step, Annotate)
        name = _name_of(step, taken | {*known, CLUSTER_SIZE, INPUT_IDS} if is_column else taken)
        columns = {TEXT: TEXT, "doc_id": "doc_id"}
        for column in step.columns:
            columns[column] = (
                column if column in known else SPELLINGS.get(column.lower(), column.lower())
            )
            if columns[column] not in known:
                raise UsageError(f"step {name}: the column {unknown(column, known)}")
        kind = _Annotate if is_column else _Edit if isinstance(step, Edit) else _Keep
        function = UserFunction(name, step.function, step.batched, gives_lists=is_column)
        yield kind(function, columns, place, **_described(step, name, sorted(columns)))
        taken.add(name)
        if is_column:
            known.append(name)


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


def _described(step: UserStep, name: str, columns: list[str]) -> dict[str, Any]:
    """The fields of `_RunFunction` that say what the step's results depend on."""

    def described(code: str, columns: list[str] | None = None) -> dict[str, Any]:
        kind, how = type(step).__name__, {"batched": step.batched, "type": step.type_name}
        return {"kind": kind, "code": code, "columns": columns, **how}

    if step.version is not None:
        versioned = described(f"version {step.version}")
        return {"description": versioned, "version_1_description": versioned}
    try:
        earlier = described(version_1_digest(step.function), columns)
    except RecursionError:
        raise UsageError(
            f"step {name} uses values that are nested too deep. Give it a version."
        ) from None
    inputs = StepInputs.of(step.function, columns)
    code_alone = f"auto-{digest_of([digest_of_code(step.function)[0], columns])}"
    return {
        **_identified_by(inputs, described("")),
        "version_1_description": earlier,
        "description_without_inputs": described(f"version {code_alone}"),
    }


def _identified_by(inputs: StepInputs, description: dict[str, Any]) -> dict[str, Any]:
    """The digest is recorded as a version, which a user can pass as `version=` to reuse work."""
    listed = inputs.to_json()
    return {
        "description": description
        | {"code": f"version auto-{digest_of(listed)}", "inputs": listed},
        "inputs": inputs,
        "read": ReadFiles(listed, {}),
    }


def recorded_without_inputs(reader: Reader) -> dict[str, Any]:
    """How work that lists no step's modules and files has recorded the reader's steps."""
    return {
        step.key: [step.place, step.description_without_inputs or step.description]
        for step in reader.steps
        if isinstance(step, _RunFunction)
    }


@dataclass(frozen=True)
class _RunFunction(Step):
    function: UserFunction
    # Each column that the function gets, by the name that the user gave it.
    columns: Mapping[str, str]
    # Its position among the user's steps.
    place: int
    description: dict[str, Any]
    # Work in format version 1 is recorded under a digest that covers less of the code.
    version_1_description: dict[str, Any]
    # Work that lists no modules and files is recorded under the step's own code alone.
    description_without_inputs: dict[str, Any] | None = None
    # None if a version stands for them.
    inputs: StepInputs | None = None
    read: ReadFiles | None = None
    # Why it cannot continue the work that it was last compared with.
    changes: Sequence[str] = ()

    @property
    def key(self) -> str:
        return f"step {self.function.name}"

    @property
    def _written_key(self) -> str:
        return f"written by {self.key}"

    @property
    def _read_key(self) -> str:
        return f"read by {self.key}"

    @property
    def _recorded_files(self) -> Collection[str]:
        return list(self.description.get("inputs", {}).get("files", ()))

    @property
    def manifest_fields(self) -> dict[str, Any]:
        """The files that it was seen to read, and those of its inputs that it then wrote."""
        written = self.inputs.written if self.inputs else ()
        read = self.read.digests() if self.read else {}
        return {
            self._read_key: read,
            self._written_key: [one for one in (*self._recorded_files, *read) if one in written],
        }

    @property
    def reasons(self) -> Sequence[str]:
        return (self.function.name,)

    def needs(self, shard: Shard) -> Collection[str]:
        return list(self.columns.values())

    def identity(self, languages: Collection[str]) -> dict[str, Any]:
        return {self.key: [self.place, self.description]}

    @property
    def unidentified(self) -> Unidentified | None:
        if not (self.inputs and self.inputs.unidentified):
            return None
        version = self.description["code"].removeprefix("version ")
        return Unidentified(self.function.name, self.inputs.unidentified, version)

    def continuing(self, recorded: Mapping[str, Any], work: Work = "begun") -> Step:
        if self.inputs:
            self.inputs.written.add(recorded.get(self._written_key, ()))
        match recorded.get(self.key):
            case [self.place, dict(then)] if all(
                then.get(name) == self.description[name] for name in ("kind", "batched", "type")
            ):
                read = ReadFiles(then.get("inputs", {}), recorded.get(self._read_key, {}))
                if changes := self._changes_since(then, read, work):
                    # With another cache, only the manifest may know of a file that was read.
                    if self.inputs and then == self.description:
                        apart = _identified_by(self.inputs.apart_from(read), then)
                        return replace(self, changes=changes, **apart)
                    return replace(self, changes=changes)
                return replace(self, description=then, read=read if "inputs" in then else self.read)
        return self

    def _changes_since(self, then: dict[str, Any], read: ReadFiles, work: Work) -> list[str]:
        if not self.inputs:
            return [] if then["code"] == self.description["code"] else ["its version"]
        if "inputs" in then:
            return self.inputs.changes_since(then["inputs"], read, work == "replaceable")
        if then != self.description_without_inputs:
            return ["its code, or a value that it uses, or its version"]
        names = [] if work == "finished build" else [*self.inputs.modules, *self.inputs.files]
        return [f"perhaps {name}, which that work did not record" for name in names]

    def what_changed(self) -> dict[str, Sequence[str]]:
        return {self.key: self.changes}

    def as_in_version_1(self) -> Step:
        if self.description == self.version_1_description:
            return self
        return replace(self, description=self.version_1_description, inputs=None, read=None)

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


class _Keep(_RunFunction):
    def apply(self, rows: Rows, tally: Tally) -> Rows:
        keep = np.empty(len(rows), bool)
        for place, value in enumerate(self._results(rows)):
            # Arrow gives null for a comparison with null, and that must not pass for false.
            is_unknown = value is None and self.description["batched"]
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


class _Edit(_RunFunction):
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


class _Annotate(_RunFunction):
    @property
    def adds(self) -> Mapping[str, str]:
        return {self.function.name: self.description["type"]}

    @property
    def reasons(self) -> Sequence[str]:
        return ()

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        results, kind = self._results(rows), type_named(self.description["type"])
        wanted, fitted = f"of type {self.description['type']}", []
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
