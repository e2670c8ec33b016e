"""Each fault gives right rows, or the named error.

A transfer is the same for every component, so its faults are tried on each kind of source.
Validation is the same for every source, so damage is tried on each component.
"""

from dataclasses import replace

import pytest

import rp2_utils
from rp2_utils import AccessError, CorruptFileError, MissingFileError, TransferError
from rp2_utils.corpus.shard import COMPONENTS, PUBLIC_HOST
from rp2_utils.options.parsed import Options
from rp2_utils.storage.copies import local_copy
from rp2_utils.storage.locate import source_of
from tests.support import faults, plain
from tests.support.corpora import ONLY_PLAIN, PLAIN, SHARD
from tests.support.faults import ALWAYS, DAMAGE, TRANSIENT

EACH_SOURCE = [(source, "documents") for source in ("http", "s3", "gcs")]
OTHER_COMPONENTS = [("http", component) for component in COMPONENTS if component != "documents"]
# Parquet has no checksum to show that a transfer was resumed wrongly.
EACH_SOURCE_AND_PARQUET = [*EACH_SOURCE, ("http", "minhash")]


def on(places):
    return pytest.mark.parametrize(("remote", "component"), places, indirect=["remote"])


class Jobs:
    """Every way of getting the one shard, each returning something to compare."""

    def __init__(self, options, component, folder):
        self.options, self.component, self.folder = options | ONLY_PLAIN, component, folder

    def __iter__(self):
        if self.component == "minhash":
            return iter([self.download, self.near_dedupe])
        if not self.options["source"].startswith("http"):
            # Loads fetch as exports do, and each job takes a while to make a bucket's client.
            return iter([self.download, self.export])
        return iter([self.download, self.export, self.load, self.stream])

    def download(self):
        report = rp2_utils.download(self.folder / "mirror", components=COMPONENTS, **self.options)
        return report.failed or plain.files(self.folder / "mirror")

    def export(self):
        rp2_utils.export(self.folder / "out", **self.options)
        return plain.exported(self.folder / "out")

    def near_dedupe(self):
        rp2_utils.near_dedupe(self.folder / "out", **self.options)
        return plain.exported(self.folder / "out")

    def load(self, streaming=False):
        how = {"split": "train", "streaming": streaming, "cache_dir": str(self.folder / "cache")}
        rows = iter(rp2_utils.load_dataset(**how, **self.options))
        first = next(rows)
        try:
            return plain.parsed([first, *rows])
        except rp2_utils.Rp2Error:
            pytest.fail("a row was yielded before the fault was found")

    def stream(self):
        return self.load(streaming=True)


@pytest.fixture(scope="module")
def right(corpus):
    rows = plain.rows_of(corpus, PLAIN)
    best = plain.survivors(corpus, rows, "0.8")
    return {
        **dict.fromkeys(("export", "load", "stream"), rows),
        "near_dedupe": [row for row in rows if best[row["doc_id"]] == row["doc_id"]],
        "download": {name: data for name, data in plain.files(corpus).items() if PLAIN in name},
    }


@pytest.fixture
def jobs(remote, component, tmp_path):
    return Jobs(remote.options, component, tmp_path)


@on(EACH_SOURCE)
@pytest.mark.parametrize("name", TRANSIENT)
def test_a_passing_fault_is_retried_with_a_warning(remote, jobs, component, name, right, caplog):
    path = SHARD.path(component)
    if faults.is_slow(name):
        jobs.options["timeout"] = 0.25
    for job in jobs:
        caplog.clear()
        remote.server.inject(path, TRANSIENT[name])
        assert job() == right[job.__name__]
        assert any(text.startswith(path) and "Retrying" in text for text in caplog.messages)


@on(EACH_SOURCE)
@pytest.mark.parametrize("code", [521, 522, 523])
def test_cloudflares_other_codes_are_retried(remote, jobs, component, code, right):
    remote.server.inject(SHARD.path(component), faults.status(code))
    assert jobs.download() == right["download"]
    assert len(remote.server.requests(SHARD.path(component))) == 2


@on(OTHER_COMPONENTS)
def test_the_other_components_are_retried_too(remote, jobs, component, right):
    path = SHARD.path(component)
    for job in jobs:
        remote.server.reset()
        remote.server.inject(path, faults.cut)
        assert job() == right[job.__name__]
        assert len(remote.server.requests(path)) == 2


