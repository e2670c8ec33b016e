"""`rp2_utils.recipes`."""

from rp2_utils.filters import job
from rp2_utils.options.keywords import suggests_keywords
from rp2_utils.options.kinds import StrPath
from rp2_utils.reports import RecipesReport


@suggests_keywords
def recipes(name: StrPath | None = None) -> RecipesReport:
    """The shipped recipes or, given the `name` or path of one, its text, once it is checked."""
    return job.recipes(name)
