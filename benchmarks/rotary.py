"""The rotary transform against a plain reshard, on shards that are cut inside heads."""

import argparse
import json

from benchmarks.harness import MEMORY_BACKED, RESHARD, measure, print_table, race, remove, scratch
from benchmarks.models import write_llama

# Neither divides the 32 query heads or the 8 KV heads.
SOURCE_RANKS, TARGET_RANKS = 3, 5
CASES = {"whole model": [], "q and k alone": ["--include", "*.[qk]_proj.weight"]}


def layout_file(folder, order):
    """Write what --fsdp means, with the transform to that order of rows if one is given."""
    steps = [
        {"op": "rotary", "match": f"*.{role}_proj.weight", "head_size": 128, "to": order}
        for role in ("qk" if order else "")
    ]
    rules = [{"match": "*", "storage": "fsdp"}]
    path = folder / f"{order}.yaml"
    path.write_text(
        json.dumps({"mesh": {"fsdp": TARGET_RANKS}, "rules": rules, "transforms": steps})
    )
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", default=MEMORY_BACKED)
    options = parser.parse_args()
    with scratch(options.folder) as folder:
        whole, source, target = (
            write_llama(folder / "whole", options.gib),
            folder / "in",
            folder / "out",
        )
        measure([*RESHARD, "convert", whole, source, "--to", "dcp", "--fsdp", SOURCE_RANKS])
        remove(whole)
        rows = []
        for case, selection in CASES.items():
            command = [*RESHARD, "convert", source, target, "--to", "dcp", *selection, "--layout"]
            commands = {
                order: [*command, layout_file(folder, order)] for order in (None, "halves", "pairs")
            }
            runs = race(commands, before=lambda: remove(target), rounds=options.rounds)
            plain = runs.pop(None).seconds
            cells = (f"{run.seconds:.2f} s ({run.seconds / plain:.2f}x)" for run in runs.values())
            rows.append([case, f"{plain:.2f} s", *cells])
    title = (
        f"Rotary transform, DCP from {SOURCE_RANKS} ranks to {TARGET_RANKS}, {options.gib:g} GiB"
    )
    print_table(title, ["tensors", "plain reshard", "to halves", "to pairs"], rows)


if __name__ == "__main__":
    main()
