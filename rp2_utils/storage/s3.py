"""S3 and its look-alikes, through boto3 with its own retries off."""

import io
import math
from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import boto3
import botocore
import urllib3
from botocore import exceptions
from botocore.config import Config
from botocore.parsers import ResponseParserError

from rp2_utils.errors import AccessError, Rp2Error, StorageError, UsageError, without_secrets
from rp2_utils.storage import clients
from rp2_utils.storage.http import body_of, broken, byte_range, refusal
from rp2_utils.storage.pace import paced
from rp2_utils.storage.retry import Transient
from rp2_utils.storage.source import PART_BYTES, Body, Bucket, Page, Retried, Version

_CONNECTION_ERRORS = (
    exceptions.HTTPClientError,
    exceptions.ConnectionError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
    ResponseParserError,
    urllib3.exceptions.HTTPError,
)
# Error codes whose HTTP status misleads, and the status to treat them as. S3 sends the first five
# with status 400.
_STATUS_BY_CODE = {
    "RequestTimeout": 408,
    "BadDigest": 500,
    "ExpiredToken": 403,
    "InvalidToken": 403,
    "TokenRefreshRequired": 403,
    # From STS, while a role's credentials are being fetched.
    "Throttling": 429,
    "ThrottlingException": 429,
    "RequestLimitExceeded": 429,
    "IDPCommunicationError": 500,
    # The end of an upload in parts can fail after status 200 has been sent.
    "AccessDenied": 403,
    "InternalError": 500,
    "SlowDown": 503,
}
_UPLOADS = ("PutObject", "CreateMultipartUpload", "UploadPart", "CompleteMultipartUpload")
_NO_REQUESTER_PAYS = "Requester-pays buckets are not supported."
_NEEDS_BY_OPERATION = {
    "GetObject": "Reading needs s3:GetObject. Without s3:ListBucket, S3 also denies a file that is "
    f"merely absent. {_NO_REQUESTER_PAYS}",
    "ListObjectsV2": "Listing needs s3:ListBucket. For a source, a `listing` of the shards avoids "
    f"it. {_NO_REQUESTER_PAYS}",
    "DeleteObject": "Deleting needs s3:DeleteObject.",
    **dict.fromkeys(
        _UPLOADS,
        "Writing needs s3:PutObject, and under a KMS key also kms:GenerateDataKey and kms:Decrypt.",
    ),
}
# What stores answer to the checksums that boto3 has added to uploads since version 1.36.
_CHECKSUM_REFUSALS = (
    "InvalidArgument",
    "InvalidRequest",
    "MissingContentLength",
    "NotImplemented",
    "SignatureDoesNotMatch",
    "XAmzContentSHA256Mismatch",
)
_CHECKSUM_CURE = (
    "The store may not take boto3's checksums: set AWS_REQUEST_CHECKSUM_CALCULATION=when_required"
)
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
# How many times in a row the credentials are looked up again because a token has expired.
_MOST_RENEWALS = 2
_MOST_PARTS = 10_000


@dataclass
class _Connection:
    s3: Any
    credentials: Any
    renewals: int = 0

    def keys(self) -> Any:
        return self.credentials and self.credentials.get_frozen_credentials()


