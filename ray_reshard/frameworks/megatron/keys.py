"""What Megatron-Core's names tell: a tensor's layer, its cut, and the parts that the model has."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum
from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from ray_reshard.core.errors import LayoutError, UnsupportedError
from ray_reshard.core.omissions import routine
from ray_reshard.frameworks.megatron import BLOCKS

if TYPE_CHECKING:
    from ray_reshard.model.structure import Model

NAMING = "megatron"
ARGUMENTS = "args"
"""The plain value that holds the trainer's saved arguments, as a dict."""
COMMON_FILE, COMMON_ITEM = "common.pt", "common_state/shard_0_1"
"""The two homes of what all ranks save alike. Each is also its name among the opaque items."""
ONLY_IN_COMMON = routine("only the trainer's own common state can hold it")
"""Why something is skipped by every target that does not copy that state."""
OBJECT_MARK = "/shard_"
"""In the name of every item of a `torch_dist` checkpoint that is no tensor."""
EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
EXPERTS = "mlp.experts.experts."
INDEXER = "self_attention.core_attention.indexer.linear_wk.weight"
TOWER, BESIDE_TOWER = "vision_model.", "language_model."
PREDICTION_OWN = ("enorm.", "hnorm.", "eh_proj.", "final_layernorm.")
"""What a layer for multi-token prediction has around an ordinary layer."""

_LISTS = {
    "decoder": "decoder.layers.",
    "mtp": "mtp.layers.",
    "vision": f"{TOWER}decoder.layers.",
    "deepstack": f"{TOWER}decoder.deepstack_merger_list.",
}
_BLOCKS = {None: ""} | {prefix: block for block, prefix in _LISTS.items()}
_NAME = re.compile(
    r"(?:(?:chained_\d+\.)?(?P<state>optimizer\.state\.\w+\.))?"
    rf"(?P<outer>{re.escape(BESIDE_TOWER)})?"
    rf"(?:(?P<list>{'|'.join(map(re.escape, _LISTS.values()))})(?:(?P<layer>\d{{1,9}})\.)?"
    r"(?:(?:transformer|mtp_model)_layer\.(?:layers\.(?P<inner>\d{1,9})\.)?)?)?(?P<leaf>.*)",
    re.DOTALL,
)
_EXPERT = re.compile(r"mlp\.experts\.(?:local_)?experts\.(?:(?P<n>\d{1,9})\.)?(?P<leaf>.+)")
_GROUPED_EXPERT = re.compile(r"mlp\.experts\.(?P<leaf>linear_fc[12]\.(weight|bias))(?P<n>\d{1,9})")
_NORM = re.compile(r"([\w.]*(_layernorm\.|\.layer_norm_)|decoder\.final_norm\.)(weight|bias)")
_HALF = re.compile(r"(?<=_fc1\.)(weight|bias)_[wv]$")
_T = TypeVar("_T")
_FINAL_NORM, _OWN_FINAL_NORM = "decoder.final_layernorm.", "decoder.final_norm."
_SYMBOLS = {
    "mixer.A_log": "M",
    "self_attention.A_log": "G",
    "self_attention.linear_qkv.weight": "*",
    "self_attention.linear_kv_up_proj.weight": "D",
    "mlp.router.weight": "E",
    "mlp.linear_fc2.weight": "-",
}


class Key(NamedTuple):
    """A name taken apart. A number that it lacks, but needs, is an axis of the tensor."""

    leaf: str
    block: str = ""
    """`decoder`, `mtp`, a tower's `vision` or `deepstack`, or nothing outside the layers."""
    layer: int | None = None
    expert: int | None = None
    state: str = ""
    """The prefix of an optimizer's tensor."""
    outer: str = ""
    """The prefix of a language model that has a tower beside it."""
    inner: int | None = None
    """In a HybridModel, each layer for multi-token prediction is a list of layers."""

    @staticmethod
    def of(name: str) -> "Key":
        match = _NAME.fullmatch(name)
        assert match is not None
        leaf, expert = _without_expert(match["leaf"])
        layer, inner = (None if n is None else int(n) for n in match.group("layer", "inner"))
        state, outer = match["state"] or "", match["outer"] or ""
        return Key(leaf, _BLOCKS[match["list"]], layer, expert, state, outer, inner)

    @property
    def stacks_layers(self) -> bool:
        return bool(self.block) and self.layer is None

    @property
    def stacks_experts(self) -> bool:
        return self.leaf.startswith(EXPERTS) and self.expert is None

    @property
    def in_tower(self) -> bool:
        return _LISTS.get(self.block, self.leaf).startswith((TOWER, "visual."))

    @property
    def plain(self) -> str:
        """The name in the map of blocks, in which all layers are alike."""
        return str(self).replace(".transformer_layer.", ".", self.block == "mtp")

    def __str__(self) -> str:
        """Return the name in a `torch_dist` checkpoint."""
        name = self.leaf
        if self.expert is not None:
            name = f"{EXPERTS}{self.expert}.{name.removeprefix(EXPERTS)}"
        if self.inner is not None:
            name = f"mtp_model_layer.layers.{self.inner}.{name}"
        elif self.block == "mtp" and not name.startswith(PREDICTION_OWN):
            name = f"transformer_layer.{name}"
        if self.layer is not None:
            name = f"{self.layer}.{name}"
        return self.state + self.outer + _LISTS.get(self.block, "") + name


