"""Only `stored/` names the fields of what we store, and only `migrations` knows other releases."""

import ast
import re

from msgspec import Struct

from rp2_utils.options.declared import DECLARED
from rp2_utils.read.rows import DETAILS
from rp2_utils.stored import checkpoints, manifests, records, settings
from tests.support.isolation import ROOT

SOURCES = {
    path.relative_to(ROOT / "rp2_utils").as_posix(): path.read_text()
    for path in (ROOT / "rp2_utils").rglob("*.py")
}
FIELDS = {
    field
    for module in (checkpoints, manifests, records, settings)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, Struct)
    for field in kind.__struct_fields__
}
# Words that are also the keys of other things: options, recipes, reports and other tools' files.
ALSO_OTHER_KEYS = {
    *DECLARED.keys() - {"rows"},
    *DETAILS,
    *("min", "max", "rules", "lines", "allow", "block", "per", "signal", "files"),
    *("path", "start", "part", "digest", "date", "code", "epoch", "worker"),
}


def keys_in(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Subscript(slice=ast.Constant(key)) | ast.Call(
                ast.Attribute(attr="get"), [ast.Constant(key), *_]
            ):
                yield key


def test_no_other_module_looks_a_stored_field_up_by_its_name():
    found = {
        (name, key)
        for name, source in SOURCES.items()
        if not name.startswith("stored/")
        for key in keys_in(source)
        if key in FIELDS - ALSO_OTHER_KEYS
    }
    assert not found


def test_no_other_module_speaks_of_an_earlier_release():
    words = re.compile(r"(earlier|last|older) release|format version 1|edition \d", re.I)
    assert [name for name in SOURCES if words.search(SOURCES[name])] == ["stored/migrations.py"]
