"""Documents close to a recipe's bounds, on both sides, for the stats page."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from rp2_utils.corpus.shard import SIGNALS, Shard
from rp2_utils.filters.recipe import Recipe
from rp2_utils.read.scores import Scores
from rp2_utils.read.signals import cells_of, pick
from rp2_utils.request.reader import Batches
from rp2_utils.request.request import Request
from rp2_utils.steps.rules import value_of

# Shards are random samples of their snapshot, and a documents file is large, so a few will do.
SHARDS_PER_LANGUAGE = 3
EXCERPT = 600


@dataclass(frozen=True, order=True)
class Sample:
    distance: float
    doc_id: str
    value: float
    url: str
    excerpt: str


# By language, rule, "min" or "max", and whether the document is inside the bound.
Samples = dict[tuple[str, str, str, bool], list[Sample]]


def find_samples(request: Request, recipe: Recipe, count: int) -> Samples:
    columns = ("doc_id", "url", "raw_content", "quality_signals")
    reader = replace(request.reader, columns=columns)
    samples: Samples = {}
    for language in request.selection.count_by("language"):
        shards = request.selection.in_language(language)
        usable = (shard for shard in shards if request.scope.index.expected(shard, [SIGNALS]))
        for shard in islice(usable, SHARDS_PER_LANGUAGE):
            outcome = reader.read(shard, partial(_nearest, shard, recipe, count))
            outcome.warn_if_skipped()
            for key, found in (outcome.value or {}).items():
                samples[key] = sorted(samples.get(key, []) + found)[:count]
    return samples


def _nearest(shard: Shard, recipe: Recipe, count: int, batches: Batches) -> Samples:
    best: Samples = defaultdict(list)
    for batch in batches:
        rows = batch.to_pylist()
        names = recipe.signals(shard.language)
        cells = cells_of(pick([row["quality_signals"].encode() for row in rows], names), len(rows))
        scores = Scores(cells, np.ones(len(rows), bool), names, shard.path(SIGNALS))
        for rule in recipe.rules[shard.language]:
            values = value_of(rule, scores)
            for end, bound in rule.bounds.items():
                margins = values - bound if end == "min" else bound - values
                for inside, side in ((True, margins >= 0), (False, margins < 0)):
                    found = best[shard.language, rule.name, end, inside]
                    for n in sorted(np.flatnonzero(side), key=lambda n: abs(margins[n]))[:count]:
                        row, text = rows[n], rows[n]["raw_content"][:EXCERPT]
                        found.append(
                            Sample(abs(margins[n]), row["doc_id"], values[n], row["url"], text)
                        )
                    found[:] = sorted(found)[:count]
    return best
