"""Which entries of a list may have named a URL before a mask changed it."""

import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from rp2_utils.steps.addresses import host_and_rest, prefix_key
from rp2_utils.steps.entries import Entries, Hit
from rp2_utils.steps.entry import PREFIX, entry_named
from rp2_utils.steps.mask import MaskAddresses
from rp2_utils.steps.mask_patterns import EMAIL, IP

_PLACEHOLDER = re.compile(rf"\[{IP}\]|{IP}|{EMAIL}")
_IN_AN_ADDRESS = string.ascii_letters + string.digits + "_.%+'@:-"
# An export's URLs may have been masked in any of these ways, by any job before it.
_MASKS = (("emails",), ("ips",), ("emails", "ips"))


def has_masked_host(url: str) -> bool:
    return IP.lower() in host_and_rest(url)[0]


@dataclass(frozen=True)
class HiddenEntries:
    """The list is searched for them only once a masked URL is met."""

    entries: Entries

    @property
    def has_hosts(self) -> bool:
        """Whether an entry's host is an IP address that a mask replaces."""
        return any(map(has_masked_host, MaskAddresses(("ips",)).changed_in(self.entries.names)))

    def possible_hits(self, urls: Sequence[str | None]) -> Iterator[Hit]:
        """The position of each masked URL that an entry may have named, and that URL."""
        for position, url in enumerate(urls):
            if url and "<" in url and (first := _PLACEHOLDER.search(url)):
                is_cut = _stem(url[: first.start()]) in self._stems
                if is_cut or (self._masked and self._masked.hits((), [_as_entry(url)])):
                    yield position, url

    @cached_property
    def _masked(self) -> Entries | None:
        """The entries that hold an address, as a mask would leave them."""
        masks = map(MaskAddresses, _MASKS)
        names = {name for mask in masks for name in mask.changed_in(self.entries.names)}
        return Entries.of([entry_named(_as_entry(name)) for name in names]) if names else None

    @cached_property
    def _stems(self) -> set[str]:
        """Of the prefixes that may end inside an address, as example.org/user/bob* does."""
        prefixes = self.entries.only(PREFIX)
        starts = [name[:-1] for name in prefixes.names.to_pylist()] if prefixes else []
        return {_stem(start) for start in starts if start[-1] in _IN_AN_ADDRESS}


def _stem(start: str) -> str:
    """The key of a URL's start, without what may be the start of an address."""
    return prefix_key(*host_and_rest(start)).rstrip(_IN_AN_ADDRESS)


def _as_entry(masked: str) -> str:
    """With a name that no site has for each placeholder, since an entry's host must be a name."""
    return _PLACEHOLDER.sub("masked.invalid", masked)
