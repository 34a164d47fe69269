"""4 ranks to 2, against Paddle's Converter and MindSpore's transform_checkpoints.

Run `python -m benchmarks.paddle_mindspore_peers`. Each peer converts its own format in one
process that loads the source once, and its result is compared with ours.
"""

import argparse
import math
import subprocess
from pathlib import Path

import ray_reshard
from benchmarks.harness import (
    GIB,
    MEMORY_BACKED,
    MIB,
    RESHARD,
    ROOT,
    print_table,
    race,
    remove,
    scratch,
)
from benchmarks.models import llama_config, llama_shapes, write_safetensors

PADDLE = """
import os, pickle, sys
import paddle
from paddle.distributed.auto_parallel.static.converter import Converter
from paddle.distributed.auto_parallel.static.dist_saver import DistributedSaver

source, target, layout = sys.argv[1:]
arrays, pre = DistributedSaver().load(f"{source}/model")
cur = pickle.load(open(layout, "rb"))
os.mkdir(target)
for rank in range(2):
    paddle.distributed.get_rank = lambda: rank
    for suffix, content in (("pdparams", Converter(arrays, pre, cur).convert()), ("pdattr", cur)):
        with open(f"{target}/model_dist{rank}.{suffix}", "wb") as file:
            pickle.dump(content, file)
    del content
"""
MINDSPORE = """
import shutil, sys
import mindspore

source, target, layout = sys.argv[1:]
mindspore.transform_checkpoints(source, target, "net", f"{source}/strategy.ckpt", layout)
shutil.copy(layout, target)
"""
PEERS = {
    "Paddle's Converter": ("paddle-static", "model_dist0.pdattr", ".venv-interop", PADDLE),
    "MindSpore's transform_checkpoints": (
        "mindspore",
        "strategy.ckpt",
        ".venv-mindspore",
        MINDSPORE,
    ),
}
RULES = [
    {"match": "*norm.weight"},
    {"match": "*.o_proj.weight", "shard": [None, "tp"]},
    {"match": "*.down_proj.weight", "shard": [None, "tp"]},
    {"match": "*", "shard": ["tp", None]},
]


def write_source(folder, gib):
    """Layers of 84 MiB. MindSpore widens bfloat16 as it converts, so the peers get float16."""
    config = llama_config(math.ceil(gib * GIB / (84 * MIB)), 2048, 5632, 32, 4, 8000)
    tensors = {name: ("BF16", shape) for name, shape in llama_shapes(config).items()}
    write_safetensors(folder / "model.safetensors", tensors)
    return folder


def compare(peer, whole, folder, rounds):
    to, layout_name, environment, script = PEERS[peer]
    source, expected, target = folder / "source", folder / "expected", folder / "target"
    for path, degree in ((source, 4), (expected, 2)):
        layout = {"mesh": {"tp": degree}, "rules": RULES}
        ray_reshard.convert(whole, path, to=to, layout=layout, dtype="fp16")
    layout = expected / layout_name
    commands = {
        "cp -r": ["cp", "-r", source, target],
        "ray-reshard": [*RESHARD, "convert", source, target, "--to", to, "--layout", layout],
        peer: [ROOT / environment / "bin/python", "-c", script, source, target, layout],
    }
    runs = race(commands, before=lambda: remove(target), rounds=rounds)
    subprocess.run([*RESHARD, "diff", expected, target], check=True, capture_output=True)
    size = sum(path.stat().st_size for path in source.rglob("*") if path.is_file())
    ours = runs["ray-reshard"]
    print_table(
        f"{to}, 4 ranks to 2, {size / GIB:.2f} GiB",
        ["", "seconds", "time against ours", "peak MiB", "memory against ours"],
        [
            [
                name,
                f"{run.seconds:.2f}",
                f"{run.seconds / ours.seconds:.1f}x",
                run.peak // MIB,
                f"{run.peak / ours.peak:.1f}x",
            ]
            for name, run in runs.items()
        ],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=MEMORY_BACKED, help="where to put the files")
    arguments = parser.parse_args()
    with scratch(arguments.folder) as root:
        whole = write_source(root / "whole", arguments.gib)
        for peer in PEERS:
            with scratch(root) as folder:
                compare(peer, whole, folder, arguments.rounds)


if __name__ == "__main__":
    main()
