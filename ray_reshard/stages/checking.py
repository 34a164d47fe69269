"""The check stage: the last look at a model's tensors and config before they are written."""

from dataclasses import replace

from ray_reshard.core.checkpoint import LeftOut
from ray_reshard.core.errors import UnsupportedError
from ray_reshard.core.tokenizer import is_tokenizer_file
from ray_reshard.frameworks.framework import Request
from ray_reshard.model.bind import Weights
from ray_reshard.model.check import (
    fitted,
    require_plausible,
    require_scales,
    require_whole,
    why_undescribed,
)
from ray_reshard.model.findings import findings_of
from ray_reshard.model.naming import is_own, recognise, with_live_names
from ray_reshard.model.placing import Places
from ray_reshard.model.reconcile import with_serving_keys, with_true_config, with_true_dtype


def checked(weights: Weights, request: Request) -> Weights:
    """Make the config true of the tensors that are written, and refuse what would not load."""
    require_scales(weights.checkpoint)
    if not request.writes_model or request.keeps_names(weights.checkpoint):
        return weights
    if request.changes_model:
        weights = with_true_config(weights)
    if not request.writer.trains:
        weights = weights.holding(with_true_dtype(weights.checkpoint))
    require_model(weights, request, warn=True)
    if request.writer.takes_model and not request.writer.trains:
        weights = with_serving_keys(weights)
        weights = weights if request.writer.encodes else _advising(weights)
    if request.options.names:
        return _as_live_model(weights)
    if weights.model and request.writer.maps_blocks:
        return weights.holding(fitted(Places.of(weights.model, weights.checkpoint)))
    return weights


def _advising(weights: Weights) -> Weights:
    """A language model cannot be used without its config and its tokenizer."""
    checkpoint = weights.checkpoint
    if checkpoint.config is None:
        lacking = "config.json"
    elif weights.model and not any(map(is_tokenizer_file, checkpoint.side_files)):
        lacking = "tokenizer"
    else:
        return weights
    way = "run again with --config BASE_MODEL --overwrite"
    return weights.holding(checkpoint.advising(f"The folder has no {lacking}. To add it, {way}."))


def require_model(weights: Weights, request: Request, *, warn: bool) -> None:
    if weights.match is None:
        # A target with names of its own refuses such a model, and says why.
        is_taken = request.writer.export is None and request.options.names is None
        require_plausible(weights.checkpoint, warn=warn and is_taken)
    else:
        require_whole(weights.checkpoint, weights.match, weights.findings, warn=warn)


def _as_live_model(weights: Weights) -> Weights:
    """Return the `state_dict()` of the config's class, checked as such."""
    checkpoint, match = weights.checkpoint, weights.match
    if match is None or not match.spec.entries:
        is_unstacked = weights.model and any(block.is_unstacked for block in weights.model.blocks)
        match = None if is_unstacked else recognise(checkpoint)
        if match is None or not is_own(checkpoint, match):
            cause = (
                "its quantised experts are stored one by one. Add --dequantize, or leave them out "
                "of --quantize with --skip-quantize"
            )
            raise UnsupportedError(
                "--names state_dict needs a type of transformers, but "
                f"{cause if is_unstacked else why_undescribed(checkpoint)}."
            )
    live, spec = with_live_names(checkpoint, match, match.spec.entries[0])
    # What the user left out was excused above, under the names that it was selected by.
    stored, spec = replace(live, base=None, left_out=LeftOut()), spec.as_live()
    is_part = bool(checkpoint.left_out.tensors)
    findings = findings_of(stored, spec)
    require_whole(stored, replace(match, spec=spec), findings, warn=False, may_lack=is_part)
    return Weights(live)
