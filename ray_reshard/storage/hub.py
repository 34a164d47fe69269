"""The Hugging Face Hub, as a source: one commit, read by range.

Each file is read from where its /resolve/ URL leads, as only that URL is rationed.
"""

import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qs, quote, urljoin, urlsplit

from huggingface_hub import HfApi, get_session, hf_raise_for_status
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    parse_ratelimit_headers,
)

from ray_reshard.core.errors import StorageError, UsageError
from ray_reshard.storage.attempt import receive
from ray_reshard.storage.generic import GenericStore
from ray_reshard.storage.objects import ErrorAnswer, RefusedError, connection_failed, require_whole
from ray_reshard.storage.retries import ThrottledError
from ray_reshard.storage.store import StoredFile
from ray_reshard.storage.urls import HUB_IS_NO_TARGET

SERVICE = "The Hub"

_LOG_IN = "Set HF_TOKEN to a token that may read this repository."
_GATED = (
    "The model is gated: accept its terms on its page, and set HF_TOKEN to a token of that "
    "account which may read gated repositories."
)


_HUB = ("https", "huggingface.co")
_MOST_REDIRECTS = 10
_TIMEOUT = 60
_EXPIRED = (400, 401, 403, 404, 410)
_USUAL_LIFE_SECONDS = 1800
_CHUNK = 256 << 10


def explained(error: Exception, url: str, options: Mapping[str, Any]) -> StorageError:
    if isinstance(error, OfflineModeIsEnabled):
        return StorageError(f"Cannot reach {url}: HF_HUB_OFFLINE is set. Unset it.")
    if isinstance(error, ValueError | NotImplementedError):
        raise UsageError(f"{url} names no repository. Write hf://owner/model.") from None
    if not isinstance(error, HfHubHTTPError):
        return connection_failed("the Hub", url, error)
    status, headers = error.response.status_code, error.response.headers
    code, message = headers.get("X-Error-Code", ""), error.server_message or ""
    advice = _GATED if code == "GatedRepo" else _LOG_IN if status in (401, 403) else ""
    failure = ErrorAnswer(SERVICE, url, status, code, message).error(
        options, advice, transient=False
    )
    if status != 429:
        return failure
    limit, after = parse_ratelimit_headers(headers), headers.get("Retry-After", "")
    return ThrottledError(
        str(failure), limit.reset_in_seconds if limit else int(after) if after.isdecimal() else 0
    )


@dataclass(frozen=True, slots=True)
class HubResource:
    """A file's `hf://` URL, its /resolve/ URL, and the headers for the Hub, with the token."""

    url: str
    address: str
    authorization: str | None = field(repr=False)
    headers: Mapping[str, str] = field(compare=False, repr=False)

    @staticmethod
    def of(url: str, endpoint: str, headers: Mapping[str, str]) -> "HubResource":
        parts = re.fullmatch(r"hf://([^@]+)@([^/]+)/(.+)", url)
        assert parts is not None
        address = f"{endpoint}/{parts[1]}/resolve/{parts[2]}/{quote(parts[3])}"
        headers = {**headers, "Accept-Encoding": "identity"}
        return HubResource(url, address, headers.get("authorization"), headers)


@dataclass(frozen=True, slots=True)
class DownloadLink:
    """The address from which a file's bytes are served."""

    address: str = field(repr=False)
    is_elsewhere: bool
    """Then it is signed, and must not get the token."""
    renew_at: float


_links: dict[HubResource, DownloadLink] = {}
_resolving: defaultdict[HubResource, threading.Lock] = defaultdict(threading.Lock)


def remember(remote: HubResource, link: DownloadLink) -> None:
    if remote not in _links or _links[remote].renew_at < link.renew_at:
        _links[remote] = link


def link_to(remote: HubResource, failed: DownloadLink | None = None) -> DownloadLink:
    with _resolving[remote]:
        link = _links.get(remote)
        if link is None or link is failed or time.time() > link.renew_at:
            link = _links[remote] = _resolve(remote)
        return link


def _resolve(remote: HubResource) -> DownloadLink:
    """Follow a /resolve/ URL to its link.

    With HEAD and no range, since a link can be signed for the range that was asked for.
    """
    address, own = remote.address, (urlsplit(remote.address)[:2], _HUB)
    for _ in range(_MOST_REDIRECTS):
        answer = get_session().head(
            address, headers=dict(remote.headers), follow_redirects=False, timeout=_TIMEOUT
        )
        hf_raise_for_status(answer)
        if not answer.has_redirect_location:
            return DownloadLink(address, False, _renewal_time(address))
        address = urljoin(address, answer.headers["Location"])
        if urlsplit(address)[:2] not in own:
            return DownloadLink(address, True, _renewal_time(address))
    raise StorageError(f"The Hub redirects {remote.url} without end. Check HF_ENDPOINT.")


