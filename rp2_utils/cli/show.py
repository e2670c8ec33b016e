"""`rp2 show`."""

from collections.abc import Iterator

from rp2_utils.cli.command import Command
from rp2_utils.reports import ShowReport

_WIDEST_VALUE = 200


def _value(value: object) -> str:
    text = "null" if value is None else " ".join(str(value).split())
    return text if len(text) <= _WIDEST_VALUE else f"{text[:_WIDEST_VALUE]}..."


def summary(report: ShowReport) -> Iterator[str]:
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


COMMAND = Command(
    "show",
    "print one document with its fields and signals, and each rule that it fails",
    "rp2 show 2023-06/0000/it_head.json.gz/3 --filter gopher",
    summary,
    ("doc_id", "DOC_ID", "the document's id. Only its shard is fetched"),
)
