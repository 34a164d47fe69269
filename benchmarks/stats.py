"""`stats` against reading the same bytes, from memory and from the disk.

The arguments are the model's size in GiB, and the rounds.
"""

import os
import sys
from functools import partial

from benchmarks.computing import weights
from benchmarks.harness import MEMORY_BACKED, MIB, RATIOS, RESHARD, print_table, race, scratch
from benchmarks.models import write_llama


def forget(path):
    """Drop a file from the page cache, if it has a disk behind it."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(gib="4", rounds="5"):
    rows = []
    for place, parent in (("memory", MEMORY_BACKED), ("disk, not cached", None)):
        with scratch(parent) as folder:
            file = write_llama(folder, float(gib), noise=weights()) / "model.safetensors"
            commands = {
                "read": ["dd", f"if={file}", "of=/dev/null", "bs=1M"],
                "stats": [*RESHARD, "stats", folder],
            }
            race(commands, before=lambda: None, rounds=1)  # It compiles the loop.
            read, ours = race(commands, before=partial(forget, file), rounds=int(rounds)).values()
            rows.append([place, read, ours, f"{ours.peak / MIB:.0f} MiB", *ours.against(read)])
    print_table(f"stats of {gib} GiB", ["from", "dd", "stats", "peak memory", *RATIOS], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
