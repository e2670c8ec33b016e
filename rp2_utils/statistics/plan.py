"""`rp2 plan`: the size of a selection or a build, by the corpus's averages, with no transfer."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from rp2_utils.corpus.estimates import bytes_of, counts_of, documents_and_tokens
from rp2_utils.corpus.index import Index
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import (
    DEFAULT_COMPONENTS,
    DOCUMENTS,
    DUPLICATES,
    PUBLIC_HOST,
    SIGNALS,
    Shard,
)
from rp2_utils.options.parsed import Options
from rp2_utils.read.selection import (
    Demands,
    refuse_export,
    select_in_host_layout,
    tell_of_published_dedupe,
)
from rp2_utils.reports import PlanReport
from rp2_utils.steps.recipe_files import load_recipes, signals_judged_by
from rp2_utils.storage.locate import label_of, scheme_of, source_of
from rp2_utils.token_builds.budget import Quota, quotas_of, with_mixed_languages

# Most tokenizers' ids fit in two bytes. The work folder holds the rows as they are staged, and
# again for each of up to two rounds of shuffling.
TOKEN_BYTES, WORK_COPIES = 2, 3


def plan(options: Options) -> PlanReport:
    planned = Plan(options)
    return replace(planned.report(), urls=list(planned.urls()) if options.urls else [])


class Plan:
    """The files that a download or a build would fetch."""

    def __init__(self, options: Options) -> None:
        place = options.source or PUBLIC_HOST
        is_on_hub = options.name == "sample" and not options.source
        is_remote = scheme_of(place) not in ("", "file") and not is_on_hub
        options, is_build = with_mixed_languages(options), bool(options.tokens or options.rows)
        partition = "head_middle" if is_build else None
        recipes, source = (
            load_recipes(options),
            None if is_remote else source_of(options.chosen_source),
        )
        refuse_export(source, "plan")
        demands = Demands(signals=signals_judged_by(recipes, options), default_partition=partition)
        self.options, self.selection = select_in_host_layout(options, source, demands)
        for recipe in recipes:
            recipe.check_applies(self.selection.count_by("language"), options)
        tell_of_published_dedupe(options, self.selection)
        self.index, self.label = Index.in_force(), source.label if source else label_of(place)
        self.components = options.components or DEFAULT_COMPONENTS
        self.quotas = quotas_of(self.options, self.selection) if is_build else []
        if is_build:
            self.selection = Selection.of(shard for quota in self.quotas for shard in _drawn(quota))
            needs = {DOCUMENTS: True, SIGNALS: recipes, DUPLICATES: options.dedupe}
            self.components = options.components or tuple(filter(needs.get, needs))
        if options.compute == "all" and not options.components:
            self.components = tuple(name for name in self.components if name != SIGNALS)

    def urls(self) -> Iterator[str]:
        for shard in self.selection:
            for component in self.index.expected(shard, self.components):
                yield f"{self.label}/{shard.path(component)}"

    def _files(self, component: str) -> Counter[tuple[str, bool]]:
        """How many files there are to fetch, by language and by whether they are tail."""
        counts: Counter[tuple[str, bool]] = Counter()
        for first, length in self.selection.runs:
            shard = Shard.at(first)
            if shard.has(component):
                counts[shard.language, shard.is_tail] += length
        # Only a shard that is on some list can lack a file.
        lists = (self.index.gaps(self.selection, name) for name in (DOCUMENTS, SIGNALS, component))
        gaps = {shard for shards in lists for shard in shards if shard.has(component)}
        lacking = (shard for shard in gaps if not self.index.expected(shard, [component]))
        return counts - Counter((shard.language, shard.is_tail) for shard in lacking)

    def report(self) -> PlanReport:
        files = {component: self._files(component) for component in self.components}
        size = sum(bytes_of(component, counts) for component, counts in files.items())
        documents, tokens = documents_and_tokens(self._files(DOCUMENTS), bool(self.options.dedupe))
        report = PlanReport(
            source=self.label,
            shards=len(self.selection),
            files={component: counts.total() for component, counts in files.items()},
            listed={name: len(self.index.gaps(self.selection, name)) for name in self.components},
            estimated_bytes=round(size),
            estimated_documents=round(documents),
            estimated_tokens=round(tokens),
            urls=[],
        )
        if not self.quotas:
            return report
        written = round(min(tokens, self.options.tokens or tokens) * TOKEN_BYTES)
        return replace(
            report,
            estimated_build_bytes=written,
            estimated_disk_bytes=written + round(tokens * TOKEN_BYTES * WORK_COPIES),
            estimated_shortfall=shortfalls(self.quotas),
        )


def shortfalls(quotas: list[Quota]) -> dict[str, int]:
    """By how much each quota is expected to fall short, for those that are."""
    lacking = {one.name: one.target - one.estimate(counts_of(one.selection)) for one in quotas}
    return {name: math.ceil(amount) for name, amount in lacking.items() if 0 < amount < math.inf}


def _drawn(quota: Quota) -> Iterator[Shard]:
    """The shards that a build would draw for this quota, if each were an average one."""
    left = quota.target
    each = {kind: quota.estimate(Counter([kind])) for kind in counts_of(quota.selection)}
    for name, group in quota.groups():
        is_all_needed = quota.estimate(counts_of(group)) <= left
        for shard in group if is_all_needed else quota.shuffled(name, group):
            if left <= 0:
                return
            left -= each[shard.language, shard.is_tail]
            yield shard
