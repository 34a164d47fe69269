"""Plain torch in place of the GPU libraries that Megatron's specs name.

Transformer Engine's layers keep their names and cuts, so the keys are those of a real save.
Megatron's own code around them decides what each row means.
"""

import importlib
import sys
import types
from importlib.machinery import PathFinder
from unittest import mock

import torch
from megatron.core import tensor_parallel
from megatron.core.extensions import transformer_engine
from megatron.core.models import backends
from megatron.core.ssm import mamba_mixer
from megatron.core.ssm.gated_delta_net import common as delta_net
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.moe import moe_layer
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import nn
from torch.nn import functional


def normalised(config, x, weight, bias, eps):
    weight = weight + config.layernorm_zero_centered_gamma
    if bias is None:
        return functional.rms_norm(x, weight.shape, weight, eps)
    return functional.layer_norm(x, weight.shape, weight, bias, eps)


def norm_weights(config, size):
    has_bias = config.normalization == "LayerNorm"
    return nn.Parameter(torch.ones(size)), nn.Parameter(torch.ones(size)) if has_bias else None


class WithExtraState:
    def get_extra_state(self):
        return None

    def set_extra_state(self, _):
        pass


class TENorm(WithExtraState, nn.Module):
    def __init__(self, config, hidden_size, eps=1e-5, **_):
        super().__init__()
        self.config, self.eps = config, eps
        self.weight, self.bias = norm_weights(config, hidden_size)

    def forward(self, x):
        return normalised(self.config, x, self.weight, self.bias, self.eps)


class TELinear(WithExtraState, nn.Linear):
    def __init__(self, input_size, output_size, *, bias, **_):
        super().__init__(input_size, output_size, bias)

    def forward(self, x):
        return super().forward(x), None


class TEColumnParallelLinear(tensor_parallel.ColumnParallelLinear):
    pass


class TERowParallelLinear(tensor_parallel.RowParallelLinear):
    pass


class TELayerNormColumnParallelLinear(tensor_parallel.ColumnParallelLinear):
    def __init__(self, input_size, *args, **options):
        super().__init__(input_size, *args, **options)
        self.layer_norm_weight, self.layer_norm_bias = norm_weights(self.config, input_size)
        for name in ("weight", "bias"):  # Transformer Engine registers the norm first.
            self._parameters[name] = self._parameters.pop(name, None)

    def forward(self, x):
        weights = (self.layer_norm_weight, self.layer_norm_bias)
        return super().forward(normalised(self.config, x, *weights, self.config.layernorm_epsilon))


class TEDotProductAttention(WithExtraState, DotProductAttention):
    """Megatron's own attention, but that it takes values of any size, and one packed image."""

    def __init__(self, *args, k_channels=None, v_channels=None, **options):
        super().__init__(*args, **options)
        if v_channels:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition

    def forward(self, query, key, value, mask, packed_seq_params=None, **options):
        if packed_seq_params is None:
            return super().forward(query, key, value, None, **options)
        by_head = (tensor.transpose(0, 1) for tensor in (query, key, value))
        return functional.scaled_dot_product_attention(*by_head).transpose(0, 1)

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        state, cuts = self.state_dict(keep_vars=True), {"softmax_offset": 0}
        return make_sharded_tensors_for_checkpoint(state, prefix, cuts, sharded_offsets)


class GroupedNorm(nn.Module):
    """mamba_ssm's norm, whose gate the scan has applied."""

    def __init__(self, size, eps, group_size, **_):
        super().__init__()
        self.weight, self.eps, self.group = nn.Parameter(torch.ones(size)), eps, group_size

    def forward(self, x):
        groups = x.unflatten(-1, (-1, self.group))
        return functional.rms_norm(groups, (self.group,), eps=self.eps).flatten(-2) * self.weight

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        state = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(state, prefix, {"weight": 0}, sharded_offsets)


