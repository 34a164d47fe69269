"""What NVIDIA's ModelOpt stores in a way of its own: NVFP4, and stacks of experts.

Its fp8 matrices are those of `bytewise.py`. Stacks keep the orientation of the model's own
files, which for Llama 4 and gpt-oss is inputs by outputs.
"""

from dataclasses import replace

from ray_reshard.compute.schemes.bytewise import bytewise, is_fp8
from ray_reshard.compute.schemes.fp4 import NVFP4
from ray_reshard.compute.schemes.module import Module
from ray_reshard.compute.schemes.scheme import TENSOR_WIDE, Quantised, UnknownSchemeError
from ray_reshard.core.computed import FLOAT32
from ray_reshard.core.dtypes import BYTE

# A stack `X` has `X_weight_scale` beside it, and `part_name` takes one `weight_` off a leaf.
_OF_STACK = "weight_weight_scale"
_BLOCKS = [(1, 16), (1, 32)]


def holds(module: Module) -> bool:
    return "weight_scale_2" in module or _OF_STACK in module


def recognise(module: Module) -> Quantised:
    codes, leaf = module["weight"], _OF_STACK if _OF_STACK in module else "weight_scale"
    scales = module[leaf]
    if is_fp8(codes.dtype) and scales.size == 1:
        scheme = bytewise(codes.dtype, module.part(leaf, TENSOR_WIDE))
        return module.quantised(scheme, codes.shape)
    is_matrices = codes.ndim == scales.ndim and codes.ndim in (2, 3)
    if (codes.dtype, scales.dtype) != (BYTE, NVFP4.scale.dtype) or not is_matrices:
        raise UnknownSchemeError(f"it is {codes.dtype} with scales of {scales.dtype}, and no NVFP4")
    *stack, rows, columns = codes.shape
    is_turned = bool(stack) and scales.shape[-1] == columns
    shape = (*stack, columns, 2 * rows) if is_turned else (*stack, rows, 2 * columns)
    groups = scales.shape[-2 if is_turned else -1]
    block = next((each for each in _BLOCKS if groups * each[1] == shape[-1]), _BLOCKS[0])
    scheme = replace(
        NVFP4,
        codes=module.part("weight", (1, 2), transposed=is_turned),
        scale=module.part(leaf, block, transposed=is_turned),
        global_scale=module.part(f"{leaf}_2", TENSOR_WIDE),
        global_multiplies=True,
        # Blocks of 32 are those of W4A8, which is read and not written.
        search=NVFP4.search if block == NVFP4.block else None,
    )
    if module[f"{leaf}_2"].dtype != FLOAT32:
        raise UnknownSchemeError(f"{module.name(f'{leaf}_2')!r} is not float32")
    return module.quantised(scheme, shape, transposed=is_turned)
