"""From the `layout` and `columns` that a user gave to the columns of the result."""

from collections.abc import Sequence

from rp2_utils.corpus.columns import ALL_COLUMNS, TYPED, UPSTREAM
from rp2_utils.corpus.signals import LINE_SIGNALS, SPELLINGS
from rp2_utils.errors import UsageError
from rp2_utils.options.values import unknown


def expand(asked: Sequence[str], default: Sequence[str]) -> tuple[str, ...]:
    """The columns in the order asked, with groups and short signal names spelled out."""
    groups = {"default": default, "lines": LINE_SIGNALS}
    # Options are read in lower case, and a step may name its column otherwise.
    groups |= {name.lower(): [name] for name in default if name.lower() not in groups}
    chosen = (
        column
        for word in asked or ("default",)
        for column in groups.get(word, (SPELLINGS.get(word, word),))
    )
    return tuple(dict.fromkeys(chosen))


def choose_columns(
    layout: str | None, asked: Sequence[str], added: Sequence[str], optional: Sequence[str]
) -> tuple[str, ...]:
    """Steps give the `added` columns. The `optional` ones are there only if they are named."""
    is_typed = layout == "typed"
    chosen = expand(asked, (*(TYPED if is_typed else UPSTREAM), *added))
    valid = (*(ALL_COLUMNS if is_typed else UPSTREAM), *added, *optional)
    for column in chosen:
        if column in valid:
            continue
        if column not in ALL_COLUMNS:
            raise UsageError(f"columns: {unknown(column, valid)}")
        raise UsageError(
            f"columns: {column} is not in the upstream layout ({', '.join(UPSTREAM)}). "
            'Pass layout="typed" (--layout typed).'
        )
    return chosen
