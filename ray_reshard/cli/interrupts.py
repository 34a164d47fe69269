"""Ending by Ctrl-C or SIGTERM. A run may be cut off at any point, and can then be resumed."""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ray_reshard.core.errors import ReshardError

_GRACE_SECONDS = 3.0
# `timeout` signals the process and then its group, which is one signal to the user.
_ECHO_SECONDS = 0.05
_RESUME = "Interrupted. Run the same command again to resume."

_is_interrupted = False


def _say(text: str) -> int:
    os.write(2, f"Error: {text}\n".encode())
    return 1


def _last_words() -> int:
    return _say("Interrupted.")


def install() -> None:
    """Handle Ctrl-C and SIGTERM.

    The first signal unwinds the command. A second one, or 3 seconds, ends the process.
    """
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    # The watcher hears of a signal even while the main thread is in a call that does not return.
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _unwind)
    threading.Thread(target=_watch, args=(signals,), name="signals", daemon=True).start()


def if_cut_off(last_words: Callable[[], int]) -> None:
    """Have the process end with this function's message, and the status that it returns."""
    global _last_words
    _last_words = last_words


@contextmanager
def resumable() -> Iterator[None]:
    if_cut_off(lambda: _say(_RESUME))
    try:
        yield
    except (KeyboardInterrupt, SystemExit):  # While Ray starts, its own handler exits.
        if_cut_off(lambda: 1)
        raise ReshardError(_RESUME) from None


def _unwind(number: int, frame: object) -> None:
    global _is_interrupted
    if not _is_interrupted:
        _is_interrupted = True
        raise KeyboardInterrupt


def _watch(signals: int) -> None:
    def signalled() -> bool:
        return not {signal.SIGINT, signal.SIGTERM}.isdisjoint(os.read(signals, 256))

    while not signalled():
        pass
    began = time.monotonic()
    while (left := began + _GRACE_SECONDS - time.monotonic()) > 0:
        is_second = select.select([signals], [], [], left)[0] and signalled()
        if is_second and time.monotonic() > began + _ECHO_SECONDS:
            break
    status = 1
    with suppress(OSError):
        status = _last_words()
    os._exit(status)
