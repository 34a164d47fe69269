"""Which parameters each rank of the trainer holds, and in which order it registers them.

The optimizer's flat buckets store no names, so this order is all that tells their parameters apart.
"""

import math
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, product
from typing import Any, NamedTuple

from ray_reshard.core import limits, remap
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.megatron.keys import (
    EMBEDDING,
    EXPERTS,
    HEAD,
    INDEXER,
    TOWER,
    Key,
    is_first_linear,
    tensor_parallel_axis,
)

_LETTERS = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}
_MAX_LAYOUT = 100_000
_LATENTS = ("self_attention.linear_q_down_proj.weight", "self_attention.linear_kv_down_proj.weight")


class UnprovenError(Exception):
    """Where each parameter's state lies cannot be shown. The message completes "because"."""


@dataclass(frozen=True, slots=True)
class Stage:
    layers: range
    is_first: bool
    is_last: bool
    has_final_norm: bool
    predicts: bool
    """Whether it has the layers for multi-token prediction."""


def degree(arguments: dict[str, Any], name: str, default: int = 1) -> int:
    value = arguments.get(name) or default
    if type(value) is not int or not 0 <= value <= limits.MAX_RANKS:
        raise UnprovenError(f"it was saved with {name}={str(value)[:40]}, which is no count")
    return value


def stages_by_rank(arguments: dict[str, Any], layers: int, *, predicts: bool) -> list[list[Stage]]:
    """Return the virtual stages of each pipeline rank."""
    ranks = degree(arguments, "pipeline_model_parallel_size")
    if layout := arguments.get("pipeline_model_parallel_layout"):
        letters = _stages_of_layout(layout)
        counts = [stage.count("t") for stage in letters]
        predicting = next((n for n, stage in enumerate(letters) if "m" in stage), None)
    elif "|" in (pattern := str(arguments.get("hybrid_layer_pattern")).partition("/")[0]):
        counts = [len(stage) for stage in pattern.split("|")]
        predicting = len(counts) - 1
    else:
        counts = _counts(arguments, layers, ranks)
        predicting = len(counts) - 1
    if sum(counts) != layers or len(counts) % ranks or min(counts) < 0:
        raise UnprovenError(f"its saved arguments do not deal {layers} layers to {ranks} ranks")
    stages = []
    for number, (count, stop) in enumerate(zip(counts, accumulate(counts), strict=True)):
        is_last = number == len(counts) - 1
        norm = count > 0 and stop == layers if predicts else is_last
        own = range(stop - count, stop)
        stages.append(Stage(own, number == 0, is_last, norm, predicts and number == predicting))
    return [stages[rank::ranks] for rank in range(ranks)]


