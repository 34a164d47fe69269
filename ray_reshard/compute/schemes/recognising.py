"""Which weights of a checkpoint are quantised, and how."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ray_reshard.compute.schemes import (
    bitsandbytes,
    bytewise,
    compressed_tensors,
    fp4,
    gptq_awq,
    modelopt,
)
from ray_reshard.compute.schemes.module import Module
from ray_reshard.compute.schemes.scheme import MisfitError, Quantised, UnknownSchemeError
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import BYTE
from ray_reshard.core.errors import some_names
from ray_reshard.core.parameter import is_quantised
from ray_reshard.ops.config import MODELOPT, stated_quantisation

KEY = "quantization_config"
SCHEME_KEYS = ("expert_dtype",)
"""Keys beside it that are true of one scheme only."""
_FP8 = (None, "fp8", "mxfp8", "fbgemm_fp8", MODELOPT)
_METHODS = (*_FP8, compressed_tensors.METHOD, "mxfp4", "gptq", "awq", bitsandbytes.METHOD)
_ORDINARY = ("scale", "scales", "biases", "codebooks")


@dataclass(frozen=True, slots=True)
class Recognised:
    weights: dict[str, Quantised] = field(default_factory=dict)
    misfits: dict[str, str] = field(default_factory=dict)
    """Weights that are quantised in a way that we do not know, each with the cause."""
    unknown: set[str] = field(default_factory=set)
    """Those of them that are not damaged, as far as we can tell."""
    opaque: list[str] = field(default_factory=list)
    """Those of them whose tensors do not even show the weight's shape."""
    flat: list[Module] = field(default_factory=list)
    """Those of them that bitsandbytes made. They can be dequantized, and no more."""


def recognise(checkpoint: Checkpoint) -> Recognised:
    settings = stated_quantisation(checkpoint)
    found, foreign = Recognised(), foreign_cause(settings)
    for weight, names in checkpoint.parameters.quantised.items():
        module = Module(weight, checkpoint.tensors, settings)
        try:
            if is_flat := bitsandbytes.holds(module):
                found.flat.append(module)
                raise UnknownSchemeError(
                    "it is in a format of bitsandbytes, which is only read, as by --dequantize"
                )
            if (recognise_one := _recogniser(module, names)) is None:
                continue
            if foreign:
                raise UnknownSchemeError(foreign)
            quantised = recognise_one(module)
            if more := [name for name in names if name not in quantised.stored]:
                raise UnknownSchemeError(f"{more[0]!r} is no part of {quantised.scheme.label}")
            found.weights[weight] = quantised
        except MisfitError as error:
            found.misfits[weight] = str(error)
            if isinstance(error, UnknownSchemeError):
                found.unknown.add(weight)
            if foreign or is_flat or _is_packed(module) or modelopt.holds(module):
                found.opaque.append(weight)
    return found


def _recogniser(module: Module, names: list[str]) -> Callable[[Module], Quantised] | None:
    """Return None for tensors whose names only look like those of quantised ones."""

    def unknown(module: Module) -> Quantised:
        raise UnknownSchemeError(f"no known scheme stores a weight as {some_names(names)}")

    if "qweight" in module:
        return {"gptq": gptq_awq.recognise_gptq, "awq": gptq_awq.recognise_awq}.get(
            str(module.method), unknown
        )
    if "weight_packed" in module:
        is_bytes = module["weight_packed"].dtype == BYTE
        return fp4.recognise_packed if is_bytes else compressed_tensors.recognise
    if "weight_blocks" in module and module["weight_blocks"].dtype == BYTE:
        return fp4.recognise_blocks
    if modelopt.holds(module):
        return modelopt.recognise
    if "weight" not in module or not is_quantised(module["weight"]):
        is_plain = set(names) <= {module.name(leaf) for leaf in _ORDINARY}
        return None if is_plain and ("weight" in module or not module.settings) else unknown
    if bytewise.is_fp8(dtype := module["weight"].dtype):
        return bytewise.recognise
    if names == [module.weight] and not module.settings:
        return None
    if dtype == bytewise.INT8:
        return fp4.recognise_in_int8 if module.method == "fp8" else bytewise.recognise
    return unknown


def _is_packed(module: Module) -> bool:
    if "weight" not in module:
        return any(leaf in module for leaf in ("qweight", "weight_packed", "weight_blocks"))
    return "int" in (dtype := module["weight"].dtype).name and dtype != bytewise.INT8


def foreign_cause(settings: Mapping[str, Any]) -> str | None:
    """Return why a config describes more than we know, if it does."""
    if (method := settings.get("quant_method")) not in _METHODS:
        return f"it is quantised with {method!r}"
    if settings.get("transform_config"):
        return "its weights are rotated, as transform_config says"
    match settings.get("sparsity_config"):
        case {"format": str(storage)} if storage != "dense":
            return f"its weights are sparse, as {storage!r}"
    return None


def without_settings(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: without_settings(value) if isinstance(value, dict) and KEY in value else value
        for key, value in config.items()
        if key not in (KEY, "compression_config", *SCHEME_KEYS)
    }
