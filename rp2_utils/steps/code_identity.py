"""A digest of a user's function that is the same in the next process.

It covers the function's bytecode, and the functions, classes and values of its own module that it
uses. Imported code counts by its name alone. File names and line numbers do not count.
"""

import copyreg
import dis
import functools
import hashlib
import inspect
import sys
import types
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(...))
_CACHED = type(functools.cache(len))
# These libraries' models and tensors pickle differently in each process, so cannot be compared.
_MODEL_LIBRARIES = ("torch", "tensorflow", "keras", "jax", "jaxlib", "transformers", "spacy")


def digest_of_code(function: object) -> tuple[str, str | None]:
    """The digest and, if there is a value that it could not cover, the name of that one's type."""
    describer = _Describer(function)
    try:
        return _shortened(f"2 {describer.describe(function)}"), describer.unidentified
    except RecursionError:
        return _shortened(f"2 {version_1_digest(function)}"), "deeply nested value"


def version_1_digest(function: object) -> str:
    """The digest under which work in format version 1 is recorded. It must never change."""
    return _shortened(_Version1Describer(function).describe(function))


def _shortened(description: str) -> str:
    return hashlib.sha256(description.encode()).hexdigest()[:16]


class _Version1Describer:
    """Turns a value, and all that it refers to, into a string that no process's state affects."""

    def __init__(self, function: Any) -> None:
        while isinstance(function, functools.partial):
            function = function.func
        self._own_modules = {
            "__main__",
            getattr(function, "__module__", None),
        } - sys.stdlib_module_names
        # Holding each object keeps its id from being used again.
        self._seen: dict[int, tuple[object, str]] = {}

    def describe(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, "itself")
            text = repr([type(value).__name__, *self._parts(value)])
            self._seen[id(value)] = (value, hashlib.sha256(text.encode()).hexdigest())
        return self._seen[id(value)][1]

    def _all(self, *values: object) -> list[str]:
        return list(map(self.describe, values))

    def _parts(self, value: Any) -> list[str]:
        if type(value) in (list, tuple):
            return self._all(*value)
        if isinstance(value, set | frozenset):  # their order differs between processes
            return sorted(self._all(*value))
        if type(value) in (dict, types.MappingProxyType):
            return sorted(
                map(repr, zip(self._all(*value), self._all(*value.values()), strict=True))
            )
        if isinstance(value, types.ModuleType):
            return [value.__name__]
        if isinstance(value, types.CodeType):
            return self._all(
                value.co_code, value.co_consts, value.co_names, value.co_exceptiontable
            )
        if isinstance(value, types.MethodType):
            return self._all(value.__func__, value.__self__)
        if isinstance(value, staticmethod | classmethod):
            return self._all(value.__func__)
        if isinstance(value, property):
            return self._all(value.fget)
        if isinstance(value, functools.cached_property):
            return self._all(value.func)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        return self._instance(value)

    def _is_own(self, definition: Any) -> bool:
        """Whether it is the user's: of their module, or with no name that could be imported."""
        module = definition.__module__
        if module not in sys.modules or definition.__name__ == "<lambda>":
            self._own_modules.add(module)
        return module in self._own_modules

    def _function(self, function: types.FunctionType) -> list[str]:
        cells = [
            cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()
        ]
        if not self._is_own(function):
            return [function.__module__, function.__qualname__, *self._all(*cells)]
        names = sorted(set(_global_names(function.__code__)) & function.__globals__.keys())
        used = [self._global(function, name) for name in names]
        return self._all(
            function.__code__, function.__defaults__, function.__kwdefaults__, cells, used
        )

    def _global(self, function: types.FunctionType, name: str) -> object:
        return function.__globals__[name]

    def _class(self, kind: type) -> list[str]:
        if not self._is_own(kind):
            return [kind.__module__, kind.__qualname__]
        members = {
            name: member
            for name, member in vars(kind).items()
            if isinstance(member, types.FunctionType) or not name.startswith(("__", "_abc_"))
        }
        return self._all(kind.__bases__, members)

    def _instance(self, value: Any) -> list[str]:
        kind, attributes = type(value), getattr(value, "__dict__", {})
        if "__wrapped__" in attributes:  # as under functools.cache
            return self._all(attributes["__wrapped__"])
        library = kind.__module__.partition(".")[0]
        if self._is_own(kind) or library in (*sys.stdlib_module_names, "numpy", "pyarrow"):
            try:
                reduce = copyreg.dispatch_table.get(kind) or (lambda one: one.__reduce_ex__(4))
                reduced = reduce(value)
            except Exception:  # a lock, an open file and the like
                return self._all(kind)
            parts = [reduced] if isinstance(reduced, str) else reduced
            return self._all(
                kind, *(list(one) if isinstance(one, Iterator) else one for one in parts)
            )
        # Another library's object may be a model, so only its plain settings count.
        plain = (*_PLAIN, list, tuple, dict, set, frozenset)
        return self._all(
            kind,
            {
                name: one
                for name, one in attributes.items()
                if type(one) in plain and name[0] != "_"
            },
        )


