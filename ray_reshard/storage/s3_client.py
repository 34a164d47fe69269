"""Requests to S3 through s3fs, what their failures mean, and the settings that workers inherit."""

import base64
import hashlib
import io
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from types import SimpleNamespace
from typing import Any, TypeVar

import botocore.exceptions
import botocore.handlers
import botocore.parsers
import botocore.session
import s3fs
from aiohttp import ClientError as HttpError
from botocore.retries import standard

from ray_reshard.core.errors import StorageError
from ray_reshard.storage.attempt import on_loop, sending
from ray_reshard.storage.objects import (
    NO_BUCKET,
    ErrorAnswer,
    RefusedError,
    bucket_and_key,
    connection_failed,
    shared_client,
)
from ray_reshard.storage.retries import Retrier

R = TypeVar("R")

_CONFIG = {
    "max_pool_connections": 256,
    "read_timeout": 120,
    "retries": {"total_max_attempts": 1},
    # We make our own checksums, and these would cost as much as the upload.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
    "s3": {"payload_signing_enabled": False},
}
_SLOW = ("complete_multipart_upload", "upload_part_copy")
_CHECKSUM_DEMANDS = ("InvalidRequest", "MissingContentMD5")

CHECK_ACCESS = "Check the AWS credentials, profile and endpoint, and the bucket's policy."

_CUT = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.IncompleteReadError,
    botocore.parsers.ResponseParserError,
    HttpError,
    ConnectionError,
    TimeoutError,
)
FAILURES = (OSError, botocore.exceptions.BotoCoreError, *_CUT)

# Beside those that botocore's standard mode retries.
_TRANSIENT_CODES = {
    *("BadDigest", "IncompleteBody", "XAmzContentSHA256Mismatch", "InternalError"),
    *("ConditionalRequestConflict", "OperationAborted", "KMS.ThrottlingException"),
}
_ADVICE: dict[str | int, str] = {
    "NoSuchBucket": NO_BUCKET,
    "ExpiredToken": "Renew the AWS credentials, and run the same command again to resume.",
    "RequestTimeTooSkewed": "Set this machine's clock.",
    "InvalidObjectState": "Restore the object from its archive first.",
    301: "Set AWS_DEFAULT_REGION to the bucket's region.",
    403: CHECK_ACCESS,
    404: "Check the bucket and the path.",
    507: "It is full.",
}
_CHECK_KEY = (
    "Check that the bucket's KMS key is enabled, and that its policy allows these credentials "
    "kms:Decrypt and kms:GenerateDataKey."
)

_VARIANTS = ("use_fips_endpoint", "use_dualstack_endpoint")


class _Connection:
    def __init__(self, options: Mapping[str, Any]) -> None:
        config = _CONFIG | options.get("config_kwargs", {})
        settings = {**options, "config_kwargs": config, "use_listings_cache": False}
        try:
            self.fs = s3fs.S3FileSystem(**settings, skip_instance_cache=True)
            self.fs.connect()
        except (TypeError, ValueError, botocore.exceptions.BotoCoreError) as error:
            raise StorageError(f"Cannot set up S3: {error}. {CHECK_ACCESS}") from None
        self.fs.retries = 1
        # Waiting for "100 Continue" would add a round trip to every part.
        self.fs.s3.meta.events.unregister("before-call.s3", botocore.handlers.add_expect_header)
        self.demanding_checksums: set[str] = set()


class S3Client:
    """Makes requests of S3, with retries and with errors that say what to do."""

    def __init__(self, options: Mapping[str, Any], retrier: Retrier) -> None:
        self._options, self._retrier = options, retrier
        self._connection = shared_client(_Connection, options, "AWS_")
        self.meta = self._connection.fs.s3.meta

    def call(self, method: str, url: str, **arguments: Any) -> Any:
        """Call a method of S3's API on the object at a URL."""
        return self.run(url, lambda: self.request(method, url, **arguments), slow=method in _SLOW)

    def upload(self, method: str, url: str, data: memoryview, **arguments: Any) -> Any:
        """Send bytes, with a checksum once the bucket demands one, as under Object Lock."""
        bucket, demanding = bucket_and_key(url)[0], self._connection.demanding_checksums

        def send(**more: str) -> Any:
            return self.run(
                url, lambda: self.request(method, url, Body=_Body(data), **arguments, **more)
            )

        if bucket not in demanding:
            try:
                return send()
            except RefusedError as error:
                if error.code not in _CHECKSUM_DEMANDS:
                    raise
        digest = hashlib.md5(data, usedforsecurity=False).digest()
        answer = send(ContentMD5=base64.b64encode(digest).decode())
        demanding.add(bucket)
        return answer

    async def request(self, method: str, url: str, **arguments: Any) -> Any:
        bucket, key = bucket_and_key(url)
        return await self._connection.fs._call_s3(method, Bucket=bucket, Key=key, **arguments)

    def run(self, url: str, request: Callable[[], Awaitable[R]], *, slow: bool = False) -> R:
        async def attempt() -> R:
            try:
                return await request()
            except FAILURES as error:
                raise explained(error, url, self._options) from None

        return self._retrier.run(url, lambda: on_loop(attempt()), slow=slow)


