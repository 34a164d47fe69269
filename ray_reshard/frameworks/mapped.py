"""A framework that differs from Hugging Face only by its map of blocks."""

from pathlib import Path

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.frameworks.framework import Framework, Naming, Request, Writer
from ray_reshard.frameworks.registry import writer_named
from ray_reshard.mapping import block_map
from ray_reshard.mapping.block_map import Routes
from ray_reshard.mapping.parameters import from_framework, to_framework
from ray_reshard.model.bind import Weights
from ray_reshard.model.building import model_of
from ray_reshard.model.family import Family, required_family
from ray_reshard.model.forms import with_branches
from ray_reshard.model.structure import Model


def mapped_framework(name: str, blocks: Path, *, marks: str, files_of: str) -> Framework:
    """`marks` matches the start of a name that only it has. `files_of` is its files' format."""

    def routes(model: Model, url: str) -> Routes:
        found = Routes(block_map.load(blocks), model)
        found.require_possible(url)
        return found

    def imported(checkpoint: Checkpoint, family: Family | None) -> Checkpoint:
        config, url = checkpoint.config, checkpoint.url
        model = model_of(family or required_family(config, url, f"Reading {name}'s names"), config)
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
