"""The parts of a model: one taken alone, a text model put back, and a head exchanged."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ray_reshard.containers.merge import adopt
from ray_reshard.core.checkpoint import Checkpoint, LeftOut
from ray_reshard.core.documents import load_own_yaml
from ray_reshard.core.errors import LayoutError, UnsupportedError, UsageError, some_names
from ray_reshard.core.omissions import leave_out, leave_out_routinely
from ray_reshard.core.parameter import Parameters
from ray_reshard.model.bind import Weights
from ray_reshard.model.formulas import Values
from ray_reshard.model.naming import Match, recognise, type_of, with_memory_names
from ray_reshard.model.saving import as_saved
from ray_reshard.model.spec import class_like, spec_of_type
from ray_reshard.model.table import LABEL_KEYS, TIE, Submodel, find_type
from ray_reshard.ops.changes import renamed, without
from ray_reshard.ops.config import is_described_as_quantised, unquantised, with_config
from ray_reshard.sharding.scales import quantization_settings

_ROPE = ("rope_parameters", "rope_scaling")
_SHARED = ("dtype", "torch_dtype", "quantization_config", "transformers_version")
_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")
_HEAD = "lm_head."
_UNQUANTISED_MODULES = {
    "compressed-tensors": "ignore",
    **dict.fromkeys(("fp8", "awq", "mxfp4"), "modules_to_not_convert"),
}
"""For each method of quantisation, the key that lists the modules which it leaves alone."""


def part_alone(checkpoint: Checkpoint, name: str) -> Checkpoint:
    """Return a part under the names of its own `state_dict()`, with its own config."""
    key, part = _part(checkpoint, name, f"--part {name}")
    alone = _with_config_of(checkpoint, key, part)
    entry, whole, own = type_of(alone), recognise(checkpoint), recognise(alone)
    if entry is None and name == "text":
        kind = (alone.config or {}).get("model_type")
        raise UsageError(f"--part text: {kind!r} is no causal model type of transformers.")
    (prefix, seen), *_ = part.prefixes.items()
    if whole is None or not _has_prefix(whole, prefix):
        if own is None:
            raise LayoutError(f"{checkpoint.url} has no tensor of the part {name!r}, {prefix}*.")
        return alone
    checkpoint = _in_memory(checkpoint, whole)
    start = _base_prefix(alone) if name == "text" and not seen.endswith("CausalLM") else ""
    kept = {n: start + n.removeprefix(prefix) for n in checkpoint.tensors if n.startswith(prefix)}
    kept |= {n: n for n in checkpoint.tensors if name == "text" and n.startswith(_HEAD)}
    others = [n for n in checkpoint.tensors if n not in kept]
    leave_out_routinely(others, f"they are not of the part {name!r}", kind="the other parts")
    checkpoint = renamed(without(checkpoint, set(others)), lambda old: kept.get(old, old))
    processors = [file for file in alone.side_files if name == "text" and "processor" in file]
    leave_out(processors, "a text model has no processor")
    files = {file: data for file, data in alone.side_files.items() if file not in processors}
    checkpoint = replace(checkpoint, config=alone.config, side_files=files, left_out=LeftOut())
    settings = quantization_settings(alone.config)
    listed = _UNQUANTISED_MODULES.get(str(settings.get("quant_method")))
    if not (listed and isinstance(settings.get(listed), list)):
        return checkpoint
    # The modules that stay plain are listed under their names in the composite model.
    entries, moved = dict.fromkeys(map(str, settings[listed])), []
    for module in entries:
        if (stored := whole.spec.to_memory(f"{module}.weight")).startswith(prefix):
            moved.append(new := start + stored.removeprefix(prefix).removesuffix(".weight"))
            moved += [all_inside(new)] * (all_inside(module) in entries)
    settings = settings | {listed: list(dict.fromkeys([*settings[listed], *moved, "lm_head"]))}
    return with_config(
        checkpoint, unquantised(alone.config or {}) | {"quantization_config": settings}
    )


def all_inside(module: str) -> str:
    """Return the entry of compressed-tensors' `ignore` for all modules inside one."""
    return rf"re:{re.escape(module)}\."


