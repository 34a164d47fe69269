"""Resharding beside `cp` and the usual script, in memory-backed storage and on disk."""

import os
import sys

from benchmarks.harness import (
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

_USUAL = [ROOT / ".venv-interop/bin/python", ROOT / "benchmarks/usual_script.py"]


def copy_command(source, target, *, sync):
    """cp on the same files, two at a time."""
    copy = 'mkdir "$1" && ls "$0"/*.safetensors | xargs -P 2 -I FILE cp --reflink=never FILE "$1"'
    return ["sh", "-c", copy + ' && sync "$1"/*' * sync, source, target]


def compare(folder, gib, *, on_disk):
    whole, four, out = write_llama(folder / "whole", gib), folder / "tp4", folder / "out"
    measure([*RESHARD, "convert", whole, four, "--tp", 4])

    def start_clean():
        remove(out)
        os.sync()

    rows = []
    for case, source, degree in (
        ("TP 4 to 2", four, 2),
        ("TP 4 to 8", four, 8),
        ("1 to 4", whole, 4),
    ):
        commands = {
            "cp": copy_command(source, out, sync=on_disk),
            "ours": [*RESHARD, "convert", source, out, "--tp", degree],
        }
        runs = race(commands, before=start_clean, rounds=3 if on_disk else 5)
        ours, copy = runs["ours"], runs["cp"]
        row = [case, f"{ours.seconds:.2f} s", f"{ours.peak / MIB:.0f} MiB", f"{copy.seconds:.2f} s"]
        row.append(f"{ours.seconds / copy.seconds:.2f}x")
        if not on_disk:
            usual = race({"": [*_USUAL, source, out, degree]}, before=start_clean, rounds=1)[""]
            row += [f"{usual.seconds:.1f} s, {usual.peak / MIB:,.0f} MiB"]
            row += [f"{usual.seconds / ours.seconds:.1f}x"]
        rows.append(row)
    header = ["case", "ray-reshard", "peak memory", "cp + sync" if on_disk else "cp", "ratio"]
    size = (whole / "model.safetensors").stat().st_size / (1 << 30)
    title = f"{size:.1f} GiB {'on disk' if on_disk else 'in memory-backed storage'}"
    print_table(title, header + ["usual script", "speed-up"] * (not on_disk), rows)


def main(gib=4.0):
    for parent in (MEMORY_BACKED, ROOT):
        with scratch(parent) as folder:
            compare(folder, gib, on_disk=parent == ROOT)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
