"""The size of a delta, and the time to write one and to rebuild a chain, against a conversion."""

import argparse
import shutil

import ml_dtypes
import numpy as np

import ray_reshard
from benchmarks.harness import (
    MEMORY_BACKED,
    MIB,
    RATIOS,
    RESHARD,
    print_table,
    race,
    remove,
    scratch,
)
from benchmarks.models import write_llama


def train(folder, seed, share):
    """Move that share of the elements in place: nine in ten by one last bit, the rest further."""
    random, file = np.random.default_rng(seed), folder / "model.safetensors"
    with file.open("rb") as opened:
        bits = np.memmap(file, np.uint16, offset=8 + int.from_bytes(opened.read(8), "little"))
    places = np.cumsum(random.geometric(share, int(1.1 * share * len(bits))))
    places = places[places < len(bits)]
    moves = random.geometric(0.9, len(places)) * random.choice([-1, 1], len(places))
    bits[places] += moves.astype(np.uint16)
    bits.flush()


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=2)
    parser.add_argument("--changed", type=float, default=0.01)
    parser.add_argument("--chain", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", default=MEMORY_BACKED)
    options = parser.parse_args()
    weights = 0.02 * np.random.default_rng(0).standard_normal(16 * MIB + 7, np.float32)
    with scratch(options.folder) as folder:
        noise = weights.astype(ml_dtypes.bfloat16).view(np.uint16)
        first = last = write_llama(folder / "0", options.gib, noise)
        step, out = shutil.copytree(first, folder / "step"), folder / "out"

        def against_plain(commands):
            plain = {"plain conversion": [step, out]}
            commands = {name: [*RESHARD, "convert", *c] for name, c in (plain | commands).items()}
            runs = race(commands, before=lambda: remove(out), rounds=options.rounds)
            baseline = runs["plain conversion"]
            return [[n, run, *run.against(baseline), run.peak // MIB] for n, run in runs.items()]

        for number in range(1, options.chain + 1):
            train(step, number, options.changed)
            if number == 1:
                targets = ("delta", "vllm-patch")
                rows = against_plain(
                    {f"--to {t}": [step, out, "--to", t, "--base", first] for t in targets}
                )
            before, last = last, folder / str(number)
            ray_reshard.convert(step, last, to="delta", base=before)
        rows += against_plain(
            {
                "rebuild one delta": [folder / "1", out],
                f"rebuild a chain of {options.chain}": [last, out],
                f"--to delta on a chain of {options.chain - 1}": [
                    step,
                    out,
                    "--to",
                    "delta",
                    "--base",
                    before,
                ],
            }
        )
        assert ray_reshard.diff(last, step).equal
        title = (
            f"Deltas of {size_of(step) / 1024 / MIB:.1f} GiB with {options.changed:.1%} changed, "
            f"each {size_of(last) / size_of(step):.2%} of the model"
        )
    print_table(title, ["case", "best, median", *RATIOS, "peak MiB"], rows)


if __name__ == "__main__":
    main()
