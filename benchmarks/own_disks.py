"""Resharding between nodes' own disks, each node in a network of its own behind a slow link."""

import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import ray_reshard
from benchmarks.harness import MEMORY_BACKED, MIB, print_table, scratch
from benchmarks.models import write_llama
from tests.support.own_disks import entering, own_network, running_nodes

RATE = "160mbit"
NODES = 4
# The driver stays connected, and converts twice so that the workers have started.
_TIMED = """
import sys, time, ray, ray_reshard
from ray_reshard.target.folder import reaching
address, source, target, order, tp, counters = sys.argv[1:]
def received():
    lines = open(f"/proc/{counters}/net/dev").read().splitlines()
    return sum(int(line.split()[9]) for line in lines if line.strip().startswith("to"))
options = {"ray": address, "node_order": order, "tp": int(tp)}
with reaching([source, target, target + "-warm"], address):
    ray_reshard.convert(source, target + "-warm", include="*.0.self_attn.*", **options)
    before, report = received(), ray_reshard.convert(source, target, **options)
    print(report.seconds, report.bytes_written, received() - before)
"""


def _shell(network, script):
    subprocess.run([*entering(network), "sh", "-ec", script], check=True)


def _networks(stack):
    """Return a switch's network, and those of the nodes on it. Each link is limited both ways."""
    switch, *nodes = (stack.enter_context(own_network()) for _ in range(NODES + 1))
    limit = f"root tbf rate {RATE} burst 256kb latency 5ms"
    _shell(switch, "ip link add switch type bridge; ip link set switch up")
    for number, node in enumerate(nodes):
        port = f"to{number}"
        _shell(
            switch,
            f"ip link add {port} type veth peer name wire netns {node};"
            f"ip link set {port} master switch up; tc qdisc add dev {port} {limit}",
        )
        _shell(
            node,
            f"ip addr add 10.77.0.{number + 1}/24 dev wire; ip link set wire up;"
            f"tc qdisc add dev wire {limit}",
        )
    return switch, nodes


def _spread(cluster, ranks, name, nodes):
    for file in filter(Path.is_file, ranks.iterdir()):
        home = cluster.disks[nodes[int(file.stem[-5:]) if "rank-" in file.name else 0]] / name
        home.mkdir(exist_ok=True)
        shutil.copy(file, home)
    return cluster.url(name)


def main(gib=0.8):
    with ExitStack() as stack:
        folder, (switch, networks) = stack.enter_context(scratch(MEMORY_BACKED)), _networks(stack)
        addresses = [f"10.77.0.{number + 1}" for number in range(NODES)]
        cluster = stack.enter_context(running_nodes(folder / "nodes", networks, addresses))
        whole = write_llama(folder / "whole", gib)
        for tp in (2, 4):
            ray_reshard.convert(whole, folder / f"tp{tp}", tp=tp)
        four = _spread(cluster, folder / "tp4", "four", [0, 1, 2, 3])
        cases = {
            "TP 4, all from one node to another": (
                _spread(cluster, folder / "tp4", "one", [0] * 4),
                "n1",
                4,
            ),
            "TP 4, each rank to the next of four nodes": (four, "n1,n2,n3,n0", 4),
            "TP 2 on two nodes to TP 4 on the others": (
                _spread(cluster, folder / "tp2", "two", [0, 1]),
                "n2,n3",
                4,
            ),
            "TP 4, each rank stays on its node": (four, "n0,n1,n2,n3", 4),
        }
        rows, baseline = [], None
        for number, (case, (source, order, tp)) in enumerate(cases.items()):
            arguments = (cluster.address, source, cluster.url(f"out{number}"), order, tp, switch)
            seconds, written, moved = map(float, cluster.python("-c", _TIMED, *arguments).split())
            baseline = baseline or seconds
            figures = [f"{seconds:.1f} s", f"{baseline / seconds:.2f}x", f"{moved / written:.3f}"]
            rows.append([case, *figures])
        title = f"{written / MIB:.0f} MiB between nodes' own disks, with links of {RATE}"
        print_table(title, ["case", "time", "speed-up", "bytes on the wire per byte written"], rows)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