@pytest.mark.parametrize(
    ("remote", "component", "name"),
    [
        *(
            ("http", component, name)
            for component in COMPONENTS
            for name in DAMAGE
            if (component, name) != ("documents", "foreign-ids")  # documents hold no ids
        ),
        ("s3", "documents", "empty"),
        ("gcs", "documents", "empty"),
    ],
    indirect=["remote"],
)
def test_damage_is_fetched_again_and_then_named(remote, jobs, component, name, right):
    path, server = SHARD.path(component), remote.server
    for job in jobs:
        server.reset()
        server.inject(path, faults.serving(DAMAGE[name]), ALWAYS)
        assert_fails(job, CorruptFileError, path, "on 3 tries")
        assert len(server.requests(path)) == 3
        server.reset()
        server.inject(path, faults.serving(DAMAGE[name]))
        assert job() == right[job.__name__]


def assert_fails(job, kind, path, words):
    if job.__name__ == "download" and kind is not AccessError:
        [failure] = job()
        text = failure.error
        assert not (job.__self__.folder / "mirror" / path).exists()
    else:
        with pytest.raises(kind) as raised:
            job()
        text = str(raised.value)
        assert job.__name__ != "export" or not plain.files(job.__self__.folder / "out", "data")
    assert text.startswith(path)
    assert words in text
    assert ("not found" in text) == (kind is MissingFileError)


@on([*EACH_SOURCE, *OTHER_COMPONENTS])
@pytest.mark.parametrize(
    ("code", "kind", "words"),
    [
        (404, MissingFileError, "not in the index of missing files"),
        (401, AccessError, "401"),
        (403, AccessError, "403"),
    ],
)
def test_a_refusal_fails_at_once_with_its_cause(remote, jobs, component, code, kind, words):
    path = SHARD.path(component)
    for job in jobs:
        remote.server.reset()
        remote.server.inject(path, faults.status(code), ALWAYS)
        assert_fails(job, kind, path, words)
        assert len(remote.server.requests(path)) == 1


@on(EACH_SOURCE)
def test_an_outage_past_retry_for_is_not_reported_as_a_missing_file(remote, jobs, component):
    jobs.options["retry_for"] = 0.05
    remote.server.inject(SHARD.path(component), faults.status(503), ALWAYS)
    for job in jobs:
        assert_fails(job, TransferError, SHARD.path(component), "no progress within retry_for")


@on(EACH_SOURCE_AND_PARQUET)
def test_a_cut_resumes_from_the_last_byte(remote, jobs, component, right):
    path = SHARD.path(component)
    remote.server.inject(path, faults.cut)
    assert jobs.download() == right["download"]
    _, second = remote.server.requests(path)
    assert second.headers["range"] == f"bytes={len(right['download'][path]) // 2}-"
    assert second.headers["if-match"].startswith('"')


@on(EACH_SOURCE_AND_PARQUET)
@pytest.mark.parametrize("server_checks", [True, False])
def test_two_versions_of_a_file_are_never_spliced(
    remote, jobs, component, right, server_checks, caplog
):
    def old_version(reply):
        faults.serving(lambda data: bytes(len(data)))(reply)
        faults.cut(reply)

    def ignoring_if_match(reply):
        data = right["download"][path]
        vars(reply).update(vars(faults.ranged(data, {"range": reply.asked["range"]})))

    path = SHARD.path(component)
    remote.server.inject(path, old_version)
    if not server_checks:
        remote.server.inject(path, ignoring_if_match)
    assert jobs.download() == right["download"]
    assert "the file changed" in caplog.text
    assert "Fetching it again" not in caplog.text


@on(EACH_SOURCE)
def test_a_file_that_a_copy_lacks_gets_a_cure_for_that_copy(remote, jobs, component):
    remote.server.inject(SHARD.path(component), faults.status(404), ALWAYS)
    with pytest.raises(MissingFileError) as error:
        jobs.export()
    is_bucket = not remote.options["source"].startswith("http")
    assert ("to the bucket" if is_bucket else "--listing") in str(error.value)
    assert "index refresh" not in str(error.value)


def test_only_a_file_that_the_public_host_lacks_is_a_reason_to_refresh_the_index(host):
    source = replace(source_of(Options(source=host.url).chosen_source), label=PUBLIC_HOST)
    with pytest.raises(MissingFileError, match="rp2 index refresh"):
        local_copy(source, "documents/2023-06/0001/en_head.json.gz")
