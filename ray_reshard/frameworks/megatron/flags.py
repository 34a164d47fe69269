"""The trainer's arguments for a model, and the flags that give them."""

import shlex
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ray_reshard.core.documents import check_document, load_own_yaml
from ray_reshard.core.errors import LayoutError
from ray_reshard.frameworks.megatron import arguments
from ray_reshard.frameworks.megatron.hf_config import of_language_model, rope_in
from ray_reshard.frameworks.megatron.keys import (
    EMBEDDING,
    HEAD,
    INDEXER,
    Key,
    Part,
    is_whole,
    pattern_of,
    shown_by,
)
from ray_reshard.frameworks.megatron.mapping import as_built
from ray_reshard.frameworks.megatron.storing import Slices
from ray_reshard.mapping.block_map import Routes
from ray_reshard.model.family import Sizes
from ray_reshard.model.formulas import Formula
from ray_reshard.sharding.spec import Strict

# The trainer's defaults, which need no flag.
_UNSAID = {
    "rotary_percent": 1,
    "glu_linear_offset": 0,
    "moe_num_hash_layers": 0,
    "softmax_type": "vanilla",
}
_NEGATIONS = {
    "add_bias_linear": "--disable-bias-linear",
    "muon_split_qkv": "--muon-no-split-qkv",
    **{
        name: f"--no-{name.replace('_', '-')}"
        for name in ("yarn_correction_range_round_to_int", "dsa_indexer_rotate_activation")
    },
}
_DTYPE_FLAGS = {"bfloat16": "bf16", "float16": "fp16"}


class _Entry(Strict, frozen=True):
    values: Sizes
    when: Formula = True


class _Table(Strict, frozen=True):
    blocks: list[str]
    unless: dict[str, str]
    only_in_bridge: dict[str, str]
    no_run_config: Formula
    dropout: Sizes
    arguments: list[_Entry]


@cache
def _table() -> _Table:
    file = Path(__file__).with_suffix(".yaml")
    return check_document(load_own_yaml(file), _Table, file.name, LayoutError)


class Description(NamedTuple):
    """How the trainer is to build a model."""

    arguments: dict[str, Any]
    dropout: dict[str, Any]
    """Arguments that only training needs. The trainer's defaults are not zero."""
    is_whole: bool
    """Whether a run_config.yaml made of the arguments builds the whole model."""
    differences: list[str]


def described(routes: Routes, slices: Slices) -> Description:
    scope = routes.scope().given(_seen(routes, slices))
    found: dict[str, Any] = {}
    for entry in _table().arguments:
        if scope.truth(entry.when):
            found |= {name: scope.value(formula) for name, formula in entry.values.items()}
    for name, allowed in arguments.requirements(routes).items():
        if allowed and name != "spec" and (found.get("num_experts") or name[:4] != "moe_"):
            found[name] = allowed[0]
    if embedding := slices.get(Key(EMBEDDING)):
        found |= {flag: embedding.dtype.name == dtype for dtype, flag in _DTYPE_FLAGS.items()}
    unknown = {block.kind for block in routes.model.blocks} - {*_table().blocks}
    lacking = [what for formula, what in _table().unless.items() if scope.truth(formula)]
    differences = []
    if lacking := [*lacking, *(f"the block {kind!r}" for kind in sorted(unknown))]:
        differences.append(
            f"The trainer's flags for {' and '.join(lacking)} are not known, so those printed "
            "build another model until you add them. Megatron-Bridge gets no run_config.yaml, so "
            "give it the model's config."
        )
    if own := [what for formula, what in _table().only_in_bridge.items() if scope.truth(formula)]:
        differences.append(f"Only Megatron-Bridge builds {own[0]}: give it the model's config.")
    found = {name: value for name, value in found.items() if value is not None}
    is_plain = not (lacking or own or scope.truth(_table().no_run_config))
    dropout = {name: scope.value(formula) for name, formula in _table().dropout.items()}
    return Description(
        {"rotary_interleaved": False} | found,
        dropout,
        is_plain and is_whole(slices),
        differences,
    )


def _seen(routes: Routes, slices: Slices) -> dict[str, Any]:
    config = of_language_model(routes.model.config)
    shown, rotary = shown_by(slices), rope_in(config)
    layers = {key.layer for key in slices if key.block == "decoder" and key.layer is not None}
    routers = (Key("mlp.router.weight", "decoder", layer) for layer in sorted(layers))
    delta_nets = (Key("self_attention.A_log", "decoder", layer) for layer in sorted(layers))
    of_layers = [routes.scope().given({"layer": layer}) for layer in sorted(layers)]
    return {
        **{f"has_{part.name.lower()}": part in shown for part in Part},
        "has_head": Key(HEAD) in slices if is_whole(slices) else None,
        "has_window_switch": "use_sliding_window" in config,
        "scaling": rotary["rope_scaling"],
        "theta": rotary.get("rope_theta"),
        "sparse_layers": [int(router in slices) for router in routers],
        "linear_layers": [int(delta_net in slices) for delta_net in delta_nets],
        "sliding_layers": [int(bool(scope.truth("slides"))) for scope in of_layers],
        "indexing": _indexing(
            [n for n in sorted(layers) if Key(INDEXER, "decoder", n) in slices], len(layers)
        ),
        "pattern": pattern_of(as_built(routes, slices)),
        "prediction_layers": len({key.layer for key in slices if key.leaf == "eh_proj.weight"}),
    }


def _indexing(own: list[int], count: int) -> list[int] | None:
    """Return n and m such that the first n layers have an indexer, and then every m-th."""
    first = next((n for n, layer in enumerate(own) if layer != n), len(own))
    every = (own[first] if own[first:] else count) - first + 1
    fits = first and own == [*range(first), *range(first - 1 + every, count, every)]
    return [first, every] if fits else None


def command_line(settings: dict[str, Any]) -> str:
    words = []
    for name, value in settings.items():
        flag = "--" + name.replace("_", "-")
        if value is False and name in _NEGATIONS:
            words.append(_NEGATIONS[name])
        elif value is True and name not in _NEGATIONS:
            words.append(flag)
        elif value is not None and type(value) is not bool and _UNSAID.get(name) != value:
            text = str(value).replace(" ", "")
            text = text.strip("[]") if name == "window_size" else text
            words += [flag, *(value if name == "spec" else [text])]
    return shlex.join(words)
