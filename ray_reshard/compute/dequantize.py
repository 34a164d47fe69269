"""--dequantize: every quantised weight as `((code - zero point) * scale).to(dtype)`."""

import logging
import math
from dataclasses import replace

from ray_reshard.compute.schemes import bitsandbytes
from ray_reshard.compute.schemes.decoding import Decode
from ray_reshard.compute.schemes.module import Module
from ray_reshard.compute.schemes.recognising import (
    foreign_cause,
    recognise,
    without_settings,
)
from ray_reshard.compute.schemes.scheme import MisfitError, Part, Quantised
from ray_reshard.core import remap
from ray_reshard.core.checkpoint import Checkpoint, Comparison
from ray_reshard.core.computed import FLOAT32, WHOLE, Input, compute
from ray_reshard.core.dtypes import BY_NAME, DType
from ray_reshard.core.errors import UnsupportedError
from ray_reshard.core.parameter import is_activation_scale, is_quantised
from ray_reshard.core.tensor import Tensor
from ray_reshard.model.bind import bind
from ray_reshard.model.forms import with_experts_unstacked
from ray_reshard.ops.changes import Changes, changed
from ray_reshard.ops.config import MODELOPT_FILE, stated_quantisation, with_config
from ray_reshard.ops.packing import shape_record

log = logging.getLogger(__name__)

QUANTISERS_FILES = (MODELOPT_FILE, "quantize_config.json", "quant_config.json")


def dequantize(checkpoint: Checkpoint, dtype: DType | None) -> Checkpoint:
    """Return the checkpoint with no trace of its quantisation. No weight is read yet."""
    found, dtype = recognise(checkpoint), dtype or model_dtype(checkpoint)
    flat = {module.weight for module in found.flat}
    for name in (name for name in found.misfits if name not in flat):
        raise _refusal(checkpoint, name, found.misfits[name])
    if foreign := foreign_cause(stated_quantisation(checkpoint)):
        raise UnsupportedError(
            f"{checkpoint.url} cannot be dequantized: {foreign}. Use the library that made it."
        )
    if not (found.weights or flat):
        log.warning("--dequantize found no quantised weights in %s.", checkpoint.url)
    changes = _from_bitsandbytes(checkpoint, found.flat, dtype)
    for name, weight in found.weights.items():
        changes |= {stored: {} for stored in weight.stored}
        changes[weight.names["codes"]] = {name: _dequantized(checkpoint, weight, dtype)}
    unused = [name for name in checkpoint.tensors if is_activation_scale(name)]
    checkpoint = replace(
        changed(checkpoint, changes | {name: {} for name in unused}),
        comparisons=checkpoint.comparisons + _shape_checks(checkpoint, [*found.weights.values()]),
        skipped=checkpoint.skipped
        | dict.fromkeys(unused, "only quantised kernels scale activations"),
        side_files={n: f for n, f in checkpoint.side_files.items() if n not in QUANTISERS_FILES},
    )
    config = checkpoint.config
    return checkpoint if config is None else with_config(checkpoint, without_settings(config))


def _from_bitsandbytes(checkpoint: Checkpoint, modules: list[Module], dtype: DType) -> Changes:
    changes: Changes = {}
    records = bitsandbytes.records(checkpoint, modules)
    for module in modules:
        name = module.weight
        try:
            tensor, used = bitsandbytes.decoded(checkpoint, module, records)
        except MisfitError as error:
            raise _refusal(checkpoint, name, str(error)) from None
        if more := [part for part in checkpoint.parameters.quantised[name] if part not in used]:
            raise _refusal(checkpoint, name, f"{more[0]!r} is no part of its format")
        changes |= {part: {} for part in used} | {name: {name: replace(tensor, dtype=dtype)}}
    return changes


def _refusal(checkpoint: Checkpoint, name: str, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"Tensor {name!r} of {checkpoint.url} cannot be dequantized: {cause}. "
        "The library that made it may be able to."
    )


