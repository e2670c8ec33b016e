"""Checking that the parts of a blend share one tokenizer, and getting it to decode with."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from rp2_utils.blends.parts import Part
from rp2_utils.blends.split import Split
from rp2_utils.blends.token_files import NANOTRON, TokenFile
from rp2_utils.dest.place import open_place
from rp2_utils.errors import CorruptFileError, MissingFileError, UsageError
from rp2_utils.kernels.tokenizer import decoder_of
from rp2_utils.steps.tokenizer_files import open_tokenizer
from rp2_utils.storage.fetch import fetch_bytes
from rp2_utils.storage.source import TOKENIZER_FOLDER
from rp2_utils.stored.manifests import base_name

# Of another tool's files, so many stretches of so many tokens are looked at.
_SAMPLES, _SAMPLE_TOKENS = 8, 1 << 15
_CURE = "Make them all with one tokenizer and one end token."
log = logging.getLogger("rp2_utils")


def check_builds_agree(parts: Sequence[Part]) -> None:
    described = [(part.name, part.tokenizer) for part in parts if part.tokenizer]
    for name, own in described[1:]:
        first_name, first = described[0]
        if own.sha256 != first.sha256:
            raise UsageError(
                f"{first_name} and {name} have different tokenizers ({first.name} and "
                f"{own.name}, by their SHA-256). {_CURE}"
            )
        if own.eos_token != first.eos_token:
            raise UsageError(
                f"{first_name} ends its documents with {first.eos_token!r}, and {name} with "
                f"{own.eos_token!r}. {_CURE}"
            )
        if own.bos_token != first.bos_token:
            starts = (repr(one.bos_token) if one.bos_token else "no token" for one in (first, own))
            log.warning(
                "%s and %s start their documents differently, with %s and %s. Unless that is "
                "meant, build them with one --bos-token.",
                *(first_name, name, *starts),
            )


def check_other_tools_files(parts: Sequence[Part], opened: Sequence[tuple[Part, Split]]) -> None:
    """Their tokenizer is not recorded, so check what a sample of their ids can show."""
    build = next((part for part in parts if part.tokenizer), None)
    known = build.tokenizer if build else None
    first = (build.name, known.eos_token_id) if build and known else None
    for part, split in opened if len(parts) > 1 else ():
        if part.tokenizer:
            continue
        lowest, highest, end = _sample_of(split)
        if build and known and not 0 <= lowest <= highest < known.vocabulary_size:
            raise UsageError(
                f"{part.name} has the id {highest if lowest >= 0 else lowest:,}, and the tokenizer "
                f"of {build.name} has only {known.vocabulary_size:,}. {_CURE}"
            )
        first = first or (part.name, end)
        if end != first[1]:
            raise UsageError(
                f"the documents of {first[0]} end in id {first[1]}, and those of {part.name} most "
                f"often in {end}, so it has another tokenizer, or no end token. {_CURE}"
            )


def warn_of_other_names(opened: Sequence[tuple[Part, Split]]) -> None:
    """Another tool's `.ds` files name their tokenizer, though one tokenizer has many names."""
    names: dict[str, Part] = {}
    for part, split in opened if len(opened) > 1 else ():
        if part.tokenizer:
            names.setdefault(base_name(part.tokenizer.name), part)
        elif part.format == NANOTRON:
            with suppress(UsageError):
                names[base_name(_first_line(part, split.token_files[0]).rpartition("|")[0])] = part
    if len(names) > 1 and not all(part.tokenizer for part in names.values()):
        found = " and ".join(f"{name} in {part.name}" for name, part in names.items())
        log.warning("The parts name their tokenizer differently: %s. Check that it is one.", found)


def _sample_of(split: Split) -> tuple[int, int, int]:
    """The lowest and highest id in a sample, and the id that most often ends a document."""
    lowest, highest, ends = 0, 0, Counter[int]()
    for stop in {split.tokens * (n + 1) // _SAMPLES for n in range(_SAMPLES)} - {0}:
        ids = split.read(start := max(0, stop - _SAMPLE_TOKENS), stop)
        lowest, highest = min(lowest, int(ids.min())), max(highest, int(ids.max()))
        pieces = list(split.pieces(start, stop))
        # Only at the end of the split is the last piece sure to end its document.
        ends.update(
            int(ids[one.stop - 1]) for one in pieces[: None if stop == split.tokens else -1]
        )
    return lowest, highest, ends.most_common(1)[0][0]


def names_in_metadata(part: Part, split: Split) -> set[str]:
    """The first lines of a part's `.ds.metadata` files: the tokenizer, and an id's bytes."""
    # A build writes the same line in all its files.
    return {_first_line(part, file) for file in split.token_files[: 1 if part.tokenizer else None]}


def _first_line(part: Part, file: TokenFile) -> str:
    try:
        text = fetch_bytes(part.store, path := f"{file.path}.metadata").decode(errors="replace")
    except MissingFileError:
        raise UsageError(
            f"{part.store.label}/{path} is absent, so its tokenizer is not known. Put it back."
        ) from None
    return text.partition("\n")[0].strip()


def decoder_for(
    parts: Sequence[Part], opened: Sequence[tuple[Part, Split]]
) -> Callable[[list[int]], str] | None:
    """A function from ids to text. None if no part says which tokenizer it has."""
    for part in parts:
        if definition := _kept_definition(part):
            return decoder_of(definition)
    # A manifest has only the base name of a local tokenizer, and `.rp2/` has its path.
    builds = (open_place(part.store).for_build() for part in parts if part.tokenizer)
    if (build := next(builds, None)) and (described := build.tokenizer):
        tokenizer = open_tokenizer(described.name, described.sha256).tokenizer
        if tokenizer.sha256 != described.sha256:
            raise UsageError(
                f"tokenizer {described.name} has changed since the build, which keeps no copy "
                f"of it. Put back the tokenizer.json whose SHA-256 is {described.sha256}."
            )
        return decoder_of(tokenizer.definition)
    for part, split in opened:
        if part.format == NANOTRON:
            name = min(names_in_metadata(part, split)).partition("|")[0]
            return decoder_of(open_tokenizer(name).tokenizer.definition)
    return None


def _kept_definition(part: Part) -> str | None:
    """The tokenizer.json that a build keeps, if it does."""
    path = f"{TOKENIZER_FOLDER}/tokenizer.json"
    if not (part.tokenizer and part.manifest and part.manifest.tokenizer_files):
        return None
    try:
        data = fetch_bytes(part.store, path)
    except MissingFileError:
        data = b""
    if hashlib.sha256(data).hexdigest() != part.tokenizer.sha256:
        cause = "absent or damaged. Run the same build again to restore it."
        raise CorruptFileError.about(f"{part.store.label}/{path}", cause)
    return data.decode()
