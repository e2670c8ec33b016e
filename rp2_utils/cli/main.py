"""The table of commands, and the entry point: parse, run one command, and print its report."""

import argparse
import json
import logging
import os
import sys
from collections.abc import Sequence

import rp2_utils
from rp2_utils.cli import summaries
from rp2_utils.cli.parser import Command, Parser
from rp2_utils.errors import Rp2Error, UsageError, printable
from rp2_utils.options.parsed import ACCEPTED, Options
from rp2_utils.reports import FOR_SUMMARY, IN_REPORT, IS_ADVICE, FindReport, advise
from rp2_utils.run.cores import blas_limit

_DEST = ("dest", "DEST", "a folder, or an s3:// or gs:// address")
# In the order of the work, with upkeep last.
COMMANDS = (
    Command(
        "plan",
        rp2_utils.plan,
        "count a selection's shards and files, and estimate its size, offline",
        "rp2 plan --snapshots 2022-40..2023-14 --languages de,fr --partition head_middle",
        summaries.of_plan,
    ),
    Command(
        "download",
        rp2_utils.download,
        "copy a selection into a folder, in the host's layout",
        "rp2 download mirror --snapshots 2023-06 --languages it --shards 0-9 --connections 4",
        summaries.of_download,
        ("dest", "DEST", "the folder to fill"),
    ),
    Command(
        "stats",
        rp2_utils.stats,
        "compare what recipes keep, and show the quantiles of signals and scores",
        "rp2 stats --snapshots 2023-06 --shards 0-9 --filter gopher --filter c4 --html stats.html",
        summaries.of_stats,
        longer_summary=(
            "quantiles",
            summaries.of_stats_in_full,
            "For all signals and each language's rules, add --quantiles 5%,50%,95%.",
        ),
    ),
    Command(
        "show",
        rp2_utils.show,
        "print one document with its fields and signals, and each rule that it fails",
        "rp2 show 2023-06/0000/it_head.json.gz/3 --filter gopher",
        summaries.of_show,
        ("doc_id", "DOC_ID", "the document's id. Only its shard is fetched"),
    ),
    Command(
        "recipes",
        rp2_utils.recipes,
        "list the filter recipes, or check and print one",
        "rp2 recipes gopher-basic > mine.toml",
        summaries.of_recipes,
        ("name", "[RECIPE]", "a recipe's name, or a TOML file"),
    ),
    Command(
        "export",
        rp2_utils.export,
        "write a deduplicated, filtered selection as parquet or JSON lines",
        "rp2 export out --snapshots 2023-06 --languages it --dedupe --filter gopher --workers 8",
        summaries.of_export,
        _DEST,
    ),
    Command(
        "near-dedupe",
        rp2_utils.near_dedupe,
        "export one document from each cluster of near-duplicates",
        "rp2 near-dedupe out --similarity 0.8 --filter gopher --languages it --snapshots 2023",
        summaries.of_near_dedupe,
        _DEST,
    ),
    Command(
        "build",
        rp2_utils.build,
        "write a shuffled training set of a given size and mix, in a trainer's format",
        "rp2 build out --tokenizer openai-community/gpt2 --tokens 100B --mix en=50,de=30,it=20 \\\n"
        "      --dedupe --filter gopher --validation 0.1% --workers 32",
        summaries.of_build,
        _DEST,
    ),
    Command(
        "inspect",
        rp2_utils.inspect,
        "show a blend's make-up, the documents in its items, or a trainer's arguments",
        "rp2 inspect main=85 italian=15 --max-epochs 3 --for megatron",
        summaries.of_inspect,
        ("parts", "PART[=WEIGHT]...", "a token build, a Megatron prefix, or a folder of .ds files"),
    ),
    Command(
        "find",
        rp2_utils.find,
        "list the documents of a mirror, an export or a build that a list names, as digests",
        "rp2 find legal.txt --source pool > digests.txt",
        summaries.of_find,
        ("entries", "LIST", "a file with a domain, URL, id or digest on each line"),
    ),
    Command(
        "verify",
        rp2_utils.verify,
        "read every file of a mirror, an export or a build, and report what is wrong",
        "rp2 verify mirror --repair",
        summaries.of_verify,
        ("target", "MIRROR", "a mirror, an export or a build, in a folder or a bucket"),
    ),
    Command(
        "withdraw",
        rp2_utils.withdraw,
        "cancel a download of files that never came; a takedown is `export --exclude`",
        "rp2 withdraw mirror --snapshots 2023-06 --shards 7",
        summaries.of_withdraw,
        ("mirror", "MIRROR", "the DEST of a download"),
    ),
    Command(
        "index refresh",
        rp2_utils.index_refresh,
        "rebuild the index of missing files from the producer's lists",
        "rp2 index refresh",
        summaries.of_index_refresh,
        ("source", "[LISTS]", "a folder or URL with the missing-*.txt lists (default: the Hub)"),
    ),
)


