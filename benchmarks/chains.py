"""Peak memory of chains of computations, beside what `plan` projected, in fresh processes.

The arguments are how many random chains to draw, and `large` to add single layers of large models.
"""

import json
import os
import random
import sys
from dataclasses import dataclass
from functools import cache

from benchmarks.computing import weights, write_adapter
from benchmarks.harness import MEMORY_BACKED, MIB, RESHARD, measure, print_table, remove, scratch
from benchmarks.models import llama_config, write_model
from ray_reshard.options import SCHEMES

SMALL = llama_config(1, 1024, 3072, 8, 2, 512)
LAYER_8B = llama_config(1, vocabulary=512)
LAYER_405B = llama_config(1, 16384, 53248, 128, 8, 512)
# How a source is stored. Fused branches are split after a computation, which nests the next one.
FORMS = {
    "bf16": [],
    "fp8": ["--quantize", "fp8"],
    "int4": ["--quantize", "int4"],
    "fused ranks": ["--tp", 2, "--fuse"],
    "Megatron": ["--to", "megatron"],
}
CUTS = ([], ["--tp", 2], ["--fsdp", 3], ["--to", "dcp", "--fsdp", 2])
MEMORIES = ("64KiB", "256KiB", "2MiB", "16MiB", "256MiB")


@dataclass(frozen=True)
class Chain:
    sources: tuple = ("bf16",)
    adapter: str | None = None
    scheme: str | None = None
    cut: tuple = ()
    memory: str = "256MiB"

    @staticmethod
    def draw(seed):
        rng = random.Random(seed)
        sources = tuple(rng.choices([*FORMS], k=rng.randint(1, 3)))
        adapter, scheme = rng.choice([None, "LoRA", "DoRA"]), rng.choice([None, *SCHEMES])
        return Chain(sources, adapter, scheme, tuple(rng.choice(CUTS)), rng.choice(MEMORIES))

    def __str__(self):
        steps = [" + ".join(self.sources), self.adapter, self.scheme, " ".join(map(str, self.cut))]
        return f"{', '.join(filter(None, steps))}, at {self.memory}"


class Site:
    """One model in every form, each made when it is first needed."""

    def __init__(self, folder, config):
        self._folder, self._plain = folder, write_model(folder / "plain", config, weights())
        self.source, self.adapter = cache(self._source), cache(self._adapter)

    def _source(self, form):
        if FORMS[form]:
            measure([*RESHARD, "convert", self._plain, self._folder / form, *FORMS[form]])
        return self._folder / form if FORMS[form] else self._plain

    def _adapter(self, kind):
        write_adapter(self._folder / kind, self._plain, weights(), dora=kind == "DoRA")
        return self._folder / kind

    def run(self, chain, env=None):
        """Return the plan, and the runs of `plan` and of the conversion."""
        sources, out = [*map(self.source, chain.sources)], self._folder / "out"
        options = [*chain.cut, "--memory", chain.memory]
        options += ["--adapter", self.adapter(chain.adapter)] if chain.adapter else []
        options += ["--quantize", chain.scheme] if chain.scheme else []
        command = [*RESHARD, "average" if sources[1:] else "convert", *sources, out, *options]
        asking = [*command, "--plan"] if sources[1:] else [*RESHARD, "plan", *sources, *options]
        planning = measure([*asking, "--json"])
        try:
            return json.loads(planning.stdout), planning, measure(command, env)
        finally:
            remove(out)


def main(count="40", large="large"):
    nested = Chain(("bf16", "bf16"), "LoRA", "int4")
    groups = [("1024 wide", SMALL, [*map(Chain.draw, range(int(count)))])]
    if large == "large":
        tight = [Chain(nested.sources, "LoRA", "int4", memory=m) for m in ("16MiB", "256KiB")]
        groups += [("8B", LAYER_8B, [nested, *tight, Chain(adapter="DoRA", memory="256KiB")])]
        groups += [("405B", LAYER_405B, [nested])]
    rows = []
    for name, config, chains in groups:
        with scratch(None if config is LAYER_405B else MEMORY_BACKED) as folder:
            site = Site(folder, config)
            for number, chain in enumerate(chains):
                # The first of each group has to compile its loops.
                cold = {} if number else {"NUMBA_CACHE_DIR": os.fspath(folder / "cache")}
                plan, planning, run = site.run(chain, cold)
                sizes = (plan["peak_memory_bytes"], run.peak, planning.peak)
                reading = plan["bytes_to_read"] / MIB
                rows.append(
                    [name, chain, *(f"{n / MIB:.0f} MiB" for n in sizes), f"{reading:.0f} MiB"]
                )
                rows[-1] += [f"{run.seconds:.1f} s", "OVER" * (max(sizes) > sizes[0])]
    header = ["layer", "chain", "projected", "peak", "peak of `plan`", "read", "time", ""]
    print_table("Chains of computations", header, rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
