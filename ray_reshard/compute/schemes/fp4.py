"""E2M1 weights: MXFP4 as compressed-tensors, gpt-oss and DeepSeek-V4 store it, and NVFP4."""

from dataclasses import replace

from ray_reshard.compute.schemes.bytewise import scale_leaf
from ray_reshard.compute.schemes.compressed_tensors import stated_weights
from ray_reshard.compute.schemes.module import Module
from ray_reshard.compute.schemes.scheme import (
    TENSOR_WIDE,
    Float4,
    MisfitError,
    Part,
    Quantised,
    Scheme,
    UnknownSchemeError,
)
from ray_reshard.core.arrays import Shape
from ray_reshard.core.computed import FLOAT32
from ray_reshard.core.dtypes import BY_NAME, BYTE

_CODES = Part("weight_packed", BYTE, (1, 2))
_MX_BLOCK = (1, 32)

MXFP4 = Scheme(
    "mxfp4", Float4(), _CODES, Part("weight_scale", BYTE, _MX_BLOCK), exponents="mx", search=(1, 0)
)
NVFP4 = Scheme(
    "nvfp4",
    Float4(),
    _CODES,
    Part("weight_scale", BY_NAME["float8_e4m3fn"], (1, 16)),
    global_scale=Part("weight_global_scale", FLOAT32, TENSOR_WIDE),
    # These eight span a factor of two, so a block's largest value may fall on 6, 4 or 3.
    search=(1, 6),
)
MXFP4_BLOCKS = replace(
    MXFP4, codes=Part("weight_blocks", BYTE, (1, 2)), scale=Part("scales", BYTE, _MX_BLOCK)
)


def recognise_packed(module: Module) -> Quantised:
    scales = module["weight_scale"].dtype
    if scales == NVFP4.scale.dtype:
        scheme = replace(NVFP4, global_scale=module.part("weight_global_scale", TENSOR_WIDE))
    elif scales.name in ("uint8", "float8_e8m0fnu"):
        scheme = replace(MXFP4, scale=module.part("weight_scale", _MX_BLOCK))
    else:
        raise UnknownSchemeError(f"it is packed in bytes, with scales of {scales}")
    if (groups := stated_weights(module)) and all(group.get("num_bits") != 4 for group in groups):
        raise UnknownSchemeError("its floats do not have 4 bits")
    return module.quantised(scheme, _unpacked(module["weight_packed"].shape))


def recognise_blocks(module: Module) -> Quantised:
    blocks = module["weight_blocks"]
    if blocks.dtype != BYTE or blocks.ndim != 4 or blocks.shape[-1] != 16:
        raise MisfitError("it is not experts by rows by blocks of 16 bytes")
    experts, rows, groups, _ = blocks.shape
    scheme = replace(MXFP4_BLOCKS, scale=module.part("scales", _MX_BLOCK))
    return module.quantised(scheme, (experts, rows, 32 * groups), transposed=True)


def recognise_in_int8(module: Module) -> Quantised:
    """Its experts lie in an int8 `weight`, in a model that is otherwise fp8."""
    codes, scale = module.part("weight", (1, 2)), module.part(scale_leaf(module), _MX_BLOCK)
    scheme = replace(MXFP4, codes=codes, scale=scale, exponents="up", search=None)
    return module.quantised(scheme, _unpacked(module["weight"].shape))


def _unpacked(shape: Shape) -> Shape:
    return (*shape[:-1], *(2 * length for length in shape[-1:]))