@lru_cache(maxsize=4096)
def _without_expert(leaf: str) -> tuple[str, int | None]:
    if match := _EXPERT.fullmatch(leaf) or _GROUPED_EXPERT.fullmatch(leaf):
        return EXPERTS + match["leaf"], None if match["n"] is None else int(match["n"])
    return leaf, None


def with_numbers(name: str, *, layer: int | None, expert: int | None) -> str:
    """Return a rank's own name for a tensor, with other numbers and no other change."""
    if layer is not None:
        name = re.sub(r"(?<=\.layers\.)\d+", str(layer), name, count=1)
    if expert is not None:
        name = re.sub(r"(?<=experts\.)\d+(?=\.)|(?<=[ts])\d+$", str(expert), name, count=1)
    return name


# Any norm is whole, also where it is a part of a linear layer.
# `singleton_local_shards` stores the gate as `_w` and the up projection as `_v`.


@lru_cache(maxsize=4096)
def tensor_parallel_axis(leaf: str) -> int | None:
    """Return the axis of one layer's tensor that is cut, as blocks.yaml says beside its name."""
    return _axes().get(_HALF.sub(r"\1", leaf).removeprefix(TOWER))


@lru_cache(maxsize=4096)
def is_known(leaf: str) -> bool:
    return _HALF.sub(r"\1", leaf) in _axes() or _NORM.fullmatch(leaf) is not None


def is_first_linear(leaf: str) -> bool:
    """Whether it holds the gate's rows and then those of the up projection, if it is gated."""
    return leaf.endswith(("linear_fc1.weight", "linear_fc1.bias"))


@cache
def _axes() -> dict[str, int | None]:
    """A bias is cut if its weight's rows are."""
    axes: dict[str, int | None] = {}
    for name, axis in _named_cuts():
        weight = name.replace("{n}.", "").replace("*", "weight")
        axes[weight.replace(".weight", ".bias")] = None if axis else axis
        axes[weight] = axis
    return axes


def _named_cuts() -> Iterator[tuple[str, int | None]]:
    from ray_reshard.mapping.block_map import OWN, load

    block_map = load(BLOCKS)
    for rules in block_map.blocks.values():
        for rule in rules if isinstance(rules, list) else [rules]:
            for step in rule.steps:
                targets = step.get("to", [])
                for target in targets if isinstance(targets, list) else [targets]:
                    if target.startswith(OWN):
                        yield target.removeprefix(OWN), step.get("cut")


def is_hybrid(keys: Iterable[Key]) -> bool:
    marks = (_OWN_FINAL_NORM, "mixer.")
    return any(key.inner is not None or key.leaf.startswith(marks) for key in keys)


def as_hybrid(slices: Mapping[Key, _T], *, paired: bool) -> dict[Key, _T]:
    """Number the layers as a HybridModel does, in which each is one mixer or one MLP.

    With `paired`, a model's layer of attention and MLP becomes two of them.
    """
    length = _prediction_length(slices)
    return {_as_hybrid(key, length, paired): tensor for key, tensor in slices.items()}


def from_hybrid(slices: Mapping[Key, _T], url: str, *, paired: bool, length: int) -> dict[Key, _T]:
    """`length` is the number of layers in each list that predicts a further token."""
    return {_from_hybrid(key, length, paired, url): tensor for key, tensor in slices.items()}


def pattern_of(keys: Iterable[Key]) -> str:
    """Return the trainer's `hybrid_layer_pattern` for the tensors of a HybridModel."""
    marks = (key for key in keys if key.leaf in _SYMBOLS and not key.in_tower)
    places = {(key.block, key.layer or 0, key.inner or 0): _SYMBOLS[key.leaf] for key in marks}
    return "".join(
        "/" * (block == "mtp" and not inner) + symbol
        for (block, _, inner), symbol in sorted(places.items())
    )


def _half(key: Key) -> int:
    return int(key.leaf.startswith(("mlp.", "pre_mlp_layernorm.")))


def _prediction_length(keys: Collection[Key]) -> int:
    """Single mixers are numbered through all the lists, and each list ends with a norm."""
    own = [key for key in keys if key.block == "mtp"]
    ends = [key.layer or 0 for key in own if key.leaf.startswith("final_layernorm.")]
    return 1 + min(ends, default=max((key.layer or 0 for key in own), default=0))


