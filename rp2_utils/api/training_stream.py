"""`rp2_utils.TrainingStream`."""

from collections.abc import Iterable, Mapping

from rp2_utils.loading.training_stream import Stream
from rp2_utils.options.declared import StepLike, StrPath, Words
from rp2_utils.options.parsed import Options
from rp2_utils.options.values import suggests_keywords


class TrainingStream(Stream):
    """Yields row dicts: each row once an epoch, across all ranks and DataLoader workers.

    `rank` and `world_size` come by default from `torch.distributed`, or else from RANK and
    WORLD_SIZE. In a loader that Accelerate or Trainer prepares, they divide the rows instead.

    Options:
        name: The config: default, sample, sample-10B, sample-100B, sample-1T.
        snapshots: Such as 2023-06,2023-14 or 2022 or 2022-05..2023-14. By default all.
        languages: Of en, de, fr, es and it. By default all.
        partition: One of all, head_middle, head, middle, tail. By default all, or head_middle for a
            build and where signals are needed.
        shards: Shard numbers from 0 to 4999, such as 0-9,171. By default all.
        listing: A text file or URL with one tag, path or URL on each line.
        source: A mirror or an export (a folder or a URL), or demo. By default the public host.
        retry_for: How many seconds to retry without progress. By default 300.
        timeout: How many seconds a connection may stall. By default 60.
        anonymous: Use a bucket without credentials.
        connections: How many files each worker fetches at once. By default 1.
        dedupe: Drop the published duplicates.
        filter: A recipe's name, or a TOML file.
        compute: missing or all: compute signals and minhash from the text, for those rows.
        word_lists: For compute: a folder with lists such as stopwords/en.json and ldnoobw/en.
        score: Add the column NAME: the probability of LABEL under a fastText classifier, which is a
            file, a repository on the Hub, or the toy `demo`.
        exclude: Leave out the texts of a finished build, or what a text file names by domain, URL,
            id or digest. A text goes with its copies.
        steps: Your own Keep, Edit and Annotate steps. FILE.py:NAME names those in a file.
        decontaminate: Drop documents that share 13 consecutive words with a text in these files or
            folders.
        decontaminate_fields: The fields of those files that count. By default every string.
        mask: Of emails and ips: replace those addresses by placeholders, in every column.
        layout: upstream (default: four string columns) or typed.
        columns: The columns to keep. 'default' and 'lines' stand for groups.
        on_error: raise (default), or skip: leave out a shard that cannot be had, and report it.
        validation: The share of documents to hold out, such as 0.1% or 0.001. By default none.
        split: train (default), or validation.
        seed: Decides every random choice. By default 0.
        shuffle: Shuffle shards and rows, anew for each epoch.
        epochs: How often a pass reads the data. None never ends. By default once, but ranks of
            torch.distributed among which the stream divides the rows must choose.
        weights: Each language's share of the rows, such as en=3,it=1. Needs epochs=None.
        rank: Which share of the work to do, from 0.
        world_size: How many ranks share the work.
    """

    @suggests_keywords
    def __init__(
        self,
        name: str | None = None,
        *,
        snapshots: int | Words | None = None,
        languages: Words | None = None,
        partition: str | None = None,
        shards: int | str | Iterable[int] | None = None,
        listing: StrPath | None = None,
        source: StrPath | None = None,
        retry_for: float = 300.0,
        timeout: float = 60.0,
        anonymous: bool = False,
        connections: int | None = None,
        dedupe: bool | str = False,
        filter: StrPath | None = None,
        compute: str | None = None,
        word_lists: StrPath | None = None,
        score: Words | Mapping[str, str] | None = None,
        exclude: StrPath | Iterable[StrPath] | None = None,
        steps: StepLike | Iterable[StepLike] | None = None,
        decontaminate: StrPath | Iterable[StrPath] | None = None,
        decontaminate_fields: Words | None = None,
        mask: Words | None = None,
        layout: str | None = None,
        columns: Words | None = None,
        on_error: str = "raise",
        validation: float | str = 0.0,
        split: str = "train",
        seed: int = 0,
        shuffle: bool = True,
        epochs: int | str | None = "auto",
        weights: str | Mapping[str, float] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        super().__init__(Options.of("TrainingStream", locals()), is_endless=epochs is None)
