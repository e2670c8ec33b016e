import json
import random
import ssl
import time

import pytest

import rp2_utils
from rp2_utils import AccessError, UsageError
from tests.support import faults, plain
from tests.support.corpora import ONLY_PLAIN, PLAIN, SHARD
from tests.support.running import export_rows, python, rp2, without
from tests.support.server import Server


@pytest.mark.slow
@pytest.mark.parametrize("name", ["503", "reset", "cut", "html"])
def test_a_bucket_is_listed_through_faults(bucket, corpus, tmp_path, name):
    fault = faults.TRANSIENT.get(name) or faults.serving(faults.DAMAGE[name])
    bucket.server.inject("prefix=v1/documents", fault)
    bucket.server.inject("prefix=v1/duplicates", fault)
    assert export_rows(tmp_path, **bucket.options) == plain.rows(corpus)
    assert len(bucket.server.requests("prefix=v1/documents")) == 2
    assert "HEAD" not in {one.method for one in bucket.server.log}


class SmallPages(Server):
    """A proxy that has S3 list four keys at a time, and not a thousand."""

    def answer(self, method, target, asked, sent):
        return super().answer(method, target + "&max-keys=4" * ("list-type" in target), asked, sent)


def test_an_s3_listing_follows_its_pages(s3, corpus, tmp_path, monkeypatch):
    with SmallPages(upstream=s3.server.upstream) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        proxy.inject("continuation-token", faults.s3_error(503, "SlowDown", "Reduce your rate"))
        assert export_rows(tmp_path, **s3.options) == plain.rows(corpus)
    refused, again, *later = (one.path for one in proxy.requests("continuation-token"))
    assert refused == again not in later


def test_a_wrong_bucket_or_level_is_named(bucket, tmp_path):
    right = bucket.options["source"]
    for wrong in (right.removesuffix("/v1"), f"{right}/documents"):
        with pytest.raises(UsageError, match="Did you mean the source"):
            rp2_utils.export(tmp_path, **bucket.options | {"source": wrong})
    with pytest.raises(UsageError, match="no such bucket"):
        rp2_utils.export(tmp_path, **bucket.options | {"source": right.replace("corpus", "absent")})


