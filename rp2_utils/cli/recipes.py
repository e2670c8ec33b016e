"""`rp2 recipes`."""

from collections.abc import Iterator

from rp2_utils.cli.command import Command
from rp2_utils.reports import RecipesReport


def summary(report: RecipesReport) -> Iterator[str]:
    if report.text is None:
        yield from (f"{name:<14}{description}" for name, description in report.recipes.items())
    else:
        yield report.text.rstrip("\n")


COMMAND = Command(
    "recipes",
    "list the filter recipes, or check and print one",
    "rp2 recipes gopher-basic > mine.toml",
    summary,
    ("name", "[RECIPE]", "a recipe's name, or a TOML file"),
)
