"""The baseline that people write: load all, concatenate, split, save."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def cut_dimension(name):
    if "norm" in name:
        return None
    return 1 if "o_proj" in name or "down_proj" in name else 0


def main(source, target, degree):
    shards = [load_file(file) for file in sorted(Path(source).glob("*.safetensors"))]
    whole = {
        name: tensor
        if cut_dimension(name) is None
        else torch.cat([shard[name] for shard in shards], cut_dimension(name))
        for name, tensor in shards[0].items()
    }
    Path(target).mkdir()
    for rank in range(degree):
        local = {
            name: tensor
            if cut_dimension(name) is None
            else tensor.chunk(degree, cut_dimension(name))[rank].contiguous()
            for name, tensor in whole.items()
        }
        save_file(local, Path(target, f"rank-{rank:05}.safetensors"))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
