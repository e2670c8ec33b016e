import json
from collections import Counter

import pytest

import rp2_utils
from rp2_utils.corpus.index import Index
from rp2_utils.corpus.shard import shard_of_file
from tests.support import faults
from tests.support.isolation import ROOT
from tests.support.running import rp2
from tests.support.server import Server

NEW = {
    "documents": "documents/2020-05/0001/fr_head.json.gz",
    "signals": "https://host.example/v1/quality_signals/2020-05/0002/fr_head.signals.json.gz\r\n",
    "duplicates": "duplicates/2023-06/0171/it_head.duplicates.parquet",
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = tmp_path / "datasets/togethercomputer/RedPajama-Data-V2/resolve/main/urls"
    folder.mkdir(parents=True)
    for word, text in NEW.items():
        (folder / f"missing-{word}.txt").write_text(text)
    with Server(tmp_path) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        server.folder = folder
        yield server


def test_the_bundled_index_has_the_published_lists():
    files = Index.bundled().files
    counts = Counter(path.split("/")[0] for path in files)
    assert counts == {"documents": 8, "quality_signals": 74, "duplicates": 324}
    assert all(map(shard_of_file, files))
    top = json.loads((ROOT / "missing_duplicates.json").read_text())
    assert set(top["files"]) == {path for path in files if path.startswith("duplicates")}
    assert (top["date"], "Lucie" in top["source"]) == ("2024-07", True)


def test_a_refresh_prints_what_changed_and_takes_effect(hub):
    hub.inject("signals", faults.status(502))
    done = rp2("index", "refresh")
    assert done.returncode == 0
    assert f"+ {NEW['documents']}\n" in done.stdout
    assert "2 added, 405 removed" in done.stdout
    assert rp2_utils.plan().listed == {"documents": 1, "quality_signals": 1, "duplicates": 1}
    assert {one.method for one in hub.log} == {"GET"}
    for place in (hub.folder, hub.folder.parent, f"{hub.url}/{hub.folder.relative_to(hub.root)}"):
        report = rp2_utils.index_refresh(place)
        assert (report.files, report.added, report.removed) == (3, [], [])


@pytest.mark.parametrize(
    "fault",
    [
        faults.status(404),
        *(faults.serving(faults.DAMAGE[name]) for name in ("empty", "html", "truncated")),
    ],
)
def test_a_failed_or_empty_refresh_leaves_the_old_index(hub, fault):
    hub.inject("duplicates", fault)
    with pytest.raises(rp2_utils.FileError, match="The old index stays"):
        rp2_utils.index_refresh()
    assert Index.in_force() == Index.bundled()
