"""Merging an adapter into its base, so that the result computes what the two did together."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ray_reshard.compute import lora
from ray_reshard.compute.adapters.adapter import Adapter
from ray_reshard.compute.adapters.changes import Change, Changes, Update
from ray_reshard.compute.adapters.files import without_adapter_files
from ray_reshard.compute.adapters.live import LiveModel, as_trained_class
from ray_reshard.core import remap
from ray_reshard.core.checkpoint import CONFIG, Checkpoint, read_bits
from ray_reshard.core.computed import FLOAT32, is_computed
from ray_reshard.core.dtypes import DType
from ray_reshard.core.errors import UnsupportedError, some_names
from ray_reshard.core.sources import Source
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.tokenizer import (
    is_tokenizer_file,
    largest_token,
    special_token,
    with_trained_files,
)
from ray_reshard.core.units import MIB
from ray_reshard.model.bind import Weights
from ray_reshard.model.formulas import Values
from ray_reshard.model.reconcile import untied, with_replaced_tensors
from ray_reshard.model.table import LABEL_KEYS
from ray_reshard.ops.config import with_config

log = logging.getLogger(__name__)

_BLOCK = 4 * MIB


def merged(
    weights: Weights, adapters: Sequence[tuple[Adapter, float]], *, is_cast: bool = False
) -> Weights:
    """Merge adapters in order, each with its strength. `is_cast` says that --dtype will follow."""
    base, earlier = weights, set[str]()
    for adapter, strength in adapters:
        before = weights
        weights = as_trained_class(weights.holding(_with_files_of(adapter, weights)), adapter)
        live = LiveModel(weights, adapter)
        changes = dict(Changes(live, adapter).by_name)
        _keep_earlier_work({n: changes[n] for n in changes if n in earlier}, base, adapter.url)
        earlier.update(changes)
        weights, changes = _with_true_ties(live, changes, adapter.url)
        made = {n: _result(live, n, change, strength, is_cast) for n, change in changes.items()}
        stored, ties = weights.checkpoint.tensors, weights.ties
        made |= {copy: made[first] for copy, first in ties.items() if first in made}
        unstored = {*ties, *ties.values()} - stored.keys()
        made = live.as_stored({name: t for name, t in made.items() if name not in unstored})
        weights = with_replaced_tensors(weights, made, adapter.url)
        if adapter.saved_with is not None:
            weights = _with_settings_of(adapter.saved_with, weights, before, made)
    return weights


def _keep_earlier_work(changes: dict[str, Change], base: Weights, url: str) -> None:
    """Drop an adapter's untrained copies of the base's weights, which would undo earlier merges.

    peft saves one of each embedding that it adapts.
    """
    tensors, sources = base.with_tied_copies(), base.checkpoint.sources
    for name, change in changes.items():
        if change.whole and name in tensors and _are_equal(tensors[name], change.whole, sources):
            change.whole = None
    if replaced := [name for name, change in changes.items() if change.whole]:
        log.warning(
            "%s has its own %s, which replaces what an earlier adapter made of that.",
            *(url, some_names(replaced)),
        )


def _with_files_of(adapter: Adapter, weights: Weights) -> Checkpoint:
    base = without_adapter_files(weights.checkpoint, merged=(saved := adapter.saved_with))
    if saved is None:
        return base
    base = replace(base, comparisons=[*base.comparisons, *adapter.comparisons()])
    return with_trained_files(base, saved)


def _result(live: LiveModel, name: str, change: Change, strength: float, is_cast: bool) -> Tensor:
    """Return a changed weight. A strength multiplies its difference from the base's."""
    checkpoint, old = live.weights.checkpoint, live.tensors.get(name)
    start = change.whole or live.tensors[name]
    dtype = old.dtype if old else _usual_dtype(checkpoint)
    if start.dtype.is_float and dtype.is_float:
        # peft trains in float32, and a merged model has one dtype. Values are rounded only once.
        given = (start.dtype, change.tokens.rows.dtype if change.tokens else dtype, dtype)
        is_widened = is_cast and len(set(given)) > 1
        start = replace(start, dtype=max(FLOAT32, *given, key=_width) if is_widened else dtype)
    if change.only_adds:
        return change.applied(checkpoint, name, start, strength)
    new = change.applied(checkpoint, name, start, 1.0)
    if strength == 1 or old is None or not new.dtype.is_float:
        return new
    if old.shape == new.shape:
        return replace(lora.between(checkpoint, name, old, new, strength), dtype=new.dtype)
    template = live.weights.template(name)
    if not (template and template.vocabulary == 0 and old.shape[1:] == new.shape[1:]):
        return new
    rows = min(old.shape[0], new.shape[0])
    kept, added = remap.split(new, 0, [rows, new.shape[0] - rows])
    kept = lora.between(checkpoint, name, remap.narrow(old, 0, 0, rows), kept, strength)
    return remap.concatenate([replace(kept, dtype=new.dtype), added], 0)


def _width(dtype: DType) -> int:
    return dtype.size


def _usual_dtype(checkpoint: Checkpoint) -> DType:
    floats = (tensor for tensor in checkpoint.tensors.values() if tensor.dtype.is_float)
    return max(floats, key=lambda tensor: tensor.size).dtype


