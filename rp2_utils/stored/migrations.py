"""All that the package knows of its earlier releases.

Data migrates, and behaviour does not. The first half takes stored JSON from each version to the
next. The second half says where today's rules would give other rows than stored work has, so that
such work is done again, or is refused with the step that continues it.
"""

import hashlib
import re
import zlib
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import structs

from rp2_utils.digests import digest_of
from rp2_utils.reports import Failure
from rp2_utils.stored.checkpoints import Checkpoint, DatasetsState
from rp2_utils.stored.manifests import (
    ALL_STRINGS,
    DEST,
    SOURCE,
    BuildManifest,
    ExportManifest,
    ExportNote,
    Manifest,
    SkippedShard,
    base_name,
    short_names,
)
from rp2_utils.stored.records import CheckedFiles, Record, RememberedIndex, ShardLook
from rp2_utils.stored.settings import FilterRules, Settings, StoredRule, step_key

Json = dict[str, Any]

# Stored JSON, from each version to the next.

# How much of a file's end a fingerprint covered in records of version 1.
_END_BYTES = 1 << 18
_TEXT_ALONE = "plain addresses in the text"
# The `departures` of a manifest of version 1.
_MAY_LACK_TEST_SETS, _MAY_LACK_TAIL = "folders gave fewer test sets", "tail left out by default"


def _old_digest_of(step: str) -> str:
    return f"step {step} known by its own code alone"


def _record_2(stored: Json) -> Json:
    """Version 1 had other names for some fields, and gave an error as a text or as a pair."""
    renamed = {"basis": "listed", "compared_with": "after"}
    stored = {renamed.get(key, key): value for key, value in stored.items()}
    if (error := stored.get("error")) and not isinstance(error, dict):
        path, cause = error.partition(": ")[::2] if isinstance(error, str) else error
        return {"error": {"path": path, "error": f"{path}: {cause}"}}
    if shards := stored.get("shards"):  # a finished build had a receipt for each shard
        used = [one for one in shards.values() if not one["error"]]
        stored["inputs"] = {path: found for one in used for path, found in one["inputs"].items()}
        stored["source"] = next((one["source"] for one in used), None)
    if stored.get("files"):
        stored["files"] = [{"stamp": one.get("mtime")} | one for one in stored["files"]]
    # Of an export's file it had only the end, which says nothing of earlier JSON lines.
    for path, found in (stored.get("inputs") or {}).items():
        if path.endswith(".jsonl") and isinstance(found, list) and found[0] > _END_BYTES:
            stored["inputs"][path] = "unknown"
    return stored


def _record_3(stored: Json) -> Json:
    """Version 3 added only fields that may be absent."""
    return stored


def _record_4(stored: Json) -> Json:
    """Version 3 left the edition out if it was 1."""
    return {"edition": 1} | stored


def _look_2(stored: Json) -> Json:
    content = {"record": stored["record"], "hits": stored["hits"], "checksum": ""}
    if stored["checksum"] != digest_of(content):
        raise ValueError("its checksum is wrong")
    return stored


def _remembered_2(stored: Json) -> Json:
    content = msgspec.json.encode(stored | {"checksum": ""})
    if stored["checksum"] != hashlib.sha256(content).hexdigest():
        raise ValueError("its checksum is wrong")
    return stored


def _with_checksum(stored: Json) -> Json:
    """The next version differs only in that it has a checksum."""
    return stored


def _checkpoint_2(stored: Json) -> Json:
    """In version 1, every pass had the order that is now that of epoch 0."""
    return stored | {"epoch": 0}


def _datasets_state_2(stored: Json) -> Json:
    return stored | {"order": None, "steps": None}


