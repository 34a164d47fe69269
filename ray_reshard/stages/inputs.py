"""All that a conversion reads: its sources, an adapter, and a model to imitate."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ray_reshard.compute.adapters.files import saved_weights, with_settings
from ray_reshard.containers.merge import joining
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import IncompleteCheckpointError, UsageError
from ray_reshard.frameworks.framework import Request
from ray_reshard.options import SCHEMES, Options
from ray_reshard.stages.moving_average import with_average_beside
from ray_reshard.stages.reading import read
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.urls import PathOrUrl, locate

Sources = PathOrUrl | Sequence[PathOrUrl]
"""Several stand for their mean."""


@dataclass(frozen=True, slots=True)
class Inputs:
    """They share one list of sources and one table of predictions."""

    sources: list[Checkpoint]
    beside: list[Checkpoint | None]
    """For each source, the saved adapter in its folder that --merge-lora means."""
    adapter: Checkpoint | None
    template: Checkpoint | None


def listed(src: Sources) -> list[PathOrUrl]:
    if not (many := [src] if isinstance(src, str | os.PathLike) else list(src)):
        raise UsageError("No source is given.")
    return many


def read_inputs(src: Sources, request: Request, *, predict: bool) -> Inputs:
    options, plain = request.options, Options(source_storage=request.options.source_storage)
    sources, beside, trains = [], [], request.writer.trains and not request.averages
    for location in listed(src):
        source = read(
            location, options, request.family, predict=predict, optimizer=trains, whole_model=True
        )
        source, saved = with_average_beside(source, options) if options.ema else source, None
        if options.merge_lora or request.writer.takes_adapter:
            folder = next(_folders(location, source, options))
            source = with_settings(source, _folders(location, source, options))
            if options.merge_lora and saved_weights(folder) and not source.parameters.adapters:
                saved = _adapter(folder.url, plain)
        sources.append(source)
        beside.append(saved)
    adapter = None if options.adapter is None else _adapter(options.adapter, plain)
    template = _template(options.files["quantize"], plain) if "quantize" in options.files else None
    *shared, adapter, template = _sharing([*sources, *beside, adapter, template])
    return Inputs(
        [*filter(None, shared[: len(sources)])], shared[len(sources) :], adapter, template
    )


def _folders(location: PathOrUrl, checkpoint: Checkpoint, options: Options) -> Iterator[Folder]:
    """Yield where settings may lie: at the path, at what was read there, and a level up."""
    store, url = locate(location, options.source_storage)
    near = [url, checkpoint.url, *(at.rpartition("/")[0] for at in (checkpoint.url, url))]
    return (Folder.open(store, at) for at in dict.fromkeys(near) if at.rpartition("://")[2])


def _adapter(location: str, options: Options) -> Checkpoint:
    store, url = locate(location, options.source_storage)
    file = saved_weights(Folder.open(store, url))
    checkpoint = read(file.url if file else url, options, None, predict=False)
    return with_settings(checkpoint, _folders(location, checkpoint, options))


def _template(location: str, options: Options) -> Checkpoint:
    try:
        return read(location, options, None, predict=False)
    except IncompleteCheckpointError as error:
        raise UsageError(
            f"--quantize takes one of {', '.join(SCHEMES)}, or a quantised model. {error}"
        ) from None


def _sharing(checkpoints: list[Checkpoint | None]) -> list[Checkpoint | None]:
    first, *others = checkpoints
    if first is None or not any(others):
        return checkpoints
    joined = [first, *(other and joining(first, other) for other in others)]
    tables = [each.predictions for each in joined if each and each.predictions is not None]
    predictions = np.concatenate(tables) if tables else None
    return [each and replace(each, predictions=predictions) for each in joined]
