"""The one checker, which refuses tensors that would not load as the model of their config.

It looks at the source, and last of all at what is written, so that no option can get past it.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Container
from dataclasses import replace
from itertools import islice
from typing import Any

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.errors import LayoutError, some_names
from ray_reshard.core.packed import packed_of
from ray_reshard.core.parameter import Parameters, is_quantised, part_name
from ray_reshard.model.findings import (
    Findings,
    Missing,
    Numbers,
    base_of,
    findings_in,
    headless_class,
    is_unselected,
    kept_heads,
    knows_class,
    only_in_base,
    past_vocabulary,
)
from ray_reshard.model.naming import Match, declared_class, type_of
from ray_reshard.model.placing import Places, spec_of_family
from ray_reshard.model.structure import one_expert_each
from ray_reshard.model.templates import RULED_OUT, Loop, Template, filled
from ray_reshard.ops.config import is_described_as_quantised, is_of_diffusers
from ray_reshard.ops.vocabulary import without_padding

log = logging.getLogger(__name__)

_CHECK_CONFIG = "Check that the config is this model's"
_LOCAL_NUMBERS = (
    "If each rank's file numbers its own from 0, say so with 'spread' and 'local' in "
    "--source-layout."
)
_SIZE_KEY = re.compile(r"^(num|n)_|_(size|dim|heads|layers|experts|rank)$")
_FP8 = BY_NAME["float8_e4m3fn"]
_EMBEDDING = "embed_tokens.weight"
_FURTHER_TOKENS = re.compile(r"nextn|mtp")


def require_whole(
    checkpoint: Checkpoint,
    match: Match,
    findings: Findings,
    *,
    warn: bool = True,
    may_lack: bool = False,
) -> None:
    """Refuse all but a whole model, or the part of one that the user selected."""
    spec, url = match.spec, checkpoint.url
    entry = spec.entries[0] if spec.entries else None
    _require_counts_and_shapes(findings, url)
    if ruled_out := dict(findings.ruled_out()):
        when = next(iter(ruled_out.values()))
        cause = "lacks with this config" if when == RULED_OUT else f"has only if `{when}`"
        raise LayoutError(
            f"{url} has {some_names(ruled_out)}, which {spec.architecture} {cause}, and would "
            f"ignore. {_CHECK_CONFIG}."
        )
    in_base = findings_in(base_of(checkpoint) if entry else None, spec)
    _require_shapes_of(in_base, findings, url)
    missing = findings.missing() | only_in_base(findings, in_base)
    extra = [name for name in findings.unknown + findings.foreign if name not in in_base.tensors]
    heads = kept_heads(findings, extra, entry)
    if unknown := [name for name in extra if name not in heads]:
        raise _unknown(unknown, spec.architecture, url, missing)
    if may_lack or (heads and entry and headless_class(entry, spec, missing)):
        missing = {}
    was_unselected = is_unselected(checkpoint, match)
    if lacking := {name: at for name, at in missing.items() if not was_unselected(name)}:
        raise _lacking(findings, lacking, url)
    _require_loadable_quantisation(checkpoint, findings.packed)
    if warn:
        _warn(checkpoint, findings, extra, missing, has_base=bool(in_base.tensors))


def require_plausible(checkpoint: Checkpoint, *, warn: bool = True) -> None:
    """Check what can be checked of a model that no spec describes."""
    _require_usual_sizes(checkpoint)
    _require_loadable_quantisation(checkpoint, ())
    if warn:
        log.warning(
            "Unchecked: %s, so nothing shows that these weights are whole, or named as it loads "
            "them. Give --config DIR with the base model's config and weights.",
            why_undescribed(checkpoint),
        )


def fitted(found: Places, *, keeps_unknown: bool = False, staged: bool = False) -> Checkpoint:
    """Refuse tensors that a family could not cut, and return them without a trainer's padding.

    Single weights may be missing, but no layer or expert. With `staged`, the lack of a weight
    before or after the layers is a warning.
    """
    checkpoint, url = found.checkpoint, found.checkpoint.url
    findings, missing = findings_by_family(found)
    _require_one_head_size(found)
    padded, size = past_vocabulary(findings)
    _require_counts_and_shapes(findings, url, but=padded)
    if found.unknown and not keeps_unknown:
        raise LayoutError(
            f"Tensor {some_names(found.unknown)} of {url} is unknown to {found.model.name}, so how "
            "to treat it would be a guess. Give it its name with --rename, or describe it in a "
            "--model or --layout file. --to safetensors and --fsdp need no family. Only if the "
            "model does not need it, leave it out with --exclude."
        )
    if not found.unknown and (lacking := _of_absent_modules(findings, missing)):
        raise _lacking(findings, lacking, url)
    if staged and (ends := [name for name, (template, _) in missing.items() if not template.loops]):
        log.warning("Unchecked: %s has no %s, which its model would need.", url, some_names(ends))
    axes: dict[str, int] = {}
    for (slot, leaf, shape), names in found.alike.items() if padded else ():
        if slot.vocabulary and slot.cut is not None and not leaf and shape[slot.cut] > size:
            axes |= dict.fromkeys(names, slot.cut)
    return without_padding(checkpoint, axes, size) if axes else checkpoint


def findings_by_family(found: Places) -> tuple[Findings, Missing]:
    """Hold placed tensors against their family. What the user left out is not missing."""
    model, checkpoint = found.model, found.checkpoint
    wrapper, is_bare = found.spelling()
    left_out = replace(checkpoint, tensors=checkpoint.left_out.tensors)
    held, gone = (each.weights(is_bare=is_bare) for each in (found, Places.of(model, left_out)))
    spec = spec_of_family(model, one_expert_each((*held, *gone)), is_bare=is_bare)
    findings = Findings.of(spec, held, quantised=False)
    findings = replace(findings, left_out=Findings.of(spec, gone, quantised=False))
    was_unselected = is_unselected(checkpoint, Match(spec, "", False, frozenset(), removed=wrapper))
    absent = findings.missing().items()
    return findings, {n: at for n, at in absent if n not in gone and not was_unselected(n)}


def _of_absent_modules(findings: Findings, missing: Missing) -> Missing:
    """Return those that belong to a layer or an expert of which nothing is there."""

    def is_absent(template: Template, numbers: Numbers) -> bool:
        for depth, loop in enumerate(template.loops):
            both = (each.numbers for each in (findings, findings.left_out) if each)
            seen = {number for each in both for number in each.get((loop, numbers[:depth]), ())}
            if loop.count_ is not None and numbers[depth] not in seen and (seen or not depth):
                return True
        return False

    return {name: at for name, at in missing.items() if is_absent(*at)}


def require_counted_experts(found: Places) -> None:
    """Refuse experts that are not those of the config, whatever else the checkpoint has."""
    findings, _ = findings_by_family(found)
    for (loop, outer), seen in findings.numbers.items():
        if outer and loop.count_ is not None and (len(seen), max(seen) + 1) != (loop.count_,) * 2:
            raise _miscounted(loop, outer, seen, found.checkpoint.url)


def require_scales(checkpoint: Checkpoint) -> None:
    """Refuse codes whose scales the user's patterns have left out, whatever the target."""
    if not (gone := checkpoint.left_out.tensors):
        return
    kept = checkpoint.tensors
    for weight, parts in Parameters(gone | kept).quantised.items():
        has_codes = any(name in kept and is_quantised(kept[name]) for name in (weight, *parts))
        # bitsandbytes may keep its codes in floats.
        has_codes |= weight in kept and f"{weight}.absmax" in parts
        if has_codes and (lost := [name for name in parts if name in gone and name not in kept]):
            raise LayoutError(
                f"{some_names(lost)} of {checkpoint.url} is left out, and without it the "
                f"quantised {weight!r} has no meaning. Select each weight together with its "
                "scales, as '*.weight*' does, and add --dequantize to get plain weights."
            )


