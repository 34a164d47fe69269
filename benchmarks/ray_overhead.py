"""The same local reshard on a running Ray cluster and in threads."""

import os
import statistics
import sys

from ray.cluster_utils import Cluster

import ray_reshard
from benchmarks.harness import MIB, RATIOS, RESHARD, ROOT, Run, print_table, race, remove, scratch
from benchmarks.models import write_llama
from ray_reshard.runtime.executor import open_executor

# What any program pays, with none of our code.
_NOTHING = """
import ray, sys
ray.init(sys.argv[1])
ray.get([ray.remote(lambda: None).remote() for _ in range(2)])
"""


def compare(source, out, address):
    def start_clean():
        remove(out)
        os.sync()

    def connected(**executor):
        start_clean()
        return ray_reshard.convert(source, out, tp=2, **executor).seconds

    command = [*RESHARD, "convert", source, out, "--tp", 2]
    commands = {"threads": command, "ray": [*command, "--ray", address]}
    commands["nothing"] = [sys.executable, "-c", _NOTHING, address]
    threads, on_ray, nothing = race(commands, before=start_clean).values()
    with open_executor(address):
        connected(ray="auto")
        ours, theirs = zip(*[(connected(), connected(ray="auto")) for _ in range(7)], strict=True)
    near, far = (Run(statistics.median(t), 0, 1, 1, "", min(t)) for t in (ours, theirs))
    return [
        ["whole command", on_ray, threads, *on_ray.against(threads)[:2]],
        ["driver already connected", far, near, *far.against(near)[:2]],
        [
            "a script that only runs two empty tasks",
            nothing,
            threads,
            *nothing.against(threads)[:2],
        ],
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
        "TP 4 to 2 on disk, on a running cluster", ["case", "Ray", "threads", *RATIOS[:2]], rows
    )


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
