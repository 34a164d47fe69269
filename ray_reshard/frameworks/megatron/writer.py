"""Writing the folder that the trainer's --load names.

The pipeline calls `accept`, `exported`, `sharded` and `write`, in that order.
"""

import json
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Any

from ray_reshard.containers.dcp.writer import dcp_images
from ray_reshard.containers.options import WriteOptions
from ray_reshard.core.arrays import Shape, row_major_strides
from ray_reshard.core.checkpoint import CONFIG, Checkpoint
from ray_reshard.core.errors import LayoutError, UnsupportedError, UsageError, some_names
from ray_reshard.core.mesh import Mesh
from ray_reshard.core.placement import Placement
from ray_reshard.core.shard import FileImage, Shard
from ray_reshard.core.tensor import Tensor
from ray_reshard.discovery.file_kinds import BACKEND_FILE
from ray_reshard.frameworks.framework import Request
from ray_reshard.frameworks.megatron import (
    BLOCKS,
    LATEST_STATE,
    TRACKER,
    arguments,
    flags,
    muon,
    param_groups,
    storing,
    trainer_state,
)
from ray_reshard.frameworks.megatron import keys as megatron
from ray_reshard.frameworks.megatron.distributed import BACKEND
from ray_reshard.frameworks.megatron.hf_config import EXPERT_COUNTS, of_language_model
from ray_reshard.frameworks.megatron.keys import (
    COMMON_FILE,
    OBJECT_MARK,
    Key,
    is_known,
    tensor_parallel_axis,
)
from ray_reshard.frameworks.megatron.mapping import as_built, as_slices
from ray_reshard.frameworks.megatron.storing import Slices
from ray_reshard.frameworks.megatron.tracker import RELEASE, TRAIN_STATE, folder_name
from ray_reshard.mapping import block_map
from ray_reshard.mapping.block_map import Routes
from ray_reshard.model.bind import Weights
from ray_reshard.model.formulas import Scope
from ray_reshard.ops.resuming import TrainingState
from ray_reshard.sharding.arrangement import Arrangement