def _manifest_2(stored: Json) -> Json:
    """Version 1 had no lineage, and left out the fields that its writer did not know."""
    settings, options = Settings.checked(stored["settings"]), stored["options"]
    stored = {"recipe": None} | stored | {"step_files": {}, "departures": []}
    for name, (_, step) in settings.steps.items():
        files = {how: stored.get(f"{how} by {step_key(name)}") for how in ("read", "written")}
        stored["step_files"][name] = {how: found for how, found in files.items() if found}
        if not step.inputs and (step.has_automatic_version or step.columns):
            stored["departures"].append(_old_digest_of(name))
    if settings.mask:
        stored.setdefault("mask_covers", _TEXT_ALONE)
    if settings.decontaminate and "decontamination_listing_version" not in stored:
        stored["departures"].append(_MAY_LACK_TEST_SETS)
    stages = []
    if parent := stored.get("parent"):
        before = Settings.checked(parent["settings"])
        stored["parent"] = {"has_clusters": bool(before.similarity or before.parent)} | parent
        stored["parent"].setdefault("has_every_row", False)
        stages += [{"version": None, "command": ["rp2"], "inputs": []}] if before.parent else []
        stages.append(_stage_of(before, {"listing": "SHARDS"}))
        if options["filter"] and options["partition"] == "head_middle":
            stored["departures"].append(_MAY_LACK_TAIL)
    skipped = stored.get("shards", {}).get("skipped", 0)
    tokenizer = (stored.get("tokenizer") or {}).get("name")
    own = _stage_of(settings, options | {"skipped": skipped, "tokenizer": tokenizer}) | {
        "shards_skipped": skipped,
        "is_of_demo": options["source"] == "demo",
        "recipe": stored["recipe"] and stored["recipe"]["name"],
        "test_sets": list(short_names(stored.get("decontamination", ())).values()),
    }
    kept = ("rows_read", "rows_written", "exclusions", "mask_covers")
    return stored | {
        "lineage": [*stages, own | {key: stored[key] for key in kept if key in stored}]
    }


def _stage_of(settings: Settings, options: Json) -> Json:
    """A word in capitals stands for what the manifest did not record."""
    is_build = Settings.seed in settings
    job = "build" if is_build else "near-dedupe" if settings.similarity else "export"
    columns = [name for name in settings.columns if name != "input_ids"]
    flags = {
        "config": options.get("name") != "default" and options.get("name"),
        **{key: options.get(key) for key in ("snapshots", "languages", "partition", "shards")},
        "listing": base_name(options.get("listing") or ""),
        "dedupe": settings.dedupe,
        "filter": settings.filter and base_name(options.get("filter") or "RECIPE"),
        "compute": settings.compute[1:],
        "word-lists": settings.word_lists and "WORD_LISTS",
        "exclude": settings.exclude and "EXCLUDED",
        "step": settings.steps and "STEPS",
        "decontaminate": settings.decontaminate and "TEST_SETS",
        "mask": settings.masks,
        "layout": options.get("layout"),
        "columns": settings.format not in ("megatron", "nanotron") and columns,
        "tokenizer": settings.tokenizer
        and ("bytes" if options.get("tokenizer") == "bytes" else "TOKENIZER"),
        "on-error": options.get("skipped") and "skip",
        "mix": options.get("mix"),
        "doc-tokens": ":".join(str(end or "") for end in settings.doc_tokens),
    }
    plain = ["format", "similarity", "eos_token", "bos_token", "tokens", "rows", "spread", "split"]
    plain += ["validation", "seed", "file_size"]
    flags |= {key.replace("_", "-"): settings.get(key) for key in plain}
    command = ["rp2", job, DEST, "--source", SOURCE]
    for flag, value in flags.items():
        word = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        command += [f"--{flag}"] if value is True else [f"--{flag}", word] if value else []
    return {"version": None, "command": command, "inputs": [], "settings": settings.published()}


def _export_2(stored: Json) -> Json:
    return _manifest_2(stored) | {"as_source": Settings.checked(stored["settings"]).as_source()}


