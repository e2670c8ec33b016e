import itertools
import os
import ssl
import threading
import time
from email.utils import formatdate

import pytest

import rp2_utils
from rp2_utils import AccessError, MissingFileError, TransferError, UsageError
from tests.support import corpora, faults, plain
from tests.support.corpora import ONLY_PLAIN, PLAIN, SHARD
from tests.support.running import export_rows, free_port, rp2
from tests.support.server import Server, ranged

DOCUMENTS = SHARD.path("documents")


@pytest.fixture
def fetch(corpus, tmp_path):
    def fetch(source, component="documents", **options):
        report = rp2_utils.download(
            tmp_path, source=source, components=component, **ONLY_PLAIN, **options
        )
        path = SHARD.path(component)
        assert report.failed or (tmp_path / path).read_bytes() == (corpus / path).read_bytes()
        return report

    return fetch


def gaps(server):
    return [b.time - a.time for a, b in itertools.pairwise(server.log)]


@pytest.mark.parametrize(
    ("headers", "least"),
    [
        ({"retry_after": "1"}, 1),
        ({"retry_after": "0.6"}, 0.6),
        ({"retry_after": formatdate(1001, usegmt=True), "date": formatdate(1000, usegmt=True)}, 1),
        ({"retry_after": "soon"}, 0),
    ],
)
def test_retry_after_is_honoured(host, fetch, headers, least):
    host.inject(DOCUMENTS, faults.status(429, **headers))
    assert fetch(host.url).ok
    assert gaps(host)[0] >= least


def test_a_wait_longer_than_retry_for_is_reported_at_once(host, fetch):
    host.inject(DOCUMENTS, faults.status(429, retry_after="3600"))
    assert "the server asks for 3600 s more" in fetch(host.url).failed[0].error


def test_delays_grow_and_each_is_logged(host, fetch, caplog):
    host.inject(DOCUMENTS, faults.status(500), 4)
    assert fetch(host.url).ok
    assert all(gap >= least for gap, least in zip(gaps(host), (0.1, 0.2, 0.4, 0.8), strict=True))
    assert caplog.text.count("Retrying") == 4


def test_progress_renews_retry_for_but_starting_over_does_not(host, fetch, corpus):
    def ignoring_range(reply):
        vars(reply).update(vars(ranged((corpus / DOCUMENTS).read_bytes(), {})), stop_at=300)

    host.inject(DOCUMENTS, ignoring_range, faults.ALWAYS)
    assert "no progress" in fetch(host.url, retry_for=0.3).failed[0].error
    host.reset()
    host.inject(DOCUMENTS, faults.changing(stop_at=300), 8)
    assert fetch(host.url, retry_for=0.3).ok


def test_a_server_that_ignores_range_or_rejects_it_is_started_over(host, fetch, corpus):
    whole = vars(ranged((corpus / DOCUMENTS).read_bytes(), {}))
    for fault in (faults.cut, faults.status(416), faults.cut, faults.changing(**whole)):
        host.inject(DOCUMENTS, fault)
    assert fetch(host.url).ok
    assert ["range" in one.headers for one in host.log] == [False, True, False, True]


@pytest.mark.parametrize(("component", "resumes"), [("documents", True), ("minhash", False)])
def test_with_a_weak_etag_only_files_with_a_checksum_are_resumed(host, fetch, component, resumes):
    def weak(reply):
        reply.headers["etag"] = 'W/"1"'

    host.inject("", lambda reply: (weak(reply), faults.cut(reply)))
    host.inject("", weak)
    assert fetch(host.url, component).ok
    assert ("range" in host.log[1].headers, "if-match" in host.log[1].headers) == (resumes, False)


def test_gzip_sent_with_content_encoding_is_kept_as_it_is(host, fetch):
    host.policy = lambda *_: lambda reply: reply.headers.update({"content-encoding": "gzip"})
    assert fetch(host.url).ok


def test_a_refused_connection_is_retried(corpus, fetch, caplog):
    port, servers = free_port(), []
    timer = threading.Timer(0.7, lambda: servers.append(Server(corpus, port=port)))
    timer.start()
    assert fetch(f"http://127.0.0.1:{port}").ok
    timer.join()
    servers[0].__exit__()
    assert "Connection refused" in caplog.text


def test_a_bad_certificate_fails_at_once_and_a_private_ca_can_be_trusted(
    corpus, fetch, tmp_path, monkeypatch, caplog
):
    trustme = pytest.importorskip("trustme")
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with Server(corpus, tls=context) as host:
        with pytest.raises(AccessError, match=r"certificate.*REQUESTS_CA_BUNDLE"):
            fetch(host.url)
        assert "Retrying" not in caplog.text
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "absent.pem"))
        with pytest.raises(AccessError, match=r"absent\.pem"):
            fetch(host.url)
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        host.inject(DOCUMENTS, faults.halfway("reset"))
        assert fetch(host.url).ok
        assert len(host.log) == 2


