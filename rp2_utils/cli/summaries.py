"""What each command prints of its report, unless it is asked for JSON."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rp2_utils.corpus.signals import ALL_SIGNALS
from rp2_utils.reports import (
    FIND_HEADING,
    FIND_HEADING_WITH_CLUSTERS,
    NO_HIT_CAVEAT,
    Amount,
    BuildReport,
    DownloadReport,
    ExportReport,
    Failure,
    FindReport,
    InspectReport,
    PlanReport,
    ReadReport,
    RecipesReport,
    RefreshReport,
    Report,
    ShowReport,
    StatsReport,
    StepOfCopies,
    TimedReport,
    VerifyReport,
    WithdrawReport,
    lines_by_cause,
)

_MOST_PATHS = 5
_DOMAINS_SHOWN = 5
_ENTRIES_SHOWN = 10
# What stats prints unless it is given quantiles, beside an export's own numeric columns.
_MAIN_SIGNALS = ("ccnet_language_score", "ccnet_perplexity", "rps_doc_word_count")
_MAIN_QUANTILES = ("0.05", "0.5", "0.95")
_WIDEST_VALUE = 200
_BYTES = ("B", "kB", "MB", "GB", "TB")
_WORDS = ("", "thousand", "million", "billion", "trillion")


def of_plan(report: PlanReport) -> Iterator[str]:
    yield f"{report.source}: {report.shards:,} shards"
    yield from _counts("Files", report.files)
    yield from _counts("Listed as missing", report.listed)
    yield "Estimates, from the real corpus's averages:"
    yield f"  about {_rounded(report.estimated_bytes, _BYTES)} to transfer"
    yield f"  about {_rounded(report.estimated_documents, _WORDS)} documents"
    yield f"  about {_rounded(report.estimated_tokens, _WORDS)} tokens"
    if report.estimated_disk_bytes is not None:
        output, peak = report.estimated_build_bytes or 0, report.estimated_disk_bytes
        size = _rounded(output, _BYTES)
        yield f"  about {size} for the build, with 16-bit ids; twice that with 32"
        yield f"  up to {_rounded(peak, _BYTES)} of disk while it runs"
    for name, lacking in report.estimated_shortfall.items():
        yield f"  about {_rounded(lacking, _WORDS)} short of the budget ({name})"
    yield "They ignore any filter, and take every snapshot for an average one. After --dedupe, the"
    yield "newest snapshots keep more than that, and old ones far less."


def of_download(report: DownloadReport) -> Iterator[str]:
    yield (
        f"{report.dest}: fetched {report.files_fetched:,} files "
        f"({_rounded(report.bytes_fetched, _BYTES)}); {report.files_present:,} were already there, "
        f"and {report.files_listed:,} are listed as missing."
    )
    yield from _failures("Failed, and tried again by the same command", report.failed)
    if report.files_untried:
        yield f"The source failed, so {report.files_untried:,} files were not tried."


def of_verify(report: VerifyReport) -> Iterator[str]:
    yield f"{report.target}: {report.files_intact:,} files are intact."
    yield from _paths("Listed as missing at the host, which is no fault", report.listed)
    yield from _paths("Repaired", report.repaired)
    yield from _paths("Absent", report.absent)
    yield from _paths("Not named as on the host, so not read", report.unread)
    yield from _failures("Damaged", report.damaged)
    if report.shards_unfinished:
        yield f"It is not finished: at least {report.shards_unfinished:,} shard(s) are outstanding."
    if not report.ok:
        yield "To mend a mirror, add --repair and --source. To mend anything else, run it again."


def of_withdraw(report: WithdrawReport) -> Iterator[str]:
    yield f"{report.mirror} no longer expects {len(report.withdrawn):,} absent files."
    yield from _paths("Withdrawn", report.withdrawn)


def of_export(report: ExportReport) -> Iterator[str]:
    reused = f" ({report.shards_reused:,} finished earlier)" if report.shards_reused else ""
    yield (
        f"{report.dest}: wrote {report.rows_written:,} of {report.rows_read:,} rows, "
        f"from {report.shards:,} shards{reused}."
    )
    yield from _what_became_of_rows(report)
    if report.within:
        yield f"Rows were compared only within each {report.within}."
    if report.shards_outstanding:
        yield f"{report.shards_outstanding:,} shards of other ranks are outstanding."
    yield from _failures("Skipped, and tried again by the same command", report.failed)


def of_near_dedupe(report: ExportReport) -> Iterator[str]:
    yield from of_export(report)
    ranges: dict[str, int] = {}
    for size, count in report.cluster_sizes.items():
        top = 1 << (size - 1).bit_length()
        name = f"{size}:" if size <= 2 else f"{top // 2 + 1}-{top}:"
        ranges[name] = ranges.get(name, 0) + count
    yield from _counts("Clusters, by their number of documents", ranges)


def of_build(report: BuildReport) -> Iterator[str]:
    yield f"{report.dest}: {report.files:,} files, from {report.shards:,} shards."
    for split, rows in report.rows.items():
        for language, count in rows.items():
            size = _size(count, report.tokens, split, language)
            if report.distinct_rows:
                distinct = report.distinct_rows[split][language]
                size += f" (distinct: {_size(distinct, report.distinct_tokens, split, language)})"
            yield f"  {split}, {language}: {size}"
    yield from _copy_bounds(report.copy_bounds)
    if report.shards_used_up:
        yield f"Used up by an excluded build, and not drawn: {report.shards_used_up:,} shards."
    if report.eos_token:
        start = f"the start token {report.bos_token!r}" if report.bos_token else "no start token"
        yield f"Each document has {start}, and the end token {report.eos_token!r}."
    elif report.bos_token:
        yield f"Each document has the token {report.bos_token!r} before it, and none after it."
    elif not report.tokens:
        yield "It holds text. For tokens, give --tokenizer and another DEST."
    yield from _what_became_of_rows(report)
    yield from _failures("Skipped, and replaced by the next shards", report.failed)


def _size(rows: int, tokens: dict[str, dict[str, int]], split: str, language: str) -> str:
    return f"{rows:,} documents" + (f", {tokens[split][language]:,} tokens" if tokens else "")


def _copy_bounds(bounds: Sequence[StepOfCopies]) -> Iterator[str]:
    if bounds:
        yield _row("Copies", ["count", "bound".rjust(25), "share"], 9)
    for one in bounds:
        bound = "-" if one.bound is None else repr(one.bound)
        share = "-" if one.row_share is None else f"{one.row_share:.2%}"
        name = f"  {one.language}, {one.column} from {one.start}"
        yield _row(name, [f"{one.copies:g}", bound.rjust(25), share], 9)


def of_stats(report: StatsReport) -> Iterator[str]:
    yield from _comparison(report)
    for language, signals in report.signals.items():
        chosen = {
            name: signals[name]
            for name in signals
            if name in _MAIN_SIGNALS or name not in ALL_SIGNALS
        }
        yield from _quantiles(language, chosen, _MAIN_QUANTILES)


def of_stats_in_full(report: StatsReport) -> Iterator[str]:
    yield from _comparison(report)
    for language, signals in report.signals.items():
        yield from _quantiles(language, signals, None)
        if len(report.recipes) == 1 and (rules := report.rules.get(language)):
            yield _row(f"{language}: rules, in order", ["drops", "fails"])
            for name, rule in rules.items():
                yield _row(f"  {name}", [f"{rule['drops']:,}", f"{rule['fails']:,}"])


def _comparison(report: StatsReport) -> Iterator[str]:
    units = ["documents", "characters"] + ([] if report.total.tokens is None else ["tokens"])
    yield _row("Kept", units, 24)
    yield _amount("all that was read", report.total)
    yield from (_amount(name, one.kept) for name, one in report.recipes.items() if one.removed)
    if len(report.recipes) == 1:
        yield from _what_became_of_rows(report)
    else:
        yield from _counts("Gaps", report.gaps)
    yield from _failures("Skipped", report.failed)
    yield from _top("Top domains", report.domains)
    for name, recipe in report.recipes.items():
        if recipe.removed:
            yield ""
            yield _row(f"Removed under {name}, in order", units, 24)
            yield from (_amount(reason, amount) for reason, amount in recipe.removed.items())
            yield from _top("Top domains after it", recipe.domains)


def _quantiles(
    language: str, signals: dict[str, dict[str, Any]], only: Sequence[str] | None
) -> Iterator[str]:
    for place, (name, found) in enumerate(signals.items()):
        shares = only or list(found["quantiles"])
        if not place:
            yield ""
            yield _row(language, [*(f"{100 * float(share):g}%" for share in shares), "null"])
        values = (found["quantiles"][share] for share in shares)
        cells = ["-" if value is None else f"{value:g}" for value in values]
        yield _row(f"  {name}", [*cells, f"{found['nulls']:,}"])


def _amount(name: str, amount: Amount) -> str:
    pairs = (
        (amount.rows, amount.rows_percent),
        (amount.characters, amount.characters_percent),
        (amount.tokens, amount.tokens_percent),
    )
    return _row(
        f"  {name}", (f"{n:,} {percent:5.1f}%" for n, percent in pairs if n is not None), 24
    )


def _top(title: str, domains: dict[str, int]) -> Iterator[str]:
    return _counts(title, dict(list(domains.items())[:_DOMAINS_SHOWN]))


def _row(name: str, cells: Iterable[str], width: int = 11) -> str:
    return f"{name:<48}" + "".join(f"{cell:>{width}}" for cell in cells)


def of_show(report: ShowReport) -> Iterator[str]:
    yield from (report.doc_id, "", report.text or "", "")
    for name, value in (report.fields | report.signals).items():
        yield f"{name:<48}{_value(value)}"
    if report.recipe:
        yield ""
        verdict = "fails these rules of {}:" if report.fails else "passes every rule of {}."
        yield f"It {verdict.format(report.recipe)}"
    for fail in report.fails:
        found = (
            f"removes line {_value(fail.lines)[1:].rstrip(']')}"
            if fail.lines
            else _value(fail.value)
        )
        yield f"  {fail.rule}: {found} (it asks for {fail.asks})"


def _value(value: object) -> str:
    text = "null" if value is None else " ".join(str(value).split())
    return text if len(text) <= _WIDEST_VALUE else f"{text[:_WIDEST_VALUE]}..."


def of_find(report: FindReport) -> Iterator[str]:
    """These lines are themselves a list, so all but the entry is a comment."""
    yield FIND_HEADING_WITH_CLUSTERS if report.has_clusters else FIND_HEADING
    if report.entries_unknown:
        yield f"# Entries that are unknown, and may be missing here: {report.entries_unknown:,}"
    for one in report.documents:
        entry, *about = filter(None, (one.digest, one.doc_id, one.url, "(a copy)" * one.is_copy))
        yield " ".join([entry, *(["#"] if about else []), *" ".join(about).split()])
    yield from (f"# {line}" for line in _failures("Skipped", report.failed))


def of_inspect(report: InspectReport) -> Iterator[str]:
    if report.arguments:
        yield report.arguments
    elif report.items:
        yield from _documents_in_items(report)
    else:
        items = f", in {report.length:,} items" if report.length else ""
        yield f"The {report.split} split has {report.tokens:,} tokens{items}."
        yield ""
        yield _row("Part", ["has tokens", "gives", "share", "epochs"], 19)
        for name, part in report.parts.items():
            counts = [f"{part['tokens']:,}", f"{part['tokens_given']:,}"]
            yield _row(f"  {name}", [*counts, f"{part['share']:.1%}", f"{part['epochs']:.2f}"], 19)
        yield ""
        yield "Shares of the tokens"
        make_up = {"language": report.languages, "snapshot": report.snapshots}
        for title, shares in (make_up | {"document length": report.lengths}).items():
            yield f"  by {title}: " + ", ".join(f"{key}: {one:.1%}" for key, one in shares.items())
        if report.is_sampled:
            yield "The last two are estimates, from each part's first documents."


def _documents_in_items(report: InspectReport) -> Iterator[str]:
    """A document's text is marked line by line, so that it cannot pass for a line of ours."""
    yield "These are TokenDataset's items. Megatron and nanotron cut and number their own."
    for number, documents in report.items.items():
        yield ""
        yield f"Item {number}, from {documents[0]['part']}"
        for one in documents:
            url = " ".join((one["url"] or "no URL").split())
            yield f"  tokens {one['start']}:{one['stop']}  {one['doc_id'] or 'no id'}  {url}"
            if one["text"] is None:
                yield "    No part names its tokenizer, so the text is not known."
            yield from (f"    | {line}" for line in (one["text"] or "").splitlines())


