"""Which weights --quantize rounds, to what, and the config that tells a loader so."""

import logging
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from ray_reshard.compute.quantize import Recipe
from ray_reshard.compute.schemes import compressed_tensors, fp4
from ray_reshard.compute.schemes.bytewise import INT8, USUAL_BLOCK, bytewise
from ray_reshard.compute.schemes.scheme import Part, Quantised, Scheme
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import FLOAT32, WHOLE
from ray_reshard.core.dtypes import BY_NAME, DType
from ray_reshard.core.errors import UnsupportedError, some_names
from ray_reshard.core.parameter import part_name
from ray_reshard.model.formulas import Scope

log = logging.getLogger(__name__)

_FP8 = BY_NAME["float8_e4m3fn"]
_GROUPS = (128, 64, 32, 16)


@dataclass(frozen=True, slots=True)
class Choice:
    """The weights that may be rounded. `kept` are the modules with matrices that stay."""

    matrices: list[str]
    stacks: list[str]
    kept: list[str]
    towers: list[str]
    """The names of modules that stay with all that is in them."""
    traits: Scope
    """What the model's family says of it."""

    def without(self, names: Collection[str]) -> "Choice":
        return replace(
            self,
            matrices=[name for name in self.matrices if name not in names],
            stacks=[name for name in self.stacks if name not in names],
            kept=[*self.kept, *dict.fromkeys(name.rpartition(".")[0] for name in names)],
        )


def recipe_for(scheme: str, checkpoint: Checkpoint, choice: Choice) -> Recipe:
    """compressed-tensors keeps scales in the dtype of the model, since it loads them as that."""
    names = [*choice.matrices, *choice.stacks]
    recipe = (
        _RECIPES[scheme](checkpoint, choice, checkpoint.tensors[names[0]].dtype) if names else None
    )
    if not (recipe and recipe.weights):
        raise UnsupportedError(
            f"--quantize {scheme} finds nothing to round in {checkpoint.url}. It takes the float "
            "matrices named `*.weight`, but for embeddings, heads, routers and vision towers."
        )
    return recipe


def _fp8(checkpoint: Checkpoint, choice: Choice, dtype: DType) -> Recipe:
    if "model_type" in (checkpoint.config or {}):
        choice = _leaving(
            choice, choice.stacks, "transformers ignores the scales of stacked experts"
        )
    scheme = bytewise(_FP8, Part("weight_scale_inv", FLOAT32, USUAL_BLOCK))
    settings = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [*USUAL_BLOCK],
        "modules_to_not_convert": choice.kept,
    }
    names = [*choice.matrices, *choice.stacks]
    return Recipe([_as(checkpoint, name, scheme) for name in names], settings)


def _fp8_channel(checkpoint: Checkpoint, choice: Choice, dtype: DType) -> Recipe:
    scheme = bytewise(_FP8, Part("weight_scale", dtype, (1, WHOLE)))
    stated = {"num_bits": 8, "type": "float", "strategy": "channel"}
    return _compressed(checkpoint, choice, scheme, "float-quantized", stated)


def _int8(checkpoint: Checkpoint, choice: Choice, dtype: DType) -> Recipe:
    """transformers joins experts only from packed integers."""
    stated = {"num_bits": 8, "type": "int", "strategy": "channel"}
    if _has_experts(choice):
        scheme = compressed_tensors.packed_integers(8, (1, WHOLE), dtype)
        return _compressed(checkpoint, choice, scheme, "pack-quantized", stated)
    scheme = bytewise(INT8, Part("weight_scale", dtype, (1, WHOLE)))
    return _compressed(checkpoint, choice, scheme, "int-quantized", stated)


def _int4(checkpoint: Checkpoint, choice: Choice, dtype: DType) -> Recipe:
    """Groups are the longest that divide every row that any of them divides."""
    rows = {checkpoint.tensors[name].shape[-1] for name in choice.matrices}
    rows = {length for length in rows if length % _GROUPS[-1] == 0}
    group = next(group for group in _GROUPS if all(length % group == 0 for length in rows))
    scheme = compressed_tensors.packed_integers(4, (1, group), dtype)
    stated = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": group}
    return _compressed(checkpoint, choice, scheme, "pack-quantized", stated)


