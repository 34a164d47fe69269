"""Which weights --quantize takes: those that a server can load so, or as another model has them."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ray_reshard.compute.dequantize import QUANTISERS_FILES
from ray_reshard.compute.quantize import Recipe
from ray_reshard.compute.schemes.recognising import SCHEME_KEYS, recognise
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import UnsupportedError, UsageError, some_names
from ray_reshard.core.parameter import is_activation_scale
from ray_reshard.core.patterns import FirstMatch
from ray_reshard.core.wrappers import is_training_state
from ray_reshard.model.bind import Weights
from ray_reshard.model.forms import with_experts_unstacked
from ray_reshard.model.serving import Serving, experts_module
from ray_reshard.model.structure import numbered_once
from ray_reshard.ops.config import stated_quantisation
from ray_reshard.sharding.scales import quantization_settings

log = logging.getLogger(__name__)

# Where no block describes a matrix, only its name can tell that rounding would harm it most.
_SENSITIVE = re.compile(
    r"(\w*(embed|norm|conv|router)\w*|(^|\.)(wte|wpe|shared|relative_attention_bias|pooler"
    r"|(\w+_)?head|score|classifier|gate|shared_expert_gate|eh_proj|in_proj_(a|b|ba)))(\.|$)"
    r"|^output$"
)
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")
_USUAL_HEAD = "lm_head"
_SKIPPED = "--skip-quantize names it"
_KINDS = {"embedding": "an embedding", "head": "a head", "router": "a router"}


@dataclass(frozen=True, slots=True)
class Choice:
    """A model's matrices and stacks of experts, divided into those to round and those that stay."""

    weights: Weights
    serving: Serving
    rounded: list[str]
    kept: dict[str, str]
    """Each with the reason."""
    fusions: list[tuple[str, ...]]
    """The weights that a server joins into one matrix."""
    experts: dict[str, str]
    """For each weight of experts, the module that holds all of its layer's."""

    @property
    def stacks(self) -> list[str]:
        tensors = self.weights.checkpoint.tensors
        return [name for name in self.rounded if tensors[name].ndim == 3]

    @property
    def has_experts(self) -> bool:
        return any(name in self.experts for name in self.rounded)

    def keeping(self, reasons: Mapping[str, str]) -> "Choice":
        """A server gives one scheme to a fused layer, and one to all experts of a layer."""
        kept, layers = {**reasons, **self.kept}, defaultdict(list)
        for name, module in self.experts.items():
            layers[module].append(name)
        for group in (*self.fusions, *layers.values()):
            if first := next((name for name in group if name in kept), None):
                leaf = numbered_once(first)[0].removesuffix(".weight").rpartition(".")[2]
                reason = f"it is served as one layer with {leaf}, which stays"
                kept |= {name: reason for name in group if name not in kept}
        return replace(self, rounded=[n for n in self.rounded if n not in kept], kept=kept)

    def unstacked(self) -> "Choice":
        """Return the choice among the same weights, with each expert a linear layer of its own."""
        model, checkpoint = self.weights.model, self.weights.checkpoint
        apart = with_experts_unstacked(model, checkpoint) if model else checkpoint
        if apart is checkpoint:
            return self
        choice = _all_of(self.weights.bound_anew(apart))
        layers = {
            self.experts[name]: why for name, why in self.kept.items() if name in self.experts
        }
        reasons = {name: layers[at] for name, at in choice.experts.items() if at in layers}
        return choice.keeping(reasons | {n: w for n, w in self.kept.items() if n in apart.tensors})

    def kept_modules(self) -> list[str]:
        """Return what stays under each name that a loader may know it by."""
        model, match = self.weights.model, self.weights.match
        names = [name for name in self.kept if name not in self.experts]
        names += [model.head] if model and model.head else []
        if match and match.spec.entries:
            ties = match.spec.ties
            names += [copy for copy, _, holds in ties if holds is not False and "{" not in copy]
        modules = [module for name in names for module in self._spellings(name)]
        stacks = (n for n in self.kept if n in self.experts and n.endswith(".weight"))
        stacks = (name for name in stacks if not _ONE_EXPERT.search(name))
        return [*dict.fromkeys([*modules, *map(_module, stacks), _USUAL_HEAD])]

    def kept_experts(self) -> list[str]:
        """Return the modules whose experts all stay, under each of their names."""
        one_each = {self.experts[name]: name for name in self.kept if name in self.experts}
        found = []
        for module, name in one_each.items():
            live = experts_module(self.weights.live_name(name).removesuffix(".weight"))
            found += [module, live, *self.serving.names_of(module)]
        return [*dict.fromkeys(found)]

    def _spellings(self, name: str) -> list[str]:
        module = _module(name)
        return [module, _module(self.weights.live_name(name)), *self.serving.names_of(module)]


def _module(name: str) -> str:
    return name.removesuffix(".weight")


def default_choice(weights: Weights, scheme: str | None, skipped: Sequence[str] = ()) -> Choice:
    """Take the matrices of linear layers, but for those that a server or rounding rules out."""
    choice, reasons = _all_of(weights), {}
    alike: dict[str, str | None] = {}
    for name in choice.rounded:
        if (key := numbered_once(name)[0]) not in alike:
            alike[key] = _reason_to_keep(choice, name, scheme)
        tensor = weights.checkpoint.tensors[name]
        if reason := alike[key] if tensor.dtype.is_float and tensor.size else "it holds no floats":
            reasons[name] = reason
    choice = choice.keeping(reasons)
    if skipped:
        named = dict.fromkeys(_named(skipped, [*choice.rounded, *choice.kept]), _SKIPPED)
        before, choice = choice.rounded, choice.keeping(named)
        if more := [name for name in before if name in choice.kept and name not in named]:
            log.info(
                "Left %s unquantised too: a server joins them with what --skip-quantize names.",
                some_names(more),
            )
    for name in choice.rounded:
        if weights.checkpoint.tensors[name].ndim == 2 and weights.parameter(name).is_transposed:
            raise UnsupportedError(
                f"Tensor {name!r} is stored inputs by outputs, in a Conv1D. No loader would apply "
                "the scales of such a layer, so this model cannot be quantised."
            )
    return choice


