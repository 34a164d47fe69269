"""A weight with all that belongs to it. Nothing else tells these apart by name."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from ray_reshard.core.optimizer import State, optimizer_states
from ray_reshard.core.tensor import Tensor

LeafKind = Literal["bias", "scale", "zero_point", "activation_scale"]

# The scales of a module's inputs and outputs, and those of attention's cache.
_OF_ACTIVATIONS = (
    *("input_scale", "input_global_scale", "input_zero_point", "activation_scale"),
    *("output_scale", "q_scale", "k_scale", "v_scale", "prob_scale"),
)
LEAVES: dict[str, LeafKind] = {
    "bias": "bias",
    "weight_scale_inv": "scale",
    "weight_scale": "scale",
    "weight_zero_point": "zero_point",
    **dict.fromkeys(_OF_ACTIVATIONS, "activation_scale"),
    "scale": "scale",
    "weight_weight_scale": "scale",  # ModelOpt's stack `Y` has `Y_weight_scale`.
}
"""What `X.weight` may have beside it as `X.<leaf>`. Any other `Y` has `Y_bias`, `Y_scale`..."""

_ENDINGS = tuple(leaf.removeprefix("weight_") for leaf in LEAVES)
# Parts of quantised modules that follow no weight of ours, and that no cast may touch.
_OTHER_SCALES = re.compile(
    r"(weight|input|[qkv]|prob)_scale(_2|_ub)?|\w*_scale_inv|scales|\w*absmax|\w*quant_map|SCB"
    r"|bitsandbytes__\w+|\w+_proj_weight_scale(_2)?"
)
# Codes that share words, and so have neither the name nor the shape of their weight.
_PACKED = re.compile(r"(.*\.)?(qweight|weight_packed|codes|W_q|trellis)")
_PART = re.compile(
    r"(.*\.)?(weight_(\w*scale\w*|zero_point|packed|shape|g_idx|format)|pre_quant_scale"
    r"|qweight|qzeros|g_idx|scales|biases|codebooks|W_q|trellis|absmax|SCB|svdquant_lora_[ab])"
)
_STACK_PART = re.compile(r"(.*_proj)_(blocks|scales?|packed|weight_scale(?:_2)?)|(.*)_scale_inv")
# bitsandbytes puts these below the name of the weight itself.
_BELOW_WEIGHT = re.compile(r"(.*)\.((nested_)?(absmax|quant_map)|quant_state\.bitsandbytes__\w+)")
_ACTIVATION_SCALE = re.compile(
    r"((\w+_proj_)?input|output|\w*activation|[qkv]|kv|prob)_((global_)?scale(_ub)?|zero_point)"
)
# peft's names, then those of torchtitan and torchtune, Megatron Bridge's, and those of diffusers.
_ADAPTER = re.compile(
    r"(^|\.)(lora_(embedding_)?[AB]|lora_magnitude_vector|base_layer"
    r"|lora_[ab]|adapter\.linear_(in|out)|lora(_linear_layer)?[._](up|down))(\.|$)"
)


class Follower(NamedTuple):
    weight: str
    leaf: str

    @property
    def kind(self) -> LeafKind:
        return LEAVES[self.leaf]

    @property
    def name(self) -> str:
        return part_name(self.weight, self.leaf)


def part_name(weight: str, leaf: str) -> str:
    """Return what `weight` has in place of the `X.<leaf>` beside an `X.weight`."""
    if weight.endswith("weight"):
        return weight.removesuffix("weight") + leaf
    return weight if leaf == "weight" else f"{weight}_{leaf.removeprefix('weight_')}"


def follower(name: str, weights: Container[str]) -> Follower | None:
    """Return what a name is to one of `weights`, if anything."""
    module, dot, last = name.rpartition(".")
    if last in LEAVES and (weight := f"{module}{dot}weight") in weights:
        return Follower(weight, last)
    for leaf, ending in zip(LEAVES, _ENDINGS, strict=True) if name.endswith(_ENDINGS) else ():
        for weight in (name.removesuffix(leaf) + "weight", name.removesuffix(f"_{ending}")):
            if weight in weights and (found := Follower(weight, leaf)).name == name:
                return found
    return None


@dataclass(frozen=True, slots=True)
class Attachments:
    """The names of the tensors that belong to one weight, and its role in a model's block."""

    weight: str
    followers: Mapping[str, str]
    """The bias, scales and zero points, by leaf."""
    adapters: tuple[str, ...]
    states: Mapping[str, State]
    role: str | None

    def of_kind(self, *kinds: LeafKind) -> list[str]:
        return [name for leaf, name in self.followers.items() if LEAVES[leaf] in kinds]


