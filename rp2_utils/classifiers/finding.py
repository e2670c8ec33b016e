"""From what the user typed as MODEL to a file on this machine."""

import os
import re
from pathlib import Path

from rp2_utils.errors import UsageError
from rp2_utils.storage.hub_repository import HubRepository

_ON_THE_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:/([^@]+))?(?:@(.+))?")
_FORMS = "a file, ORG/REPO or ORG/REPO/FILE"
# A toy for trying the commands. tools/make_demo.py trains it.
DEMO_MODEL, DEMO_MODEL_FILE = "demo", Path(__file__).with_name("demo.bin")


def _is_local(model: str) -> bool:
    """A mistyped path, such as models/quality.bin, must not be looked for on the Hub."""
    named = _ON_THE_HUB.fullmatch(model)
    if not named or os.path.lexists(os.path.expanduser(model)):
        return True
    return named[1].endswith((".bin", ".ftz")) or os.path.isdir(model.partition("/")[0])


def find_model(model: str) -> tuple[str, Path]:
    """The model's file, after a name that gives it again, even if its repository moves on."""
    if model.lower() == DEMO_MODEL and not os.path.isfile(model):
        return DEMO_MODEL, DEMO_MODEL_FILE
    if _is_local(model):
        if not (path := Path(os.path.abspath(os.path.expanduser(model)))).is_file():
            raise UsageError(f"score: {path} is no file. Give a fastText model as {_FORMS}.")
        return str(path), path
    named = _ON_THE_HUB.fullmatch(model)
    assert named
    name, file, revision = named.groups()
    other_ways = f"the path of a file. To try the command out, the model {DEMO_MODEL} is a toy"
    repository = HubRepository("score: the model", model, name, revision, other_ways)
    if not file:
        found = sorted(one for one in repository.file_names() if one.endswith(".bin"))
        if len(found) != 1:
            example = f"{name}/{found[0]}" if found else "ORG/REPO/FILE"
            raise UsageError(
                f"score: {name} has {len(found)} files that end in .bin. Name one, as in {example}."
            )
        [file] = found
    if not (cached := repository.file(file)):
        raise UsageError(f"score: {name} has no file {file} on the Hub. Check the name.")
    commit = cached.parents[file.count("/")].name  # the Hub's cache has snapshots/COMMIT/FILE
    return f"{name}/{file}@{commit}", cached
