"""The values that a step takes from the user's modules and from the environment.

The source lacks a value that comes from a variable or a file, or that the program sets.
"""

import os
import re
from argparse import Namespace
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

from rp2_utils.steps.user_modules import Mentions, UserModule, globals_of, is_users_file

_DEEPEST = 8
_SCALAR = (str, bytes, int, float, PurePath, re.Pattern, type(None))
# Calls and variables that say when, where or with what rights a step runs, and not what it does.
_OF_THE_PROCESS = re.compile(
    r"time|monotonic|perf_counter|getpid|gethostname|uuid4|mkdtemp|cpu_count|cuda"
    r"|(SLURM|CUDA|HF|TOKENIZERS)_[A-Z_]+|([A-Z_]+_)?(RANK|WORLD_SIZE|THREADS|TMPDIR|HOSTNAME)"
    r"|([A-Z_]+_)?(KEY|TOKEN|SECRET|PASSWORD)"
)
# What is worked out from these counts, but each worker rightly has a value of its own.
_OF_THE_WORKER = frozenset({"__file__", "cwd", "getcwd", "home", "expanduser", "now", "today"})


def variables_read(used: Mentions) -> dict[str, str]:
    """The environment variables that the code names, if it reads any."""
    names = used.strings & set(os.environ) if used.names & {"environ", "getenv"} else ()
    return {name: os.environ[name] for name in sorted(names) if not _OF_THE_PROCESS.fullmatch(name)}


def globals_among(
    names: Collection[str], modules: Mapping[str, UserModule], loaded: Iterable[str]
) -> Iterator[tuple[UserModule, str]]:
    """The globals of these names, in each module that is loaded before the step runs."""
    seen, waiting = set(), sorted(loaded)
    while waiting:
        if (module := modules.get(waiting.pop())) and module.name not in seen:
            seen.add(module.name)
            waiting += sorted(module.imports_at_once)
            for name, value in globals_of(module.name).items():
                is_passing = isinstance(value, _SCALAR) and _is_of_the_process(module, name)
                if name in names and not (name.startswith("__") or is_passing):
                    yield module, name


def _origins(module: UserModule, name: str) -> set[str]:
    """The names and variables in a global's definition, and in those of the scalars in that."""
    held, found, waiting = globals_of(module.name), set[str](), [name]
    while waiting:
        mentions = module.definitions.get(waiting.pop(), Mentions())
        new = mentions.names - mentions.names_in_functions - found - {name}
        found |= new | set(filter(str.isupper, mentions.strings))
        waiting += (one for one in new if isinstance(held.get(one), _SCALAR))
    return found


def _is_of_the_process(module: UserModule, name: str) -> bool:
    return any(map(_OF_THE_PROCESS.fullmatch, _origins(module, name)))


def is_same_in_workers(module: UserModule, name: str) -> bool:
    """A global that is only imported is judged in the module that defines it."""
    is_local = _is_of_the_process(module, name) or _OF_THE_WORKER & _origins(module, name)
    return not is_local and name not in module.imported_names


def settings_in(value: Any, changed: Collection[str]) -> Any:
    """The plain data in a value, without the attributes that are `changed` as the step runs."""
    seen = set()  # objects may refer to each other, as the members of an enum do

    def plain(one: Any, depth: int) -> Any:
        if isinstance(one, _SCALAR):
            return one
        if depth > _DEEPEST or id(one) in seen:
            return None
        if isinstance(one, list | tuple | set | frozenset):
            items = [plain(item, depth + 1) for item in one]
            return items if isinstance(one, list | tuple) else sorted(items, key=repr)
        if isinstance(one, dict):  # sorted, since one that is made from a set has no fixed order
            pairs = sorted(((plain(key, depth + 1), one[key]) for key in one), key=_key_as_text)
            return {_key_as_text(pair): plain(pair[1], depth + 1) for pair in pairs}
        seen.add(id(one))
        kept = {name: member for name, member in _members_of(one).items() if name not in changed}
        return plain(kept, depth)

    return plain(value, 0)


def _key_as_text(pair: tuple[Any, Any]) -> str:
    return pair[0] if type(pair[0]) is str else repr(pair[0])


def _members_of(value: Any) -> dict[str, Any]:
    """Empty unless it is a namespace, or a class of the user's or an object of one."""
    kind = value if isinstance(value, type) else type(value)
    file = globals_of(kind.__module__).get("__file__")
    if kind not in (Namespace, SimpleNamespace) and not (file and is_users_file(Path(file))):
        return {}
    slots = {name: getattr(value, name, None) for name in getattr(kind, "__slots__", ())}
    members = {**vars(kind), **slots, **getattr(value, "__dict__", {})}
    return {name: member for name, member in members.items() if not name.startswith("__")}
