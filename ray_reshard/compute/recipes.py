"""What each scheme of --quantize makes of the chosen weights, and the config that says so."""

import logging
import math
import re
from dataclasses import replace
from typing import Any

from ray_reshard.compute.choosing import Choice
from ray_reshard.compute.quantize import Recipe
from ray_reshard.compute.schemes import compressed_tensors, fp4
from ray_reshard.compute.schemes.bytewise import INT8, USUAL_BLOCK, bytewise
from ray_reshard.compute.schemes.scheme import Part, Quantised, Scheme
from ray_reshard.core.checkpoint import Checkpoint, Quantization
from ray_reshard.core.computed import FLOAT32, WHOLE
from ray_reshard.core.dtypes import BY_NAME, DType
from ray_reshard.core.errors import UnsupportedError, UsageError, some_names
from ray_reshard.core.parameter import part_name
from ray_reshard.model.composite import all_inside
from ray_reshard.model.family import SchemeRule
from ray_reshard.model.serving import branch_rows, serving_degrees
from ray_reshard.model.structure import Model

log = logging.getLogger(__name__)

_FP8 = BY_NAME["float8_e4m3fn"]
_GROUPS = (128, 64, 32)
"""Those of int4 that the servers' kernels take."""
_DOWN = re.compile(r"\.(down_proj|w2)\.weight$")
_FITTING_ANY_SHAPE = ("fp8-channel", "int8")
_OTHERS = (*_FITTING_ANY_SHAPE, "fp8", "int4", "mxfp4", "nvfp4")


def recipe_for(scheme: str, choice: Choice, group_size: int | None) -> tuple[Choice, Recipe]:
    """Return the recipe, and the choice as the scheme narrowed it."""
    rule, url = _rule(choice, scheme), choice.weights.checkpoint.url
    if rule.refused:
        raise _refusal(choice, scheme, rule.refused, _OTHERS)
    if not choice.rounded:
        recipe = None
    elif scheme == "mxfp4" and _has(choice, "mxfp4_blocks"):
        choice, recipe = _mxfp4_blocks(choice)
    elif scheme == "fp8" and not rule.compressed_tensors:
        choice, recipe = _fp8(choice)
    else:
        choice, recipe = _compressed(scheme, choice, group_size)
    if not (recipe and recipe.weights):
        raise UnsupportedError(
            f"--quantize {scheme} finds nothing to round in {url}. It takes the float matrices "
            "named `*.weight`, but for embeddings, heads, routers, vision towers and what "
            "--skip-quantize names."
        )
    if fault := transformers_fault(choice.weights.model, scheme, has_experts=choice.has_experts):
        log.warning("The result is for vLLM or SGLang: transformers 5.27 %s.", fault)
    return choice, replace(recipe, keys=rule.config)


def transformers_fault(model: Model | None, scheme: str, *, has_experts: bool) -> str | None:
    """Return how transformers misreads a correct file, if it does."""
    if model and any(block.is_unstacked for block in model.blocks):
        if scheme != "fp8" and model.scope.truth("compressed_experts_apart"):
            return None
        return "finds no place for these experts, and leaves its own random"
    return "ignores the global scales of experts" if scheme == "nvfp4" and has_experts else None


def summary(choice: Choice, recipe: Recipe, result: Checkpoint) -> Quantization:
    blocks = {
        weight.weight: tuple(
            math.lcm(block or 1, word)
            for block, word in zip(weight.scheme.block, weight.scheme.codes.per, strict=True)
        )
        for weight in recipe.weights
        if not weight.transposed  # The loaders of those pad a rank's share to whole blocks.
    }
    rounded = dict.fromkeys(weight.weight for weight in recipe.weights)
    kept = dict.fromkeys(choice.rounded, "the model to imitate has it so") | choice.kept
    before, after = (
        sum(tensor.nbytes for tensor in each.tensors.values())
        for each in (choice.weights.checkpoint, result)
    )
    tp = serving_degrees(choice.weights, blocks, cuts_experts=True)
    with_ep = (
        serving_degrees(choice.weights, blocks, cuts_experts=False) if choice.experts else None
    )
    kept = {name: why for name, why in kept.items() if name not in rounded}
    return Quantization([*rounded], kept, before, after, tp, with_ep)


def _has(choice: Choice, trait: str) -> bool:
    return bool(choice.weights.model and choice.weights.model.scope.truth(trait))


def _rule(choice: Choice, scheme: str) -> SchemeRule:
    model = choice.weights.model
    rule = model.family.schemes.get(scheme) if model else None
    return rule if model and rule and model.scope.truth(rule.when) else SchemeRule()