def _require_loadable_quantisation(checkpoint: Checkpoint, parts: Collection[str]) -> None:
    url, tensors = checkpoint.url, checkpoint.tensors
    is_stated = is_described_as_quantised(checkpoint)
    if (parts or checkpoint.has_stand_ins) and checkpoint.config is not None and not is_stated:
        raise LayoutError(
            f"{url} has quantised weights{f', as {min(parts)!r} shows' if parts else ''}, but the "
            "config has no quantization_config, without which a loader ignores their scales. Give "
            "the quantised model's own --config, or add --dequantize."
        )
    for name, tensor in tensors.items() if checkpoint.has_stand_ins else ():
        packed = packed_of(tensor, checkpoint.sources) if tensor.ndim == 3 else None
        if packed and len(packed.shape) != 3:
            raise LayoutError(
                f"Tensor {name!r} would be a stack of the packed experts of {url}, which no "
                "model loads in that form. Add --dequantize, or keep the names of the files."
            )
    if not is_stated:
        return
    for name, tensor in tensors.items():
        if tensor.dtype is not _FP8 or not name.endswith("weight") or tensor.ndim < 2:
            continue
        if any(
            part_name(name, leaf) in tensors
            for leaf in ("weight_scale_inv", "weight_scale", "scale")
        ):
            continue
        module = name.removesuffix("weight")
        if not any(other.startswith(module) and "scale" in other for other in tensors):
            raise LayoutError(
                f"Tensor {name!r} of {url} is fp8, and the scales that its config calls for are "
                "missing. Check that the source is complete."
            )


