"""S3 and its look-alikes, through boto3 with its own retries off."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import IO, Any

import boto3
import botocore
import urllib3
from botocore import exceptions
from botocore.config import Config
from botocore.parsers import ResponseParserError

from rp2_utils.errors import AccessError, UsageError
from rp2_utils.transfer import clients
from rp2_utils.transfer.replies import body_of, broken, refusal
from rp2_utils.transfer.retry import Transient, without_secrets
from rp2_utils.transfer.source import Body, Bucket, Page, Version

_CONNECTION_ERRORS = (
    exceptions.HTTPClientError,
    exceptions.ConnectionError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
    ResponseParserError,
    urllib3.exceptions.HTTPError,
)
# S3 sends these with status 400.
_STATUS_BY_CODE = {
    "RequestTimeout": 408,
    "BadDigest": 500,
    "ExpiredToken": 403,
    "InvalidToken": 403,
}


@dataclass(frozen=True)
class S3Bucket(Bucket):
    @contextmanager
    def _calling(self, what: str) -> Iterator[Any]:
        try:
            key = ("s3", self.anonymous, self.timeout, clients.environment("AWS_"))
            yield clients.client(key, self._connect)
        except exceptions.ClientError as error:
            raise self._refusal(what, error.response) from None
        except _CONNECTION_ERRORS as error:
            raise broken(what, error) from None
        except exceptions.BotoCoreError as error:
            raise AccessError(
                f"{what}: {without_secrets(error)}. Check the AWS settings for {self.label}. "
                "For a public bucket, pass anonymous=True (--anonymous)."
            ) from None

    def _connect(self) -> Any:
        core = botocore.session.get_session()
        # One throttled reply from the instance's metadata service must not mean "no credentials".
        if core.get_config_variable("metadata_service_num_attempts") == 1:
            core.set_config_variable("metadata_service_num_attempts", 5)
        if not self.anonymous and core.get_credentials() is None:
            raise exceptions.NoCredentialsError
        config = Config(
            retries={"total_max_attempts": 1},
            connect_timeout=self.timeout,
            read_timeout=self.timeout,
            max_pool_connections=clients.POOL_SIZE,
            signature_version=botocore.UNSIGNED if self.anonymous else None,
        )
        return boto3.Session(botocore_session=core).client("s3", config=config)

    def _refusal(self, what: str, reply: dict[str, Any]) -> Exception:
        error, meta = reply.get("Error", {}), reply["ResponseMetadata"]
        code = error.get("Code", "")
        if code == "NoSuchBucket":
            return UsageError(
                f"{self.label}: there is no such bucket. Check the name and endpoint."
            )
        status = _STATUS_BY_CODE.get(code, meta["HTTPStatusCode"])
        reason = f"{code} ({error.get('Message', '')}) from {self.label}"
        return refusal(what, status, reason, meta.get("HTTPHeaders", {}))

    @contextmanager
    def open(self, path: str, offset: int, version: Version | None) -> Iterator[Body]:
        request = {"Bucket": self.bucket, "Key": self.prefix + path}
        if offset:
            request["Range"] = f"bytes={offset}-"
            if version and version.is_strong:
                request["IfMatch"] = version.etag
        with self._calling(path) as s3:
            reply = s3.get_object(**request)
            meta = reply["ResponseMetadata"]
            with closing(reply["Body"]) as body:
                # StreamingBody has only a read that blocks until it is full, which hides a drip.
                raw = body._raw_stream
                yield body_of(meta["HTTPStatusCode"], meta["HTTPHeaders"], raw, self.timeout)

    def _page(self, prefix: str, token: str | None) -> Page:
        more = {"ContinuationToken": token} if token else {}
        with self._calling(self.label) as s3:
            reply = s3.list_objects_v2(Bucket=self.bucket, Prefix=prefix, **more)
        if "IsTruncated" not in reply:
            raise Transient("the reply is not a listing")
        keys = [(entry["Key"], entry["Size"]) for entry in reply.get("Contents", [])]
        return keys, reply["NextContinuationToken"] if reply["IsTruncated"] else None

    def _upload(self, key: str, file: IO[bytes]) -> None:
        with self._calling(key) as s3:
            s3.put_object(Bucket=self.bucket, Key=key, Body=file)

    def _remove(self, key: str) -> None:
        with self._calling(key) as s3:
            s3.delete_object(Bucket=self.bucket, Key=key)