def _build_2(stored: Json) -> Json:
    """An unfinished one had no counts, and the first ones listed only ids in `ids/`."""
    stored = {"id_columns": ["doc_id"]} | _manifest_2(stored)
    if tokenizer := stored["tokenizer"]:
        stored["lineage"][-1]["tokenizer"] = base_name(tokenizer["name"])
        if stored["settings"]["format"] == "nanotron":  # its files had the name as it was typed
            stored["settings"] = {"tokenizer_name": tokenizer["name"]} | stored["settings"]
    if stored["complete"]:
        return stored
    nothing: Json = {key: {} for key in ("dropped", "gaps", "cluster_sizes", "rows", "tokens")}
    nothing |= {key: [] for key in ("used_shards", "skipped", "files")}
    nothing |= {"rows_read": 0, "rows_written": 0, "shards": {"used": 0, "skipped": 0}}
    return stored | nothing


# For each format, the functions to its versions 2, 3 and so on. Any other format is at version 1.
MIGRATIONS: Mapping[type, tuple[Callable[[Json], Json], ...]] = {
    Record: (_record_2, _record_3, _record_4),
    ShardLook: (_look_2,),
    RememberedIndex: (_remembered_2,),
    CheckedFiles: (_with_checksum,),
    ExportNote: (_with_checksum,),
    Checkpoint: (_checkpoint_2,),
    DatasetsState: (_datasets_state_2,),
    ExportManifest: (_export_2,),
    BuildManifest: (_build_2,),
}
# The first version with today's checksum, for the formats that began without it.
FIRST_WITH_CHECKSUM: Mapping[type, int] = {
    Record: 4,
    **dict.fromkeys((ShardLook, RememberedIndex, CheckedFiles, ExportNote), 2),
    **dict.fromkeys((ExportManifest, BuildManifest), 2),
}


def with_version(kind: type, stored: Json) -> Json:
    """The first records did not state their version."""
    return {"format_version": 1} | stored if kind is Record else stored


def ledger_entries(stored: Json) -> Iterator[Json]:
    """The entries of a ledger's file from when that was one object, with one version for all."""
    for number, entry in stored["shards"].items():
        yield entry | {"shard": int(number), "format_version": stored["format_version"]}


def skipped_shard(stored: Json) -> Json:
    """An export's manifest of version 1 gave the path only as the start of the error."""
    return {"path": stored["error"].partition(": ")[0]} | stored


def with_skips_withheld(build: BuildManifest) -> BuildManifest:
    """Version 1 published the whole error of each skipped shard."""
    if build.list_checksums or not build.skipped:
        return build
    return structs.replace(
        build,
        failures=[Failure(one.path, one.error) for one in build.skipped],
        skipped=[SkippedShard.of(one.shard, one.path, None) for one in build.skipped],
    )


def recipe_languages(description: str) -> str | None:
    """The languages of a recipe that `rp2 stats` wrote before recipes had `languages`."""
    pattern = r"Bounds at quantiles of ([a-z, ]+); other languages have none"
    return found[1] if (found := re.fullmatch(pattern, description)) else None


_NUMBERED_FILE = re.compile(
    r"(train|validation)/\d{5,}\.(bin|idx|ds|ds\.index|ds\.metadata|parquet|jsonl\.gz)"
    r"|ids/(train|validation)/\d{5,}\.parquet"
)


def claims_of_build(paths: Iterable[str]) -> Iterator[str]:
    """Which of its files an unfinished build from before there were claims may have written."""
    return filter(_NUMBERED_FILE.fullmatch, paths)


def claims_of_export(paths: Iterable[str], settings: Settings) -> Iterator[str]:
    """Likewise for an export. `paths` are those that have the name of one of its shards."""
    ends = {"data": f".{settings.format}"} | (
        {"clusters": ".parquet"} if settings.similarity else {}
    )
    return (path for path in paths if path.endswith(ends.get(path.partition("/")[0], ())))


