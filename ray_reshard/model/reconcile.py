"""Making a config true of the tensors."""

import copy
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ray_reshard.core import limits, remap
from ray_reshard.core.box import replaced
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.errors import LayoutError, UnsupportedError, some_names
from ray_reshard.core.parameter import Parameters, is_quantised
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.tokenizer import largest_token
from ray_reshard.core.units import counted
from ray_reshard.model.bind import Weights
from ray_reshard.model.family import ServingKey, family_of
from ray_reshard.model.findings import (
    Findings,
    Missing,
    findings_of,
    headless_class,
    kept_heads,
    knows_class,
)
from ray_reshard.model.formulas import Scope
from ray_reshard.model.naming import declared_class, recognise, with_file_names
from ray_reshard.model.spec import spec_of_type
from ray_reshard.model.table import LABEL_KEYS, TIE, TRANSFORMERS, ModelType
from ray_reshard.model.templates import Loop
from ray_reshard.ops.casting import misstated_dtype, with_dtype_in_config
from ray_reshard.ops.config import is_described_as_quantised, unquantised, with_config
from ray_reshard.ops.vocabulary import with_vocabulary

log = logging.getLogger(__name__)


_DEFAULT_LABELS = 2


def with_true_config(weights: Weights) -> Weights:
    """Make the class, the labels, the count of layers and the quantisation those of the tensors."""
    weights = weights.holding(_without_stale_quantisation(weights.checkpoint))
    if weights.match is None or not weights.match.spec.entries:
        return weights
    findings, entry = weights.findings, weights.match.spec.entries[0]
    checkpoint = _with_class(weights.checkpoint, entry, findings)
    extra = findings.unknown + findings.foreign
    missing = findings.missing() if checkpoint.left_out.tensors or extra else {}
    if checkpoint.left_out.tensors and missing:
        checkpoint = _without_pruned_layers(checkpoint, findings, missing) or checkpoint
    headless = kept_heads(findings, extra, entry) and headless_class(entry, findings.spec, missing)
    if headless and knows_class(entry, declared_class(checkpoint)):
        checkpoint = with_config(
            checkpoint, {**(checkpoint.config or {}), "architectures": [headless]}
        )
    return weights.holding(checkpoint)


def with_true_dtype(checkpoint: Checkpoint) -> Checkpoint:
    """Loaders cast the weights to the config's dtype. A quantised model's is that of its sums."""
    if is_described_as_quantised(checkpoint) or not (dtypes := misstated_dtype(checkpoint)):
        return checkpoint
    if dtypes == ("bfloat16", "float32"):  # It was trained in mixed precision, and computed so.
        log.warning(
            "The weights are float32, but the config says bfloat16, to which transformers will "
            "cast them. Give --dtype bf16 to cast them now, or --dtype fp32 to correct the config."
        )
        return checkpoint
    log.info("The config's dtype is now %s, not %s, as the weights have it.", *dtypes[::-1])
    return with_dtype_in_config(checkpoint, BY_NAME[dtypes[1]])


def untied(weights: Weights) -> Weights | None:
    """Store each tied weight under all of its names, and say so in the config.

    Return None if the model's class ties those weights whatever its config says, as T5's does.
    """
    checkpoint = replace(weights.checkpoint, tensors=weights.with_tied_copies())
    config = (checkpoint.config or {}) | {TIE: False}
    if isinstance(text := config.get("text_config"), dict):
        config["text_config"] = text | {TIE: False}
    result = weights.bound_anew(with_config(checkpoint, config))
    parted = {first for copy, first in weights.ties.items() if copy not in result.ties}
    return result if parted and parted.isdisjoint(result.ties.values()) else None


