"""From a user's options to a reader, with every kind of step in the order in which it applies."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from rp2_utils.corpus.shard import DUPLICATES, Shard
from rp2_utils.options.parsed import Options
from rp2_utils.read.arrays import as_mask
from rp2_utils.read.export import ExportOrigin
from rp2_utils.read.mirror import MirrorOrigin
from rp2_utils.read.origin import Origin, unknown_duplicates
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.selection import Demands
from rp2_utils.read.step import Step
from rp2_utils.steps.apply_recipe import recipe_steps
from rp2_utils.steps.compute import ComputeBands, signal_steps
from rp2_utils.steps.decontaminate import decontamination_steps
from rp2_utils.steps.exclude import exclusion_steps
from rp2_utils.steps.mask import MaskAddresses
from rp2_utils.steps.recipe import DUPLICATE, Recipe
from rp2_utils.steps.recipe_files import load_recipes, signals_judged_by
from rp2_utils.steps.score import check_score_names, score_steps
from rp2_utils.steps.user_steps import user_steps
from rp2_utils.storage.locate import source_of
from rp2_utils.storage.manifests import has_manifest
from rp2_utils.storage.source import Store
from rp2_utils.stored.settings import Settings


def open_reader(
    options: Options, demands: Demands | None = None, optional_columns: Sequence[str] = ()
) -> Reader:
    """A reader with its source, selection and steps. Opening it transfers nothing large.

    `optional_columns` are columns that the job can add, and does only if the user names them.
    """
    demands = demands or Demands()
    source = source_of(options.chosen_source, demands.token)
    origin: Origin
    if isinstance(source, Store) and has_manifest(source):
        origin = ExportOrigin.open(source, options)
    else:
        origin = MirrorOrigin.open(source, options)
    recipes = recipes_for(options, origin)
    demands = replace(demands, signals=signals_judged_by(recipes, options))
    options, selection = origin.select(options, demands)
    return with_steps_and_columns(Reader(options, origin, selection), recipes, optional_columns)


def recipes_for(options: Options, origin: Origin) -> list[Recipe]:
    """Their rules may name the source's columns of numbers, and the job's own scores."""
    check_score_names(options.score_names, origin.stored_columns)
    return load_recipes(options, [*origin.numeric_columns, *options.score_names])


def with_steps_and_columns(
    bare: Reader, recipes: Sequence[Recipe], optional_columns: Sequence[str] = ()
) -> Reader:
    steps = tuple(_steps(bare, recipes))
    added = [name for step in steps for name in step.adds]
    chosen = bare.origin.choose_columns(bare.options, added, optional_columns)
    # A score is costly, so it is written even if `columns` does not name it.
    scores = [name for name in bare.options.score_names if name not in chosen]
    return bare.with_steps(steps, (*chosen, *scores))


def _steps(bare: Reader, recipes: Sequence[Recipe]) -> Iterator[Step]:
    options = bare.options
    for recipe in recipes:
        recipe.check_applies(bare.languages, options)
    if options.dedupe is True:
        yield PublishedDedupe()
    yield from signal_steps(bare, recipes)
    yield from (applied := list(recipe_steps(bare, recipes)))
    yield from score_steps(options.score, next(iter(applied), None))
    yield from exclusion_steps(bare)
    yield from user_steps(bare, recipes)
    yield from decontamination_steps(options.decontaminate, options.decontaminate_fields)
    if options.mask:
        yield MaskAddresses(options.mask)
    if options.compute:
        yield ComputeBands()


class PublishedDedupe(Step):
    """`dedupe=True`: drop the rows that the producer lists as duplicates."""

    @property
    def label(self) -> str:
        return "dedupe"

    @property
    def reasons(self) -> Sequence[str]:
        return (DUPLICATE,)

    def needs(self, shard: Shard) -> Collection[str]:
        return ("is_duplicate",)

    def identity(self, languages: Collection[str]) -> Settings:
        return Settings.of(dedupe=True)

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        marks = rows.column("is_duplicate")
        # The source may be an export that was made without the duplicates files.
        if marks.null_count and rows.shard.has(DUPLICATES):
            raise unknown_duplicates(f"the source's shard {rows.shard.tag}")
        return tally.keep(DUPLICATE, rows, ~as_mask(marks))
