"""A subcommand: its flags come from the declared options, and it calls the function of its name."""

import argparse
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import rp2_utils
from rp2_utils.cli.flags import add_flags
from rp2_utils.errors import UsageError
from rp2_utils.options import values
from rp2_utils.reports import Report


@dataclass(frozen=True)
class Command:
    """`argument` is the positional one as (keyword, metavar, help); brackets make it optional."""

    name: str
    help: str
    example: str
    summary: Callable[[Any], Iterable[str]]
    argument: tuple[str, str, str] | None = None

    @property
    def function(self) -> str:
        return self.name.replace("-", "_").replace(" ", "_")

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
        parser = commands.add_parser(last, allow_abbrev=False, **about)
        parser.set_defaults(command=self)
        if self.argument:
            _, metavar, text = self.argument
            parser.add_argument("argument", nargs="?", metavar=metavar.strip("[]"), help=text)
        add_flags(parser, self.function)
        parser.add_argument("--json", action="store_true", help="print the report as JSON")

    def run(self, given: dict[str, Any]) -> Report:
        several = {name: uses for name, uses in given.items() if isinstance(uses, list)}
        if self.argument:
            keyword, metavar, _ = self.argument
            value = given.pop("argument")
            if value is None and not _is_dedupe_mode(given.get("dedupe")):
                # In `rp2 export --dedupe DEST`, the flag has swallowed DEST.
                value, given["dedupe"] = given["dedupe"], True
            if value is None:
                value = _take_back_argument(several.values())
            if value is not None:
                given[keyword] = value
            elif not metavar.startswith("["):
                raise UsageError(f"{metavar} is missing. For example: {self.example}")
        given |= {name: [word for use in uses for word in use] for name, uses in several.items()}
        report: Report = getattr(rp2_utils, self.function)(**given)
        return report


def _take_back_argument(flags: Iterable[list[list[str]]]) -> str | None:
    """In `rp2 export --decontaminate a.csv DEST`, the flag has swallowed DEST, which is no file."""
    uses = [use for flag in flags for use in flag if len(use) > 1 and not os.path.isfile(use[-1])]
    return uses[0].pop() if len(uses) == 1 else None


def _is_dedupe_mode(value: object) -> bool:
    try:
        values.dedupe(value or False)
    except ValueError:
        return False
    return True
