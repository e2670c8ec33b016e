"""`rp2 build`."""

from collections.abc import Iterator

from rp2_utils.cli.command import Command
from rp2_utils.cli.summaries import failures, what_became_of_rows
from rp2_utils.reports import BuildReport


def summary(report: BuildReport) -> Iterator[str]:
    yield f"{report.dest}: {report.files:,} files, from {report.shards:,} shards."
    for split, rows in report.rows.items():
        for language, count in rows.items():
            tokens = f", {report.tokens[split][language]:,} tokens" if report.tokens else ""
            yield f"  {split}, {language}: {count:,} documents{tokens}"
    if report.eos_token:
        start = f"the start token {report.bos_token!r}" if report.bos_token else "no start token"
        yield f"Each document has {start}, and the end token {report.eos_token!r}."
    yield from what_became_of_rows(report)
    yield from failures("Skipped, and replaced by the next shards", report.failed)


COMMAND = Command(
    "build",
    "write a shuffled training set of a given size and mix, in a trainer's format",
    "rp2 build out --tokenizer openai-community/gpt2 --tokens 100B --mix en=50,de=30,it=20 \\\n"
    "      --dedupe --filter gopher --validation 0.1% --workers 32",
    summary,
    ("dest", "DEST", "a folder, or an s3:// or gs:// address"),
)
