"""S3 and its kin: ranged reads pinned to an ETag, and multipart uploads."""

import io
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ray_reshard.core.errors import TransientStorageError, UsageError
from ray_reshard.storage.s3_client import (
    Client,
    RefusedError,
    client_for,
    on_worker,
    settings_to_inherit,
)
from ray_reshard.storage.store import Listing, Store, StoredFile

_CHUNK = 256 << 10
_SEND = 1 << 20


class S3Store(Store):
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = dict(options)

    def __reduce__(self) -> tuple[Callable[..., "S3Store"], tuple[object, ...]]:
        return _on_worker, (self._options, self._inherited)

    @cached_property
    def _inherited(self) -> dict[str, Any]:
        return settings_to_inherit(self._options)

    @cached_property
    def client(self) -> Client:
        return client_for(self._options)

    def resolve(self, url: str) -> str:
        if not url.removeprefix("s3://").partition("/")[0]:
            raise UsageError(f"{url} names no bucket. Write s3://bucket/folder.")
        return super().resolve(url)

    def listing(self, url: str) -> Listing:
        prefix = f"{url}/".removeprefix("s3://").partition("/")[2]
        listing = Listing({}, [])
        more: dict[str, str] = {}
        while True:
            page = self.client.call("list_objects_v2", url, Prefix=prefix, Delimiter="/", **more)
            for item in page.get("Contents", ()):
                if name := item["Key"].removeprefix(prefix):
                    file = StoredFile(self, f"{url}/{name}", item["Size"], item["ETag"])
                    listing.files[name] = file
            for item in page.get("CommonPrefixes", ()):
                listing.folders.append(item["Prefix"].removeprefix(prefix).rstrip("/"))
            if not page.get("IsTruncated"):
                return listing
            more = {"ContinuationToken": page["NextContinuationToken"]}

    def stat(self, url: str) -> StoredFile | None:
        if "/" not in url.removeprefix("s3://"):
            return None
        try:
            head = self.client.call("head_object", url)
        except RefusedError as error:
            if error.status == 404:
                return None
            raise
        return StoredFile(self, url, head["ContentLength"], head["ETag"])

    def open(self, file: StoredFile) -> "_Reader":
        return _Reader(self.client, file)

    def put(self, url: str, data: bytes) -> None:
        self.client.call("put_object", url, Body=data)

    def delete(self, url: str) -> None:
        self.client.call("delete_object", url)

    def begin(self, url: str, size: int, staging_url: str) -> "_Multipart":
        return self.resume(url, self.client.call("create_multipart_upload", url)["UploadId"])

    def resume(self, url: str, handle: str) -> "_Multipart":
        return _Multipart(self, url, handle)


def _on_worker(options: Mapping[str, Any], inherited: Mapping[str, Any]) -> S3Store:
    return S3Store(on_worker(options, inherited))


@dataclass(frozen=True, slots=True)
class _Reader:
    client: Client
    file: StoredFile

    def read_into(self, offset: int, buffer: memoryview) -> None:
        try:
            self.client.run(self.file.url, lambda: self._fetch(offset, buffer))
        except RefusedError as error:
            if error.status in (404, 412, 416):
                raise self.file.changed() from None
            raise

    async def _fetch(self, offset: int, buffer: memoryview) -> None:
        url, wanted = self.file.url, f"bytes={offset}-{offset + len(buffer) - 1}"
        answer = await self.client.request(
            "get_object", url, Range=wanted, IfMatch=self.file.version
        )
        filled = 0
        with closing(answer["Body"]) as body:
            while answer["ContentLength"] == len(buffer) and (chunk := await body.read(_CHUNK)):
                buffer[filled : filled + len(chunk)] = chunk
                filled += len(chunk)
        if filled != len(buffer):
            raise TransientStorageError(f"S3 sent {filled:,} of {len(buffer):,} bytes of {url}.")

    def close(self) -> None:
        pass


@dataclass(frozen=True, slots=True)
class _Multipart:
    store: S3Store
    url: str
    handle: str

    def open(self) -> "_Multipart":
        return self

    def write(self, part: int, offset: int, data: memoryview) -> str:
        return str(self._call("upload_part", PartNumber=part + 1, Body=_Body(data))["ETag"])

    def close(self) -> None:
        pass

    def sync(self) -> None:
        """A part is durable once S3 has answered for it."""

    def complete(self, receipts: Sequence[str]) -> None:
        tags = list(receipts) or [self.write(0, 0, memoryview(b""))]
        try:
            self._complete_with(tags)
        except RefusedError as error:
            # A task that ran twice sent the same bytes, but encryption gives them another ETag.
            if error.code != "InvalidPart" or len(stored := self._stored_tags()) != len(tags):
                raise
            self._complete_with(stored)

    def _complete_with(self, tags: Sequence[str]) -> None:
        parts = [{"PartNumber": part, "ETag": tag} for part, tag in enumerate(tags, 1)]
        self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})

    def _stored_tags(self) -> list[str]:
        tags: list[str] = []
        page: dict[str, Any] = {"IsTruncated": True, "NextPartNumberMarker": 0}
        while page["IsTruncated"]:
            page = self._call("list_parts", PartNumberMarker=page["NextPartNumberMarker"])
            tags += [part["ETag"] for part in page.get("Parts", ())]
        return tags

    def abort(self) -> None:
        with suppress(RefusedError):
            self._call("abort_multipart_upload")

    def _call(self, method: str, **arguments: Any) -> Any:
        return self.store.client.call(method, self.url, UploadId=self.handle, **arguments)


class _Body:
    """Part of a task's buffer, sent with no copy.

    botocore takes a file but no memoryview. aiohttp would read a file in small chunks through a
    thread, but sends what an asynchronous iterator yields as it is.
    """

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def __len__(self) -> int:
        return len(self._data)

    async def __aiter__(self) -> AsyncIterator[memoryview]:
        for start in range(0, len(self._data), _SEND):
            yield self._data[start : start + _SEND]

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        chunk = self._data[self._position :][: None if size < 0 else size]
        self._position += len(chunk)
        return bytes(chunk)
