"""`rp2 plan`: how much a selection is, without transferring it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rp2_utils.corpus.estimates import bytes_of, documents_and_tokens
from rp2_utils.corpus.index import Index
from rp2_utils.corpus.options import ACCEPTED, Options
from rp2_utils.corpus.recipe_file import load_recipe
from rp2_utils.corpus.shard import DEFAULT_COMPONENTS, DOCUMENTS, PUBLIC_HOST, Shard
from rp2_utils.jobs.reports import PlanReport
from rp2_utils.transfer.locate import label_of, scheme_of, source_of
from rp2_utils.transfer.select import select, without_tail


def plan(**options: Any) -> PlanReport:
    """Count a selection's shards, files and listed gaps, and estimate its size.

    Takes the selectors, `source`, `components` and `dedupe`; `urls=True` fills in the URLs. It
    works offline, except that the `sample` config needs its list from the Hub.
    """
    planned = Plan(Options.parse(options, ACCEPTED["plan"]))
    return replace(planned.report(), urls=list(planned.urls()) if planned.options.urls else [])


class Plan:
    def __init__(self, options: Options) -> None:
        recipe = load_recipe(options.filter) if options.filter else None
        self.options = without_tail(options, "a filter") if recipe else options
        place = options.source or PUBLIC_HOST
        remote = scheme_of(place) not in ("", "file") and (
            options.source or options.name != "sample"
        )
        source = None if remote else source_of(options)
        self.label = source.label if source else label_of(place)
        self.selection, self.index = select(self.options, source), Index.in_force()
        self.components = options.components or DEFAULT_COMPONENTS
        if recipe:
            recipe.check_applies(self.selection.count_by("language"))

    def urls(self) -> Iterator[str]:
        for shard in self.selection:
            for component in self.index.expected(shard, self.components):
                yield f"{self.label}/{shard.path(component)}"

    def _files(self, component: str) -> Counter[tuple[str, bool]]:
        """How many files there are to fetch, by language and by whether they are tail."""
        counts: Counter[tuple[str, bool]] = Counter()
        for first, length in self.selection.runs:
            shard = Shard.at(first)
            counts[shard.language, shard.is_tail] += length * shard.has(component)
        gaps = {s for name in (DOCUMENTS, component) for s in self.index.gaps(self.selection, name)}
        return counts - Counter((s.language, s.is_tail) for s in gaps if s.has(component))

    def report(self) -> PlanReport:
        files = {component: self._files(component) for component in self.components}
        size = sum(bytes_of(component, counts) for component, counts in files.items())
        documents, tokens = documents_and_tokens(self._files(DOCUMENTS), bool(self.options.dedupe))
        return PlanReport(
            source=self.label,
            shards=len(self.selection),
            files={component: counts.total() for component, counts in files.items()},
            listed={name: len(self.index.gaps(self.selection, name)) for name in self.components},
            estimated_bytes=round(size),
            estimated_documents=round(documents),
            estimated_tokens=round(tokens),
            urls=[],
        )