def salt_of_list(names: Any, has_urls: bool, plain_host: Callable[[str], str]) -> bytes:
    """What goes into the digest of a list of `exclude`, beside the Arrow array of its `names`.

    It is empty if the list matches what it did in edition 1, so that work with it continues.
    """
    import pyarrow.compute as pc

    if has_urls or pc.any(pc.starts_with(names, "www.")).as_py():
        return b"edition 2"
    wide = names.filter(pc.invert(pc.string_is_ascii(names))).to_pylist()
    hosts = (name.lstrip(".") for name in wide)
    return b"edition 2" if any(_earlier_host(one) != plain_host(one) for one in hosts) else b""


def digest_of_recipe_list(names: Any, digest_of_names: str) -> str:
    """Likewise for a recipe's list, whose hosts edition 1 compared just as they were spelled."""
    import pyarrow.compute as pc

    is_changed = pc.any(pc.match_substring_regex(names, r"^www\.|xn--|[^ -~]")).as_py()
    return _salted(digest_of_names) if is_changed else digest_of_names


def _salted(digest: str | None) -> str:
    return digest_of([digest, "edition 2"])


# Corrections of the rules.

# The edition of the rules that decide rows. Raise it with each correction that changes the rows
# which some options give, and say in `correction_of` which those are.
EDITION = 3
_BAD_LINES = ("bad_document_lines", "bad_signal_lines")
# A rule of the recipe `gopher`, with its bound today and in edition 1.
_RULE, _BOUND, _EARLIER_BOUND = "frac_no_alph_words", 0.4, 0.2

REDONE = "%d shard(s) that an earlier release wrote are done again: %s."


def cannot_redo(shard: str, dest: str, correction: str, source: str, path: str) -> str:
    return (
        f"an earlier release wrote {shard} in {dest}, and it must be done again before anything "
        f"is added: {correction}. But {source} no longer has {path}. Bring the source's files "
        "back, or give another DEST. The export is left as it was."
    )


@dataclass(frozen=True)
class Job:
    """What today's job does with a shard, as far as a correction depends on it."""

    identity: str
    # How many bad lines a file may have, whatever its length.
    stray_lines: int
    is_near_dedupe: bool
    drops_exact_copies: bool
    excludes_lists: bool
    excludes_builds: bool
    excludes_copies: bool
    masks_columns: bool
    edits_text: bool
    gives_signal_spans: bool
    decontaminates: bool
    filters_by_address: bool
    word_list_suffixes: Collection[str]
    # Whether `superseded` found any of DEST's settings.
    has_superseded_settings: bool
    # Whether the export is finished, and its manifest is to stay as it is.
    keeps_manifest: bool


def is_current(record: Record) -> bool:
    """Whether no correction can apply to the record."""
    return record.tally is None or (record.edition or 0) >= EDITION


def correction_of(record: Record, job: Job) -> str | None:
    """What today's rules would do otherwise for the shard, or None if they give the same files."""
    if is_current(record):
        return None
    if record.edition == 1 and (correction := _since_edition_1(record, job)):
        return correction
    # The first records have no identity, so those that may be outdated cannot be told apart.
    has_other_lists = not {".txt"}.issuperset(job.word_list_suffixes)
    may_differ = job.decontaminates or job.filters_by_address or has_other_lists
    is_other = job.has_superseded_settings and record.identity != job.identity
    if is_other or (may_differ and record.identity is None):
        return "lists, word lists and test sets now match more documents"
    may_name_excluded = job.is_near_dedupe and job.excludes_lists and _has_cluster_file(record)
    if may_name_excluded and not job.keeps_manifest:
        return "clusters/ no longer names the documents that a list excludes"
    return None


def _has_cluster_file(record: Record) -> bool:
    return any(one.path.startswith("clusters/") and one.rows for one in record.files or ())


