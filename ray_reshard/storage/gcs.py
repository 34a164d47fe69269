"""Google Cloud Storage: reads pinned to a generation, and files composed of their parts."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import quote

import aiohttp

from ray_reshard.core.errors import StorageError, UsageError
from ray_reshard.storage.attempt import on_loop, receive, sending
from ray_reshard.storage.objects import (
    NO_BUCKET,
    ErrorAnswer,
    ObjectStore,
    RefusedError,
    SmallObject,
    bucket_and_key,
    connection_failed,
    require_whole,
    shared_client,
)
from ray_reshard.storage.retries import Retrier
from ray_reshard.storage.store import Listing, StoredFile

try:
    from gcsfs.core import GCSFileSystem
    from gcsfs.retry import HttpError
    from google.auth.exceptions import GoogleAuthError, TransportError
except ImportError:
    raise UsageError("gs:// URLs need gcsfs: pip install 'ray-reshard[gcs]'.") from None

R = TypeVar("R")

SERVICE = "Google Cloud Storage"

_CHECK_ACCESS = "Check the Google credentials, and their roles on the bucket."
_ADVICE = {401: _CHECK_ACCESS, 403: _CHECK_ACCESS, 404: "Check the bucket and the path."}

_CHUNK = 256 << 10
_MOST_COMPOSED = 32
_BYTES = "application/octet-stream"


def _connect(options: Mapping[str, Any]) -> Any:
    try:
        return GCSFileSystem(**options, skip_instance_cache=True)
    except (GoogleAuthError, HttpError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise StorageError(
            f"Cannot set up {SERVICE} ({type(error).__name__}). {_CHECK_ACCESS}"
        ) from None


async def as_json(response: aiohttp.ClientResponse) -> Any:
    """With the time of the answer as `date`."""
    return json.loads(await response.read() or "{}") | {"date": response.headers.get("Date")}


class GcsClient:
    """Makes requests of the JSON API, with the credentials and session of gcsfs.

    The methods of gcsfs itself take `[` and `#` in a name as patterns, and retry on their own.
    """

    def __init__(self, options: Mapping[str, Any], retrier: Retrier) -> None:
        self._options, self._retrier = options, retrier
        self._fs = shared_client(_connect, options, "GOOGLE_", "STORAGE_EMULATOR_")

    def call(
        self,
        url: str,
        method: str,
        path: str,
        read: Callable[[aiohttp.ClientResponse], Awaitable[R]],
        *,
        body: memoryview | None = None,
        headers: Mapping[str, str] | None = None,
        slow: bool = False,
        **query: str | None,
    ) -> R:
        """Make one request, with retries.

        `url` is what messages name, and `read` takes in an answer that is no error.
        """
        fs, length = self._fs, {} if body is None else {"Content-Length": str(len(body))}

        async def attempt() -> R:
            try:
                async with (await fs._set_session()).request(
                    method,
                    f"{fs._location}/{path}",
                    params=fs._get_params(query),
                    headers=self._signed(url, {**(headers or {}), **length}),
                    data=None if body is None else sending(body),
                    timeout=aiohttp.ClientTimeout(sock_read=120),
                ) as response:
                    if response.status >= 400:
                        raise self._refusal(url, response.status, await response.read())
                    return await read(response)
            except (aiohttp.ClientError, OSError, json.JSONDecodeError) as error:
                raise connection_failed(SERVICE, url, error) from None

        return self._retrier.run(url, lambda: on_loop(attempt()), slow=slow)

    def _signed(self, url: str, headers: Mapping[str, str]) -> Any:
        try:
            return self._fs._get_headers(headers)
        except TransportError as error:
            raise connection_failed(SERVICE, url, error) from None
        except Exception:  # What a token that cannot be renewed raises depends on gcsfs's release.
            raise RefusedError(f"Cannot sign in for {url}. {_CHECK_ACCESS}") from None

    def _refusal(self, url: str, status: int, body: bytes) -> StorageError:
        message = body.decode(errors="replace")
        with suppress(ValueError, KeyError, TypeError):
            message = str(json.loads(body)["error"]["message"])
        answer = ErrorAnswer(SERVICE, url, status, "", message)
        return answer.error(self._options, _ADVICE.get(status, ""), transient=False)


def _objects(url: str) -> str:
    return f"storage/v1/b/{quote(bucket_and_key(url)[0], safe='')}/o"


def _object(url: str) -> str:
    return f"{_objects(url)}/{quote(bucket_and_key(url)[1], safe='')}"


class GcsStore(ObjectStore):
    """The store behind `gs://`."""

    service = SERVICE

    @cached_property
    def client(self) -> GcsClient:
        return GcsClient(self.options, self.retrier)

    def listing(self, url: str) -> Listing:
        prefix, listing, token = bucket_and_key(f"{url}/")[1], Listing({}, []), None
        while True:
            query: dict[str, Any] = {"prefix": prefix, "delimiter": "/", "pageToken": token}
            if (page := self._unless_absent(url, "GET", _objects(url), **query)) is None:
                raise RefusedError(f"{SERVICE} has no bucket for {url}. {NO_BUCKET}", status=404)
            for item in page.get("items", ()):
                if name := item["name"].removeprefix(prefix):
                    listing.files[name] = self._file(f"{url}/{name}", item)
            for folder in page.get("prefixes", ()):
                listing.folders.append(folder.removeprefix(prefix).rstrip("/"))
            if not (token := page.get("nextPageToken")):
                return listing

    def stat(self, url: str) -> StoredFile | None:
        item = self._unless_absent(url, "GET", _object(url)) if bucket_and_key(url)[1] else None
        return None if item is None else self._file(url, item)

    def _file(self, url: str, item: Mapping[str, Any]) -> StoredFile:
        return StoredFile(self, url, int(item["size"]), f"{item['size']}-{item['generation']}")

    def _unless_absent(self, url: str, method: str, path: str, **query: Any) -> Any:
        try:
            return self.client.call(url, method, path, as_json, **query)
        except RefusedError as error:
            if error.status == 404:
                return None
            raise

    def open(self, file: StoredFile) -> "_GcsReader":
        return _GcsReader(self, file)

    def peek(self, url: str) -> SmallObject | None:
        async def whole(response: Any) -> bytes:
            return bytes(await response.read())

        while item := self._unless_absent(url, "GET", _object(url)):
            tag, path = item["generation"], f"download/{_object(url)}"
            age = parsedate_to_datetime(item["date"]) - datetime.fromisoformat(item["updated"])
            try:
                data = self.client.call(url, "GET", path, whole, alt="media", ifGenerationMatch=tag)
            except RefusedError as error:
                if error.status not in (404, 412):
                    raise
            else:
                return SmallObject(data, tag, age.total_seconds())
        return None

    def put(self, url: str, data: bytes) -> None:
        self.upload(url, memoryview(data))

    def put_if(self, url: str, data: bytes, tag: str | None) -> str | None:
        try:
            return self.upload(url, memoryview(data), ifGenerationMatch=tag or "0")
        except RefusedError as error:
            if error.status == 412:
                return None
            raise

    def upload(self, url: str, data: memoryview, **query: Any) -> str:
        """Return the new generation."""
        name, kind = bucket_and_key(url)[1], _BYTES
        query |= {"uploadType": "media" if data else "multipart", "name": name}
        if not data:  # Emulators take no request without a body.
            parts = f"--b\nContent-Type: application/json\n\n{{}}\n--b\nContent-Type: {kind}\n\n"
            data, kind = memoryview(f"{parts}\n--b--".encode()), 'multipart/related; boundary="b"'
        query |= {"body": data, "headers": {"Content-Type": kind}}
        item = self.client.call(url, "POST", f"upload/{_objects(url)}", as_json, **query)
        return str(item["generation"])

    def compose(self, url: str, parts: Sequence[str]) -> None:
        sources = [{"name": bucket_and_key(part)[1]} for part in parts]
        request = {"sourceObjects": sources, "destination": {"contentType": _BYTES}}
        body, kind = memoryview(json.dumps(request).encode()), {"Content-Type": "application/json"}
        path = f"{_object(url)}/compose"
        self.client.call(url, "POST", path, as_json, body=body, headers=kind, slow=True)

    def delete(self, url: str) -> None:
        self._unless_absent(url, "DELETE", _object(url))

    def begin(self, url: str, size: int, staging_url: str) -> "_Composed":
        self.put(staging_url, b"")
        return self.resume(url, staging_url)

    def resume(self, url: str, handle: str) -> "_Composed":
        return _Composed(self, url, handle)


@dataclass(slots=True)
class _GcsReader:
    store: GcsStore
    file: StoredFile
    is_vouched_for: bool = True
    """Whether every answer named its generation, as those of emulators do not."""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        url, generation = self.file.url, self.file.version.partition("-")[2]

        async def fill(response: Any) -> None:
            self.is_vouched_for &= response.headers.get("x-goog-generation") == generation
            filled = 0
            while response.content_length == len(buffer) and (
                chunk := await response.content.read(_CHUNK)
            ):
                filled = receive(buffer, filled, chunk)
            require_whole(SERVICE, url, filled, len(buffer))

        query: dict[str, Any] = {"alt": "media", "ifGenerationMatch": generation}
        query["headers"] = {"Range": f"bytes={offset}-{offset + len(buffer) - 1}"}
        try:
            self.store.client.call(url, "GET", f"download/{_object(url)}", fill, **query)
        except RefusedError as error:
            if error.status in (404, 412, 416):
                raise self.file.changed() from None
            raise

    def close(self) -> None:
        if not self.is_vouched_for and self.store.stat(self.file.url) != self.file:
            raise self.file.changed()


@dataclass(frozen=True, slots=True)
class _Composed:
    """An upload whose parts are objects, of which Google composes the file.

    The object `handle` marks the upload as open. Parts lie beside it until the run ends.
    """

    store: GcsStore
    url: str
    handle: str

    def open(self) -> "_Composed":
        return self

    def write(self, part: int, offset: int, data: memoryview) -> str:
        return self.store.upload(f"{self.handle}.{part}", data)

    def close(self) -> None:
        pass

    def sync(self) -> None:
        """Do nothing, as a part is durable once the store has answered for it."""

    def complete(self, receipts: Sequence[str]) -> None:
        # With no receipts the file is empty, or was written whole under the staged name.
        parts = [f"{self.handle}.{n}" for n in range(len(receipts)) if any(receipts)]
        while len(parts) > _MOST_COMPOSED:
            firsts = range(0, len(parts), _MOST_COMPOSED)
            groups = {f"{parts[n]}+": parts[n : n + _MOST_COMPOSED] for n in firsts}
            self.store.map(lambda group: self.store.compose(*group), groups.items())
            parts = list(groups)
        self.store.compose(self.url, parts or [self.handle])
        self.store.delete(self.handle)

    def abort(self) -> None:
        self.store.delete(self.handle)
