"""A digest of a user's function that is the same in the next process.

It covers the function's bytecode, and the functions, classes and values of its own module that it
uses. File names and line numbers do not count. Imported code counts by its name alone: `Survey`
notes what is imported and which strings are used, and `step_inputs` follows those up.
"""

import copyreg
import dis
import functools
import hashlib
import importlib.util
import inspect
import re
import sys
import types
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import Any

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(...))
_CACHED = type(functools.cache(len))
# These libraries' models and tensors pickle differently in each process, so cannot be compared.
_MODEL_LIBRARIES = ("torch", "tensorflow", "keras", "jax", "jaxlib", "transformers", "spacy")
# In a collection of more values than this, only a string with a slash may name a file.
_WORD_LIST = 1000
_TOO_DEEP = "deeply nested value"
# A file of steps runs as a module whose name depends on the file's path.
STEP_FILE_MODULE = re.compile(r"rp2_steps_[0-9a-f]{8}")


def digest_of_code(function: object) -> str:
    try:
        return _shortened(f"2 {_Describer(function).describe(function)}")
    except RecursionError:
        return _shortened(_TOO_DEEP)


def _shortened(description: str) -> str:
    return hashlib.sha256(description.encode()).hexdigest()[:16]


class _Describer:
    """Turns a value, and all that it refers to, into a string that no process's state affects."""

    # The type of the first value that cannot be described.
    unidentified: str | None = None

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
        if type(value) in (dict, types.MappingProxyType):  # code can depend on their order
            return self._all(*value, *value.values())
        if isinstance(value, types.ModuleType):
            return [value.__name__]
        if isinstance(value, types.CodeType):
            arguments = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
            parts = value.co_code, value.co_consts, value.co_names, value.co_exceptiontable
            return [*self._all(*parts), *arguments]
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
            return [
                function.__module__,
                function.__qualname__,
                *self._all(*cells),
                *self._all(vars(function)),
            ]
        names = sorted(set(_global_names(function.__code__)) & function.__globals__.keys())
        used = [self._global(function, name) for name in names]
        return self._all(
            function.__code__, function.__defaults__, function.__kwdefaults__, cells, used
        ) + self._all(vars(function))

    def _global(self, function: types.FunctionType, name: str) -> object:
        value = function.__globals__[name]
        # A dict that was made from a set has another order in each process.
        if type(value) in (dict, Counter) and _is_only_looked_up(name, function.__code__):
            return sorted(zip(self._all(*value), self._all(*value.values()), strict=True))
        return value

    def _class(self, kind: type) -> list[str]:
        if not self._is_own(kind):
            return [kind.__module__, kind.__qualname__]
        defaults = []
        if type(kind) is not type:  # msgspec and pydantic keep their fields' defaults elsewhere
            with suppress(TypeError, ValueError):
                defaults = [one.default for one in inspect.signature(kind).parameters.values()]
        return self._all(kind.__bases__, self._members(kind), defaults)

    def _members(self, kind: type) -> Any:
        return [
            (name, member)
            for name, member in sorted(vars(kind).items())
            if isinstance(member, types.FunctionType) or not name.startswith(("__", "_abc_"))
        ]

    def _instance(self, value: Any) -> list[str]:
        kind = type(value)
        if isinstance(value, functools.partial):
            vars(value)  # it pickles otherwise once this has been looked at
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


class Survey(_Describer):
    """A digest that does not depend on where the project is, and what the function refers to."""

    def __init__(self, function: object, shortened: Callable[[str], str]) -> None:
        """`shortened` takes the project's place out of an absolute path."""
        super().__init__(function)
        self._shortened_path, self._in_word_list = shortened, False
        self.strings: set[str] = set()
        # The variables, attributes and imported things that it mentions, and what it sets.
        self.names: set[str] = set()
        self.assigned: set[str] = set()
        # The modules of the imported things that it uses, and those that its code imports itself.
        self.modules: set[str] = set()
        self.imports: set[str] = set()
        # The file of each module whose code is described here, by the module's name.
        self.own_files: dict[str, str] = {}
        try:
            self.digest = _shortened(self.describe(function))
        except RecursionError:
            self.digest, self.unidentified = _shortened(_TOO_DEEP), _TOO_DEEP

    def describe(self, value: Any) -> str:
        if isinstance(value, PurePath):
            return f"path {self.describe(str(value))}"
        if type(value) is not str:
            return super().describe(value)
        if not self._in_word_list or "/" in value:
            self.strings.add(value)
        if value.startswith("/") and (short := self._shortened_path(value)) != value:
            return f"within {short!r}"
        return "file of steps" if STEP_FILE_MODULE.fullmatch(value) else repr(value)

    def _all(self, *values: object) -> list[str]:
        before, self._in_word_list = self._in_word_list, len(values) > _WORD_LIST
        described = super()._all(*values)
        self._in_word_list = before
        return described

    def _parts(self, value: Any) -> list[str]:
        # The names of variables and attributes are kept out of `strings`: `self.model` is no path.
        if isinstance(value, types.CodeType):
            self.names.update(value.co_names)
            instructions = dis.get_instructions(value)
            self.assigned.update(one.argval for one in instructions if one.opname == "STORE_ATTR")
            arguments = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
            described = self._all(value.co_code, value.co_consts, value.co_exceptiontable)
            return [repr((value.co_names, arguments)), *described]
        if type(value) is dict:
            keys = [
                repr(key) if type(key) is str and key.isidentifier() else self.describe(key)
                for key in value
            ]
            return [*keys, *self._all(*value.values())]
        if isinstance(value, types.ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, types.BuiltinFunctionType):
            self.modules.add(str(value.__module__))
        return super()._parts(value)

    def _members(self, kind: type) -> Any:
        return dict(super()._members(kind))

    def _is_own(self, definition: Any) -> bool:
        if not (is_own := super()._is_own(definition)):
            self.modules.add(definition.__module__)
            self.names.add(definition.__qualname__.partition(".")[0])
        return is_own

    def _function(self, function: types.FunctionType) -> list[str]:
        # A decorator's wrapper has another module's name as its `__module__`.
        home = function.__globals__
        if not self._is_own(function):
            self.modules.add(str(home.get("__name__")))
        else:
            self.imports.update(_imports_in(function.__code__, home.get("__package__")))
            if isinstance(file := home.get("__file__"), str):
                self.own_files[str(home.get("__name__"))] = file
        return super()._function(function)


def code_within(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code, and that of the functions and classes inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_within(constant)


def imports_of(name: str, members: Iterable[str] = (), package: str | None = None) -> list[str]:
    """The modules that `from name import members` may load: its packages too, and each member."""
    try:
        parts = importlib.util.resolve_name(name, package).split(".")
    except ImportError:  # a relative name outside a package
        return []
    packages = [".".join(parts[: count + 1]) for count in range(len(parts))]
    return [*packages, *(f"{packages[-1]}.{member}" for member in members)]


def _imports_in(code: types.CodeType, package: str | None) -> Iterator[str]:
    for inner in code_within(code):
        found = [one for one in dis.get_instructions(inner) if one.opname != "EXTENDED_ARG"]
        for level, members, one in zip(found, found[1:], found[2:], strict=False):
            if one.opname == "IMPORT_NAME":
                yield from imports_of(
                    "." * level.argval + one.argval, members.argval or (), package
                )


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
    for inner in code_within(code):
        for instruction in dis.get_instructions(inner):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                yield instruction.argval
