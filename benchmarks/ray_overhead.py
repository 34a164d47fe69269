"""The same reshard on a running Ray cluster and in threads, beside an empty Ray script."""

import sys

from ray.cluster_utils import Cluster

import ray_reshard
from benchmarks.harness import MEMORY_BACKED, MIB, RESHARD, print_table, race, remove, scratch
from benchmarks.models import llama_config, write_llama, write_model

# What any program pays, with none of our code.
_NOTHING = """
import ray, sys
ray.init(sys.argv[1])
ray.get([ray.remote(lambda: None).remote() for _ in range(2)])
"""


def main(gib="4", rounds="5"):
    head = {"num_cpus": 2, "include_dashboard": False, "object_store_memory": 100 * MIB}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        with scratch(MEMORY_BACKED) as folder:
            out, sources = folder / "out", {"tiny": folder / "tiny", f"{gib} GiB": folder / "tp4"}
            write_model(folder / "tiny", llama_config(2, 64, 128, 4, 4, 256))
            ray_reshard.convert(write_llama(folder / "whole", float(gib)), folder / "tp4", tp=4)
            remove(folder / "whole")
            commands = {"empty": [sys.executable, "-c", _NOTHING, cluster.address]}
            for name, source in sources.items():
                commands[name, "threads"] = [*RESHARD, "convert", source, out, "--tp", 2]
                commands[name, "ray"] = [*commands[name, "threads"], "--ray", cluster.address]
            runs = race(commands, before=lambda: remove(out), rounds=int(rounds))
    finally:
        cluster.shutdown()
    rows, empty = [], runs["empty"]
    for name in sources:
        on_ray, threads = runs[name, "ray"], runs[name, "threads"]
        best = on_ray.best - threads.best - empty.best
        median = on_ray.seconds - threads.seconds - empty.seconds
        rows.append([name, on_ray, threads, empty, f"{best:.2f}, {median:.2f} s"])
    header = ["model", "on Ray: best, median", "in threads", "an empty Ray script", "beyond both"]
    print_table("Whole commands to TP 2 in memory, on a running cluster", header, rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