def _with_settings_of(
    saved: Checkpoint, weights: Weights, before: Weights, made: dict[str, Tensor]
) -> Weights:
    """Take from an adapter's folder what its head and its tokens need in the config."""
    checkpoint, config = weights.checkpoint, dict(weights.checkpoint.config or {})
    has_tokenizer = any(map(is_tokenizer_file, saved.side_files))
    tokens, earlier = _vocabulary(checkpoint), _vocabulary(before.checkpoint)
    if tokens != earlier and not has_tokenizer:
        log.warning(
            "The adapter has a vocabulary of %d tokens, and no tokenizer. Put the one that it was "
            "trained with in its folder.",
            tokens,
        )
    elif has_tokenizer and 0 < tokens <= largest_token(saved) > largest_token(before.checkpoint):
        log.warning(
            "The adapter's tokenizer has ids past the %d rows of the model. If training added "
            "rows, save the adapter with save_embedding_layers=True.",
            tokens,
        )
    templates = ((weights.template(name), tensor) for name, tensor in made.items())
    counts = [t.shape[at.labels] for at, t in templates if at and at.labels is not None]
    if not counts:
        return weights
    trained = saved.json_file(CONFIG)
    if isinstance(trained.get("id2label"), dict) and len(trained["id2label"]) == counts[0]:
        config |= {key: trained[key] for key in LABEL_KEYS if key in trained}
    # A classifier finds the end of each text by this token. Trainers take it from the tokenizer.
    text = config.get("text_config")
    stated = text if isinstance(text, dict) else config
    if (pad := special_token(saved, "pad_token")) not in (None, stated.get("pad_token_id")):
        log.info("The config's pad_token_id is now %d, as the adapter's tokenizer has it.", pad)
        stated = stated | {"pad_token_id": pad}
        config = config | {"text_config": stated} if isinstance(text, dict) else stated
    return weights.holding(with_config(checkpoint, config))


def _vocabulary(checkpoint: Checkpoint) -> int:
    values = Values(checkpoint.config or {}, {})
    return values.size("text_config.vocab_size") or values.size("vocab_size") or 0


def _with_true_ties(
    live: LiveModel, changes: dict[str, Change], url: str
) -> tuple[Weights, dict[str, Change]]:
    """Untie a model whose tied weights were trained apart. Else only their first name changes."""
    weights, ties = live.weights, live.weights.ties
    parting = [
        (copy, first)
        for copy, first in ties.items()
        if (copy in changes or first in changes)
        and not _is_same_change(live, first, changes.get(copy), changes.get(first))
    ]
    if parting and (apart := untied(weights)):
        log.info("The adapter makes %r and %r differ, so they are no longer tied.", *parting[0])
        return apart, changes
    for copy, first in parting:
        if copy in changes:
            raise UnsupportedError(
                f"{url} makes {copy!r} differ from {first!r}, and this model cannot untie them. "
                "Keep the adapter apart, or train without that module in target_modules, "
                "modules_to_save and trainable_token_indices."
            )
        log.warning("%r cannot be untied, so it gets the change to %r.", copy, first)
    return weights, {name: change for name, change in changes.items() if name not in ties}


def _is_same_change(live: LiveModel, name: str, one: Change | None, other: Change | None) -> bool:
    """Whether two changes to one weight give the same values, as peft's clones of a tensor do."""
    both = (one or Change(), other or Change())
    recipes = [_recipe(change, live.tensors[name]) for change in both]
    (numbers, tensors), (other_numbers, other_tensors) = recipes
    if numbers != other_numbers:
        return False
    sources = live.weights.checkpoint.sources
    return all(_are_equal(*pair, sources) for pair in zip(tensors, other_tensors, strict=True))


def _recipe(change: Change, base: Tensor) -> tuple[object, list[Tensor]]:
    """Return all that a change depends on: its numbers, and its tensors with the smallest first."""
    tensors, scalings = [], dict[str, object]()
    if update := change.update:
        tensors += _as_stored(update)
        scalings["update"] = update.scaling, update.experts, update.magnitudes and update.is_turned
        tensors += [update.magnitudes] if update.magnitudes else []
    if change.bias:
        tensors.append(change.bias[0])
        scalings["bias"] = change.bias[1]
    if change.tokens:
        tensors.append(change.tokens.rows)
        scalings["tokens"] = change.tokens.indices
    return scalings, [*tensors, change.whole or base]


def _as_stored(update: Update) -> list[Tensor]:
    """Return the factors whose product lies as the weight does."""
    if not update.is_turned:
        return [update.up, update.down]
    return [remap.transpose(factor, [1, 0]) for factor in (update.down, update.up)]


def _are_equal(one: Tensor, other: Tensor, sources: Sequence[Source]) -> bool:
    """Compare the bits of two stored tensors, a block at a time, until they differ.

    The plan depends on the answer, so it cannot wait for the tasks. New tokens lie at the end.
    """
    if one.has_same_pieces(other):
        return True
    stored = {code for tensor in (one, other) for code in tensor.pieces.stored.tolist()}
    if one.shape != other.shape or stored != {one.dtype.code} or not one.ndim:
        return False
    if is_computed(one).any() or is_computed(other).any():
        return False
    rows = max(1, _BLOCK // (math.prod(one.shape[1:]) * one.dtype.size))
    for stop in range(one.shape[0], 0, -rows):
        blocks = (remap.narrow(tensor, 0, max(0, stop - rows), stop) for tensor in (one, other))
        first, second = (read_bits(replace(block, dtype=one.dtype), sources) for block in blocks)
        if not np.array_equal(first, second):
            return False
    return True
