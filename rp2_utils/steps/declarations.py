"""`Keep`, `Edit` and `Annotate`, as users write them."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa

from rp2_utils.errors import UsageError
from rp2_utils.options import values
from rp2_utils.options.declared import UserStep
from rp2_utils.options.parsed import parse_value
from rp2_utils.options.values import suggests_keywords
from rp2_utils.read.arrays import type_named

_ARGUMENTS = """

    `function` gets a dict with `raw_content`, `doc_id` and any further `columns`. With
    `batched=True` it gets a `pyarrow.RecordBatch` of those, and returns a value for each row. If it
    has a `setup()` method, that runs once in each worker, on a copy: the place to load a model.

    Work is reused only while the function's code, and the values that it uses, stay the same. A
    `version` takes the place of that comparison.
    """


class Keep(UserStep):
    """A step that keeps the rows for which `function` is true, and counts the rest under `name`."""

    @suggests_keywords
    def __init__(
        self,
        function: Callable[[Any], Any],
        *,
        name: str | None = None,
        columns: str | Iterable[str] = (),
        batched: bool = False,
        version: str | int | None = None,
    ) -> None:
        _declare(self, function, name, columns, batched, version)


class Edit(UserStep):
    """A step that replaces the text by what `function` returns, and counts edits under `name`."""

    @suggests_keywords
    def __init__(
        self,
        function: Callable[[Any], Any],
        *,
        name: str | None = None,
        columns: str | Iterable[str] = (),
        batched: bool = False,
        version: str | int | None = None,
    ) -> None:
        _declare(self, function, name, columns, batched, version)


class Annotate(UserStep):
    """A step that adds the column `name`, of the Arrow `type`, with what `function` returns."""

    @suggests_keywords
    def __init__(
        self,
        function: Callable[[Any], Any],
        *,
        name: str,
        type: str | pa.DataType,
        columns: str | Iterable[str] = (),
        batched: bool = False,
        version: str | int | None = None,
    ) -> None:
        if not re.fullmatch(r"[A-Za-z]\w*", str(name), re.ASCII):
            raise UsageError(f"name: {name!r} is no column name. Use letters, digits and _.")
        _declare(self, function, name, columns, batched, version)
        self.type_name = _type_name(type)


for _kind in (Keep, Edit, Annotate):
    _kind.__doc__ = f"{_kind.__doc__}{_ARGUMENTS}"


def _declare(
    step: UserStep, function: Any, name: object, columns: Any, batched: object, version: object
) -> None:
    if not callable(function) or isinstance(function, type):
        raise UsageError(
            f"{type(step).__name__} takes a function, or an object with __call__, and got "
            f"{function!r}. For a class, pass an instance of it."
        )
    step.function, step.version = function, None if version is None else str(version)
    step.name = None if name is None else parse_value("name", name, values.text)
    named = columns.replace(",", " ").split() if isinstance(columns, str) else columns or ()
    step.columns = tuple(map(str, named))
    step.batched = parse_value("batched", batched, values.flag)


def _type_name(given: Any) -> str:
    if isinstance(given, pa.DataType) and pa.types.is_list(given):
        given = f"list:{given.value_type}"
    name = str(given).strip().lower()
    try:
        kind = type_named(name)
    except ValueError:
        kind = pa.null()
    item = kind.value_type if pa.types.is_list(kind) else kind
    is_number = pa.types.is_integer(item) or item in (pa.float32(), pa.float64())
    if not (is_number or item in (pa.bool_(), pa.string())):
        raise UsageError(
            f'type: {given!r} is not offered. Write "float64", "int64", "bool" or "string", '
            'another width such as "float32", or a list such as "list:float32".'
        )
    return name
