"""compressed-tensors' config, and its packed integers."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ray_reshard.compute.schemes.module import Module
from ray_reshard.compute.schemes.scheme import (
    Integer,
    MisfitError,
    Part,
    Quantised,
    Scheme,
    UnknownSchemeError,
)
from ray_reshard.core.arrays import Shape
from ray_reshard.core.computed import WHOLE
from ray_reshard.core.dtypes import BY_NAME, DType
from ray_reshard.core.patterns import matches_untrusted
from ray_reshard.sharding.scales import block_of

METHOD = "compressed-tensors"
WORD = BY_NAME["int32"]
SHAPE_RECORD = "weight_shape"


def packed_integers(bits: int, block: Shape, scales: DType, **more: Any) -> Scheme:
    count = 32 // bits
    codes, scale = Part("weight_packed", WORD, (1, count)), Part("weight_scale", scales, block)
    more["fills_negative_range"] = bits == 4 and more.get("symmetric", True)
    return Scheme(f"int{bits}", Integer(bits), codes, scale, lanes=(*range(count),), **more)


def recognise(module: Module) -> Quantised:
    problem: MisfitError = UnknownSchemeError("the config states no integers of 2, 4 or 8 bits")
    fitting = {}
    for weights in stated_weights(module):
        if weights.get("type", "int") == "int" and weights.get("num_bits") in (2, 4, 8):
            try:
                found = _as_stated(module, weights)
                fitting[found.scheme] = found
            except MisfitError as error:
                problem = error
    if len(fitting) > 1:
        raise UnknownSchemeError("several groups of the config fit it")
    if not fitting:
        raise problem
    return fitting.popitem()[1]


def _as_stated(module: Module, weights: Mapping[str, Any]) -> Quantised:
    bits, packed = int(weights["num_bits"]), module["weight_packed"]
    if packed.ndim < 2:
        raise MisfitError("it is neither a matrix nor a stack of them")
    shape = (*packed.shape[:-1], packed.shape[-1] * 32 // bits)
    block = module.block("weight_scale", shape, [block_of(weights)])
    more: dict[str, Any] = {}
    if not weights.get("symmetric", True):
        if block[0] != 1 or module["weight_zero_point"].dtype != WORD:
            raise UnknownSchemeError("its zero points are not packed")
        more |= {
            "zero": Part("weight_zero_point", WORD, (32 // bits, block[1])),
            "symmetric": False,
        }
    if "weight_g_idx" in module:
        more |= {"index": module.part("weight_g_idx", (WHOLE, 1)), "shuffled": True}
    scheme = packed_integers(bits, block, module["weight_scale"].dtype, **more)
    record = module.name(SHAPE_RECORD) if SHAPE_RECORD in module else None
    return module.quantised(scheme, shape, shape_record=record)


def stated_weights(module: Module) -> list[Mapping[str, Any]]:
    """Return the settings of the groups that name the module, or else of all that may hold it."""
    groups = [*_groups(module.settings)]
    if len(groups) > 1:
        name = module.weight.removesuffix(".weight")
        naming = [g for g in groups if any(_names(target, name) for target in g[0])]
        by_class = [g for g in groups if any(str(target).isidentifier() for target in g[0])]
        groups = naming or by_class or groups
    return [weights for _, weights in groups]


def _groups(settings: Mapping[str, Any]) -> Iterator[tuple[list[object], Mapping[str, Any]]]:
    groups = settings.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        match group:
            case {"weights": dict(weights), "targets": list(targets)}:
                yield targets, weights
            case {"weights": dict(weights)}:
                yield [], weights


def _names(target: object, module: str) -> bool:
    if isinstance(target, str) and target.startswith("re:"):
        with suppress(ValueError):
            return matches_untrusted(target.removeprefix("re:"), module)
    return target == module


def settings_for(
    storage: str, weights: dict[str, Any], ignored: list[str], *, activations: bool = False
) -> dict[str, Any]:
    """With `activations`, those are quantised alike as they arise, which needs no stored scale."""
    weights = weights | {"symmetric": True, "dynamic": False}
    inputs: dict[str, Any] | None = (
        weights | {"strategy": "token", "dynamic": True} if activations else None
    )
    if inputs and (block := inputs.pop("block_structure", None)):
        inputs |= {"strategy": "group", "group_size": block[1]}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": METHOD,
        "format": storage,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group | {"format": storage}},
        "ignore": ignored,
    }
