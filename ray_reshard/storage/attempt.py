"""One try at a request. It runs in another thread, so that it can be watched and given up."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from typing import Any, Generic, TypeVar

from ray_reshard.core.stopping import AbandonedError

R = TypeVar("R")

_SEND = 1 << 20
_TAIL = 128 << 10

_this: ContextVar["Attempt[Any]"] = ContextVar("attempt")


class Attempt(Generic[R]):
    """One request in flight. `heard_at` is when it began, or last moved bytes."""

    def __init__(self, start: Callable[[], Future[R]]) -> None:
        self.began = self.heard_at = time.monotonic()
        self.lock, self.is_wanted = threading.Lock(), True
        token = _this.set(self)
        try:
            self.future = start()
        finally:
            _this.reset(token)

    def give_up(self) -> None:
        with self.lock:
            self.is_wanted = False
        self.future.cancel()


def on_loop(request: Coroutine[Any, Any, R]) -> Future[R]:
    from fsspec.asyn import get_loop

    return asyncio.run_coroutine_threadsafe(request, get_loop())


def in_thread(request: Callable[[], R]) -> Future[R]:
    """Run the request of a blocking client in a thread, which cannot keep the process alive."""
    future: Future[R] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(request())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
    return future


def receive(buffer: memoryview, filled: int, chunk: bytes) -> int:
    """Append to a buffer, unless the attempt was given up: then the buffer has another use."""
    attempt = _this.get()
    with attempt.lock:
        if not attempt.is_wanted:
            raise AbandonedError
        buffer[filled : filled + len(chunk)] = chunk
    attempt.heard_at = time.monotonic()
    return filled + len(chunk)


def sending(data: memoryview) -> AsyncIterator[memoryview | bytes]:
    """Return a body that aiohttp sends as it is. Only its end is copied.

    A connection that was given up still sends what it holds, and could thus complete a part from a
    buffer that has been filled anew.
    """
    attempt, tail = _this.get(), max(0, len(data) - 2 * _TAIL)

    async def chunks() -> AsyncIterator[memoryview | bytes]:
        for start in range(0, tail, _SEND):
            yield data[start : min(start + _SEND, tail)]
            attempt.heard_at = time.monotonic()
        for start in range(tail, len(data), _TAIL):
            yield bytes(data[start : start + _TAIL])

    return chunks()