def _renewal_time(address: str) -> float:
    """Return a time shortly before the link expires. One that is refused is renewed in any case."""
    query, now = parse_qs(urlsplit(address).query), time.time()
    stated = {name: int(values[0]) for name, values in query.items() if values[0].isdecimal()}
    life = stated.get("Expires", 0) - now if "Expires" in stated else stated.get("X-Amz-Expires", 0)
    return now + 0.9 * (life if life > 0 else _USUAL_LIFE_SECONDS)


def read_range(remote: HubResource, offset: int, buffer: memoryview) -> None:
    link = link_to(remote)
    if not _read_from(link, remote, offset, buffer, may_have_expired=True):
        _read_from(link_to(remote, failed=link), remote, offset, buffer, may_have_expired=False)


def _read_from(
    link: DownloadLink,
    remote: HubResource,
    offset: int,
    buffer: memoryview,
    *,
    may_have_expired: bool,
) -> bool:
    headers = {**remote.headers, "Range": f"bytes={offset}-{offset + len(buffer) - 1}"}
    if link.is_elsewhere:
        headers.pop("authorization", None)
    settings: dict[str, Any] = {"headers": headers, "follow_redirects": True, "timeout": _TIMEOUT}
    with get_session().stream("GET", link.address, **settings) as answer:
        if answer.status_code in _EXPIRED and may_have_expired:
            return False
        if answer.is_error:
            answer.read()
            hf_raise_for_status(answer)
        length, filled = int(answer.headers.get("Content-Length", len(buffer))), 0
        if answer.status_code != 206 and (offset or length != len(buffer)):
            raise StorageError(f"The server of {remote.url} sends no ranges. Download the model.")
        for chunk in answer.iter_bytes(_CHUNK) if length == len(buffer) else ():
            filled = receive(buffer, filled, chunk)
    require_whole(SERVICE, remote.url, filled, len(buffer))
    return True


class HubStore(GenericStore):
    """The store behind `hf://`."""

    # Listings are of one commit, and so may be kept.
    settings: Mapping[str, Any] = {}

    @property
    def service(self) -> str:
        return SERVICE

    def explained(self, error: Exception, url: str) -> StorageError:
        return explained(error, url, self.options)

    def resolve(self, url: str) -> str:
        """Name the commit, so that a push during the run cannot mix two models."""
        url = url.rstrip("/")
        if url.startswith("hf://buckets/"):
            raise UsageError(
                f"{url} is a bucket, and of the Hub only repositories are read, as a source only. "
                "Copy it to or from a folder with 'hf buckets sync'."
            )
        if not re.match(r"hf://[^/]+/[^/]", url):
            raise UsageError(f"{url} names no repository. Write hf://owner/model.")
        try:
            path = self.call(url, lambda fs: fs.resolve_path(url))
        except FileNotFoundError:
            raise StorageError(
                f"{url} is not on the Hugging Face Hub, or needs a login (set HF_TOKEN)."
            ) from None
        api = HfApi(endpoint=self.fs.endpoint, token=self.fs.token)
        where = {"repo_type": path.repo_type, "revision": path.revision}
        commit = self.call(url, lambda _: api.repo_info(path.repo_id, **where).sha)
        kind = "" if path.repo_type == "model" else f"{path.repo_type}s/"
        return f"hf://{kind}{path.repo_id}@{commit}/{path.path_in_repo}".rstrip("/")

    def _file(self, url: str, entry: Mapping[str, Any]) -> StoredFile:
        file = super()._file(url, entry)
        return _HubFile(self, url, file.size, file.version)

    def remote_of(self, url: str) -> HubResource:
        return HubResource.of(url, self.fs.endpoint, build_hf_headers(token=self.fs.token))

    def open(self, file: StoredFile) -> "_HubReader":
        return _HubReader(self, file, self.remote_of(file.url))

    def _prepare_for(self, url: str) -> None:
        raise UsageError(HUB_IS_NO_TARGET)


class _HubFile(StoredFile):
    """A file on the Hub. It takes its link along to a worker, which then need not ask the Hub."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Callable[..., StoredFile], tuple[object, ...]]:
        store = self.store
        assert isinstance(store, HubStore)
        remote, link = store.remote_of(self.url), None
        with suppress(StorageError, FileNotFoundError):  # The worker will meet and report it.
            link = store.call(self.url, lambda _: link_to(remote))
        return _on_worker, (store, self.url, self.size, self.version, link)


def _on_worker(
    store: HubStore, url: str, size: int, version: str, link: DownloadLink | None
) -> StoredFile:
    if link is not None and link.is_elsewhere:
        remember(store.remote_of(url), link)
    return _HubFile(store, url, size, version)


@dataclass(frozen=True, slots=True)
class _HubReader:
    store: HubStore
    file: StoredFile
    remote: HubResource

    def read_into(self, offset: int, buffer: memoryview) -> None:
        try:
            self.store.call(self.file.url, lambda _: read_range(self.remote, offset, buffer))
        except RefusedError as error:
            if error.status in (404, 416):
                raise self.file.changed() from None
            raise

    def close(self) -> None:
        pass
