"""Reading Megatron-FSDP's `fsdp_dtensor`: a plain DCP of the model's own names.

Its tensors get the names that they have in the folders of ranks, with every layer and expert
numbered, and its optimizer gets the form of `fully_reshardable`.
"""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from ray_reshard.containers.pickles.state import nested, paths_of
from ray_reshard.containers.torch.saving import detached
from ray_reshard.core import remap
from ray_reshard.core.checkpoint import Checkpoint, Training
from ray_reshard.core.errors import DamagedCheckpointError, UnsupportedError
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.training import count_in
from ray_reshard.frameworks.megatron import common, distributed, optimizer, run_config
from ray_reshard.frameworks.megatron.keys import ARGUMENTS, EXPERTS, NAMING, Key
from ray_reshard.frameworks.pytorch.optimizer import numbers_in
from ray_reshard.storage.folder import Folder

FORMAT = "fsdp_dtensor"
_WEIGHT = re.compile(r"model(\d*)\.(?:module\.)*(.+)", re.DOTALL)
_STATE = re.compile(r"optimizer\.(?:\d+\.)?state\.(?:module\.)*(.+)\.(\w+)", re.DOTALL)
_SETTING = re.compile(r"optimizer\.(?:\d+\.)?param_to_group_meta\.(.+)\.(\w+)", re.DOTALL)
_HALF = re.compile(r"(.*\.linear_fc1\.(?:weight|bias)\d*)_([wv])", re.DOTALL)
_MASTER = "optimizer.state.param."
_RANDOM = "random state does not follow from Megatron-FSDP"


def is_its(checkpoint: Checkpoint, folder: Folder) -> bool:
    """Whether a DCP with Megatron's names is one that its trainer or Megatron-Bridge saved."""
    has_halves = any(map(_HALF.fullmatch, checkpoint.tensors))
    arguments = _arguments(checkpoint, folder)[1]
    is_stated = arguments.get("ckpt_format") == FORMAT or arguments.get("use_megatron_fsdp")
    return bool(has_halves or is_stated or any(map(_SETTING.fullmatch, checkpoint.values)))


def _arguments(stored: Checkpoint, folder: Folder) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the common state's entry for the arguments, and the arguments as plain values."""
    state = {}
    if ARGUMENTS in stored.opaque:
        state[ARGUMENTS] = detached(distributed.saved_item(stored, ARGUMENTS))
    arguments = common.saved_arguments(state, f"The item {ARGUMENTS!r} of {folder.url}")
    if file := folder.files.get(run_config.NAME):
        arguments = run_config.with_run_config(arguments, file)
    return state, arguments


def from_dcp(stored: Checkpoint, folder: Folder) -> Checkpoint:
    state, arguments = _arguments(stored, folder)
    weights = _joined(_weights(stored, arguments), arguments, stored.url)
    groups = _groups(stored)
    states = _states(stored, weights, arguments) if groups else {}
    is_own = re.compile(r"model\d*\.|optimizer\.|args$|rng_state").match
    values = {name: value for name, value in stored.values.items() if not is_own(name)}
    state |= nested(values, paths_of(values, stored.paths)) if values else {}
    left = [n for n in (*stored.tensors, *stored.opaque) if not is_own(n) and n not in values]
    skipped = dict.fromkeys(left, "it is neither a weight nor a plain value")
    if any(name.startswith("rng_state") for name in (*stored.tensors, *stored.opaque)):
        skipped["rng_state.*"] = _RANDOM
    unread = None
    if states:
        state |= {"optimizer": groups, "content_metadata": dict(optimizer.RESHARDABLE_CONTENT)}
    elif any(name.startswith("optimizer.") for name in stored.tensors):
        unread = skipped["optimizer.*"] = "its state has no groups, or is not named after weights"
    checkpoint = replace(
        stored,
        format="megatron",
        naming=NAMING,
        tensors=weights | states,
        values={},
        opaque={},
        paths={},
        skipped=stored.skipped | skipped,
        training=Training(common=state, unread=unread),
    )
    common.add_values(checkpoint, state, stored.url)
    checkpoint.values[ARGUMENTS] = arguments | {"ckpt_format": FORMAT}
    return distributed.with_trainer_files(checkpoint, folder)