def with_replaced_tensors(weights: Weights, tensors: dict[str, Tensor], origin: str) -> Weights:
    """Add tensors or replace the model's own, and count its tokens and labels anew.

    No other length may change. `origin` is where the tensors are from.
    """
    old = weights.checkpoint.tensors
    checkpoint, counts = replace(weights.checkpoint, tensors=old | tensors), {}
    resized = [n for n, t in tensors.items() if n not in old or old[n].shape != t.shape]
    wanted = {name: old[name].shape for name in resized if name in old}
    for name in resized:
        template, shape = weights.template(name), tensors[name].shape
        if template and template.labels is not None and len(shape) > template.labels:
            count = shape[template.labels]
            checkpoint = with_config(checkpoint, _with_labels(checkpoint.config or {}, count))
            wanted |= (
                {name: replaced(old[name].shape, template.labels, count)} if name in old else {}
            )
        elif template and name in old and template.vocabulary == 0 and shape:
            counts[old[name].shape[0]] = shape[0]
    for size, tokens in counts.items():
        for name, axis in _axes_of_tokens(weights, size):
            wanted[name] = replaced(old[name].shape, axis, tokens)
            if name not in tensors and weights.match and weights.findings.is_optional(name):
                # transformers gives such a buffer zeros for the new tokens.
                kept = remap.narrow(old[name], axis, 0, min(size, tokens))
                checkpoint.tensors[name] = remap.pad(kept, axis, tokens)
        checkpoint = with_vocabulary(checkpoint, size, tokens)
    for name, shape in wanted.items():
        if (found := checkpoint.tensors[name].shape) != shape:
            saving = " If it added tokens, save it with save_embedding_layers=True." * bool(counts)
            raise UnsupportedError(
                f"With {origin}, tensor {name!r} of {checkpoint.url} would have shape "
                f"{list(found)}, and needs {list(shape)}. Check that this is its base.{saving}"
            )
    return weights.holding(checkpoint)


def _axes_of_tokens(weights: Weights, size: int) -> Iterator[tuple[str, int]]:
    for name, tensor in weights.checkpoint.tensors.items():
        template = weights.template(name) if size in tensor.shape else None
        if template and (axis := template.axis_of_tokens(tensor.shape, size)) is not None:
            yield name, axis


def with_serving_keys(weights: Weights) -> Weights:
    """Add the keys that vLLM needs to load the model, or to compute what transformers does."""
    checkpoint, given = weights.checkpoint, weights.model and weights.model.family
    # vLLM chooses its code by the config, so a borrowed family says nothing about it.
    family = given if given and not given.is_listed else family_of(checkpoint.config)
    if family is None or not family.serving or not checkpoint.config:
        return weights
    config, added = copy.deepcopy(checkpoint.config), []
    nested = config.get(family.config or "")
    text = nested if isinstance(nested, dict) else config
    scope = Scope(copy.deepcopy({**family.defaults, **text, "top": config}), family.sizes)
    for path, key in family.serving.items():
        if key and (value := _serving_value(key, scope)) is not None:
            level = config if path.startswith("top.") else text
            if _add_key(level, path.removeprefix("top."), value, appended=key.appended):
                added.append(path.removeprefix("top."))
    if not added:
        return weights
    log.info("Added to the config what vLLM needs: %s.", ", ".join(added))
    # No tensor depends on these keys, so the model need not be bound anew.
    return replace(weights, checkpoint=with_config(checkpoint, config))


def _serving_value(key: ServingKey, scope: Scope) -> Any:
    """Return None if the model needs no such key, or its config does not tell the value."""
    if not scope.truth(key.when) or scope.truth(key.unless):
        return None
    if key.each_layer is None:
        return scope.value(key.value)
    count = min(scope.size("layers") or 0, limits.MAX_LAYERS)
    values = [scope.inner({"layer": layer}).value(key.each_layer) for layer in range(count)]
    if not values or None in values:
        return None
    values = [value for value in values if value is not False]
    return {"list": values, "text": "".join(map(str, values)), "count": len(values)}[key.form]


def _add_key(level: Any, path: str, value: Any, *, appended: bool) -> bool:
    """Return whether the config lacked it."""
    outer, _, inner = path.partition(".")
    if not isinstance(level, dict):
        return False
    held = level.get(outer)
    if inner:
        level[outer] = {} if held is None else held
        return _add_key(level[outer], inner, value, appended=appended)
    if appended and isinstance(held, list) and value not in held:
        held.append(value)
        return True
    if held is None:
        level[outer] = [value] if appended else value
    return held is None