def _mxfp4(checkpoint: Checkpoint, choice: Choice, dtype: DType) -> Recipe:
    if choice.traits.truth("mxfp4_blocks"):
        return _mxfp4_blocks(checkpoint, choice.without(choice.matrices))
    stated = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
    stated |= {"scale_dtype": "torch.uint8"}
    return _compressed(checkpoint, choice, fp4.MXFP4, "mxfp4-pack-quantized", stated)


def _nvfp4(checkpoint: Checkpoint, choice: Choice, dtype: DType) -> Recipe:
    stated = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    stated |= {"scale_dtype": "torch.float8_e4m3fn"}
    if _has_experts(choice):
        log.warning(
            "transformers 5.27 ignores the global scales of experts, and so loads them wrongly."
        )
    return _compressed(checkpoint, choice, fp4.NVFP4, "nvfp4-pack-quantized", stated)


def _mxfp4_blocks(checkpoint: Checkpoint, choice: Choice) -> Recipe:
    """Its loaders know MXFP4 only in the form that it was published in: the experts alone."""
    weights, shapes = [], {}
    for name in choice.stacks:
        experts, inputs, outputs = checkpoint.tensors[name].shape
        if inputs % 32:
            raise UnsupportedError(
                f"Tensor {name!r} has {inputs} inputs, which are no groups of 32."
            )
        weight = _as(checkpoint, name, fp4.MXFP4_BLOCKS)
        weights.append(replace(weight, shape=(experts, outputs, inputs), transposed=True))
        shapes[weight.names["codes"]] = (experts, outputs, inputs // 32, 16)
    return Recipe(weights, {"quant_method": "mxfp4", "modules_to_not_convert": choice.kept}, shapes)


def _compressed(
    checkpoint: Checkpoint, choice: Choice, scheme: Scheme, storage: str, stated: dict[str, Any]
) -> Recipe:
    group, tensors = scheme.block[1] or scheme.codes.per[1], checkpoint.tensors
    if choice.stacks and choice.traits.truth("compressed_experts_apart"):
        raise UnsupportedError(
            f"In compressed-tensors' schemes, transformers wants the experts of {checkpoint.url} "
            "one by one, and they are stacked. Use --quantize fp8."
        )
    ragged = [name for name in choice.matrices if tensors[name].shape[1] % group]
    choice = _leaving(choice, choice.stacks, "compressed-tensors stores no stacked experts")
    choice = _leaving(choice, ragged, f"rows must be whole groups of {group}")
    weights = [_as(checkpoint, name, scheme) for name in choice.matrices]
    if storage == "pack-quantized":
        leaf = compressed_tensors.SHAPE_RECORD
        weights = [replace(w, shape_record=part_name(w.weight, leaf)) for w in weights]
    shapes = {w.names["global_scale"]: (1,) for w in weights if scheme.global_scale}
    # A loader matches these against its own names, in which a tower may lie elsewhere.
    ignored = [*choice.kept, *(rf"re:(.*\.)?{re.escape(tower)}(\.|$)" for tower in choice.towers)]
    settings = compressed_tensors.settings_for(
        storage, stated, ignored, activations=not scheme.is_packed
    )
    return Recipe(weights, settings, shapes)


def _has_experts(choice: Choice) -> bool:
    return any(".experts." in name for name in choice.matrices)


def _leaving(choice: Choice, names: list[str], cause: str) -> Choice:
    if names:
        log.warning("Left %s unquantised: %s.", some_names(names), cause)
    return choice.without(dict.fromkeys(names))


def _as(checkpoint: Checkpoint, name: str, scheme: Scheme) -> Quantised:
    names = {role: part_name(name, part.leaf) for role, part in scheme.parts.items()}
    return Quantised(name, checkpoint.tensors[name].shape, scheme, names)


_RECIPES: dict[str, Callable[[Checkpoint, Choice, DType], Recipe]] = {
    "fp8": _fp8,
    "fp8-channel": _fp8_channel,
    "int8": _int8,
    "int4": _int4,
    "mxfp4": _mxfp4,
    "nvfp4": _nvfp4,
}
