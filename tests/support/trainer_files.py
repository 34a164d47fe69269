"""The folders of torch_checkpointing and of Megatron-FSDP, in the forms of the real ones."""

import json
import pickle
from collections import defaultdict

import numpy as np

from tests.support import megatron_files as megatron
from tests.support.torch_files import Named, dtensor, in_rows, save, save_dcp, saved


def save_checkpointing(folder, items, stages, others=None):
    """Each array is cut by rows over the ranks of its stage, but for single numbers.

    `stages` has the ranks of each, by a word in the names of its tensors.
    """
    world = sorted({rank for ranks in stages.values() for rank in ranks})
    metadata = {}
    for key, tensors in items.items():
        files, described = {rank: {} for rank in world}, defaultdict(list)
        for name, array in tensors.items():
            for ranks in (ranks for word, ranks in stages.items() if word in name):
                rows = -(-len(array) // len(ranks)) if array.ndim else 0
                for at, rank in enumerate(ranks):
                    local = array[at * rows : (at + 1) * rows] if rows else array
                    files[rank][name] = dtensor(local, array.shape, [0], [at]) if rows else array
                described[json.dumps([name])].append(_group(array, ranks if rows else world))
        for rank, state in files.items():
            save(folder / f"{key}_{rank}.pt", state)
        layouts = dict.fromkeys(world)
        metadata[key] = {"nested_path_to_metadata": {**described}, "rank_to_layout_info": layouts}
    for key, state in (others or {}).items():
        for rank in world:
            save(folder / f"{key}_{rank}.pt", state)
    root = {"metadata": metadata, "world_size": len(world), "version": "2.0"}
    (folder / "metadata.pkl").write_bytes(pickle.dumps(root))
    return folder


def _group(array, ranks):
    data = {
        "global_shape": list(array.shape),
        "dtype": f"torch.{array.dtype}",
        "mesh_spec": {"device_type": "cpu", "mesh_shape": (len(ranks),), "mesh_data": tuple(ranks)},
        "placements": [{"type": "Shard", "dim": 0} if array.ndim else {"type": "Replicate"}],
    }
    packed = {"type": "DTensorShardingMetadata", "data": data}
    return {"sharding_metadata": packed, "ranks": tuple(ranks)}


def megatron_names(model):
    """A Llama or a Mixtral under the names of one rank that holds all of it."""
    tensors = {
        "embedding.word_embeddings.weight": megatron.padded(model["model.embed_tokens.weight"]),
        "decoder.final_layernorm.weight": model["model.norm.weight"],
        "output_layer.weight": megatron.padded(model["lm_head.weight"]),
    }
    for n in range(megatron.LAYERS):
        layer = megatron.local_layer(model, n).items()
        tensors |= {f"decoder.layers.{n}.{name}": a for name, a in layer if hasattr(a, "shape")}
    return tensors


def save_megatron_fsdp(folder, model, moments=None, *, split=True, **arguments):
    """`moments` is a model too, whose values both of Adam's moments get."""

    def stored(tensors):
        for name, array in megatron_names(tensors).items():
            if split and "linear_fc1.weight" in name:
                yield from zip((f"{name}_w", f"{name}_v"), np.split(array, 2), strict=True)
            else:
                yield name, array

    tensors = {f"model.module.{name}": array for name, array in stored(model)}
    arguments = megatron.ARGUMENTS | {"ckpt_format": "fsdp_dtensor"} | arguments
    values = {"args": Named("argparse.Namespace")(state=arguments), "iteration": 3}
    for name, array in stored(moments) if moments else ():
        own = f"module.module.module.{name}"
        tensors |= {f"optimizer.state.{own}.{kind}": array for kind in ("exp_avg", "exp_avg_sq")}
        settings = {"lr": 0.5, "betas": (0.9, 0.95), "step": 3, "wd_mult": float(array.ndim > 1)}
        values |= {f"optimizer.param_to_group_meta.{own}.{k}": v for k, v in settings.items()}
    chunks = {name: in_rows(array, 2) for name, array in tensors.items()}
    save_dcp(folder / "iter_0000003", chunks, {name: saved(v) for name, v in values.items()})
    (folder / megatron.TRACKER).write_text("3")
    return folder
