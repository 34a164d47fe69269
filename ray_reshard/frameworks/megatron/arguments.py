"""The trainer's saved arguments, and which of them a model of transformers can follow.

settings.yaml has those that change what the weights compute, and harmless.yaml those that do not.
"""

import fnmatch
import logging
import re
from collections.abc import Container, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.documents import check_document, load_own_yaml
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    LayoutError,
    UnsupportedError,
    some_names,
)
from ray_reshard.frameworks.megatron.keys import ARGUMENTS
from ray_reshard.mapping.block_map import Routes
from ray_reshard.model.family import Sizes
from ray_reshard.model.formulas import Formula
from ray_reshard.sharding.spec import Strict

log = logging.getLogger(__name__)
CENTRING = ("layernorm_zero_centered_gamma", "apply_layernorm_1p")
_Size = Annotated[int, msgspec.Meta(ge=1)] | None
_LATENT_EPSILON = "attention_latent_norm_epsilon"
_OWN_ROUTERS = ("sinkhorn", "quantile_balancing")


class Requirement(Strict, frozen=True):
    """What some models ask of the arguments: an entry of `requires` in settings.yaml."""

    values: dict[str, list[Any]] = {}
    holds: Sizes = {}
    when: Formula = True


class Derivation(Strict, frozen=True):
    """How to make one family's config: an entry of `configs` in settings.yaml."""

    model_type: str
    architecture: str
    when: Formula = True
    keys: Sizes = {}
    nullable: list[str] = []
    without: list[str] = []
    complete: bool = False
    unless: dict[str, str] = {}


class Settings(Strict, frozen=True):
    requires: list[Requirement]
    configs: list[Derivation]


@cache
def settings() -> Settings:
    file = Path(__file__).with_name("settings.yaml")
    return check_document(load_own_yaml(file), Settings, file.name, LayoutError)


def saved_centring(saved: dict[str, Any]) -> bool | None:
    """Return None if the arguments do not tell."""
    stated = [saved[name] for name in CENTRING if name in saved]
    return any(stated) if stated else None


class Arguments(msgspec.Struct, frozen=True):
    """The arguments that are read. None means not saved, where that is not the default."""

    num_layers: _Size = None
    hidden_size: _Size = None
    ffn_hidden_size: _Size = None
    num_attention_heads: _Size = None
    group_query_attention: bool = True
    num_query_groups: _Size = None
    kv_channels: _Size = None
    vocab_size: _Size = None
    tokenizer_type: str | None = None
    max_position_embeddings: _Size = None
    untie_embeddings_and_output_weights: bool | None = None
    norm_epsilon: float | None = None
    window_size: tuple[Annotated[int, msgspec.Meta(ge=-1)], int] | None = None

    rotary_base: float | None = None
    rotary_interleaved: bool = False
    rotary_seq_len_interpolation_factor: float | None = None
    use_rope_scaling: bool | None = None
    rope_scaling_factor: float = 8.0

    position_embedding_type: str | None = None
    yarn_rotary_scaling_factor: float | None = None
    yarn_original_max_position_embeddings: int = 4096
    yarn_beta_fast: float = 32.0
    yarn_beta_slow: float = 1.0
    yarn_correction_range_round_to_int: bool = True

    q_lora_rank: _Size = None
    kv_lora_rank: _Size = None
    qk_head_dim: _Size = None
    qk_pos_emb_head_dim: _Size = None
    v_head_dim: _Size = None
    rope_type: str = "yarn"
    rotary_scaling_factor: float | None = None
    original_max_position_embeddings: int = 4096
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float = 1.0
    mscale_all_dim: float = 0.0

    dsa_indexer_rope_interleaved: bool = False

    moe_router_topk: _Size = None
    moe_router_pre_softmax: bool | None = None
    moe_router_score_function: str | None = None
    moe_router_topk_scaling_factor: float = 1.0
    moe_router_num_groups: int = 1
    moe_router_group_topk: int = 0


def saved_in(checkpoint: Checkpoint) -> dict[str, Any]:
    saved = checkpoint.values.get(ARGUMENTS)
    items = saved.items() if isinstance(saved, dict) else ()
    return {name: value for name, value in items if value is not None}


def typed(saved: dict[str, Any], url: str) -> Arguments:
    fields = {name: saved[name] for name in Arguments.__struct_fields__ if name in saved}
    if "unpadded_vocab_size" in saved:  # Whatever the tokenizer, this is the size before padding.
        fields |= {"vocab_size": saved["unpadded_vocab_size"], "tokenizer_type": None}
    if "norm_epsilon" not in fields and "layernorm_epsilon" in saved:
        fields["norm_epsilon"] = saved["layernorm_epsilon"]
    try:
        return msgspec.convert(fields, Arguments, strict=False)
    except msgspec.ValidationError as error:
        raise DamagedCheckpointError(
            f"The saved arguments of {url} are not Megatron's: {error}. --to safetensors does "
            "without them."
        ) from None