class Parameters:
    """The classification of some tensors. What follows no other tensor is a weight."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors, self.count = tensors, len(tensors)

    @cached_property
    def states(self) -> dict[str, State]:
        """What follows a weight element by element: an optimizer's state, and moving averages."""
        return optimizer_states(self.tensors)

    @cached_property
    def of_optimizer(self) -> dict[str, State]:
        return {name: state for name, state in self.states.items() if not state.is_average}

    @cached_property
    def averages(self) -> dict[str, State]:
        return {name: state for name, state in self.states.items() if state.is_average}

    @cached_property
    def followers(self) -> dict[str, Follower]:
        names = (name for name in self.tensors if name.endswith(_ENDINGS))
        found = ((name, follower(name, self.tensors)) for name in names)
        return {name: of for name, of in found if of and name not in self.states}

    @cached_property
    def adapters(self) -> dict[str, str]:
        """Each tensor of an adapted module, with the name of the plain weight."""
        found = (_ADAPTER.search(name) for name in self.tensors)
        return {m.string: f"{m.string[: m.start()]}.weight" for m in found if m}

    @cached_property
    def grids(self) -> dict[str, str]:
        """The scales and zero points that must be cut as their weight is, with its name.

        Beside a float weight, a plain `scale` is a parameter like any other.
        """
        return {
            name: of.weight
            for name, of in self.followers.items()
            if of.kind in ("scale", "zero_point")
            and (of.leaf != "scale" or is_quantised(self.tensors[of.weight]))
        }

    def is_scale(self, name: str) -> bool:
        """Whether it is a part of a quantised module, of a scheme that we know or not."""
        module, _, leaf = name.rpartition(".")
        known = name in self.grids or _OTHER_SCALES.fullmatch(leaf) is not None
        if known or ("scale" in leaf and module in self._narrow_modules):
            return True
        return (
            leaf != "bias" and module in self._packed_modules
        ) or f"{name}.absmax" in self.tensors

    @cached_property
    def quantised(self) -> dict[str, list[str]]:
        """The tensors that look like codes, scales or the like, by the weight that they make."""
        found: defaultdict[str, list[str]] = defaultdict(list)
        for name, tensor in self.tensors.items():
            if name in self.grids:
                found[self.grids[name]].append(name)
            elif name in self.states:
                continue
            elif (match := _BELOW_WEIGHT.fullmatch(name)) and (
                match[1] in self.tensors or match[1].endswith("weight")
            ):
                found[match[1]].append(name)
            elif match := _PART.fullmatch(name):
                found[f"{match[1] or ''}weight"].append(name)
            elif match := _STACK_PART.fullmatch(name):
                found[match[1] or match[3]].append(name)
            elif is_quantised(tensor) and (name.endswith("weight") or tensor.dtype.is_float):
                found[name].append(name)
        return dict(found)

    def of(self, weight: str, role: str | None = None) -> Attachments:
        followers, adapters, states = self._by_weight.get(weight, ({}, [], {}))
        return Attachments(weight, followers, tuple(adapters), states, role)

    def weights(self) -> Iterator[str]:
        followers, states = self.followers, self.states
        return (name for name in self.tensors if name not in followers and name not in states)

    @cached_property
    def _by_weight(self) -> dict[str, tuple[dict[str, str], list[str], dict[str, State]]]:
        found: defaultdict[str, tuple[dict[str, str], list[str], dict[str, State]]]
        found = defaultdict(lambda: ({}, [], {}))
        for name, of in self.followers.items():
            found[of.weight][0][of.leaf] = name
        for name, weight in self.adapters.items():
            found[weight][1].append(name)
        for name, state in self.states.items():
            found[state.owner][2][name] = state
        return dict(found)

    @cached_property
    def _narrow_modules(self) -> set[str]:
        narrow = (n for n, t in self.tensors.items() if t.dtype.size == 1 and is_quantised(t))
        return {name.rpartition(".")[0] for name in narrow}

    @cached_property
    def _packed_modules(self) -> set[str]:
        integers = (n for n, t in self.tensors.items() if t.ndim > 1 and "int" in t.dtype.name)
        packed = (name for name in integers if name.endswith(".weight") or _PACKED.fullmatch(name))
        return {name.rpartition(".")[0] for name in packed}


def is_activation_scale(name: str) -> bool:
    return _ACTIVATION_SCALE.fullmatch(name.rpartition(".")[2]) is not None


def is_quantised(weight: Tensor) -> bool:
    dtype = weight.dtype
    return dtype.name != "bool" and (dtype.size == 1 or "int" in dtype.name)
