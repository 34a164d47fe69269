"""The mean of adapters, as one adapter.

The mean of each factor is not the mean of their products. But factors that are joined along the
rank give the sum of the products, so each adapter's share and scaling go into its own factors.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ray_reshard.compute import lora
from ray_reshard.compute.adapters.adapter import BIAS, EMBEDDING, LINEAR, Adapter, plain
from ray_reshard.compute.adapters.changes import OUTPUTS_FIRST, by_expert
from ray_reshard.compute.adapters.settings import in_defined_order
from ray_reshard.compute.average import mean_of
from ray_reshard.core import remap
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import FLOAT32
from ray_reshard.core.errors import LayoutError, UnsupportedError
from ray_reshard.core.tensor import Tensor

log = logging.getLogger(__name__)

_MERGE_FIRST = "Merge each into its base with convert --adapter, and average the merged models."
_MUST_AGREE = ("task_type", "trainable_token_indices", "ensure_weight_tying")
_OF_TRAINING = ("eva_config", "velora_config", "monteclora_config")


class _Term(NamedTuple):
    """One adapter's part in the update of a module or a parameter."""

    adapter: Adapter
    module: str
    rank: int
    scaling: float
    """It includes the adapter's share."""


def mean_adapter(
    checkpoint: Checkpoint, adapters: Sequence[Adapter], weights: Sequence[float]
) -> Adapter:
    """Return the adapter whose update is the weighted mean of theirs."""
    _require_alike(adapters)
    modules, parameters = (defaultdict[str, list[_Term]](list) for _ in range(2))
    for adapter, weight in zip(adapters, weights, strict=True):
        settings, targeted = adapter.settings, _parameters_of(adapter)
        for module in adapter.factors:
            key = targeted.get(module, plain(module))
            if (rank := settings.rank(key)) <= 0:
                raise adapter.refusal(module, f"has rank {rank}")
            term = _Term(adapter, module, rank, weight / sum(weights) * settings.scaling(key))
            (parameters[key] if module in targeted else modules[module]).append(term)
    targets = [*modules.values(), *parameters.values()]
    # With one rank and a scaling of 1, no loader has to follow patterns. Zeros fill the rest.
    rank = max(sum(term.rank for term in terms) for terms in targets)
    wrapped = modules | {module: parameters[key] for key, module in _wrappers(parameters).items()}
    factors = {name: _joined(checkpoint, name, terms, rank) for name, terms in wrapped.items()}
    copies, others = _whole_tensors(checkpoint, adapters, weights, list(wrapped))
    tokens: dict[str, Tensor] = {}
    for module in (m for each in adapters for m in each.tokens if not each.shares_tokens(m)):
        if module not in tokens:
            rows = [each.tokens.get(module) for each in adapters]
            tokens[module] = _mean(checkpoint, module, rows, adapters, weights)
    document = _settings(adapters, rank) | _targets(adapters, list(modules), list(parameters))
    mean = replace(adapters[0], document=document, factors=factors, tokens=tokens, others={})
    return replace(mean, copies=copies, weights=others)


def _settings(adapters: Sequence[Adapter], rank: int) -> dict[str, Any]:
    """Return the first adapter's settings, made true of the joined factors."""
    first = adapters[0].document
    saved = (name for adapter in adapters for name in adapter.settings.modules_to_save or ())
    return (
        first
        | dict.fromkeys(first.keys() & _OF_TRAINING)
        | {
            "r": rank,
            "lora_alpha": rank,
            "rank_pattern": {},
            "alpha_pattern": {},
            "use_rslora": False,
            "init_lora_weights": True,
            "lora_bias": any(BIAS in kinds for each in adapters for kinds in each.factors.values()),
            "modules_to_save": list(dict.fromkeys(saved)) or None,
        }
    )


def _targets(
    adapters: Sequence[Adapter], modules: list[str], parameters: list[str]
) -> dict[str, Any]:
    """Return the settings that choose these modules and parameters, unless the first's do."""
    first = adapters[0]
    if first.settings.target_modules and not parameters and len(first.factors) == len(modules):
        return {}
    # peft wraps the output of an attention module by itself, and allows no dropout on parameters.
    return dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern")) | {
        "target_modules": [plain(name) for name in modules if ".base_layer." not in name],
        "target_parameters": parameters or None,
        "lora_dropout": 0.0 if parameters else first.document.get("lora_dropout", 0.0),
    }


