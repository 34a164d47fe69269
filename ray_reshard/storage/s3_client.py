"""One s3fs file system per set of options and process, and what its failures mean."""

import json
import os
import threading
from collections.abc import Awaitable, Callable, Mapping
from functools import cache
from typing import Any, TypeVar

import botocore.exceptions
import botocore.parsers
import botocore.session
import s3fs
from aiohttp import ClientError as HttpError
from fsspec.asyn import sync

from ray_reshard.core.errors import StorageError, TransientStorageError
from ray_reshard.storage.retries import with_retries

R = TypeVar("R")

_CONFIG = {
    "max_pool_connections": 64,
    "read_timeout": 120,
    "retries": {"total_max_attempts": 1},
    # We make our own checksums, and these would cost as much as the upload.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
    "s3": {"payload_signing_enabled": False},
}
_TRANSIENT_CODES = {"SlowDown", "RequestTimeout", "IncompleteBody", "ConditionalRequestConflict"}
_TRANSIENT_ERRORS = (
    botocore.exceptions.ConnectionError,
    botocore.exceptions.HTTPClientError,
    botocore.exceptions.IncompleteReadError,
    botocore.parsers.ResponseParserError,
    HttpError,
    ConnectionError,
    TimeoutError,
)
_CHECK_ACCESS = "Check the AWS credentials, profile and endpoint, and the bucket's policy."

_opening = threading.Lock()


class RefusedError(StorageError):
    """S3 answered with an error that will not pass."""

    def __init__(self, message: str, code: str = "", status: int = 0) -> None:
        super().__init__(message)
        self.code, self.status = code, status


class Client:
    def __init__(self, options: Mapping[str, Any]) -> None:
        config = _CONFIG | options.get("config_kwargs", {})
        settings = {**options, "config_kwargs": config, "use_listings_cache": False}
        try:
            self._fs = s3fs.S3FileSystem(**settings, skip_instance_cache=True)
            self._fs.connect()
        except (TypeError, ValueError, botocore.exceptions.BotoCoreError) as error:
            raise StorageError(f"Cannot set up S3: {error}. {_CHECK_ACCESS}") from None
        self._fs.retries = 1

    def call(self, method: str, url: str, **arguments: Any) -> Any:
        """Call a method of S3's API on the object at a URL."""
        return self.run(url, lambda: self.request(method, url, **arguments))

    async def request(self, method: str, url: str, **arguments: Any) -> Any:
        bucket, _, key = url.removeprefix("s3://").partition("/")
        if hasattr(arguments.get("Body"), "seek"):
            arguments["Body"].seek(0)
        return await self._fs._call_s3(method, Bucket=bucket, Key=key, **arguments)

    def run(self, url: str, request: Callable[[], Awaitable[R]]) -> R:
        def attempt() -> R:
            try:
                result: R = sync(self._fs.loop, request)
            except (OSError, botocore.exceptions.BotoCoreError, *_TRANSIENT_ERRORS) as error:
                raise _explained(error, url) from None
            return result

        return with_retries(attempt)


def client_for(options: Mapping[str, Any]) -> Client:
    with _opening:
        return _client(json.dumps(options, sort_keys=True), _environment(), os.getpid())


@cache
def _client(options: str, environment: tuple[tuple[str, str], ...], process: int) -> Client:
    return Client(json.loads(options))


def _environment() -> tuple[tuple[str, str], ...]:
    return tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))


def for_workers(options: Mapping[str, Any]) -> dict[str, Any]:
    """Add the endpoint and the fixed keys that the driver's variables or profile give.

    Workers have their node's environment. Where the driver uses a role, they use their own.
    """
    profile = options.get("profile")
    settings = botocore.session.Session(profile=profile).get_scoped_config()
    variables = {} if profile else os.environ
    found: dict[str, Any] = {}
    for keys in ({name.lower(): value for name, value in variables.items()}, settings):
        if not found and keys.get("aws_access_key_id") and not settings.get("role_arn"):
            found = {
                "key": keys["aws_access_key_id"],
                "secret": keys.get("aws_secret_access_key"),
                "token": keys.get("aws_session_token"),
                "profile": None,
            }
    meta = client_for(options)._fs.s3.meta
    client_kwargs = {"region_name": meta.region_name, **options.get("client_kwargs", {})}
    if not meta.endpoint_url.endswith(".amazonaws.com"):
        client_kwargs["endpoint_url"] = meta.endpoint_url
    given = {name: value for name, value in options.items() if name != "endpoint_url"}
    keeps_keys = "key" in options or options.get("anon")
    return {**given, **({} if keeps_keys else found), "client_kwargs": client_kwargs}


def _explained(error: BaseException, url: str) -> StorageError:
    """Say what failed without the library's text, which may quote the endpoint or a key."""
    cause = error.__cause__ if isinstance(error, OSError) and error.__cause__ else error
    if isinstance(cause, botocore.exceptions.ClientError):
        code = cause.response.get("Error", {}).get("Code", "")
        status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        message = f"S3 answered {status} {code} for {url}."
        if code in _TRANSIENT_CODES or status in (408, 429, 500, 502, 503, 504):
            return TransientStorageError(message)
        advice = {403: _CHECK_ACCESS, 404: "Check the bucket and the path.", 507: "It is full."}
        return RefusedError(f"{message} {advice.get(status, '')}".strip(), code, status)
    kind = type(cause).__name__
    if isinstance(cause, _TRANSIENT_ERRORS) or isinstance(error, _TRANSIENT_ERRORS):
        return TransientStorageError(f"The connection to S3 failed for {url} ({kind}).")
    return RefusedError(f"Cannot reach {url} ({kind}). {_CHECK_ACCESS}")
