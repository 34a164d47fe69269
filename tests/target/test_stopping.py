"""Signals end a run soon, whatever it waits for, and no process stays behind.

The times allowed here are many times those promised, which the fault campaign measures.
"""

import os
import signal
import subprocess
import sys
import threading
import uuid
from contextlib import contextmanager, suppress

import psutil
import pytest

import ray_reshard
from tests.support.command import COMMAND
from tests.support.drivers import wait_for
from tests.support.places import converted, keys_of
from tests.support.proxy import Outage

SOON = 25
INTERRUPTED = "Error: Interrupted. Run the same command again to resume."


@contextmanager
def started(*command):
    """Yield the process, and a function that lists those of its descendants which still run."""
    mark = uuid.uuid4().hex

    def alive():
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("STARTED_BY_TEST") == mark:
                    yield process

    with subprocess.Popen(
        list(map(str, command)),
        env=os.environ | {"STARTED_BY_TEST": mark},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process, lambda: list(alive())
        finally:
            process.kill()


def last_words(process):
    lines = process.communicate(timeout=SOON)[1].splitlines()
    return [line for line in lines if not line.startswith(("Writing", "Warning: S3 does not"))]


def hang_at_a_part(proxy):
    proxy.fault = outage = Outage("hang", 600, begins=lambda request: request.is_part)
    return lambda: outage.began is not None


def test_a_signal_ends_a_run_whose_store_hangs(tmp_path, small, s3, proxy):
    hangs = hang_at_a_part(proxy)
    with started(*COMMAND, "convert", small, s3.url("out")) as (process, _):
        wait_for(hangs)
        process.terminate()
        assert (last_words(process), process.returncode) == ([INTERRUPTED], 1)
    proxy.fault = lambda request: None
    ray_reshard.convert(small, s3.url("out"))
    assert keys_of(s3, "out") == converted(small, tmp_path / "new")


def test_ctrl_c_ends_the_python_call_too(small, s3, proxy):
    hangs, threads = hang_at_a_part(proxy), set(threading.enumerate())
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    press = threading.Thread(target=lambda: (wait_for(hangs), os.kill(os.getpid(), signal.SIGINT)))
    press.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            ray_reshard.convert(small, s3.url("out"))
    finally:
        signal.signal(signal.SIGINT, before)
    press.join()
    assert all(thread.daemon for thread in set(threading.enumerate()) - threads)


STUCK = """
import sys, threading
from ray_reshard.cli import interrupts
interrupts._GRACE_SECONDS = float(sys.argv[1])
interrupts.install()
while True:
    try:
        print("stuck", file=sys.stderr, flush=True)
        threading.Event().wait()
    except KeyboardInterrupt:
        pass
"""


@pytest.mark.parametrize(("grace", "signals"), [(0.1, 1), (600, 2)])
def test_time_or_a_second_signal_ends_what_does_not_unwind(grace, signals):
    with started(sys.executable, "-c", STUCK, grace) as (process, _):
        assert process.stderr.readline() == "stuck\n"
        process.send_signal(signal.SIGINT)
        if signals > 1:  # One that comes at once is taken for an echo of the first.
            wait_for(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None)
        assert (last_words(process)[-1], process.returncode) == ("Error: Interrupted.", 1)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_local_cluster_ends_with_its_driver(small, s3, proxy, number):
    hangs = hang_at_a_part(proxy)
    with started(*COMMAND, "convert", small, s3.url("out"), "--ray", "local") as (process, alive):
        wait_for(hangs, seconds=240)
        assert len(alive()) > 4
        process.send_signal(number)
        assert last_words(process) == [INTERRUPTED] * (number == signal.SIGTERM)
        wait_for(lambda: not alive(), seconds=SOON)
