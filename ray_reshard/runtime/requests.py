"""The input and output of one task: its open files, and its requests in flight."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import ExitStack
from typing import Generic, Protocol, TypeVar

import numpy as np

from ray_reshard.core import stopping
from ray_reshard.planner.buffers import Buffers

_MOST_OPEN = 16


class _Closable(Protocol):
    def close(self) -> None: ...


H = TypeVar("H", bound=_Closable)


class Handles(Generic[H]):
    """Opens on first use, and closes the oldest. Each thread has its own."""

    def __init__(self, open_one: Callable[[int], H]) -> None:
        self._open = open_one
        self._by_thread: dict[int, dict[int, H]] = {}

    def __getitem__(self, number: int) -> H:
        handles = self._by_thread.setdefault(threading.get_ident(), {})
        if number not in handles:
            if len(handles) == _MOST_OPEN:
                handles.pop(next(iter(handles))).close()
            handles[number] = self._open(number)
        return handles[number]

    def close(self) -> None:
        with ExitStack() as stack:
            for handles in self._by_thread.values():
                for handle in handles.values():
                    stack.callback(handle.close)


_UNIT = 16 << 10
_FREE, _TAKEN = b"\0", b"\1"


class Requests:
    """Each request gets a slice of one buffer, which is the first free one of its size."""

    def __init__(self, buffers: Buffers, stack: ExitStack) -> None:
        self._buffers, self._own = buffers, threading.local()
        self._pool = None
        if buffers.most_requests > 1:
            self._pool = stack.enter_context(stopping.Pool(buffers.most_requests))
        self._units = bytearray(-(-buffers.for_requests // _UNIT))
        self._memory = np.empty(len(self._units) * _UNIT, dtype=np.uint8).data
        self._freed, self._has_failed = threading.Condition(), False
        self.assembling = threading.Semaphore(buffers.lanes)
        """There is scratch space for so many."""

    def buffer(self, length: int) -> memoryview:
        """Return the memory of the request that this thread is making."""
        own: memoryview = getattr(self._own, "memory", self._memory)
        return own[:length] if length <= len(own) else np.empty(length, dtype=np.uint8).data

    def each(
        self,
        request: Callable[..., None],
        items: Sequence[tuple[object, ...]],
        lengths: Sequence[int],
    ) -> None:
        if self._pool is None:
            for item in items:
                request(*item)
            return
        running = []
        for item, length in zip(items, lengths, strict=True):
            if (units := self._take(self._buffers.for_request(length))) is None:
                break
            running.append(self._pool.submit(self._make, request, item, units))
        for ended in wait(running, return_when=FIRST_EXCEPTION).done:
            ended.result()

    def _take(self, nbytes: int) -> slice | None:
        count = min(-(-nbytes // _UNIT), len(self._units))
        with self._freed:
            while (first := self._units.find(_FREE * count)) < 0 and not self._has_failed:
                self._freed.wait()
            if self._has_failed:
                return None
            self._units[first : first + count] = _TAKEN * count
        return slice(first, first + count)

    def _make(self, request: Callable[..., None], item: tuple[object, ...], units: slice) -> None:
        self._own.memory = self._memory[units.start * _UNIT : units.stop * _UNIT]
        try:
            request(*item)
        except BaseException:
            self._has_failed = True
            raise
        finally:
            with self._freed:
                self._units[units] = _FREE * (units.stop - units.start)
                self._freed.notify()
