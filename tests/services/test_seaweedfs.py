"""A round trip against a real S3 server. `make test-services` installs it and runs this."""

import base64
import random
import time
from pathlib import Path

import boto3
import pytest

import rp2_utils
from tests.support import builds, clouds, plain
from tools import made_up

BUCKET = clouds.BUCKET
EXPORT, BUILD = f"s3://{BUCKET}/export", f"s3://{BUCKET}/build"


@pytest.fixture
def store(tmp_path_factory, monkeypatch):
    with clouds.seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        sign_in("keeper", monkeypatch)
        client = boto3.Session().client("s3")
        client.create_bucket(Bucket=BUCKET)
        yield client


def sign_in(user, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, user)


def objects(store, prefix):
    found = store.list_objects_v2(Bucket=BUCKET, Prefix=prefix).get("Contents", [])
    return {one["Key"]: (one["ETag"], one["LastModified"]) for one in found}


def copied(store, prefix, folder):
    for key in objects(store, f"{prefix}/"):
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        store.download_file(BUCKET, key, folder / key)
    return folder / prefix


def test_export_build_verify_read_back_and_run_again(store, tmp_path, monkeypatch):
    rng, mirror = random.Random(1), tmp_path / "mirror"
    # 9.6 million characters, which as tokens of two bytes make a file of two parts.
    texts = {
        f"2023-06/000{number}/en_head": [
            base64.b64encode(rng.randbytes(24_000)).decode() for _ in range(100)
        ]
        for number in range(3)
    }
    made_up.write_corpus(mirror, texts)
    clouds.upload(
        lambda key, data: store.put_object(Bucket=BUCKET, Key=key, Body=data), mirror, "m"
    )
    expected = {row["doc_id"]: row["raw_content"] for row in plain.rows(mirror)}

    def export():
        return rp2_utils.export(EXPORT, source=f"s3://{BUCKET}/m", workers=2)

    def build():
        return rp2_utils.build(BUILD, source=EXPORT, tokenizer="bytes")

    def read_back():
        options = {"source": EXPORT, "split": "train", "cache_dir": str(tmp_path / "cache")}
        rows = rp2_utils.load_dataset(**options)
        assert {row["doc_id"]: row["raw_content"] for row in rows} == expected
        return {
            one["filename"]: Path(one["filename"]).stat().st_mtime_ns for one in rows.cache_files
        }

    assert export().rows_written == 300
    built, cached = build(), read_back()
    assert plain.exported(copied(store, "export", tmp_path)) == plain.rows(mirror)
    tokens = {
        row["doc_id"]: row["input_ids"] for row in builds.rows(copied(store, "build", tmp_path))
    }
    assert {name: bytes(ids[:-1]).decode() for name, ids in tokens.items()} == expected
    # The ETag of a multipart upload ends in its number of parts.
    assert objects(store, "build/")["build/train/00000.bin"][0].endswith('-2"')
    assert not store.list_multipart_uploads(Bucket=BUCKET).get("Uploads")
    assert not [key for key in objects(store, "") if "/claims/" in key]

    before = objects(store, "")
    time.sleep(1)  # a listing's times are in seconds
    assert (export().shards_reused, build(), read_back()) == (3, built, cached)
    assert objects(store, "") == before

    sign_in("reader", monkeypatch)
    assert rp2_utils.verify(EXPORT, workers=1).files_intact == 3
    assert rp2_utils.verify(BUILD, workers=1).ok
    with pytest.raises(rp2_utils.AccessError, match="s3:PutObject"):
        rp2_utils.export(f"s3://{BUCKET}/other", source=mirror)

    sign_in("keeper", monkeypatch)
    store.delete_object(Bucket=BUCKET, Key=min(objects(store, "export/data/")))
    assert not rp2_utils.verify(EXPORT, workers=1).ok
    assert export().shards_reused == 2
    assert rp2_utils.verify(EXPORT, workers=1).ok


def test_a_list_is_removed_from_a_pool_and_a_build_in_the_bucket(store, corpus, tmp_path):
    rows, clean = plain.rows(corpus), f"s3://{BUCKET}/clean"
    named = next(row for row in rows if row["quality_signals"]["is_duplicate"])
    kept = plain.rows(corpus, dedupe=True)
    left = [row for row in kept if row["raw_content"] != named["raw_content"]]
    (legal := tmp_path / "legal.txt").write_text(named["meta"]["url"])
    rp2_utils.export(EXPORT, source=corpus, dedupe=True)

    def export():
        return rp2_utils.export(clean, source=EXPORT, exclude=legal, workers=2)

    report = export()
    assert report.dropped == {"excluded_copy": len(kept) - len(left)} and len(left) < len(kept)
    assert plain.exported(copied(store, "clean", tmp_path)) == left
    before = objects(store, "")
    time.sleep(1)  # a listing's times are in seconds
    assert (export().shards_reused, objects(store, "")) == (report.shards, before)

    options = {"source": EXPORT, "exclude": legal, "tokenizer": "bytes", "partition": "all"}
    rp2_utils.build(BUILD, **options)
    assert sorted(builds.ids(copied(store, "build", tmp_path))) == sorted(plain.ids(left))
    (digests := tmp_path / "digests.txt").write_text(named["meta"]["digest"])
    assert rp2_utils.find(digests, source=EXPORT).documents
    for source in (clean, BUILD):
        found = rp2_utils.find(digests, source=source)
        assert (found.documents, found.entries_without_hits) == ([], 1)
