"""`rp2_utils.index_refresh`."""

from rp2_utils.mirrors import refresh
from rp2_utils.options.keywords import suggests_keywords
from rp2_utils.options.kinds import StrPath
from rp2_utils.options.parsed import Options
from rp2_utils.reports import RefreshReport


@suggests_keywords
def index_refresh(
    source: StrPath | None = None,
    *,
    retry_for: float = 300.0,
    timeout: float = 60.0,
    anonymous: bool = False,
) -> RefreshReport:
    """Rebuild the index of missing files in the user's cache.

    Here `source` is a folder or URL with the producer's three lists, and by default the Hub. If
    any list is absent, empty or unreadable, the old index stays in force.

    Options:
        source: A folder or URL with the producer's lists. By default the Hub.
        retry_for: How many seconds to retry without progress. By default 300.
        timeout: How many seconds a connection may stall. By default 60.
        anonymous: Use a bucket without credentials.
    """
    return refresh.index_refresh(Options.of("index_refresh", locals()))
