"""Megatron's own S3 reader, on a real S3 server, with the arguments that we print."""

import boto3
import numpy as np
import pytest

import rp2_utils
from tests.support import clouds, megatron


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seaweedfs")
    with clouds.seaweedfs(folder) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", url)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "keeper")
        # Megatron takes its client from boto3's default session, which keeps the first keys it saw.
        patch.setattr(boto3, "DEFAULT_SESSION", None)
        client = boto3.client("s3")
        client.create_bucket(Bucket=clouds.BUCKET)
        yield client


def test_megatron_reads_from_s3_the_samples_that_it_reads_from_a_disk(
    store, corpus, tmp_path, caplog
):
    options = {"source": corpus, "tokenizer": "bytes", "validation": 0.2, "file_size": "40kB"}
    for language in ("en", "it"):
        rp2_utils.build(tmp_path / language, languages=language, **options)
    rp2_utils.build(in_bucket := f"s3://{clouds.BUCKET}/en", languages="en", **options)

    def read(english, split):
        parts = {english: 3, tmp_path / "it": 1}
        text = rp2_utils.inspect(parts, trainer="megatron", split=split).arguments
        return [megatron.samples(one) for one in megatron.datasets(text, 400, 50) if one]

    for split, datasets in (("train", 2), ("validation", 1)):
        found = read(in_bucket, split)
        assert found == read(tmp_path / "en", split)
        assert len(found) == datasets and min(map(len, found)) >= 50
    assert "MiB" not in caplog.text


def test_a_part_that_megatron_would_fetch_over_and_over_is_warned_of(store, tmp_path, caplog):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(str(tmp_path / "large.bin"), np.uint16)
    for _ in range(257):
        builder.add_document(np.ones(1 << 19, np.uint16), [1 << 19])
    builder.finalize(str(tmp_path / "large.idx"))
    for name in ("large.bin", "large.idx"):
        store.upload_file(tmp_path / name, clouds.BUCKET, name)
    rp2_utils.inspect(tmp_path / "large", trainer="megatron")
    assert "MiB" not in caplog.text
    rp2_utils.inspect(f"s3://{clouds.BUCKET}/large", trainer="megatron")
    assert f"0.3 GB for s3://{clouds.BUCKET}/large. It fetches 256 MiB again" in caplog.text
