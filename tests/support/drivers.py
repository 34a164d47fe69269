"""Conversions in processes of their own, which can be killed or held at any file operation."""

import logging
import multiprocessing
import os
import pkgutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import psutil

import ray_reshard
from ray_reshard.cli import interrupts

_FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate"}

# Forks of one warm process start in milliseconds.
_CONTEXT = multiprocessing.get_context("forkserver")
_OURS = [module.name for module in pkgutil.walk_packages(ray_reshard.__path__, "ray_reshard.")]
_CONTEXT.set_forkserver_preload(
    [
        *(name for name in _OURS if ".ray_" not in name),
        *(
            "yaml",
            "pyarrow.parquet",
            "benchmarks.fault_site",
            "benchmarks.fault_trials",
            "tests.support.emulators",
        ),
    ]
)


@dataclass(frozen=True)
class Trap:
    """Acts before the `nth` operation on a path with `text` in it: a signal, or a full disk."""

    text: str
    nth: int = 1
    action: str = "kill"
    disk: Path | None = None

    def set(self):
        seen, lock = count(1), threading.Lock()

        def hook(event, arguments):
            if event in _FILE_EVENTS and self.text in str(arguments[0]):
                with lock:
                    due = next(seen) == self.nth
                if due and self.action == "fill":
                    fill(self.disk)
                elif due:
                    os.kill(os.getpid(), getattr(signal, f"SIG{self.action.upper()}"))

        sys.addaudithook(hook)


def _convert(pipe, environment, trap, src, dst, options):
    from ray_reshard.storage import retries
    from ray_reshard.target import staging

    os.environ.clear()
    os.environ.update(environment)
    # These runs are over in a moment, and should still write batches and meet faults.
    staging.BATCH_SECONDS, retries._FIRST_WAIT = 0.02, 0.005
    logging.getLogger("ray_reshard").setLevel(logging.ERROR)
    if trap:
        trap.set()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with interrupts.resumable():
            interrupts.install()
            result = ray_reshard.convert(src, dst, **options)
            interrupts._is_interrupted = True  # A late signal finds nothing left to unwind.
    except ray_reshard.ReshardError as error:
        result = error
    pipe.send(result)


class Driver:
    def __init__(self, src, dst, trap=None, **options):
        self._pipe, theirs = _CONTEXT.Pipe(duplex=False)
        arguments = (theirs, dict(os.environ), trap, src, dst, options)
        self.process = _CONTEXT.Process(target=_convert, args=arguments, daemon=True)
        self.process.start()
        self.pid = self.process.pid
        theirs.close()

    def signal(self, number=signal.SIGKILL):
        if self.process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def wait_until_stopped(self):
        wait_for(lambda: psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)

    def go_on(self):
        self.signal(signal.SIGCONT)

    def result(self, *, may_be_cut_off=False):
        """Return the report, or the error, or None if the process was killed or cut off."""
        self.process.join(240)
        code = self.process.exitcode
        self.signal()
        assert code in (0, -signal.SIGKILL, int(may_be_cut_off)), (
            f"the driver crashed or hung: {code}"
        )
        try:
            return self._pipe.recv()
        except EOFError:
            return None


@contextmanager
def small_disk(mount_point, size):
    """A real file system of `size` bytes, in a mount namespace that is reached through /proc."""
    mount_point.mkdir()
    script = 'mount -t tmpfs -o size="$1" small "$2" && echo mounted && read done'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", str(size)]
    with subprocess.Popen(
        [*command, mount_point], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.readline() == b"mounted\n", "this needs user namespaces"
        yield Path(f"/proc/{holder.pid}/root{mount_point}")


def fill(disk):
    with suppress(OSError), open(disk / "ballast", "wb", buffering=0) as ballast:
        while True:
            ballast.write(bytes(1 << 20))


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
