"""Bytes, rate and time left on stderr: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta

from ray_reshard.core.units import format_size

Advance = Callable[[int], object]
Progress = Callable[[str, int], AbstractContextManager[Advance]]
"""Takes an activity and its total bytes."""

_FIRST_LINE_SECONDS = 1.0
_LINE_SECONDS = 5.0


@contextmanager
def silent(activity: str, total: int) -> Iterator[Advance]:
    yield lambda nbytes: None


@contextmanager
def shown(activity: str, total: int) -> Iterator[Advance]:
    if not sys.stderr.isatty():
        yield _Lines(activity, total).advance
        return
    from tqdm import tqdm

    with tqdm(
        desc=activity, total=total, unit="B", unit_scale=True, unit_divisor=1024, leave=False
    ) as bar:
        yield bar.update


class _Lines:
    def __init__(self, activity: str, total: int) -> None:
        self._activity, self._total, self._done = activity, total, 0
        self._started = time.monotonic()
        self._next_line = self._started + _FIRST_LINE_SECONDS

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        now = time.monotonic()
        if now >= self._next_line and self._done:
            self._next_line = now + _LINE_SECONDS
            rate = self._done / (now - self._started)
            left = timedelta(seconds=round((self._total - self._done) / rate))
            done, total = format_size(self._done), format_size(self._total)
            line = f"{self._activity}: {done} of {total}, {format_size(rate)}/s, {left} left"
            print(line, file=sys.stderr, flush=True)


class Timings:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.seconds[name] = round(self.seconds.get(name, 0) + time.monotonic() - started, 3)