def _since_edition_1(record: Record, job: Job) -> str | None:
    assert record.tally
    if bad_lines(record)[0] > job.stray_lines:
        return "a file with many bad lines is now refused"
    if job.is_near_dedupe and not job.drops_exact_copies:
        return "near-dedupe now joins exact copies that have no minhash"
    if job.excludes_copies or (job.is_near_dedupe and job.excludes_builds):
        return "exclude now takes the copies of a text, and a first www. no longer matters"
    if job.masks_columns:
        return "a mask now covers every column, and escaped addresses"
    if job.gives_signal_spans and job.edits_text:
        return "the signals of an edited row now have no offsets"
    if job.gives_signal_spans and record.tally.computed.get("signals"):
        return "computed counts of words are now floats"
    return None


def bad_lines(record: Record) -> tuple[int, int]:
    """The most bad lines in one of the shard's files, and the lines of its documents file.

    Both are 0 unless the record is from when any number of bad lines was let through.
    """
    if record.edition != 1 or not record.tally:
        return 0, 0
    gaps = record.tally.gaps
    most = max(gaps.get(name, 0) for name in _BAD_LINES)
    return most, record.tally.rows_read + gaps.get(_BAD_LINES[0], 0)


def _is_from_earlier_release(manifest: Manifest) -> bool:
    return manifest.lineage[-1].version is None


@dataclass(frozen=True)
class Lists:
    """The lists of today's job, from which the digests that they once had can be told."""

    # For each list of `exclude`, by today's digest: the kind, name and key of each entry.
    excluded: Mapping[str, Callable[[], Iterable[tuple[str, str, str]]]]
    # The entries of each word list, by signal and language, and the suffix of its file.
    words: Mapping[str, Mapping[str, list[str]]]
    suffixes: Mapping[tuple[str, str], str]


def superseded(then: Manifest, now: Manifest, lists: Lists) -> dict[str, str]:
    """The settings that differ because of a correction, though the user has changed nothing.

    Each has a sentence on how the work fell short.
    """
    if not _is_from_earlier_release(then):
        return {}
    found, old, new = {}, then.settings, now.settings
    if isinstance(old.decontaminate, str) and _has_same_test_sets(then, now):
        found[Settings.decontaminate] = (
            "Its decontamination missed a text whose quotes or dashes are typeset otherwise, and "
            "rows after an open quote in a table."
        )
    if old.word_lists != new.word_lists and old.word_lists == _digest_of_txt_lists(lists):
        found[Settings.word_lists] = "It used only the word lists that end in .txt."
    if old.exclude != new.exclude and len(old.exclude) == len(new.exclude):
        gone = (one for one in new.exclude if one not in old.exclude and one in lists.excluded)
        earlier = (_earlier_digest(lists.excluded[one]()) for one in gone)
        if set(old.exclude) <= {*new.exclude, *earlier}:
            found[Settings.exclude] = "Its exclude matched fewer addresses."
    if old.rules and new.rules and _has_earlier_lists(old.rules, new.rules):
        found[Settings.filter] = (
            "The lists of its recipe matched fewer pages: www.example.org did not name "
            "example.org, and names that are not ASCII were missed."
        )
    return found


def _test_sets(manifest: Manifest) -> list[str]:
    return sorted(map(base_name, manifest.decontamination))


def _has_same_test_sets(then: Manifest, now: Manifest) -> bool:
    """Their digest is no longer taken. The corrected rules find as many texts in them, or more."""
    texts = [
        sum(one.texts + one.not_used for one in job.decontamination.values()) for job in (then, now)
    ]
    return _test_sets(then) == _test_sets(now) and texts[0] <= texts[1]


def _digest_of_txt_lists(lists: Lists) -> str:
    return digest_of(
        {
            signal: {
                name: one
                for name, one in by_language.items()
                if lists.suffixes[signal, name] == ".txt"
            }
            for signal, by_language in lists.words.items()
        }
    )


