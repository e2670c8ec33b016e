"""Making argparse's flags from the declared options, and a function call from what was typed."""

import argparse
import difflib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from rp2_utils.errors import UsageError, without_secrets
from rp2_utils.options import values
from rp2_utils.options.flags import flag_of
from rp2_utils.options.parsed import ACCEPTED, declaration_for, parse_value
from rp2_utils.reports import Report


@dataclass(frozen=True)
class Command:
    """A subcommand of `rp2`, and the public function that it calls."""

    name: str
    function: Callable[..., Report]
    help: str
    example: str
    summary: Callable[[Any], Iterable[str]]
    # The positional argument's keyword, metavar and help. A metavar in brackets makes it optional,
    # and one that ends in "..." takes the parts of a blend.
    argument: tuple[str, str, str] | None = None
    # An option, the summary to print in place of the usual one if it is given, and a hint at that.
    longer_summary: tuple[str, Callable[[Any], Iterable[str]], str] | None = None

    def add_to(self, commands: Any) -> None:
        *groups, last = self.name.split()
        about = {
            "help": self.help,
            "description": f"{self.help[0].upper()}{self.help[1:]}.",
            "epilog": f"example:\n  {self.example}",
            "formatter_class": argparse.RawDescriptionHelpFormatter,
        }
        for group in groups:
            commands = commands.add_parser(group, **about).add_subparsers(
                metavar=last, required=True
            )
        usage = " ".join(
            ["rp2", self.name, *(self.argument[1:2] if self.argument else ()), "[options]"]
        )
        parser = commands.add_parser(last, allow_abbrev=False, usage=usage, **about)
        parser.set_defaults(command=self)
        if self.argument:
            _, metavar, text = self.argument
            if metavar.endswith("..."):
                parser.add_argument("argument", nargs="+", metavar=metavar[:-3], help=text)
            else:
                parser.add_argument("argument", nargs="?", metavar=metavar.strip("[]"), help=text)
        _add_flags(parser, self.function.__name__)
        parser.add_argument("--json", action="store_true", help="print the report as JSON")
        if "progress" in ACCEPTED[self.function.__name__]:
            parser.add_argument(
                "--verbose", action="store_true", help="log a line for each shard, with its times"
            )

    def summary_for(self, given: dict[str, Any]) -> Callable[[Any], Iterable[str]]:
        if not self.longer_summary:
            return self.summary
        option, longer, hint = self.longer_summary
        if given.get(option):
            return longer
        is_quiet = given.get("progress") is False
        return lambda report: [*self.summary(report), *([] if is_quiet else ["", hint])]

    def run(self, given: dict[str, Any]) -> Report:
        if isinstance(given.get("argument"), list):
            given["argument"] = _with_weights(given["argument"])
        if self.argument:
            keyword, metavar, _ = self.argument
            if (value := given.pop("argument")) is not None:
                given[keyword] = value
            elif not metavar.startswith("["):
                raise UsageError(self._why_missing(metavar, given))
        several = {name: uses for name, uses in given.items() if isinstance(uses, list)}
        given |= {name: [word for use in uses for word in use] for name, uses in several.items()}
        return self.function(**given)

    def _why_missing(self, metavar: str, given: dict[str, Any]) -> str:
        taken = " and ".join(f"{flag_of(name)} took {word!r}" for name, word in _spare_words(given))
        if not taken:
            return f"{metavar} is missing. For example: {self.example}"
        message = f"{metavar} is missing, and {taken} as a value. Put {metavar} before the flags."
        try:
            parse_value("dedupe", given.get("dedupe") or False, values.dedupe)
        except UsageError as error:  # the word may as well be a misspelt value
            return f"{error} {message}"
        return message


class Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """A command's own parser refuses what it does not know, so that its usage is shown."""
        parsed, spare = super().parse_known_args(args, namespace)
        if spare and self.get_default("command"):
            flags = [flag for action in self._actions for flag in action.option_strings]
            typed = spare[0].partition("=")[0]
            # The nearest to --no-dedupe would be its opposite.
            alike = [
                flag for flag in flags if flag.startswith("--no-") == typed.startswith("--no-")
            ]
            nearest = difflib.get_close_matches(typed, alike, 1, cutoff=0.75)
            cure = f"Did you mean {nearest[0]}?" if nearest else f"See {self.prog} --help."
            self.error(f"unrecognized arguments: {' '.join(spare)}. {cure}")
        return parsed, spare

    def error(self, message: str) -> NoReturn:
        super().error(without_secrets(message))


def _add_flags(parser: argparse.ArgumentParser, job: str) -> None:
    groups: dict[str, Any] = {}
    for name in ACCEPTED[job]:
        declared = declaration_for(job, name)
        if declared.heading not in groups:
            groups[declared.heading] = parser.add_argument_group(declared.heading)
        how = _how_to_take(name, declared.kind.metavar, declared.help.replace("%", "%%"))
        groups[declared.heading].add_argument(flag_of(name), dest=name, default=None, **how)


def _how_to_take(name: str, metavar: str, text: str) -> dict[str, Any]:
    """The keywords for `add_argument`."""
    if name == "progress":
        return {
            "action": "store_false",
            "help": "Show no progress and no advice. Warnings about the data still appear.",
        }
    if not metavar:
        return {"action": "store_true", "help": text}
    how = {"metavar": metavar, "help": text, "action": _Join if metavar == "LIST" else _Once}
    if metavar.endswith("..."):
        # Each use of the flag takes several words, since the shell expands `mmlu/*.csv`.
        return how | {"metavar": metavar.removesuffix("..."), "action": "append", "nargs": "+"}
    return how | {"nargs": "?", "const": True} if name == "dedupe" else how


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


def _with_weights(words: list[str]) -> dict[str, str | None]:
    """From PART=WEIGHT to a dict. A path may have an = of its own, as in lang=it/tokens."""
    parts: dict[str, str | None] = {}
    for word in words:
        part, sign, weight = word.rpartition("=")
        if (
            not sign
            or os.path.exists(word)
            or ("/" in weight and not re.fullmatch(r"[\d/]+", weight))
        ):
            part, weight = word, ""
        if part in parts:
            raise UsageError(f"{part} is named twice. Keep one.")
        parts[part] = weight if part != word else None
    return parts


def _spare_words(given: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each option whose flag took a last word that it could have done without, and that word."""
    for name, value in given.items():
        if name == "dedupe" and isinstance(value, str):
            yield name, value
        elif isinstance(value, list):
            yield from ((name, words[-1]) for words in value if len(words) > 1)
