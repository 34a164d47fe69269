"""From OLMo-core's names to a model's parameters, under a config that agrees with the run's."""

import logging
from dataclasses import replace
from pathlib import Path

from ray_reshard.core.checkpoint import CONFIG, Checkpoint
from ray_reshard.core.errors import UnsupportedError
from ray_reshard.core.wrappers import unwrapped
from ray_reshard.frameworks.olmo_core.settings import Settings, read_settings
from ray_reshard.mapping import block_map
from ray_reshard.mapping.block_map import Routes
from ray_reshard.mapping.parameters import from_framework
from ray_reshard.model.building import model_of
from ray_reshard.model.family import Family, required_family
from ray_reshard.ops.changes import renamed
from ray_reshard.ops.config import with_config
from ray_reshard.storage.store import StoredFile

log = logging.getLogger(__name__)

_BLOCKS = Path(__file__).with_name("blocks.yaml")


def imported(checkpoint: Checkpoint, family: Family | None) -> Checkpoint:
    settings, url = _settings_of(checkpoint), checkpoint.url
    if settings and "model_type" in (checkpoint.config or {}):
        settings.require_agreement(checkpoint.config or {})
    elif settings:
        checkpoint = with_config(checkpoint, settings.as_config())
    config = checkpoint.config
    family = family or required_family(config, url, "Reading OLMo-core's names", UnsupportedError)
    if not settings:
        log.warning(
            "Unchecked: %s comes without the config.json of its run, so nothing shows that the "
            "model has the same order of norms and the same rotary embedding. Name the step's "
            "folder to have that checked.",
            url,
        )
    pairs = bool(settings and settings.rotates_pairs)
    routes = Routes(block_map.load(_BLOCKS), model_of(family, config), {"pairs": pairs})
    routes.require_possible(url)
    gone = {_plain(name): tensor for name, tensor in checkpoint.left_out.tensors.items()}
    checkpoint = replace(checkpoint, left_out=replace(checkpoint.left_out, tensors=gone))
    return from_framework(routes, renamed(checkpoint, _plain))


def _plain(name: str) -> str:
    return [*unwrapped(name)][-1]


def _settings_of(checkpoint: Checkpoint) -> Settings | None:
    """The file stays among the sources when --config takes its place."""
    folders = checkpoint.url, checkpoint.url.rpartition("/")[0]
    urls = [f"{folder}/{CONFIG}" for folder in folders]
    files = (f for f in checkpoint.sources if isinstance(f, StoredFile) and f.url in urls)
    return next(filter(None, map(read_settings, files)), None)
