"""`rp2 near-dedupe`: an export that keeps one document of each minhash cluster."""

import os
from typing import Any

from rp2_utils.corpus.columns import CLUSTER_SIZE
from rp2_utils.corpus.options import ACCEPTED, Options
from rp2_utils.jobs.export import Near, run_export
from rp2_utils.jobs.reports import ExportReport
from rp2_utils.neardup.bands import Bands
from rp2_utils.neardup.clusters import find_clusters
from rp2_utils.read.request import Request
from rp2_utils.transfer.select import refuse_whole_corpus, without_tail


def near_dedupe(dest: str | os.PathLike[str], **options: Any) -> ExportReport:
    """Export the selection with one survivor from each cluster of near-duplicates.

    Takes the options of `export`, and `similarity` (0.7, 0.8, 0.9 or 1.0). `filter` and `dedupe`
    apply first. DEST also gets `clusters/`: each dropped id with its survivor.
    """
    parsed = Options.parse(options, ACCEPTED["near_dedupe"])
    refuse_whole_corpus(parsed)
    request = Request.of(without_tail(parsed, "near-dedupe"), extra_columns=(CLUSTER_SIZE,))
    near = Near(Bands(request.reader.source, parsed.similarity), find_clusters)
    return run_export(dest, request, near)
