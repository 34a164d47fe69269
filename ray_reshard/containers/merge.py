"""Making one checkpoint of files that were read apart."""

from dataclasses import replace
from functools import cache

from ray_reshard.core.arrays import ints
from ray_reshard.core.checkpoint import Checkpoint, Training
from ray_reshard.core.sources import ZEROS
from ray_reshard.core.tensor import Tensor

# Ranks that disagree on one of these were saved at different times.
_STEP_COUNTS = {"step", "steps", "global_step", "global_steps", "step_num", "iteration", "iter"}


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
            if name in _STEP_COUNTS:
                checkpoint.absent[name] = "the files state different values for it"
    for name in checkpoint.skipped.keys() & checkpoint.values.keys():
        del checkpoint.values[name]
    return {name: _renumbered(tensor, first) for name, tensor in part.tensors.items()}


def joining(first: Checkpoint, other: Checkpoint) -> Checkpoint:
    """Add another checkpoint's sources to the first's, and return it as a user of that list."""
    shift = len(first.sources)
    first.sources.extend(other.sources)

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
        sources=first.sources,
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
