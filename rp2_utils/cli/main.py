"""The entry point: parse, run one command, print its report, and pick the exit status."""

import argparse
import json
import logging
import os
import sys
from collections.abc import Sequence

import rp2_utils
from rp2_utils.cli import (
    build,
    download,
    export,
    index,
    near_dedupe,
    plan,
    recipes,
    show,
    stats,
    verify,
    withdraw,
)
from rp2_utils.cli.command import Command
from rp2_utils.cli.flags import Parser
from rp2_utils.errors import Rp2Error, UsageError, printable
from rp2_utils.run.failures import IN_REPORT

_MODULES = (
    plan,
    download,
    verify,
    withdraw,
    export,
    near_dedupe,
    build,
    stats,
    show,
    recipes,
    index,
)
COMMANDS: list[Command] = [module.COMMAND for module in _MODULES]


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="rp2",
        description="Download, dedupe, filter and tokenise RedPajama-Data-V2.",
        epilog="example: rp2 export out --source demo --dedupe",
    )
    parser.add_argument("--version", action="version", version=rp2_utils.__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.add_to(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    given = vars(build_parser().parse_args(argv))
    command, as_json = given.pop("command"), given.pop("json")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("rp2: %(message)s"))
    if not as_json:  # the summary says it
        handler.addFilter(lambda record: not hasattr(record, IN_REPORT))
    logging.getLogger("rp2_utils").addHandler(handler)
    # When its scheduler is lost, Dask's client logs tracebacks beside our own message.
    for name in ("distributed.client", "tornado.application"):
        logging.getLogger(name).addFilter(lambda record: not record.exc_info)
    # numpy would start a thread a core, for linear algebra that we never do.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        if given.get("urls") and not as_json:
            plan.print_urls(given)
            return 0
        report = command.run(given)
        if as_json:
            print(json.dumps(report.to_dict(), indent=1))
        else:
            print(printable("\n".join(command.summary(report))))
        sys.stdout.flush()
    except Rp2Error as error:
        print(f"rp2: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("rp2: interrupted. Run the same command again to continue.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `rp2 plan --urls | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0 if report.ok else 1
