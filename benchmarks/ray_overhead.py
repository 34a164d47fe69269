"""The same local reshard on a running Ray cluster and in threads."""

import os
import statistics
import sys

from ray.cluster_utils import Cluster

import ray_reshard
from benchmarks.harness import MIB, RESHARD, ROOT, print_table, race, remove, scratch
from benchmarks.models import write_llama
from ray_reshard.runtime.executor import open_executor


def compare(source, out, address):
    def start_clean():
        remove(out)
        os.sync()

    def connected(**executor):
        start_clean()
        return ray_reshard.convert(source, out, tp=2, **executor).seconds

    command = [*RESHARD, "convert", source, out, "--tp", 2]
    commands = {"threads": command, "ray": [*command, "--ray", address]}
    whole = {
        name: run.seconds for name, run in race(commands, before=start_clean, rounds=3).items()
    }
    with open_executor(address):
        connected(ray="auto")
        rounds = [(connected(), connected(ray="auto")) for _ in range(3)]
    cases = {
        "driver already connected": map(statistics.median, zip(*rounds, strict=True)),
        "whole command, which imports Ray, connects and starts workers": whole.values(),
    }
    return [
        [case, f"{threads:.2f} s", f"{on_ray:.2f} s", f"{on_ray / threads:.2f}x"]
        for case, (threads, on_ray) in cases.items()
    ]


def main(gib=4.0):
    head = {"num_cpus": 2, "include_dashboard": False, "object_store_memory": 100 * MIB}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        with scratch(ROOT) as folder:
            ray_reshard.convert(write_llama(folder / "whole", gib), folder / "tp4", tp=4)
            remove(folder / "whole")
            rows = compare(folder / "tp4", folder / "out", cluster.address)
    finally:
        cluster.shutdown()
    print_table(
        "TP 4 to 2 on disk, on a running cluster", ["case", "threads", "Ray", "ratio"], rows
    )


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