def requirements(routes: Routes) -> dict[str, list[Any]]:
    scope = routes.scope()
    found: dict[str, list[Any]] = {}
    for requirement in settings().requires:
        if scope.truth(requirement.when):
            found = {name: found[name] for name in found if name not in requirement.holds}
            found |= requirement.values
    return found


def understood() -> set[str]:
    """Return the settings that are read, or that some model cannot follow."""
    refused = (name for one in settings().requires for name in (*one.values, *one.holds))
    return {*Arguments.__struct_fields__, *CENTRING, *refused}


def require_computable(
    saved: dict[str, Any], routes: Routes, url: str, *, routes_tokens: bool, has_config: bool
) -> None:
    """Refuse arguments under which these weights compute what the family's model does not."""
    required, family = requirements(routes), routes.model.name
    if saved.get("moe_router_group_topk") == saved.get("moe_router_num_groups"):
        required.pop("moe_router_group_topk", None)  # Choosing every group is no choice.
    for name, allowed in required.items():
        if name in saved and saved[name] not in allowed and (routes_tokens or name[:4] != "moe_"):
            raise _incomputable(name, saved[name], family, url)
    epsilons = {
        str(saved.get(name)) for name in (_LATENT_EPSILON, "norm_epsilon", "layernorm_epsilon")
    }
    known = understood() | ({_LATENT_EPSILON} if len(epsilons - {"None"}) == 1 else set())
    unknown = doubtful(saved, known)
    # A config that the user has is their word on what the model computes. One of ours is not.
    if not has_config and (telling := list(filter(sounds_harmful, unknown))):
        raise UnsupportedError(
            f"{url} was trained with {some_names(telling, most=30)}, which may change what the "
            "weights compute, so no config can be made for them. Give the --config of a model "
            "that computes the same, or keep the stored names with --to safetensors."
        )
    if unknown:
        log.warning(
            "Unchecked: %s was trained with %s, of which nothing is known. If that changes what "
            "the weights compute, transformers will compute something else.",
            *(url, some_names(unknown, most=30)),
        )
    balancing = saved.get("moe_router_load_balancing_type")
    if routes_tokens and any(router in str(balancing) for router in _OWN_ROUTERS):
        raise _incomputable("moe_router_load_balancing_type", balancing, family, url)


def _incomputable(name: str, value: object, family: str, url: str) -> UnsupportedError:
    cause = f"a model of {family} in transformers would compute something else from these weights"
    return UnsupportedError(
        f"{url} was trained with {name}={str(value)[:80]}: {cause}. --to safetensors and "
        "--to megatron keep the weights as they are."
    )


class _Harmless(NamedTuple):
    always: re.Pattern[str]
    only_as: dict[str, re.Pattern[str]]
    parts_of_a_model: re.Pattern[str]


@cache
def _table() -> _Harmless:
    table = load_own_yaml(Path(__file__).with_name("harmless.yaml"))
    return _Harmless(
        _any_of(" ".join(["_*", *table["always"].values()])),
        {name: _any_of(globs) for name, globs in table["only_as"].items()},
        _any_of(table["parts_of_a_model"]),
    )


def _any_of(globs: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, globs.split())))


def is_listed(name: str) -> bool:
    always, only_as, _ = _table()
    return name in only_as or always.fullmatch(name) is not None


def sounds_harmful(setting: str) -> bool:
    """Whether a word of an unknown `name=value` is one for a part of the model."""
    words = setting.partition("=")[0].lower().split("_")
    return any(map(_table().parts_of_a_model.fullmatch, words))


def doubtful(saved: Mapping[str, Any], understood: Container[str]) -> list[str]:
    """Return the settings that are switched on, and of which nothing is known, as `name=value`."""
    only_as = _table().only_as
    return [
        f"{name[:80]}={str(value)[:80]}"
        for name, value in saved.items()
        if value and name not in understood
        if not (only_as[name].fullmatch(str(value)) if name in only_as else is_listed(name[:200]))
    ]


def require_implied(checkpoint: Checkpoint, routes: Routes) -> None:
    """Refuse arguments that contradict the config, as `holds` in settings.yaml has them.

    An argument that was saved as null counts too: it switched something off.
    """
    saved, scope = checkpoint.values.get(ARGUMENTS), routes.scope()
    if not isinstance(saved, dict):
        return
    conditions: dict[str, Any] = {}
    for requirement in settings().requires:
        conditions |= requirement.holds if scope.truth(requirement.when) else {}
    layers = range(next((stack.count for stack in routes.model.stacks), 1))
    for name in [name for name in conditions if name in saved]:
        value = list(saved[name]) if isinstance(saved[name], tuple) else saved[name]
        scopes = (scope.given({"value": value, "layer": layer}) for layer in layers)
        if any(one.truth(conditions[name]) is False for one in scopes):
            raise LayoutError(
                f"{checkpoint.url} was trained with {name}={str(value)[:80]}, so a model of "
                f"{routes.model.name} with this config would compute something else from its "
                "weights. Give the --config of the model that was trained, or keep the stored "
                "names with --to safetensors."
            )
