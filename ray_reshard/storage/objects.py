"""What S3, Google Cloud Storage and Azure have in common."""

import os
import re
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from ray_reshard.core.errors import StorageError, TransientStorageError, UsageError
from ray_reshard.storage import retries
from ray_reshard.storage.retries import Retrier, RetryBudget
from ray_reshard.storage.store import Store

TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504, 509)
NO_BUCKET = "Create the bucket, or check its name and the endpoint."

_PRIVATE = re.compile(r"(?i)key(_id)?$|secret|token|connection_string|endpoint_url")
_LEAST_PRIVATE, _LONGEST_MESSAGE = 8, 500

C = TypeVar("C")

_opening = threading.Lock()
_clients: dict[object, Any] = {}


class RefusedError(StorageError):
    """The service answered with an error that will not pass."""

    def __init__(self, message: str, code: str = "", status: int = 0) -> None:
        super().__init__(message)
        self.code, self.status = code, status


@dataclass(frozen=True, slots=True)
class SmallObject:
    """A small object as it is now. Its `age` is by the store's clock, as hosts' may differ."""

    data: bytes
    tag: str
    age: float


class ObjectStore(Store):
    """A store with buckets and conditional writes."""

    service: ClassVar[str]

    def __init__(self, options: Mapping[str, Any], run: RetryBudget | None = None) -> None:
        self.options = dict(options)
        self.retrier = Retrier(self.service, run or retries.current_budget())

    def __reduce__(self) -> tuple[Callable[..., "ObjectStore"], tuple[object, ...]]:
        return type(self), (self.options, self.retrier.budget)

    def resolve(self, url: str) -> str:
        if not bucket_and_key(url)[0]:
            protocol = url.partition(":")[0]
            raise UsageError(f"{url} names no bucket. Write {protocol}://bucket/folder.")
        return super().resolve(url)

    @abstractmethod
    def peek(self, url: str) -> SmallObject | None: ...

    @abstractmethod
    def put_if(self, url: str, data: bytes, tag: str | None) -> str | None:
        """Write an object if it has that tag, or with None if it is absent. Return its new tag."""


def bucket_and_key(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key


@dataclass(frozen=True, slots=True)
class ErrorAnswer:
    """A service's error, in its own words."""

    service: str
    url: str
    status: int
    code: str
    message: str

    def error(self, options: Mapping[str, Any], advice: str, *, transient: bool) -> StorageError:
        said = " ".join(self.message.split())
        for value in _private_values([*options.items(), *os.environ.items()]):
            said = said.replace(value, "***")
        answer = f"{self.status} {self.code}".strip()
        text = f"{self.service} answered {answer} for {self.url}"
        text += f': "{said[:_LONGEST_MESSAGE].rstrip(".")}".' if said else "."
        if transient or self.status in TRANSIENT_STATUSES:
            return TransientStorageError(text)
        return RefusedError(f"{text} {advice}".strip(), self.code, self.status)


def _private_values(settings: Iterable[tuple[str, Any]]) -> Iterator[str]:
    for name, value in settings:
        if isinstance(value, Mapping):
            yield from _private_values(value.items())
        elif isinstance(value, str) and len(value) >= _LEAST_PRIVATE and _PRIVATE.search(name):
            yield value


def connection_failed(service: str, url: str, error: BaseException) -> TransientStorageError:
    """Return an error without the library's text, which may quote the endpoint or a key."""
    kind = type(error).__name__
    return TransientStorageError(f"The connection to {service} failed for {url} ({kind}).")


def require_whole(service: str, url: str, received: int, wanted: int) -> None:
    if received != wanted:
        raise TransientStorageError(f"{service} sent {received:,} of {wanted:,} bytes of {url}.")


def shared_client(
    connect: Callable[[Mapping[str, Any]], C], options: Mapping[str, Any], *prefixes: str
) -> C:
    """Return one client for each set of options in a process, as making one takes long.

    The client reads the environment variables that begin with one of the `prefixes`.
    """
    variables = sorted(item for item in os.environ.items() if item[0].startswith(prefixes))
    key = (connect, repr(sorted(options.items())), tuple(variables), os.getpid())
    with _opening:
        if key not in _clients:
            _clients[key] = connect(options)
        client: C = _clients[key]
    return client
