"""What is said of each option."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rp2_utils.options.kinds import Kind


@dataclass(frozen=True)
class Declaration:
    heading: str
    kind: Kind
    help: str


def under(heading: str) -> Callable[[object, Kind, str], Any]:
    """Makes the dataclass fields of the options that `--help` shows under this heading."""

    def option(default: object, kind: Kind, text: str) -> Any:
        return field(default=default, metadata={"declared": Declaration(heading, kind, text)})

    return option