def _require_alike(adapters: Sequence[Adapter]) -> None:
    first = adapters[0]
    kinds = {kind for each in adapters for factors in each.factors.values() for kind in factors}
    if {BIAS, *EMBEDDING} <= kinds:
        raise LayoutError(
            f"Among {first.url} and the others, one has lora_bias and one adapts an embedding, and "
            f"peft loads no adapter that does both. {_MERGE_FIRST}"
        )
    for adapter in adapters:
        adapter.require_mergeable(with_base=False)
        settings, urls = adapter.settings, f"{first.url} and {adapter.url}"
        if settings.use_dora:
            raise UnsupportedError(
                f"{adapter.url} has use_dora, and a DoRA's update depends on the base's weights, "
                f"so no adapter is the mean of such. {_MERGE_FIRST}"
            )
        for key in _MUST_AGREE:
            one, other = getattr(first.settings, key), getattr(settings, key)
            if (one or None) != (other or None) and not (
                key == "task_type" and None in (one, other)
            ):
                raise LayoutError(
                    f"{urls} differ in {key}, so no adapter is their mean. {_MERGE_FIRST}"
                )
        # Releases differ in how they lay out a stack's factors, and in scaling attention's output.
        is_affected = settings.target_parameters or any(
            ".base_layer." in m for m in adapter.factors
        )
        releases = (first.settings.release[:2], settings.release[:2])
        if is_affected and releases[0] != releases[1] and min(releases) < OUTPUTS_FIRST:
            raise LayoutError(
                f"{urls} differ in peft_version, and their factors in meaning. {_MERGE_FIRST}"
            )
        bases = [each.document.get("base_model_name_or_path") for each in (first, adapter)]
        if all(bases) and bases[0] != bases[1]:
            log.warning(
                "Unchecked: %s name the bases %r and %r, which must be one model.", urls, *bases
            )


def _parameters_of(adapter: Adapter) -> dict[str, str]:
    """Return the parameter that each wrapper of `target_parameters` is for, without the base."""
    settings, nested = adapter.settings, defaultdict(list)
    for module in sorted(adapter.factors, key=len, reverse=True):
        own = plain(module)
        if settings.targeted_parameters(own) and not settings.targets_module(own):
            nested[own].append(module)
    found: dict[str, str] = {}
    for own, modules in nested.items():
        names = settings.targeted_parameters(own)
        names = [name for name in names if name == f"{own}.weight"] or names
        if len(names) != len(modules):
            raise UnsupportedError(
                f"Without the base, nothing says which of target_parameters {names} {own!r} of "
                f"{adapter.url} is for. {_MERGE_FIRST}"
            )
        found |= dict(zip(modules, names, strict=True))
    return found


def _wrappers(parameters: dict[str, list[_Term]]) -> dict[str, str]:
    """Return the name of each parameter's wrapper. peft wraps a module once for each."""
    wrappers = {}
    for name in parameters:
        module = name.rpartition(".")[0]
        order = in_defined_order(n for n in parameters if n.rpartition(".")[0] == module)
        wrappers[name] = module + ".base_layer" * (len(order) - 1 - order.index(name))
    return wrappers


