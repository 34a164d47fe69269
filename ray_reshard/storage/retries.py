"""Trying a request again, where that can help."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from ray_reshard.core.errors import StorageError, TransientStorageError

R = TypeVar("R")

ATTEMPTS = 8
_FIRST_WAIT = 0.1
_LONGEST_WAIT = 5.0


def with_retries(request: Callable[[], R]) -> R:
    for attempt in range(ATTEMPTS):
        try:
            return request()
        except TransientStorageError as error:
            last = error
        if attempt + 1 < ATTEMPTS:
            time.sleep(min(_FIRST_WAIT * 2**attempt, _LONGEST_WAIT) * random.uniform(0.5, 1))
    raise StorageError(f"{last} Gave up after {ATTEMPTS} attempts; run again later.") from last
