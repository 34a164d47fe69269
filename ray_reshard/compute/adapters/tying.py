"""What an adapter may do to the two ends of a model: untie them, and add tokens."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from ray_reshard.compute.adapters.names import Adapter
from ray_reshard.core.checkpoint import Checkpoint, Comparison
from ray_reshard.core.errors import UnsupportedError
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.tokenizer import is_tokenizer_file
from ray_reshard.model.forms import tied_names
from ray_reshard.model.structure import Model
from ray_reshard.ops.config import with_config

log = logging.getLogger(__name__)

_TIE, _VOCABULARY = "tie_word_embeddings", "vocab_size"
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight", "embeddings.weight")
_LANGUAGE_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True, slots=True)
class Ends:
    """`tied` gives each further name of a weight, such as a head, with its first."""

    tied: dict[str, str]
    can_part: bool = True
    """Whether the config can untie them."""

    @staticmethod
    def of(base: Checkpoint, model: Model | None) -> "Ends":
        match (base.config or {}).get("architectures"):
            case [str(kind), *_] if not kind.endswith(_LANGUAGE_HEADS):
                return Ends({})
        if model is not None:
            tied = tied_names(model, base)
            return Ends(dict([tied]) if tied and tied[1] in base.tensors else {})
        heads = [name for name in base.tensors if name.endswith("lm_head.weight")]
        found = ([n for n in base.tensors if n.endswith(ending)] for ending in _EMBEDDINGS)
        embeddings = next(filter(None, found), [])
        is_tied = _stated(base.config or {}, _TIE)
        if len(embeddings) == 1 and (base.config and not heads if is_tied is None else is_tied):
            return Ends({heads[0] if heads else "lm_head.weight": embeddings[0]})
        return Ends({})

    def apart(self, base: Checkpoint) -> Checkpoint:
        """Return the base with each tied weight under all of its names."""
        stored = base.tensors
        firsts = {first: stored[copy] for copy, first in self.tied.items() if copy in stored}
        tensors = firsts | stored
        copies = {copy: tensors[first] for copy, first in self.tied.items()}
        return replace(base, tensors=copies | tensors) if copies else base

    def with_changes(
        self, base: Checkpoint, made: dict[str, Tensor], adapter: Adapter, *, stays_tied: bool
    ) -> Checkpoint:
        """An adapter on one of two tied weights trained only that one, so they part."""
        tensors, stated = self.apart(base).tensors | made, dict[str, Any]()
        touched = [pair for pair in self.tied.items() if made.keys() & pair]
        parting = [
            (copy, first)
            for copy, first in touched
            if tensors[first].ndim > 1 and not (stays_tied and first in made)
            if not tensors[first].has_same_pieces(tensors[copy])
        ]
        if parting and self.can_part:
            tensors = {name: tensors[name] for name in (*base.tensors, *tensors)}
            stated[_TIE] = False
            log.warning("The adapter changes %r or %r, so they are no longer tied.", *parting[0])
        else:
            own = (p for p in touched if p[0] in made and not (stays_tied and p[1] in made))
            checks = [_alike(*pair, tensors, adapter.url) for pair in own]
            base = replace(base, comparisons=[*base.comparisons, *checks])
            if parting and parting[0][0] not in made:
                log.warning("%r cannot be untied, so it gets the change to %r.", *parting[0])
            firsts = {copy: first for copy, first in touched if first in made}
            tensors = {name: tensors[firsts.get(name, name)] for name in base.tensors}
        if (tokens := _tokens(self.apart(base), tensors, adapter.url)) is not None:
            stated[_VOCABULARY] = tokens
            files = adapter.saved_with.side_files if adapter.saved_with else {}
            if not any(map(is_tokenizer_file, files)):
                log.warning(
                    "The adapter has a vocabulary of %d tokens, and no tokenizer. Put the one that "
                    "it was trained with in its folder.",
                    tokens,
                )
        base = replace(base, tensors=tensors)
        return with_config(base, _restated(base.config, stated)) if stated and base.config else base


def untied(config: dict[str, Any]) -> dict[str, Any]:
    return _restated(config, {_TIE: False})


def _alike(copy: str, first: str, tensors: dict[str, Tensor], url: str) -> Comparison:
    problem = (
        f"{url} makes {copy!r} differ from {first!r}, and this model cannot untie them. Keep the "
        "adapter apart, or merge it with peft's merge_and_unload(), which changes both."
    )
    one, other = tensors[first], tensors[copy]
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        raise UnsupportedError(problem)
    return Comparison(one, other, problem)


def _tokens(base: Checkpoint, tensors: dict[str, Tensor], url: str) -> int | None:
    """Return the new size of the vocabulary. No other length may change."""
    before = _stated(base.config or {}, _VOCABULARY)
    old = {name: tensor.shape for name, tensor in base.tensors.items() if name in tensors}
    if not (resized := [name for name, shape in old.items() if tensors[name].shape != shape]):
        return None
    after = tensors[resized[0]].shape[:1]
    for name in (
        *resized,
        *(name for name in old if name.endswith(("lm_head.weight", *_EMBEDDINGS))),
    ):
        is_tokens = old[name][:1] == (before,)
        if tensors[name].shape != ((*after, *old[name][1:]) if is_tokens else old[name]):
            raise UnsupportedError(
                f"With {url}, tensor {name!r} would have shape {list(tensors[name].shape)}, where "
                f"{base.url} has {list(old[name])}. Check that this is the adapter's base."
            )
    return after[0]


def _stated(config: dict[str, Any], key: str) -> Any:
    inner = config.get("text_config")
    return config.get(key, inner.get(key) if isinstance(inner, dict) else None)


def _restated(config: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(inner := config.get("text_config"), dict):
        return config | values
    outer = {key: value for key, value in values.items() if key in config or key == _TIE}
    return config | outer | {"text_config": inner | values}
