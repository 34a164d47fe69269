"""fp8 and int8 weights, which keep their name and shape, with scales by block, row or tensor."""

from dataclasses import replace

from ray_reshard.compute.schemes import compressed_tensors
from ray_reshard.compute.schemes.module import Module
from ray_reshard.compute.schemes.scheme import (
    TENSOR_WIDE,
    Element,
    Float8,
    Integer,
    MisfitError,
    Part,
    Quantised,
    Scheme,
)
from ray_reshard.core.arrays import Shape
from ray_reshard.core.computed import WHOLE
from ray_reshard.core.dtypes import BY_NAME, BYTE, DType
from ray_reshard.core.errors import some_names
from ray_reshard.ops.config import MODELOPT
from ray_reshard.sharding.scales import block_of

USUAL_BLOCK = (128, 128)
INT8 = BY_NAME["int8"]
SCALES = ("weight_scale_inv", "weight_scale", "scale")


def is_fp8(dtype: DType) -> bool:
    return dtype.name.startswith(("float8_e4", "float8_e5"))


def bytewise(dtype: DType, scale: Part) -> Scheme:
    element: Element = Float8(dtype) if is_fp8(dtype) else Integer(8)
    return Scheme("fp8" if is_fp8(dtype) else "int8", element, Part("weight", dtype, (1, 1)), scale)


def recognise(module: Module) -> Quantised:
    weight, leaf = module["weight"], scale_leaf(module)
    if weight.ndim not in (2, 3):
        raise MisfitError("it is neither a matrix nor a stack of them")
    if weight.dtype == INT8 and module.method != compressed_tensors.METHOD:
        raise MisfitError("it is int8, and the config is not that of compressed-tensors")
    groups = compressed_tensors.stated_weights(module)
    stated = [*map(block_of, groups), *_stated_block(module)]
    blocks_only = stated and leaf == "weight_scale_inv" and module[leaf].ndim == weight.ndim
    lines = [] if blocks_only else [TENSOR_WIDE, (1, WHOLE), (WHOLE, 1)]
    block = module.block(leaf, weight.shape, stated or [USUAL_BLOCK], lines)
    scheme = bytewise(weight.dtype, module.part(leaf, block))
    if scheme.scale.dtype.size == 1 or module.settings.get("scale_fmt") == "ue8m0":
        is_mx = scheme.scale.dtype == BYTE and leaf == "weight_scale"
        scheme = replace(scheme, exponents="mx" if is_mx else "up")
    if weight.dtype == INT8:
        bits = groups[0].get("num_bits") if len(groups) == 1 else 8
        scheme = replace(
            scheme, element=Integer(bits if isinstance(bits, int) and 1 < bits < 8 else 8)
        )
        if "weight_zero_point" in module:
            symmetric = all(group.get("symmetric", True) for group in groups)
            zero = module.part("weight_zero_point", block)
            if zero.dtype != INT8:
                raise MisfitError(f"its zero points are {zero.dtype}")
            scheme = replace(scheme, zero=zero, symmetric=symmetric)
        elif groups and not any(group.get("symmetric", True) for group in groups):
            raise MisfitError(f"{module.name('weight_zero_point')!r} is missing")
    return module.quantised(scheme, weight.shape)


def scale_leaf(module: Module) -> str:
    found = {module.name(leaf): leaf for leaf in reversed(SCALES) if leaf in module}
    if len(found) != 1:
        names = some_names(dict.fromkeys(map(module.name, SCALES)))
        raise MisfitError(
            f"it is {module['weight'].dtype}, so it needs exactly one of {names}, and there are "
            f"{len(found)}. Select each weight together with its scales"
        )
    return found.popitem()[1]


def _stated_block(module: Module) -> list[Shape]:
    match module.settings.get("weight_block_size"):
        case [int(rows), int(columns)]:
            return [(max(rows, 1), max(columns, 1))]
    # ModelOpt's settings may be silent on a module. These are its fp8, block fp8 and MXFP8.
    return [TENSOR_WIDE, (1, WHOLE), USUAL_BLOCK, (1, 32)] if module.method == MODELOPT else []
