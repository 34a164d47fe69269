"""What the config.json of an OLMo-core run says of its model, in the terms of transformers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ray_reshard.core.documents import check_document, load_own_yaml, parse_json
from ray_reshard.core.errors import DamagedCheckpointError, LayoutError, UnsupportedError
from ray_reshard.ops.config import computing_differences
from ray_reshard.storage.store import StoredFile

_Size = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
_FULL = -1
_TOKENS = ("bos", "eos", "pad")
_MODELS = Path(__file__).with_name("models.yaml")


class _Norm(msgspec.Struct):
    name: str = "default"
    eps: float | None = None


class _Scaling(msgspec.Struct):
    kind: str = msgspec.field(name="_CLASS_", default="")
    factor: float = 8.0
    beta_fast: int = 32
    beta_slow: int = 1
    old_context_len: int = 8192


class _Rope(msgspec.Struct):
    name: str = "default"
    theta: float = 500_000
    scaling: _Scaling | None = None
    no_global_rope: bool = False
    partial_rotary_factor: float = 1


class _Windows(msgspec.Struct):
    pattern: Annotated[list[int], msgspec.Meta(min_length=1)]
    force_full_attention_on_first_layer: bool = True
    force_full_attention_on_last_layer: bool = True

    def of(self, layer: int, layers: int) -> int:
        layer_in_pattern = layer - self.force_full_attention_on_first_layer
        if layer_in_pattern < 0 or (
            self.force_full_attention_on_last_layer and layer == layers - 1
        ):
            return _FULL
        return self.pattern[layer_in_pattern % len(self.pattern)]


class _Attention(msgspec.Struct):
    type: str = "attention"
    name: str = "default"
    n_heads: _Size = 16
    n_kv_heads: _Size | None = None
    head_dim: _Size | None = None
    rope: _Rope | None = None
    qk_norm: _Norm | None = None
    use_head_qk_norm: bool | None = None
    sliding_window: _Windows | None = None
    clip_qkv: float | None = None
    scalable_softmax: bool = False


class _FeedForward(msgspec.Struct):
    hidden_size: _Size
    name: str = "default"
    activation: str = "silu"


class _Block(msgspec.Struct):
    name: str = "default"
    sequence_mixer: _Attention | None = None
    attention: _Attention | None = None
    """The mixer's name in earlier releases."""
    layer_norm: _Norm | None = None
    feed_forward: _FeedForward | None = None
    attention_residual_alpha: float | None = None
    feed_forward_residual_alpha: float | None = None

    @property
    def mixer(self) -> _Attention:
        return self.sequence_mixer or self.attention or _Attention()


class _Head(msgspec.Struct):
    layer_norm: _Norm | None = None


class _Model(msgspec.Struct):
    d_model: _Size
    vocab_size: _Size
    n_layers: Annotated[int, msgspec.Meta(ge=1, le=10_000)]
    block: _Block
    lm_head: _Head
    name: str = "default"
    block_overrides: dict[str, _Block] | None = None
    block_pattern: list[str] | None = None
    embed_scale: float | None = None
    tie_word_embeddings: bool = False


class _Dataset(msgspec.Struct):
    sequence_length: _Size | None = None
    tokenizer: dict[str, Any] = {}


class _Run(msgspec.Struct):
    model: _Model
    dataset: _Dataset | None = None


@dataclass(frozen=True, slots=True)
class Settings:
    """A run's settings. `computed` has the keys of a config that decide what the model computes."""

    url: str
    computed: dict[str, Any]
    others: dict[str, Any]
    scaling: _Scaling | None
    rotates_pairs: bool

    def as_config(self) -> dict[str, Any]:
        if self.scaling and not self.computed["rope_scaling"]:
            raise UnsupportedError(
                f"{self.url} scales the rotary embedding in a way that is not translated. Give "
                "the Hugging Face model with --config."
            )
        return dict(sorted((self.computed | self.others).items()))

    def require_agreement(self, config: dict[str, Any]) -> None:
        """No shape shows the order of the norms, the windows or the rotary embedding."""
        stated, given = dict(self.computed), dict(config)
        if isinstance(by_kind := given.get("rope_parameters"), dict):
            given["rope_parameters"] = by_kind.get("full_attention", by_kind)
        if self.scaling and not stated["rope_scaling"]:
            rope = given.get("rope_parameters") or given.get("rope_scaling")
            kind = isinstance(rope, dict) and rope.get("rope_type", rope.get("type"))
            kind = kind if kind and kind != "default" else "scaled"
            stated["rope_scaling"] = {"rope_type": kind, "factor": self.scaling.factor}
        if differences := computing_differences(stated, given):
            raise LayoutError(
                f"The run's settings in {self.url} and the config of --config differ in "
                f"{', '.join(differences)}. Give the config of this model, or drop --config."
            )