def refuse_placeholders(checkpoint: Checkpoint) -> None:
    empty = [name for name, tensor in checkpoint.tensors.items() if tensor.shape == (0,)]
    if any(name.endswith("weight") for name in empty):
        raise LayoutError(
            f"Tensor {some_names(empty)} of {checkpoint.url} has shape [0]: ZeRO-3 leaves such "
            "placeholders where a model is saved without gathering it. Convert DeepSpeed's own "
            "checkpoint, or save with stage3_gather_16bit_weights_on_model_save."
        )


def of_another_model(checkpoint: Checkpoint) -> LayoutError:
    return LayoutError(
        f"No tensor of {checkpoint.url}, which has {some_names(checkpoint.tensors)}, is one of a "
        f"{(checkpoint.config or {}).get('model_type')!r} model. {_CHECK_CONFIG}, or give the "
        "tensors their names with --rename. --to safetensors writes any names."
    )


def why_undescribed(checkpoint: Checkpoint) -> str:
    kind, entry = (checkpoint.config or {}).get("model_type"), type_of(checkpoint)
    if checkpoint.config is None:
        return f"{checkpoint.url} has no config.json, which transformers needs"
    if is_of_diffusers(checkpoint.config):
        return "the classes of diffusers are in no table"
    if kind is None:
        return "no config names the model's type"
    if entry is None:
        return f"the table of transformers' types lacks {kind!r}"
    return f"the names are not those of transformers' own {kind!r} in memory"


def _require_counts_and_shapes(findings: Findings, url: str, but: Container[str] = ()) -> None:
    for loop, outer, seen in findings.miscounted():
        raise _miscounted(loop, outer, seen, url)
    for name, template in findings.misshapen():
        if name not in but:
            raise LayoutError(
                f"Tensor {name!r} of {url} has shape {list(findings.tensors[name].shape)}, but "
                f"the config and {findings.spec.architecture} call for [{_lengths(template)}]. "
                f"{_CHECK_CONFIG}, and that the source is whole tensors and not one rank's shards."
            )


