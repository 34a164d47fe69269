"""Timing whole processes, and printing results beside their baselines."""

import json
import mmap
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RESHARD = [str(Path(sys.executable).with_name("ray-reshard"))]
MIB, GIB = 1 << 20, 1 << 30
MEMORY_BACKED = "/dev/shm"

# A child inherits its parent's peak memory, so a small parent stands between.
_MEASURE = """
import json, os, subprocess, sys, time
started = time.perf_counter()
child = subprocess.Popen(sys.argv[2:])
_, status, usage = os.wait4(child.pid, 0)
result = [time.perf_counter() - started, usage.ru_maxrss * 1024]
result += [usage.ru_utime + usage.ru_stime, usage.ru_utime]
json.dump(result, open(sys.argv[1], "w"))
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass
class Run:
    seconds: float
    peak: int
    """The resident bytes of the largest process."""
    processor: float
    """The seconds of processor time, with those of children."""
    user: float
    """Those of them outside the kernel."""
    stdout: str
    best: float = 0.0
    """Of a race: the shortest time."""

    def __str__(self):
        return f"{self.best:.2f}, {self.seconds:.2f} s"

    def against(self, baseline, scale=1):
        """Return the ratios of the best times, of the medians, and of the processor times."""
        pairs = [(getattr(self, name), getattr(baseline, name)) for name in _COMPARED]
        return [f"{ours / theirs / scale:.2f}x" for ours, theirs in pairs]


_COMPARED = ("best", "seconds", "processor")
RATIOS = ["ratio of the best", "of the medians", "of processor time"]


def earlier_release():
    """Return the command of the checkout that EARLIER names, to compare with, or None."""
    folder = os.environ.get("EARLIER")
    return folder and ["env", f"PYTHONPATH={Path(folder).resolve()}", *RESHARD]


def measure(command, env=None):
    with tempfile.NamedTemporaryFile() as figures:
        result = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _MEASURE, figures.name, *map(str, command)],
            env=os.environ | (env or {}),
            capture_output=True,
            text=True,
        )
        if result.returncode:
            raise RuntimeError(f"{command} failed:\n{result.stdout}{result.stderr}")
        return Run(*json.load(figures), result.stdout)


def race(commands, *, before, rounds=7):
    """Run named commands in turn, several times. Return each one's medians and top peak."""
    runs = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            before()
            runs[name].append(measure(command))
    return {
        name: Run(
            statistics.median(run.seconds for run in each),
            max(run.peak for run in each),
            statistics.median(run.processor for run in each),
            statistics.median(run.user for run in each),
            each[-1].stdout,
            min(run.seconds for run in each),
        )
        for name, each in runs.items()
    }


def remove(path):
    shutil.rmtree(path, ignore_errors=True)


def make_room(path, gib):
    remove(path)
    touch_memory(gib)


def touch_memory(gib):
    """A virtual machine hands idle memory back to its host, and the first to use it again waits."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
    mmap.mmap(-1, int(gib * GIB), flags).close()


@contextmanager
def scratch(parent=None):
    with tempfile.TemporaryDirectory(prefix="reshard-bench-", dir=parent) as folder:
        yield Path(folder)


def print_table(title, header, rows):
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