def _all_of(weights: Weights) -> Choice:
    """Return the choice of everything that a loader could take for quantised."""
    checkpoint, serving = weights.checkpoint, Serving(weights)
    states, names, experts = checkpoint.parameters.states, [], {}
    for name, tensor in checkpoint.tensors.items():
        if tensor.ndim not in (2, 3) or name in states or is_training_state(name):
            continue
        is_matrix, module = tensor.ndim == 2 and name.endswith(".weight"), _module(name)
        is_experts = (is_matrix and _ONE_EXPERT.search(name)) or serving.holds_experts(module)
        if (is_experts or weights.parameter(name).kind == "experts") and not name.endswith("bias"):
            experts[name] = experts_module(module)
        if is_matrix or name in experts:
            names.append(name)
    modules = (_module(name) for name in names if name.endswith(".weight"))
    fusions = [tuple(f"{module}.weight" for module in group) for group in serving.fusions(modules)]
    return Choice(weights, serving, names, {}, fusions, experts)


def _reason_to_keep(choice: Choice, name: str, scheme: str | None) -> str | None:
    weights, module = choice.weights, _module(name)
    parameter, place = weights.parameter(name), weights.model and weights.model.find(name)
    if parameter.tower:
        return "it serves images or sound"
    if parameter.kind not in ("linear", "experts"):
        return f"it is {_KINDS.get(parameter.kind, 'no linear layer')}"
    if place and place.slot.schemes is not None:
        return None if scheme in place.slot.schemes else "its family keeps it unrounded"
    if choice.serving.is_plain(module):
        return "vLLM loads it only unquantised"
    is_described = place and place.block.lineage and place.slot.shape
    if not is_described and _SENSITIVE.search(module):
        return "it is named like an embedding, a head or a router"
    return None


def _named(globs: Sequence[str], names: list[str]) -> Iterable[str]:
    """A glob may match a tensor, its module, or a module around that."""
    found = []
    for glob in globs:
        matches = FirstMatch([glob, f"{glob}.*"])
        if not (own := [name for name in names if matches(name) is not None]):
            raise UsageError(
                f"--skip-quantize {glob!r} matches no matrix. There are {some_names(names)}. A "
                "glob must match a whole name of a tensor or a module; `*` crosses dots."
            )
        found += own
    return found


def choice_like(template: Checkpoint, weights: Weights) -> Choice:
    """Return the default choice, with the experts in the form that the template has."""
    choice = default_choice(weights, None)
    is_apart = any(map(_ONE_EXPERT.search, template.tensors))
    return choice.unstacked() if choice.stacks and is_apart else choice


def recipe_like(template: Checkpoint, default: Choice) -> Recipe:
    """The template may have more than the source, such as a layer that predicts further tokens."""
    checkpoint = default.weights.checkpoint
    found = recognise(template)
    settings = quantization_settings(template.config)
    for name, cause in found.misfits.items():
        raise UnsupportedError(f"--quantize cannot imitate {name!r} of {template.url}: {cause}.")
    if not (found.weights and stated_quantisation(template)):
        raise UnsupportedError(
            f"--quantize names {template.url}, which has no quantised weights, or no "
            "quantization_config in its config.json."
        )
    chosen = [weight for name, weight in found.weights.items() if name in checkpoint.tensors]
    known = found.weights.keys() | template.tensors.keys()
    strays = [name for name in default.rounded if name not in known]
    for weight in chosen:
        if why := weight.scheme.why_unwritten:
            raise UnsupportedError(
                f"--quantize cannot imitate {weight.weight!r} of {template.url}: {why}."
            )
        if checkpoint.tensors[weight.weight].shape != weight.float_shape:
            strays.append(weight.weight)
    if strays or not chosen:
        raise UnsupportedError(
            f"Tensor {some_names(strays or checkpoint.tensors)} of {checkpoint.url} is not in "
            f"{template.url} with that shape. --quantize DIR takes the same model, quantised."
        )
    names = (name for weight in chosen for name in weight.names.values())
    shapes = {name: template.tensors[name].shape for name in names}
    keys = {key: value for key, value in (template.config or {}).items() if key in SCHEME_KEYS}
    return Recipe(chosen, settings, shapes, keys)


def with_calibration(checkpoint: Checkpoint, template: Checkpoint) -> Checkpoint:
    """The template's config may call for scales of activations, which only data can give."""
    modules = {name.rpartition(".")[0] for name in checkpoint.tensors}
    modules |= {module.rpartition(".")[0] for module in modules}
    scales = {
        name: tensor
        for name, tensor in template.tensors.items()
        if is_activation_scale(name) and name.rpartition(".")[0] in modules
    }
    if scales:
        log.warning(
            "Copied %s from %s: they were calibrated for its weights.",
            *(some_names(scales), template.url),
        )
    files = {name: file for name, file in template.side_files.items() if name in QUANTISERS_FILES}
    return replace(
        checkpoint,
        tensors=checkpoint.tensors | scales,
        side_files=checkpoint.side_files | files,
        skipped={name: why for name, why in checkpoint.skipped.items() if name not in scales},
    )