def read_settings(file: StoredFile) -> Settings | None:
    """Return None for a file that is not OLMo-core's."""
    document = parse_json(file.read_all(), dict[str, Any], file.url)
    if not isinstance(document.get("model"), dict) or "d_model" not in document["model"]:
        return None
    run = check_document(document, _Run, file.url, DamagedCheckpointError)
    model, dataset = run.model, run.dataset or _Dataset()
    blocks = [(model.block_overrides or {}).get(str(n), model.block) for n in range(model.n_layers)]
    windows = [
        each.mixer.sliding_window.of(n, len(blocks)) if each.mixer.sliding_window else _FULL
        for n, each in enumerate(blocks)
    ]
    for obstacle in _obstacles(model, blocks, windows):
        raise UnsupportedError(
            f"{file.url} describes a model with {obstacle}, which OLMo 2, OLMo 3, Llama and Qwen3 "
            "lack. --to safetensors and --to dcp keep OLMo-core's names."
        )
    block = blocks[windows.index(_FULL) if _FULL in windows else 0]
    attention, rope = block.mixer, block.mixer.rope or _Rope()
    has_windows = max(windows) != _FULL
    known = _models()[*_form(block), has_windows]
    computed = {
        "model_type": known["model_type"],
        "hidden_size": model.d_model,
        "num_hidden_layers": model.n_layers,
        "num_attention_heads": attention.n_heads,
        "num_key_value_heads": attention.n_kv_heads or attention.n_heads,
        "head_dim": attention.head_dim or model.d_model // attention.n_heads,
        "intermediate_size": block.feed_forward and block.feed_forward.hidden_size,
        "hidden_act": "silu",
        "rms_norm_eps": _eps(block.layer_norm),
        "rope_theta": rope.theta,
        "rope_scaling": _yarn(rope.scaling),
    }
    if has_windows:
        computed["sliding_window"] = max(windows)
        computed["layer_types"] = [
            "full_attention" if window == _FULL else "sliding_attention" for window in windows
        ]
    others = {
        "architectures": [known["class"]],
        "vocab_size": model.vocab_size,
        "tie_word_embeddings": model.tie_word_embeddings,
        **{f"{use}_token_id": dataset.tokenizer.get(f"{use}_token_id") for use in _TOKENS},
        **({"max_position_embeddings": n} if (n := dataset.sequence_length) else {}),
    }
    return Settings(file.url, computed, others, rope.scaling, rope.name == "complex")


def _obstacles(model: _Model, blocks: list[_Block], windows: list[int]) -> Iterator[str]:
    """Yield each setting that no config of transformers can express."""
    if model.name != "default" or model.block_pattern or model.embed_scale not in (None, 1):
        yield "another kind of transformer, a block_pattern or an embed_scale"
    norms = [model.lm_head.layer_norm]
    for block, window in zip(blocks, windows, strict=True):
        attention, ffn = block.mixer, block.feed_forward
        if (attention.type, attention.name) != ("attention", "default"):
            yield f"a sequence mixer of the kind {attention.type!r}, named {attention.name!r}"
        if (*_form(block), window != _FULL) not in _models():
            yield f"{block.name!r} blocks with these norms of queries and keys, or these windows"
        if ffn is None or (ffn.name, ffn.activation) != ("default", "silu"):
            yield "another feed_forward than SwiGLU"
        if attention.clip_qkv or attention.scalable_softmax:
            yield "clip_qkv or scalable_softmax"
        if {block.attention_residual_alpha, block.feed_forward_residual_alpha} - {None, 1}:
            yield "a residual_alpha"
        rope = attention.rope
        if rope is None or rope.no_global_rope or rope.partial_rotary_factor != 1:
            yield "layers or channels without a rotary embedding"
        elif rope.name == "complex" and attention.qk_norm:
            yield "a complex rotary embedding after norms of queries and keys"
        elif rope.scaling and window != _FULL:
            yield "a scaled rotary embedding in layers with a sliding window"
        norms += [block.layer_norm, *filter(None, [attention.qk_norm])]
    if not all(norm and norm.name.endswith("rms") for norm in norms):
        yield "other norms than RMS norms"
    ropes = [block.mixer.rope or _Rope() for block in blocks]
    scalings = {
        repr(r.scaling) for r, window in zip(ropes, windows, strict=True) if window == _FULL
    }
    forms = {
        (_form(block), block.mixer.n_heads, rope.name, rope.theta)
        for block, rope in zip(blocks, ropes, strict=True)
    }
    if max(len(forms), len(scalings), len({*windows} - {_FULL}), len({*map(_eps, norms)})) > 1:
        yield "layers that differ in their kind, rotary embedding, window or epsilon"


@cache
def _models() -> dict[tuple[str, str | None, bool], dict[str, Any]]:
    return {(m["block"], m["qk_norm"], m["windows"]): m for m in load_own_yaml(_MODELS)}


def _form(block: _Block) -> tuple[str, str | None]:
    attention = block.mixer
    span = "head" if attention.use_head_qk_norm else "all"
    return block.name, span if attention.qk_norm else None


def _eps(norm: _Norm | None) -> float:
    return 1e-5 if norm is None or norm.eps is None else norm.eps


def _yarn(scaling: _Scaling | None) -> dict[str, Any] | None:
    if scaling is None or not scaling.kind.endswith(".YaRNRoPEScalingConfig"):
        return None
    return {
        "rope_type": "yarn",
        "factor": scaling.factor,
        "beta_fast": scaling.beta_fast,
        "beta_slow": scaling.beta_slow,
        "original_max_position_embeddings": scaling.old_context_len,
    }