def _require_shapes_of(base: Findings, findings: Findings, url: str) -> None:
    for template, names in base.held.items():
        is_free = template.vocabulary is not None or template.labels is not None
        for numbers, name in names.items() if not (is_free or template.either_way) else ():
            own = findings.held.get(template, {}).get(numbers)
            if own is None or own in findings.packed or name in base.packed:
                continue
            if (shape := findings.tensors[own].shape) != base.tensors[name].shape:
                raise LayoutError(
                    f"Tensor {own!r} of {url} has shape {list(shape)}, but in --config it has "
                    f"{list(base.tensors[name].shape)}. Check that the config is this model's."
                )


def _require_one_head_size(found: Places) -> None:
    """Where a config gives no head size, shapes do not show that its head counts are wrong."""
    first: defaultdict[int, dict[str, tuple[float, str]]] = defaultdict(dict)
    for (slot, leaf, shape), (name, *_) in found.alike.items():
        if leaf or slot.cut is None or len(shape) != len(slot.shape or ()):
            continue
        share, *others = slot.shares
        if share.heads and share.size is None and not others:
            (count, _, unit), block = share.formula.partition(" * "), found.places[name].block
            size, other = first[id(block.slots)].setdefault(
                unit, (shape[slot.cut] / share.heads, name)
            )
            if size * share.heads != shape[slot.cut]:
                raise LayoutError(
                    f"Tensor {name!r} of {found.checkpoint.url} has shape {list(shape)}, which "
                    f"is not {share.heads} heads of {size:g} as in {other!r}. Check "
                    f"{block.scope.lacking(count)} in the config."
                )


def _unknown(names: Collection[str], architecture: str, url: str, missing: Missing) -> LayoutError:
    """Where something is missing too, the unknown tensor is probably that, and must not go."""
    instead = f", and {some_names(missing)} is missing" if missing else ""
    drop = "" if missing else " Only if the model does not need it, leave it out with --exclude."
    return LayoutError(
        f"Tensor {some_names(names)} of {url} is unknown to {architecture}, which would ignore "
        f"it{instead}. {_CHECK_CONFIG}. If it is, give the tensor its name with --rename. "
        f"--to safetensors writes any names.{drop}"
    )


def _miscounted(loop: Loop, outer: Numbers, seen: Collection[int], url: str) -> LayoutError:
    name = filled(loop.name, outer)
    return LayoutError(
        f"The config counts {loop.count_} {'experts' if 'expert' in name else 'layers'}, but {url} "
        f"has {len(seen)} in {name!r}: {some_names(sorted(seen), most=8) or 'none'}. "
        f"{_CHECK_CONFIG}. {_LOCAL_NUMBERS}"
    )


def _lacking(findings: Findings, missing: Missing, url: str) -> LayoutError:
    for template, numbers in islice(missing.values(), 1):
        for depth, loop in enumerate(template.loops):
            seen = findings.numbers.get((loop, numbers[:depth]), set())
            if seen and numbers[depth] not in seen and loop.count_:
                counts = _miscounted(loop, numbers, seen, url)
                return LayoutError(f"Tensor {some_names(missing)} is missing. {counts}")
    copies = {copy for copy, _, _ in findings.spec.ties_in_files}
    untied = ", and the config does not tie it" if missing.keys() <= copies else ""
    return LayoutError(
        f"Tensor {some_names(missing)} is missing from {url}{untied}: "
        f"{findings.spec.architecture} calls for it with this config, and would start it from "
        f"random values. {_CHECK_CONFIG}, and that the source is complete. To write a part of a "
        "model, name what it lacks with --exclude."
    )