def _weights(stored: Checkpoint, arguments: dict[str, Any]) -> dict[str, Tensor]:
    """Each pipeline stage numbers its layers from 0, so stages overwrite each other's."""
    found = list(filter(None, map(_WEIGHT.fullmatch, stored.tensors)))
    weights = {match[2]: stored.tensors[match.string] for match in found}
    is_staged = arguments.get("pipeline_model_parallel_size", 1) not in (1, None)
    layers = {key.layer for key in map(Key.of, weights) if key.block == "decoder"}
    if len(weights) < len(found) or (is_staged and len(layers) != arguments.get("num_layers")):
        raise UnsupportedError(
            f"{stored.url} was saved by Megatron-FSDP with pipeline stages, whose layers have the "
            "same names, so it does not say which is which. Load it at the same degrees, and save "
            "it with --ckpt-convert-format torch_dist."
        )
    return weights


def _joined(tensors: dict[str, Tensor], arguments: dict[str, Any], url: str) -> dict[str, Tensor]:
    """Put each gate, which is stored as `_w`, before its up projection, which is `_v`."""
    joined = {}
    for name, tensor in tensors.items():
        if (half := _HALF.fullmatch(name)) is None:
            _require_plain_rows(name, tensors, arguments, url)
            joined[name] = tensor
            continue
        gate, up = (tensors.get(f"{half[1]}_{end}") for end in "wv")
        is_pair = gate and up and gate.ndim and (gate.shape, gate.dtype) == (up.shape, up.dtype)
        if not (gate and up and is_pair) or half[1] in tensors:
            raise DamagedCheckpointError(
                f"{name!r} of {url} is half of a gated layer, and the other half is missing or of "
                "another shape. Use an earlier checkpoint."
            )
        if half[1] not in joined:
            joined[half[1]] = remap.concatenate([gate, up], 0)
    return joined


def _require_plain_rows(
    name: str, tensors: dict[str, Tensor], arguments: dict[str, Any], url: str
) -> None:
    """A fused weight that is stored whole has the rows of one rank of TP after another."""
    second = tensors.get(name.replace("linear_fc1.", "linear_fc2.")) if "_fc1.w" in name else None
    is_gated = second and second.ndim == 2 and tensors[name].shape[:1] == (2 * second.shape[1],)
    if not (is_gated or name.endswith(("in_proj.weight", "conv1d.weight"))):
        return
    tp = arguments.get("tensor_model_parallel_size", 1 if arguments else "its")
    if Key.of(name).leaf.startswith(EXPERTS):
        tp = arguments.get("expert_tensor_parallel_size") or tp
    if tp != 1:
        raise UnsupportedError(
            f"{name!r} of {url} has the rows of {str(tp)[:20]} tensor-parallel ranks one after "
            "the other. Have the trainer save it again with --ckpt-convert-format torch_dist."
        )


def _groups(stored: Checkpoint) -> dict[Any, Any]:
    """Return the common state's entry for the optimizer. The experts' groups get their own."""
    by_weight: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for match in filter(None, map(_SETTING.fullmatch, stored.values)):
        by_weight[match[1]][match[2]] = stored.values[match.string]
    # torch's Adam counts steps for each weight, and Transformer Engine's for each group.
    counts = [n for n, t in stored.tensors.items() if n.endswith(".step") and t.size == 1]
    steps = [*numbers_in(stored, counts[:1]).values(), *(g.get("step") for g in by_weight.values())]
    step = max((step for step in map(count_in, steps) if step is not None), default=None)
    distinct = {repr(sorted(g.items())): g | {"step": step} for g in by_weight.values()}
    chain = [
        {"optimizer": {"param_groups": own}, optimizer.SHARDING: optimizer.IN_MODEL_SHAPE}
        for experts in (False, True)
        if (own := [g for g in distinct.values() if bool(g.get("is_expert_parallel")) is experts])
    ]
    return chain[0] if len(chain) == 1 else dict(enumerate(chain))


def _states(
    stored: Checkpoint, weights: dict[str, Tensor], arguments: dict[str, Any]
) -> dict[str, Tensor]:
    """The weights that Megatron-FSDP saves are the master weights. Other state is not read."""
    by_kind: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for match in filter(None, map(_STATE.fullmatch, stored.tensors)):
        if match[2] in ("exp_avg", "exp_avg_sq", "momentum_buffer"):
            by_kind[match[2]][match[1]] = stored.tensors[match.string]
        elif match[2] != "step":
            return {}
    states: dict[str, Tensor] = {}
    for kind, tensors in by_kind.items():
        for name, tensor in _joined(tensors, arguments, stored.url).items():
            if name not in weights or weights[name].shape != tensor.shape:
                return {}
            states |= {_MASTER + name: weights[name], f"optimizer.state.{kind}.{name}": tensor}
    return states