def of_recipes(report: RecipesReport) -> Iterator[str]:
    if report.text is None:
        yield from (f"{name:<14}{description}" for name, description in report.recipes.items())
    else:
        yield report.text.rstrip("\n")


def of_index_refresh(report: RefreshReport) -> Iterator[str]:
    yield from (f"+ {path}" for path in report.added)
    yield from (f"- {path}" for path in report.removed)
    yield (
        f"{report.path}: {report.files:,} missing files from {report.source}; "
        f"{len(report.added):,} added, {len(report.removed):,} removed."
    )


def of_time(report: Report) -> Iterator[str]:
    """The output of `find` is a list that users keep, so its time goes to stderr."""
    if isinstance(report, TimedReport) and not isinstance(report, FindReport):
        yield f"Time: {report.seconds}"


def _what_became_of_rows(report: ReadReport) -> Iterator[str]:
    yield from _counts("Dropped", report.dropped)
    if report.excluded or report.entries_without_hits or report.entries_unknown:
        most = sorted(report.excluded.items(), key=lambda pair: -pair[1])[:_ENTRIES_SHOWN]
        yield from _counts("Excluded, by entry", dict(most))
        if len(report.excluded) > len(most):
            yield f"  and {len(report.excluded) - len(most):,} more; --json lists them all"
        without = report.entries_without_hits
        yield f"Entries with no hit in these {report.shards:,} shards: {without:,}"
        if without:
            yield f"  {NO_HIT_CAVEAT}"
        if report.entries_unknown:
            yield f"Entries that are unknown, whose text may be here: {report.entries_unknown:,}"
    yield from _counts("Contaminated, by file", report.contaminated)
    yield from _counts("Edited", report.edited)
    yield from _counts("Masked", report.masked)
    yield from _counts("Computed", report.computed)
    yield from _counts("Gaps", report.gaps)


def _counts(title: str, found: dict[Any, int]) -> Iterator[str]:
    if found:
        yield f"{title}: " + ", ".join(f"{name} {count:,}" for name, count in found.items())


def _failures(title: str, failed: list[Failure]) -> Iterator[str]:
    if failed:
        yield f"{title} ({len(failed):,}):"
        yield from (f"  {line}" for line in lines_by_cause(failed))


def _paths(title: str, found: list[str]) -> Iterator[str]:
    if found:
        yield f"{title} ({len(found):,}):"
        yield from (f"  {path}" for path in found[:_MOST_PATHS])
        if len(found) > _MOST_PATHS:
            yield f"  and {len(found) - _MOST_PATHS:,} more; --json lists them all"


def _rounded(number: float, units: tuple[str, ...]) -> str:
    power = min(len(units) - 1, (len(str(int(number))) - 1) // 3)
    return f"{number / 1000**power:.{1 if power else 0}f} {units[power]}".strip()
