"""A recipe's allow and block lists, which drop documents by their address alone."""

import hashlib
import json
import logging
import re
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from rp2_utils.errors import UsageError
from rp2_utils.options import values
from rp2_utils.read.arrays import Mask
from rp2_utils.read.origin import Origin
from rp2_utils.read.rows import Rows
from rp2_utils.steps.entries import Entries
from rp2_utils.steps.entry import (
    DIGEST,
    DOMAIN,
    ID,
    URL,
    Entry,
    check_is_no_pattern,
    entry_named,
    parse_entry,
)
from rp2_utils.steps.masked_urls import HiddenEntries, has_masked_host
from rp2_utils.stored.migrations import digest_of_recipe_list

# An address with no path. In a recipe it names the whole site, and stored recipes rely on that.
_SITE = re.compile(r"(https?://)?(\*?\.)?([\w-]+(?:\.[\w-]+)*)\.?(/?)(#.*)?", re.IGNORECASE)
_NAMES_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class AddressList:
    """Domains, URL prefixes and URLs."""

    entries: Entries
    # What `for_source` sets: whether the source has that column, and what its masks may hide.
    has_source_domain: bool = True
    hidden: HiddenEntries | None = None
    blocks: bool = False

    @classmethod
    def in_table(
        cls, table: dict[str, Any], kind: str, folder: Path, is_for_finished_build: bool
    ) -> Self | None:
        """What `[domains]` has under `kind` and in the file under `kind`_file, if anything."""
        pieces = []
        inline = table.get(kind, [])
        if written := inline if isinstance(inline, list) else [inline]:
            try:
                parse = partial(_address, home_pages=[], is_strict=not is_for_finished_build)
                pieces.append(Entries.of([parse(str(one).strip()) for one in written]))
            except ValueError as error:
                raise ValueError(f"in {kind}, {error}") from None
        if f"{kind}_file" in table:
            path = folder / Path(values.text(table[f"{kind}_file"])).expanduser()
            pieces.append(_in_file(path, is_for_finished_build))
        if kind == "allow" and kind in table and not pieces:
            raise ValueError(
                "the allow list is empty, which would drop everything. Fill or remove it."
            )
        return cls(Entries.joined(pieces, is_for_finished_build)) if pieces else None

    def plus(self, other: Self, is_for_finished_build: bool) -> Self:
        return type(self)(Entries.joined([self.entries, other.entries], is_for_finished_build))

    def for_source(self, origin: Origin, blocks: bool) -> Self:
        hidden = HiddenEntries(self.entries) if origin.stored_columns else None
        has_domain = origin.offers("source_domain") or not origin.offers("url")
        return replace(self, has_source_domain=has_domain, hidden=hidden, blocks=blocks)

    @property
    def column(self) -> str:
        """The column to judge. The signals files have the domain, so `stats` needs no others."""
        are_domains = self.entries.kinds == {DOMAIN}
        return "source_domain" if are_domains and self.has_source_domain else "url"

    def covers(self, rows: Rows) -> Mask:
        is_covered, urls = np.zeros(len(rows), bool), rows.values(self.column)
        is_covered[[place for place, _ in self.entries.hits((), urls)]] = True
        for place, url in self.hidden.possible_hits(urls) if self.hidden else ():
            # Most public block lists have some IP hosts, so those must not stop the job.
            if not (is_covered[place] or (self.blocks and has_masked_host(url))):
                other = ", or give the entry to exclude (--exclude)" if self.blocks else ""
                raise UsageError(
                    f"the source's mask hides whether the recipe's "
                    f"{'block' if self.blocks else 'allow'} list names {url[:200]}, in "
                    f"{rows.shard.tag}. Apply the recipe to the export's own source{other}."
                )
            is_covered[place] = True
        return is_covered

    @cached_property
    def digest(self) -> str:
        """From `digest_of` the sorted names, taken in parts, since millions would fill memory."""
        import pyarrow.compute as pc

        names = pc.ascii_ltrim(self.entries.names, ".")
        order, digest = pc.sort_indices(names), hashlib.sha256(b"[")
        for start in range(0, len(order), _NAMES_AT_ONCE):
            part = json.dumps(names.take(order[start : start + _NAMES_AT_ONCE]).to_pylist())
            digest.update(f"{', ' if start else ''}{part[1:-1]}".encode())
        digest.update(b"]")
        return digest_of_recipe_list(self.entries.names, digest.hexdigest()[:16])


def _in_file(path: Path, is_for_finished_build: bool) -> Entries:
    home_pages: list[str] = []
    is_strict = not is_for_finished_build
    parse = partial(_address, home_pages=home_pages, is_strict=is_strict, may_be_title=is_strict)
    try:
        entries = Entries.in_file(path, is_for_finished_build, parse)
    except UsageError as error:
        raise ValueError(error) from None  # so that the recipe gets named too
    if home_pages and URL in entries.kinds:
        logging.getLogger("rp2_utils").warning(
            "%s lists pages, and also addresses with no path, such as %s. In a recipe each of "
            "those names its whole site. For the home page alone, write example.org/? instead.",
            *(path, home_pages[0]),
        )
    return entries


def _address(
    written: str, home_pages: list[str], is_strict: bool, may_be_title: bool = False
) -> Entry:
    """The first home page that is taken for its site is noted in `home_pages`."""
    if site := _SITE.fullmatch(written):
        scheme, dot, domain, slash, fragment = site.groups("")
        if is_strict and fragment.startswith(("#!", "#/")):
            raise ValueError(
                f"{written[:80]!r} would name its whole site, since what follows a # is not "
                f"compared. Write {domain} for the site, or {domain}/? for its home page with any "
                "fragment. To drop the one page, give its id in a list to exclude (--exclude)."
            )
        if (scheme or slash) and not home_pages:
            home_pages.append(written)
        return parse_entry(domain if may_be_title and not (scheme or dot) else f".{domain}")
    entry = entry_named(written)
    check_is_no_pattern(written)
    if entry[0] in (ID, DIGEST):
        raise ValueError(
            f"{written!r} is a document's {entry[0]}, and a recipe drops by address alone. Give "
            "ids and digests in a list to exclude (--exclude)."
        )
    return entry
