"""`rp2 recipes`: list the shipped recipes, or check and print one."""

from rp2_utils.filters.recipe_file import SHIPPED, find_recipe, load_recipe
from rp2_utils.options import values
from rp2_utils.options.parsed import parse_value
from rp2_utils.reports import RecipesReport


def recipes(name: object) -> RecipesReport:
    names = list(SHIPPED) if name is None else [parse_value("recipe", name, values.name_or_path)]
    descriptions = {recipe.name: recipe.description for recipe in map(load_recipe, names)}
    text = None if name is None else find_recipe(names[0]).read_text(encoding="utf-8-sig")
    return RecipesReport(descriptions, text)
