"""`rp2 recipes`: list the shipped recipes, or check and print one."""

import os

from rp2_utils.corpus.recipe_file import SHIPPED, find_recipe, load_recipe
from rp2_utils.jobs.reports import RecipesReport


def recipes(name: str | os.PathLike[str] | None = None) -> RecipesReport:
    """The shipped recipes or, given a name or a path, that recipe's text, once checked."""
    names = list(SHIPPED) if name is None else [os.fspath(name)]
    descriptions = {recipe.name: recipe.description for recipe in map(load_recipe, names)}
    text = None if name is None else find_recipe(names[0]).read_text(encoding="utf-8-sig")
    return RecipesReport(descriptions, text)
