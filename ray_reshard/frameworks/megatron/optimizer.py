"""The optimizers of a `torch_dist` checkpoint: reading their state, and regrouping them for an EP.

The trainer has one optimizer at EP 1, and chains one more for the experts above that. With Muon,
the chain begins with that, and goes on with an Adam for the other parameters.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from ray_reshard.core.checkpoint import Checkpoint, Training
from ray_reshard.frameworks.megatron.common import with_common
from ray_reshard.frameworks.megatron.keys import Key

IN_MODEL_SHAPE, FLAT = "fully_reshardable", "dp_reshardable"
SHARDING = "param_state_sharding_type"
RESHARDABLE_CONTENT = {
    "distrib_optim_sharding_type": IN_MODEL_SHAPE,
    "distrib_optim_fully_reshardable_mem_efficient": False,
    "chained_optim_avoid_prefix": True,
}
_OWN = re.compile(r"(chained_\d+\.)?optimizer\.(distributed|state)\b")
_GROUPS = re.compile(
    r"((?:chained_(\d{1,4})\.)?optimizer\.distributed\.dp_group_idx_\d+\.)optimizer/shard_0_1"
)
# The trainer finds each of its groups among the saved ones by these.
_IDENTITY = ("max_lr", "min_lr", "start_wd", "end_wd", "wd_mult", "lr_mult", "is_decoupled_lr")


def chain_of(state: dict[Any, Any]) -> list[dict[Any, Any]]:
    """Several optimizers, as experts need, keep each one's state under its number."""
    optimizer = state.get("optimizer")
    if type(optimizer) is not dict:
        return []
    chain = [optimizer.get(n) for n in range(len(optimizer))] if 0 in optimizer else [optimizer]
    return [one for one in chain if type(one) is dict]


def _with_chain(state: dict[Any, Any], chain: list[dict[Any, Any]]) -> dict[Any, Any]:
    return state | {"optimizer": chain[0] if len(chain) == 1 else dict(enumerate(chain))}


def groups_of(optimizer: dict[Any, Any]) -> list[dict[Any, Any]]:
    match optimizer:
        # A float32 run without the distributed optimizer saves torch's state with no wrapper.
        case {"optimizer": {"param_groups": list(groups)}} | {"param_groups": list(groups)}:
            return [group for group in groups if type(group) is dict]
    return []


def _is_for_experts(optimizer: dict[Any, Any]) -> bool:
    return any(group.get("is_expert_parallel") for group in groups_of(optimizer))


def in_model_shape(
    checkpoint: Checkpoint,
    arguments: dict[str, Any],
    item: Callable[[str], Any],
) -> Checkpoint:
    """Leave only state that has its weight's name and shape, and a common state that says so."""
    state = checkpoint.training.common
    _drop_classes(chain_of(state))
    places = (*chain_of(state), state.get("content_metadata"))
    keys = (SHARDING, "distrib_optim_sharding_type")
    stated = [str(at[key])[:40] for at in places if type(at) is dict for key in keys if key in at]
    if set(stated) <= {IN_MODEL_SHAPE} and _mirrors_weights(checkpoint):
        return checkpoint
    saved_as = f"the optimizer was saved {f'as {stated[0]}' if stated else 'in flat buffers'}"
    chain = _flat_chain(checkpoint, item) if set(stated) <= {FLAT} else {}
    if not chain or "tensor_model_parallel_size" not in arguments:
        lacking = ", without the trainer's arguments" if chain else ""
        reason = f"{saved_as}{lacking}, which does not say where each parameter's state is"
        return _left_out(checkpoint, reason)
    from ray_reshard.frameworks.megatron.buckets import unflattened
    from ray_reshard.frameworks.megatron.parameter_order import UnprovenError

    try:
        for_experts = {number: _is_for_experts(one) for number, one in chain.items()}
        tensors, proofs = unflattened(checkpoint, arguments, for_experts)
    except UnprovenError as problem:
        reason = f"{saved_as}, and its buckets cannot be told apart because {problem}"
        return _left_out(checkpoint, reason)
    # Muon's state lies beside Adam's buckets, in the shapes of its weights.
    named = {n[n.find("optimizer.") :]: t for n, t in checkpoint.tensors.items() if Key.of(n).state}
    _remove(checkpoint)
    checkpoint.tensors.update(named | tensors)
    chain = {n: one for n, one in enumerate(chain_of(state)) if groups_of(one)} | chain
    content = state.get("content_metadata")
    content = (content if type(content) is dict else {}) | RESHARDABLE_CONTENT
    state = _with_chain(state, [chain[n] for n in sorted(chain)]) | {"content_metadata": content}
    return with_common(replace(checkpoint, training=Training(proofs=tuple(proofs))), state)


def _mirrors_weights(checkpoint: Checkpoint) -> bool:
    tensors = checkpoint.tensors
    shapes = {key: t.shape for name, t in tensors.items() if not (key := Key.of(name)).state}
    return all(
        (key := Key.of(name)).state and shapes.get(key._replace(state="")) == tensors[name].shape
        for name in filter(_OWN.match, tensors)
    )