def _joined(
    checkpoint: Checkpoint, module: str, terms: list[_Term], rank: int
) -> dict[str, Tensor]:
    """Join the factors of one module along the rank, and pad them to `rank`."""
    first, downs, ups, biases = terms[0], [], [], []
    is_linear = LINEAR[0] in first.adapter.factors[first.module]
    for adapter, own, own_rank, scaling in terms:
        down, up = adapter.pair(own)
        if down.shape[0] != up.shape[1] or down.shape[0] % own_rank:
            shapes = f"{list(down.shape)} and {list(up.shape)}"
            raise adapter.refusal(
                own, f"has factors of {shapes}, but the config says rank {own_rank}"
            )
        if (count := down.shape[0] // own_rank) > 1 and not adapter.settings.target_parameters:
            raise adapter.refusal(
                own, f"has {down.shape[0]} rows, but the config says rank {own_rank}"
            )
        # A tied head's B is its embedding's A, and must remain so.
        # The other factor is multiplied by 1, which stops the run at a NaN.
        up = lora.scaled_sum(checkpoint, module, [(up, scaling if is_linear else 1.0)])
        down = lora.scaled_sum(checkpoint, module, [(down, 1.0 if is_linear else scaling)])
        up, down = by_expert(up, down, count) if count > 1 else (up, remap.stack([down]))
        ups.append(replace(up, dtype=FLOAT32))
        downs.append(replace(down, dtype=FLOAT32))
        biases += [
            (factor, scaling) for kind, factor in adapter.factors[own].items() if kind == BIAS
        ]
        if any(_but_rank(each[-1]) != _but_rank(each[0]) for each in (ups, downs)):
            raise LayoutError(
                f"The factors of {own!r} in {first.adapter.url} and {adapter.url} are for weights "
                "of different shapes. Average adapters of one base."
            )
    up, down = (remap.pad(remap.concatenate(each, 1), 1, rank) for each in (ups, downs))
    count = down.shape[0]
    down = remap.reshape(down, (count * rank, *down.shape[2:]))
    up = remap.reshape(up, (up.shape[0], count * rank)) if count > 1 else up
    factors = dict(zip(LINEAR if is_linear else EMBEDDING, (down, up), strict=True))
    return factors | ({BIAS: lora.scaled_sum(checkpoint, module, biases)} if biases else {})


def _but_rank(factor: Tensor) -> tuple[int, ...]:
    return (factor.shape[0], *factor.shape[2:])


def _whole_tensors(
    checkpoint: Checkpoint,
    adapters: Sequence[Adapter],
    weights: Sequence[float],
    adapted: list[str],
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the means of the copies, and of the base's weights under the names that peft loads."""
    wholes = [adapter.whole() for adapter in adapters]
    copied = {plain(name): adapter for adapter in adapters for name in adapter.copies}
    stored = {plain(name): name for adapter in adapters for name in adapter.weights}
    inner = {plain(module): f"{module}.base_layer" for module in sorted(adapted, key=len)}
    copies, others = {}, {}
    for name in dict.fromkeys(name for whole in wholes for name in whole):
        tensors, (module, _, leaf) = [whole.get(name) for whole in wholes], name.rpartition(".")
        if name in copied and module in inner:
            raise LayoutError(
                f"{module!r} is in the modules_to_save of {copied[name].url}, and has factors in "
                f"another adapter, so no adapter is their mean. {_MERGE_FIRST}"
            )
        if name not in copied and None in tensors and stored[name].endswith(".base_layer.weight"):
            # peft saves the frozen weight of each embedding that it adapts. It is the base's.
            mean = next(filter(None, tensors))
        else:
            mean = _mean(checkpoint, name, tensors, adapters, weights)
        if name in copied:
            copies[name] = mean
        else:
            others[f"{inner[module]}.{leaf}" if module in inner else stored[name]] = mean
    # The original of a copy may have been resized, and be tied to a weight that was not saved.
    for name in (name for name in adapters[0].weights if plain(name) in copied):
        if all(name in adapter.weights for adapter in adapters):
            originals = [adapter.weights[name] for adapter in adapters]
            others[name] = _mean(checkpoint, name, originals, adapters, weights)
    return copies, others


def _mean(
    checkpoint: Checkpoint,
    name: str,
    tensors: Sequence[Tensor | None],
    adapters: Sequence[Adapter],
    weights: Sequence[float],
) -> Tensor:
    found = [tensor for tensor in tensors if tensor]
    holder = adapters[tensors.index(found[0])]
    for adapter, tensor in zip(adapters, tensors, strict=True):
        if tensor is None:
            raise LayoutError(
                f"{holder.url} has {name!r} in full, as modules_to_save and bias bring about, and "
                f"{adapter.url} does not, so their mean needs the base. {_MERGE_FIRST}"
            )
        if tensor.shape != found[0].shape:
            raise LayoutError(
                f"Tensor {name!r} has shape {list(found[0].shape)} in {holder.url}, but "
                f"{list(tensor.shape)} in {adapter.url}. Average adapters of one model."
            )
    return mean_of(checkpoint, name, found, weights, [adapter.url for adapter in adapters])