def test_s3_is_anonymous_only_on_request(s3, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(AccessError, match=r"credentials.*anonymous=True"):
        rp2_utils.export(tmp_path, **s3.options)
    assert not s3.server.log
    with pytest.raises(AccessError, match="403"):  # the bucket is private
        rp2_utils.export(tmp_path, **s3.options, anonymous=True, **ONLY_PLAIN)
    assert "authorization" not in s3.server.log[0].headers


def test_gcs_without_credentials_does_not_go_anonymous(gcs, metadata, tmp_path):
    metadata.policy = lambda *_: faults.status(404)
    done = rp2("export", tmp_path, "--source", "gs://corpus/v1")
    assert (done.returncode, gcs.server.log) == (1, [])
    assert "--anonymous" in done.stderr


def test_a_throttled_metadata_server_is_reported_as_the_cause(gcs, metadata, tmp_path):
    metadata.policy = lambda *_: faults.status(429)
    done = rp2("export", tmp_path, "--source", "gs://corpus/v1", "--retry-for", "0.3")
    last = done.stderr.splitlines()[-1]
    assert done.returncode == 1
    assert "HTTP 429" in last
    assert "looking up credentials" in last


def test_a_reset_by_the_metadata_server_is_tried_again(gcs, metadata, tmp_path):
    metadata.inject("/token", faults.TRANSIENT["reset"])
    done = rp2("export", tmp_path, "--source", "gs://corpus/v1", "--languages", "it")
    assert done.returncode == 0
    assert "looking up credentials" in done.stderr


def test_a_bucket_with_a_bad_certificate_fails_at_once(bucket, tmp_path, monkeypatch):
    trustme = pytest.importorskip("trustme")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    (authority := trustme.CA()).issue_cert("elsewhere.invalid").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with Server(tmp_path, tls=context) as server:
        for name in ("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"):
            monkeypatch.setenv(name, server.url)
        for _ in ("an unknown authority", "another host's name"):
            with pytest.raises(AccessError, match="certificate was refused"):
                rp2_utils.export(tmp_path / "out", retry_for=0, **bucket.options)
            for name in ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"):
                monkeypatch.setenv(name, str(tmp_path / "ca.pem"))


CROWD = """
import json, multiprocessing, sys, rp2_utils
import google.cloud.storage
rp2_utils.export

def work(number):
    barrier.wait()
    rp2_utils.export(f"{sys.argv[1]}/{number}", source="gs://corpus/v1", languages="it")

context = multiprocessing.get_context("fork")
barrier = context.Barrier(24)
crowd = [context.Process(target=work, args=(number,)) for number in range(24)]
for process in crowd:
    process.start()
for process in crowd:
    process.join()
print([process.exitcode for process in crowd])
"""


@pytest.mark.slow
@pytest.mark.any_version
def test_24_processes_start_together_on_gcs_while_the_metadata_server_throttles(
    gcs, metadata, corpus, tmp_path
):
    rng, served = random.Random(3), []

    def policy(method, path):
        return faults.status(429) if rng.random() < 1 / 3 else served.append(path)

    metadata.policy = policy
    assert json.loads(python(CROWD, tmp_path)) == [0] * 24
    expected = [row for row in plain.rows(corpus) if row["meta"]["language"] == "it"]
    assert all(plain.exported(tmp_path / str(number)) == expected for number in range(24))
    assert len(metadata.log) > 1.3 * len(served)
    assert sum("/token" in path for path in served) == 24
    assert {one.headers["authorization"] for one in gcs.server.log} == {"Bearer token-for-testing"}


@pytest.mark.slow
@pytest.mark.any_version
def test_a_cut_and_a_20_second_outage_of_s3_inside_a_dataloader_worker(s3, corpus):
    from torch.utils.data import DataLoader

    cuts = []

    def policy(method, path):
        if not cuts:
            return (
                cuts.append(time.monotonic()) or faults.cut
                if SHARD.path("documents") in path
                else None
            )
        return faults.TRANSIENT["reset"] if time.monotonic() < cuts[0] + 20 else None

    s3.server.policy = policy
    stream = rp2_utils.load_dataset(split="train", streaming=True, **s3.options, **ONLY_PLAIN)
    rows = plain.parsed(DataLoader(stream, batch_size=None, num_workers=1))
    assert rows == plain.rows_of(corpus, PLAIN)
    assert s3.server.log[-1].time > cuts[0] + 20


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "context"), [(2, "fork"), (1, "spawn")])
@pytest.mark.any_version
def test_workers_get_their_own_clients_after_the_parent_has_used_one(
    remote, corpus, listing, workers, context
):
    from torch.utils.data import DataLoader

    stream = rp2_utils.TrainingStream(
        listing=listing, columns="doc_id,raw_content", **remote.options
    )
    expected = {row["doc_id"]: row["raw_content"] for row in plain.rows(corpus)}
    assert sorted(plain.ids(stream)) == sorted(expected)
    loader = DataLoader(
        stream, batch_size=None, num_workers=workers, multiprocessing_context=context
    )
    assert sorted((row["doc_id"], row["raw_content"]) for row in loader) == sorted(expected.items())


@pytest.mark.parametrize(
    ("source", "module", "extra"), [("s3", "boto3", "s3"), ("gs", "google", "gcs")]
)
@pytest.mark.any_version
def test_without_the_extra_the_error_gives_the_pip_command(tmp_path, source, module, extra):
    hidden = without(module, tmp_path)
    done = rp2("export", tmp_path / "out", "--source", f"{source}://corpus", env=hidden)
    assert done.returncode == 2
    assert f'pip install "rp2_utils[{extra}]"' in done.stderr


@pytest.mark.slow
def test_an_export_to_a_bucket_retries_resumes_and_verifies(bucket, host, listing, tmp_path):
    dest, anonymous = (
        bucket.options["source"].replace("v1", "z-out"),
        bucket.options.get("anonymous"),
    )
    options = {"source": host.url, "listing": listing, "dedupe": True, "anonymous": anonymous}
    for method in ("PUT", "POST"):
        bucket.server.inject("", faults.status(503), 2, method)
    host.inject("documents/2023-06/0171/it_head", faults.status(404))
    with pytest.raises(rp2_utils.MissingFileError, match="0171/it_head"):
        rp2_utils.export(dest, **options)
    assert rp2_utils.verify(dest, anonymous=anonymous, workers=1).shards_unfinished == 3
    report = rp2_utils.export(dest, **options)
    assert (report.shards_reused, len(host.requests(SHARD.path("documents")))) == (8, 1)
    checked = rp2_utils.verify(dest, anonymous=anonymous, workers=2)
    assert (checked.ok, checked.files_intact) == (True, 10)

    from rp2_utils.options.parsed import Options
    from rp2_utils.storage.fetch import fetch_bytes
    from rp2_utils.storage.locate import locate

    rp2_utils.export(tmp_path, **options)
    store = locate(dest, Options(anonymous=bool(anonymous)).network)
    for name, data in plain.files(tmp_path).items():
        assert fetch_bytes(store, name) == data
    with pytest.raises(UsageError, match="differs in dedupe"):
        rp2_utils.export(dest, **options | {"dedupe": False})