class _Describer(_Version1Describer):
    """Adds what format version 1 leaves out, and notes the first value that cannot be described."""

    unidentified: str | None = None

    def _parts(self, value: Any) -> list[str]:
        if type(value) in (dict, types.MappingProxyType):  # code can depend on their order
            return self._all(*value, *value.values())
        if isinstance(value, types.CodeType):
            arguments = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
            return [*super()._parts(value), *arguments]
        return super()._parts(value)

    def _function(self, function: types.FunctionType) -> list[str]:
        return [*super()._function(function), *self._all(vars(function))]

    def _global(self, function: types.FunctionType, name: str) -> object:
        value = function.__globals__[name]
        # A dict that was made from a set has another order in each process.
        if type(value) in (dict, Counter) and _is_only_looked_up(name, function.__code__):
            return sorted(zip(self._all(*value), self._all(*value.values()), strict=True))
        return value

    def _class(self, kind: type) -> list[str]:
        if not self._is_own(kind):
            return [kind.__module__, kind.__qualname__]
        members = [
            (name, member)
            for name, member in sorted(vars(kind).items())
            if isinstance(member, types.FunctionType) or not name.startswith(("__", "_abc_"))
        ]
        defaults = []
        if type(kind) is not type:  # msgspec and pydantic keep their fields' defaults elsewhere
            with suppress(TypeError, ValueError):
                defaults = [one.default for one in inspect.signature(kind).parameters.values()]
        return self._all(kind.__bases__, members, defaults)

    def _instance(self, value: Any) -> list[str]:
        kind = type(value)
        libraries = {base.__module__.partition(".")[0] for base in kind.__mro__}
        # These wrappers hold only a cache or machine code beside their function.
        if (kind is _CACHED or "numba" in libraries) and hasattr(value, "__wrapped__"):
            added = vars(value).items() if kind is _CACHED else ()
            own = [pair for pair in added if not pair[0].startswith(("__", "cache_parameters"))]
            return self._all(value.__wrapped__, own)
        if libraries.isdisjoint(_MODEL_LIBRARIES) and (parts := _as_pickled(value)) is not None:
            return self._all(kind, *parts)
        self.unidentified = self.unidentified or f"{kind.__module__}.{kind.__qualname__}"
        return self._all(kind)


def _as_pickled(value: Any) -> list[Any] | None:
    """What pickle would store of the value. None for a lock, an open file and the like."""
    kind = type(value)
    try:
        if kind.__module__ == "pyarrow._compute" and hasattr(value, "serialize"):
            return [value.serialize().to_pybytes()]  # the options of a compute function
        reduced = (copyreg.dispatch_table.get(kind) or (lambda one: one.__reduce_ex__(4)))(value)
    except RecursionError:
        raise
    except Exception:
        return None
    parts = [reduced] if isinstance(reduced, str) else reduced
    return [list(one) if isinstance(one, Iterator) else one for one in parts]


def _is_only_looked_up(name: str, code: types.CodeType) -> bool:
    """Whether each use is `key in name`, `name[key]`, `name.get` or `text.translate(name)`."""
    instructions = list(dis.get_instructions(code))
    subscripts = {_start_of(one) for one in instructions if one.opname == "BINARY_SUBSCR"} - {None}
    for before, one, after in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if one.opname in ("LOAD_GLOBAL", "LOAD_NAME") and one.argval == name:
            if after.opname in ("LOAD_METHOD", "LOAD_ATTR"):
                is_lookup = after.argval == "get"
            else:
                is_lookup = after.opname == "CONTAINS_OP" or _start_of(one) in subscripts
                is_lookup = is_lookup or before.argval == "translate"
            if not is_lookup:
                return False
    inner = (one for one in code.co_consts if isinstance(one, types.CodeType))
    return all(_is_only_looked_up(name, one) for one in inner)


def _start_of(instruction: dis.Instruction) -> tuple[int | None, int] | None:
    """Where its expression starts in the source."""
    place = instruction.positions
    return (place.lineno, place.col_offset) if place and place.col_offset is not None else None


def _global_names(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)