def _flat_chain(checkpoint: Checkpoint, item: Callable[[str], Any]) -> dict[int, dict[Any, Any]]:
    """Every rank saves the same groups and loss scale, so the first speaks for all."""
    chain: dict[int, dict[Any, Any]] = {}
    for match in filter(None, map(_GROUPS.fullmatch, sorted(checkpoint.opaque))):
        if (number := int(match[2] or 0)) not in chain:
            names = {key: f"{match[1]}{key}/shard_0_1" for key in ("optimizer", "grad_scaler")}
            saved = {key: item(name) for key, name in names.items() if name in checkpoint.opaque}
            chain[number] = saved | {SHARDING: IN_MODEL_SHAPE}
    _drop_classes(chain.values())
    return chain


def _drop_classes(chain: Iterable[dict[Any, Any]]) -> None:
    """Offloaded groups name their optimizers' classes, which no loader takes from a common.pt."""
    for group in (group for one in chain for group in groups_of(one)):
        for key in ("cpu_optimizer_cls", "gpu_optimizer_cls"):
            group.pop(key, None)


def _remove(checkpoint: Checkpoint) -> set[str]:
    prefixes = set()
    for items in (checkpoint.tensors, checkpoint.values, checkpoint.opaque):
        for match in list(filter(None, map(_OWN.match, items))):
            del items[match.string]
            prefixes.add(match[0])
    return prefixes


def _left_out(checkpoint: Checkpoint, reason: str) -> Checkpoint:
    reason += ". To keep it, save with --dist-ckpt-optim-fully-reshardable"
    checkpoint.skipped.update({f"{prefix}.*": reason for prefix in sorted(_remove(checkpoint))})
    return checkpoint.with_training(unread=reason)


def has_expert_optimizer(state: dict[Any, Any]) -> bool:
    return any(map(_is_for_experts, chain_of(state)))


def can_regroup(state: dict[Any, Any]) -> bool:
    return any(groups_of(one) and not _is_for_experts(one) for one in chain_of(state))


def regrouped(state: dict[Any, Any], *, apart: bool, biases: bool) -> dict[Any, Any]:
    """Return the common state with the experts' optimizer added, or merged into the last other."""
    chain = [one for one in chain_of(state) if groups_of(one)]
    others = [one for one in chain if any("optimizer" in group for group in groups_of(one))]
    if not others or len(others) == len(chain):
        chain = _regrouped(chain, apart=apart, matrices=True, biases=biases)
    else:
        muon = [one for one in chain if all(one is not other for other in others)]
        # The layer-wise Muon, beside a distributed Adam, has the experts' groups among its own.
        is_layer_wise = any(SHARDING in one for one in others)
        muon = _regrouped(_by_kind(muon), apart=apart, matrices=True, biases=False)
        if is_layer_wise:
            muon = [_with_groups(muon[0], [group for one in muon for group in groups_of(one)])]
        chain = [*muon, *_regrouped(others, apart=apart, matrices=False, biases=biases)]
    content = state.get("content_metadata")
    content = (content if type(content) is dict else {}) | {"chained_optim_avoid_prefix": True}
    return _with_chain(state, chain) | {"content_metadata": content}


def _by_kind(chain: list[dict[Any, Any]]) -> list[dict[Any, Any]]:
    """Return optimizers that each have only dense groups, or only the experts'."""
    return [
        _with_groups(one, own)
        for experts in (False, True)
        for one in chain
        if (own := [g for g in groups_of(one) if bool(g.get("is_expert_parallel")) is experts])
    ]


def _regrouped(
    chain: list[dict[Any, Any]], *, apart: bool, matrices: bool, biases: bool
) -> list[dict[Any, Any]]:
    """`matrices` and `biases` say which parameters of the experts these optimizers train."""
    if not (dense := [one for one in chain if not _is_for_experts(one)]):
        return chain
    groups = groups_of(dense[-1])
    if apart:
        # Vectors have a group without decay, and embeddings may have one with their own rate.
        own = [g for g in groups if (biases if g.get("wd_mult") == 0 else matrices)]
        own = [group for group in own if not group.get("is_decoupled_lr")]
        return [*dense, _with_groups(dense[-1], own, is_expert_parallel=True)] if own else dense
    theirs = [group for one in filter(_is_for_experts, chain) for group in groups_of(one)]
    new = [group for group in theirs if _identity(group) not in map(_identity, groups)]
    return [*dense[:-1], _with_groups(dense[-1], groups + new, is_expert_parallel=False)]


def _identity(group: dict[Any, Any]) -> list[Any]:
    return [group.get(key) for key in _IDENTITY]


def _with_groups(
    optimizer: dict[Any, Any], groups: list[dict[Any, Any]], **changes: bool
) -> dict[Any, Any]:
    new = {"param_groups": [group | changes for group in groups]}
    if "param_groups" in optimizer:
        return optimizer | new
    return optimizer | {"optimizer": optimizer["optimizer"] | new}