def dequantize_alike(first: Checkpoint, second: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """A weight is rounded to the dtype that it has in the other checkpoint, if that is plain.

    Experts that either has one by one are compared so.
    """
    found = [recognise(side) for side in (first, second)]
    sides = [
        dequantize(side, FLOAT32) if each.weights or each.misfits else side
        for side, each in zip((first, second), found, strict=True)
    ]
    if any(".experts.0." in name for name in sides[0].tensors.keys() ^ sides[1].tensors.keys()):
        sides = [with_experts_unstacked(m, s) if (m := bind(s).model) else s for s in sides]
    for side, other, each in zip(sides, sides[::-1], found, strict=True):
        for name in (each.weights.keys() | each.misfits.keys()) & other.tensors.keys():
            if (dtype := other.tensors[name].dtype).is_float:
                side.tensors[name] = replace(side.tensors[name], dtype=dtype)
    return sides[0], sides[1]


def model_dtype(checkpoint: Checkpoint) -> DType:
    """Return that of the largest weight that is not quantised."""
    packed = checkpoint.parameters.quantised  # Their codes may lie in floats.
    plain = [t for n, t in checkpoint.tensors.items() if n.endswith("weight") and n not in packed]
    plain = [tensor for tensor in plain if tensor.dtype.is_float and not is_quantised(tensor)]
    return max(plain, key=lambda tensor: tensor.size).dtype if plain else BY_NAME["bfloat16"]


def _shape_checks(checkpoint: Checkpoint, weights: list[Quantised]) -> list[Comparison]:
    """A row may end inside its last word, which only the recorded shape tells."""
    checks, records = [], {}
    for weight in weights:
        if weight.shape_record and (stored := checkpoint.tensors[weight.shape_record]).size:
            if (key := (weight.shape, stored.dtype)) not in records:
                records[key] = shape_record(checkpoint, *key)
            problem = (
                f"Tensor {weight.shape_record!r} of {checkpoint.url} is not the "
                f"{list(weight.shape)} that the packed words hold. Rows that end inside a word "
                "are not supported: use the library that made it."
            )
            if stored.shape != records[key].shape:
                raise UnsupportedError(problem)
            checks.append(Comparison(stored, records[key], problem))
    return checks


def _dequantized(checkpoint: Checkpoint, weight: Quantised, dtype: DType) -> Tensor:
    if 0 in weight.shape:
        return Tensor.zeros(weight.float_shape, dtype)
    scheme, columns = weight.scheme, []
    for role, part in scheme.parts.items():
        is_looked_up = scheme.index and role in ("scale", "zero")
        per = (part.per[0], WHOLE) if is_looked_up else part.per
        stored = checkpoint.tensors[weight.names[role]]
        columns.append([Input(matrix, per) for matrix in _matrices(stored, part, weight)])
    # A box begins with a group and with a word. It may begin at any row.
    grain = (1, math.lcm(scheme.block[1] or 1, scheme.codes.per[1]))
    name, kernel, shape = weight.weight, Decode(scheme), weight.shape[-2:]
    matrices = [
        compute(checkpoint, name, kernel, shape, inputs, grain=grain)[0]
        for inputs in zip(*columns, strict=True)
    ]
    if weight.transposed:
        matrices = [remap.transpose(matrix, [1, 0]) for matrix in matrices]
    tensor = remap.stack(matrices) if len(weight.shape) == 3 else matrices[0]
    fusion = checkpoint.tensors[weight.names["codes"]].fusion
    return replace(tensor, dtype=dtype, fusion=None if scheme.is_packed else fusion)


def _matrices(stored: Tensor, part: Part, weight: Quantised) -> list[Tensor]:
    """Return a part's share of each matrix of a stack, as outputs by inputs."""
    shape, stack = part.shape_for(weight.shape[-2:]), weight.shape[:-2]
    if stored.size == 1:
        stored = remap.broadcast(remap.reshape(stored, ()), (*stack, *shape))
    elif stored.shape != (*stack, *shape):
        stored = remap.reshape(stored, (*stack, *shape))
    matrices = remap.unstack(stored) if stack else [stored]
    return [remap.transpose(m, [1, 0]) for m in matrices] if part.transposed else matrices
