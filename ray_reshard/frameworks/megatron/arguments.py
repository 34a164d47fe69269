"""The trainer's saved arguments: their types, and those that no Hugging Face model can follow."""

import logging
from typing import Annotated, Any

import msgspec

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import DamagedCheckpointError, UnsupportedError, some_names
from ray_reshard.frameworks.megatron import harmless
from ray_reshard.frameworks.megatron.keys import ARGUMENTS
from ray_reshard.frameworks.megatron.norms import CENTRING
from ray_reshard.frameworks.megatron.settings import settings
from ray_reshard.mapping.block_map import Routes

log = logging.getLogger(__name__)

_Size = Annotated[int, msgspec.Meta(ge=1)] | None
_LATENT_EPSILON = "attention_latent_norm_epsilon"
_OWN_ROUTERS = ("sinkhorn", "quantile_balancing")


class Arguments(msgspec.Struct, frozen=True):
    """None stands for what was not saved, wherever that must not be taken for the default."""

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
    saved: dict[str, Any], routes: Routes, url: str, *, routes_tokens: bool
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
    if unknown := harmless.doubtful(saved, known):
        log.warning(
            "%s was trained with %s, of which nothing is known. If that changes what the weights "
            "compute, transformers will compute something else.",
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