_URL_PARTS = re.compile(r"(?:(?:[a-zA-Z][\w+.-]*+:)?//)?(?:[^/?#@]*+@)?([^/?#]*)([^?#]*)([^#]*)")
_ESCAPE_OR_WIDE = re.compile(r"%[0-9a-fA-F]{2}|[^!-~]+")


def _earlier_digest(entries: Iterable[tuple[str, str, str]]) -> str:
    """What edition 1 recorded of a list of `exclude`, whose names were then in another order."""

    def checksum(kind: str, name: str, key: str) -> int:
        if kind == "domain":
            key = _earlier_host(name.lstrip("."))
        elif kind != "id":
            host, path, query = _URL_PARTS.match(name).groups()  # type: ignore[union-attr]
            rest = (path.rstrip("/") + query).rstrip("/,;")
            rest = _ESCAPE_OR_WIDE.sub(lambda found: quote(found[0], "%").upper(), rest)
            key = f"//{_earlier_host(host)}{rest}"
        return zlib.crc32(key.encode())

    names = [name.encode() for _, name in sorted((checksum(*one), one[1]) for one in entries)]
    offsets = array("q", accumulate(map(len, names), initial=0))
    return hashlib.sha256(b"".join(names) + offsets.tobytes()).hexdigest()[:16]


def _earlier_host(host: str) -> str:
    host = host.removesuffix(":80").removesuffix(":443")
    if not host.isascii():
        with suppress(UnicodeError):
            host = host.encode("idna").decode()
    return host.rstrip(".")


def _has_earlier_lists(then: FilterRules, now: FilterRules) -> bool:
    pairs = (then.allow, now.allow), (then.block, now.block)
    renamed = structs.replace(then, allow=now.allow, block=now.block)
    are_same = all(new in (old, _salted(old)) for old, new in pairs)
    return are_same and renamed != then and renamed.agrees_with(now)


def superseded_in_build(
    then: Manifest, now: Manifest, lists: Lists, edition: int | None
) -> dict[str, str]:
    """`superseded`, and what more a finished build is known by, since it is never made again."""
    found = superseded(then, now, lists)
    if not _is_from_earlier_release(then):
        return found
    typed = then.options.filter, now.options.filter
    advice = bound_advice(then.settings, now.settings, typed[1])
    if advice and (edition or 1) == 1 and typed[0] == typed[1]:
        found[Settings.filter] = advice.strip()
    steps = now.settings.steps
    for name, (place, step) in then.settings.steps.items():
        is_old_digest = _old_digest_of(name) in then.departures
        if is_old_digest and name in steps and steps[name][0] == place and steps[name][1].inputs:
            found[step_key(name)] = (
                f"Whether step {name} is the one that it was built with cannot be checked. If it "
                f'is, give it version="{step.version}".'
            )
    return found


def shortfalls_of_build(
    manifest: Manifest, edition: int | None, takes_copies: bool, is_default_partition: bool
) -> list[str]:
    """What a finished build lacks, though its settings are today's."""
    found = []
    if edition == 1 and takes_copies:
        found.append("Its exclude left the copies of a text in.")
    if is_default_partition and _MAY_LACK_TAIL in manifest.departures:
        found.append("It left out any tail shards of its source.")
    if manifest.mask_covers not in (None, ALL_STRINGS):
        found.append(
            "It masked only plainly written addresses in the text. Its ids/ and its other columns "
            "may hold addresses, and its text escaped ones."
        )
    return found


def warning_of_build(label: str, shortfalls: Iterable[str]) -> str:
    return (
        f"An earlier release made {label}. {' '.join(shortfalls)} For a build under today's rules, "
        "give another DEST."
    )


