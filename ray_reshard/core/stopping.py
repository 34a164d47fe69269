"""Threads that end when the one that waits for them fails or is interrupted."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_stops: ContextVar[tuple[threading.Event, ...]] = ContextVar("stops", default=())


class AbandonedError(Exception):
    """Nobody waits for this thread's result any longer, so nobody sees this."""


def check() -> None:
    """Call this wherever work in a Pool may go on or wait for long."""
    for stop in _stops.get():
        if stop.is_set():
            raise AbandonedError


class Pool(ThreadPoolExecutor):
    """Leaving its `with` block by an exception abandons its work, and that of pools within."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._stop = threading.Event()

    def submit(self, work: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        context = copy_context()
        context.run(_stops.set, (*_stops.get(), self._stop))
        return super().submit(lambda: context.run(work, *args, **kwargs))

    def abandon(self) -> None:
        """Stop the work, and wait until the threads have ended."""
        self._stop.set()
        self.shutdown(cancel_futures=True)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.shutdown()
        else:
            self.abandon()
