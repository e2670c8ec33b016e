"""`rp2_utils.show`."""

from rp2_utils.options.keywords import suggests_keywords
from rp2_utils.options.kinds import StrPath
from rp2_utils.options.parsed import Options
from rp2_utils.reports import ShowReport
from rp2_utils.showing import job


@suggests_keywords
def show(
    doc_id: str,
    *,
    source: StrPath | None = None,
    retry_for: float = 300.0,
    timeout: float = 60.0,
    anonymous: bool = False,
    filter: StrPath | None = None,
    compute: str | None = None,
    word_lists: StrPath | None = None,
) -> ShowReport:
    """The document `doc_id`, with its fields and signals, and each rule of `filter` that it fails.

    Only its own shard is fetched.

    Options:
        source: A mirror or an export (a folder or a URL), or demo. By default the public host.
        retry_for: How many seconds to retry without progress. By default 300.
        timeout: How many seconds a connection may stall. By default 60.
        anonymous: Use a bucket without credentials.
        filter: A recipe's name, or a TOML file.
        compute: Compute signals and minhash from the text: where they are missing, or for all rows.
        word_lists: For compute: a folder with lists such as stopwords/en.json and ldnoobw/en.
    """
    return job.show(doc_id, Options.of("show", locals()))