def _as_hybrid(key: Key, length: int, paired: bool) -> Key:
    layer = key.layer or 0
    if key.block == "decoder" and paired:
        return key._replace(layer=2 * layer + _half(key))
    if key.block == "mtp":
        layer, inner = (layer, _half(key)) if paired else divmod(layer, length)
        is_own = key.leaf.startswith(PREDICTION_OWN)
        return key._replace(layer=layer, inner=None if is_own else inner)
    return key._replace(leaf=key.leaf.replace(_FINAL_NORM, _OWN_FINAL_NORM))


def _from_hybrid(key: Key, length: int, paired: bool, url: str) -> Key:
    layer, place = key.layer or 0, key.inner
    if key.block == "decoder" and paired:
        layer, place = divmod(layer, 2)
    elif key.block == "mtp" and not paired:
        is_last = key.leaf.startswith("final_layernorm.")
        layer = layer * length + (length - 1 if is_last else place or 0)
    if paired and place not in (None, _half(key)):
        raise UnsupportedError(
            f"Tensor {str(key)!r} of {url} is in a HybridModel whose layers are not pairs of "
            "attention and MLP, as this model's are. Give the --config of the model that was "
            "trained, or keep the stored names with --to safetensors."
        )
    leaf = key.leaf.replace(_OWN_FINAL_NORM, _FINAL_NORM)
    return key._replace(leaf=leaf, layer=layer if key.block else None, inner=None)


class Part(Enum):
    """An optional part of a model.

    Each has what messages call it, the leaves that show it, and its blocks and role in a model.
    """

    QKV_BIAS = "QKV biases", r"self_attention\.linear_qkv\.bias", "attention", "q_proj.bias"
    OUTPUT_BIAS = "attention output biases", r"self_attention\.linear_proj\.bias", "", "o_proj.bias"
    MLP_BIAS = "feed-forward biases", r"mlp\.linear_fc\d\.bias", "gated_mlp mlp", "down_proj.bias"
    EXPERT_BIAS = "experts' biases", r"mlp\.experts\..*\.bias", "", "down_proj_bias"
    LOGIT_BIAS = "biases of the routers' logits", r"mlp\.router\.bias", "router", "bias"
    SINKS = "attention sinks", r".*\.softmax_offset", "", "sinks"
    INDEXER = "indexers", r".*\.indexer\..*", "indexer", "wk.weight"
    DELTA_NET = "gated delta nets", r"self_attention\.A_log", "gated_delta_net", "A_log"
    MAMBA = "Mamba layers", r"mixer\.A_log", "mamba2", "A_log"
    HEAD_NORMS = "q and k norms", r"self_attention\.k_layernorm\..*", "attention", "k_norm.weight"
    LATENT = "latent attention", r"self_attention\.linear_kv_up_proj\..*", "", "kv_b_proj.weight"
    LATENT_NORMS = "norms of the latents", r"\w+\.kv_layernorm\..*", "", "kv_a_layernorm.weight"
    ROUTER = "experts", r"mlp\.router\.weight", "router", "weight"
    ROUTER_BIAS = "router biases", r"mlp\.router\.expert_bias", "", "e_score_correction_bias"
    SHARED = "shared experts", r"mlp\.shared_experts\.linear_.*", "shared_expert", "up_proj.weight"
    SHARED_GATE = (
        "gates of shared experts",
        r"mlp\.\w+\.gate_weight",
        "shared_expert_gate",
        "weight",
    )

    def __init__(self, noun: str, leaves: str, blocks: str, role: str) -> None:
        self.noun, self.leaves, self.blocks, self.role = noun, leaves, blocks.split(), role


def shown_by(keys: Iterable[Key]) -> set[Part]:
    leaves = {key.leaf for key in keys if not key.in_tower}
    return {part for part in Part if any(re.fullmatch(part.leaves, leaf) for leaf in leaves)}


def require_parts(keys: Collection[Key], model: "Model", url: str) -> None:
    """transformers would ignore a tensor too many, and fill a missing one at random."""
    kinds = {id(block.slots): block for block in model.blocks if block.stage != 0}.values()
    found = [
        (part, "unknown" if block.optional and slot.presence == "required" else slot.presence)
        for block in kinds
        for slot in block.slots.values()
        for part in Part
        if slot.role == part.role and (not part.blocks or dict(block.lineage).keys() & part.blocks)
    ]
    shown = shown_by(keys)
    extra = shown - {part for part, presence in found if presence != "absent"}
    missing = {part for part, presence in found if presence == "required"} - shown
    for parts, ours, theirs in (
        (extra, "has", "lacks"),
        (is_whole(keys) and missing, "lacks", "has"),
    ):
        if parts:
            raise LayoutError(
                f"{url} {ours} {' and '.join(sorted(part.noun for part in parts))}, which "
                f"{model.name} {theirs} with this config. Give the --config of a model with the "
                "same parts, or keep the stored names with --to safetensors."
            )


def is_whole(keys: Collection[Key]) -> bool:
    """Whether the tensors are those of a model from end to end, and no selection."""
    ends = (Key(EMBEDDING), Key("decoder.final_layernorm.weight"))
    return all(end in keys for end in ends) and any(key.block for key in keys)
