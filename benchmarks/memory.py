"""Peak memory beside what `plan` projected, under a cap that the kernel enforces."""

import json
import sys

import yaml

from benchmarks.harness import MEMORY_BACKED, MIB, RESHARD, measure, print_table, remove, scratch
from benchmarks.models import write_safetensors

_COLUMNS = {"mesh": {"tp": 4}, "rules": [{"match": "*", "shard": [None, "tp"]}]}
_TRANSPOSED = _COLUMNS | {"transforms": [{"op": "transpose", "match": "*"}]}


def within_projection(source, out, *options):
    """Return the projected and the measured peak. The projection is a hard limit on the heap."""
    plan = json.loads(measure([*RESHARD, "plan", source, *options, "--json"]).stdout)
    projected = plan["peak_memory_bytes"]
    remove(out)
    capped = ["prlimit", f"--data={projected}", f"--stack={MIB}"]
    return projected, measure([*capped, *RESHARD, "convert", source, out, *options]).peak


def cases(folder, side, memory, formats):
    """One tensor of `side` squared, and a quarter as much again in small ones."""
    small = {f"small.{number}": ("BF16", (side // 8, side // 8)) for number in range(16)}
    whole, out = folder / "model.safetensors", folder / "out"
    write_safetensors(whole, {"large": ("BF16", (side, side)), **small})
    for name, layout in (("columns", _COLUMNS), ("transposed", _TRANSPOSED)):
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(layout))
    bound, columns = ("--memory", memory), ("--layout", folder / "columns.yaml")
    yield "cut along the last axis", within_projection(whole, out, *columns, *bound)
    transposed = ("--layout", folder / "transposed.yaml")
    yield "transposed", within_projection(whole, out, *transposed, *bound)
    yield "cast to fp16", within_projection(whole, out, *columns, "--dtype", "fp16", *bound)
    for to in formats:
        yield f"to {to}", within_projection(whole, out, *columns, "--to", to, *bound)
        yield f"from {to}", within_projection(out, folder / "back", *bound)


def main(side=32768):
    with scratch(MEMORY_BACKED) as folder:
        formats = ["dcp", "torch", "paddle", "paddle-static", "mindspore"]
        rows = [
            [case, f"{projected / MIB:.0f} MiB", f"{peak / MIB:.0f} MiB"]
            for case, (projected, peak) in cases(folder, side, "128MiB", formats)
        ]
    title = "2.5 GiB with one tensor of 2 GiB, at --memory 128MiB"
    print_table(title, ["case", "projected, and the cap", "measured peak"], rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
