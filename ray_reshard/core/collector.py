"""Keeping Python's garbage collector away from objects that hold no cycles."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collection() -> Iterator[None]:
    """Pause the collector, which would scan millions of objects of metadata again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if not gc.get_freeze_count():  # A caller's frozen objects must stay frozen.
                gc.freeze()  # With the next line, this makes them old without a scan.
                gc.unfreeze()
            gc.enable()