class Scan(nn.Module):
    """The recurrence of Mamba 2, a token at a time."""

    def __init__(self, headdim, d_state, **_):
        super().__init__()
        self.head, self.state = headdim, d_state

    def forward(self, projected, kernel, kernel_bias, step_bias, decay, *, ngroups, **given):
        heads, length = len(decay), projected.shape[1]
        inner, states = heads * self.head, ngroups * self.state
        gate, mixed, step = projected.split([inner, inner + 2 * states, heads], -1)
        mixed = functional.conv1d(
            mixed.mT, kernel[:, None], kernel_bias, padding=kernel.shape[1] - 1, groups=len(kernel)
        )
        x, *keys = functional.silu(mixed[..., :length].mT).split([inner, states, states], -1)
        x, step = x.unflatten(-1, (heads, -1)), functional.softplus(step + step_bias)[..., None]
        write, read = (
            key.unflatten(-1, (ngroups, 1, -1)).repeat_interleave(heads // ngroups, 2)
            for key in keys
        )
        state, outputs = 0, []
        for at in range(length):
            kept = (step[:, at] * decay[:, None]).exp()
            state = kept[..., None] * state + (step * x)[:, at, ..., None] * write[:, at]
            outputs.append((state * read[:, at]).sum(-1) + given["D"][:, None] * x[:, at])
        return torch.stack(outputs, 1).flatten(2) * functional.silu(gate)


def install():
    layers = (TENorm, TELinear, TEColumnParallelLinear, TERowParallelLinear)
    layers += (TELayerNormColumnParallelLinear, TEDotProductAttention)
    for name in ("core.extensions.transformer_engine_spec_provider", "core.models.gpt"):
        importlib.import_module(f"megatron.{name}")
    swaps = {layer.__name__: layer for layer in layers} | {"require": lambda *_, **__: None}
    for module in [sys.modules[name] for name in sys.modules if name.startswith("megatron.")]:
        vars(module).update({name: swaps[name] for name in swaps.keys() & vars(module).keys()})
    provider = sys.modules[f"{transformer_engine.__name__}_spec_provider"]
    provider.is_te_min_version = lambda *_, **__: True
    vars(transformer_engine).update(swaps, TEColumnParallelGroupedLinear=None)
    backends.require = swaps["require"]
    specs = importlib.reload(
        importlib.import_module("megatron.core.models.hybrid.hybrid_layer_specs")
    )
    specs.hybrid_stack_spec.submodules.final_norm = TENorm
    multi_latent_attention.QuantizedTensor, moe_layer.HAVE_TE = (), True
    delta_net.HAVE_FLA = mamba_mixer.HAVE_MAMBA_SSM = True
    mamba_mixer.ExtendedRMSNorm, mamba_mixer.TritonMambaSplitConv1dScan = GroupedNorm, Scan


def from_bridge(name):
    """Import one module of Megatron-Bridge, without its packages, which need GPU libraries."""
    package = "megatron.bridge"
    for part in ["models", *name.split(".")]:
        if package not in sys.modules:
            outer = sys.modules[package.rpartition(".")[0]].__path__
            sys.modules[package] = types.ModuleType(package)
            found = PathFinder.find_spec(package, outer)
            sys.modules[package].__path__ = found.submodule_search_locations
        package += f".{part}"
    for unused in (
        "transformers",
        "transformers.models.qwen3_vl.configuration_qwen3_vl",
        *(f"megatron.bridge.models.{m}" for m in ("gpt", "gpt_provider")),
        *(
            f"megatron.bridge.models.conversion.{m}"
            for m in ("param_mapping", "transformers_compat")
        ),
        *(f"megatron.bridge.utils.{m}" for m in ("common_utils", "cuda_graph")),
        "megatron.bridge.training.utils.packed_seq_utils",
    ):
        sys.modules.setdefault(
            unused, mock.MagicMock(GPTModelProvider=object, Qwen3VLTextConfig=dict)
        )
    return importlib.import_module(package)
