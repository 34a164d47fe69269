"""--quantize: rounding chosen weights to a scheme, with no calibration."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ray_reshard.compute.schemes.encoding import Encode, TensorScale
from ray_reshard.compute.schemes.recognising import KEY, without_settings
from ray_reshard.compute.schemes.scheme import TENSOR_WIDE, Part, Quantised, Scheme
from ray_reshard.core import remap
from ray_reshard.core.arrays import Shape
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import FLOAT32, Input, Output, compute, reduce
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.tensor import Tensor
from ray_reshard.ops.changes import Changes, changed
from ray_reshard.ops.config import with_config
from ray_reshard.ops.packing import shape_record


@dataclass(frozen=True, slots=True)
class Recipe:
    """What becomes of which weights, and the quantization_config that says so."""

    weights: list[Quantised]
    settings: dict[str, Any]
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    """Those of parts that are not stored as plain matrices."""
    keys: Mapping[str, Any] = field(default_factory=dict)
    """What the config must say beside its quantization_config."""

    def is_single(self, part: str) -> bool:
        """Whether a part is one number, even for a stack of matrices."""
        return part in self.shapes and math.prod(self.shapes[part]) == 1


def quantize(
    checkpoint: Checkpoint, recipe: Recipe, fusions: Iterable[tuple[str, ...]]
) -> Checkpoint:
    """No weight is read yet. A server's kernel takes one global scale for each of `fusions`."""
    firsts = {name: group[0] for group in fusions for name in group}
    matrices = {weight.weight: _matrices(checkpoint, weight) for weight in recipe.weights}
    wide = _tensor_scales(checkpoint, recipe, matrices, firsts)
    literals: dict[object, Tensor] = {}
    changes: Changes = {}
    for weight in recipe.weights:
        each = [
            _encoded(checkpoint, weight, matrix, wide.get((weight.weight, place)), literals)
            for place, matrix in enumerate(matrices[weight.weight])
        ]
        parts = changes[weight.weight] = {}
        for role, part in weight.scheme.parts.items():
            name, made = weight.names[role], [_turned(one[role], part) for one in each]
            is_stack = len(weight.shape) == 3 and not recipe.is_single(name)
            tensor = remap.stack(made) if is_stack else made[0]
            parts[name] = (
                remap.reshape(tensor, recipe.shapes[name]) if name in recipe.shapes else tensor
            )
        if weight.shape_record:
            if weight.shape not in literals:
                literals[weight.shape] = shape_record(checkpoint, weight.shape, BY_NAME["int64"])
            parts[weight.shape_record] = literals[weight.shape]
    checkpoint = changed(checkpoint, changes)
    # A model that is imitated may state its settings in a file of their own.
    stated = {KEY: recipe.settings} if recipe.settings else {}
    return with_config(
        checkpoint, without_settings(checkpoint.config or {}) | {**recipe.keys, **stated}
    )


def _matrices(checkpoint: Checkpoint, weight: Quantised) -> list[Tensor]:
    tensor = replace(checkpoint.tensors[weight.weight], dtype=FLOAT32, fusion=None)
    matrices = remap.unstack(tensor) if tensor.ndim == 3 else [tensor]
    return [remap.transpose(m, [1, 0]) for m in matrices] if weight.transposed else matrices


def _tensor_scales(
    checkpoint: Checkpoint,
    recipe: Recipe,
    matrices: dict[str, list[Tensor]],
    firsts: Mapping[str, str],
) -> dict[tuple[str, int], Tensor]:
    """Return the scale that spans each matrix, by its weight and its place, if it has one."""
    groups: defaultdict[tuple[str, int, Scheme], list[tuple[str, int]]] = defaultdict(list)
    for weight in recipe.weights:
        group = weight.weight
        if weight.scheme.global_scale:
            group = firsts.get(group, group)
        elif weight.scheme.block != TENSOR_WIDE:
            continue
        is_single = recipe.is_single(weight.names.get("global_scale", weight.names["scale"]))
        for place in range(len(matrices[weight.weight])):
            groups[group, 0 if is_single else place, weight.scheme].append((weight.weight, place))
    found: dict[tuple[str, int], Tensor] = {}
    for (_, _, scheme), places in groups.items():
        members = [(name, [Input(matrices[name][place])]) for name, place in places]
        result = (1, 1), (scheme.global_scale or scheme.scale).dtype
        scale = reduce(checkpoint, TensorScale(scheme), members, result)
        found |= dict.fromkeys(places, scale)
    return found


def _encoded(
    checkpoint: Checkpoint,
    weight: Quantised,
    matrix: Tensor,
    tensor_scale: Tensor | None,
    literals: dict[object, Tensor],
) -> dict[str, Tensor]:
    """Return the parts of one matrix by role, as outputs by inputs."""
    name, scheme, inputs, made = weight.weight, weight.scheme, [Input(matrix)], {}
    if tensor_scale is not None:
        made["global_scale" if scheme.global_scale else "scale"] = tensor_scale
        inputs.append(Input(tensor_scale, TENSOR_WIDE))
    if scheme.index:
        columns, dtype = matrix.shape[1], scheme.index.dtype
        if (key := ("index", columns, scheme.block, dtype)) not in literals:
            groups = np.arange(columns, dtype=dtype.to_numpy()) // (scheme.block[1] or columns)
            source = int(checkpoint.literal("g_idx", groups.tobytes()).pieces.source[0])
            literals[key] = Tensor.stored(source, 0, (1, columns), dtype)
        made["index"] = literals[key]
    parts = {role: part for role, part in scheme.parts.items() if role not in made}
    outputs = [Output(part.dtype, part.per) for part in parts.values()]
    tensors = compute(checkpoint, name, Encode(scheme), matrix.shape, inputs, outputs)
    return made | dict(zip(parts, tensors, strict=True))


def _turned(matrix: Tensor, part: Part) -> Tensor:
    return remap.transpose(matrix, [1, 0]) if part.transposed else matrix