@dataclass(frozen=True)
class S3Bucket(Bucket):
    @contextmanager
    def _calling(self, what: str) -> Iterator[Any]:
        """Yield the client, and turn its errors into ours. A denial renews the credentials."""
        key = ("s3", self.anonymous, self.timeout, clients.environment("AWS_"))
        try:
            connection = clients.client(key, self._connect)
            try:
                yield connection.s3
            except exceptions.ClientError as error:
                refused = self._refusal(what, error)
                code = error.response.get("Error", {}).get("Code", "")
                # A job without the right to delete is denied once for each file, and goes on.
                # Looking the credentials up each time would not help.
                is_routine = (error.operation_name, code) == ("DeleteObject", "AccessDenied")
                if isinstance(refused, AccessError) and not (self.anonymous or is_routine):
                    self._renew(key, connection, code)
                raise refused from None
            connection.renewals = 0
        except exceptions.ClientError as error:
            raise self._refusal(what, error) from None
        except _CONNECTION_ERRORS as error:
            raise broken(what, error) from None
        except exceptions.BotoCoreError as error:
            raise AccessError(
                f"{what}: {without_secrets(error)}. Check the AWS settings for {self.label}. "
                "For a public bucket, pass anonymous=True (--anonymous)."
            ) from None

    def _renew(self, key: Hashable, old: _Connection, code: str) -> None:
        """Look the credentials up again, and raise Transient if another try could succeed."""
        new = self._connect()
        clients.replace_client(key, new)
        if code in _EXPIRED and old.renewals < _MOST_RENEWALS:
            new.renewals = old.renewals + 1
            raise Transient(f"{code}, so the credentials were looked up again")
        # A role gives new keys at each lookup, so changed keys earn only one more try.
        if not old.renewals and new.keys() != old.keys():
            new.renewals = 1
            raise Transient(f"{code}, and the credentials have changed since")

    def _connect(self) -> _Connection:
        core = botocore.session.get_session()
        # One throttled reply from the instance's metadata service must not mean "no credentials".
        if core.get_config_variable("metadata_service_num_attempts") == 1:
            core.set_config_variable("metadata_service_num_attempts", 5)
        credentials = None if self.anonymous else core.get_credentials()
        if not self.anonymous and credentials is None:
            raise exceptions.NoCredentialsError
        config = Config(
            retries={"total_max_attempts": 1},
            connect_timeout=self.timeout,
            read_timeout=self.timeout,
            max_pool_connections=clients.POOL_SIZE,
            signature_version=botocore.UNSIGNED if self.anonymous else None,
        )
        s3 = boto3.Session(botocore_session=core).client("s3", config=config)
        # botocore has no setting for this. The dict is shared by its direct and proxied pools.
        pools = s3._endpoint.http_session._pool_classes_by_scheme
        pools.update(paced(pools))
        return _Connection(s3, credentials)

    def _refusal(self, what: str, failure: Any) -> Exception:
        reply, operation = failure.response, failure.operation_name
        error, meta = reply.get("Error", {}), reply["ResponseMetadata"]
        code = error.get("Code", "")
        if code == "NoSuchBucket":
            return UsageError(
                f"{self.label}: there is no such bucket. Check the name and endpoint."
            )
        status = _STATUS_BY_CODE.get(code, meta["HTTPStatusCode"])
        reason = f"{code} ({error.get('Message', '')}) from {self.label}"
        if operation in _UPLOADS and code in _CHECKSUM_REFUSALS:
            kind = AccessError if status == 403 else StorageError
            return kind(
                f"{what}: HTTP {status} {reason}. {_CHECKSUM_CURE}, and run again. If that is "
                "set, check the credentials and the endpoint."
            )
        if operation in _UPLOADS and code == "BadDigest":  # tried again: it may be the network
            reason += f". {_CHECKSUM_CURE}"
        needs = _NEEDS_BY_OPERATION.get(operation, "") if code == "AccessDenied" else ""
        return refusal(what, status, reason, meta.get("HTTPHeaders", {}), needs)

    @contextmanager
    def open(
        self, path: str, offset: int, version: Version | None, stop: int | None = None
    ) -> Iterator[Body]:
        request = {"Bucket": self.bucket, "Key": self.prefix + path}
        if offset or stop:
            request["Range"] = byte_range(offset, stop)
            if version and version.is_strong:
                request["IfMatch"] = version.etag
        with self._calling(path) as s3:
            reply = s3.get_object(**request)
            meta = reply["ResponseMetadata"]
            with closing(reply["Body"]) as body:
                # StreamingBody.read would lose the bytes before a fault, in filling its buffer.
                yield body_of(meta["HTTPStatusCode"], meta["HTTPHeaders"], body._raw_stream)

    def _page(self, prefix: str, token: str | None) -> Page:
        more = {"ContinuationToken": token} if token else {}
        with self._calling(self.label) as s3:
            reply = s3.list_objects_v2(Bucket=self.bucket, Prefix=prefix, **more)
        if "IsTruncated" not in reply:
            raise Transient("the reply is not a listing")
        keys = [(one["Key"], one["Size"], one.get("ETag", "")) for one in reply.get("Contents", [])]
        return keys, reply["NextContinuationToken"] if reply["IsTruncated"] else None

    def _upload(self, key: str, file: IO[bytes]) -> None:
        with self._calling(key) as s3:
            s3.put_object(Bucket=self.bucket, Key=key, Body=file)

    def _upload_in_parts(self, key: str, file: IO[bytes], size: int, retried: Retried) -> None:
        # boto3's own uploader starts the whole file again when one part fails.
        request = {"Bucket": self.bucket, "Key": key}
        checksum = {}
        part_bytes = max(PART_BYTES, math.ceil(size / _MOST_PARTS))

        def begin() -> Any:
            with self._calling(key) as s3:
                # The checksum that boto3 will add to each part has to be announced.
                if getattr(s3.meta.config, "request_checksum_calculation", "") == "when_supported":
                    checksum["ChecksumAlgorithm"] = "CRC32"
                return s3.create_multipart_upload(**request, **checksum)

        def send(number: int) -> dict[str, Any]:
            file.seek((number - 1) * part_bytes)
            body = io.BytesIO(file.read(part_bytes))
            with self._calling(key) as s3:
                reply = s3.upload_part(**request, **checksum, PartNumber=number, Body=body)
            names = ("ETag", "ChecksumCRC32") if checksum else ("ETag",)
            return {"PartNumber": number} | {name: reply[name] for name in names if name in reply}

        def complete() -> None:
            with self._calling(key) as s3:
                s3.complete_multipart_upload(**request, MultipartUpload={"Parts": parts})

        request["UploadId"] = retried(begin)["UploadId"]
        try:
            parts = [retried(partial(send, n + 1)) for n in range(math.ceil(size / part_bytes))]
            retried(complete)
        except BaseException:
            # Parts that are left behind are charged for, and no listing shows them.
            with suppress(Rp2Error, Transient), self._calling(key) as s3:
                s3.abort_multipart_upload(**request)
            raise

    def _remove(self, key: str) -> None:
        with self._calling(key) as s3:
            s3.delete_object(Bucket=self.bucket, Key=key)