def _refusal(
    choice: Choice, scheme: str, cause: str, others: tuple[str, ...], more: str = ""
) -> UnsupportedError:
    other = next((name for name in others if not _rule(choice, name).refused), None)
    return UnsupportedError(
        f"With --quantize {scheme}, {choice.weights.checkpoint.url} would not be served "
        f"correctly: {cause}. {f'Use --quantize {other}' if other else 'Leave it unquantised'}"
        f"{more}."
    )


def _without_stacks(choice: Choice) -> Choice:
    """Servers load quantised experts one by one, if at all."""
    choice = choice.unstacked() if choice.stacks else choice
    return _leaving(choice, choice.stacks, "no server is known to load these stacked experts so")


def _fp8(choice: Choice) -> tuple[Choice, Recipe]:
    if "model_type" in (choice.weights.checkpoint.config or {}):
        choice = _without_stacks(choice)
        _require_whole_blocks(choice)
    scheme = bytewise(_FP8, Part("weight_scale_inv", FLOAT32, USUAL_BLOCK))
    settings = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [*USUAL_BLOCK],
        "modules_to_not_convert": [*choice.kept_modules(), *choice.kept_experts()],
    }
    return choice, Recipe([_as(choice, name, scheme) for name in choice.rounded], settings)


def _require_whole_blocks(choice: Choice) -> None:
    """A fused layer has one grid of scales, so each branch but the last must end with a block."""
    tensors = choice.weights.checkpoint.tensors
    groups = {name: group for group in choice.fusions for name in group}
    for group in dict.fromkeys(groups.get(name, (name,)) for name in choice.rounded):
        leading: list[tuple[str, int | None]]
        if group[0] in choice.experts:  # Their width counts also where they have no gate.
            is_input = len(group) > 1 or group[0].endswith("up_proj.weight")
            leading = [(group[0], tensors[group[0]].shape[0])] * is_input
        else:
            leading = [*branch_rows(choice.weights, group)][:-1]
        for name, rows in leading:
            if rows is None or rows % USUAL_BLOCK[0]:
                cause = (
                    f"a server fuses layers, so each needs a multiple of {USUAL_BLOCK[0]} rows, "
                    f"and {name!r} has {rows or 'an unknown number'}"
                )
                more = ", or leave such modules out with --skip-quantize"
                raise _refusal(choice, "fp8", cause, _FITTING_ANY_SHAPE, more)


