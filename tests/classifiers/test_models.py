"""Finding a model, refusing a bad one, and its table in the cache."""

import json
import os
import pickle
import shutil
import struct
from pathlib import Path

import pytest

import rp2_utils
from rp2_utils import UsageError
from tests.support import builds, classifiers, plain
from tests.support.corpora import ONLY_PLAIN
from tests.support.running import export_rows, rp2
from tests.support.server import Server, as_the_hub


def with_number(place, number):
    return lambda data: data[:place] + struct.pack("<i", number) + data[place + 4 :]


DAMAGE = {
    "empty": (lambda data: b"", "is no fastText model"),
    "a page": (lambda data: b"<html>Sign in</html>" * 9, "is no fastText model"),
    "cut in the header": (lambda data: data[:40], "is cut short"),
    "cut in the words": (lambda data: data[:300], "is cut short"),
    "cut by a byte": (lambda data: data[:-1], "is cut short"),
    "longer": (lambda data: data + b"\0", "goes on after"),
    "a newer format": (with_number(4, 13), "version 13"),
    "no dimensions": (with_number(8, 0), "contradict"),
    "huge dimensions": (with_number(8, 2**31 - 1), "the limit is"),
    "huge buckets": (with_number(40, 2**31 - 1), "another size"),
    "no buckets": (with_number(40, 0), "contradict"),
    "huge words": (with_number(68, 2**31 - 1), "contradict"),
    "not a number": (lambda data: data[:-400] + b"\xff" * 8 + data[-392:], "not numbers"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_damaged_model_is_refused_before_any_work(case, model, host, out, tmp_path):
    damage, cause = DAMAGE[case]
    (bad := tmp_path / "bad.bin").write_bytes(damage(model.read_bytes()))
    with pytest.raises(UsageError, match=f"bad.bin .*{cause}"):
        rp2_utils.export(out, source=host.url, score=f"q={bad}:hq", **ONLY_PLAIN)
    assert (out.exists(), host.requests(".json.gz")) == (False, [])


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ({"model": "cbow", "epoch": 1, "lr": 0.01}, "is an unsupervised model"),
        ({"loss": "hs"}, "loss other than .*Annotate"),
        ({"quantize": {}}, "is quantised.*Annotate"),
        ({"quantize": {"cutoff": 300}}, "is quantised.*Annotate"),
        ({"labels": 65}, "65 labels, and the limit is 64"),
        ({"labels": 1}, "only one label"),
    ],
)
def test_another_kind_of_model_is_refused(how, cause, labelled, model, out, tmp_path):
    path, how = tmp_path / "other.bin", dict(how)
    if "quantize" in how:
        quantised = classifiers.loaded(shutil.copy(model, path))
        quantised.quantize(**how["quantize"])
        quantised.save_model(str(path))
    else:
        labels = ["hq", *range(how.pop("labels", 2) - 1)]
        classifiers.train(
            path, [(labels[n % len(labels)], text) for n, (_, text) in enumerate(labelled)], **how
        )
    with pytest.raises(UsageError, match=cause):
        rp2_utils.export(out, source="demo", score=f"q={path}:hq")


@pytest.mark.parametrize(
    ("score", "cause"),
    [
        ("q={}:HQ", "has no label 'HQ'.*(hq, cc|cc, hq)"),
        ("q={}", "no label.*(hq, cc|cc, hq)"),
        ("url={}:hq", "url is already a column"),
        ("Perplexity={}:hq", "already a column"),
        ("q={0}:hq;q={0}:cc", "q is already a column"),
        ("{}:hq", "is not NAME=MODEL:LABEL"),
        ("q=models/absent.bin:hq", "absent.bin is no file"),
        ("q=here/absent:hq", "absent is no file. Give"),
        ("q=s3://models/q.bin:hq", "cannot be a URL"),
        ("q={0}:hq,r={0}:cc", "once for each score"),
        ("q={}:a:b", "has no label 'a:b'"),
    ],
)
def test_a_wrong_name_or_label_is_refused(score, cause, model, out, monkeypatch):
    monkeypatch.chdir(out.parent)
    Path("here").mkdir()
    with pytest.raises(UsageError, match=cause):
        rp2_utils.export(out, source="demo", score=score.format(model).split(";"))
    assert not out.exists()


@pytest.mark.parametrize("suffix", [".table", ".json"])
@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9] + b"7" + data[-8:]])
def test_a_damaged_table_is_made_again(suffix, damage, model, tmp_path):
    options = {"source": "demo", "languages": "en", "score": f"q={model}:hq"}
    rows = export_rows(tmp_path / "first", **options)
    [path] = Path(os.environ["RP2_CACHE"]).glob(f"classifiers-1/*{suffix}")
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert (export_rows(tmp_path / "second", **options), path.read_bytes()) == (rows, whole)


def test_a_model_comes_from_the_hub(model, tmp_path):
    hub_files = {"one": ["README.md", "q.bin"], "two": ["a.bin", "b.bin"]}
    for name, files in hub_files.items():
        listed = [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in files]
        for revision in ("main", "v1"):
            (tree := tmp_path / f"hub/api/models/our/{name}/tree/{revision}").parent.mkdir(
                parents=True, exist_ok=True
            )
            tree.write_text(json.dumps(listed))
            (folder := tmp_path / f"hub/our/{name}/resolve/{revision}").mkdir(parents=True)
            shutil.copy(model, folder / files[1])
    selection = {"source": "demo", "languages": "en"}
    expected = export_rows(tmp_path / "local", score=f"q={model}:hq", **selection)
    with Server(tmp_path / "hub") as hub:
        hub.policy = as_the_hub
        env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache")}

        def export(dest, name, **more):
            words = ["--source=demo", "--languages=en", f"--score=q={name}:__label__hq"]
            return rp2("export", tmp_path / dest, *words, env=env | more)

        assert "has 2 files that end in .bin" in export("none", "our/two").stderr
        for dest, name, more in (
            ("one", "our/one@v1", {}),
            ("two", "our/two/b.bin@v1", {}),
            ("offline", "our/one@v1", {"HF_HUB_OFFLINE": "1"}),
        ):
            done = export(dest, name, **more)
            assert done.returncode == 0, done.stderr
            assert plain.exported(tmp_path / dest) == expected
    assert f"q=our/one/q.bin@{'a' * 40}:hq" in str(builds.manifest(tmp_path / "one")["lineage"])


def test_a_model_that_changes_while_a_job_runs_is_refused(model, labelled, tmp_path, monkeypatch):
    path = shutil.copy(model, tmp_path / "q.bin")
    stream = rp2_utils.TrainingStream(source="demo", score=f"q={path}:hq")
    classifiers.train(path, labelled, epoch=1)
    monkeypatch.setenv("RP2_CACHE", str(tmp_path / "another machine"))
    with pytest.raises(UsageError, match="is not the model that this job began with"):
        list(pickle.loads(pickle.dumps(stream)))
