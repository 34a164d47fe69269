"""Making one checkpoint of files that were read apart, such as those of ranks."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from ray_reshard.core import limits
from ray_reshard.core.arrays import ints
from ray_reshard.core.checkpoint import Checkpoint, Training
from ray_reshard.core.computed import Computation, Input, Reduction
from ray_reshard.core.errors import DamagedCheckpointError, some_names
from ray_reshard.core.sources import ZEROS, Source
from ray_reshard.core.tensor import Tensor
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

# Ranks that disagree on one of these were saved at different times.
STEP_COUNTS = {"step", "steps", "global_step", "global_steps", "step_num", "iteration", "iter"}


def adopt(checkpoint: Checkpoint, part: Checkpoint) -> dict[str, Tensor]:
    """Take over a part's sources and plain values, and return its tensors, renumbered."""
    first = len(checkpoint.sources)
    checkpoint.sources.extend(part.sources)
    checkpoint.paths.update(part.paths)
    checkpoint.skipped.update(part.skipped)
    checkpoint.absent.update(part.absent)
    for name, value in part.values.items():
        # By repr, so that NaN equals itself and 1 does not equal True.
        if repr(checkpoint.values.setdefault(name, value)) != repr(value):
            checkpoint.skipped[name] = "it differs from file to file"
            if name in STEP_COUNTS:
                checkpoint.absent[name] = "the files state different values for it"
    for name in checkpoint.skipped.keys() & checkpoint.values.keys():
        del checkpoint.values[name]
    return {name: _renumbered(tensor, first) for name, tensor in part.tensors.items()}


def joining(first: Checkpoint, other: Checkpoint) -> Checkpoint:
    """Add another checkpoint's sources to the first's, and return it as a user of that list."""
    shift = len(first.sources)
    first.sources.extend(other.sources)
    return _shifted(other, first.sources, shift)


def joined_with(
    first: Checkpoint, other: Checkpoint, tensors: Mapping[str, Tensor]
) -> tuple[Checkpoint, dict[str, Tensor]]:
    """Return a checkpoint that can also read some tensors of another, and those tensors."""
    shift = len(first.sources)
    other = joining(first, replace(other, tensors=dict(tensors)))
    for number, source in enumerate(first.sources[shift:], shift):
        if isinstance(source, Computation):
            inputs = (Input(_renumbered(tensor, shift), per) for tensor, per in source.inputs)
            first.sources[number] = replace(source, inputs=(*inputs,))
        elif isinstance(source, Reduction):
            members = (_renumbered(member, shift) for member in source.members)
            first.sources[number] = replace(source, members=(*members,))
    tables = [each.predictions for each in (first, other) if each.predictions is not None]
    return replace(first, predictions=np.concatenate(tables) if tables else None), other.tensors


def _shifted(other: Checkpoint, sources: list[Source], shift: int) -> Checkpoint:
    # A comparison is left out with the tensor whose very pieces it has, so those stay shared.
    renumbered = cache(lambda tensor: _renumbered(tensor, shift))

    def moved(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: renumbered(tensor) for name, tensor in tensors.items()}

    checks = [
        replace(check, first=renumbered(check.first), second=renumbered(check.second))
        for check in other.comparisons
    ]
    return replace(
        other,
        sources=sources,
        components={at: _shifted(part, sources, shift) for at, part in other.components.items()},
        tensors=moved(other.tensors),
        opaque=moved(other.opaque),
        side_files=moved(other.side_files),
        comparisons=checks,
        training=Training(),
        predictions=None
        if other.predictions is None
        else other.predictions + ints([shift, 0, 0, 0]),
    )


def _renumbered(tensor: Tensor, first: int) -> Tensor:
    if first == 0:
        return tensor
    pieces = tensor.pieces.copy()
    source = pieces.source
    source[source != ZEROS] += first
    return replace(tensor, pieces=pieces)


def in_rank_order(
    folder: Folder,
    found: Sequence[tuple[re.Match[str], StoredFile]],
    count: int | None = None,
    width: int = 0,
) -> list[StoredFile]:
    """Return a file for each of `count` ranks, or of those up to the highest that has one.

    Each match has a group `rank`. All names must be the same but for that, of `width` digits.
    """
    first = found[0][0]
    before, after = first.string[: first.start("rank")], first.string[first.end("rank") :]
    count = max(int(match["rank"]) for match, _ in found) + 1 if count is None else count
    limits.require_at_most(count, limits.MAX_RANKS, "ranks", folder.url)
    names = [f"{before}{rank:0{width}}{after}" for rank in range(count)]
    if strays := sorted({file.name for _, file in found}.difference(names)):
        raise DamagedCheckpointError(
            f"{folder.url} holds {some_names(strays)} beside {first.string}, and they are not of "
            f"one save on {count} ranks. Move the files of the other save away."
        )
    return [folder.file(name, f"a save on {count} ranks") for name in names]
