"""The export and shard stages: the target's tensors, and which rank holds what of each."""

import logging

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import some_names
from ray_reshard.frameworks.framework import MODEL_AXES, Request, load
from ray_reshard.model.bind import Weights
from ray_reshard.model.check import fitted
from ray_reshard.model.degrees import ModelLayouts
from ray_reshard.model.placing import Places
from ray_reshard.ops.packing import repacked
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.sharding.rules import storage_layout

log = logging.getLogger(__name__)


def exported(weights: Weights, request: Request) -> Weights:
    export = request.writer.export_live if request.is_live else request.writer.export
    return load(export)(weights, request) if export else weights


def sharded(weights: Weights, request: Request) -> Arrangement:
    return repacked(_arranged(weights, request))


def _arranged(weights: Weights, request: Request) -> Arrangement:
    writer, checkpoint = request.writer, weights.checkpoint
    if writer.shard:
        own: Arrangement = load(writer.shard)(weights, request)
        return own
    if request.cuts_model and not writer.takes_model:
        layouts = model_layouts(weights, staged=request.degrees.get("pp", 1) > 1)
        return layouts.arrange(request.degrees, head_copy=not writer.stores_global_tensors)
    if weights.model and request.degrees.keys() & MODEL_AXES and not writer.takes_model:
        checkpoint = _merged(Places.of(weights.model, checkpoint))
    layout = request.layout or (storage_layout(request.degrees) if request.degrees else None)
    return layout.arrange(checkpoint) if layout else Arrangement.on_one_rank(checkpoint)


def model_layouts(weights: Weights, *, staged: bool = False) -> ModelLayouts:
    found = Places.of(weights.required_model("--tp, --pp or --ep"), weights.checkpoint)
    return ModelLayouts(found, fitted(found, staged=staged))


def _merged(found: Places) -> Checkpoint:
    """A degree of 1 cuts nothing, so it can keep what the model does not know."""
    if found.unknown:
        log.warning(
            "Tensor %s is unknown to %s. Nothing is cut, so it is kept as it is.",
            *(some_names(found.unknown), found.model.name),
        )
    return fitted(found, keeps_unknown=True)
