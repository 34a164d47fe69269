"""Open files of one task, few enough for any limit on descriptors."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Generic, Protocol, TypeVar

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
