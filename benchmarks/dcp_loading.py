"""Loading live ranks with `dcp_reader`: against a conversion first, and against torch's readers.

Times are from barrier to barrier in ranks that are already running, as a trainer's are. They are
medians, so they leave out the first load's import of ray_reshard.
Needs torch:  .venv-interop/bin/python -m benchmarks.dcp_loading [--layers 8] [--ranks 2]
"""

import argparse
import json
import os
import statistics
import subprocess
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import tensor as dtensor
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

import ray_reshard
from benchmarks.harness import GIB, MEMORY_BACKED, RESHARD, print_table, remove, scratch
from benchmarks.models import llama_config, llama_shapes, write_model
from tests.support.minio import running_minio
from tests.support.proxy import running_proxy

LATENCY = 0.03


def convert(*arguments):
    subprocess.run([*RESHARD, "convert", *map(str, arguments)], check=True, capture_output=True)


def ours(state, source, folder):
    dcp.load(state, storage_reader=ray_reshard.dcp_reader(source))


def torchs(state, source, folder):
    reader = FsspecReader if "://" in source else dcp.FileSystemReader
    dcp.load(state, storage_reader=reader(source))


def converted_first(state, source, folder):
    if dist.get_rank() == 0:
        cut = ("--fsdp", dist.get_world_size())
        convert(source, folder / "out", "--to", "dcp", "--names", "state_dict", *cut)
    dist.barrier()
    torchs(state, str(folder / "out"), folder)


def run_rank(rank, ranks, folder, shapes, source, ways, rounds):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    cut = {"device_mesh": dtensor.init_device_mesh("cpu", (ranks,)), "dtype": torch.bfloat16}
    state = {n: dtensor.zeros(s, placements=[dtensor.Shard(0)], **cut) for n, s in shapes.items()}
    seconds, digests = [[] for _ in ways], set()
    for _ in range(rounds):
        for times, way in zip(seconds, ways, strict=True):
            for tensor in state.values():
                tensor.to_local().zero_()
            dist.barrier()
            started = time.perf_counter()
            way(state, source, folder)
            dist.barrier()
            times.append(time.perf_counter() - started)
            digests.add(tuple(int(t.to_local().view(torch.int16).sum()) for t in state.values()))
            if rank == 0:
                remove(folder / "out")
    assert len(digests) == 1, "the readers disagree"
    if rank == 0:
        (folder / "seconds.json").write_text(json.dumps([*map(statistics.median, seconds)]))
    dist.destroy_process_group()


def compare(folder, layers, ranks, rounds):
    config = llama_config(layers, width=2048, ffn=5632, heads=16, kv_heads=4)
    shapes = llama_shapes(config)
    held = sum(2 * torch.Size(shape).numel() for shape in shapes.values())

    def timed(source, *ways, rounds=rounds):
        (folder / "store").unlink(missing_ok=True)
        arguments = ranks, folder, shapes, str(source), ways, rounds
        torch.multiprocessing.start_processes(run_rank, arguments, ranks, start_method="fork")
        return json.loads((folder / "seconds.json").read_text())

    def row(case, source, rival):
        own, theirs = timed(source, ours, rival)
        other = "convert, then dcp.load" if rival is converted_first else "torch's reader"
        return [case, f"{own:.2f} s", f"{other}: {theirs:.2f} s", f"{theirs / own:.1f}x"]

    write_model(folder / "model", config)
    convert(folder / "model", folder / "megatron", "--to", "megatron", "--tp", 2)
    remove(folder / "model")
    rows = [row("Megatron at TP 2", folder / "megatron", converted_first)]
    # As many ranks as saved it is torch's best case: it reads no chunk that it needs only in part.
    convert(
        folder / "megatron", folder / "dcp", "--to", "dcp", "--names", "state_dict", "--fsdp", ranks
    )
    remove(folder / "megatron")
    rows.append(row("plain DCP on disk", folder / "dcp", torchs))
    with running_minio(folder / "minio") as server, running_proxy(server.port) as proxy:
        os.environ.update(server.environment_for(proxy.endpoint))
        url, proxy.delay = server.new_bucket().upload(folder / "dcp", "dcp"), LATENCY
        remove(folder / "dcp")
        rows.append(row(f"plain DCP on MinIO, {LATENCY * 1000:.0f} ms", url, torchs))
        proxy.requests.clear()
        timed(url, ours, rounds=1)
        reads = [request.received for request in proxy.requests if request.is_read]
    print_table(
        f"Loading {held / GIB:.2f} GiB into {ranks} ranks (from MinIO, in {len(reads)} requests "
        f"for {sum(reads) / held:.3f}x the bytes that they hold)",
        ["source", "dcp_reader", "against", "faster by"],
        rows,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", default=MEMORY_BACKED)
    options = parser.parse_args()
    with scratch(options.folder) as folder:
        compare(folder, options.layers, options.ranks, options.rounds)


if __name__ == "__main__":
    main()