def _warn(
    checkpoint: Checkpoint,
    findings: Findings,
    extra: list[str],
    missing: Missing,
    *,
    has_base: bool,
) -> None:
    """Say where a model that is written falls short of loading whole."""
    declared, entries = declared_class(checkpoint), findings.spec.entries
    if extra and entries and not knows_class(entries[0], declared):
        log.warning("Unchecked: %s, as the table lacks the class %r.", some_names(extra), declared)
    elif extra:
        log.warning(
            "Kept %s, which transformers does not load with this config. A reward model's head "
            "is loaded once --rename gives it a classifier's name, such as `score`.",
            some_names(extra),
        )
    if missing:
        log.warning(
            "The result is a part of a model: transformers would start %s from random values.",
            some_names(missing),
        )
    for prefix, kind in findings.spec.unchecked.items() if not has_base else ():
        log.warning("Unchecked: %s*, as the table of model types lacks %r.", prefix, kind)
    lists = (loop for loop, outer in findings.numbers if not (outer or has_base))
    for loop in (loop for loop in lists if loop.key and loop.count_ is None):
        log.warning(
            "Unchecked: the length of %r, as the config lacks %s. Give --config DIR with the base "
            "model's weights, to compare with those.",
            *(loop.name, loop.key),
        )
    for reason in filter(None, (entry.inexpressible for entry in findings.spec.entries)):
        log.warning("The weights keep their names in memory. As to save_pretrained, %s.", reason)


def _lengths(template: Template) -> str:
    return ", ".join(" or ".join(map(str, axis)) or "any" for axis in template.shape or ())


def _require_usual_sizes(checkpoint: Checkpoint) -> None:
    """Refuse another model's config, where the language model has transformers' usual names."""
    config, tensors = _text_config(checkpoint.config or {}), checkpoint.tensors
    names = [name for name in tensors if f".{name}".endswith(f".{_EMBEDDING}")]
    if len(names) != 1 or tensors[names[0]].ndim != 2 or "quantization_config" in config:
        return
    base, (rows, columns) = names[0].removesuffix(_EMBEDDING), tensors[names[0]].shape
    # Some families add rows to the embedding, or layers that predict further tokens.
    if rows < _size(config, "vocab_size"):
        raise _contradiction(checkpoint, config, "vocab_size", f"{names[0]!r} has {rows} rows")
    norm = tensors.get(f"{base}norm.weight")
    if norm and norm.shape == (columns,) and _size(config, "hidden_size") not in (0, columns):
        raise _contradiction(checkpoint, config, "hidden_size", f"{names[0]!r} is {columns} wide")
    matches = map(re.compile(rf"{re.escape(base)}layers\.(\d+)\.").match, tensors)
    layers = len({match[1] for match in matches if match})
    complete = not any(".layers." in name for name in checkpoint.left_out.tensors)
    stated = _size(config, "num_hidden_layers")
    may_add = any(map(_FURTHER_TOKENS.search, [*config, *(checkpoint.config or {})]))
    if norm and ((complete and 0 < layers < stated) or (0 < stated < layers and not may_add)):
        raise _contradiction(checkpoint, config, "num_hidden_layers", f"there are {layers} layers")


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    text = config.get("text_config")
    quantisation = {key: config[key] for key in config.keys() & {"quantization_config"}}
    return text | quantisation if isinstance(text, dict) else config


def _size(config: dict[str, Any], key: str) -> int:
    size = config.get(key)
    return size if type(size) is int else 0


def _contradiction(
    checkpoint: Checkpoint, config: dict[str, Any], key: str, found: str
) -> LayoutError:
    return LayoutError(
        f"The config has {key} {config[key]}, but in {checkpoint.url} {found}. Check that the "
        "config is this model's, and that the source is whole tensors and not one rank's shards."
    )


def require_numbers(checkpoint: Checkpoint, config: object = None, path: str = "") -> None:
    """Refuse a size in quotes, which transformers refuses too, and which would count as absent."""
    config = config if path else checkpoint.config
    for key, value in config.items() if isinstance(config, dict) else ():
        if key.endswith("_config"):
            require_numbers(checkpoint, value, f"{path}{key}.")
        elif isinstance(value, str) and value.strip().isdecimal() and _SIZE_KEY.search(key):
            raise LayoutError(
                f"In the config of {checkpoint.url}, {path}{key} is the string {value!r}, and must "
                "be a number. Remove the quotes."
            )
