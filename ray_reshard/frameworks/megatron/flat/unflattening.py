"""Flat buckets as `fully_reshardable` would have stored the same state."""

from collections.abc import Mapping
from typing import Any

from ray_reshard.core.checkpoint import Checkpoint, Comparison
from ray_reshard.core.errors import some_names
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.megatron import cuts
from ray_reshard.frameworks.megatron.flat import UnprovenError, buckets, gathering
from ray_reshard.frameworks.megatron.flat.placing import Chain, place
from ray_reshard.frameworks.megatron.flat.shards import Weights
from ray_reshard.frameworks.megatron.keys import Key

# Under each of these, the buffers hold other parameters, numbers or rows than the weights do.
_UNREADABLE = (
    "use_precision_aware_optimizer",
    "fp8_param_gather",
    "fp4_param_gather",
    "use_layer_wise_distributed_optimizer",
    "use_megatron_fsdp",
    "moe_mlp_glu_interleave_size",
    "moe_shared_expert_glu_interleave_size",
    "moe_single_grouped_weight",
    "moe_single_grouped_bias",
    "mla_down_proj_fusion",
    "freeze_base_model_for_mtp",
)
_ONLY = {
    "optimizer": ("adam", "lion", "sgd"),
    "gtp_weight_remat_size": (1,),
    "expert_gtp_weight_remat_size": (1,),
}


def unflattened(
    checkpoint: Checkpoint, arguments: dict[str, Any], for_experts: Mapping[int, bool]
) -> tuple[dict[str, Tensor], list[Comparison]]:
    """Return the states, and what is left to prove. `for_experts` tells the chain's optimizers."""
    for name in (*_UNREADABLE, *_ONLY):
        if (value := arguments.get(name)) and value not in _ONLY.get(name, ()):
            raise UnprovenError(f"it was trained with {name}={str(value)[:40]}")
    listed = buckets.listed(checkpoint)
    tensors = {name: t for name, t in checkpoint.tensors.items() if not buckets.OWNER.match(name)}
    weights = Weights(tensors)
    try:
        placed = place(_chains(listed, for_experts), weights, arguments)
    except UnprovenError as problem:
        if unknown := [name for name in tensors if not cuts.is_known(Key.of(name).leaf)]:
            raise UnprovenError(f"{some_names(unknown, 3)} has no known place in them") from None
        raise problem
    states = gathering.gathered(placed, weights)
    proofs = [
        Comparison(master, weight, _differs(name, checkpoint.url))
        for name, master, weight in gathering.samples(placed, weights, states[buckets.MASTER])
    ]
    named = {
        f"optimizer.state.{kind}.{name}": tensor
        for kind, by_name in states.items()
        for name, tensor in by_name.items()
    }
    return named, proofs


def _chains(
    listed: dict[int, dict[int, buckets.Buffers]], for_experts: Mapping[int, bool]
) -> list[Chain]:
    """Gathering parameters during the step gives the first virtual stage its own optimizer."""
    dense = [number for number in sorted(listed) if not for_experts.get(number)]
    if listed.keys() != for_experts.keys() or len(dense) not in (1, 2):
        raise UnprovenError("its buckets and its parameter groups are of different optimizers")
    stages = [slice(None)] if len(dense) == 1 else [slice(1), slice(1, None)]
    apart = [listed[number] for number in listed if number not in dense]
    return [
        *(Chain(listed[n], True, not apart, own) for n, own in zip(dense, stages, strict=True)),
        *(Chain(ranks, False, True, slice(None)) for ranks in apart),
    ]


def _differs(name: str, url: str) -> str:
    return (
        f"In the optimizer's flat buckets of {url}, what should be the master weight of {name!r} "
        "does not round to that weight, so the state may be another parameter's. Have the "
        "trainer save it again with --dist-ckpt-optim-fully-reshardable, or convert the weights "
        "alone with --drop-optimizer or --exclude 'optimizer.*'."
    )
