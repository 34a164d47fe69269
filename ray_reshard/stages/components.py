"""Models that a source holds in subfolders: a pipeline's parts, and a model's sub-modules.

Each goes through the stages as a model of its own, and all are written and committed together.
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import LayoutError, UsageError, some_names
from ray_reshard.core.shard import FileImage, Shard
from ray_reshard.discovery.side_files import MODULES, PIPELINE
from ray_reshard.frameworks.framework import Request
from ray_reshard.frameworks.registry import PUBLISHED_FORMAT, PUBLISHING_WRITER, writer_named
from ray_reshard.ops.config import is_of_diffusers
from ray_reshard.options import DECLARED, Options
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.stages.inputs import Inputs
from ray_reshard.stages.reading import request_of
from ray_reshard.stages.writing import name_what_is_left_out

log = logging.getLogger(__name__)

_OF_A_MERGE = ("weights", "method", "density", "seed")
# What every part takes over. The other options would have to say which part they mean.
_SHARED_OPTIONS = ("dtype", "dequantize", "max_shard_size", *_OF_A_MERGE)
_OF_THE_WHOLE = ("to", "carry", "base")
_OF_MODULES = re.compile(r"(modules|config_sentence_transformers|sentence_\w+|\d+_\w+/.+)\.json")


def requests_for(source: Checkpoint, request: Request) -> dict[str, Request]:
    """Return what is asked of each component. Refuse options that mean nothing for a pipeline."""
    options, unset = request.options, Options()
    if not source.tensors:
        given = (
            n
            for n in DECLARED
            if DECLARED[n].decides and getattr(options, n) not in (getattr(unset, n), ())
        )
        others = [name for name in given if name not in (*_SHARED_OPTIONS, *_OF_THE_WHOLE)]
        if others or request.writer.name not in (PUBLISHING_WRITER, PUBLISHED_FORMAT):
            option = f"--{others[0].replace('_', '-')}" if others else f"--to {request.writer.name}"
            raise UsageError(
                f"{source.url} is several models, {some_names(source.components)}, and {option} is "
                f"for one. Convert that part's folder, as {source.url}/{min(source.components)}."
            )
    shared = {name: getattr(options, name) for name in _SHARED_OPTIONS}
    shared["base"], requests = options.merge_base, {}
    for path, part in source.components.items():
        is_model = request.writer.name == PUBLISHING_WRITER and _is_a_librarys(part.config or {})
        is_quantised = part.parameters.quantised
        own = Options(to=PUBLISHING_WRITER if is_model else PUBLISHED_FORMAT, **shared)
        own = structs.replace(own, dequantize=options.dequantize and bool(is_quantised))
        requests[path] = request_of(own, averages=request.averages)
    return requests


def _is_a_librarys(config: dict[str, Any]) -> bool:
    """A sub-module of sentence-transformers has a config too, which names no class."""
    return "model_type" in config or is_of_diffusers(config)


def with_trained_modules(inputs: Inputs, strengths: Sequence[float]) -> Inputs:
    """Give the sources the sub-modules that sentence-transformers saves beside an adapter.

    It trains them in full, so they and their settings replace the base's.
    """
    sources = inputs.sources
    for adapter, strength in zip(inputs.adapters, strengths, strict=True):
        if MODULES in adapter.side_files:
            log.info("The sub-modules and their settings are those beside %s.", adapter.url)
            sources = [_with_modules_of(adapter, source, strength) for source in sources]
    return replace(inputs, sources=sources)


def _with_modules_of(adapter: Checkpoint, base: Checkpoint, strength: float) -> Checkpoint:
    files = {name: f for name, f in base.side_files.items() if not _OF_MODULES.fullmatch(name)}
    files |= {name: f for name, f in adapter.side_files.items() if _OF_MODULES.fullmatch(name)}
    parts = dict(adapter.components)
    if strength != 1:
        for path in parts.keys() & base.components.keys():
            parts[path] = _at_strength(base.components[path], parts[path], strength)
    unlisted = (f"{path}/" for path in base.components if path not in parts)
    skipped = base.skipped | dict.fromkeys(unlisted, f"the adapter's {MODULES} does not list it")
    return replace(base, components=parts, side_files=files, skipped=skipped)


def _at_strength(base: Checkpoint, trained: Checkpoint, strength: float) -> Checkpoint:
    """A weight of another shape than the base's has no earlier value, and is taken whole."""
    from ray_reshard.compute.lora import between

    tensors = dict(trained.tensors)
    for name, new in trained.tensors.items():
        if (old := base.tensors.get(name)) and old.shape == new.shape and new.dtype.is_float:
            tensors[name] = replace(between(trained, name, old, new, strength), dtype=new.dtype)
    return replace(trained, tensors=tensors)


def inputs_by_path(inputs: Inputs) -> dict[str, Inputs]:
    first, *others = sources = inputs.sources
    for other in others:
        if other.components.keys() != first.components.keys():
            raise LayoutError(
                f"{first.url} and {other.url} do not have the same parts, so they have no mean. "
                "Average the folder of each part that they share."
            )
    blank = Inputs(sources, [None] * len(sources), [], None, inputs.has_base)
    return {
        path: replace(blank, sources=[source.components[path] for source in sources])
        for path in first.components
    }


def with_component(whole: Arrangement, path: str, part: Arrangement) -> Arrangement:
    """Add a component's tensors under its path, so that they are counted, checked and shown."""
    checkpoint = flattened(replace(whole.checkpoint, components={path: part.checkpoint}))
    placements = {f"{path}/{name}": placement for name, placement in part.placements.items()}
    return replace(whole, checkpoint=checkpoint, placements={**whole.placements, **placements})


def flattened(checkpoint: Checkpoint) -> Checkpoint:
    """Return a checkpoint that has its components' tensors as its own, under their paths."""
    parts = checkpoint.components
    tensors = {f"{at}/{name}": t for at, part in parts.items() for name, t in part.tensors.items()}
    checks = [check for part in (checkpoint, *parts.values()) for check in part.comparisons]
    return replace(
        checkpoint, tensors=checkpoint.tensors | tensors, comparisons=checks, components={}
    )


def files_of_component(path: str, images: list[FileImage]) -> list[FileImage]:
    return [FileImage(f"{path}/{image.name}", image.segments) for image in images]


def files_of_pipeline(checkpoint: Checkpoint) -> list[FileImage]:
    """The files that list the parts make the whole loadable, and so appear last."""
    name_what_is_left_out(checkpoint, writer_named(PUBLISHED_FORMAT))
    return [
        FileImage(name, [Shard.whole(name, content)], marker=name in (PIPELINE, MODULES))
        for name, content in checkpoint.side_files.items()
    ]
