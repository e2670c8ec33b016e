"""A fault of the whole source is not a fault of one file."""

import gzip
import json
import time

import pytest

import rp2_utils
from rp2_utils import AccessError, TransferError
from tests.support import corpora, faults, plain
from tests.support.corpora import ONLY_PLAIN, PLAIN, SHARD
from tests.support.faults import s3_error
from tests.support.running import export_rows, rp2
from tests.support.server import Server

DOCUMENTS = SHARD.path("documents")
MANY = ONLY_PLAIN | {"shards": range(200), "on_error": "skip"}
JOBS = {
    "export": lambda out, **options: rp2_utils.export(out, **options),
    "stats": lambda out, **options: rp2_utils.stats(**options),
    "stream": lambda out, **options: list(
        rp2_utils.load_dataset(streaming=True, split="train", **options)
    ),
    "training": lambda out, **options: list(rp2_utils.TrainingStream(shuffle=False, **options)),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_long_retry_after_stops_a_job_even_under_skip(host, tmp_path, job):
    host.policy = lambda *_: faults.status(429, retry_after="3600")
    with pytest.raises(TransferError, match=r"asks for 3\d\d\d.* s more"):
        JOBS[job](tmp_path, source=host.url, **MANY)
    assert len(host.log) == 1


def test_a_long_retry_after_stops_a_download_which_says_what_is_untried(host, tmp_path):
    host.policy = lambda *_: faults.status(429, retry_after="3600")
    report = rp2_utils.download(tmp_path, source=host.url, **MANY)
    assert (len(host.log), len(report.failed), report.files_untried) == (1, 1, 599)


def test_no_worker_sends_a_request_before_the_time_that_another_was_given(tmp_path):
    root = corpora.numbered(tmp_path / "root", [1] * 40)
    with Server(root) as host:
        host.policy = lambda *_: lambda reply: time.sleep(0.03)
        host.inject("documents/2023-06/0025", faults.status(429, retry_after="2"))
        options = ONLY_PLAIN | {"shards": range(40)}
        rows = export_rows(tmp_path / "out", source=host.url, workers=2, **options)
    assert rows == plain.rows(root)
    told = host.requests("documents/2023-06/0025")[0].time
    # The other worker may have sent one before the reply had come.
    assert sum(told < one.time < told + 2 for one in host.log) <= 2


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(
    "fault",
    [faults.status(500), faults.changing(status=200, body=b"<html>Log in")],
    ids=["500", "html"],
)
def test_several_failed_shards_in_a_row_stop_a_job_even_under_skip(host, tmp_path, job, fault):
    host.policy = lambda *_: fault
    with pytest.raises(TransferError, match="5 shards in a row"):
        JOBS[job](tmp_path, source=host.url, retry_for=0, **MANY)
    assert len(host.log) < 60


def test_web_pages_in_place_of_parquet_files_stop_a_download(host, tmp_path):
    host.policy = lambda *_: faults.changing(status=200, body=b"<html>Log in")
    report = rp2_utils.download(tmp_path, source=host.url, **MANY)
    assert any("5 shards in a row" in one.error for one in report.failed)


def test_a_400_about_billing_gives_the_services_reason_and_is_never_skipped(gcs, tmp_path):
    reason = "Bucket is a requester pays bucket but no user project provided."
    body = json.dumps({"error": {"code": 400, "message": reason}}).encode()
    gcs.server.inject("alt=media", faults.changing(status=400, headers={}, body=body), 999)
    with pytest.raises(AccessError, match=reason):
        rp2_utils.export(tmp_path, **gcs.options, **MANY)


def test_a_bucket_that_may_not_be_listed_names_the_permission_and_a_way_round(
    s3, corpus, listing, tmp_path
):
    s3.server.inject("list-type", s3_error(403, "AccessDenied", "Access Denied"), faults.ALWAYS)
    with pytest.raises(AccessError, match=r"s3:ListBucket.*`listing`"):
        rp2_utils.export(tmp_path, **s3.options)
    assert export_rows(tmp_path, listing=listing, **s3.options) == plain.rows(corpus)


@pytest.mark.parametrize("code", ["ExpiredToken", "Throttling"])
def test_an_expired_token_or_a_throttled_token_service_is_tried_again(s3, corpus, tmp_path, code):
    s3.server.inject(DOCUMENTS, s3_error(400, code))
    assert export_rows(tmp_path, **s3.options, **ONLY_PLAIN) == plain.rows_of(corpus, PLAIN)


def test_a_token_that_stays_expired_is_an_access_error(s3, tmp_path):
    s3.server.inject(DOCUMENTS, s3_error(400, "ExpiredToken"), faults.ALWAYS)
    with pytest.raises(AccessError, match="ExpiredToken"):
        rp2_utils.export(tmp_path, **s3.options, **ONLY_PLAIN)


def test_a_credentials_file_that_is_rotated_in_mid_job_is_read_again(
    s3, corpus, tmp_path, monkeypatch
):
    def write(key):
        file.write_text(f"[default]\naws_access_key_id = {key}\naws_secret_access_key = secret\n")

    def rotate_and_refuse_the_old(reply):
        write("newkey")
        if "oldkey" in reply.asked["authorization"]:
            s3_error(403, "InvalidAccessKeyId")(reply)

    file = tmp_path / "credentials"
    write("oldkey")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    s3.server.inject(SHARD.path("duplicates"), rotate_and_refuse_the_old, faults.ALWAYS)
    assert export_rows(tmp_path / "out", **s3.options, **ONLY_PLAIN) == plain.rows_of(corpus, PLAIN)


def test_a_cloudflare_challenge_is_throttling_and_is_named_if_it_lasts(host, corpus, tmp_path):
    challenge = faults.status(403, cf_mitigated="challenge")
    host.inject(DOCUMENTS, challenge)
    assert export_rows(tmp_path / "a", source=host.url, **ONLY_PLAIN) == plain.rows_of(
        corpus, PLAIN
    )
    host.policy = lambda *_: challenge
    with pytest.raises(TransferError, match="Cloudflare"):
        rp2_utils.export(tmp_path / "b", source=host.url, retry_for=0.1, **MANY)


@pytest.mark.parametrize("suffix", [".parquet", ".gz"])
def test_a_file_that_the_server_compresses_in_transit_is_decoded(host, corpus, tmp_path, suffix):
    def compress(reply):
        faults.serving(gzip.compress)(reply)
        reply.headers["content-encoding"] = "gzip"

    host.inject(suffix, compress, faults.ALWAYS)
    expected = plain.rows_of(corpus, PLAIN)
    assert export_rows(tmp_path / "out", source=host.url, **ONLY_PLAIN) == expected
    rp2_utils.download(tmp_path / "copy", source=host.url, **ONLY_PLAIN)
    assert plain.files(tmp_path / "copy").items() < plain.files(corpus).items()


@pytest.mark.parametrize(
    "words",
    [
        ["--source", "http:/bob:hunter2@127.0.0.1:9"],
        ["--source", "bob:hunter2@127.0.0.1:9/corpus"],
        ["--source", "http//bob:hunter2@127.0.0.1:9"],
        ["--source", "127.0.0.1:9/corpus?token=hunter2"],
        ["--source", "demo", "--listing", "bob:hunter2@127.0.0.1:9/list"],
        ["--source", "demo", "http://bob:hunter2@127.0.0.1:9"],
    ],
    ids=" ".join,
)
def test_a_password_in_a_mistyped_url_is_never_echoed(tmp_path, words):
    done = rp2("export", tmp_path, *words)
    assert (done.returncode, "hunter2" in done.stdout + done.stderr) == (2, False)


@pytest.mark.slow
@pytest.mark.parametrize("job", ["download", "export"])
def test_absent_shards_take_one_line_for_each_cause(host, tmp_path, job):
    words = [job, tmp_path, "--source", host.url, "--snapshots=2023-06", "--languages=en"]
    words += ["--partition=head", "--shards=1-8", "--on-error=skip"]
    done, count = rp2(*words), 24 if job == "download" else 8
    [line] = [line for line in (done.stdout + done.stderr).splitlines() if "not found" in line]
    assert f"{count} files" in line
    assert len(json.loads(rp2(*words, "--json").stdout)["failed"]) == count
