"""`Keep`, `Edit` and `Annotate` as users write them, in a program or in a file of steps."""

import hashlib
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import pyarrow as pa

from rp2_utils.errors import Rp2Error, UsageError
from rp2_utils.options import values
from rp2_utils.options.declared import UserStep
from rp2_utils.options.parsed import parse_value
from rp2_utils.options.values import suggests_keywords
from rp2_utils.read.arrays import type_named
from rp2_utils.steps.user_function import FAILURES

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


class FilesOfSteps:
    """Runs each file once, however many of its steps are named."""

    def __init__(self) -> None:
        self._modules: dict[Path, types.ModuleType] = {}

    def steps(self, reference: str) -> Iterator[UserStep]:
        file, _, name = reference.strip().rpartition(":")
        path = Path(file).expanduser().absolute()
        if not name.isidentifier() or not path.is_file():
            raise UsageError(
                f"steps: {reference!r} is not a file and a name in it. Write rules.py:NAME."
            )
        if path not in self._modules:
            self._modules[path] = _run(path)
        found: Any = getattr(self._modules[path], name, None)
        steps = found if isinstance(found, list | tuple) else [found]
        if not all(isinstance(step, UserStep) for step in steps):
            known = [
                key for key, one in vars(self._modules[path]).items() if isinstance(one, UserStep)
            ]
            raise UsageError(
                f"steps: {name} in {path} is not a Keep, Edit or Annotate, or a list of them."
                + (f" These are: {', '.join(known)}." if known else f" Write {name} = Keep(...).")
            )
        yield from steps


def _run(path: Path) -> types.ModuleType:
    module = types.ModuleType(f"rp2_steps_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    # Workers may not see the file, so its code is pickled and sent to them.
    cloudpickle.register_pickle_by_value(module)
    if str(path.parent) not in sys.path:  # so that it can import its neighbours, as a script can
        sys.path.append(str(path.parent))
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Rp2Error:
        raise
    except FAILURES as error:
        lines = [
            one.lineno
            for one in traceback.extract_tb(error.__traceback__)
            if one.filename == str(path)
        ]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UsageError(
            f"steps: {place}: {type(error).__name__}: {error}. Mend the file."
        ) from error
    return module
