"""A real Ray cluster on this machine, each node behind a rate-limited proxy of its own."""

import os
import sys
import threading
import time
from contextlib import ExitStack

from ray.autoscaler.v2.sdk import get_cluster_status
from ray.cluster_utils import Cluster

import ray_reshard
from benchmarks.harness import MEMORY_BACKED, MIB, print_table, scratch
from benchmarks.models import write_llama
from ray_reshard.runtime.executor import open_executor
from tests.support.minio import running_minio
from tests.support.proxy import running_proxy

RATE = 30_000_000
_NODE = {"object_store_memory": 100 * MIB}


def moved(proxy):
    return sum(request.sent + request.received for request in proxy.requests)


class Bench:
    def __init__(self, stack, bucket):
        self.stack, self.bucket, self.links = stack, bucket, []
        self.driver = stack.enter_context(running_proxy(bucket.server.port))
        head = {**_NODE, "num_cpus": 0, "include_dashboard": False}
        self.cluster = Cluster(initialize_head=True, head_node_args=head)
        stack.callback(self.cluster.shutdown)
        stack.enter_context(open_executor(self.cluster.address))

    def add_node(self):
        link = self.stack.enter_context(running_proxy(self.bucket.server.port))
        link.rate = RATE
        # A node keeps the variables that it starts with.
        os.environ["AWS_ENDPOINT_URL"] = link.endpoint
        self.cluster.add_node(**_NODE, num_cpus=2)
        os.environ["AWS_ENDPOINT_URL"] = self.driver.endpoint
        self.links.append(link)

    def convert(self):
        for proxy in (self.driver, *self.links):
            proxy.requests.clear()
        source, target = self.bucket.url("whole"), self.bucket.url("out")
        seconds = ray_reshard.convert(source, target, tp=2, ray="auto").seconds
        self.bucket.fs.rm(target, recursive=True)
        return seconds

    def warm_up(self):
        """Start every worker, which on two cores takes as long as the run itself."""
        for link in self.links:
            link.rate = None
        self.convert()
        for link in self.links:
            link.rate = RATE

    def steady(self, baseline=None):
        self.warm_up()
        seconds, nodes = self.convert(), len(self.links)
        busy = min(moved(link) for link in self.links) / RATE / seconds
        share = moved(self.driver) / sum(map(moved, self.links))
        source = self.bucket.url("whole")
        model = ray_reshard.plan(source, tp=2, nodes=nodes, bandwidth=RATE).estimate.seconds
        speed_up = f"{(baseline or seconds) / seconds:.2f}x"
        figures = [f"{seconds:.1f} s", speed_up, f"{busy:.0%}", f"{share:.3%}", f"{model} s"]
        return seconds, [nodes, *figures]

    def joining(self):
        """Return the tasks that the autoscaler saw waiting, and a new node's share of the bytes."""
        run = threading.Thread(target=self.convert)
        run.start()
        time.sleep(3)
        demands = get_cluster_status(self.cluster.address).resource_demands.ray_task_actor_demand
        waiting = sum(bundle.count for demand in demands for bundle in demand.bundles_by_count)
        self.add_node()
        run.join()
        return waiting, moved(self.links[-1]) / sum(map(moved, self.links))


def main(gib=0.8):
    with ExitStack() as stack:
        folder = stack.enter_context(scratch(MEMORY_BACKED))
        server = stack.enter_context(running_minio(folder / "minio"))
        os.environ.update(server.environment)
        bucket = server.new_bucket()
        ray_reshard.convert(write_llama(folder / "whole", gib), bucket.url("whole"))
        bench = Bench(stack, bucket)
        bench.add_node()
        alone, one = bench.steady()
        waiting, share = bench.joining()
        bench.add_node()
        bench.add_node()
        together, four = bench.steady(alone)
        header = ["nodes", "time", "speed-up", "least busy link", "driver's bytes", "estimate"]
        print_table(f"Nodes with links of {RATE / 1e6:.0f} MB/s", header, [one, four])
        bench.links[0].rate = RATE // 50
        slowed = bench.convert()
        rows = [
            ["tasks that the autoscaler saw waiting for one node", waiting],
            ["bytes moved by a second node that joined after 3 s", f"{share:.0%}"],
            ["one of four links at 1/50 of the rate", f"{slowed:.1f} s"],
            ["three full links would take", f"{together * 4 / 3:.1f} s"],
        ]
        print_table("A changing cluster", ["case", "result"], rows)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
