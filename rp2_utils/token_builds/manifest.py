"""A build's manifest and card: reading an earlier manifest, and writing those of this run."""

import json
import logging
from contextlib import suppress
from typing import Any

import pyarrow as pa

from rp2_utils.corpus.shard import LANGUAGES
from rp2_utils.dest.cards import (
    data_header,
    options_table,
    plain_text,
    table,
    tokenizer_table,
)
from rp2_utils.dest.destination import Destination
from rp2_utils.dest.provenance import provenance_of
from rp2_utils.dest.records import FileEntry, Record, Totals
from rp2_utils.dest.writers import Writer
from rp2_utils.errors import MissingFileError, UsageError, storage_errors
from rp2_utils.read.rows import Tally
from rp2_utils.reports import BuildReport, Failure
from rp2_utils.steps.exclude import ListSize
from rp2_utils.steps.recipe import EXCLUDED, OVER_BUDGET
from rp2_utils.storage.fetch import fetch_bytes
from rp2_utils.storage.manifests import (
    BUILD,
    CARD,
    EXPORT_SETTINGS,
    FORMAT_VERSION,
    MANIFEST,
)
from rp2_utils.storage.source import BUILD_FOLDERS, TOKENIZER_FOLDER, Store
from rp2_utils.stored.versions import check_version
from rp2_utils.token_builds.drawing import Drawn
from rp2_utils.token_builds.earlier_builds import FILES_RECORD
from rp2_utils.token_builds.from_options import OWN_SETTINGS, BuildSetup

Manifest = dict[str, Any]

_TERMS = "https://commoncrawl.org/terms-of-use"


def earlier_manifest(store: Store) -> Manifest:
    """The manifest in DEST, or {} if DEST holds no build yet. Refuses one that holds other data."""
    dest = Destination(store)
    taken = [name for name in (EXPORT_SETTINGS, MANIFEST, CARD) if dest.has(name)]
    if taken[:1] == [MANIFEST]:
        manifest: Any = None
        with suppress(ValueError, RecursionError, MissingFileError):
            manifest = json.loads(fetch_bytes(store, MANIFEST))
        if isinstance(manifest, dict) and manifest.get("kind") == BUILD:
            return check_version(manifest, FORMAT_VERSION, f"{store.label}/{MANIFEST}")
    claims = set(dest.claims())
    taken += [path for name in BUILD_FOLDERS for path in store.walk(name) if path not in claims]
    if taken:
        raise UsageError(
            f"{store.label} holds {taken[0]} but no build with a sound {MANIFEST}. "
            "Give an empty folder."
        )
    return {}


def write_manifest(dest: Destination, setup: BuildSetup, manifest: Manifest) -> None:
    """Write the manifest and, if the build is complete, its card."""
    card = card_of(manifest, setup.writer, setup.schema) if manifest["complete"] else None
    with dest.store.scratch() as file, storage_errors(f"{dest.store.label}/{MANIFEST}"):
        file.write(json.dumps(manifest, indent=1).encode() + b"\n")
        dest.write_manifest(file, card, manifest["complete"])


def unfinished_manifest(setup: BuildSetup) -> Manifest:
    added = [name for name in ("split", "doc_tokens") if name in setup.settings]
    head: Manifest = {
        "format_version": FORMAT_VERSION,
        "kind": BUILD,
        "complete": False,
        "tokenizer": None,
        **provenance_of(setup.reader, setup.settings, ("validation", *OWN_SETTINGS, *added)),
    }
    head["options"]["mix"] = [f"{name}={share:g}" for name, share in setup.settings["mix"]]
    # The field is absent for as long as a build is of the kind that has no URLs.
    return head | ({} if setup.id_columns == ["doc_id"] else {"id_columns": setup.id_columns})


def totals_of(drawn: list[Drawn]) -> Totals:
    totals = Totals()
    for one in drawn:
        outcome = one.record.outcome()
        used = sum(size["rows"] for size in one.sizes.values())
        outcome.tally.dropped[OVER_BUDGET] += outcome.tally.rows_kept - used
        totals.add(one.shard, outcome)
    totals.finish()
    return totals


