"""The one description that tensors are checked against: what a model with one config has."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.parameter import is_quantised
from ray_reshard.model.formulas import Values
from ray_reshard.model.table import (
    LABELS,
    TIE,
    Architecture,
    ModelType,
    Tensors,
    find_type,
    with_longest_start,
)
from ray_reshard.model.templates import Index, Lengths, Loop, Renaming, Template

Config = Mapping[str, Any]

LANGUAGE_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
"""The endings of the classes that have a head for tokens."""

_HEAD, _EMBEDDINGS = "lm_head.weight", ("embed_tokens.weight", "wte.weight", "embeddings.weight")
_LISTED_LAYERS = re.compile(r"len\(([\w.]*?)layer\w*_types?\)")


@dataclass(frozen=True, eq=False)
class Spec:
    """The tensors of one model, from the table of types, from a family or from a base's headers.

    `ops` and then `names` lead from the names of `state_dict()` to those of the files.
    """

    architecture: str
    """What messages call the model."""
    config: Config
    memory: list[Template]
    ops: list["Op"] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)
    ties: list[tuple[str, str, bool | None]] = field(default_factory=list)
    """The copy and the original in memory, and whether the config ties them."""
    unchecked: dict[str, str] = field(default_factory=dict)
    """Parts whose type the table lacks: where they sit in memory, and the type."""
    entries: list[ModelType] = field(default_factory=list)
    """The table's entries that it is made from, if any."""
    ignored: list[str] = field(default_factory=list)
    """Regular expressions for further names that the model may have, in any shape."""

    @staticmethod
    def of_files(
        architecture: str,
        config: Config,
        templates: Iterable[Template],
        ties: Iterable[tuple[str, str, bool | None]],
        ignored: Iterable[str] = (),
    ) -> "Spec":
        """For a model whose names in memory are not known apart from those of its files."""
        memory = list(templates)
        names = {template.name: template.name for template in memory}
        return Spec(architecture, config, memory, [], names, [*ties], ignored=[*ignored])

    @cached_property
    def files(self) -> dict[str, Template]:
        templates = after_ops(self.ops, self.memory)
        return {self.names[t.name]: replace(t, name=self.names[t.name]) for t in templates}

    @cached_property
    def in_files(self) -> Index:
        return Index([*self.files, *(self.names[prefix] for prefix in self.unchecked)])

    @cached_property
    def in_memory(self) -> Index:
        """Trainers on older releases have some modules as the files do, as experts are."""
        return Index([*(template.name for template in self.memory), *self.names])

    @cached_property
    def unconverted(self) -> Index:
        """The names in memory, of tensors that still have the form of the files."""
        return Index(self.names)

    @cached_property
    def to_files(self) -> Renaming:
        return Renaming(self.names.items())

    @cached_property
    def to_memory(self) -> Renaming:
        return Renaming((new, old) for old, new in self.names.items())

    @cached_property
    def ties_in_files(self) -> list[tuple[str, str, bool | None]]:
        names = self.names
        known = (tie for tie in self.ties if tie[0] in names and tie[1] in names)
        return [(names[copy], names[original], holds) for copy, original, holds in known]

    def declared(self, kind: str) -> list[str]:
        """One of the entries' lists of regular expressions."""
        return [text for entry in self.entries for text in getattr(entry, kind)]

    def as_live(self) -> "Spec":
        """Return the spec of files that hold `state_dict()` as it is."""
        names = (*(template.name for template in self.memory), *self.unchecked)
        return replace(self, ops=[], names={name: name for name in names})


def spec_of_type(entry: ModelType, architecture: str, config: Config) -> Spec:
    variant, values = entry.classes[architecture], values_of(entry, config)
    foreign = _foreign_parts(entry, variant, config)

    def place(name: str) -> str | None:
        name = (
            variant.add + name.removeprefix(variant.strip) if name.startswith(variant.strip) else ""
        )
        return None if not name or name.startswith((*variant.without, *foreign)) else name

    inherited = ((place(t.name), t) for t in _templates(entry, entry.tensors, values))
    memory = [replace(template, name=name) for name, template in inherited if name]
    memory += _templates(entry, variant.tensors, values)
    ops = list(moved((_with_numbers(op, entry, values) for op in entry.ops), place))
    own_ties = entry.ties if variant.ties is None else variant.ties
    ties = [(tie.copy, tie.original, _is_tied(tie.copy, tie.when, values)) for tie in own_ties]
    inner = {template.name: template.name for template in after_ops(ops, memory)}
    unchecked, entries = {}, [entry]
    for prefix, (part, kind) in foreign.items():
        if part is None:
            unchecked[prefix], inner[prefix] = kind, prefix
            continue
        memory += [_nested(template, prefix) for template in part.memory]
        ops += moved(part.ops, prefix.__add__)
        inner |= {prefix + old: prefix + new for old, new in part.names.items()}
        ties += [(prefix + copy, prefix + original, holds) for copy, original, holds in part.ties]
        entries += part.entries
    renames = entry.renames if variant.renames is None else variant.renames
    names = {old: with_longest_start(renames, new) for old, new in inner.items()}
    return Spec(architecture, config, memory, ops, names, ties, unchecked, entries)


