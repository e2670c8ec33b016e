"""What a request may ask of an export."""

from collections.abc import Sequence

from rp2_utils.corpus.columns import ALL_COLUMNS, TYPED, UPSTREAM
from rp2_utils.errors import UsageError
from rp2_utils.options.parsed import expand
from rp2_utils.options.values import unknown
from rp2_utils.read.export_source import ExportColumns, ExportSource
from rp2_utils.read.reader import Reader
from rp2_utils.steps.pipeline import NO_DUPLICATES, unknown_duplicates
from rp2_utils.steps.scope import Scope


def export_columns(
    scope: Scope, export: ExportSource, added: Sequence[str], optional: Sequence[str]
) -> tuple[str, ...]:
    """By default those that the export holds. Any column may be named, whatever the layout."""
    options, held = scope.options, ExportColumns(export).held
    default: Sequence[str] = held
    if options.layout not in (None, export.head["options"]["layout"]):
        default = TYPED if options.layout == "typed" else UPSTREAM
    columns, valid = expand(options.columns, (*default, *added)), (*held, *added, *optional)
    for column in columns:
        if column not in (*ALL_COLUMNS, *valid):
            raise UsageError(f"columns: {unknown(column, valid)}")
    return columns


def check_export(scope: Scope, export: ExportSource, reader: Reader) -> None:
    if scope.options.dedupe is True and NO_DUPLICATES in export.settings:
        raise unknown_duplicates(f"the export {export.store.label}")
    compute, languages = scope.options.compute, scope.selection.count_by("language")
    for recipe in scope.recipes if export.has_edited_text and compute != "all" else ():
        if any(recipe.line_rules[name] for name in languages):
            raise UsageError(
                f"the text of the export {export.store.label} was edited, so its line signals no "
                f"longer fit, and recipe {recipe.name} has line rules. Apply those to the "
                'export\'s own source, or pass compute="all".'
            )
    added = {name for step in reader.steps for name in step.adds}
    for shard in scope.selection.examples():
        needed = sorted(reader.needs(shard) - added)
        for_rules = [name for recipe in scope.recipes for name in recipe.signals(shard.language)]
        ExportColumns(export, compute).check(needed, [name for name in for_rules if name in needed])
