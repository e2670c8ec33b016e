"""Buckets as DEST: large files, slow links, missing permissions and the habits of other stores."""

import gzip
import random
import socket
import uuid

import pytest

import rp2_utils
from rp2_utils import AccessError, StorageError, TransferError
from rp2_utils.options.parsed import Options
from rp2_utils.storage.fetch import fetch_bytes, put_bytes
from rp2_utils.storage.locate import locate
from tests.support import faults, plain
from tests.support.corpora import ONLY_PLAIN, PLAIN
from tests.support.faults import ALWAYS, s3_error
from tests.support.running import export_rows
from tests.support.server import Reply, Server

PART = 16 << 20


@pytest.fixture(scope="module")
def two_parts():
    return random.Random(1).randbytes(PART + 1000)


def new_dest(bucket):
    return bucket.options["source"].replace("v1", f"z-{uuid.uuid4().hex}")


def new_store(bucket, **options):
    return locate(
        new_dest(bucket), Options(anonymous="anonymous" in bucket.options, **options).network
    )


def sizes_put(bucket):
    return [int(one.headers["content-length"]) for one in bucket.server.log if one.method == "PUT"]


@pytest.mark.parametrize("encoding", ["aws-chunked", "gzip,aws-chunked", "aws-chunked, gzip"])
def test_aws_chunked_that_a_store_sends_back_is_ignored(s3, corpus, tmp_path, encoding):
    def label(reply):
        if "gzip" in encoding:
            faults.serving(gzip.compress)(reply)
        reply.headers["content-encoding"] = encoding

    s3.server.inject("/corpus/v1/", label, ALWAYS)
    assert export_rows(tmp_path, **s3.options, **ONLY_PLAIN) == plain.rows_of(corpus, PLAIN)


@pytest.mark.parametrize(
    ("status", "code"),
    [
        (400, "XAmzContentSHA256Mismatch"),
        (400, "InvalidArgument"),
        (400, "BadDigest"),
        (403, "SignatureDoesNotMatch"),
        (411, "MissingContentLength"),
        (501, "NotImplemented"),
    ],
)
def test_a_store_that_rejects_checksums_gets_the_setting_named(s3, status, code):
    s3.server.inject("", s3_error(status, code), ALWAYS, "PUT")
    with pytest.raises(rp2_utils.Rp2Error, match=f"{code}.*AWS_REQUEST_CHECKSUM_CALCULATION"):
        rp2_utils.export(new_dest(s3), source="demo", on_error="skip", retry_for=0)


def test_that_setting_turns_off_the_checksums_of_parts_too(s3, two_parts, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    put_bytes(new_store(s3), "file", two_parts)
    assert not [name for one in s3.server.log for name in one.headers if "checksum" in name]


@pytest.mark.parametrize("fault", ["503", "reset"])
def test_a_large_file_goes_up_in_parts_and_a_fault_costs_one(bucket, two_parts, fault):
    bucket.server.inject("", faults.TRANSIENT[fault], 1, "PUT")
    put_bytes(store := new_store(bucket), "file", two_parts)
    # GCS is asked what it holds, and had the part before the reply failed.
    again = PART if store.label.startswith("s3") else 0
    assert sizes_put(bucket) == [PART, again, 1000]
    assert fetch_bytes(store, "file") == two_parts


def test_gcs_is_sent_a_part_again_that_it_says_it_lacks(gcs, two_parts, monkeypatch):
    def answer(method, target, asked, sent):
        if method == "PUT" and (instead := next(replies, None)):
            return Reply(instead, {}, b"")
        return forward(method, target, asked, sent)

    replies, forward = iter([503, 308]), gcs.server.answer
    monkeypatch.setattr(gcs.server, "answer", answer)
    put_bytes(store := new_store(gcs), "file", two_parts)
    assert sizes_put(gcs) == [PART, 0, PART, 1000]
    assert fetch_bytes(store, "file") == two_parts


def test_an_upload_that_the_store_has_lost_starts_over_once(bucket, two_parts):
    bucket.server.inject("", faults.changing(), 1, "PUT")
    bucket.server.inject("", s3_error(404, "NoSuchUpload"), 1, "PUT")
    put_bytes(store := new_store(bucket), "file", two_parts)
    assert sizes_put(bucket) == [PART, 1000, PART, 1000]
    assert fetch_bytes(store, "file") == two_parts
    bucket.server.inject("", s3_error(404, "NoSuchUpload"), ALWAYS, "PUT")
    with pytest.raises(StorageError, match="lost the upload"):
        put_bytes(store, "other", two_parts)


def test_a_failed_upload_leaves_no_file_and_no_parts(s3, two_parts):
    import boto3

    s3.server.inject("partNumber=2", faults.status(500), ALWAYS, "PUT")
    with pytest.raises(TransferError, match="HTTP 500"):
        put_bytes(store := new_store(s3, retry_for=0), "file", two_parts)
    assert store.size("file") is None
    client = boto3.Session().client("s3")
    assert not client.list_multipart_uploads(Bucket="corpus", Prefix=store.prefix).get("Uploads")


class Sink(Server):
    """Answers at once, where a busy emulator might itself outlast the timeout."""

    def answer(self, method, target, asked, sent):
        self.received = sent
        return Reply(200, {}, b"{}")


def test_a_gcs_upload_may_take_longer_than_the_timeout_while_it_moves(two_parts, monkeypatch):
    data = two_parts[:6_000_000]
    with Sink() as slow:
        # Small buffers, as on a slow link. Those of loopback would swallow megabytes at once.
        slow.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
        slow.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
        slow.upload_rate = 2e6
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", slow.url)
        put_bytes(
            locate("gs://slow", Options(anonymous=True, timeout=2, retry_for=0).network), "a", data
        )
    assert data in slow.received


def test_a_builds_file_in_a_bucket_is_verified_though_it_is_past_the_limit_for_shards(s3):
    def start_of_5_gib(reply):
        span = f"bytes 0-{len(reply.body) - 1}/{5 << 30}"
        reply.status, reply.headers = 206, {"content-range": span}

    rp2_utils.build(dest := new_dest(s3), source="demo", tokenizer="bytes")
    s3.server.inject("train/00000.bin", start_of_5_gib)
    assert rp2_utils.verify(dest, workers=1).ok


@pytest.mark.parametrize(
    ("act", "on_s3", "on_gcs"),
    [
        (lambda store: fetch_bytes(store, "file"), "GetObject", "get"),
        (lambda store: store.size("file"), "ListBucket", "list"),
        (lambda store: put_bytes(store, "file", b"a"), "PutObject", "create"),
        (lambda store: put_bytes(store, "file", bytes(PART + 1)), "PutObject", "create"),
        (lambda store: store.delete("file"), "DeleteObject", "delete"),
    ],
    ids=["read", "list", "write", "write-parts", "delete"],
)
def test_a_denied_request_names_its_own_permission(bucket, act, on_s3, on_gcs):
    bucket.server.policy = lambda *_: s3_error(403, "AccessDenied")
    with pytest.raises(AccessError, match=rf"needs (s3:{on_s3}|storage\.objects\.{on_gcs})"):
        act(new_store(bucket))


@pytest.mark.parametrize("job", [rp2_utils.export, rp2_utils.build])
def test_a_job_and_its_rerun_need_no_permission_to_delete(s3, job):
    s3.server.inject("", s3_error(403, "AccessDenied"), ALWAYS, "DELETE")
    dest = new_dest(s3)
    assert job(dest, source="demo", languages="it").ok
    assert job(dest, source="demo", languages="it").ok
