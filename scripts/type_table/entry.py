"""One type's entry, from what its configs gave."""

import json
import re

from torch import nn
from transformers import PreTrainedModel

from ray_reshard.model.formulas import keys_of
from ray_reshard.model.table import Architecture, ModelType, Submodel, TiedPair
from scripts.type_table import conditions
from scripts.type_table.architectures import other_classes
from scripts.type_table.conversions import Conversions, InexpressibleError, loading
from scripts.type_table.observing import observe
from scripts.type_table.patterns import Patterns
from scripts.type_table.probing import probe
from tests.support.tiny_models import MAIN_CLASSES, default_values, tiny_config


class _Encoder:
    """Writes each formula once, and refers to it by its place."""

    def __init__(self, read_as_null):
        self.sizes, self.conditions = [], []
        self._read_as_null = read_as_null

    def size(self, formulas):
        # A key that is usually null overrides what is otherwise derived, so it comes first.
        ordered = sorted(formulas, key=lambda text: not self._read_as_null & {*keys_of(text)})
        return _place(self.sizes, ordered)

    def __call__(self, tensors):
        modules = {}
        for pattern, axes, condition in tensors:
            text = "*" if axes is None else " ".join(str(self.size(f)) if f else "_" for f in axes)
            if condition is not None:
                text += f" if {_place(self.conditions, condition)}"
            outer, _, _ = pattern.rpartition(".")[0].rpartition(".")
            module = f"{outer}." if outer else ""
            modules.setdefault(module, {})[pattern.removeprefix(module)] = text
        return modules


def with_overrides(sizes):
    """Where a key such as head_dim was seen to replace a formula, it may wherever that stands."""
    replaced = {}
    for stated, *others in sizes:
        for key in keys_of(stated):
            before, _, after = stated.partition(key)
            for other in others:
                if other.startswith(before) and other.endswith(after) and key not in keys_of(other):
                    derived = other[len(before) : len(other) - len(after)]
                    replaced[derived[1:-1] if derived.startswith("(") else derived] = key
    pairs = [(old, key) for old, key in replaced.items() if " // " in old]

    def stated_forms(formula):
        forms = (formula.replace(f"({old})", key) if formula != old else key for old, key in pairs)
        return [form for form in forms if form != formula]

    return [size if len(size) > 1 else [*stated_forms(size[0]), *size] for size in sizes]


def _place(items, item):
    if item not in items:
        items.append(item)
    return items.index(item)


def make_entry(model_type):
    """Return None if transformers cannot build the type here."""
    name = MAIN_CLASSES[model_type]
    try:
        base = observe(model_type, tiny_config(model_type).to_dict(), name)
    except Exception:
        return None
    if base is None:
        return None
    full_size = observe(model_type, default_values(model_type), name)
    observations = [base, *probe(base), *filter(None, [full_size])]
    patterns = Patterns(observations)
    tied = list(patterns.ties())
    ties = [TiedPair(copy, *tie) for copy, tie in tied if tie]
    tensors = [
        (pattern, axes, _shared(pattern, condition) if (pattern, None) in tied else condition)
        for pattern, axes, condition in patterns.tensors()
    ]
    encode = _Encoder({key for key in base.trace.read if base.values.get(key) is None})
    encoded = encode(tensors)
    saving = _saving(patterns, {pattern: axes for pattern, axes, _ in tensors}, encode)
    known = [pattern for pattern, _, _ in tensors]
    others = dict(other_classes(base, patterns, known, ties, saving.get("renames", {}), encode))
    lists = patterns.lists()
    formulas = [
        *(formula for choices in encode.sizes for formula in choices),
        *(formula for pair in lists.values() for formula in pair),
        *encode.conditions,
        *(tie.when for tie in [*ties, *(t for o in others.values() for t in o.ties or ())]),
    ]
    keys = {key for formula in formulas if formula for key in keys_of(formula)}
    conditions.forget()
    return ModelType(
        {name: Architecture(), **others},
        encoded,
        with_overrides(encode.sizes),
        encode.conditions,
        lists,
        ties,
        **saving,
        **loading(base.model),
        not_linear=_not_linear(patterns),
        **_declared(observations),
        **_parts(observations),
        **_keys(sorted(keys), observations, model_type),
    )


def _shared(pattern, condition):
    """A module that layers share is stored in any of them, but whole. Its lists differ by layer."""
    is_listed = re.search(r"\.\d", pattern)
    return conditions.UNKNOWN + ("" if is_listed else (condition or "").lstrip(conditions.UNKNOWN))


