"""Stored state that is damaged costs its work again, or gets a message that names the file."""

import json
import os
import shutil

import pytest

import rp2_utils
from rp2_utils import Rp2Error, UsageError
from rp2_utils.storage.locate import DEMO
from rp2_utils.stored.ledger_files import entries_in
from rp2_utils.stored.records import Record
from tests.support import builds, plain
from tests.support.stored import DAMAGES, damaged

OPTIONS = {"source": "demo", "languages": "it"}
TOKENS = {"tokenizer": "bytes", **OPTIONS}
# It has the records of two shards.
LEDGER = ".rp2/exported/2023-06/it_head/0-of-1.json"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("made")
    rp2_utils.export(root / "export", **OPTIONS)
    rp2_utils.build(root / "build", **TOKENS)
    return root


def test_no_changed_byte_of_a_ledger_gives_a_wrong_record_or_costs_another_one(made):
    data = (made / "export" / LEDGER).read_bytes()
    sound, is_sound = entries_in(Record, data, LEDGER)
    assert is_sound and len(sound) == 2
    for place in range(len(data)):
        for byte in set(b'9}"\n\xff') - {data[place]}:
            changed = data[:place] + bytes([byte]) + data[place + 1 :]
            left, is_sound = entries_in(Record, changed, LEDGER)
            assert not is_sound and left and all(entry in sound for entry in left)


@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_damaged_record_costs_its_shard_and_nothing_else(made, out, caplog, has_manifest):
    before = plain.files(shutil.copytree(made / "export", out))
    digest = builds.manifest(out)["files"][0]["sha256"]
    (out / LEDGER).write_text((out / LEDGER).read_text().replace(digest, digest[::-1]))
    if not has_manifest:
        (out / "manifest.json").unlink()
    report = rp2_utils.export(out, **OPTIONS)
    assert (report.shards, report.shards_reused, plain.files(out)) == (3, 2, before)
    assert f"{LEDGER} is damaged" in caplog.text
    assert rp2_utils.export(out, **OPTIONS).shards_reused == 3


@pytest.mark.parametrize("how", DAMAGES)
@pytest.mark.parametrize("kind", ["export", "build"])
def test_a_damaged_manifest_is_named_by_all_that_read_it(made, tmp_path, out, kind, how):
    data = (shutil.copytree(made / kind, out) / "manifest.json").read_bytes()
    readers = [lambda: rp2_utils.verify(out, workers=1)]
    if kind == "export":
        readers.append(lambda: rp2_utils.export(tmp_path / "child", source=out))
    else:
        readers.append(lambda: rp2_utils.export(tmp_path / "rest", exclude=out, **OPTIONS))
    for place in range(0, 3000, 97 if how in ("a character", "a field lost") else 1500):
        (out / "manifest.json").write_bytes(damaged(data, how, place))
        for read in readers:
            with pytest.raises(Rp2Error, match=r"manifest\.json"):
                read()


@pytest.mark.parametrize("how", [one for one in DAMAGES if one != "newer"])
@pytest.mark.parametrize("kind", ["export", "build"])
def test_the_same_command_restores_a_damaged_manifest(made, out, kind, how):
    before = plain.files(shutil.copytree(made / kind, out))
    (out / "manifest.json").write_bytes(damaged(before["manifest.json"], how, 1234))
    getattr(rp2_utils, kind)(out, **TOKENS if kind == "build" else OPTIONS)
    assert plain.files(out) == before


def test_a_manifest_that_lost_an_entry_is_no_smaller_source(made, tmp_path, out):
    manifest = builds.manifest(shutil.copytree(made / "export", out))
    del manifest["files"][1]
    (out / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(UsageError, match=r"manifest\.json is damaged \(its list of files"):
        rp2_utils.export(tmp_path / "child", source=out)


@pytest.mark.parametrize("kind", ["export", "build"])
def test_a_manifest_may_be_saved_with_other_spaces_and_another_order(made, out, kind):
    manifest = builds.manifest(shutil.copytree(made / kind, out))
    text = json.dumps(manifest, indent=4, sort_keys=True).replace("\n", "\r\n")
    (out / "manifest.json").write_bytes(text.encode())
    assert rp2_utils.verify(out, workers=1).ok


@pytest.mark.parametrize("name", ["export.json", "withheld.json"])
@pytest.mark.parametrize("how", DAMAGES)
def test_a_damaged_note_is_named_and_can_be_deleted(made, out, name, how):
    before, path = plain.files(shutil.copytree(made / "export", out)), out / ".rp2" / name
    path.write_bytes(damaged(path.read_bytes(), how, 77))
    with pytest.raises(UsageError, match=f"{name} .*(Delete it|Upgrade)"):
        rp2_utils.export(out, **OPTIONS)
    path.unlink()
    assert rp2_utils.export(out, **OPTIONS).shards_reused == 3
    assert plain.files(out) == before


@pytest.mark.parametrize("lost", ["manifest.json", ".rp2/withheld.json", ".rp2/export.json"])
def test_no_one_lost_file_hides_a_change_to_what_a_step_read(tmp_path, out, monkeypatch, lost):
    (tmp_path / "words.tad").write_text("old")
    code = "lambda row: open(__file__[:-8] + 'dat.sdrow'[::-1]).read()"
    (tmp_path / "rules.py").write_text(f"import rp2_utils\nS = rp2_utils.Keep({code})")
    os.utime(tmp_path / "words.tad", (0, 0))
    options = {"source": "demo", "steps": f"{tmp_path}/rules.py:S"}
    rp2_utils.export(out, languages="it", **options)
    (out / lost).unlink()
    (tmp_path / "words.tad").write_text("new")
    monkeypatch.setenv("RP2_CACHE", str(tmp_path / "another-machine"))
    with pytest.raises(UsageError, match=r"the file words\.tad"):
        rp2_utils.export(out, **options)


def test_a_damaged_manifest_is_restored_after_the_mirror_has_made_room(tmp_path, out):
    mirror = shutil.copytree(DEMO, tmp_path / "mirror")
    options = {"source": mirror, "languages": "it", "shards": "0-200"}
    rp2_utils.export(out, **options)
    for folder in mirror.glob("*/2023-06/0171"):
        shutil.rmtree(folder)
    (out / "manifest.json").write_text("")
    assert rp2_utils.export(out, **options).shards_reused == 3


def test_a_build_that_lost_its_manifest_and_card_says_so_and_is_restored(made, tmp_path, out):
    before = plain.files(shutil.copytree(made / "build", out))
    (out / "manifest.json").unlink()
    (out / "README.md").unlink()
    for read in (
        lambda: rp2_utils.verify(out),
        lambda: rp2_utils.export(tmp_path / "a", source=out),
        lambda: rp2_utils.export(tmp_path / "a", exclude=out, **OPTIONS),
    ):
        with pytest.raises(Rp2Error, match=r"manifest\.json.*Run the"):
            read()
    rp2_utils.build(out, **TOKENS)
    assert plain.files(out) == before


def test_a_field_may_move_behind_an_exports_lists_but_not_be_given_again_there(made, out):
    manifest = builds.manifest(shutil.copytree(made / "export", out))
    (out / "manifest.json").write_text(json.dumps(manifest)[:-1] + ', "rows_written": 5}')
    with pytest.raises(Rp2Error, match="rows_written twice"):
        rp2_utils.verify(out, workers=1)
    manifest["lineage"] = manifest.pop("lineage")
    (out / "manifest.json").write_text(json.dumps(manifest))
    assert rp2_utils.verify(out, workers=1).ok
