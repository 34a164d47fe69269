"""Publishing from the formats of trainers, each against the plain format of the same model.

Real ranks of torch save them with Adam's moments, and torch_checkpointing saves its own folder.
Those of Megatron-FSDP and OLMo-core are DCPs of their names and shapes. The two files of
`torch.save` have the weights alone.
"""

import argparse
import itertools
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
_OF_OLMO_CORE = {
    "lm_head": "lm_head.w_out",
    "model.embed_tokens": "embeddings",
    "model.norm": "lm_head.norm",
    "model.layers": "blocks",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "feed_forward_norm",
    "self_attn.o_proj": "attention.w_out",
    **{f"self_attn.{role}_proj": f"attention.w_{role}" for role in "qkv"},
    **{
        f"mlp.{role}_proj": f"feed_forward.w{n}" for n, role in enumerate(("gate", "down", "up"), 1)
    },
}
# Each race begins with its plain format. Only one race's sources are in memory at a time.
_RACES = [
    ("dcp", "torch_checkpointing", "fsdp_dtensor"),
    ("dcp", "without_collectives", "olmo_core"),
    ("zip.pt", "before_1.6.pt"),
]


def _renamed(name, table):
    for old, new in table.items():
        name = name.replace(old, new)
    return name


def olmo_core_settings(config):
    norm = {"name": "rms"}
    heads = {"n_heads": config["num_attention_heads"], "n_kv_heads": config["num_key_value_heads"]}
    block = {"sequence_mixer": heads | {"rope": {"theta": 10_000}}, "layer_norm": norm}
    block["feed_forward"] = {"hidden_size": config["intermediate_size"]}
    model = {"d_model": config["hidden_size"], "n_layers": config["num_hidden_layers"]}
    model |= {"vocab_size": config["vocab_size"], "block": block, "lm_head": {"layer_norm": norm}}
    return {"model": model}


def megatron_shapes(shapes):
    found = {}
    for name, shape in shapes.items():
        if "q_proj" in name:
            shape = (shape[0] + 2 * shapes[name.replace("q_proj", "k_proj")][0], shape[1])
        name = _renamed(name, _OF_MEGATRON)
        if "self_attn" not in name:
            found[name] = shape
    return found


def _save_rank(rank, folder, sources):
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

    settings = json.loads(Path(folder, "config.json").read_text())
    shapes = llama_shapes(settings)
    if "zip.pt" in sources:
        if rank == 0:
            whole = {name: torch.ones(shapes[name], dtype=torch.bfloat16) for name in shapes}
            torch.save(whole, f"{folder}/zip.pt")
            torch.save(whole, f"{folder}/before_1.6.pt", _use_new_zipfile_serialization=False)
        return
    state = state_of(shapes)
    dcp.save(state, checkpoint_id=f"{folder}/dcp")
    if "without_collectives" in sources:
        dcp.save(state, checkpoint_id=f"{folder}/without_collectives", use_collectives=False)
    if "torch_checkpointing" in sources:
        metadata_manager.DefaultMetadataManager._all_gather_pickled_data = gathered_without_a_gpu
        writing = config.CheckpointWriterConfig(barrier_config=None, write_to_temp_dir=False)
        manager = checkpoint_manager.CheckpointManager.Config(
            items=dict.fromkeys(state, ItemSpec(resharder=DefaultResharder())),
            save=config.SyncCheckpointSaverConfig(writer_config=writing),
            storage_config=LocalFileSystemStorageConfig(use_direct_io=False),
        ).build()
        manager.save(f"{folder}/torch_checkpointing", state)
        manager.close()
    if "fsdp_dtensor" in sources:
        state = state_of(megatron_shapes(shapes))
        group = {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8, "wd_mult": 1.0, "step": 1}
        state["optimizer"]["param_to_group_meta"] = dict.fromkeys(state["model"], group)
        dcp.save(state, checkpoint_id=f"{folder}/fsdp_dtensor")
    if "olmo_core" in sources:
        state = state_of({_renamed(name, _OF_OLMO_CORE): shapes[name] for name in shapes})
        dcp.save(state, checkpoint_id=f"{folder}/olmo_core/model_and_optim")
        if rank == 0:
            Path(folder, "olmo_core/config.json").write_text(
                json.dumps(olmo_core_settings(settings))
            )


def compare(folder, sources, layers, rounds):
    config, out = llama_config(layers, width=2048, ffn=5632, heads=16, kv_heads=4), folder / "out"
    (folder / "config.json").write_text(json.dumps(config))
    paths = os.pathsep.join(map(str, (ROOT, _INTEROP / "torchtitan/common")))
    saving = [_INTEROP / "bin/python", "-m", __spec__.name, "--save", folder, *sources]
    subprocess.run(saving, check=True, env=os.environ | {"PYTHONPATH": paths})
    options = ["--to", "hf", "--config", folder / "config.json"]
    commands = {name: [*RESHARD, "convert", folder / name, out, *options] for name in sources}
    runs = race(commands, before=lambda: remove(out), rounds=rounds)
    size = f"{sum(file.stat().st_size for file in out.glob('*.safetensors')) / GIB:.1f} GiB"
    return [
        [size, name, run, f"{run.peak / MIB:.0f} MiB", *run.against(runs[sources[0]])]
        for name, run in runs.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[9])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", default=MEMORY_BACKED)
    parser.add_argument("--save", nargs="+", help=argparse.SUPPRESS)
    options, rows = parser.parse_args(), []
    if options.save:
        import torch

        torch.multiprocessing.start_processes(
            _save_rank, (options.save[0], options.save[1:]), _RANKS, start_method="fork"
        )
        return
    for layers, sources in itertools.product(options.layers, _RACES):
        with scratch(options.folder) as folder:
            rows += compare(folder, sources, layers, options.rounds)
    header = ["weights", "source", "best, median", "peak", *RATIOS]
    print_table(f"From {_RANKS} ranks to Hugging Face", header, rows)


if __name__ == "__main__":
    main()
