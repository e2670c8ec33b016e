"""What a manifest leaves out or shortens, so that DEST can be published as it is."""

import os
import re
from collections.abc import Callable

from msgspec import structs

from rp2_utils.corpus.shard import HUB_REPOSITORY, PUBLIC_HOST
from rp2_utils.stored.manifest_files import M
from rp2_utils.stored.manifests import (
    SOURCE,
    BuildManifest,
    Withheld,
    base_name,
    short_names,
)

_PUBLIC_SOURCES = ("demo", PUBLIC_HOST)
_ON_THE_HUB = f"https://huggingface.co/datasets/{HUB_REPOSITORY}/"
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@.+)?")


def withheld_from(manifest: M) -> Withheld:
    tokenizer = manifest.tokenizer if isinstance(manifest, BuildManifest) else None
    return Withheld(
        manifest.options.source,
        tokenizer.name if tokenizer else None,
        manifest.settings,
        manifest.step_files,
        manifest.failures,
    )


def published(manifest: M) -> M:
    """The manifest with no path or address of the user's, and no entry of a list."""
    options, parent = manifest.options, manifest.parent
    is_public = options.source in _PUBLIC_SOURCES or options.source.startswith(_ON_THE_HUB)
    names = short_names([*manifest.decontamination, *manifest.contaminated])
    public = structs.replace(
        manifest,
        options=structs.replace(
            options,
            source=options.source if is_public else SOURCE,
            listing=options.listing and base_name(options.listing),
            filter=options.filter and base_name(options.filter),
        ),
        settings=manifest.settings.published(),
        parent=parent and structs.replace(parent, settings=parent.settings.published()),
        decontamination={names[path]: one for path, one in manifest.decontamination.items()},
        contaminated={names[path]: count for path, count in manifest.contaminated.items()},
        excluded={},
        step_files={},
        failures=[],
    )
    return _with_tokenizer_named(public, tokenizer_name)


def with_withheld(manifest: M, withheld: Withheld) -> M:
    """A run that was killed may have left `withheld` for another manifest. It is then not used."""
    if withheld.settings.published() != manifest.settings:
        return manifest
    return structs.replace(
        _with_tokenizer_named(manifest, lambda name: withheld.tokenizer or name),
        options=structs.replace(manifest.options, source=withheld.source),
        settings=withheld.settings,
        step_files=withheld.step_files,
        failures=withheld.failures,
    )


def _with_tokenizer_named(manifest: M, rename: Callable[[str], str]) -> M:
    if isinstance(manifest, BuildManifest) and (tokenizer := manifest.tokenizer):
        return structs.replace(
            manifest, tokenizer=structs.replace(tokenizer, name=rename(tokenizer.name))
        )
    return manifest


def tokenizer_name(name: str) -> str:
    """A name on the Hub, or else a base name. A relative path can look like the first."""
    is_path = not _HUB_NAME.fullmatch(name) or name.endswith(".json") or os.path.exists(name)
    return base_name(os.path.abspath(name)) if is_path else name
