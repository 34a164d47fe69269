"""Between the tensors that Megatron stores and one tensor for each layer and expert."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import product

from ray_reshard.core import limits, remap
from ray_reshard.core.checkpoint import Checkpoint, Comparison
from ray_reshard.core.errors import DamagedCheckpointError, LayoutError
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.megatron.arguments import saved_in
from ray_reshard.frameworks.megatron.keys import (
    EMBEDDING,
    HEAD,
    INDEXER,
    OBJECT_MARK,
    Key,
    is_hybrid,
)

Slices = dict[Key, Tensor]

# Transformer Engine makes each of these norms a part of the linear layer after it.
_FUSED_INTO = {
    "input_layernorm": ("self_attention.linear_qkv", "self_attention.in_proj", "mixer.in_proj"),
    "pre_mlp_layernorm": ("mlp.linear_fc1",),
    "self_attention.q_layernorm": ("self_attention.linear_q_up_proj",),
    "self_attention.kv_layernorm": ("self_attention.linear_kv_up_proj",),
}
_NORM_IN = {linear: norm for norm, linears in _FUSED_INTO.items() for linear in linears}
_FUSED_MARK = ".layer_norm_"
_QKV = "self_attention.linear_qkv.weight"
_DELTA_NET = "self_attention.A_log"
# Mixers store each section of their first projection apart, and all have a gate `z`.
_WEIGHT = re.compile(r"\.weight(\.z)?$")


def sliced(checkpoint: Checkpoint) -> Slices:
    """Return each layer's and expert's own tensors. Adds to the checkpoint's comparisons."""
    slices: Slices = {}
    for name, stored in checkpoint.tensors.items():
        key = Key.of(name)
        linear, fused, kind = key.leaf.partition(_FUSED_MARK)
        if fused and linear in _NORM_IN:
            key = key._replace(leaf=f"{_NORM_IN[linear]}.{kind}")
        for place, tensor in _unstacked(key, stored, checkpoint.url):
            if slices.setdefault(place, tensor) is not tensor:
                require_equal(checkpoint, (str(place), slices[place]), (name, tensor))
        limits.require_at_most(len(slices), limits.MAX_TENSORS, "tensors", checkpoint.url)
    return _with_halves_joined(slices)


def tied_once(checkpoint: Checkpoint, slices: Slices) -> Slices:
    """In files of ranks, the last stage has its own copy of a tied embedding."""
    embedding, head = slices.get(Key(EMBEDDING)), slices.get(Key(HEAD))
    tied = saved_in(checkpoint).get("untie_embeddings_and_output_weights") is False
    if not (tied and embedding and head):
        return slices
    require_equal(checkpoint, (EMBEDDING, embedding), (HEAD, head))
    return {key: tensor for key, tensor in slices.items() if key != Key(HEAD)}


def require_equal(
    checkpoint: Checkpoint, kept: tuple[str, Tensor], dropped: tuple[str, Tensor]
) -> None:
    (name, tensor), (copy_name, copy) = kept, dropped
    problem = (
        f"Tensors {copy_name!r} and {name!r} of {checkpoint.url} are one weight to Megatron, but "
        "they differ, so neither can be dropped. Leave the wrong one out with --exclude."
    )
    if (tensor.shape, tensor.dtype) != (copy.shape, copy.dtype):
        raise LayoutError(problem)
    if not tensor.has_same_pieces(copy):
        checkpoint.comparisons.append(Comparison(tensor, copy, problem))


def _unstacked(key: Key, tensor: Tensor, url: str) -> Iterator[tuple[Key, Tensor]]:
    if not (key.stacks_layers or key.stacks_experts):
        yield key, tensor
        return
    if tensor.ndim < 2 or not tensor.size:
        raise DamagedCheckpointError(
            f"Tensor {str(key)!r} of {url} should have an axis of layers or experts, but its "
            f"shape is {list(tensor.shape)}. Check that Megatron saved it."
        )
    count = tensor.shape[0] * (tensor.shape[1] if key.stacks_layers and key.stacks_experts else 1)
    limits.require_at_most(count, limits.MAX_TENSORS, "slices", f"Tensor {str(key)!r}")
    for number, part in enumerate(remap.unstack(tensor)):
        place = key._replace(layer=number) if key.stacks_layers else key._replace(expert=number)
        yield from _unstacked(place, part, url)


def _with_halves_joined(slices: Slices) -> Slices:
    """`singleton_local_shards` stores the gate as `_w` and the up projection as `_v`."""
    for key in [key for key in slices if key.leaf.endswith(("_fc1.weight_w", "_fc1.bias_w"))]:
        whole, up_key = (key._replace(leaf=key.leaf[:-2] + end) for end in ("", "_v"))
        gate, up = slices[key], slices.get(up_key)
        alike = up and gate.ndim and (up.shape, up.dtype) == (gate.shape, gate.dtype)
        if alike and whole not in slices:
            slices[whole] = remap.concatenate([slices.pop(key), slices.pop(up_key)], 0)
    return slices


