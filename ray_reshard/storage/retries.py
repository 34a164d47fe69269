"""Trying a request again, where that can help."""

import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from ray_reshard.core.errors import StorageError, TransientStorageError

R = TypeVar("R")

ATTEMPTS = 8
_FIRST_WAIT = 0.1
_LONGEST_WAIT = 5.0

_counting = threading.Lock()
_count = 0


def count() -> int:
    """Return how many requests this process has made again, since it started."""
    return _count


def with_retries(request: Callable[[], R]) -> R:
    global _count
    for attempt in range(ATTEMPTS):
        try:
            return request()
        except TransientStorageError as error:
            last = error
        if attempt + 1 < ATTEMPTS:
            with _counting:
                _count += 1
            time.sleep(min(_FIRST_WAIT * 2**attempt, _LONGEST_WAIT) * random.uniform(0.5, 1))
    raise StorageError(f"{last} Gave up after {ATTEMPTS} attempts; run again later.") from last
