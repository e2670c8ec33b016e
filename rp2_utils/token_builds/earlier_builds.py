"""What the builds that a new build excludes mean for it: a refusal, or shards it need not fetch."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache

from rp2_utils.corpus.shard import Shard
from rp2_utils.dest.provenance import source_name
from rp2_utils.dest.records import load_record
from rp2_utils.dest.reuse import ShardBases, can_reuse
from rp2_utils.errors import UsageError
from rp2_utils.options.copies import CopyStep
from rp2_utils.read.reader import Reader
from rp2_utils.steps.continuing import has_unidentified_steps
from rp2_utils.steps.exclude import exclusion_in
from rp2_utils.steps.recipe import OVER_BUDGET
from rp2_utils.steps.validation import TRAIN
from rp2_utils.storage.folder import RECORDS, Folder
from rp2_utils.storage.manifests import finished_build
from rp2_utils.storage.source import Store
from rp2_utils.stored.manifests import BuildManifest
from rp2_utils.stored.records import Fingerprint, Record
from rp2_utils.stored.settings import Settings

# A finished build's Record of the source's files that were used, of the hits of its exclusion
# lists, and of the time or ETag of each of its own files.
FILES_RECORD = f"{RECORDS}/build.json"
# The settings that do not decide which of a shard's documents a build holds, if it takes them all.
_NOT_ABOUT_ROWS = (
    *(
        Settings.shards,
        Settings.tokens,
        Settings.rows,
        Settings.mix,
        Settings.spread,
        Settings.seed,
    ),
    *(Settings.columns, Settings.format, Settings.file_size, Settings.exclude),
)
_ABOUT_TOKENS = (Settings.tokenizer, Settings.eos_token, Settings.bos_token)


def used_up_by_excluded(reader: Reader, settings: Settings) -> Callable[[Shard], bool]:
    """A test of whether an excluded build is sure to hold all that a shard would give this one.

    Refuses a build that would train on copies of an excluded build's validation set.
    """
    bases = ShardBases(reader)
    records: defaultdict[Shard, list[Record]] = defaultdict(list)
    exclusion = exclusion_in(reader.steps)
    for store in (build.store for build in exclusion.builds) if exclusion else ():
        manifest = finished_build(store)
        assert manifest
        _refuse_smaller_share(reader, store, manifest.settings.validation)
        if _gives_the_same_rows(settings, manifest.settings) and not has_unidentified_steps(reader):
            for shard, record in _whole_shards(reader, store, manifest):
                records[shard].append(record)
    # Asking a bucket about each file would take about as long as reading it.
    trusts_mirror = not isinstance(reader.source, Folder)

    @cache
    def is_unchanged(shard: Shard) -> bool:
        basis = bases.of(shard, trusts_mirror=trusts_mirror)
        return any(can_reuse(record, basis, None) for record in records[shard])

    return lambda shard: shard in records and is_unchanged(shard)


def inputs_by_shard(record: Record) -> dict[Shard, Record]:
    """From a build's FILES_RECORD, a Record of the source's files of each shard."""
    inputs: defaultdict[Shard, dict[str, Fingerprint]] = defaultdict(dict)
    for path, found in (record.inputs or {}).items():
        if shard := Shard.named(path) or Shard.named(path.rpartition(".")[0]):
            inputs[shard][path] = found
    return {shard: Record([], source=record.source, inputs=inputs[shard]) for shard in inputs}


def _refuse_smaller_share(reader: Reader, store: Store, share: float) -> None:
    options = reader.options
    if options.validation < share and options.split == TRAIN:
        raise UsageError(
            f"the excluded build {store.label} holds out {share * 100:g}% for validation, and this "
            f"one {options.validation * 100:g}%, so it would train on copies of those documents. "
            f"Pass validation={share:g} (--validation {share * 100:g}%)."
        )


def _gives_the_same_rows(now: Settings, then: Settings) -> bool:
    """Whether this build drops just what the earlier one did, apart from further exclusions."""
    steps = [CopyStep(*step) for _, of_rule in then.copies for step in of_rule]
    # An exclusion moves the quantiles, and another seed gives a chance to other documents.
    if any(one.is_quantile or (0 < one.copies < 1 and now.seed != then.seed) for one in steps):
        return False
    ignored = [*_NOT_ABOUT_ROWS]
    ignored += [] if now.doc_tokens else _ABOUT_TOKENS
    ignored += [] if now.split else [Settings.validation]
    ignored += [Settings.copies] if not then.copies else []
    # A recipe is described for the selected languages, which may differ between the builds.
    ignored += (
        [Settings.filter] if now.rules and then.rules and now.rules.agrees_with(then.rules) else []
    )
    return set(ignored).issuperset(then.differences(now)) and set(then.exclude) <= set(now.exclude)


def _whole_shards(
    reader: Reader, store: Store, manifest: BuildManifest
) -> Iterator[tuple[Shard, Record]]:
    """The shards that the build neither cut nor skipped, each with what it was read from."""
    used = list(filter(None, map(Shard.named, manifest.used_shards)))
    # Only the shard that filled a quota can have been cut.
    is_mixed, is_cut = manifest.settings.mix, manifest.dropped.get(OVER_BUDGET)
    last = {shard.language if is_mixed else "": shard for shard in used if is_cut}
    if (record := load_record(store, FILES_RECORD)).inputs is not None:
        records = inputs_by_shard(record)
    elif (
        manifest.options.source == source_name(reader.options)
        and manifest.index.digest == reader.origin.index.digest()
        and not isinstance(reader.source, Store)
    ):  # a copy without the record will do for a web server, whose files are taken not to change
        records = dict.fromkeys(used, Record([]))
    else:
        return
    for shard in set(used).intersection(records).difference(last.values()):
        yield shard, records[shard]