def _saving(patterns, shapes, encode):
    conversions = Conversions(patterns)

    def encoded(value):
        if isinstance(value, tuple):
            pattern, axis, divisor = value
            if not (shapes[pattern] and shapes[pattern][axis]):
                raise InexpressibleError(f"no formula gives the shape of {pattern}")
            return [encode.size(shapes[pattern][axis]), divisor]
        return list(map(encoded, value)) if isinstance(value, list) else value

    try:
        for seen in patterns.observations:
            conversions.add(seen)
        ops = [{key: encoded(value) for key, value in op.items()} for op in conversions.ops]
        return {
            "ops": ops,
            "renames": conversions.renames(),
            "either_way": conversions.either_way,
            "missaved": conversions.missaved,
        }
    except InexpressibleError as error:
        return {"inexpressible": str(error)}


def _not_linear(patterns):
    return sorted(
        {
            patterns.of(f"{name}.weight")[0]
            for seen in patterns.observations
            for name, module in seen.model.named_modules(remove_duplicate=False)
            if len(seen.shapes.get(f"{name}.weight", ())) == 2 and not isinstance(module, nn.Linear)
        }
    )


def _declared(observations):
    """What only some configs have passed over, in their own layers, may be so in any."""
    fields = {
        "float32": "_keep_in_fp32_modules_strict",
        "float32_beside_float16": "_keep_in_fp32_modules",
        "ignored": "_keys_to_ignore_on_load_unexpected",
        "optional": "_keys_to_ignore_on_load_missing",
        "unsaved": "_keys_to_ignore_on_save",
    }
    model = observations[0].model
    declared = {field: set(getattr(model, name, None) or ()) for field, name in fields.items()}
    ignored = {
        text for seen in observations for text in getattr(seen.model, fields["ignored"]) or ()
    }
    further = ignored - declared["ignored"]
    declared["ignored"] |= {re.sub(r"(?<=\.)\d+(?=\\?\.\w)", r"\\d+", text) for text in further}
    return {field: sorted(texts) for field, texts in declared.items()}


def _parts(observations):
    parts = {}
    for seen in observations:
        inside = []
        for prefix, module in seen.model.named_modules():
            path = isinstance(module, PreTrainedModel) and module.config.__dict__.get("_traced_at")
            if path and not prefix.startswith(tuple(inside)) and not re.search(r"\.\d", prefix):
                inside.append(f"{prefix}.")
                part = parts.setdefault(path[:-1], Submodel(module.config.model_type, {}))
                part.prefixes[f"{prefix}."] = type(module).__name__
    return {"parts": parts, "text": "text_config" if "text_config" in parts else None}


def _keys(keys, observations, model_type):
    """Only switches have defaults: a number that an old config lacks may go by another name."""
    base, defaults, aliases, words = observations[0], {}, {}, {}
    for key in keys:
        *outer, last = key.split(".")
        config, stated = base.model.config, default_values(model_type)
        for part in outer:
            config, stated = getattr(config, part, None), (stated or {}).get(part)
        values = [seen.values.get(key) for seen in observations]
        if config is None or all(value is None for value in values):
            continue
        field = config.__dataclass_fields__.get(last)
        value = (stated or {}).get(last)
        derived = any(key in seen.changed and len(seen.changed) > 1 for seen in observations)
        if isinstance(value, bool) and field and field.default is value and not derived:
            defaults[key] = value
        elif value is None and base.values.get(key) is None:
            defaults[key] = None
        for alias, target in config.attribute_map.items():
            if target == last:
                aliases[".".join([*outer, alias])] = key
        entries = [entry for v in values for entry in (v if isinstance(v, list) else [v])]
        if texts := sorted({entry for entry in entries if isinstance(entry, str)}):
            words[key] = texts
    return {"defaults": defaults, "aliases": aliases, "words": words}


def as_text(document):
    """JSON with one line for each module, class and op, so that a change reads well."""

    def compact(value):
        return json.dumps(value, separators=(",", ":"))

    lines = []
    for key, value in document.items():
        if key in ("classes", "tensors", "lists", "renames"):
            entries = (f" {compact(name)}:{compact(entry)}" for name, entry in value.items())
            lines.append(f'"{key}":{{\n' + ",\n".join(entries) + "}")
        elif key in ("ops", "loads"):
            lines.append(f'"{key}":[\n' + ",\n".join(f" {compact(op)}" for op in value) + "]")
        else:
            lines.append(f'"{key}":{compact(value)}')
    return "{" + ",\n".join(lines) + "}\n"
