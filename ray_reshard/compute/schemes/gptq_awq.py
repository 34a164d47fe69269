"""GPTQ, and the GEMM form of AWQ. Both store every part inputs by outputs.

In GPTQ, neighbouring inputs share a word. In AWQ, eight outputs do.
"""

from dataclasses import replace

from ray_reshard.compute.schemes.compressed_tensors import WORD
from ray_reshard.compute.schemes.module import Module
from ray_reshard.compute.schemes.scheme import (
    Integer,
    MisfitError,
    Part,
    Quantised,
    Scheme,
    UnknownSchemeError,
)
from ray_reshard.core.computed import WHOLE


def recognise_gptq(module: Module) -> Quantised:
    settings, words, scales = module.settings, module["qweight"], module["scales"]
    storage = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if storage not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
        raise UnknownSchemeError(f"it is packed for a kernel, as {storage!r}")
    count = lanes_per_word(module)
    shape = (words.shape[1], words.shape[0] * count)
    group = group_size(module, shape[1], scales.shape[0])
    scheme = Scheme(
        "GPTQ",
        Integer(32 // count),
        Part("qweight", WORD, (1, count), transposed=True),
        Part("scales", scales.dtype, (1, group), transposed=True),
        Part("qzeros", WORD, (count, group), transposed=True),
        lanes=(*range(count),),
        symmetric=bool(settings.get("sym", True)),
        shuffled=bool(settings.get("desc_act")),
    )
    if storage == "gptq":
        by_gptqmodel = "gptqmodel" in str(settings.get("meta")).lower()
        scheme = replace(scheme, zeros_less_one="word" if by_gptqmodel else "each")
    if "g_idx" in module or (scheme.shuffled and group != WHOLE):
        scheme = replace(scheme, index=module.part("g_idx", (WHOLE, 1)))
        if "int" not in module["g_idx"].dtype.name:
            raise MisfitError(f"its g_idx is {module['g_idx'].dtype}")
    return module.quantised(scheme, shape)


def lanes_per_word(module: Module) -> int:
    """It is read off the zero points, since single modules may differ from the config."""
    words, zeros, scales = module["qweight"], module["qzeros"], module["scales"]
    is_matrices = {words.ndim, zeros.ndim, scales.ndim} == {2} and zeros.size > 0
    if not (is_matrices and words.dtype == zeros.dtype == WORD):
        raise UnknownSchemeError("its parts are not matrices of 32-bit words")
    if (count := scales.shape[1] / zeros.shape[1]) not in (4, 8, 16):
        raise UnknownSchemeError("its codes have neither 2, 4 nor 8 bits")
    return int(count)


def group_size(module: Module, columns: int, groups: int) -> int:
    stated = module.settings.get("group_size", module.settings.get("q_group_size"))
    if isinstance(stated, int) and stated > 0 and -(-columns // stated) == groups:
        return stated
    if groups == 1:
        return WHOLE
    if not module.settings.get("dynamic") or columns % groups:
        raise MisfitError(f"its {columns} inputs are not {groups} groups of {stated}")
    return columns // groups


_AWQ_LANES = (0, 4, 1, 5, 2, 6, 3, 7)


def recognise_awq(module: Module) -> Quantised:
    settings, words, scales = module.settings, module["qweight"], module["scales"]
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if version != "gemm" or settings.get("backend") == "llm-awq":
        raise UnknownSchemeError(
            f"it is packed for another kernel than AutoAWQ's GEMM ({version!r})"
        )
    if lanes_per_word(module) != len(_AWQ_LANES):
        raise UnknownSchemeError("its codes do not have 4 bits")
    shape = (words.shape[1] * len(_AWQ_LANES), words.shape[0])
    group = group_size(module, shape[1], scales.shape[0])
    scheme = Scheme(
        "AWQ",
        Integer(4),
        Part("qweight", WORD, (len(_AWQ_LANES), 1), transposed=True),
        Part("scales", scales.dtype, (1, group), transposed=True),
        Part("qzeros", WORD, (len(_AWQ_LANES), group), transposed=True),
        lanes=_AWQ_LANES,
        symmetric=not settings.get("zero_point", True),
    )
    return module.quantised(scheme, shape)
