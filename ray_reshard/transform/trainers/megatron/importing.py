"""From a model under any other names to one tensor for each of Megatron's layers and experts."""

import logging
from dataclasses import replace

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import LayoutError, UnsupportedError, some_names
from ray_reshard.transform import hugging_face, trainers
from ray_reshard.transform.apply import apply
from ray_reshard.transform.model import Model
from ray_reshard.transform.preset import find_preset
from ray_reshard.transform.request import Request
from ray_reshard.transform.trainers.megatron import parts, storing
from ray_reshard.transform.trainers.megatron.naming import Names
from ray_reshard.transform.trainers.megatron.prediction import shared_weights
from ray_reshard.transform.trainers.megatron.storing import Slices
from ray_reshard.transform.trainers.megatron.tables import family_of

log = logging.getLogger(__name__)


def from_hugging_face(checkpoint: Checkpoint, request: Request) -> tuple[Checkpoint, Slices]:
    checkpoint = hugging_face.weights_only(trainers.to_hugging_face(checkpoint))
    config, url = checkpoint.config, checkpoint.url
    if config is None:
        raise LayoutError(
            f"--to megatron needs the model's sizes, but {url} has no config.json. Give --config."
        )
    family, names = family_of(config, url), Names(config, url)
    if family.startswith("deepseek") and not config.get("rope_interleave", True):
        raise UnsupportedError(
            f"The config of {url} has rope_interleave=false, but Megatron's latent attention "
            "always rotates neighbouring rows. Convert the model in DeepSeek's own order."
        )
    preset = find_preset(request.model or ("deepseek_v3" if "deepseek" in family else family), None)
    assert preset is not None
    checkpoint = apply(checkpoint, preset.transforms, preset.name)
    model = Model(preset, config)
    checkpoint = hugging_face.with_preset(model, checkpoint, complete=request.is_complete)
    checkpoint = replace(checkpoint, comparisons=[*checkpoint.comparisons])
    tensors = dict(checkpoint.tensors)
    for copy, original in shared_weights(tensors, config).items():
        if copy in tensors:
            kept, dropped = (original, tensors[original]), (copy, tensors.pop(copy))
            storing.require_equal(checkpoint, kept, dropped)
    if computed := [name for name in tensors if name.endswith(".rotary_emb.inv_freq")]:
        log.warning("Left out %s: Megatron computes them.", some_names(computed))
    slices = names.to_megatron({name: tensors[name] for name in tensors if name not in computed})
    parts.require_parts(slices, family, config, url)
    _require_all_biases_or_none(slices, url)
    return checkpoint, slices


def _require_all_biases_or_none(slices: Slices, url: str) -> None:
    shown = parts.shown_by(slices) & {parts.OUTPUT_BIAS, parts.MLP_BIAS}
    if len(shown) == 1 and parts.is_whole(slices):
        raise UnsupportedError(
            f"{url} has {shown.pop()}, but not a bias in every linear layer. Megatron has them in "
            "all, in QKV alone or in none, and would ignore these. Add zeros for the others."
        )
