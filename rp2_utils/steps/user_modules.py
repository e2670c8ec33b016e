"""Finding the user's own modules that a step imports, and a digest of each.

A module is read from its source and never imported here: a step may put off an import because it
is slow, or works only on a worker. Comments, docstrings and layout do not count.
"""

import ast
import importlib.machinery
import importlib.metadata
import importlib.util
import pkgutil
import re
import sys
import sysconfig
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from rp2_utils.digests import digest_of
from rp2_utils.steps.code_identity import code_within, digest_of_code, imports_of
from rp2_utils.steps.file_digests import digest_of_file

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_SCRIPT_TEST = ast.dump(ast.parse("__name__ == '__main__'", mode="eval").body)
_CHANGING_CALLS = ("append", "extend", "insert", "add", "update", "setdefault", "pop", "clear")


@dataclass
class Mentions:
    """What some code mentions."""

    strings: set[str] = field(default_factory=set)
    # Its variables and attributes, and those of them that are inside a function.
    names: set[str] = field(default_factory=set)
    names_in_functions: set[str] = field(default_factory=set)
    # The globals and attributes that its functions assign or fill, such as a cache.
    changed: set[str] = field(default_factory=set)

    def add(self, other: "Mentions") -> None:
        self.strings |= other.strings
        self.names |= other.names
        self.names_in_functions |= other.names_in_functions
        self.changed |= other.changed


@dataclass
class UserModule:
    name: str
    file: Path
    digest: str
    # The modules that it imports anywhere, and those that it imports as it is loaded.
    imports: set[str] = field(default_factory=set)
    imports_at_once: set[str] = field(default_factory=set)
    # What the definition of each of its globals mentions. Under "" are its other statements.
    definitions: defaultdict[str, Mentions] = field(default_factory=lambda: defaultdict(Mentions))
    imported_names: set[str] = field(default_factory=set)
    # The globals that its functions assign, such as a model that is loaded on first use.
    reassigned: set[str] = field(default_factory=set)

    @property
    def uses_its_place(self) -> bool:
        return any("__file__" in one.names for one in self.definitions.values())


def user_module(name: str, folders: Iterable[str], assigned: Collection[str]) -> UserModule | None:
    """None for an installed library, or a name that is no module.

    `folders` are searched after `sys.path`, since a step may add one of them before it imports.
    `assigned` are the attributes that the step's own code sets.
    """
    file = _file_of(name, folders)
    if not file or not is_users_file(file):
        return None
    try:
        tree = ast.parse(file.read_bytes()) if file.suffix == ".py" else None
        code = tree and compile(tree, file, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError):  # the step's own import will say what is wrong
        tree = code = None
    if not (tree and code):
        return UserModule(name, file, digest_of_file(str(file)))
    _strip(tree)
    module = UserModule(name, file, digest_of(ast.dump(tree)))
    _note_contents(module, tree)
    if outdated := [one for one in _loaded_otherwise(name, tree, code) if one[0] not in assigned]:
        module.digest = digest_of([module.digest, digest_of_code(outdated)])
    return module


def is_users_file(file: Path) -> bool:
    """Whether the source is no part of Python, of rp2_utils or of an installed library."""
    libraries = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1])
    return (
        {"site-packages", "dist-packages"}.isdisjoint(file.parts)
        and not any(map(file.is_relative_to, libraries))
        and not any(file in _installed_in(str(up)) for up in file.parents if str(up) in sys.path)
        and file.is_file()
    )


@cache
def _installed_in(folder: str) -> frozenset[Path]:
    """The files that `pip install --target` put there. An editable install has no RECORD there."""
    installed = importlib.metadata.distributions(path=[folder])
    recorded = (one.files or () for one in installed if one.read_text("RECORD"))
    return frozenset(Path(folder, file) for files in recorded for file in files)


def _file_of(name: str, folders: Iterable[str]) -> Path | None:
    top, *rest = name.split(".")
    if top == "__main__" or not all(map(str.isidentifier, (top, *rest))):
        return None
    if name in sys.modules:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        return Path(file).absolute() if isinstance(file, str) else None
    spec = None
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(top)  # this would import the package of a dotted name
    spec = spec or _found_in(folders, top)
    for part in rest:
        spec = spec and _found_in(spec.submodule_search_locations or (), part)
    return Path(spec.origin).absolute() if spec and spec.origin and spec.has_location else None


def _found_in(folders: Iterable[str], name: str) -> importlib.machinery.ModuleSpec | None:
    finders = filter(None, map(pkgutil.get_importer, folders))
    return next(filter(None, (finder.find_spec(name) for finder in finders)), None)


def _strip(tree: ast.Module) -> None:
    """Remove the docstrings, and what runs only when the file is run as a script."""
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and ast.dump(node.test) == _SCRIPT_TEST:
            node.body = []
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            node.body = node.body[ast.get_docstring(node) is not None :]


