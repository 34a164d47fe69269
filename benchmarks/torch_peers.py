"""A distributed checkpoint of 4 ranks, to 2 ranks and to one file: against torch's own ways.

Needs torch:  .venv-interop/bin/python -m benchmarks.torch_peers [--gib 2] [--dir DIR]
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import GIB, MIB, RESHARD, print_table, race, remove, scratch

WIDTH = 2048
LAYER = {"qkv": (3072, WIDTH), "o": (WIDTH, WIDTH), "up": (11264, WIDTH), "down": (WIDTH, 5632)}
LAYER_BYTES = sum(2 * rows * columns for rows, columns in LAYER.values())


def peer(role, *args):
    return [sys.executable, "-m", "benchmarks.torch_peers", "--peer", role, *map(str, args)]


def run_peer(role, *args):
    """Ranks are forked after the import, which spares torch paying for it on each of them."""
    import torch.distributed.checkpoint.format_utils as format_utils
    import torch.distributed.tensor
    import torch.multiprocessing

    if role == "merge":
        Path(args[1]).mkdir()
        format_utils.dcp_to_torch_save(args[0], f"{args[1]}/model.pt")
    elif role != "import":
        ranks = {"make": 4, "reshard": 2}[role]
        with scratch() as folder:
            torch.multiprocessing.start_processes(
                run_rank, (ranks, f"file://{folder}/store", role, *args), ranks, start_method="fork"
            )


def run_rank(rank, ranks, store, role, source, target, layers):
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, empty, init_device_mesh

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    state = {
        f"layers.{layer}.{name}": empty(
            shape, dtype=torch.bfloat16, device_mesh=mesh, placements=[Shard(0)]
        )
        for layer in range(int(layers))
        for name, shape in LAYER.items()
    }
    if role == "make":
        torch.manual_seed(rank)
        for tensor in state.values():
            tensor.to_local().view(torch.int64).random_()
    else:
        dcp.load(state, checkpoint_id=source)
    dcp.save(state, checkpoint_id=target)
    dist.destroy_process_group()


def require_same(first, second):
    subprocess.run([*RESHARD, "diff", first, second], check=True, capture_output=True)


def compare(folder, layers, rounds):
    source, target = folder / "source", folder / "target"
    subprocess.run(peer("make", "-", source, layers), check=True)
    convert = [*RESHARD, "convert", source, target]
    contests = {
        "4 ranks to 2": ([*convert, "--to", "dcp", "--fsdp", "2"], "dcp.load + dcp.save", 2),
        "merge": ([*convert, "--to", "torch"], "dcp_to_torch_save", 1),
    }
    commands = {
        "import": peer("import"),
        "cp": ["cp", "-r", "--reflink=never", source, target],
        "dcp.load + dcp.save": peer("reshard", source, target, layers),
        "dcp_to_torch_save": peer("merge", source, target),
        **{job: command for job, (command, _, _) in contests.items()},
    }

    def clear():
        remove(target)
        os.sync()

    runs = race(commands, before=clear, rounds=rounds)
    for command, _, _ in contests.values():
        clear()
        subprocess.run(command, check=True, capture_output=True)
        require_same(source, target)
    rows = []
    for job, (_, rival, processes) in contests.items():
        ours, theirs = runs[job], runs[rival]
        rows.append(
            [
                job,
                f"{ours.seconds:.2f} s, {ours.peak / MIB:.0f} MiB",
                f"{rival}: {theirs.seconds:.2f} s, {processes} x {theirs.peak / MIB:.0f} MiB",
                f"{theirs.seconds / ours.seconds:.1f}x",
                f"{(theirs.seconds - runs['import'].seconds) / ours.seconds:.1f}x",
                f"1/{theirs.peak / ours.peak:.0f}",
            ]
        )
    print_table(
        f"Against PyTorch, {layers * LAYER_BYTES / GIB:.2f} GiB of bfloat16 "
        f"(cp: {runs['cp'].seconds:.2f} s; importing torch: {runs['import'].seconds:.2f} s)",
        ["job", "ray-reshard", "torch", "faster by", "without the import", "memory of one process"],
        rows,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dir", help="where the checkpoints are written")
    parser.add_argument("--peer", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        run_peer(*options.peer)
        return
    with scratch(options.dir) as folder:
        compare(folder, int(-(-options.gib * GIB // LAYER_BYTES)), options.rounds)


if __name__ == "__main__":
    main()
