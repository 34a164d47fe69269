"""Which weights --quantize takes: by default, or as another model has them."""

import logging
import re
from dataclasses import replace

from ray_reshard.compute.dequantize import QUANTISERS_FILES
from ray_reshard.compute.quantize import Recipe
from ray_reshard.compute.recipes import Choice
from ray_reshard.compute.schemes.recognising import recognise
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import UnsupportedError, some_names
from ray_reshard.core.parameter import is_activation_scale
from ray_reshard.core.wrappers import is_training_state
from ray_reshard.model.bind import Weights
from ray_reshard.model.formulas import Scope
from ray_reshard.ops.config import stated_quantisation
from ray_reshard.sharding.scales import quantization_settings

log = logging.getLogger(__name__)

_KEPT = re.compile(
    r"(\w*(embed|norm|conv|router)\w*|(^|\.)(wte|wpe|shared|relative_attention_bias|pooler"
    r"|(\w+_)?head|score|classifier|gate|shared_expert_gate|eh_proj|in_proj_(a|b|ba)))(\.|$)"
    r"|^output$"
)
_USUAL_HEAD = "lm_head"


def default_choice(weights: Weights) -> Choice:
    """Take the matrices of linear layers, but for those that rounding harms most."""
    checkpoint, model, match = weights.checkpoint, weights.model, weights.match
    states = checkpoint.parameters.states
    choice = Choice([], [], [], [], model.scope if model else Scope({}))
    for name, tensor in checkpoint.tensors.items():
        is_matrix = tensor.ndim == 2 and name.endswith(".weight")
        if not (is_matrix or tensor.ndim == 3) or name in states or is_training_state(name):
            continue
        module, parameter = name.rpartition(".")[0], weights.parameter(name)
        if not (is_matrix or parameter.kind == "experts"):
            continue
        if parameter.tower and parameter.tower not in choice.towers:
            choice.towers.append(parameter.tower)
        is_kept = (
            parameter.tower or parameter.kind not in ("linear", "experts") or _KEPT.search(module)
        )
        if is_kept or not (tensor.dtype.is_float and tensor.size):
            choice.kept.append(module)
        elif is_matrix and parameter.is_transposed:
            raise UnsupportedError(
                f"Tensor {name!r} is stored inputs by outputs, in a Conv1D. No loader would apply "
                "the scales of such a layer, so this model cannot be quantised."
            )
        else:
            (choice.matrices if is_matrix else choice.stacks).append(name)
    head = model.head.removesuffix(".weight") if model and model.head else _USUAL_HEAD
    kept = [*choice.kept, head, _USUAL_HEAD]
    if match and match.spec.entries:  # Loaders know modules by their live names.
        live = [weights.live_name(f"{module}.weight") for module in kept]
        live += [
            copy for copy, _, holds in match.spec.ties if holds is not False and "{" not in copy
        ]
        kept += [name.rpartition(".")[0] for name in live]
    return replace(choice, kept=list(dict.fromkeys(kept)))


def recipe_like(template: Checkpoint, checkpoint: Checkpoint, default: Choice) -> Recipe:
    """The template may have more than the source, such as a layer that predicts further tokens."""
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
    strays = [name for name in (*default.matrices, *default.stacks) if name not in known]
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
    return Recipe(chosen, settings, {name: template.tensors[name].shape for name in names})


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