def layers_differ(slices: Collection[Key]) -> bool:
    """Whether a GPTModel has dense layers and experts, linear attention, or indexers."""
    leaves = {key.leaf for key in slices if key.block == "decoder"}
    is_mixed = leaves >= {"mlp.linear_fc2.weight", "mlp.router.weight"}
    return (is_mixed or not leaves.isdisjoint({_DELTA_NET, INDEXER})) and not is_hybrid(slices)


def stored(slices: Slices, url: str, *, numbered: bool) -> dict[str, Tensor]:
    """Return the tensors of `torch_dist`: experts stacked, and the layers too unless numbered."""
    leaves, hybrid = {key.leaf for key in slices}, is_hybrid(slices)
    if hybrid or not leaves.isdisjoint({_DELTA_NET, INDEXER}) or any(k.outer for k in slices):
        apart = "self_attention." if INDEXER in leaves else ()
        spelt = {
            key if key.leaf.startswith(apart) else _with_engine(key, slices): tensor
            for key, tensor in slices.items()
        }
    else:
        spelt = {alias: t for key, t in slices.items() for alias in _spellings(key, slices)}
    experts = {key: key._replace(expert=None) for key in spelt if key.expert is not None}
    spelt = _stacked(spelt, experts, url)
    for block in () if numbered else ("vision", "deepstack", *["decoder"] * (not hybrid)):
        if layers := {key: key._replace(layer=None) for key in spelt if key.block == block}:
            spelt = _stacked(spelt, layers, url)
    return {str(key): tensor for key, tensor in spelt.items()}


def _with_engine(key: Key, slices: Mapping[Key, Tensor]) -> Key:
    norm, _, kind = key.leaf.rpartition(".")
    weight = key._replace(state="")  # A norm's optimizer need not be that of the linear layer.
    for linear in _FUSED_INTO.get(norm, ()):
        if any(weight._replace(leaf=f"{linear}.{end}") in slices for end in ("weight", "weight.z")):
            return key._replace(leaf=f"{linear}{_FUSED_MARK}{kind}")
    return key


def _spellings(key: Key, slices: Mapping[Key, Tensor]) -> list[Key]:
    """Name a norm as the layers with and without Transformer Engine do, so that both can load."""
    norm, _, kind = key.leaf.rpartition(".")
    if norm not in _FUSED_INTO:
        return [key]
    fused = key._replace(leaf=f"{_FUSED_INTO[norm][0]}{_FUSED_MARK}{kind}")
    is_renamed = "." not in norm and key._replace(leaf=_QKV, state="") in slices
    return list(dict.fromkeys([_with_engine(key, slices), fused if is_renamed else key]))


def _stacked(tensors: Slices, stack_of: Mapping[Key, Key], url: str) -> Slices:
    members: defaultdict[Key, dict[int | None, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        number = key.layer if key.expert is None else key.expert
        members[stack_of.get(key, key)][number if key in stack_of else None] = tensor
    count = max((len(parts) for parts in members.values()), default=0)
    result = {}
    for key, parts in members.items():
        if None in parts:
            result[key] = parts[None]
            continue
        kinds = {(part.shape, part.dtype) for part in parts.values()}
        if parts.keys() != set(range(count)) or len(kinds) > 1:
            raise LayoutError(
                f"Megatron stores {str(key)!r} as one tensor, so its layers or experts in {url} "
                "must count from 0 without a gap, and agree in shape and dtype. Select them all, "
                "or give --dtype."
            )
        result[key] = remap.stack([parts[number] for number in range(count)])
    return result


def extra_states(tensors: Mapping[str, Tensor]) -> Iterator[str]:
    """Yield the items that the loader may ask of each module, Transformer Engine's too."""
    keys = {name: Key.of(name) for name in tensors}
    if is_hybrid(keys.values()):  # Its head has one, even if it is tied.
        outer = max(key.outer for key in keys.values())
        yield f"{outer}output_layer._extra_state{OBJECT_MARK}0_1"
    for name, tensor in tensors.items():
        key = keys[name]
        if key.state or not _WEIGHT.search(name) or key.leaf.startswith("visual."):
            continue
        if key.leaf.startswith(("embedding.", "output_layer.", "mlp.router.")):
            continue
        modules = [_WEIGHT.sub("", name)]
        if key.leaf == "self_attention.linear_proj.weight":
            modules.append(modules[0].removesuffix("linear_proj") + "core_attention")
        counts = tensor.shape[: key.stacks_layers + key.stacks_experts] or (1,)
        shape = ".".join(map(str, counts))
        for module, index in product(modules, product(*map(range, counts))):
            yield f"{module}._extra_state{OBJECT_MARK}{'.'.join(map(str, index))}_{shape}"
