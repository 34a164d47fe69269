"""Stored names and shapes, held against a spec: which are there, missing, misshapen or unknown."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import starmap

from ray_reshard.core import limits
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.parameter import is_quantised
from ray_reshard.core.patterns import FirstMatch
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.wrappers import may_be_training_state
from ray_reshard.model.formulas import Values, is_by_layer
from ray_reshard.model.naming import Match, recognise, with_file_names
from ray_reshard.model.spec import Spec
from ray_reshard.model.table import ModelType
from ray_reshard.model.templates import RULED_OUT, Lookup, Loop, Template, filled
from ray_reshard.ops.config import is_described_as_quantised

Numbers = tuple[int, ...]
Missing = dict[str, tuple[Template, Numbers]]
# Buffers that older releases stored, and the layers that predict further tokens.
_PASSED_OVER = (
    r"rotary_emb\.inv_freq$|(^|\.)position_ids$|\.(attn|attention)\.(masked_)?bias$|(^|\.)mtp[._]"
)
_FURTHER_LAYERS = ("num_nextn_predict_layers", "text_config.num_nextn_predict_layers")
_MOST_IN_A_HEAD = 16
_PLAIN_LEAVES = ("weight", "bias")


@dataclass(frozen=True)
class Findings:
    """Which of a spec's tensors a checkpoint holds, and what else. Names are those of the files."""

    spec: Spec
    tensors: Mapping[str, Tensor]
    held: defaultdict[Template, dict[Numbers, str]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    """For each expected tensor, the stored name that stands for it."""
    packed: set[str] = field(default_factory=set)
    """What belongs to quantised weights, whose shapes are their scheme's."""
    unknown: list[str] = field(default_factory=list)
    """Inside the model's modules."""
    foreign: list[str] = field(default_factory=list)
    """In a module that the model does not have at its top."""
    left_out: "Findings | None" = None
    """Of the tensors that the user did not select."""

    @staticmethod
    def of(spec: Spec, tensors: Mapping[str, Tensor], *, quantised: bool) -> "Findings":
        """`quantised` says that the config describes a scheme."""
        findings, others = Findings(spec, tensors), {}
        for name in tensors:
            found = spec.in_files.find(spec.in_files.respelled(name))
            if found.rest is None:
                findings.held[spec.files[found.pattern]][found.numbers] = name
            else:
                others[name] = found
        for template, names in findings.held.items():
            if template.by_layer:
                findings._disown_strays(template, names)
        for name, found in others.items():
            if not (findings._adopt(name, found, quantised) or findings.is_passed_over(name)):
                (findings.unknown if found.pattern else findings.foreign).append(name)
        return findings

    def _disown_strays(self, template: Template, names: dict[Numbers, str]) -> None:
        """A tensor is unknown in a kind of layer that lacks it. Layers past the last count."""
        loop = template.loops[0]
        count = math.inf if loop.count_ is None else loop.count_ + loop.extra
        for numbers in [n for n in names if n[0] < count and n[0] not in template.by_layer]:
            if not self.is_passed_over(name := names.pop(numbers)):
                self.unknown.append(name)

    def _adopt(self, name: str, found: Lookup, quantised: bool) -> bool:
        """Take a scale, or the packed form of a weight, as a part of that weight."""
        rest = found.rest or ""
        owner, is_metadata = self._owner(found.pattern, rest)
        if owner is None or rest in _PLAIN_LEAVES:
            return quantised and rest.endswith(("_scale", "_zero_point")) and bool(found.pattern)
        weight = self.held.get(owner, {}).get(found.numbers)
        if not quantised and not (weight and is_quantised(self.tensors[weight])):
            return False
        is_values = is_quantised(self.tensors[name]) and not is_metadata
        if weight is None and is_values:
            self.held[owner][found.numbers] = weight = name
        if weight and not self.tensors[weight].dtype.name.startswith("float8"):
            self.packed.add(weight)
        self.packed.add(name)
        return True

    @cached_property
    def _owner(self) -> Callable[[str, str], tuple[Template | None, bool]]:
        """Finds the weight that a leaf of a module belongs to, and whether the leaf is no codes."""

        @cache
        def find(module: str, leaf: str) -> tuple[Template | None, bool]:
            stems = [leaf[:at] for at, letter in enumerate(leaf) if letter in "_."]
            owners = (self.spec.files.get(module + stem) for stem in (*reversed(stems), "weight"))
            return next(filter(None, owners), None), bool(re.search("scale|zero|idx|shape", leaf))

        return find

    def is_passed_over(self, name: str) -> bool:
        """Whether transformers loads a model with this tensor too, or we cannot tell."""
        spec = self.spec
        if self._passed_over.search(name) or self._passed_over.search(spec.to_memory(name)):
            return True
        return name.startswith(self._open_prefixes)

    @cached_property
    def _passed_over(self) -> re.Pattern[str]:
        return re.compile(
            "|".join([_PASSED_OVER, *self.spec.declared("ignored"), *self.spec.ignored])
        )

    @cached_property
    def _open_prefixes(self) -> tuple[str, ...]:
        prefixes = {self.spec.names[prefix] for prefix in self.spec.unchecked}
        for template in self.spec.files.values():
            further = max(template.values.size(key) or 0 for key in _FURTHER_LAYERS)
            if template.loops and (count := template.loops[0].count_):
                start = template.name.partition("{")[0]
                prefixes |= {f"{start}{count + n}." for n in range(min(further, 16))}
        return tuple(prefixes)

    @cached_property
    def numbers(self) -> dict[tuple[Loop, Numbers], set[int]]:
        """For each list, under the numbers of the outer ones, the modules that have a tensor."""
        seen = defaultdict(set)
        for template, names in self.held.items():
            for depth, loop in enumerate(template.loops):
                # One expert stands for its layer.
                alike = {n[: depth + 1]: name for n, name in names.items()}
                for numbers, name in alike.items():
                    is_beyond = loop.count_ is not None and numbers[0] >= (
                        template.loops[0].count_ or 0
                    )
                    if not (is_beyond and self.is_passed_over(name)):
                        seen[loop, numbers[:depth]].add(numbers[depth])
        return dict(seen)

    def miscounted(self) -> Iterator[tuple[Loop, Numbers, set[int]]]:
        """Lists that have a module beyond their count."""
        for (loop, outer), seen in self.numbers.items():
            if loop.count_ is not None and max(seen) >= loop.count_ + loop.extra:
                yield loop, outer, seen

    def ruled_out(self) -> Iterator[tuple[str, str]]:
        """Stored tensors that the config does not give the model, each with the condition."""
        for template, names in self.held.items():
            variants = template.by_layer.values() or [template]
            if not any(each.when for each in (*variants, *template.loops)):
                continue
            for numbers, name in names.items():
                own = template.at(numbers) or template
                for when in filter(None, [*(loop.when for loop in own.loops), own.when]):
                    holds = own.values.holds(when, numbers[0] if numbers else None)
                    if holds is False and not self.is_passed_over(name):
                        yield name, when

    def misshapen(self) -> Iterator[tuple[str, Template]]:
        for template, names in self.held.items():
            alike = defaultdict(list)
            for numbers, name in names.items():
                if name not in self.packed and not name.startswith(self._open_prefixes):
                    alike[template.at(numbers) or template, self.tensors[name].shape].append(name)
            for (own, shape), same in alike.items():
                if not own.allows(shape):
                    yield from ((name, own) for name in same)

    def missing(self) -> Missing:
        spare = {copy for copy, _, holds in self.spec.ties_in_files if holds is not False}
        files = self.spec.files.values()
        count = sum(math.prod(loop.count_ or 1 for loop in template.loops) for template in files)
        limits.require_at_most(count, limits.MAX_TENSORS, "tensors", "A model with this config")
        fused = {
            (branch, numbers)
            for template, names in self.held.items()
            for branch in template.joins
            for numbers in names
        }
        absent = {
            filled(template.name, numbers): (template, numbers)
            for template in files
            if template.name not in spare
            if any(t.when not in ("?", RULED_OUT) for t in template.by_layer.values() or [template])
            for numbers in self._places(template, self._full_lists(template))
            if numbers not in self.held.get(template, ()) and (template.name, numbers) not in fused
            if (own := template.at(numbers)) and self._is_wanted(own, numbers)
        }
        return {name: place for name, place in absent.items() if not self.is_optional(name)}

    def is_optional(self, name: str) -> bool:
        """transformers makes some tables anew, and does not miss them. It would miss a head."""
        patterns = self.spec.declared("optional") + self.spec.declared("unsaved")
        own = self.spec.to_memory(name) if patterns and "lm_head" not in name else ""
        return any(re.search(pattern, own) for pattern in patterns)

    def _full_lists(self, template: Template) -> set[Numbers]:
        """Return the layers in which every expert has this tensor."""
        if len(template.loops) < 2 or (count := template.loops[-1].count_) is None:
            return set()
        held = Counter(
            numbers[:-1] for numbers in self.held.get(template, ()) if numbers[-1] < count
        )
        return {outer for outer, number in held.items() if number == count}

    def _places(
        self, template: Template, but: set[Numbers], outer: Numbers = ()
    ) -> Iterator[Numbers]:
        if outer in but:
            return
        if len(outer) == len(template.loops):
            yield outer
            return
        loop = template.loops[len(outer)]
        seen = self.numbers.get((loop, outer), set())
        exists = template.values.holds(loop.when, outer[0] if outer else None)
        if exists or seen:
            count = max(seen, default=0) + 1 if loop.count_ is None else loop.count_
            limits.require_at_most(count, limits.MAX_TENSORS, "layers or experts", "The model")
            for number in range(count + loop.extra):
                yield from self._places(template, but, (*outer, number))

    def _is_wanted(self, template: Template, numbers: Numbers) -> bool:
        """Where the config does not tell, tensors with one condition must come together."""
        holds = template.values.holds(template.when, numbers[0] if numbers else None)
        if holds is not None or template.when in (None, "?"):
            return bool(holds)
        when, loop, layer = str(template.when), template.loops[:1], numbers[:1]
        if not (is_by_layer(when) or when.startswith("?")):
            return when in self._seen_anywhere.get(loop, ())
        seen = self._seen.get((loop, layer), set())
        if when in seen or when.startswith("?"):
            return when in seen
        terms = () if when.startswith("not (") else when.split(" and ")
        if terms and all(term in seen or template.values.holds(term, *layer) for term in terms):
            return True
        # A layer is of one kind or another, even where the config does not say which.
        kinds = template.values.kinds(when, self._conditions[loop])
        gone = self.left_out._seen.get((loop, layer), set()) if self.left_out else set()
        return bool(kinds) and not kinds & seen and (when in gone or not kinds & gone)

    @cached_property
    def _seen(self) -> dict[tuple[tuple[Loop, ...], Numbers], set[str | None]]:
        """For each layer, the conditions of the tensors that it has."""
        seen: dict[tuple[tuple[Loop, ...], Numbers], set[str | None]] = defaultdict(set)
        for template, names in self.held.items():
            for layer in {numbers[:1] for numbers in names}:
                parts = [template, *(self.spec.files[branch] for branch in template.joins)]
                seen[template.loops[:1], layer].update((t.at(layer) or t).when for t in parts)
        return dict(seen)

    @cached_property
    def _seen_anywhere(self) -> dict[tuple[Loop, ...], set[str | None]]:
        seen: dict[tuple[Loop, ...], set[str | None]] = defaultdict(set)
        for (loop, _), conditions in self._seen.items():
            seen[loop] |= conditions
        return dict(seen)

    @cached_property
    def _conditions(self) -> dict[tuple[Loop, ...], set[str | None]]:
        conditions = defaultdict(set)
        for template in self.spec.files.values():
            conditions[template.loops[:1]].add(template.when)
        return conditions

    def undecided(self, loop: Loop) -> list[str]:
        """The conditions on a layer's number that the config does not settle."""
        templates = (t for t in self.held if t.loops[:1] == (loop,) and is_by_layer(t.when))
        return sorted({str(t.when) for t in templates if t.values.holds(t.when, 0) is None})


def findings_of(checkpoint: Checkpoint, spec: Spec) -> Findings:
    quantised = is_described_as_quantised(checkpoint)
    left_out = Findings.of(spec, checkpoint.left_out.tensors, quantised=False)
    findings = Findings.of(spec, model_weights(checkpoint, spec), quantised=quantised)
    return replace(findings, left_out=left_out)


def model_weights(checkpoint: Checkpoint, spec: Spec) -> dict[str, Tensor]:
    states = checkpoint.parameters.states
    unsaved = set(map(spec.to_files, spec.declared("unsaved")))
    return {
        name: tensor
        for name, tensor in checkpoint.tensors.items()
        if name not in states and name not in unsaved
        if not may_be_training_state(name) or spec.in_files.find(name).pattern
    }


def past_vocabulary(findings: Findings) -> tuple[dict[str, int], int]:
    """Return the tensors whose one fault is more rows than tokens, their axes, and the tokens."""
    axes, size = {}, 0
    for name, template in findings.misshapen():
        axis, shape = template.vocabulary, findings.tensors[name].shape
        if axis is not None and template.shape and len(shape) == len(template.shape):
            stated = max(template.shape[axis], default=shape[axis])
            if shape[axis] > stated and template.has((*shape[:axis], stated, *shape[axis + 1 :])):
                axes[name], size = axis, stated
    return axes, size


def misfit_vocabulary(checkpoint: Checkpoint) -> list[str]:
    """Return the tensors that have more or fewer entries than the config has tokens."""
    if (match := recognise(checkpoint)) is None:
        return []
    spec, held = match.spec, {}
    templates = {template.name: template for template in spec.memory}
    for name, tensor in checkpoint.tensors.items():
        own = name.removeprefix(match.wrapper)
        found = spec.in_memory.find(own if match.in_memory else spec.to_memory(own))
        if found.rest is None and found.pattern in templates:
            held[name] = templates[found.pattern], tensor.shape
    counts = {
        shape[0]
        for t, shape in held.values()
        if t.vocabulary == 0 and shape and not t.allows(shape)
    }
    return [
        name
        for name, (template, shape) in held.items()
        if any(template.axis_of_tokens(shape, count) is not None for count in counts)
    ]


def is_unselected(checkpoint: Checkpoint, match: Match) -> Callable[[str], bool]:
    """Return a test of whether the user left out what the files would call so."""
    left_out = checkpoint.left_out
    included, excluded = FirstMatch(left_out.include or ["*"]), FirstMatch(left_out.exclude)

    def test(name: str) -> bool:
        stored = (match.removed + name, match.removed + match.spec.to_memory(name))
        if name in left_out.tensors or any(excluded(form) is not None for form in stored):
            return True
        return all(included(form) is None for form in stored)

    return test


def base_of(checkpoint: Checkpoint) -> Checkpoint | None:
    """Return the model in --config DIR, if no size or switch differs from the source's."""
    base = checkpoint.base() if checkpoint.base else None
    own, its = _sizes(checkpoint.config), _sizes(base.config if base else None)
    return base if all(own.get(key, size) == size for key, size in its.items()) else None


def _sizes(config: object, path: str = "") -> dict[str, str]:
    sizes: dict[str, str] = {}
    for key, value in config.items() if isinstance(config, dict) else ():
        if key == "model_type" or isinstance(value, int | list):
            is_idle = key in ("use_cache", "architectures", "vocab_size") or "token" in key
            sizes |= {} if is_idle else {path + key: repr(value)}
        elif key.endswith("_config") and "quant" not in key:
            sizes |= _sizes(value, f"{path}{key}.")
    return sizes


def findings_in(base: Checkpoint | None, spec: Spec) -> Findings:
    """Hold the base's tensors against the class that the source is."""
    match = recognise(base) if base else None
    if base is None or match is None or match.rivals:
        return Findings(spec, {})
    tensors = with_file_names(base, match).tensors
    return Findings.of(spec, tensors, quantised="quantization_config" in (base.config or {}))


def only_in_base(findings: Findings, base: Findings) -> Missing:
    """The base settles what the config does not, and has the parts that the table lacks."""
    spec, missing = findings.spec, {}
    copies = {copy for copy, _, holds in spec.ties_in_files if holds is not False}
    for template, names in base.held.items():
        held = findings.held.get(template, {})
        for numbers, name in names.items() if template.name not in copies else ():
            if numbers not in held and not base.is_passed_over(name) and not base.is_optional(name):
                missing[name] = template, numbers
    parts = tuple(spec.names[prefix] for prefix in spec.unchecked)
    for name in base.tensors:
        if name.startswith(parts) and name not in findings.tensors and name.endswith("weight"):
            missing[name] = Template(name, None, Values({}, {})), ()
    return missing


def kept_heads(findings: Findings, extra: list[str], entry: ModelType | None) -> set[str]:
    """Return the heads among tensors that the model lacks.

    BERT is published with those of its other classes. A new head is small, and one with a row for
    each token is the usual head under another name.
    """
    classes = entry.classes.values() if entry and extra else ()
    names = {at + leaf for kind in classes for at in kind.tensors for leaf in kind.tensors[at]}
    templates = [t for t in findings.spec.files.values() if t.vocabulary is not None and t.shape]
    tokens = {rows for t in templates for rows in (t.shape or ())[t.vocabulary or 0]}
    modules: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for name in set(extra) & set(findings.foreign):
        modules[name.partition(".")[0]][name] = findings.tensors[name]
    for tensors in modules.values():
        is_small = len(tensors) <= _MOST_IN_A_HEAD and any(starmap(is_matrix, tensors.items()))
        if is_small and not any(tokens & set(tensor.shape[:1]) for tensor in tensors.values()):
            names.update(tensors)
    return names & set(extra)


def is_matrix(name: str, tensor: Tensor) -> bool:
    return name.endswith(".weight") and tensor.ndim >= 2


def knows_class(entry: ModelType, declared: str | None) -> bool:
    """A class that the table lacks may have any head, unless its name says which."""
    return declared is None or declared in entry.classes or declared.endswith("ForCausalLM")


def headless_class(entry: ModelType, spec: Spec, missing: Collection[str]) -> str | None:
    """Return the base model's class, if nothing is missing but the head that it lacks."""
    for name, kind in entry.classes.items():
        if kind.strip and not kind.tensors and missing:
            is_head = not any(spec.to_memory(lost).startswith(kind.strip) for lost in missing)
            return name if is_head else None
    return None
