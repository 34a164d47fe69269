"""Resharding beside `cp` and the usual script, in memory-backed storage and on disk."""

import os
import sys
import time

from benchmarks.harness import (
    GIB,
    MEMORY_BACKED,
    MIB,
    RESHARD,
    ROOT,
    measure,
    print_table,
    race,
    remove,
    scratch,
)
from benchmarks.models import write_llama

_CASES = {"TP 4 to 2": ("tp4", 2), "TP 4 to 8": ("tp4", 8), "one file to TP 4": ("whole", 4)}
_USUAL = [ROOT / ".venv-interop/bin/python", ROOT / "benchmarks/usual_script.py"]


def copy_command(source, target, *, sync):
    """cp on the same files, two at a time."""
    copy = 'mkdir "$1" && ls "$0"/*.safetensors | xargs -P 2 -I FILE cp --reflink=never FILE "$1"'
    return ["sh", "-c", copy + ' && sync "$1"/*' * sync, source, target]


def compare(folder, *, on_disk, rest=0):
    """Return a row for each case. `rest` is the seconds between removing an output and a run."""

    def start_clean():
        remove(folder / "out")
        os.sync()
        time.sleep(rest)

    rows = []
    for case, (name, degree) in _CASES.items():
        source, out = folder / name, folder / "out"
        commands = {
            "cp": copy_command(source, out, sync=on_disk),
            "ours": [*RESHARD, "convert", source, out, "--tp", degree],
        }
        copy, ours = race(commands, before=start_clean, rounds=3).values()
        row = [case, f"{ours.seconds:.2f} s", f"{ours.peak / MIB:.0f} MiB", f"{copy.seconds:.2f} s"]
        row.append(f"{ours.seconds / copy.seconds:.2f}x")
        if not (on_disk or rest):
            start_clean()
            usual = measure([*_USUAL, source, out, degree])
            row += [f"{usual.seconds:.1f} s, {usual.peak / GIB:.1f} GiB"]
            row += [f"{usual.seconds / ours.seconds:.1f}x"]
        rows.append(row)
    return rows


def make_sources(folder, gib):
    whole = write_llama(folder / "whole", gib)
    measure([*RESHARD, "convert", whole, folder / "tp4", "--tp", 4])
    return f"{(whole / 'model.safetensors').stat().st_size / GIB:.1f} GiB"


def main(gib=4.0):
    header = ["case", "ray-reshard", "peak memory", "cp", "ratio"]
    with scratch(MEMORY_BACKED) as folder:
        title = f"{make_sources(folder, gib)} in memory-backed storage"
        print_table(title, [*header, "usual script", "speed-up"], compare(folder, on_disk=False))
        # A virtual machine may hand freed memory back to its host within seconds, which makes
        # new pages slow. Resting first puts both programs on such pages from the start.
        print_table(f"{title}, after a rest", header, compare(folder, on_disk=False, rest=5))
    with scratch(ROOT) as folder:
        title = f"{make_sources(folder, gib)} on disk, against cp and sync"
        print_table(title, header, compare(folder, on_disk=True))


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