def with_transformed_counts(before: Checkpoint, after: Checkpoint, *, rows: bool) -> Checkpoint:
    """Count anew the layers, and with `rows` the tokens, that the user's transforms changed."""
    if after.tensors is before.tensors:
        return after
    if (old := _saved_form(before)) is None or (new := _saved_form(after)) is None:
        return after
    config = copy.deepcopy(after.config or {})
    for (loop, outer), seen in new.numbers.items():
        was = old.numbers.get((loop, outer), set())
        is_grown = loop.count_ == len(was) < len(seen) and max(seen) < len(seen)
        if is_grown and loop.key and not outer:
            origins = _origins(old, new, loop, after.url)
            if not _recount(config, loop, origins):
                return after
            _require_stated_kinds(new, loop, after.url)
            log.info("The config's %s is now %d, not %d.", loop.key, len(seen), loop.count_)
    after = with_config(after, config)
    was, now = _token_rows(old), _token_rows(new)
    if not rows or not was or not now or was == now or len(was) > 1:
        return after
    stated = (t.shape[t.vocabulary] for t in old.held if t.shape and t.vocabulary is not None)
    if next(stated, ()) != (size := was.pop(),):
        return after
    tokens = max(now - {size})
    if tokens <= largest_token(after):
        raise LayoutError(
            f"The transforms leave {tokens} rows of the vocabulary of {after.url}, and its "
            f"tokenizer has the id {largest_token(after)}. Keep a row for every token."
        )
    return with_vocabulary(after, size, tokens)


def _saved_form(checkpoint: Checkpoint) -> Findings | None:
    if (match := recognise(checkpoint)) is None or match.rivals:
        return None
    return findings_of(with_file_names(checkpoint, match), match.spec)


def _token_rows(findings: Findings) -> set[int]:
    return {
        findings.tensors[name].shape[axis]
        for template, names in findings.held.items()
        if (axis := template.vocabulary) is not None
        for name in names.values()
        if findings.tensors[name].ndim > axis
    }


def _origins(old: Findings, new: Findings, loop: Loop, url: str) -> list[int]:
    """Return for each layer the one of the source that its first stored tensor is from."""

    def first_bytes(findings: Findings) -> Iterator[tuple[int, bytes]]:
        for template, names in findings.held.items():
            for numbers, name in names.items() if template.loops[:1] == (loop,) else ():
                yield numbers[0], findings.tensors[name].pieces.table[:1, :2].tobytes()

    layer_of = {start: layer for layer, start in first_bytes(old)}
    origins = {layer: layer_of[start] for layer, start in first_bytes(new) if start in layer_of}
    if len(origins) < len(new.numbers[loop, ()]):
        raise LayoutError(
            f"The transforms add layers to {loop.name!r} of {url} that copy none of its own, so "
            "their kind would be a guess. Give a config.json that counts them."
        )
    return [origins[layer] for layer in sorted(origins)]


def _without_stale_quantisation(checkpoint: Checkpoint) -> Checkpoint:
    """transformers would take plain weights for packed ones, or leave them at random."""
    config = checkpoint.config or {}
    plain = unquantised(config)
    if plain == config or checkpoint.has_stand_ins:
        return checkpoint
    tensors = checkpoint.left_out.tensors | checkpoint.tensors
    is_scale = Parameters(tensors).is_scale
    packed = (t for t in tensors.values() if is_quantised(t) and t.dtype.name != "int64")
    scales = (name for name in tensors if is_scale(name) and not name.endswith(".scales"))
    if any(tensor.ndim > 1 for tensor in packed) or any(scales):
        return checkpoint
    log.info("Left quantization_config out of the config: no weight is quantised.")
    return with_config(checkpoint, plain)


def _without_pruned_layers(
    checkpoint: Checkpoint, findings: Findings, missing: Missing
) -> Checkpoint | None:
    """If the user left out whole layers and nothing outside them, count the layers anew."""
    if not all(template.loops for template, _ in missing.values()):
        return None
    gone = Findings.of(findings.spec, checkpoint.left_out.tensors, quantised=False).numbers
    config = copy.deepcopy(checkpoint.config or {})
    for loop in dict.fromkeys(template.loops[0] for template, _ in missing.values()):
        kept, pruned = findings.numbers.get((loop, ()), set()), gone.get((loop, ()), set())
        if not kept or not pruned or len(kept) + len(pruned) != loop.count_:
            return None
        if max(kept) >= len(kept) or not _recount(
            config, loop, sorted({*range(loop.count_)} - pruned)
        ):
            raise LayoutError(
                f"Layers {some_names(sorted(pruned))} of {loop.name!r} in {checkpoint.url} are "
                f"left out, but the config counts {loop.count_}, and transformers would fill the "
                "gap with random values. Number the rest from 0 with --rename, or use --to "
                "safetensors."
            )
        if min(pruned) < len(kept):
            _require_stated_kinds(findings, loop, checkpoint.url)
        log.info("The config's %s is now %d, not %d.", loop.key, len(kept), loop.count_)
    return with_config(checkpoint, config)