class _Body:
    """Part of a task's buffer, sent with no copy.

    botocore takes a file but no memoryview. aiohttp would read a file in small chunks through a
    thread, but sends what an asynchronous iterator yields as it is.
    """

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def __len__(self) -> int:
        return len(self._data)

    def __aiter__(self) -> AsyncIterator[memoryview | bytes]:
        return sending(self._data)

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        chunk = self._data[self._position :][: None if size < 0 else size]
        self._position += len(chunk)
        return bytes(chunk)


def explained(error: BaseException, url: str, options: Mapping[str, Any]) -> StorageError:
    cause = error.__cause__ if isinstance(error, OSError) and error.__cause__ else error
    if isinstance(cause, botocore.exceptions.ClientError):
        said = cause.response.get("Error", {})
        status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        code, message = said.get("Code") or "", said.get("Message") or ""
        advice = _ADVICE.get(code) or _ADVICE.get(status, "")
        if code.startswith("KMS.") or "kms:" in message or "KMS" in message:
            advice = _CHECK_KEY
        answer = ErrorAnswer("S3", url, status, "" if code.isdigit() else code, message)
        transient = code in _TRANSIENT_CODES or _botocore_retries(cause.response, status)
        return answer.error(options, advice, transient=transient)
    if isinstance(cause, _CUT) or isinstance(error, _CUT):
        return connection_failed("S3", url, cause)
    return RefusedError(f"Cannot reach {url} ({type(cause).__name__}). {CHECK_ACCESS}")


def _botocore_retries(response: Mapping[str, Any], status: int) -> bool:
    http = SimpleNamespace(status_code=status)
    context = standard.RetryContext(1, parsed_response=response, http_response=http)
    checkers = (standard.TransientRetryableChecker(), standard.ThrottledRetryableChecker())
    return any(checker.is_retryable(context) for checker in checkers)


def settings_to_inherit(options: Mapping[str, Any], meta: Any) -> dict[str, Any]:
    """Return the endpoint and the fixed keys that the driver's variables or profile give."""
    session = botocore.session.Session(profile=options.get("profile"))
    inherited: dict[str, Any] = {"region": meta.region_name}
    # botocore derives such an endpoint itself, and refuses to be given one as well.
    given = options.get("config_kwargs", {})
    config = {
        name: True for name in _VARIANTS if given.get(name, session.get_config_variable(name))
    }
    hosts = ("s3", f"s3.{meta.region_name}")
    usual = {f"https://{host}.amazonaws.com{china}" for host in hosts for china in ("", ".cn")}
    if not config and meta.endpoint_url not in usual:
        inherited["endpoint"] = meta.endpoint_url
    inherited["config"] = config | {"s3": meta.config.s3}
    profile = session.get_scoped_config()
    variables = {name.lower(): value for name, value in os.environ.items()}
    for keys in (profile,) if options.get("profile") else (variables, profile):
        if keys.get("aws_access_key_id") and not keys.get("role_arn"):
            inherited["keys"] = {
                "key": keys["aws_access_key_id"],
                "secret": keys.get("aws_secret_access_key"),
                "token": keys.get("aws_session_token"),
            }
            break
    return inherited


def on_worker(options: Mapping[str, Any], inherited: Mapping[str, Any]) -> dict[str, Any]:
    """Return a worker's options for S3.

    Storage options come first, then the node's own variables, then the driver's settings.
    """
    options, client = dict(options), dict(options.get("client_kwargs", {}))

    def node_sets(*variables: str) -> bool:
        return "profile" not in options and any(map(os.environ.get, variables))

    if not node_sets("AWS_DEFAULT_REGION"):
        client.setdefault("region_name", inherited["region"])
    if not node_sets("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        options["config_kwargs"] = inherited["config"] | options.get("config_kwargs", {})
        if "endpoint" in inherited and "endpoint_url" not in options:
            client.setdefault("endpoint_url", inherited["endpoint"])
    given = "key" in options or options.get("anon") or node_sets("AWS_ACCESS_KEY_ID")
    if "keys" in inherited and not given:
        options |= {**inherited["keys"], "profile": None}
    return options | {"client_kwargs": client}
