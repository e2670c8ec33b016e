"""The options of builds, statistics and training. `declared` has all the others."""

from dataclasses import dataclass
from pathlib import Path

from rp2_utils.options import kinds, values
from rp2_utils.options.declaration import under
from rp2_utils.options.kinds import Kind

_build, _stats, _training = under("Training set"), under("Statistics"), under("Training")


@dataclass(frozen=True, repr=False)
class DeclaredForJobs:
    tokenizer: str | None = _build(
        None,
        Kind(values.name_or_path, "StrPath", "NAME"),
        "A Hub name or NAME@REVISION, a folder, a tokenizer.json, or bytes (built in: 256 ids and "
        "an end token).",
    )
    eos_token: str | None = _build(
        None, kinds.TOKEN, "Ends each document. By default the one that the tokenizer's files name."
    )
    bos_token: str | None = _build(None, kinds.TOKEN, "Starts each document. By default none.")
    tokens: int | None = _build(
        None, kinds.AMOUNT, "The size of the train split, such as 100B or 2e9. By default all."
    )
    rows: int | None = _build(None, kinds.AMOUNT, "The size of the train split, in documents.")
    mix: tuple[tuple[str, float], ...] = _build(
        (),
        kinds.LANGUAGE_SHARES,
        "Each language's share of that size, such as en=50,de=30,it=20. By default as they come.",
    )
    spread: bool = _build(
        False, kinds.FLAG, "Draw from all selected snapshots. By default the newest come first."
    )
    validation: float = _build(
        0.0,
        Kind(values.small_share, "float | str", "SHARE"),
        "The share of documents to hold out, such as 0.1% or 0.001. By default none.",
    )
    seed: int = _build(0, kinds.count(0), "Decides every random choice. By default 0.")
    file_size: int = _build(10**9, kinds.SIZE, "About how large each file is. By default 1GB.")

    quantiles: tuple[float, ...] = _stats(
        (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99),
        Kind(values.shares, "float | str | Iterable[float | str]", "LIST"),
        "The quantiles to report, such as 0.1,0.5,0.9.",
    )
    bounds: tuple[tuple[str, float | None, float | None], ...] = _stats(
        (), kinds.BOUNDS, "Quantiles to cut at, such as word_count=5%:95%,ccnet_perplexity=:0.9."
    )
    write_recipe: Path | None = _stats(None, kinds.FILE, "Write the bounds to this recipe file.")
    html: Path | None = _stats(None, kinds.FILE, "Write a page with charts to this file.")
    samples: int = _stats(
        0,
        kinds.count(0),
        "On the page, show this many documents for each rule and each side of a bound.",
    )

    split: str = _training(
        "train", kinds.one_of("train", "validation"), "train (default), or validation."
    )
    shuffle: bool = _training(True, kinds.FLAG, "Shuffle shards and rows, anew for each epoch.")
    epochs: int | None = _training(1, kinds.count(1), "How many passes to make. None never ends.")
    weights: tuple[tuple[str, float], ...] = _training(
        (),
        kinds.LANGUAGE_SHARES,
        "Each language's share of the rows, such as en=3,it=1. Needs epochs=None.",
    )
