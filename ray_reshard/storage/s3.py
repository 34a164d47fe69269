"""S3 and stores like it: ranged reads pinned to an ETag, and multipart uploads."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Any

from ray_reshard.storage.attempt import receive
from ray_reshard.storage.objects import (
    ObjectStore,
    RefusedError,
    SmallObject,
    bucket_and_key,
    require_whole,
)
from ray_reshard.storage.retries import RetryBudget
from ray_reshard.storage.s3_client import S3Client, on_worker, settings_to_inherit
from ray_reshard.storage.store import Listing, StoredFile

_CHUNK = 256 << 10


class S3Store(ObjectStore):
    """The store behind `s3://`."""

    service = "S3"
    copies_parts = True

    def __reduce__(self) -> tuple[Callable[..., "S3Store"], tuple[object, ...]]:
        return _on_worker, (self.options, self._inherited, self.retrier.budget)

    @cached_property
    def _inherited(self) -> dict[str, Any]:
        return settings_to_inherit(self.options, self.client.meta)

    @cached_property
    def client(self) -> S3Client:
        return S3Client(self.options, self.retrier)

    def reaches(self, file: StoredFile) -> bool:
        """Whether the file lies in the same service, and is read with the same credentials."""
        return isinstance(file.store, S3Store) and file.store.options == self.options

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
            head = self._head(url)
        except RefusedError as error:
            if error.status == 404:
                return None
            raise
        return StoredFile(self, url, head["ContentLength"], head["ETag"])

    def _head(self, url: str) -> Any:
        async def by_get() -> Any:
            answer = await self.client.request("get_object", url)
            answer["Body"].close()
            return answer

        try:
            return self.client.call("head_object", url)
        except RefusedError as error:
            if error.status == 404:
                raise
        # The answer to HEAD has no body, and so gives no reason.
        return self.client.run(url, by_get)

    def peek(self, url: str) -> SmallObject | None:
        async def fetch() -> SmallObject:
            answer = await self.client.request("get_object", url)
            async with answer["Body"]:
                data = await answer["Body"].read()
            now = parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"])
            return SmallObject(data, answer["ETag"], (now - answer["LastModified"]).total_seconds())

        try:
            return self.client.run(url, fetch)
        except RefusedError as error:
            if error.status == 404:
                return None
            raise

    def put_if(self, url: str, data: bytes, tag: str | None) -> str | None:
        condition = {"IfMatch": tag} if tag else {"IfNoneMatch": "*"}
        try:
            return str(self.client.upload("put_object", url, memoryview(data), **condition)["ETag"])
        except RefusedError as error:
            if error.status == 412 or error.code == "NoSuchKey":
                return None
            raise

    def open(self, file: StoredFile) -> "_S3Reader":
        return _S3Reader(self.client, file)

    def put(self, url: str, data: bytes) -> None:
        self.client.upload("put_object", url, memoryview(data))

    def delete(self, url: str) -> None:
        self.client.call("delete_object", url)

    def begin(self, url: str, size: int, staging_url: str) -> "Multipart":
        return self.resume(url, self.client.call("create_multipart_upload", url)["UploadId"])

    def resume(self, url: str, handle: str) -> "Multipart":
        return Multipart(self, url, handle)


def _on_worker(
    options: Mapping[str, Any], inherited: Mapping[str, Any], run: RetryBudget
) -> S3Store:
    return S3Store(on_worker(options, inherited), run)


@dataclass(frozen=True, slots=True)
class _S3Reader:
    client: S3Client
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
                filled = receive(buffer, filled, chunk)
        require_whole("S3", url, filled, len(buffer))

    def close(self) -> None:
        pass


@dataclass(frozen=True, slots=True)
class Multipart:
    """A multipart upload."""

    store: S3Store
    url: str
    handle: str

    def open(self) -> "Multipart":
        return self

    def write(self, part: int, offset: int, data: memoryview) -> str:
        where = {"UploadId": self.handle, "PartNumber": part + 1}
        return str(self.store.client.upload("upload_part", self.url, data, **where)["ETag"])

    def copy(self, part: int, file: StoredFile, offset: int, length: int, *, distrust: bool) -> str:
        """Have S3 fill a part. With `distrust`, see that it did not just ignore the source."""
        bucket, key = bucket_and_key(file.url)
        answer = self._call(
            "upload_part_copy",
            PartNumber=part + 1,
            CopySource={"Bucket": bucket, "Key": key},
            CopySourceRange=f"bytes={offset}-{offset + length - 1}",
            CopySourceIfMatch=file.version,
        )
        tag = answer.get("CopyPartResult", {}).get("ETag")
        if tag and distrust:
            stored = self._call("list_parts", PartNumberMarker=part, MaxParts=1).get("Parts", [])
            tag = [(p["PartNumber"], p["Size"]) for p in stored] == [(part + 1, length)] and tag
        if not tag:
            raise RefusedError(f"S3 did not copy a part of {file.url}.")
        return str(tag)

    def close(self) -> None:
        pass

    def sync(self) -> None:
        """Do nothing, as a part is durable once S3 has answered for it."""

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


def is_open(store: S3Store, url: str, handle: str) -> bool:
    try:
        store.client.call("list_parts", url, UploadId=handle, MaxParts=1)
    except RefusedError as error:
        if error.status == 404:
            return False
        raise
    return True


def abort_unrecorded(
    store: S3Store, urls: Collection[str], intent_url: str, keep: Collection[str] = ()
) -> None:
    """Abort uploads whose id never reached the journal.

    They are those of exactly these files that began after the run wrote down its intent.
    """
    since = store.client.call("head_object", intent_url)["LastModified"]

    def abort(url: str) -> None:
        with suppress(RefusedError):  # Listing uploads is a permission of its own.
            for handle, began in list(_uploads_of(store, url)):
                if began >= since and handle not in keep:
                    store.resume(url, handle).abort()

    store.map(abort, urls)


def _uploads_of(store: S3Store, url: str) -> Iterator[tuple[str, datetime]]:
    key = url.removeprefix("s3://").partition("/")[2]
    more: dict[str, str] = {}
    while True:
        page = store.client.call("list_multipart_uploads", url, Prefix=key, **more)
        for upload in page.get("Uploads", ()):
            if upload["Key"] == key:
                yield upload["UploadId"], upload["Initiated"]
        if not page.get("IsTruncated"):
            return
        more = {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}