def test_a_proxy_from_the_environment_is_used(host, fetch, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", host.url)
    assert fetch("http://127.0.0.1:9", retry_for=0).ok
    assert host.log[0].path == f"http://127.0.0.1:9/{DOCUMENTS}"


def test_secrets_in_a_url_are_sent_but_never_shown_or_stored(host, tmp_path, caplog):
    source = f"http://user:hunter2@{host.address}/?signature=hunter2"
    host.inject(DOCUMENTS, faults.TRANSIENT["reset"])
    rp2_utils.export(tmp_path / "out", source=source, **ONLY_PLAIN)
    rp2_utils.download(tmp_path / "mirror", source=source, **ONLY_PLAIN)
    rp2_utils.load_dataset(source=source, cache_dir=str(tmp_path / "cache"), **ONLY_PLAIN)
    assert host.log[0].path.endswith("?signature=hunter2")
    assert host.log[0].headers["authorization"].startswith("Basic")
    shown = [caplog.text]
    for bad, kind in (
        (source, MissingFileError),
        (source.replace(host.address, "127.0.0.1:9"), TransferError),
    ):
        with pytest.raises(kind) as raised:
            rp2_utils.export(
                tmp_path / "none", source=bad, retry_for=0, **ONLY_PLAIN | {"shards": 9}
            )
        shown.append(str(raised.value))
    shown += [f"{path} {path.is_file() and path.read_bytes()}" for path in tmp_path.rglob("*")]
    assert not [text for text in shown if "hunter2" in text]


@pytest.mark.parametrize("times", [1, 2])
def test_each_file_of_a_shard_has_its_own_tries(host, corpus, tmp_path, times):
    paths = [SHARD.path(name) for name in ("documents", "quality_signals", "duplicates")]
    for path in paths:
        host.inject(path, faults.serving(faults.DAMAGE["html"]), times)
    rows = export_rows(tmp_path, source=host.url, **ONLY_PLAIN)
    assert rows == plain.rows_of(corpus, PLAIN)
    assert [len(host.requests(path)) for path in paths] == [times + 1] * 3


@pytest.mark.slow
def test_a_soak_with_a_third_of_requests_faulted_changes_nothing(tmp_path):
    root = corpora.numbered(tmp_path / "root", [3] * 150)
    options = ONLY_PLAIN | {"shards": range(150)}
    with Server(root) as host:
        host.policy = policy = faults.at_random(seed=7, share=0.32)
        assert rp2_utils.download(
            tmp_path / "mirror", source=host.url, connections=16, **options
        ).ok
        rows = export_rows(tmp_path / "out", source=host.url, workers=4, **options)
    assert plain.files(tmp_path / "mirror") == plain.files(
        root, "documents", "quality_signals", "duplicates"
    )
    assert rows == plain.rows(root)
    assert len(host.log) >= 1000
    assert policy.count >= 0.3 * len(host.log)


def test_connections_slow_down_together_and_speed_up_again(tmp_path):
    """Replies are held until the expected number are waiting, so the machine's speed is no part."""
    root = corpora.numbered(tmp_path / "root", [1] * 130)
    full, reduced, recovered = (threading.Barrier(count, timeout=60) for count in (8, 4, 8))
    arrivals, crowded = itertools.count(), []

    def respond(reply):
        number = next(arrivals)
        if number < 8:
            full.wait()
            faults.status(429)(reply)
        elif number < 12:
            reduced.wait()
            time.sleep(0.3)  # a slower machine can only make a fifth request less likely
            crowded.append(len(host.log) > 12)
            reduced.wait()
        elif 100 <= number < 108:
            recovered.wait()

    with Server(root) as host:
        host.policy = lambda *_: respond
        options = ONLY_PLAIN | {"shards": range(130), "components": "documents"}
        assert rp2_utils.download(tmp_path / "mirror", source=host.url, connections=8, **options).ok
    assert crowded == [False] * 4
    assert not any(barrier.broken for barrier in (full, reduced, recovered))


@pytest.mark.parametrize("spelling", ["{}/", "file://{}", "~/my mirror", " {} ", "my mirror"])
def test_a_folder_is_found_however_it_is_written(mirror, tmp_path, monkeypatch, spelling):
    folder = mirror.rename(tmp_path / "my mirror")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    written = str(folder).replace(" ", "%20") if "file" in spelling else folder
    report = rp2_utils.plan(source=spelling.format(written))
    assert (report.source, report.shards) == (str(folder), 10)


def test_a_source_at_the_wrong_level_gets_the_right_one_suggested(mirror, host, tmp_path):
    for wrong in (tmp_path, mirror / "documents", mirror / "documents/2023-06"):
        with pytest.raises(UsageError, match=rf"Did you mean the source {mirror}\?"):
            rp2_utils.plan(source=wrong)
    with pytest.raises(MissingFileError, match=rf"Did you mean the source {host.url}\?"):
        rp2_utils.export(tmp_path / "out", source=f"{host.url}/documents/", **ONLY_PLAIN)


def test_a_listed_folder_must_match_each_named_selector_and_hold_whole_shards(mirror, tmp_path):
    with pytest.raises(UsageError, match="no shard of language fr"):
        rp2_utils.plan(source=mirror, languages="en,fr")
    with pytest.raises(UsageError, match="no shard of snapshot 2019-04"):
        rp2_utils.plan(source=mirror, snapshots="2019-04,2023-06")
    os.remove(mirror / DOCUMENTS)
    done = rp2("export", tmp_path / "out", "--source", mirror)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert f"{PLAIN}.json.gz: not found" in done.stderr
