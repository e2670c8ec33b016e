"""Using the work that an earlier release stored."""

import json
import os
import re
import shutil
import sys

import pytest

from rp2_utils.steps.declarations import FilesOfSteps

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


def version_named_in(refusal):
    return re.search(r'version="([^"]+)"', str(refusal.value))[1]


def with_version(steps, version):
    """The steps that FILE.py:NAME names, with this version."""
    found = list(FilesOfSteps().steps(steps))
    for step in found:
        step.version = version
    return found


def as_manifest_version_1(dest, without=()):
    """Give DEST the manifest of 0.1, which withheld nothing and had no checksums."""
    manifest = json.loads((dest / "manifest.json").read_text())
    withheld = json.loads((dest / ".rp2/withheld.json").read_text())
    manifest["options"]["source"] = withheld["source"]
    manifest |= {"format_version": 1, "settings": withheld["settings"]}
    manifest["decontamination_listing_version"] = 2
    for name in ("lineage", "checksum", "list_checksums", "as_source", *without):
        manifest.pop(name, None)
    (dest / "manifest.json").write_text(json.dumps(manifest))
    for name in (".rp2/withheld.json", ".rp2/manifest.copy", ".gitignore"):
        (dest / name).unlink(missing_ok=True)


def as_records_of_edition_1(dest):
    """Give an export the ledger of its first releases. Returns the files."""
    paths = list(dest.glob(".rp2/exported/*/*/*.json"))
    for path in paths:
        entries = json.loads(path.read_text())
        for entry in entries:
            del entry["edition"], entry["checksum"], entry["format_version"]
        shards = {entry.pop("shard"): entry for entry in entries}
        path.write_text(json.dumps({"format_version": 2, "shards": shards}))
    return paths


DAMAGES = ("a character", "cut", "empty", "not an object", "a field lost", "newer")


def damaged(data, how, place):
    """Stored JSON with one kind of damage. `place` is any number, and chooses where."""
    if how == "a character" and (
        places := [n for n in range(len(data)) if data[n : n + 1].isalnum()]
    ):
        at = places[place % len(places)]
        return data[:at] + (b"1" if data[at : at + 1] != b"1" else b"2") + data[at + 1 :]
    if how == "a field lost" and (keys := list(re.finditer(rb'"\w+": ?(\d+|"\w*"),', data))):
        found = keys[place % len(keys)]
        return data[: found.start()] + data[found.end() :]
    if how == "newer":
        return re.sub(rb'("format_version": ?)\d+', rb"\g<1>99", data)
    return {"cut": data[: place % max(1, len(data) - 3)], "not an object": b"[1]"}.get(how, b"")
