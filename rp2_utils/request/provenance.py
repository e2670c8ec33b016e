"""The part of a manifest that says what was asked for."""

from collections.abc import Sequence
from typing import Any

from rp2_utils.errors import without_secrets
from rp2_utils.options.parsed import Options
from rp2_utils.request.request import Request
from rp2_utils.storage.locate import locate, source_of


def selectors_of(options: Options) -> dict[str, Any]:
    return {
        "name": options.name,
        "snapshots": options.snapshots,
        "languages": options.languages,
        "partition": options.partition or "all",
        "shards": options.shards,
        "listing": options.listing and without_secrets(options.listing),
    }


def source_name(options: Options) -> str:
    """The source as a manifest names it. It is not opened."""
    if options.source is None:
        return source_of(options).label
    return "demo" if options.source.lower() == "demo" else locate(options.source, options).label


def provenance_of(request: Request, settings: dict[str, Any], own: Sequence[str]) -> dict[str, Any]:
    """`own` names the job's own settings, which are shown among the options."""
    options, scope = request.options, request.scope
    return {
        "options": {
            "name": options.name,
            "source": source_name(options),
            **selectors_of(options),
            "filter": options.filter,
            "layout": options.layout
            or (scope.export.head["options"]["layout"] if scope.export else "upstream"),
            **{key: settings[key] for key in ("columns", "dedupe", *own)},
        },
        "recipe": scope.recipe and {"name": scope.recipe.name, **settings["filter"]},
        "settings": settings,
        "index": {"digest": scope.index.digest(), "date": scope.index.date},
        **_for_readers(request),
    }


def _for_readers(request: Request) -> dict[str, Any]:
    """What a job must know to take the result as its source. Empty fields are left out."""
    reader, parent = request.reader, request.scope.export
    is_edited = any(step.changes_text for step in reader.steps)
    fields: dict[str, Any] = {
        "parent": parent and {"source": parent.store.label, "settings": parent.settings},
        "edited_text": is_edited or (parent and parent.has_edited_text),
        "column_types": {
            name: kind
            for name, kind in reader.added.items()
            if name in reader.columns and not name.startswith("_")
        },
    }
    if parent:
        fields["computed_signals"] = parent.head.get("computed_signals")
    for step in reader.steps:
        fields |= step.manifest_fields
    return {name: value for name, value in fields.items() if value}
