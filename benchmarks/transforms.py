"""What fusing, casting and transposing add to a reshard, beside `cp`."""

import sys

import yaml

from benchmarks.copy_speed import copy_command
from benchmarks.harness import (
    MEMORY_BACKED,
    MIB,
    RATIOS,
    RESHARD,
    make_room,
    measure,
    print_table,
    race,
    remove,
    scratch,
)
from benchmarks.models import write_llama

_WIDENED = "`--dtype fp32`, for each byte read or written"
_TRANSPOSED = {
    "mesh": {"tp": 2},
    "transforms": [{"op": "transpose", "match": "*_proj.weight"}],
    "rules": [
        {"match": "*norm.weight"},
        {"match": "*.o_proj.weight", "shard": ["tp", None]},
        {"match": "*.down_proj.weight", "shard": ["tp", None]},
        {"match": "*_proj.weight", "shard": [None, "tp"]},
        {"match": "*", "shard": ["tp", None]},
    ],
}


def main(gib=4.0, rounds=7):
    with scratch(MEMORY_BACKED) as folder:
        source, out, layout = folder / "tp4", folder / "out", folder / "transposed.yaml"
        measure([*RESHARD, "convert", write_llama(folder / "whole", gib), source, "--tp", 4])
        remove(folder / "whole")
        layout.write_text(yaml.safe_dump(_TRANSPOSED))
        options = {
            "none": ("--tp", 2),
            "`--fuse`": ("--tp", 2, "--fuse"),
            "`--dtype fp16`": ("--tp", 2, "--dtype", "fp16"),
            _WIDENED: ("--tp", 2, "--dtype", "fp32"),
            "every projection transposed": ("--layout", layout),
        }
        commands = {
            case: [*RESHARD, "convert", source, out, *each] for case, each in options.items()
        }
        commands["cp"] = copy_command(source, out, sync=False)
        race(commands, before=lambda: remove(out), rounds=1)  # It compiles the loops.
        runs = race(commands, before=lambda: make_room(out, 2.2 * gib), rounds=int(rounds))
    rows = [
        [
            case,
            run,
            f"{run.peak / MIB:.0f} MiB",
            *run.against(runs["cp"], 1.5 if case == _WIDENED else 1),
        ]
        for case, run in runs.items()
    ]
    header = ["transform", "best, median", "peak memory", *RATIOS]
    print_table("Transforms during TP 4 to 2, against cp", header, rows)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
