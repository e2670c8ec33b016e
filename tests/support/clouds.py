"""moto, the GCS emulator, and a stand-in for Google's metadata server."""

import json
from contextlib import contextmanager

import requests

from tests.support import plain
from tests.support.running import BIN, free_port, listening, started, wait_until
from tests.support.server import Reply, Server

BUCKET = "corpus"


@contextmanager
def _service(words):
    port = free_port()
    with started([*words, port]):
        wait_until(lambda: listening(port))
        yield f"127.0.0.1:{port}"


@contextmanager
def s3():
    import boto3

    with _service([BIN / "moto_server", "-H", "127.0.0.1", "-p"]) as address:
        client = boto3.client("s3", endpoint_url=f"http://{address}")
        client.create_bucket(Bucket=BUCKET)
        yield address, lambda key, data: client.put_object(Bucket=BUCKET, Key=key, Body=data)


@contextmanager
def seaweedfs(folder):
    """A real S3 server. The user "keeper" may do all, and "reader" may only read and list."""
    actions = {"keeper": ["Admin", "Read", "Write", "List"], "reader": ["Read", "List"]}
    users = [
        {"name": name, "credentials": [{"accessKey": name, "secretKey": name}], "actions": allowed}
        for name, allowed in actions.items()
    ]
    (folder / "keys.json").write_text(json.dumps({"identities": users}))
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    words = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-master.telemetry=false"]
    words += ["-s3", "-s3.config=keys.json", "-s3.port.iceberg=0"]
    words += ["-master.volumeSizeLimitMB=256", "-volume.max=50"]
    words += [f"-{name}={port}" for name, port in ports.items()]
    with (folder / "log").open("w") as log, started(words, cwd=folder, stderr=log) as server:
        wait_until(lambda: listening(ports["s3.port"]) or server.poll() is not None)
        assert server.poll() is None, (folder / "log").read_text()
        yield f"http://127.0.0.1:{ports['s3.port']}"


@contextmanager
def gcs():
    words = [BIN / "gcp-storage-emulator", "start", "-H", "127.0.0.1", "--in-memory"]
    with _service([*words, "--default-bucket", BUCKET, "--port"]) as address:

        def put(key, data):
            url = f"http://{address}/upload/storage/v1/b/{BUCKET}/o"
            how = {"uploadType": "media", "name": key}
            kind = {"Content-Type": "application/octet-stream"}
            requests.post(url, data, params=how, headers=kind).raise_for_status()

        yield address, put


def upload(put, root, prefix):
    for name, data in plain.files(root).items():
        put(f"{prefix}/{name}", data)


class Metadata(Server):
    def answer(self, method, target, asked, sent):
        headers = {"metadata-flavor": "Google", "content-type": "application/json"}
        if "/token" in target:
            body = {"access_token": "token-for-testing", "expires_in": 3600}
        elif "service-accounts" in target:
            # Not an address: given one, google-auth would ask Google about it.
            body = {"email": "stand-in", "scopes": []}
        elif "universe" in target:
            body = "googleapis.com"
        else:
            body = "a-project"
        return Reply(200, headers, json.dumps(body).encode())