def _mxfp4_blocks(choice: Choice) -> tuple[Choice, Recipe]:
    """Its loaders know MXFP4 only as it was published: all experts, and nothing else."""
    stacks = choice.stacks
    if kept := [name for name in choice.kept if name in choice.experts]:
        cause = f"its loaders take all experts for quantised, and {kept[0]!r} would stay"
        raise _refusal(choice, "mxfp4", cause, _FITTING_ANY_SHAPE, ", or round all experts")
    others = (name for name in choice.rounded if name not in stacks)
    choice = choice.keeping(dict.fromkeys(others, "this form of MXFP4 is for experts alone"))
    weights, shapes = [], {}
    for name in stacks:
        experts, inputs, outputs = choice.weights.checkpoint.tensors[name].shape
        if inputs % 32:
            cause = f"{name!r} has {inputs} inputs, which are no groups of 32"
            raise _refusal(choice, "mxfp4", cause, _FITTING_ANY_SHAPE)
        weight = _as(choice, name, fp4.MXFP4_BLOCKS)
        weights.append(replace(weight, shape=(experts, outputs, inputs), transposed=True))
        shapes[weight.names["codes"]] = (experts, outputs, inputs // 32, 16)
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": choice.kept_modules()}
    return choice, Recipe(weights, settings, shapes)


def _compressed(name: str, choice: Choice, group_size: int | None) -> tuple[Choice, Recipe]:
    """compressed-tensors keeps scales in the dtype of the model, since it loads them as that."""
    dtype = choice.weights.checkpoint.tensors[choice.rounded[0]].dtype
    choice = _without_stacks(
        choice.unstacked() if _has(choice, "compressed_experts_apart") else choice
    )
    if name == "fp8":
        _require_whole_blocks(choice)
    scheme, storage, stated = _compressed_form(name, choice, dtype, group_size)
    group, tensors = scheme.block[1] or scheme.codes.per[1], choice.weights.checkpoint.tensors
    ragged = [name for name in choice.rounded if tensors[name].shape[1] % group]
    choice = _leaving(choice, ragged, f"rows must be whole groups of {group}")
    weights = [_as(choice, name, scheme) for name in choice.rounded]
    if storage == "pack-quantized":
        leaf = compressed_tensors.SHAPE_RECORD
        weights = [replace(w, shape_record=part_name(w.weight, leaf)) for w in weights]
    shapes = {w.names["global_scale"]: (1,) for w in weights if scheme.global_scale}
    # A loader matches these against its own names, in which a tower may lie elsewhere.
    towers = dict.fromkeys(filter(None, (choice.weights.parameter(n).tower for n in choice.kept)))
    ignored = [*choice.kept_modules(), *(rf"re:(.*\.)?{re.escape(t)}(\.|$)" for t in towers)]
    # Servers ask about a projection of the first expert, even where the files stack them.
    for module in choice.kept_experts():
        ignored += [module, all_inside(module)]
    settings = compressed_tensors.settings_for(
        storage, stated, ignored, activations=not scheme.is_packed
    )
    return choice, Recipe(weights, settings, shapes)


def _compressed_form(
    name: str, choice: Choice, dtype: DType, group_size: int | None
) -> tuple[Scheme, str, dict[str, Any]]:
    """Return a scheme, with the format and the weights' settings that its config states."""
    by_row = Part("weight_scale", dtype, (1, WHOLE))
    stated: dict[str, Any]
    if name == "fp8":
        stated = {"num_bits": 8, "type": "float", "strategy": "block"}
        stated |= {"block_structure": [*USUAL_BLOCK]}
        return bytewise(_FP8, by_row._replace(per=USUAL_BLOCK)), "float-quantized", stated
    if name == "fp8-channel":
        stated = {"num_bits": 8, "type": "float", "strategy": "channel"}
        return bytewise(_FP8, by_row), "float-quantized", stated
    if name == "int8":
        stated = {"num_bits": 8, "type": "int", "strategy": "channel"}
        if not choice.has_experts:
            return bytewise(INT8, by_row), "int-quantized", stated
        per = by_row.per
        if group := _int8_group(choice):
            per, stated = (1, group), stated | {"strategy": "group", "group_size": group}
        # transformers joins experts only from packed integers.
        return compressed_tensors.packed_integers(8, per, dtype), "pack-quantized", stated
    if name == "int4":
        group = _int4_group(choice, group_size)
        stated = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": group}
        return compressed_tensors.packed_integers(4, (1, group), dtype), "pack-quantized", stated
    if name == "mxfp4":
        stated = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
        return fp4.MXFP4, "mxfp4-pack-quantized", stated | {"scale_dtype": "torch.uint8"}
    stated = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    return fp4.NVFP4, "nvfp4-pack-quantized", stated | {"scale_dtype": "torch.float8_e4m3fn"}


def _int8_group(choice: Choice) -> int | None:
    """Only Marlin's kernel takes experts with a scale for each row, and only in whole tiles.

    A model that is narrower than one tile is a toy, and is left so.
    """
    tensors, tile = choice.weights.checkpoint.tensors, _GROUPS[0]
    experts = (name for name in choice.rounded if name in choice.experts)
    inputs = next((tensors[n].shape[1] for n in experts if not _DOWN.search(n)), tile)
    if inputs < tile or inputs % tile == 0:
        return None
    if inputs % _GROUPS[-1]:
        cause = f"its experts have {inputs} inputs, which are no groups of {_GROUPS[-1]}"
        raise _refusal(choice, "int8", cause, _FITTING_ANY_SHAPE)
    return _int4_group(choice, None)


def _int4_group(choice: Choice, given: int | None) -> int:
    """By default it is the longest that divides every row that any of them divides."""
    tensors = choice.weights.checkpoint.tensors
    rows = {tensors[name].shape[1]: name for name in choice.rounded}
    usable = [length for length in rows if length % _GROUPS[-1] == 0]
    longest = next(group for group in _GROUPS if all(length % group == 0 for length in usable))
    if given is None:
        return longest
    if given not in _GROUPS:
        raise UsageError("--group-size takes 32, 64 or 128. The servers' kernels know no other.")
    if misfit := next((length for length in usable if length % given), None):
        raise UnsupportedError(
            f"Tensor {rows[misfit]!r} has {misfit} inputs, which are no groups of {given}. Use "
            f"--group-size {longest}, or leave it out with --skip-quantize."
        )
    return given


def _leaving(choice: Choice, names: list[str], cause: str) -> Choice:
    if not names:
        return choice
    result = choice.keeping(dict.fromkeys(names, cause))
    left = [name for name in choice.rounded if name in result.kept]
    log.warning("Left %s unquantised: %s.", some_names(left), cause)
    return result


def _as(choice: Choice, name: str, scheme: Scheme) -> Quantised:
    names = {role: part_name(name, part.leaf) for role, part in scheme.parts.items()}
    return Quantised(name, choice.weights.checkpoint.tensors[name].shape, scheme, names)
