"""A set's lineage in plain sentences, for its card."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from rp2_utils.dest.cards import plain_text, table
from rp2_utils.errors import printable
from rp2_utils.steps.validation import VALIDATION
from rp2_utils.stored.manifests import ALL_STRINGS, DEST, SOURCE, Stage
from rp2_utils.stored.settings import FilterRules, Settings, StoredRule

_FILES_SHOWN = 30
_MASKED = {"emails": "e-mail addresses", "ips": "public IP addresses"}
_STEPS = {"Keep": "chose documents", "Edit": "edited the text", "Annotate": "added a column"}
_NULLS = {"keep": ", or unknown", "drop": ""}


def how_it_was_made(stages: Sequence[Stage]) -> list[str]:
    source = "`demo`" if stages[0].is_of_demo else "the corpus or a copy of it"
    lines = [
        "## How it was made",
        "",
        f"The first command's {SOURCE} is {source}, and each later one's is the",
        f"{DEST} of the one before. The files that they name are not part of this set, and have",
        "terms of their own. `lineage` in `manifest.json` has the same for programs.",
        "",
    ]
    for number, stage in enumerate(stages, 1):
        lines += [f"### Stage {number}", "", *_of_stage(stage)]
    return lines


def _of_stage(stage: Stage) -> list[str]:
    if not stage.settings:
        return ["One or more exports came first, of which nothing was recorded.", ""]
    opening = f"With rp2_utils {plain_text(stage.version)}, this command gives the same rows."
    if not stage.version:
        opening = (
            "This stage recorded neither its version nor its whole command. A word in capitals "
            "stands for what is not known, and the rules of that time may have given other rows."
        )
    # An indented block of one line cannot be ended by anything in it.
    command = printable(shlex.join(stage.command)).replace("\n", "\\n")
    files = {one.name: one.sha256 or "not known" for one in stage.inputs[:_FILES_SHOWN]}
    if more := len(stage.inputs[_FILES_SHOWN:]):
        files[f"and {more:,} more"] = "see manifest.json"
    sentences = _sentences(stage, stage.settings)
    return [opening, "", f"    {command}", "", *sentences, "", *table("File | SHA-256", files)]


def _sentences(stage: Stage, settings: Settings) -> Iterator[str]:
    if stage.rows_read is not None:
        yield f"- It read {stage.rows_read:,} documents, and kept {stage.rows_written:,}."
    if stage.shards:
        count = sum(last - first + 1 for runs in stage.shards.values() for first, last in runs)
        yield (
            f"- Its source had only {count:,} shards. From a larger one the command takes more, so "
            "give it those under `shards` in the manifest's `lineage` as a `--listing`."
        )
    if stage.shards_skipped:
        yield f"- It skipped {stage.shards_skipped:,} shard(s) that it could not read."
    if Settings.NO_DUPLICATES in settings:
        yield "- Its source had no duplicates files, so `is_duplicate` is null."
    yield from (f"- {one}" for one in _of_dedupe(settings))
    if settings.compute:
        which = "every document" if settings.compute[-1] == "all" else "documents that had none"
        lists = ", with word lists of its maker's" if settings.word_lists else ""
        yield f"- It computed the quality signals of {which}{lists}."
    if rules := settings.rules:
        yield from _of_recipe(stage.recipe, rules)
    for column, sha256, label in settings.score:
        model = next((one.name for one in stage.inputs if one.sha256 == sha256), sha256)
        yield (
            f"- It gave each document the score {plain_text(column)}: the probability of the label "
            f"{plain_text(label)} under the fastText classifier {plain_text(model)}."
        )
    for one in stage.exclusions:
        named = f"the sites and texts on a list of {one.entries:,} entries" if one.entries else None
        yield f"- It left out {named or f'the {one.documents:,} documents of another build'}."
    if settings.exclude and not stage.exclusions:
        yield "- It left out what some lists or builds name."
    for name, (_, step) in sorted(settings.steps.items(), key=lambda pair: pair[1][0]):
        yield (
            f"- Its maker's own step {plain_text(name)}, of version {plain_text(step.version)}, "
            f"{_STEPS.get(step.kind, 'ran')}."
        )
    if settings.decontaminate:
        more = len(stage.test_sets[_FILES_SHOWN:])
        names = plain_text(stage.test_sets[:_FILES_SHOWN]) + (f" and {more:,} more" if more else "")
        yield f"- It dropped documents that share a passage with the test sets {names or 'it had'}."
    if stage.test_set_fields:
        yield f"  - It compared only their fields {plain_text(stage.test_set_fields)}."
    if settings.mask:
        kinds = " and ".join(_MASKED.get(kind, plain_text(kind)) for kind in settings.masks)
        covers = "every column" if stage.mask_covers == ALL_STRINGS else "the text"
        yield f"- It masked {kinds} in {covers}."
    yield from (f"- {one}" for one in _of_build(stage, settings))


def _of_dedupe(settings: Settings) -> Iterator[str]:
    if settings.dedupe == "selection":
        yield "Of exact copies among its shards, it kept one."
    elif settings.dedupe:
        yield "It dropped the exact duplicates that the producer lists."
    if settings.similarity:
        yield f"Of near-duplicates at similarity {plain_text(settings.similarity)}, it kept one."
    if settings.within:
        yield "Its own comparison was only within each snapshot, so a text may recur in others."
    if not (settings.dedupe or settings.similarity):
        yield "It removed no duplicates."


def _of_recipe(name: str | None, rules: FilterRules) -> Iterator[str]:
    yield f"- It filtered with {f'the recipe {plain_text(name)}' if name else 'a recipe'}."
    yield from _of_rules("A document", rules.rules)
    yield from _of_rules("A line", rules.lines)
    if rules.allow:
        yield "  - A document had to be from an address on an allow list."
    if rules.block:
        yield "  - A document could not be from an address on a block list."


def _of_rules(subject: str, by_language: Mapping[str, Sequence[StoredRule]]) -> Iterator[str]:
    languages: defaultdict[StoredRule, list[str]] = defaultdict(list)
    for language, rules in by_language.items():
        for rule in rules:
            languages[rule].append(language)
    for rule, where in languages.items():
        value = f"the {rule.aggregate} of {rule.signal}" if rule.aggregate else rule.signal
        value += f" per {rule.per}" if rule.per else ""
        only = f" in {plain_text(where)}" if len(where) < len(by_language) else ""
        yield f"  - {subject}{only} needed {plain_text(value)} to be {_bounds(rule)}."


def _bounds(rule: StoredRule) -> str:
    if rule.null not in _NULLS:
        return "unknown"
    is_exact = rule.min == rule.max
    ends = {"exactly": rule.min} if is_exact else {"at least": rule.min, "at most": rule.max}
    bounds = " and ".join(
        f"{end} {bound:,.12g}" for end, bound in ends.items() if bound is not None
    )
    return (bounds or "known") + _NULLS[rule.null]


def _of_build(stage: Stage, settings: Settings) -> Iterator[str]:
    if settings.tokenizer:
        start = f", and starts with {plain_text(settings.bos_token)}" if settings.bos_token else ""
        verb = "starts" if settings.format == "llmc" else "ends"
        yield (
            f"It tokenised with {plain_text(stage.tokenizer)}. Each document {verb} with "
            f"{plain_text(settings.eos_token)}{start}."
        )
    if settings.doc_tokens:
        ends = zip(("at least", "at most"), settings.doc_tokens, strict=False)
        yield f"A document needed {' and '.join(f'{end} {n:,}' for end, n in ends if n)} tokens."
    for number, (column, steps) in enumerate(settings.copies):
        counts = plain_text([f"{count:g} from {start}" for start, count in steps])
        counts = counts.replace(plain_text("%"), "%")  # Markdown does not act on it
        verb = "multiplied those by a count" if number else "took copies of each document"
        yield f"It {verb} by its {plain_text(column)}: {counts}, and none below that or if unknown."
    if size := settings.tokens or settings.rows:
        mix = ", ".join(f"{share:.4g} {plain_text(name)}" for name, share in settings.mix)
        unit = "tokens" if settings.tokens else "documents"
        shares = f", in the shares {mix}" if mix else ""
        yield f"It drew until it had at least {size:,} {unit}{shares}."
    if settings.validation:
        yield f"It held out {100 * settings.validation:g}% of the documents for validation."
    if settings.split == VALIDATION:
        yield "It wrote only those."
    if Settings.seed in settings:
        yield f"It shuffled the documents with the seed {settings.seed}."