def ties_head(config: Config) -> bool | None:
    """Whether a config ties the head to the embedding, or None if the table cannot tell."""
    if (entry := find_type(config.get("model_type"))) is None:
        return None
    whens = (tie.when for tie in entry.ties if tie.copy.endswith("lm_head.weight"))
    return next((_is_tied("lm_head.weight", w, values_of(entry, config)) for w in whens), None)


def values_of(entry: ModelType, config: Config) -> Values:
    defaults = entry.defaults
    if entry.text and config.get(entry.text) is None and "num_hidden_layers" in config:
        # Older configs have the text model's keys at the top.
        config = {**config, entry.text: dict(config)}
    elif entry.text and _is_tie_in_doubt(entry, config):
        config, defaults = ({k: v for k, v in d.items() if k != TIE} for d in (config, defaults))
    return Values(config, defaults, entry.aliases, entry.words)


def _is_tie_in_doubt(entry: ModelType, config: Config) -> bool:
    """Older releases tied a composite model's head as its text model said."""
    text = config.get(entry.text or "")
    text = text if isinstance(text, dict) else {}
    inner = find_type(text.get("model_type") or entry.parts[entry.text or ""].type)
    its = text.get(TIE, inner.defaults.get(TIE) if inner else None)
    if TIE in config:
        is_old = not str(config.get("transformers_version")).startswith("5.")
        return is_old and text.get(TIE) is True and not config[TIE]
    return its is not None and its != entry.defaults.get(TIE)


def _is_tied(copy: str, when: str | None, values: Values) -> bool | None:
    """Types like T5 always tie a new head, yet load the separate one of their later models."""
    switches = (values.get(TIE), values.get("scale_decoder_outputs"))
    if when is None and copy == "lm_head.weight" and False in switches:
        return False if switches[0] is False else None
    return values.holds(when)


def _templates(entry: ModelType, tensors: Tensors, values: Values) -> Iterator[Template]:
    sizes = [values.sizes(formulas) for formulas in entry.sizes]
    loops = {name: _loop(name, count, when, values) for name, (count, when) in entry.lists.items()}
    for module, leaves in tensors.items():
        for leaf, text in leaves.items():
            name, (axes, _, condition) = module + leaf, text.partition(" if ")
            places = [int(axis) if axis.isdigit() else None for axis in axes.split()]
            formulas = [entry.sizes[at] if at is not None else [""] for at in places]
            tokens = (at for at, (f, *_) in enumerate(formulas) if f.split(".")[-1] == "vocab_size")
            yield Template(
                name,
                None if axes == "*" else tuple(() if at is None else sizes[at] for at in places),
                values,
                entry.conditions[int(condition)] if condition else None,
                tuple(loop for key, loop in sorted(loops.items()) if name.startswith(f"{key}.{{")),
                next(tokens, None),
                formulas.index([LABELS]) if [LABELS] in formulas else None,
                name in entry.either_way,
            )


def _loop(name: str, count: str | None, when: str | None, values: Values) -> Loop:
    """Where a list of the layers' kinds counts them, older configs have only the number."""
    if values.size(count) is None and (match := _LISTED_LAYERS.fullmatch(count or "")):
        count = f"{match[1]}num_hidden_layers"
    return Loop(name, values.size(count), when, count)


def _nested(template: Template, prefix: str) -> Template:
    loops = tuple(loop._replace(name=prefix + loop.name, key=None) for loop in template.loops)
    return replace(template, name=prefix + template.name, loops=loops)


def _foreign_parts(
    entry: ModelType, variant: Architecture, config: Config
) -> dict[str, tuple[Spec | None, str]]:
    """By where it sits, each part for which the config names another type than the table saw."""
    found: dict[str, tuple[Spec | None, str]] = {}
    for key, part in entry.parts.items():
        inner = Values(config, {}).get(key)
        kind = inner.get("model_type") if isinstance(inner, dict) else None
        if not isinstance(kind, str) or kind in (part.type, config.get("model_type"), ""):
            continue
        other = find_type(kind)
        for prefix, seen in part.prefixes.items():
            name = other and (class_like(other, seen) if not other.inexpressible else None)
            model = spec_of_type(other, name, inner) if other and name else None
            found[variant.add + prefix.removeprefix(variant.strip)] = model, kind
    return found


def class_like(entry: ModelType, architecture: str) -> str | None:
    """Return the type's class with a head for tokens, or without any, as `architecture` is."""
    if architecture.endswith(LANGUAGE_HEADS):
        return next(iter(entry.classes))
    bare = (name for name, kind in entry.classes.items() if kind.strip and not kind.tensors)
    return next(bare, next(iter(entry.classes)) if len(entry.classes) == 1 else None)


Op = dict[str, Any]
"""As in docs/reference/layouts.md. A number that the config does not give is None."""

_NAMES = ("from", "to", "match")


