"""From the declared options to argparse flags."""

import argparse
from typing import Any, NoReturn

from rp2_utils.errors import without_secrets
from rp2_utils.options.parsed import ACCEPTED, declaration_for

_FLAGS = {"name": "--config", "progress": "--quiet", "steps": "--step"}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(without_secrets(message))


class _Join(argparse.Action):
    """A list that is given twice means both lists."""

    def __call__(self, _: Any, namespace: Any, value: Any, option: Any = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, f"{earlier},{value}" if earlier else value)


class _Once(argparse.Action):
    """Any other value that is given twice must be the same, or the first would be ignored."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: Any = None) -> None:
        earlier = getattr(namespace, self.dest)
        if earlier is not None and earlier != value:
            cure = "Keep one."
            if self.dest == "filter":
                cure = f'To apply both, write a recipe with extends = "{earlier}".'
            parser.error(f"{option} takes one value, and was given {earlier} and {value}. {cure}")
        setattr(namespace, self.dest, value)


def flag_of(option: str) -> str:
    return _FLAGS.get(option, f"--{option.replace('_', '-')}")


def add_flags(parser: argparse.ArgumentParser, job: str) -> None:
    groups: dict[str, Any] = {}
    for name in ACCEPTED[job]:
        declared = declaration_for(job, name)
        if declared.heading not in groups:
            groups[declared.heading] = parser.add_argument_group(declared.heading)
        how = _how_to_take(name, declared.kind.metavar, declared.help.replace("%", "%%"))
        groups[declared.heading].add_argument(flag_of(name), dest=name, default=None, **how)


def _how_to_take(name: str, metavar: str, text: str) -> dict[str, Any]:
    if name == "progress":
        return {"action": "store_false", "help": "Show no progress. Warnings still appear."}
    if not metavar:
        return {"action": "store_true", "help": text}
    how = {"metavar": metavar, "help": text, "action": _Join if metavar == "LIST" else _Once}
    if metavar.endswith("..."):
        # A list for each use of the flag, since the shell makes many words of `mmlu/*.csv`.
        return how | {"metavar": metavar.removesuffix("..."), "action": "append", "nargs": "+"}
    return how | {"nargs": "?", "const": True} if name == "dedupe" else how
