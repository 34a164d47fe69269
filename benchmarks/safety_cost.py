"""What checksums and the journal cost: the headline conversion, with and without them.

The product has no switch for either, so the other runs take them out of the running program.
All runs make their files durable before they rename them.

    python -m benchmarks.safety_cost [--gib 4] [--rounds 5] [--disk FOLDER]
"""

import argparse
import sys
from pathlib import Path

import ray_reshard
from benchmarks.harness import MEMORY_BACKED, print_table, race, remove, scratch
from benchmarks.models import write_llama

_START = """
import functools, os
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
from ray_reshard.runtime import checksums, copying
from ray_reshard.target import commit, staging

def replace(module, name, value):
    getattr(module, name)
    setattr(module, name, value)
"""
_NO_CHECKSUMS = """
replace(copying, "CopyJob", functools.partial(copying.CopyJob, checksums=False))
for name in ("pack", "encode"):
    replace(checksums, name, lambda *arguments: b"")
"""
_NO_JOURNAL = """
replace(staging, "record", lambda *arguments: None)
replace(staging.Journal, "flush", lambda self: None)
replace(commit, "_require_own_record", lambda *arguments: None)
"""
_RUN = """
from ray_reshard.__main__ import main
main()
"""
VARIANTS = {
    "as shipped": "",
    "without checksums": _NO_CHECKSUMS,
    "without the journal": _NO_JOURNAL,
    "without both": _NO_CHECKSUMS + _NO_JOURNAL,
}


def rows_for(place, parent, gib, rounds):
    with scratch(parent) as folder:
        source, target = write_llama(folder / "source", gib), folder / "target"
        arguments = ["convert", source, target, "--tp", 4]
        commands = {
            name: [sys.executable, "-c", _START + change + _RUN, *arguments]
            for name, change in VARIANTS.items()
        }
        runs = race(commands, before=lambda: remove(target), rounds=rounds)
    shipped = runs["as shipped"].seconds
    return [
        [place, name, f"{run.seconds:.2f}", f"{1 - run.seconds / shipped:.1%}"]
        for name, run in runs.items()
    ]


def receipt_rows(gib, rounds):
    """The same files as a source with their receipt, and through links without it."""
    rows = []
    with scratch(MEMORY_BACKED) as folder:
        ours, bare, target = folder / "ours", folder / "bare", folder / "target"
        ray_reshard.convert(write_llama(folder / "source", gib), ours, tp=4)
        remove(folder / "source")
        bare.mkdir()
        for file in filter(Path.is_file, ours.iterdir()):
            (bare / file.name).symlink_to(file)
        programs = {
            "convert --tp 2": f"convert(sys.argv[1], {str(target)!r}, tp=2)",
            "load one rank of 4": "load(sys.argv[1], tp=4, rank=1)",
        }
        for name, call in programs.items():
            command = [sys.executable, "-c", f"import sys, ray_reshard; ray_reshard.{call}"]
            commands = {"with": [*command, ours], "without": [*command, bare]}
            runs = race(commands, before=lambda: remove(target), rounds=rounds)
            checked, plain = runs["with"].seconds, runs["without"].seconds
            rows.append([name, f"{checked:.2f}", f"{plain:.2f}", f"{checked / plain - 1:.1%}"])
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gib", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--disk", help="A folder on a disk. Default: the temporary one.")
    arguments = parser.parse_args()
    title = f"Checking a source of {arguments.gib:g} GiB against its receipt, in memory"
    columns = ["run", "median seconds", "without the receipt", "more time"]
    print_table(title, columns, receipt_rows(arguments.gib, arguments.rounds))
    rows = [
        *rows_for("memory", MEMORY_BACKED, arguments.gib, arguments.rounds),
        *rows_for("disk", arguments.disk, arguments.gib, arguments.rounds // 2 + 1),
    ]
    title = f"Checksums and the journal: {arguments.gib:g} GiB to --tp 4"
    print_table(title, ["files in", "run", "median seconds", "share of the time saved"], rows)


if __name__ == "__main__":
    main()