def put_into(checkpoint: Checkpoint, base: Checkpoint) -> Checkpoint:
    """Return the base with the checkpoint in place of its text model, under names in memory."""
    key, part = _part(base, "text", "--into")
    whole, base_text = recognise(base), _with_config_of(base, key, part).config or {}
    if (checkpoint.config or {}).get("model_type") in (None, (base.config or {})["model_type"]):
        checkpoint = with_config(checkpoint, base_text)
    own, text = recognise(checkpoint), checkpoint.config or {}
    if whole is None or own is None or own.rivals or text["model_type"] != base_text["model_type"]:
        raise LayoutError(
            f"--into needs the weights of a composite model in {base.url}, and one text model of "
            f"its type, {base_text['model_type']!r}, in {checkpoint.url}."
        )
    (prefix, seen), *_ = part.prefixes.items()
    start = "" if seen.endswith("CausalLM") else _base_prefix(checkpoint)
    # A text model may have been trained without its head, and so lack the prefix beside that.
    bare = own.spec.entries[0].classes[own.spec.architecture].strip

    def place(name: str) -> str:
        return prefix + name.removeprefix(start) if name.startswith(start) else name

    checkpoint = renamed(renamed(_in_memory(checkpoint, own), bare.__add__), place)
    base = _in_memory(base, whole)
    replaced = {name for name in base.tensors if name.startswith((prefix, _HEAD))}
    tensors = adopt(checkpoint, without(base, replaced)) | checkpoint.tensors
    config = dict(base.config or {})
    trained = {k: v for k, v in text.items() if k in base_text and v != base_text[k]}
    for rope in trained.keys() & _ROPE:
        stated = config.get(key, config).get(rope) or {}
        trained[rope] = {k: v for k, v in stated.items() if "mrope" in k} | (trained[rope] or {})
    trained = unquantised({k: v for k, v in trained.items() if k != "architectures"})
    config |= {key: config[key] | trained} if key in config else trained
    config |= {k: trained[k] for k in (TIE, *_SHARED) if k in trained}
    if is_described_as_quantised(checkpoint) or Parameters(tensors).quantised:
        others = without(base, replaced)
        config = unquantised(config) | _quantisation_of_both(checkpoint, others, whole, place)
    return with_config(replace(checkpoint, tensors=tensors, left_out=LeftOut()), config)


def part_prefixes(checkpoint: Checkpoint) -> dict[str, tuple[str, str]]:
    """Return for each part how its live names begin: in the whole, and as a model of its own."""
    entry, found = type_of(checkpoint), {}
    for key, part in entry.parts.items() if entry else ():
        (prefix, seen), *_ = part.prefixes.items()
        name = key.removesuffix("_config")
        gets_head = name == "text" and not seen.endswith("CausalLM")
        alone = _with_config_of(replace(checkpoint, sources=[]), key, part)
        found[name] = prefix, _base_prefix(alone) if gets_head else ""
    return found


def as_class(weights: Weights, architecture: str) -> Weights:
    """Return what another class of the model's type takes over from it. Its new head is missing."""
    checkpoint, spec = weights.checkpoint, weights.spec
    entry, config = spec.entries[0], checkpoint.config or {}
    old, new = entry.classes[spec.architecture], entry.classes[architecture]
    wanted = spec_of_type(entry, architecture, config)
    kinds = entry.classes.values()
    heads = {at + leaf for kind in kinds for at, leaves in kind.tensors.items() for leaf in leaves}
    names, unused = {}, []
    for name, own in weights.file_names.items():
        live = spec.to_memory(own)
        moved = new.add + (old.strip + live.removeprefix(old.add)).removeprefix(new.strip)
        if forms := [form for form in (moved, live) if wanted.unconverted.find(form).rest is None]:
            names[name] = wanted.to_files(forms[0])
        elif weights.template(name) or own in heads:
            unused.append(name)
    leave_out(unused, f"a {architecture} has no such weights")
    checkpoint = renamed(without(checkpoint, set(unused)), lambda name: names.get(name, name))
    config = {key: value for key, value in config.items() if key not in LABEL_KEYS}
    return weights.bound_anew(with_config(checkpoint, config | {"architectures": [architecture]}))


def _quantisation_of_both(
    text: Checkpoint, others: Checkpoint, whole: Match, place: Callable[[str], str]
) -> dict[str, Any]:
    """Return the text model's settings, with the base's other modules among those that stay."""
    settings = quantization_settings(text.config)
    key = _UNQUANTISED_MODULES.get(str(settings.get("quant_method")))
    is_quantised = text.has_stand_ins or text.parameters.quantised
    if key is None or others.parameters.quantised or not is_quantised:
        raise UnsupportedError(
            f"No quantization_config would be true of both {text.url} and the other parts of "
            f"{others.url}. Put plain weights together, with --dequantize, and add --quantize."
        )
    live = [name for name, tensor in others.tensors.items() if tensor.ndim == 2]
    names = [*map(place, settings.get(key) or ()), *live, *map(whole.spec.to_files, live)]
    kept = list(dict.fromkeys(name.removesuffix(".weight") for name in names))
    return {"quantization_config": settings | {key: kept}}