def _with_numbers(op: Op, entry: ModelType, values: Values) -> Op:
    def number(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        lengths, divisor = values.sizes(entry.sizes[value[0]]), values.size(value[1])
        return lengths[0] // divisor if lengths and divisor else None

    numbers = {key: number(op[key]) for key in op.keys() & {"groups", "head_size"}}
    if "sections" in op:
        same = all(section == op["sections"][0] for section in op["sections"])
        numbers["sections"] = [1 if same else number(section) for section in op["sections"]]
    return op | numbers


def moved(ops: Iterable[Op], place: Callable[[str], str | None]) -> Iterator[Op]:
    """Give each name its new place, and leave out the ops whose tensors have none."""
    for op in ops:
        keys = [key for key in _NAMES if key in op and (key, op["op"]) != ("to", "rotary")]
        places = {key: list(map(place, _listed(op[key]))) for key in keys}
        if all(map(all, places.values())):
            yield op | {k: new if isinstance(op[k], list) else new[0] for k, new in places.items()}


def after_ops(ops: Sequence[Op], templates: Iterable[Template]) -> list[Template]:
    by_name = {template.name: template for template in templates}
    for op in ops:
        sources = operands(op)
        if all(name in by_name for name in sources):
            results = _results(op, [by_name.pop(name) for name in sources])
            by_name |= {template.name: template for template in results}
    return list(by_name.values())


def _results(op: Op, sources: list[Template]) -> list[Template]:
    first, axis = sources[0], op.get("axis", 0)
    shape = first.shape
    match op["op"]:
        case "rename":
            return [replace(first, name=op["to"])]
        case "transpose":
            return [replace(first, shape=shape and tuple(shape[at] for at in op["axes"]))]
        case "unstack":
            counts = shape[0] if shape else ()
            loop = Loop(op["to"].partition(".{n}")[0], counts[0] if len(counts) == 1 else None)
            loops = (*first.loops, loop)
            return [replace(first, name=op["to"], shape=shape and shape[1:], loops=loops)]
        case "split":
            share = tuple(length // len(op["to"]) for length in shape[axis]) if shape else ()
            return [_with_axis(first, name, axis, share) for name in op["to"]]
        case "fuse":
            lengths = [source.shape[axis] if source.shape else () for source in sources]
            known = all(len(options) == 1 for options in lengths)
            return [
                _with_axis(first, op["to"], axis, (sum(n for (n,) in lengths),) if known else ())
            ]
    return sources


def _with_axis(template: Template, name: str, axis: int, lengths: Lengths) -> Template:
    shape = template.shape and (*template.shape[:axis], lengths, *template.shape[axis + 1 :])
    return replace(template, name=name, shape=shape)


def operands(op: Op) -> list[str]:
    """Those that it acts on."""
    return _listed(op.get("match") or op["from"])


def _listed(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names


def spec_of_base(base: Checkpoint, config: dict[str, object]) -> Spec:
    """For a type that the table lacks: the base's tensors, each as its plain weight."""
    values, parameters = Values(config, {}), base.parameters
    size, templates = _vocabulary(base.config or {}), {}
    for name, tensor in base.tensors.items():
        module, _, leaf = name.rpartition(".")
        if parameters.is_scale(name) or "{" in name or leaf in ("qzeros", "g_idx", "weight_shape"):
            continue
        template = Template(name, tuple((length,) for length in tensor.shape), values)
        if is_quantised(tensor) and "weight" in leaf:
            template = Template(f"{module}.weight", None, values)
        elif tensor.ndim and tensor.shape[0] == size:
            shape = ((_vocabulary(config) or size,), *(template.shape or ())[1:])
            template = replace(template, shape=shape, vocabulary=0)
        elif leaf == "inv_freq" or ".mtp" in f".{name}":
            template = replace(template, when="?")
        templates[template.name] = template
    ties: list[tuple[str, str, bool | None]] = []
    embeddings = [name for name in templates if name.endswith(_EMBEDDINGS)]
    if _HEAD not in templates and len(embeddings) == 1:
        templates[_HEAD] = replace(templates[embeddings[0]], name=_HEAD)
        ties = [(_HEAD, embeddings[0], True)]
    return Spec.of_files("the model in --config", config, templates.values(), ties)


def spec_of_own_tensors(checkpoint: Checkpoint) -> Spec:
    """Describe a model that nothing else describes, by its own tensors and its config's tie."""
    config = checkpoint.config or {}
    values, heads = Values(config, {}), [n for n in checkpoint.tensors if n.endswith(_HEAD)]
    spec = spec_of_base(checkpoint, config)
    is_tied = values.get(TIE, values.get(f"text_config.{TIE}", bool(config) and not heads))
    match config.get("architectures"):
        case [str(architecture), *_] if not architecture.endswith(LANGUAGE_HEADS):
            is_tied = is_tied and heads
    embeddings = [name for name in checkpoint.tensors if name.endswith(_EMBEDDINGS)]
    if not is_tied or len(embeddings) != 1:
        return replace(spec, ties=[])
    return replace(spec, ties=[(heads[0] if heads else _HEAD, embeddings[0], True)])


def _vocabulary(config: dict[str, object]) -> int:
    values = Values(config, {})
    return values.size("vocab_size") or values.size("text_config.vocab_size") or 0
