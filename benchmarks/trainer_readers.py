"""Publishing from torch_checkpointing and from Megatron-FSDP, against a plain DCP of the model.

Real ranks of torch save all three with Adam's moments, the first with torch_checkpointing itself.
Megatron-FSDP's is a DCP of its names and shapes.
"""

import argparse
import json
import os
import subprocess
from pathlib import Path

from benchmarks.harness import (
    GIB,
    MEMORY_BACKED,
    MIB,
    RATIOS,
    RESHARD,
    ROOT,
    print_table,
    race,
    remove,
    scratch,
)
from benchmarks.models import llama_config, llama_shapes

_INTEROP = ROOT / ".venv-interop"
_RANKS = 4
_MOMENTS = ("exp_avg", "exp_avg_sq")
_OF_MEGATRON = {
    "model.embed_tokens": "embedding.word_embeddings",
    "model.norm": "decoder.final_layernorm",
    "model.layers": "decoder.layers",
    "lm_head": "output_layer",
    "post_attention_layernorm": "pre_mlp_layernorm",
    "self_attn.o_proj": "self_attention.linear_proj",
    "self_attn.q_proj": "self_attention.linear_qkv",
    "gate_proj.weight": "linear_fc1.weight_w",
    "up_proj.weight": "linear_fc1.weight_v",
    "down_proj": "linear_fc2",
}


def megatron_shapes(shapes):
    found = {}
    for name, shape in shapes.items():
        if "q_proj" in name:
            shape = (shape[0] + 2 * shapes[name.replace("q_proj", "k_proj")][0], shape[1])
        for old, new in _OF_MEGATRON.items():
            name = name.replace(old, new)
        if "self_attn" not in name:
            found[name] = shape
    return found


def _save_rank(rank, folder):
    """Runs in the environment of the interop tests."""
    import torch
    import torch.distributed as dist
    from torch.distributed import checkpoint as dcp
    from torch.distributed import tensor as dtensor
    from torch_checkpointing import checkpoint_manager, config, metadata_manager
    from torch_checkpointing.default_resharder import DefaultResharder
    from torch_checkpointing.schema import ItemSpec
    from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), WORLD_SIZE=str(_RANKS))
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=_RANKS)
    mesh = dtensor.init_device_mesh("cpu", (_RANKS,))

    def state_of(shapes):
        cut = {"dtype": torch.bfloat16, "device_mesh": mesh, "placements": [dtensor.Shard(0)]}
        model = {name: dtensor.ones(shape, **cut) for name, shape in shapes.items()}
        moments = {f"state.{n}.{kind}": t.clone() for n, t in model.items() for kind in _MOMENTS}
        return {"model": model, "optimizer": moments}

    def gathered_without_a_gpu(_, data, process_group=None):
        everyones = [None] * _RANKS
        dist.all_gather_object(everyones, data)
        return dict(enumerate(everyones))

    shapes = llama_shapes(json.loads(Path(folder, "config.json").read_text()))
    state = state_of(shapes)
    dcp.save(state, checkpoint_id=f"{folder}/dcp")
    metadata_manager.DefaultMetadataManager._all_gather_pickled_data = gathered_without_a_gpu
    writing = config.CheckpointWriterConfig(barrier_config=None, write_to_temp_dir=False)
    manager = checkpoint_manager.CheckpointManager.Config(
        items=dict.fromkeys(state, ItemSpec(resharder=DefaultResharder())),
        save=config.SyncCheckpointSaverConfig(writer_config=writing),
        storage_config=LocalFileSystemStorageConfig(use_direct_io=False),
    ).build()
    manager.save(f"{folder}/torch_checkpointing", state)
    manager.close()
    state = state_of(megatron_shapes(shapes))
    group = {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8, "wd_mult": 1.0, "step": 1}
    state["optimizer"]["param_to_group_meta"] = dict.fromkeys(state["model"], group)
    dcp.save(state, checkpoint_id=f"{folder}/fsdp_dtensor")


def compare(folder, layers, rounds):
    config, out = llama_config(layers, width=2048, ffn=5632, heads=16, kv_heads=4), folder / "out"
    (folder / "config.json").write_text(json.dumps(config))
    paths = os.pathsep.join(map(str, (ROOT, _INTEROP / "torchtitan/common")))
    saving = [_INTEROP / "bin/python", "-m", __spec__.name, "--save", folder]
    subprocess.run(saving, check=True, env=os.environ | {"PYTHONPATH": paths})
    options = ["--to", "hf", "--config", folder / "config.json"]
    commands = {
        name: [*RESHARD, "convert", folder / name, out, *options]
        for name in ("dcp", "torch_checkpointing", "fsdp_dtensor")
    }
    runs = race(commands, before=lambda: remove(out), rounds=rounds)
    size = f"{sum(file.stat().st_size for file in out.glob('*.safetensors')) / GIB:.1f} GiB"
    return [
        [size, name, run, f"{run.peak / MIB:.0f} MiB", *run.against(runs["dcp"])]
        for name, run in runs.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[9])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", default=MEMORY_BACKED)
    parser.add_argument("--save", help=argparse.SUPPRESS)
    options, rows = parser.parse_args(), []
    if options.save:
        import torch

        torch.multiprocessing.start_processes(
            _save_rank, (options.save,), _RANKS, start_method="fork"
        )
        return
    for layers in options.layers:
        with scratch(options.folder) as folder:
            rows += compare(folder, layers, options.rounds)
    header = ["weights", "source", "best, median", "peak", *RATIOS]
    print_table(f"From {_RANKS} ranks to Hugging Face", header, rows)


if __name__ == "__main__":
    main()
