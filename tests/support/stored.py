"""Using the work that an earlier release stored."""

import json
import os
import shutil
import sys

import pytest

with_step = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="a step's identity holds on one version of Python"
)


def copy_of(stored, tmp_path):
    """With the times that its work files had, which git does not keep."""
    out = shutil.copytree(stored, tmp_path / "out")
    for record in out.glob(".rp2/work-1/rows/*/*/*.json"):
        for entry in json.loads(record.read_text())["files"]:
            time = entry.get("stamp") or entry["mtime"]
            os.utime(out / ".rp2/work-1" / entry["path"], ns=(time, time))
    return out