def finished_manifest(
    setup: BuildSetup, drawn: list[Drawn], totals: Totals, files: list[FileEntry]
) -> Manifest:
    languages = [name for name in LANGUAGES if any(one.shard.language == name for one in drawn)]

    def by_split_and_language(unit: str) -> dict[str, dict[str, int]]:
        return {
            split: {
                name: sum(one.sizes[split][unit] for one in drawn if one.shard.language == name)
                for name in languages
            }
            for split in setup.splits
        }

    # These have a list of their own, since an earlier release knows no such path among `files`.
    copies = [entry for entry in files if entry.path.startswith(f"{TOKENIZER_FOLDER}/")]
    errors = {one.shard.tag: one.record.error for one in drawn}
    shards = {"used": len(drawn) - len(totals.failed), "skipped": len(totals.failed)}
    if "exclude" in setup.settings:
        taken = {one.shard for one in drawn}
        shards["used_up"] = sum(quota.count_used_up(taken) for quota in setup.quotas)
    return unfinished_manifest(setup) | {
        "complete": True,
        "shards": shards,
        "rows": by_split_and_language("rows"),
        "tokens": by_split_and_language("tokens") if setup.tokenize else {},
        **ListSize.of(setup.reader.steps).manifest_of(totals.tally),
        "used_shards": [tag for tag, error in errors.items() if not error],
        "skipped": [
            {"shard": tag, "path": error.path, "error": error.error}
            for tag, error in errors.items()
            if error
        ],
        "files": [entry.for_manifest() for entry in files if entry not in copies],
        **({"tokenizer_files": [entry.for_manifest() for entry in copies]} if copies else {}),
    }


def files_in(manifest: Manifest) -> list[dict[str, Any]]:
    return [*manifest["files"], *manifest.get("tokenizer_files", ())]


def report_of(store: Store, manifest: Manifest, record: Record) -> BuildReport:
    """`record` is the build's FILES_RECORD, which alone has the hits of its exclusion lists."""
    tokenizer, tally = manifest["tokenizer"] or {}, Tally.from_json(manifest)
    tally.details[EXCLUDED].update((record.tally or {}).get(EXCLUDED))
    with_hits = manifest.get("entries_with_hits", 0)
    unknown = manifest.get("entries_unknown", 0)
    without_hits = manifest.get("list_entries", 0) - with_hits - unknown
    if with_hits and not tally.details[EXCLUDED]:
        logging.getLogger("rp2_utils").warning(
            "%d entries had hits, but which is not known: %s is gone.", with_hits, FILES_RECORD
        )
    return BuildReport(
        dest=store.label,
        shards=manifest["shards"]["used"] + manifest["shards"]["skipped"],
        rows=manifest["rows"],
        tokens=manifest["tokens"],
        files=len(files_in(manifest)),
        bos_token=tokenizer.get("bos_token"),
        eos_token=tokenizer.get("eos_token"),
        failed=sorted(Failure(one["path"], one["error"]) for one in manifest["skipped"]),
        shards_used_up=manifest["shards"].get("used_up", 0),
        entries_unknown=unknown,
        **tally.to_report() | {"entries_without_hits": without_hits},
    )


def card_of(manifest: dict[str, Any], writer: Writer, schema: pa.Schema) -> str:
    options, rows, tokens = manifest["options"], manifest["rows"], manifest["tokens"]
    splits = [split for split in rows if sum(rows[split].values())]
    languages = dict.fromkeys(name for split in splits for name in rows[split])
    header = [
        "pretty_name: A training set from RedPajama-Data-V2",
        "license: other",
        "license_name: common-crawl-terms-of-use",
        f"license_link: {_TERMS}",
        "task_categories:",
        "- text-generation",
        "language:",
        *(f"- {name}" for name in languages),
    ]
    if not writer.holds_tokens_alone:
        header += data_header({split: f"{split}/*{writer.suffixes[0]}" for split in splits}, schema)
    sizes = [
        f"| {split} | {name} | {count:,} | {f'{tokens[split][name]:,}' if tokens else ''} |"
        for split in splits
        for name, count in rows[split].items()
    ]
    lines = [
        "---",
        *header,
        "---",
        "",
        "# A training set from RedPajama-Data-V2",
        "",
        "Built with rp2_utils. RedPajama-Data-V2 is by Together Computer (Weber et al. 2024). Its",
        f"text is from Common Crawl, and stays under [Common Crawl's terms of use]({_TERMS}).",
        "",
    ]
    if options["source"] == "demo":
        lines += ["This build is of the demo source, whose text is made up.", ""]
    lines += ["| Split | Language | Documents | Tokens |", "|---|---|---|---|", *sizes, ""]
    if skipped := [one["shard"] for one in manifest["skipped"]]:
        lines += [
            f"{len(skipped):,} shard(s) could not be had, such as {plain_text(skipped[0])}, and "
            "the next ones took their place. See `skipped` in `manifest.json`.",
            "",
        ]
    lines += [
        *table("Dropped | Rows", manifest["dropped"]),
        *table("Gap | Count", manifest["gaps"]),
        *tokenizer_table(manifest["tokenizer"] or {}),
        *options_table(options),
    ]
    return "\n".join(lines)
