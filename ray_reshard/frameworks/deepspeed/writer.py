"""Writing the universal checkpoint, from tensors and values that are named as a ZeRO save's."""

from collections.abc import Mapping
from typing import Any

from ray_reshard.containers.options import WriteOptions
from ray_reshard.containers.torch.resaving import resaved, scalar
from ray_reshard.containers.torch.saving import saved_segments, tensor_call
from ray_reshard.core.errors import UnsupportedError
from ray_reshard.core.shard import FileImage, Shard
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.training import ADAM
from ray_reshard.frameworks.deepspeed import LATEST_UNIVERSAL
from ray_reshard.frameworks.deepspeed.run import shared_settings
from ray_reshard.frameworks.deepspeed.universal import FOLDER, MASTER, OPTIMIZER_FILE, STEP
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.storage.folder import is_inside

_VERSION = "0.20.3"
_MODEL_FILES = ("mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt")
_MAX_NAME_BYTES = 255
_BUFFER_SIZE = 1_000_000_000
"""The default `sub_group_size`, past which stage 3 cuts a group into several buffers."""


def write(arrangement: Arrangement, options: WriteOptions) -> list[FileImage]:
    tensors, values = arrangement.checkpoint.tensors, arrangement.checkpoint.values
    settings = values["optimizer.param_groups"]
    groups = [values[f"optimizer.parameters.{n}"] for n in range(len(settings))]
    counts = [values[f"optimizer.state.{n}.step"] or 0 for n in range(len(groups))]
    tag, images, trained = f"global_step{values['global_steps']}", [], set()
    for members, count in zip(groups, counts, strict=True):
        step = resaved(scalar(count, "float32"))
        for name in members:
            folder = f"{tag}/{FOLDER}/{_as_folder(name)}"
            for kind, stored in {MASTER: name, **{m: f"{name}.{m}" for m in ADAM}}.items():
                trained.add(stored)
                content = _saved({}, None, {"param": Shard.whole(stored, tensors[stored])})
                images.append(FileImage(f"{folder}/{kind}.pt", content))
            images.append(FileImage(f"{folder}/{STEP}.pt", [step]))
    # Stages 1 and 2 load as many groups as are listed. An empty one keeps the trainer's settings.
    spare: list[dict[str, Any]] = [{}] * max(2, sum(map(len, groups)))
    size = sum(tensors[name].size for members in groups for name in members)
    optimizer = {
        "ds_version": _VERSION,
        "param_groups": settings + spare,
        "optimizer_state_dict": _for_stage_3(settings, counts[0], size),
    }
    model = _model_file(tensors, values, groups, trained)
    return [
        *images,
        FileImage(f"{tag}/{FOLDER}/{OPTIMIZER_FILE}", [resaved(optimizer)]),
        *(FileImage(f"{tag}/{name}", model, marker=True) for name in _MODEL_FILES),
        FileImage(LATEST_UNIVERSAL, [tag.encode()], marker=True),
    ]


def _for_stage_3(settings: list[dict[str, Any]], count: int, size: int) -> dict[str, Any]:
    """Stage 3 gives every group the first one's settings, so that has only what all share.

    It also gives all its buffers one tensor for the count, which each step then raises several
    times. Only for a group that is `fused` does it convert that tensor, and so copy it.
    """
    shared, dtype = shared_settings(settings), "float32"
    if len(settings) > 1 or size > _BUFFER_SIZE:
        shared, dtype = shared | {"fused": True}, "float64"
    return {"state": {0: {STEP: scalar(count, dtype)}}, "param_groups": [shared]}


def _model_file(
    tensors: Mapping[str, Tensor], values: dict[str, Any], groups: list[Any], trained: set[str]
) -> list[bytes | Shard]:
    state = {"lr_scheduler": None, "skipped_steps": 0}
    state |= {name: value for name, value in values.items() if not name.startswith("optimizer.")}
    state |= {"dp_world_size": 1, "mp_world_size": 1}
    shapes = [{name: tensors[name].shape for name in members} for members in groups]
    buffers = values.get("buffer_names", ())
    others = [name for name in tensors if name not in trained or name in buffers]
    shards = {name: Shard.whole(name, tensors[name]) for name in others}
    return _saved(state | {"param_shapes": shapes, "ds_version": _VERSION}, "module", shards)


def _saved(state: dict[str, Any], key: str | None, shards: dict[str, Shard]) -> list[bytes | Shard]:
    calls = {
        name: tensor_call(number, shard.tensor.dtype, shard.selection)
        for number, (name, shard) in enumerate(shards.items())
    }
    root = state | ({key: calls} if key else calls)
    return saved_segments(root, [(shard, shard.nbytes) for shard in shards.values()])


def _as_folder(name: str) -> str:
    too_long = len(name.encode()) > _MAX_NAME_BYTES
    if too_long or {"/", "\\"} & set(name) or not is_inside(name) or name == OPTIMIZER_FILE:
        raise UnsupportedError(
            f"--to deepspeed names a folder after each parameter, and {name[:300]!r} cannot be "
            "one. Change it with --rename."
        )
    return name
