"""From Mistral's and Meta's names to a model's parameters."""

from dataclasses import replace
from pathlib import Path

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import UnsupportedError
from ray_reshard.discovery.file_kinds import PARAMS
from ray_reshard.frameworks.mistral.params import config_of
from ray_reshard.mapping import block_map
from ray_reshard.mapping.block_map import Routes
from ray_reshard.mapping.parameters import from_framework
from ray_reshard.model.building import model_of
from ray_reshard.model.family import Family, required_family
from ray_reshard.ops.changes import changed
from ray_reshard.ops.config import with_config
from ray_reshard.storage.store import StoredFile

_BLOCKS = Path(__file__).with_name("blocks.yaml")
_FREQUENCIES = "rope.freqs"


def imported(checkpoint: Checkpoint, family: Family | None) -> Checkpoint:
    """params.json stays behind: vLLM takes a folder with it for one in Mistral's format."""
    side_files, url = dict(checkpoint.side_files), checkpoint.url
    params = side_files.pop(PARAMS)
    skipped = checkpoint.skipped | {PARAMS: "config.json takes its place"}
    if _FREQUENCIES in checkpoint.tensors:
        checkpoint = changed(checkpoint, {_FREQUENCIES: {}})
        skipped[_FREQUENCIES] = "the model computes them itself"
    checkpoint = replace(checkpoint, side_files=side_files, skipped=skipped)
    if checkpoint.config is None:
        file = checkpoint.sources[params.pieces.source[0]] if params.size else None
        if not isinstance(file, StoredFile):
            raise UnsupportedError(f"The {PARAMS} of {url} is empty. Give --config.")
        tensors = checkpoint.left_out.tensors | checkpoint.tensors
        checkpoint = with_config(checkpoint, config_of(file, tensors))
    config = checkpoint.config
    family = family or required_family(config, url, "Mistral's row order", UnsupportedError)
    routes = Routes(block_map.load(_BLOCKS), model_of(family, config))
    routes.require_possible(url)
    return from_framework(routes, checkpoint)
