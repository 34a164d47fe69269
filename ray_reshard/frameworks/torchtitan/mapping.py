"""torchtitan's models, to and from their parameters."""

import re
from dataclasses import replace

from ray_reshard.core.checkpoint import Checkpoint, Comparison
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.errors import UnsupportedError, UsageError, some_names
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.wrappers import unwrapped
from ray_reshard.frameworks.framework import Request
from ray_reshard.frameworks.torchtitan import BLOCKS, RELEASES
from ray_reshard.frameworks.torchtitan.run import with_run
from ray_reshard.mapping import block_map
from ray_reshard.mapping.block_map import Routes
from ray_reshard.mapping.parameters import (
    from_framework,
    shared_weights,
    to_framework,
    without_blocks,
)
from ray_reshard.model.bind import Weights
from ray_reshard.model.building import model_of
from ray_reshard.model.family import Family, required_family
from ray_reshard.model.forms import with_branches
from ray_reshard.model.structure import Block, Model
from ray_reshard.ops.apply import apply
from ray_reshard.ops.changes import Changes, changed, renamed
from ray_reshard.ops.spec import Tie, Untie

_DERIVED = re.compile(r"freqs_cis|rope\.freqs|.*\.(tokens_per_expert(_E)?|rotary_emb\.inv_freq)")
_ROUTER = re.compile(r"((?:mtp_)?layers\.\d+\.\w+\.)router\.gate\.weight")
_ROUTER_BIAS = re.compile(r"(mtp_)?layers\.\d+\.\w+\.expert_bias(_E)?")
_ADVICE = "Give the Hugging Face model with --config, or keep the names with --to dcp."
_APART = "they predict further tokens, which is carried to torchtitan only for DeepSeek-V3"


def _routes(model: Model, release: int) -> Routes:
    return Routes(block_map.load(BLOCKS), model, {"release": release})


def imported(checkpoint: Checkpoint, family: Family | None) -> Checkpoint:
    """Each release's map takes only its own names, so a commit between two is read too."""
    config, url = checkpoint.config, checkpoint.url
    family = family or required_family(config, url, "torchtitan's row order", UnsupportedError)
    model = model_of(family, config)
    _routes(model, max(RELEASES.values())).require_possible(url, _ADVICE)
    checkpoint = renamed(checkpoint, _plain)
    gone = {_plain(name): tensor for name, tensor in checkpoint.left_out.tensors.items()}
    checkpoint = replace(checkpoint, left_out=replace(checkpoint.left_out, tensors=gone))
    checkpoint = _without_derived(checkpoint)
    for release in RELEASES.values():
        checkpoint = from_framework(_routes(model, release), checkpoint)
    copies = shared_weights(model, checkpoint.tensors)
    return apply(_without_router_biases(checkpoint), [Untie(*pair) for pair in copies.items()])


def _plain(name: str) -> str:
    return [*unwrapped(name)][-1]


def accept(weights: Weights, request: Request) -> None:
    checkpoint, to = weights.checkpoint, request.writer.name
    if request.layout or request.degrees.keys() - {"fsdp"} or request.options.fuse:
        raise UsageError(
            f"torchtitan fuses and cuts a checkpoint as it loads it, so --to {to} takes no --fuse, "
            "no layout and no degree but --fsdp. Drop the others."
        )
    model = weights.required_model(f"--to {to}", UnsupportedError)
    _routes(model, RELEASES[to]).require_possible(checkpoint.url)
    states = checkpoint.parameters.states
    narrow = (name for name, tensor in checkpoint.tensors.items() if tensor.dtype.size == 1)
    if names := [name for name in narrow if name not in states and model.find(name)]:
        raise UnsupportedError(
            f"Tensor {some_names(names, most=2)} of {checkpoint.url} is quantised, and torchtitan "
            "trains from unquantised weights. Add --dequantize."
        )


def exported(weights: Weights, request: Request) -> Weights:
    """Return a checkpoint to start training from, or to resume."""
    model, release = weights.required_model("torchtitan"), RELEASES[request.writer.name]
    checkpoint = with_branches(model, _without_derived(weights.checkpoint), fused=False)
    checkpoint = without_blocks(model, checkpoint, _is_apart, _APART)
    copies = shared_weights(model, checkpoint.tensors)
    checkpoint = apply(checkpoint, [Tie(*pair) for pair in copies.items()])
    if model.tied and model.head not in checkpoint.tensors:
        checkpoint = apply(checkpoint, [Untie(*model.tied)])
    checkpoint = to_framework(_routes(model, release), checkpoint)
    checkpoint = _with_router_biases(checkpoint, release)
    return Weights(with_run(checkpoint, release, model.scope.size("kv_heads") or 1))


def _is_apart(block: Block) -> bool:
    return block.stack.startswith("mtp")


def _without_derived(checkpoint: Checkpoint) -> Checkpoint:
    names = list(filter(_DERIVED.fullmatch, checkpoint.tensors))
    skipped = checkpoint.skipped | dict.fromkeys(names, "the model computes them itself")
    return replace(changed(checkpoint, {name: {} for name in names}), skipped=skipped)


def _without_router_biases(checkpoint: Checkpoint) -> Checkpoint:
    """Load balancing trains a bias. Where the family has no place for it, it must be zero."""
    biases = {n: tensor for n, tensor in checkpoint.tensors.items() if _ROUTER_BIAS.fullmatch(n)}
    checks = [
        Comparison(
            bias,
            Tensor.zeros(bias.shape, bias.dtype),
            f"Tensor {name!r} of {checkpoint.url} is a router bias that load balancing has "
            "trained. Hugging Face's model has no such bias, and would choose other experts. "
            "--to dcp and --to safetensors keep it. Only --exclude '*.expert_bias*', which loses "
            "it, gives a Hugging Face model.",
        )
        for name, bias in biases.items()
    ]
    averages = checkpoint.parameters.averages.items()
    gone = [*biases, *(name for name, state in averages if state.owner in biases)]
    checkpoint = changed(checkpoint, {name: {} for name in gone})
    return replace(checkpoint, comparisons=checkpoint.comparisons + checks)


def _with_router_biases(checkpoint: Checkpoint, release: int) -> Checkpoint:
    """A model that balances its load asks for the bias, and any other ignores it."""
    changes: Changes = {}
    for match in filter(None, map(_ROUTER.fullmatch, checkpoint.tensors)):
        router, name = checkpoint.tensors[match[0]], f"{match[1]}expert_bias{'_E' * (release > 2)}"
        if name not in checkpoint.tensors:
            bias = Tensor.zeros(router.shape[:1], BY_NAME["float32"])
            changes[match[0]] = {match[0]: router, name: bias}
    return changed(checkpoint, changes)