_AXES = ("pp", "ep", "tp")
_VOCABULARY_MULTIPLE = 128
_BACKENDS = {
    "sharded_backend": BACKEND,
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


def accept(weights: Weights, request: Request) -> None:
    checkpoint = weights.checkpoint
    if request.layout is not None or "fsdp" in request.degrees or request.options.fuse is not None:
        raise UsageError(
            "--to megatron cuts and fuses as the trainer does. Give --tp, --pp and --ep, and not "
            "--layout, --fsdp, --fuse or --unfuse."
        )
    _refuse_quantised(checkpoint)
    if checkpoint.naming != megatron.NAMING:
        if checkpoint.config is None:
            raise LayoutError(
                f"--to megatron needs the model's sizes, but {checkpoint.url} has no config.json. "
                "Give --config."
            )
        model = weights.required_model("--to megatron", UnsupportedError)
        Routes(block_map.load(BLOCKS), model).require_possible(checkpoint.url)


def exported(weights: Weights, request: Request) -> Weights:
    """Megatron's own checkpoints come without a model."""
    checkpoint, saved = weights.checkpoint, arguments.saved_in(weights.checkpoint)
    if weights.model is not None:
        state = TrainingState.of(checkpoint, "megatron", ("Adam", "Muon"))
        checkpoint, slices = as_slices(weights.model, param_groups.with_states(state))
        routes = Routes(block_map.load(BLOCKS), weights.model)
        described = flags.described(routes, slices)
        checkpoint = checkpoint.differing(
            *muon.fused_differently(state.run, checkpoint, described.arguments)
        )
        checkpoint = _stored(checkpoint, as_built(routes, slices), {})
        checkpoint = trainer_state.for_imported_model(checkpoint, described, state, request.degrees)
    elif saved.get("ckpt_format") in ("torch", "fsdp_dtensor"):
        checkpoint = replace(checkpoint, comparisons=[*checkpoint.comparisons])
        slices = storing.tied_once(checkpoint, storing.sliced(checkpoint))
        _refuse_unknown(slices, checkpoint.url)
        checkpoint = _stored(checkpoint, slices, saved)
        if _resumes(checkpoint):
            checkpoint = trainer_state.for_restacked_run(checkpoint, saved, request.degrees)
        else:
            checkpoint = trainer_state.for_own_weights(checkpoint, saved, request.degrees)
    elif _resumes(checkpoint):
        checkpoint = trainer_state.for_own_run(checkpoint, saved, request.degrees)
    else:
        checkpoint = trainer_state.for_own_weights(checkpoint, saved, request.degrees)
    return replace(weights, checkpoint=checkpoint)


def sharded(weights: Weights, request: Request) -> Arrangement:
    """Megatron's own checkpoints keep the padding that they have."""
    checkpoint = weights.checkpoint
    mesh = Mesh.of({axis: request.degrees.get(axis, 1) for axis in _AXES})
    multiple = _VOCABULARY_MULTIPLE * mesh.axes["tp"] if weights.model else 1
    keys = {name: Key.of(name) for name in checkpoint.tensors}
    _require_degrees(mesh, checkpoint, list(keys.values()))
    layers = 1 + max((key.layer or 0 for key in keys.values() if key.block == "decoder"), default=0)
    placements = {
        name: _placement(mesh, key, checkpoint.tensors[name], layers, multiple)
        for name, key in keys.items()
    }
    return Arrangement(checkpoint, mesh, placements)


def _refuse_quantised(checkpoint: Checkpoint) -> None:
    tensors = checkpoint.tensors
    if fp8 := [name for name, tensor in tensors.items() if tensor.dtype.name.startswith("float8")]:
        raise UnsupportedError(
            f"Tensor {some_names(fp8, most=3)} of {checkpoint.url} is fp8, and Megatron would load "
            "it without its scales. Add --dequantize."
        )
    weights = (name for name in tensors if name.endswith("weight"))
    if packed := [name for name in weights if not tensors[name].dtype.is_float]:
        raise UnsupportedError(
            f"Tensor {some_names(packed, most=3)} of {checkpoint.url} holds quantised integers, "
            "which Megatron cannot train. Convert the model from before it was quantised."
        )


def _refuse_unknown(slices: Slices, url: str) -> None:
    if unknown := [str(key) for key in slices if not is_known(key.leaf)]:
        raise UnsupportedError(
            f"Tensor {some_names(unknown)} of {url} is unknown, so its name in torch_dist would "
            "be a guess. Have the trainer convert it with --ckpt-convert-format torch_dist."
        )


def _stored(checkpoint: Checkpoint, slices: Slices, saved: dict[str, Any]) -> Checkpoint:
    numbered = saved.get("moe_layer_freq", 1) != 1 or storing.layers_differ(slices)
    tensors = storing.stored(slices, checkpoint.url, numbered=numbered)
    values = checkpoint.values | {f"content_metadata.{trainer_state.KEY_OPTIONS[0]}": numbered}
    return replace(
        checkpoint, tensors=tensors, values=values, naming=megatron.NAMING, placements={}
    )


def _resumes(checkpoint: Checkpoint) -> bool:
    iteration = checkpoint.values.get("iteration")
    return (
        checkpoint.training.common is not None
        and type(iteration) is int
        and 0 <= iteration < 1 << 63
        and trainer_state.has_state(checkpoint)
    )


def _require_degrees(mesh: Mesh, checkpoint: Checkpoint, keys: list[Key]) -> None:
    sizes = Scope(of_language_model(checkpoint.config or {}) | arguments.saved_in(checkpoint))
    experts = sizes.size([*EXPERT_COUNTS])
    if mesh.axes["ep"] > 1 and not any(key.leaf.startswith(megatron.EXPERTS) for key in keys):
        raise LayoutError(f"{checkpoint.url} has no experts. Drop --ep.")
    for axis, count, what in (
        ("tp", sizes.size("num_attention_heads"), "attention heads"),
        ("ep", experts, "experts"),
    ):
        if count and count % mesh.axes[axis]:
            raise LayoutError(
                f"--{axis} {mesh.axes[axis]} does not divide the {count} {what} of "
                f"{checkpoint.url}, as Megatron requires. Choose a degree that does."
            )


def _placement(mesh: Mesh, key: Key, tensor: Tensor, layers: int, multiple: int) -> Placement:
    """Any cut loads at any degrees. The trainer's own lets each of its ranks read the least."""
    axis = tensor_parallel_axis(key.leaf)
    leading = [("pp",)] * key.stacks_layers + [("ep",)] * key.stacks_experts
    own = [("tp",) if n == axis else () for n in range(tensor.ndim - len(leading))]
    shard = tuple([*leading, *own][: tensor.ndim])
    stages = mesh.axes["pp"]
    if key.block == "decoder":
        stage = None if key.layer is None else key.layer * stages // layers
    else:
        is_first = key.in_tower or key.leaf.startswith("embedding.")
        stage = None if key.stacks_layers else 0 if is_first else stages - 1
    only = () if stage is None else (("pp", (stage,)),)
    pad_to = multiple if key.leaf in (megatron.EMBEDDING, megatron.HEAD) else 1
    return Placement(mesh, shard, only, uneven="balanced", pad_to=pad_to)


def write(arrangement: Arrangement, options: WriteOptions) -> list[FileImage]:
    """A checkpoint with optimizer state resumes. Any other is a release."""
    checkpoint = arrangement.checkpoint
    step = checkpoint.values["iteration"] if trainer_state.has_state(checkpoint) else RELEASE
    folder = f"{folder_name(step)}/"
    # The config is in there too, for whoever names that folder and not the one around it.
    homes = {COMMON_FILE: checkpoint.opaque, CONFIG: checkpoint.side_files}
    copied = {name: home[name] for name, home in homes.items() if name in home}
    copied |= checkpoint.training.files
    images = [FileImage(folder + name, [Shard.whole(name, data)]) for name, data in copied.items()]
    if TRAIN_STATE in copied:
        latest = Shard.whole(LATEST_STATE, copied[TRAIN_STATE])
        trackers = [FileImage(LATEST_STATE, [latest], marker=True)]
    else:
        trackers = []
    return [
        *images,
        *dcp_images(
            _distributed_part(arrangement), prefix=folder, planner_data=False, storage_meta=True
        ),
        FileImage(folder + BACKEND_FILE, [json.dumps(_BACKENDS).encode()], marker=True),
        *trackers,
        FileImage(TRACKER, [str(step).encode()], marker=True),
    ]


def _distributed_part(arrangement: Arrangement) -> Arrangement:
    checkpoint = arrangement.checkpoint
    objects = replace(
        checkpoint,
        values={name: value for name, value in checkpoint.values.items() if OBJECT_MARK in name},
        opaque={name: item for name, item in checkpoint.opaque.items() if OBJECT_MARK in name},
    )
    placements = {
        name: _slice_by_slice(arrangement.placements[name], tensor.shape)
        for name, tensor in checkpoint.tensors.items()
    }
    return Arrangement(objects, arrangement.mesh, placements)


@lru_cache(maxsize=1024)
def _slice_by_slice(placement: Placement, shape: Shape) -> Placement:
    """Make each layer and expert a chunk: the trainer reads a whole chunk for each of them."""
    mesh = placement.mesh
    slices = {
        axes[0]: length
        for axes, length in zip(placement.shard, shape, strict=True)
        if axes in (("pp",), ("ep",)) and length
    }
    if not slices:
        return placement
    sizes = mesh.axes | slices
    terms = [
        [at * degree // size * stride for at in range(size)]
        for size, degree, stride in zip(
            sizes.values(), mesh.sizes, row_major_strides(mesh.sizes), strict=True
        )
    ]
    ranks = tuple(map(sum, product(*terms)))
    return replace(placement, mesh=Mesh(mesh.names, tuple(sizes.values()), ranks))