def _part(checkpoint: Checkpoint, name: str, option: str) -> tuple[str, Submodel]:
    entry = type_of(checkpoint)
    parts = {key.removesuffix("_config"): key for key in entry.parts} if entry else {}
    if entry is None or name not in parts:
        kind = (checkpoint.config or {}).get("model_type")
        has = f"has the parts {some_names(parts)}" if parts else "has no known parts"
        raise UsageError(
            f"{option} needs the config of a composite model with the part {name!r}, but the "
            f"model_type of {checkpoint.url}, {kind!r}, {has}."
        )
    return parts[name], entry.parts[parts[name]]


def _with_config_of(checkpoint: Checkpoint, key: str, part: Submodel) -> Checkpoint:
    outer = checkpoint.config or {}
    # Older configs keep the text model's keys at the top.
    flat = {k: v for k, v in outer.items() if not (k.endswith("_config") or k == "model_type")}
    inner: dict[str, Any] = dict(outer[key] if isinstance(outer.get(key), dict) else flat)
    kind = str(inner.get("model_type") or part.type)
    if alone := _text_models().get(kind, {}):
        inner |= {rope: _without_sections(inner[rope]) for rope in _ROPE if inner.get(rope)}
    stated = {*inner, *(name for rope in _ROPE for name in inner.get(rope) or ())}
    inner |= {k: v for k, v in alone.get("unstated", {}).items() if k not in stated}
    size = Values(inner, {}).size
    inner |= {k: size(formula) for k, formula in alone.get("derived", {}).items() if size(formula)}
    inner |= {k: outer[k] for k in _SHARED if outer.get(k) is not None}
    inner |= alone.get("becomes", {"model_type": kind})
    inner.pop("architectures", None)
    if key == "text_config":
        inner |= {k: outer[k] for k in _TOKENS if inner.get(k) is None and k in outer}
        match = recognise(checkpoint)
        tied = [holds for copy, _, holds in match.spec.ties if _HEAD in copy] if match else []
        if tied:
            has_head = any(_HEAD in name for name in checkpoint.tensors)
            inner[TIE] = not has_head if tied[0] is None else tied[0]
    if entry := find_type(inner["model_type"]):
        name = class_like(entry, "ForCausalLM")
        inner["architectures"] = [name]
    return with_config(checkpoint, inner)


@cache
def _text_models() -> dict[str, dict[str, dict[str, Any]]]:
    return dict(load_own_yaml(Path(__file__).with_name("text_models.yaml")))


def _without_sections(rope: dict[str, Any]) -> dict[str, Any]:
    plain = {key: value for key, value in rope.items() if "mrope" not in key}
    return {key: "default" if value == "mrope" else value for key, value in plain.items()}


def _has_prefix(match: Match, prefix: str) -> bool:
    in_memory = str if match.in_memory else match.spec.to_memory
    return any(in_memory(n.removeprefix(match.wrapper)).startswith(prefix) for n in match.known)


def _base_prefix(checkpoint: Checkpoint) -> str:
    entry = type_of(checkpoint)
    return max((kind.strip for kind in entry.classes.values()), default="") if entry else ""


def _in_memory(checkpoint: Checkpoint, match: Match) -> Checkpoint:
    """Quantised experts stay apart, since not every scheme can be packed."""
    packs = not is_described_as_quantised(checkpoint)
    return with_memory_names(as_saved(checkpoint, match), match.spec, packs_experts=packs)


def refuse_text_alone(checkpoint: Checkpoint, whole: Match | None) -> None:
    entry = type_of(checkpoint)
    if entry is None or entry.text is None:
        return
    part = entry.parts[entry.text]
    if whole and any(_has_prefix(whole, prefix) for prefix in part.prefixes):
        return
    own = recognise(_with_config_of(replace(checkpoint, sources=[]), entry.text, part))
    if own and len(own.known) > len(whole.known if whole else ()):
        raise LayoutError(
            f"{checkpoint.url} holds only a text model, but the config is that of a "
            f"{next(iter(entry.classes))}, whose other parts are missing. Write it alone with "
            "--part text, or put it back with --into BASE in place of --config."
        )