def _require_stated_kinds(findings: Findings, loop: Loop, url: str) -> None:
    """transformers derives from a layer's number what the config does not list."""
    if undecided := findings.undecided(loop):
        raise LayoutError(
            f"Layers of {loop.name!r} in {url} get new numbers, but the config does not list which "
            f"are of the kind `{undecided[0]}`, so transformers would take them for others. Use a "
            f"config that transformers {TRANSFORMERS} saved."
        )
    stated = _level(dict(findings.spec.config), loop)
    slides = stated.get("sliding_window") and stated.get("use_sliding_window", True)
    if slides and not stated.get("layer_types"):
        log.warning(
            "Unchecked: layers get new numbers, and the config has no layer_types. If only some "
            "have a sliding window, as in Gemma, list them there, or others will get it."
        )


def _level(config: dict[str, Any], loop: Loop) -> dict[str, Any]:
    """Return the part of the config that counts the list."""
    for part in _path(loop)[:-1]:
        config = config.get(part) or config
    return config


def _path(loop: Loop) -> list[str]:
    return (loop.key or "").removeprefix("len(").removesuffix(")").split(".")


def _recount(config: dict[str, Any], loop: Loop, origins: list[int]) -> bool:
    """Restate the count and the lists of layers. `origins` has the old number of each new one."""
    config, key, count = _level(config, loop), _path(loop)[-1], loop.count_ or 0
    counter = "num_hidden_layers" if isinstance(config.get(key), list) else key
    if config.get(counter) == count:
        config[counter] = len(origins)
    elif counter == key:
        return False
    for other, entries in config.items():
        is_listing = isinstance(entries, list) or (isinstance(entries, str) and "pattern" in other)
        if not is_listing or len(entries) != count or "token" in other:
            continue
        kept = [entries[at] for at in origins]
        if entries == list(range(count)):
            config[other] = list(range(len(kept)))
        elif "layer" in other + key:
            config[other] = "".join(kept) if isinstance(entries, str) else kept
    return True


def _with_class(checkpoint: Checkpoint, entry: ModelType, findings: Findings) -> Checkpoint:
    """Make `architectures` and the labels agree with the head that the weights have."""
    config, declared = dict(checkpoint.config or {}), declared_class(checkpoint)
    found = findings.spec.architecture
    is_new = found != (declared if declared in entry.classes else next(iter(entry.classes)))
    is_new = is_new and knows_class(entry, declared)
    if is_new and not _loads_headless(findings, entry, declared):
        log.info("The weights are those of a %s, so the config now says so.", found)
        config["architectures"] = [found]
    counts = (
        findings.tensors[name].shape[template.labels]
        for template, names in findings.held.items()
        for name in names.values()
        if template.labels is not None and findings.tensors[name].ndim > template.labels
    )
    if (count := next(counts, None)) is not None and (is_new or config.get("id2label") is None):
        config = _with_labels(config, count)
    return with_config(checkpoint, config)


def _with_labels(config: dict[str, Any], count: int) -> dict[str, Any]:
    """Return a config that has so many labels. It keeps their names if it has as many."""
    stated = config.get("id2label")
    current = len(stated) if isinstance(stated, dict) else config.get("num_labels", _DEFAULT_LABELS)
    if count == current:
        return config
    log.info("The head has %s, so the config now says so.", counted(count, "label"))
    labels = [f"LABEL_{number}" for number in range(count)]
    return {key: value for key, value in config.items() if key not in LABEL_KEYS} | {
        "id2label": {str(number): label for number, label in enumerate(labels)},
        "label2id": {label: number for number, label in enumerate(labels)},
    }


def _loads_headless(findings: Findings, entry: ModelType, declared: str | None) -> bool:
    """As GPT-2 is published: the base model's names, for a class whose head is all tied."""
    found = entry.classes[findings.spec.architecture]
    if not found.strip or found.tensors or declared not in entry.classes:
        return False
    spec = spec_of_type(entry, declared, findings.spec.config)
    tied = {copy for copy, _, holds in spec.ties if holds}
    return all(t.name.startswith(found.strip) or t.name in tied for t in spec.memory)