def unread_test_sets(
    manifest: Manifest, names_files_alone: bool, names: Collection[str]
) -> str | None:
    """A sentence, if the same option may have given a finished build other texts than now.

    `names` are the base names of all the files that it leads to today.
    """
    if not set(_test_sets(manifest)).issubset(names):
        return None
    is_read_as_today = names_files_alone and not isinstance(manifest.settings.decontaminate, str)
    if is_read_as_today or _MAY_LACK_TEST_SETS not in manifest.departures:
        return None
    return (
        f"It was decontaminated against {', '.join(_test_sets(manifest)[:20])}, and passed over "
        "files that it could not read. Whether those are the test sets given now cannot be checked."
    )


def default_partition(manifest: Manifest) -> str | None:
    """The partition that a finished build's command gave, if it gives another today."""
    return manifest.options.partition if _MAY_LACK_TAIL in manifest.departures else None


def with_earlier_bound(settings: Settings) -> Settings:
    """The settings that the same options gave before a bound of `gopher` was corrected."""

    def earlier(rule: Json) -> Json:
        stored = msgspec.convert(rule, StoredRule)
        is_corrected = (stored.name, stored.max) == (_RULE, _BOUND)
        return rule | {"max": _EARLIER_BOUND} if is_corrected else rule

    if not settings.rules:
        return settings
    rules = {name: list(map(earlier, found)) for name, found in settings.filter["rules"].items()}
    return settings | Settings.of(filter=settings.filter | {"rules": rules})


def bound_advice(then: Settings, now: Settings, recipe: str | None) -> str:
    """Sentences to end a refusal with, if the work has the filter of `with_earlier_bound`."""
    earlier = with_earlier_bound(now)
    is_same = then.filter == digest_of(earlier.filter) or bool(
        then.rules and earlier.rules and then.rules.agrees_with(earlier.rules)
    )
    return recipe_with_earlier_bound(recipe) if is_same and earlier != now else ""


def recipe_with_earlier_bound(recipe: str | None) -> str:
    return (
        f" It was made with {_RULE} at most {_EARLIER_BOUND}, which `gopher` has since corrected "
        f"to {_BOUND}. To continue or restore it, give as the filter a .toml file with the lines "
        f'`extends = "{recipe}"` and `rules.{_RULE}.max = {_EARLIER_BOUND}`.'
    )


def checkpoint_advice(changed: Collection[str], now: Settings) -> str:
    """Sentences to end the refusal of a stream's state with, on the corrections that may apply."""
    causes = {
        Settings.exclude: now.exclude and "its exclude may have left their copies in",
        Settings.filter: now.rules
        and (now.rules.allow or now.rules.block)
        and "a recipe's lists now match more pages (without a first www., and under IDNA 2008)",
        Settings.decontaminate: now.decontaminate and "test sets now match more documents",
        Settings.word_lists: now.word_lists and "word lists need no longer end in .txt",
    }
    found = [cause for key, cause in causes.items() if cause and key in changed]
    advice = f" If an earlier release saved it: {', and '.join(found)}. Then start afresh."
    return advice if found else ""


def version_for_unlisted_steps(state: DatasetsState, now: Settings) -> str | None:
    """The `version=` with which the user's steps continue a state of version 1.

    That has one digest of all options, with a digest of each step that is no longer taken. So
    nothing can be checked, and there is no such version if a correction may have changed the rows.
    """
    may_differ = checkpoint_advice(now, now) or with_earlier_bound(now) != now
    if state.steps is not None or not now.steps or may_differ:
        return None
    return digest_of([state.rows, now.without(*map(step_key, now.steps)), sorted(now.steps)])


def datasets_state_advice(state: DatasetsState, now: Settings, recipe: str) -> str:
    if version := version_for_unlisted_steps(state, now):
        return (
            " An earlier release saved it, and with steps its options cannot be checked. If you "
            f'are sure that all are as they were, give each step version="{version}" to continue.'
        )
    may_have_bound = state.steps is None and now.steps and with_earlier_bound(now) != now
    is_earlier = state.rows == digest_of(with_earlier_bound(now))
    return recipe_with_earlier_bound(recipe) if may_have_bound or is_earlier else ""
