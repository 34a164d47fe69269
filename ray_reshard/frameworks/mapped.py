"""A framework that differs from Hugging Face only by its map of blocks."""

from pathlib import Path

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.frameworks.framework import Framework, Naming, Writer
from ray_reshard.frameworks.registry import writer_named
from ray_reshard.frameworks.request import Request
from ray_reshard.mapping import block_map
from ray_reshard.mapping.block_map import Routes
from ray_reshard.mapping.parameters import from_framework, to_framework
from ray_reshard.modeling.binding import bind
from ray_reshard.modeling.catalogue import required_family
from ray_reshard.modeling.forms import Weights, with_branches
from ray_reshard.modeling.model import Model
from ray_reshard.modeling.schema import Family


def mapped_framework(name: str, blocks: Path, *, marks: str, files_of: str) -> Framework:
    """`marks` matches the start of a name that only it has. `files_of` is its files' format."""

    def routes(model: Model, url: str) -> Routes:
        found = Routes(block_map.load(blocks), model)
        found.require_possible(url)
        return found

    def imported(checkpoint: Checkpoint, family: Family | None) -> Checkpoint:
        config, url = checkpoint.config, checkpoint.url
        model = bind(family or required_family(config, url, f"Reading {name}'s names"), config)
        return from_framework(routes(model, url), checkpoint)

    def exported(weights: Weights, request: Request) -> Weights:
        model = weights.required_model(f"--to {name}")
        apart = with_branches(model, weights.checkpoint, fused=False)
        return Weights(to_framework(routes(model, apart.url), apart))

    plain = writer_named(files_of)
    writer = Writer(
        name,
        plain.function,
        plain.files,
        plain.markers,
        plain.sharded,
        takes_model=True,
        export=exported,
    )
    return Framework(name, (Naming(name, imported, marks), writer), blocks)