def _note_contents(module: UserModule, tree: ast.Module) -> None:
    package = module.name if module.file.stem == "__init__" else module.name.rpartition(".")[0]
    functions = (node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS))
    in_functions = {inner for node in functions for inner in ast.walk(node)}
    for statement in tree.body:
        mentions = Mentions(changed=set(_changed_by(statement)))
        for node in ast.walk(statement):
            imported: list[str] = []
            if isinstance(node, ast.Import):
                imported = [one for alias in node.names for one in imports_of(alias.name)]
            elif isinstance(node, ast.ImportFrom):
                members = [alias.name for alias in node.names]
                module.imported_names.update(one.asname or one.name for one in node.names)
                imported = imports_of("." * node.level + (node.module or ""), members, package)
            elif isinstance(node, ast.alias) and node.asname:
                module.definitions[node.asname].add(Mentions(set(), {node.name}, {node.name}))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                mentions.strings.add(node.value)
            elif isinstance(node, ast.Global):
                module.reassigned.update(node.names)
            elif isinstance(node, ast.Name | ast.Attribute):
                mentions.names.add(name := node.id if isinstance(node, ast.Name) else node.attr)
                if node in in_functions:
                    mentions.names_in_functions.add(name)
            module.imports.update(imported)
            if node not in in_functions:
                module.imports_at_once.update(imported)
        module.definitions[_defined_by(statement)].add(mentions)
        module.imports.update(imported_by_string(mentions.names, _strings_in(tree)))


def _changed_by(statement: ast.stmt) -> Iterator[str]:
    """The globals and attributes that its functions change, other than in making an object."""
    for function in ast.walk(statement):
        is_later = isinstance(function, _FUNCTIONS) and "init__" not in getattr(
            function, "name", ""
        )
        for node in ast.walk(function) if is_later else ():
            match node:
                case ast.Global(names):
                    yield from names
                case ast.Attribute(_, name, ast.Store()):
                    yield name
                case ast.Subscript(target, _, ast.Store() | ast.Del()):
                    yield from re.findall(r"(\w+)(?:\[.*\])?$", ast.unparse(target))
                case ast.Call(ast.Attribute(target, call)) if call in _CHANGING_CALLS:
                    yield from re.findall(r"(\w+)(?:\[.*\])?$", ast.unparse(target))


def _strings_in(tree: ast.Module) -> Iterator[str]:
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    yield from (one for one in constants if isinstance(one, str))


def _defined_by(statement: ast.stmt) -> str:
    """Empty unless defining one name is all that it does. A decorator may register a function."""
    match statement:
        case ast.FunctionDef(name, decorator_list=[]) | ast.ClassDef(name, decorator_list=[]):
            return name
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            return name
    return ""


def reached_from(start: Mentions, modules: Collection[UserModule]) -> Mentions:
    """All that the start mentions, and the modules' definitions that it leads to by their names.

    So a path that only other code uses, such as that of a trainer's checkpoints, is left out.
    """
    reached = Mentions()
    reached.add(start)
    waiting = [pair for module in modules for pair in module.definitions.items()]
    while True:
        # A string may be a name too, as for getattr.
        known = {"", "__getattr__", *reached.names, *reached.strings}
        if not (found := [mentions for name, mentions in waiting if name in known]):
            return reached
        waiting = [pair for pair in waiting if pair[0] not in known]
        for mentions in found:
            reached.add(mentions)


def _loaded_otherwise(
    module: str, tree: ast.Module, code: types.CodeType
) -> Iterator[tuple[str, Any]]:
    """The functions and constants that this process holds in another form than the file does.

    That is so in a notebook or an old worker, which imported the module before it was edited.
    """
    loaded = globals_of(module)
    # Another loader, such as pytest's, may rewrite the code.
    if type(loaded.get("__loader__")) is not importlib.machinery.SourceFileLoader:
        return
    in_file = set(map(_behaviour, code_within(code)))
    classes = [one for one in loaded.values() if isinstance(one, type)]
    for value in [*loaded.values(), *(one for kind in classes for one in vars(kind).values())]:
        held = value.__code__ if isinstance(value, types.FunctionType) else None
        if held and held.co_filename == loaded["__file__"] and _behaviour(held) not in in_file:
            yield held.co_qualname, held
    stores = Counter(
        node.id
        for node in ast.walk(tree)
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)
    )
    stores.update(one.asname or one.name for one in ast.walk(tree) if isinstance(one, ast.alias))
    for node in () if "*" in stores else tree.body:
        match node:
            case ast.Assign([ast.Name(name)], ast.Constant(value)) if name.isupper():
                if stores[name] == 1 and repr(loaded.get(name)) != repr(value):
                    yield name, loaded.get(name)


def _behaviour(code: types.CodeType) -> tuple[Any, ...]:
    """The code without its line numbers."""
    constants = (
        _behaviour(one) if isinstance(one, types.CodeType) else one for one in code.co_consts
    )
    return code.co_code, code.co_names, *constants


def globals_of(name: str) -> dict[str, Any]:
    """Empty if the module has not been imported."""
    return dict(getattr(sys.modules.get(name), "__dict__", {}))


def imported_by(
    names: Iterable[str], read: Callable[[str], UserModule | None]
) -> dict[str, UserModule]:
    """The user's modules among these, and all that they import."""
    found: dict[str, UserModule | None] = {}
    waiting = list(names)
    while waiting:
        if (name := waiting.pop()) not in found:
            module = found[name] = read(name)
            waiting += module.imports if module else ()
    return {name: module for name in sorted(found) if (module := found[name])}


def imported_by_string(names: Collection[str], strings: Iterable[str]) -> list[str]:
    """If the code calls `import_module`, any of its strings may be a module's name."""
    if "import_module" in names or "__import__" in names:
        return [name for string in strings for name in imports_of(string)]
    return []
