"""Ending a conversion by Ctrl-C or SIGTERM."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from ray_reshard.core.errors import ReshardError


@contextmanager
def resumable() -> Iterator[None]:
    """Let either signal unwind the run, which writes its journal a last time."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except (KeyboardInterrupt, SystemExit):  # Ray puts in a handler of its own, which exits.
        raise ReshardError("Interrupted. Run the same command again to resume.") from None
    finally:
        signal.signal(signal.SIGTERM, before)
