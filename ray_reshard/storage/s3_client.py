"""One s3fs file system per set of options and process, and what its failures mean."""

import json
import os
import threading
from collections.abc import Awaitable, Callable, Mapping
from functools import cache
from typing import Any, TypeVar

import botocore.exceptions
import botocore.handlers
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
        self.meta = self._fs.s3.meta
        # Waiting for "100 Continue" would add a round trip to every part.
        self.meta.events.unregister("before-call.s3", botocore.handlers.add_expect_header)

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


def settings_to_inherit(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the endpoint and the fixed keys that the driver's variables or profile give."""
    meta = client_for(options).meta
    inherited: dict[str, Any] = {"region": meta.region_name}
    if not meta.endpoint_url.endswith(".amazonaws.com"):
        inherited["endpoint"] = meta.endpoint_url
    profile = botocore.session.Session(profile=options.get("profile")).get_scoped_config()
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
    """Storage options come first, then the node's own variables, then the driver's settings."""
    options, client = dict(options), dict(options.get("client_kwargs", {}))

    def node_sets(*variables: str) -> bool:
        return "profile" not in options and any(map(os.environ.get, variables))

    if not node_sets("AWS_DEFAULT_REGION"):
        client.setdefault("region_name", inherited["region"])
    given = "endpoint_url" in options or node_sets("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")
    if "endpoint" in inherited and not given:
        client.setdefault("endpoint_url", inherited["endpoint"])
    given = "key" in options or options.get("anon") or node_sets("AWS_ACCESS_KEY_ID")
    if "keys" in inherited and not given:
        options |= {**inherited["keys"], "profile": None}
    return options | {"client_kwargs": client}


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