def main(argv: Sequence[str] | None = None) -> int:
    given = vars(build_parser().parse_args(argv))
    command, as_json = given.pop("command"), given.pop("json")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("rp2: %(message)s"))
    if not as_json:  # leave out the warnings that the summary repeats
        handler.addFilter(lambda record: not hasattr(record, IN_REPORT))
    if given.get("progress") is False:
        handler.addFilter(lambda record: not hasattr(record, IS_ADVICE))
    notes: list[str] = []

    def note_for_summary(record: logging.LogRecord) -> bool:
        """A plan's summary follows at once, so there the note is not shown before it too."""
        if not hasattr(record, FOR_SUMMARY):
            return True
        notes.append(record.getMessage())
        return command.name != "plan" or as_json or bool(given.get("urls"))

    handler.addFilter(note_for_summary)
    log = logging.getLogger("rp2_utils")
    log.addHandler(handler)
    level = log.level
    if given.pop("verbose", False):
        log.setLevel(logging.INFO)
    else:  # a step's module may turn INFO on for its own records
        handler.setLevel(logging.WARNING)
    # When its scheduler is lost, Dask's client logs tracebacks beside our own message.
    for name in ("distributed.client", "tornado.application"):
        logging.getLogger(name).addFilter(lambda record: not record.exc_info)
    os.environ.update(blas_limit())
    try:
        if given.get("urls") and not as_json:
            _print_urls(given)
            return 0
        summary, report = command.summary_for(given), command.run(given)
        if as_json:
            print(json.dumps(report.to_dict(), indent=1))
        elif lines := [*summary(report), *dict.fromkeys(notes), *summaries.of_time(report)]:
            print(printable("\n".join(lines)))
        sys.stdout.flush()
        if isinstance(report, FindReport) and not as_json:
            advise("Time: %s", str(report.seconds))
    except Rp2Error as error:
        print(f"rp2: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("rp2: interrupted. Run the same command again to continue.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `rp2 plan --urls | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    return 0 if report.ok else 1


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="rp2",
        description="Download, dedupe, filter and tokenise RedPajama-Data-V2.",
        epilog="example: rp2 export out --source demo --dedupe",
    )
    parser.add_argument(
        "--version",
        action=_Version,
        nargs=0,
        default=argparse.SUPPRESS,
        help="print the version, and which reader is in use",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.add_to(commands)
    return parser


def _print_urls(given: dict[str, object]) -> None:
    """`rp2 plan --urls` prints each URL as it is made, since the whole corpus has 15 million."""
    from rp2_utils.statistics.plan import Plan

    sys.stdout.writelines(f"{url}\n" for url in Plan(Options.parse(given, ACCEPTED["plan"])).urls())
    sys.stdout.flush()


class _Version(argparse.Action):
    """Imports the reader only when the version is asked for, so that `--help` stays quick."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from rp2_utils.read import compiled

        print(f"{rp2_utils.__version__} ({'compiled' if compiled.is_in_use() else 'plain'} reader)")
        parser.exit()