def _counts(arguments: dict[str, Any], layers: int, ranks: int) -> list[int]:
    virtual = degree(arguments, "virtual_pipeline_model_parallel_size") if ranks > 1 else 1
    if ranks * virtual > _MAX_LAYOUT:
        raise UnprovenError(f"its saved arguments call for {ranks * virtual:,} stages")
    embedding, loss = (
        bool(arguments.get(f"account_for_{what}_in_pipeline_split"))
        for what in ("embedding", "loss")
    )
    ends = (
        (0, "decoder_first_pipeline_num_layers"),
        (ranks - 1, "decoder_last_pipeline_num_layers"),
    )
    given = {rank: degree(arguments, name, 0) for rank, name in ends if arguments.get(name)}
    others = (layers + embedding + loss - sum(given.values())) // max(1, ranks - len(given))
    counts = [given.get(rank, others) // virtual for rank in range(ranks)] * virtual
    counts[0] -= embedding
    counts[-1] -= loss
    return counts


def _stages_of_layout(layout: Any) -> list[str]:
    """The trainer saves text such as `Et*3|(tt|)*2mL`, and Megatron-Bridge lists of words."""
    if type(layout) is list and all(type(stage) is list for stage in layout):
        return ["".join(_LETTERS.get(str(word), "?") for word in stage) for stage in layout]
    text = str(layout).replace(",", "")
    for pattern in (r"\(([^()]{1,1000})\)\*(\d{1,3})", r"(.)\*(\d{1,3})"):
        if len(text) <= _MAX_LAYOUT:
            text = re.sub(pattern, lambda match: match[1] * int(match[2]), text)
    if len(text) > _MAX_LAYOUT or not re.fullmatch(r"[EtmL|]*", text):
        raise UnprovenError(f"its pipeline_model_parallel_layout {str(layout)[:80]!r} is unknown")
    return text.split("|")


class LayerSpec(NamedTuple):
    """What decides the order and the cuts, and does not show in the stored names."""

    engine: bool
    """Transformer Engine's layers, not Megatron's own."""
    grouped: bool
    whole_latents: bool
    trains_tower: bool
    trains_indexers: bool
    """Each is often frozen, and is then in no bucket."""


def likely_layer_specs(arguments: dict[str, Any], weights: "StoredWeights") -> list[LayerSpec]:
    """A custom spec overrules the arguments, so the checks have the last word."""
    engine = arguments.get("transformer_impl") != "local"
    stated = (engine, engine and bool(arguments.get("moe_grouped_gemm")), engine)
    choices: list[tuple[bool, ...]] = [(one, not one) for one in stated]
    choices += [(True, False)[: 1 + has] for has in (weights.has_tower, weights.has_indexers)]
    return [LayerSpec(*choice) for choice in product(*choices)]


def _module(name: str, mark: str = ".") -> list[str]:
    return [f"{name}{mark}weight", f"{name}{mark}bias"]


def _linear(name: str) -> list[str]:
    """A norm that is stored as part of a linear layer comes before its weight."""
    return [*_module(name, ".layer_norm_"), *_module(name)]


def _attention(engine: bool) -> list[str]:
    linears = ("proj", "qkv", "q_proj", "q_down_proj", "q_up_proj", "kv_down_proj", "kv_up_proj")
    core = "self_attention.core_attention."
    indexer = ("linear_wq_b", "linear_wk", "k_norm", "linear_weights_proj")
    leaves = [f"{core}softmax_offset", *(n for m in indexer for n in _module(f"{core}indexer.{m}"))]
    leaves += [leaf for name in linears for leaf in _linear(f"self_attention.linear_{name}")]
    leaves += [leaf for n in ("q", "k", "kv") for leaf in _module(f"self_attention.{n}_layernorm")]
    # Megatron's own layers have the first norm apart, though they store it under QKV's name.
    moved = [] if engine else _module("self_attention.linear_qkv", ".layer_norm_")
    return list(dict.fromkeys([*_module("input_layernorm"), *moved, *leaves, *_MIXERS]))


# A module registers its own parameters before those of the modules inside it.
_MIXERS = [
    *("self_attention.dt_bias", "self_attention.A_log"),
    *_linear("self_attention.in_proj"),
    *(leaf for n in ("conv1d", "out_norm", "out_proj") for leaf in _module(f"self_attention.{n}")),
    *_module("mixer.conv1d"),
    *("mixer.dt_bias", "mixer.A_log", "mixer.D"),
    *_linear("mixer.in_proj"),
    *(leaf for name in ("norm", "out_proj") for leaf in _module(f"mixer.{name}")),
]
# The mixers store each section of a projection apart. A rank has its share of each, in this order.
_SECTIONS = {
    "self_attention.": (".query", ".key", ".value", ".z", ".beta", ".alpha"),
    "mixer.": (".z", ".x", ".B", ".C", ".dt"),
    "mlp.": ("_w", "_v"),
}
_SECTION = re.compile(r"(?<=\.weight)(\.\w+|_w)$|(?<=\.bias)(\.\w+|_w)$")
_MERGER = [leaf for name in ("patch_norm", "linear_fc1", "linear_fc2") for leaf in _module(name)]
# transformers' own tower, as Megatron-Bridge has it for Qwen2.5-VL.
_VISUAL = (
    *("patch_embed.proj", "norm1", "norm2", "attn.qkv", "attn.proj"),
    *(
        "mlp.gate_proj",
        "mlp.up_proj",
        "mlp.down_proj",
        "merger.ln_q",
        "merger.mlp.0",
        "merger.mlp.2",
    ),
)
_VISUAL_LEAF = re.compile(r"visual\.(?:blocks\.(\d{1,9})\.)?(.+)\.(weight|bias)")
_ATTENTION = {engine: _attention(engine) for engine in (False, True)}
_BEFORE_EXPERTS = [
    *_module("pre_mlp_layernorm"),
    *_linear("mlp.linear_fc1"),
    *_module("mlp.linear_fc2"),
    *_module("mlp.router"),
    *(leaf for n in (1, 2) for leaf in _module(f"mlp.fc{n}_latent_proj")),
]
_EXPERT = [_module(f"{EXPERTS}linear_fc{n}") for n in (1, 2)]
_AFTER_EXPERTS = [
    "mlp.shared_experts.gate_weight",
    *_module("mlp.shared_experts.linear_fc1"),
    *_module("mlp.shared_experts.linear_fc2"),
]


def _registered(
    stage: Stage, kind: LayerSpec, experts: range, weights: "StoredWeights"
) -> Iterator[Key]:
    """Yield every parameter that the stage could have. The model's tensors tell which it has."""
    if stage.is_first and kind.trains_tower and weights.has_tower:
        yield from _tower(kind, weights)
    if stage.is_first or stage.predicts:
        yield from map(Key, (EMBEDDING, "embedding.position_embeddings.weight"))
    for number in stage.layers:
        yield from _layer("decoder", number, kind, experts)
    if stage.has_final_norm:
        yield from map(Key, (*_module("decoder.final_layernorm"), *_module("decoder.final_norm")))
    for number in range(weights.predicting if stage.predicts else 0):
        for name in ("enorm", "hnorm", "eh_proj"):
            yield from (Key(leaf, "mtp", number) for leaf in _module(name))
        for inner in range(weights.inner_layers) or [None]:
            yield from (key._replace(inner=inner) for key in _layer("mtp", number, kind, experts))
        yield from (Key(leaf, "mtp", number) for leaf in _module("final_layernorm"))
    if stage.is_last:
        yield Key(HEAD)


def _tower(kind: LayerSpec, weights: "StoredWeights") -> Iterator[Key]:
    yield from (Key(TOWER + n) for m in ("patch_embed.proj", "pos_embed") for n in _module(m))
    for number in range(weights.count("vision")):
        yield from _layer("vision", number, kind, range(0))
    yield from (
        Key(n, "deepstack", at) for at in range(weights.count("deepstack")) for n in _MERGER
    )
    yield from (Key(f"{TOWER}merger.{leaf}") for leaf in _MERGER)

    def place(match: re.Match[str]) -> tuple[bool, bool, int, int, bool]:
        module = _VISUAL.index(match[2])
        return module > 0, match[1] is None, int(match[1] or 0), module, match[3] == "bias"

    found = (m for m in map(_VISUAL_LEAF.fullmatch, weights.tensors) if m and m[2] in _VISUAL)
    yield from (Key(match.string) for match in sorted(found, key=place))


def _layer(block: str, number: int, kind: LayerSpec, experts: range) -> Iterator[Key]:
    yield from (Key(leaf, block, number) for leaf in (*_ATTENTION[kind.engine], *_BEFORE_EXPERTS))
    leaves = [leaf for module in _EXPERT for leaf in module]
    if kind.grouped:
        yield from (Key(leaf, block, number, n) for leaf in leaves for n in experts)
    else:
        yield from (Key(leaf, block, number, n) for n in experts for leaf in leaves)
    yield from (Key(leaf, block, number) for leaf in _AFTER_EXPERTS)


class Part(NamedTuple):
    """Rows that follow each other in a shard. A vector is one row."""

    name: str
    layer: int
    expert: int
    row: int
    column: int
    rows: int
    columns: int


class Shard(NamedTuple):
    key: Key
    parts: list[Part]
    is_copy: bool
    """Whether another rank or stage has the same state."""

    @property
    def size(self) -> int:
        return sum(part.rows * part.columns for part in self.parts)


class Cut(NamedTuple):
    rank: int
    degree: int


def _as_matrix(key: Key, tensor: Tensor) -> Tensor:
    """A convolution's kernel is only ever cut by its first axis, so the others are one row."""
    rows = key.stacks_layers + key.stacks_experts + 1
    if tensor.ndim <= rows + 1:
        return tensor
    return remap.reshape(tensor, (*tensor.shape[:rows], math.prod(tensor.shape[rows:])))


class StoredWeights:
    """The model's tensors, found by layer and expert however they are stacked.

    The weights that are `elsewhere` have their state in no bucket.
    """

    def __init__(self, tensors: Mapping[str, Tensor], elsewhere: Container[str] = ()) -> None:
        keys = {name: Key.of(name)._replace(outer="") for name in tensors}
        self.tensors = tensors = {name: _as_matrix(keys[name], t) for name, t in tensors.items()}
        self.has_tower = any(key.in_tower for key in keys.values())
        self.inner_layers = max(
            (k.inner + 1 for k in keys.values() if k.inner is not None), default=0
        )
        self.has_indexers = any(key.leaf == INDEXER for key in keys.values())
        self._elsewhere = elsewhere
        self.axes = {
            name: (*[0] * key.stacks_layers, *[1] * key.stacks_experts, *(2, 3)[-own:])
            for name, key in keys.items()
            if (own := tensors[name].ndim - key.stacks_layers - key.stacks_experts) in (1, 2)
        }
        """Which of layer, expert, row and column each axis is."""
        self._names = {keys[name]: name for name in self.axes}
        self._leaves = {_SECTION.sub("", key.leaf) for key in self._names}
        self.layers, self.predicting = (self.count(block) for block in ("decoder", "mtp"))
        self.experts = max((self._stop(key, 1, key.expert) for key in self._names), default=0)
        layers = self.layers + self.predicting * max(1, self.inner_layers)
        layers += self.count("vision") + self.count("deepstack")
        if layers * (self.experts + 1) > limits.MAX_TENSORS:
            raise UnprovenError(f"it has {layers:,} layers of {self.experts:,} experts")

    def count(self, block: str) -> int:
        """Return how many layers one of the lists has."""
        return max((self._stop(k, 0, k.layer) for k in self._names if k.block == block), default=0)

    def _stop(self, key: Key, axis: int, number: int | None) -> int:
        return self._length(self._names[key], axis, 0) if number is None else number + 1

    def _length(self, name: str, axis: int, default: int = 1) -> int:
        axes = self.axes[name]
        return self.tensors[name].shape[axes.index(axis)] if axis in axes else default

    def _find(self, key: Key, leaf: str) -> str | None:
        for layer in (key.layer, None):
            for expert in (key.expert, None):
                if name := self._names.get(Key(leaf, key.block, layer, expert, inner=key.inner)):
                    return name
        return None

    def shards(self, stage: Stage, kind: LayerSpec, cut: Cut, experts: range) -> Iterator[Shard]:
        for key in _registered(stage, kind, experts, self):
            is_copy = key.leaf.startswith("embedding.") and not stage.is_first
            if key.leaf == HEAD and HEAD not in self._leaves:
                if stage.is_first or stage.predicts:
                    continue
                key, is_copy = Key(EMBEDDING), True
            if key.leaf not in self._leaves or (
                ".indexer." in key.leaf and not kind.trains_indexers
            ):
                continue
            sections = self._sections(key)
            if not sections or sections[0][0] in self._elsewhere:
                continue
            axis = tensor_parallel_axis(Key.of(sections[0][0]).leaf)
            if key.leaf in _LATENTS and not kind.whole_latents:
                axis = 0
            parts = [self._part(key, *section, axis, cut) for section in sections]
            yield Shard(key, parts, is_copy or (axis is None and cut.rank > 0))

    def _sections(self, key: Key) -> list[tuple[str, int, int]]:
        """Return the name, number and count of each section that is cut apart."""
        if not (name := self._find(key, key.leaf)):
            ends = _SECTIONS.get(key.leaf[: key.leaf.find(".") + 1], ())
            return [(own, 0, 1) for end in ends if (own := self._find(key, key.leaf + end))]
        if is_first_linear(key.leaf):
            second = self._find(key, key.leaf.partition("_fc1.")[0] + "_fc2.weight")
            width = self._length(name, 2 if 2 in self.axes[name] else 3)
            if second and width == 2 * self._length(second, 3):
                return [(name, 0, 2), (name, 1, 2)]
        return [(name, 0, 1)]

    def _part(
        self, key: Key, name: str, section: int, sections: int, axis: int | None, cut: Cut
    ) -> Part:
        start, shape = [0, 0], [self._length(name, 2), self._length(name, 3)]
        if axis is not None:
            axis = axis if 2 in self.axes[name] else 1
            shape[axis], rest = divmod(shape[axis], sections * cut.degree)
            start[axis] = (section * cut.degree + cut.rank) * shape[axis]
            if rest:
                raise UnprovenError(f"{cut.degree} ranks cannot have shared {name!r} evenly")
        return Part(name, key.layer or 0, key.expert or 0, start[0], start[1], shape[0], shape[1])
