"""Azure Blob Storage: reads pinned to an ETag, and files made of blocks."""

import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Any, TypeVar

import aiohttp

from ray_reshard.core.errors import StorageError, UsageError
from ray_reshard.storage.attempt import on_loop, receive, sending
from ray_reshard.storage.objects import (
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
    from adlfs import AzureBlobFileSystem
    from azure.core import exceptions
except ImportError:
    raise UsageError("az:// URLs need adlfs: pip install 'ray-reshard[azure]'.") from None

R = TypeVar("R")

SERVICE = "Azure"
ONCE: dict[str, Any] = {"retry_total": 0}
"""Keeps a method of the SDK from retrying on its own."""

_CHECK_ACCESS = "Check the AZURE_STORAGE_ variables, and the roles on the storage account."
_ADVICE: dict[str | int, str] = {
    "ContainerNotFound": "Create the container, or check its name and the account.",
    "InvalidBlockList": "Azure drops unfinished blocks after a week: run 'ray-reshard clean'.",
    401: _CHECK_ACCESS,
    403: _CHECK_ACCESS,
}

# It logs every credential that it tried, which our message sums up.
logging.getLogger("azure").addHandler(logging.NullHandler())

_COPY_POLL_SECONDS = 0.5


def _connect(options: Mapping[str, Any]) -> Any:
    try:
        return AzureBlobFileSystem(**options, skip_instance_cache=True)
    except (TypeError, ValueError) as error:
        raise StorageError(
            f"Cannot set up Azure ({type(error).__name__}). Set AZURE_STORAGE_CONNECTION_STRING, "
            "or AZURE_STORAGE_ACCOUNT_NAME with a key, a SAS token or a login."
        ) from None


class AzureClient:
    """Makes requests of Azure Blob Storage, with the credentials that adlfs finds."""

    def __init__(self, options: Mapping[str, Any], retrier: Retrier) -> None:
        self._options, self._retrier = options, retrier

    def container(self, url: str) -> Any:
        """Return the client of a URL's container.

        Its name may be followed by the account, as in `name@account.dfs.core.windows.net`.
        """
        name, _, host = bucket_and_key(url)[0].partition("@")
        account = {"account_name": host.partition(".")[0]} if host else {}
        fs = shared_client(_connect, {**account, **self._options}, "AZURE_")
        return fs.service_client.get_container_client(name)

    def blob(self, url: str) -> Any:
        return self.container(url).get_blob_client(bucket_and_key(url)[1])

    def call(self, url: str, request: Callable[[Any], Awaitable[R]], *, slow: bool = False) -> R:
        """Make a request of the client of a blob or, for a URL that ends in /, its container."""
        client = self.container(url) if url.endswith("/") else self.blob(url)

        async def attempt() -> R:
            try:
                return await request(client)
            except (exceptions.AzureError, aiohttp.ClientError, OSError) as error:
                raise self._explained(error, url.rstrip("/")) from None

        return self._retrier.run(url, lambda: on_loop(attempt()), slow=slow)

    def _explained(self, error: Exception, url: str) -> StorageError:
        if (status := getattr(error, "status_code", None) or 0) >= 300:
            code = getattr(error, "error_code", None) or ""
            code, message = getattr(code, "value", code), str(error).partition("\n")[0]
            advice = _ADVICE.get(code) or _ADVICE.get(status, "")
            answer = ErrorAnswer(SERVICE, url, status, code, message)
            return answer.error(self._options, advice, transient=code == "PendingCopyOperation")
        if isinstance(error, exceptions.ClientAuthenticationError):
            return RefusedError(f"Cannot sign in for {url}. {_CHECK_ACCESS}")
        return connection_failed(SERVICE, url, error)


def _if_tag(tag: str) -> dict[str, Any]:
    from azure.core import MatchConditions

    return {"etag": tag, "match_condition": MatchConditions.IfNotModified}


class AzureStore(ObjectStore):
    """The store behind `az://`."""

    service = SERVICE

    @cached_property
    def client(self) -> AzureClient:
        return AzureClient(self.options, self.retrier)

    def listing(self, url: str) -> Listing:
        prefix = bucket_and_key(f"{url}/")[1]

        async def fetch(container: Any) -> list[Any]:
            found = container.walk_blobs(prefix or None, include=["metadata", "copy"], **ONCE)
            return [item async for item in found]

        listing = Listing({}, [])
        for item in self.client.call(f"{url}/", fetch):
            name = item.name.removeprefix(prefix)
            if name.endswith("/"):
                listing.folders.append(name.rstrip("/"))
            elif name and (file := self._file(f"{url}/{name}", item)):
                listing.files[name] = file
        return listing

    def stat(self, url: str) -> StoredFile | None:
        item = self.properties(url) if bucket_and_key(url)[1] else None
        return None if item is None else self._file(url, item)

    def properties(self, url: str) -> Any:
        return self._unless_absent(url, lambda blob: blob.get_blob_properties(**ONCE))

    def _file(self, url: str, item: Any) -> StoredFile | None:
        """Return a blob as a file, or None if it is a folder.

        A folder of a hierarchical namespace is a blob too. A copy is empty until it ends.
        """
        if "true" in (v for k, v in (item.metadata or {}).items() if k.lower() == "hdi_isfolder"):
            return None
        size, tag = item.size if item.copy.status in (None, "success") else 0, item.etag.strip('"')
        return StoredFile(self, url, size, f'{size}-"{tag}"')

    def _unless_absent(self, url: str, request: Any) -> Any:
        try:
            return self.client.call(url, request)
        except RefusedError as error:
            if error.status == 404:
                return None
            raise

    def open(self, file: StoredFile) -> "_AzureReader":
        return _AzureReader(self.client, file)

    def peek(self, url: str) -> SmallObject | None:
        async def fetch(blob: Any) -> SmallObject:
            answers: list[Any] = []
            stream = await blob.download_blob(raw_response_hook=answers.append, **ONCE)
            now = parsedate_to_datetime(answers[-1].http_response.headers["Date"])
            age = (now - stream.properties.last_modified).total_seconds()
            return SmallObject(await stream.readall(), stream.properties.etag, age)

        found: SmallObject | None = self._unless_absent(url, fetch)
        return found

    def put(self, url: str, data: bytes) -> None:
        self._upload(url, data, overwrite=True)

    def put_if(self, url: str, data: bytes, tag: str | None) -> str | None:
        try:
            return self._upload(url, data, overwrite=bool(tag), **_if_tag(tag) if tag else {})
        except RefusedError as error:
            if error.status == 412 or error.code in ("BlobAlreadyExists", "BlobNotFound"):
                return None
            raise

    def _upload(self, url: str, data: bytes, **settings: Any) -> str:
        answer = self.client.call(url, lambda blob: blob.upload_blob(data, **settings, **ONCE))
        return str(answer["etag"])

    def delete(self, url: str) -> None:
        self._unless_absent(url, lambda blob: blob.delete_blob(**ONCE))

    def begin(self, url: str, size: int, staging_url: str) -> "_Blocks":
        self.put(staging_url, b"")
        return self.resume(url, staging_url)

    def resume(self, url: str, handle: str) -> "_Blocks":
        return _Blocks(self, url, handle)


@dataclass(frozen=True, slots=True)
class _AzureReader:
    client: AzureClient
    file: StoredFile

    def read_into(self, offset: int, buffer: memoryview) -> None:
        async def fill(blob: Any) -> None:
            pinned, filled = _if_tag(self.file.version.partition("-")[2]), 0
            stream = await blob.download_blob(offset, len(buffer), **pinned, **ONCE)
            async for chunk in stream.chunks():
                filled = receive(buffer, filled, chunk)
            require_whole(SERVICE, self.file.url, filled, len(buffer))

        try:
            self.client.call(self.file.url, fill)
        except RefusedError as error:
            if error.status in (404, 412, 416):
                raise self.file.changed() from None
            raise

    def close(self) -> None:
        pass


@dataclass(frozen=True, slots=True)
class _Blocks:
    """An upload in blocks.

    They are staged under another name, as removing an old file would drop those of its own.
    """

    store: AzureStore
    url: str
    handle: str

    def open(self) -> "_Blocks":
        return self

    def write(self, part: int, offset: int, data: memoryview) -> str:
        block = f"{part:032}"
        self.store.client.call(
            self.handle, lambda blob: blob.stage_block(block, sending(data), len(data), **ONCE)
        )
        return block

    def close(self) -> None:
        pass

    def sync(self) -> None:
        """Do nothing, as a block is durable once Azure has answered for it."""

    def complete(self, receipts: Sequence[str]) -> None:
        client = self.store.client
        # With no receipts the file is empty, or was written whole under the staged name.
        if any(receipts):
            client.call(self.handle, lambda b: b.commit_block_list(receipts, **ONCE), slow=True)
        source = client.blob(self.handle).url
        copy = client.call(self.url, lambda b: b.start_copy_from_url(source, **ONCE), slow=True)
        status = copy["copy_status"]
        while status == "pending":
            time.sleep(_COPY_POLL_SECONDS)
            status = (item := self.store.properties(self.url)) and item.copy.status
        if status != "success":
            raise StorageError(f"Azure did not finish {self.url}. Run the same command again.")
        self.store.delete(self.handle)

    def abort(self) -> None:
        self.store.delete(self.handle)
