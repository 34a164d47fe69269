"""Merging checkpoints that have the same tensors and share one list of sources."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ray_reshard.compute.average import (
    LARGEST_WEIGHT,
    checked_weights,
    is_counter,
    is_real,
    mean_of,
)
from ray_reshard.compute.slerp import slerp
from ray_reshard.compute.task_vectors import with_task_vectors
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import LayoutError, UsageError, some_names
from ray_reshard.core.tensor import Tensor
from ray_reshard.kernels.task_vectors import Keeping, Signs

log = logging.getLogger(__name__)

_USUAL_DENSITY = 0.5


class _OnTaskVectors(NamedTuple):
    """What a method keeps of each model's difference from the base, and which signs it adds."""

    keeps: Keeping
    signs: Signs


_WITH_BASE = {
    "task-arithmetic": _OnTaskVectors("all", "any"),
    "ties": _OnTaskVectors("largest", "elected mean"),
    "dare": _OnTaskVectors("random", "any"),
    "dare-ties": _OnTaskVectors("random", "elected"),
}


@dataclass(frozen=True, slots=True)
class Merge:
    """A method with its settings, which suit it and the number of sources."""

    method: str
    weights: tuple[float, ...]
    density: float
    seed: int

    @staticmethod
    def of(
        method: str,
        count: int,
        weights: Sequence[float] | None,
        density: float | None = None,
        seed: int | None = None,
    ) -> "Merge":
        keeps = _WITH_BASE[method].keeps if method in _WITH_BASE else "all"
        if density is not None and keeps == "all":
            raise UsageError(f"--method {method} keeps every element, so drop --density.")
        if seed is not None and keeps != "random":
            raise UsageError(f"--method {method} chooses nothing at random, so drop --seed.")
        if density is not None and not 0 < density <= 1:
            raise UsageError("--density is the share that is kept: above 0, and at most 1.")
        if (count != 2 and method == "slerp") or (count < 2 and method == "linear"):
            more = " or more" * (method == "linear")
            raise UsageError(f"--method {method} takes two sources{more}, and was given {count}.")
        return Merge(method, _weights(method, count, weights), density or _USUAL_DENSITY, seed or 0)

    @property
    def needs_base(self) -> bool:
        return self.method in _WITH_BASE

    def of_floats(
        self, checkpoint: Checkpoint, name: str, tensors: Sequence[Tensor], own_name: str
    ) -> Tensor:
        """Return one tensor of any merge but the linear one. The base's comes last."""
        if not self.needs_base:
            return slerp(checkpoint, name, tensors, self.weights[1] / sum(self.weights))
        how, seed = _WITH_BASE[self.method], f"{self.seed} {own_name}"
        return with_task_vectors(checkpoint, name, tensors, self.weights, how, self.density, seed)


def _weights(method: str, count: int, weights: Sequence[float] | None) -> tuple[float, ...]:
    """Where they are divided by their sum, they are held to what a mean asks of them."""
    if method == "ties" and any(weight < 0 for weight in weights or ()):
        raise UsageError(
            "--method ties divides by the weights that agree, which would undo a negative one. To "
            "subtract a model, use task-arithmetic, dare or dare-ties."
        )
    if weights is None or len(weights) != count or method in ("linear", "slerp", "ties"):
        return (*checked_weights(weights, count),)
    if not all(math.isfinite(weight) and abs(weight) <= LARGEST_WEIGHT for weight in weights):
        raise UsageError("--weights must be finite numbers. 1 adds all of a model's difference.")
    return (*map(float, weights),)


def disagreement(checkpoints: Sequence[Checkpoint]) -> str | None:
    """Return the first reason why these cannot be merged tensor by tensor."""
    first, *others = checkpoints
    for other in others:
        if other.naming != first.naming:
            return f"{first.url} and {other.url} have the names of different frameworks"
        for one, two in ((first, other), (other, first)):
            if names := [name for name in one.tensors if name not in two.tensors]:
                return f"Tensor {some_names(names)} is in {one.url} but not in {two.url}"
        for name, tensor in first.tensors.items():
            if _form(twin := other.tensors[name]) != _form(tensor):
                found = [
                    f"{t.dtype} {list(t.shape)}{', fused' * bool(t.fusion)}" for t in (tensor, twin)
                ]
                return (
                    f"Tensor {name!r} is {found[0]} in {first.url}, but {found[1]} in {other.url}"
                )
    return None


def merge(
    checkpoints: Sequence[Checkpoint], how: Merge, own_name: Callable[[str], str]
) -> Checkpoint:
    """The config, the side files and each tensor's dtype are the first one's. A base comes last.

    Random choices go by a tensor's `own_name`, which is the same for the copies of a tied weight.
    """
    if cause := disagreement(checkpoints):
        verb = "Average" if how.method == "linear" else "Merge"
        raise LayoutError(f"{cause}. {verb} checkpoints of one model, or use --exclude.")
    first, *others = checkpoints
    checks = [check for checkpoint in checkpoints for check in checkpoint.comparisons]
    first, urls = replace(first, comparisons=checks), [each.url for each in checkpoints]
    tensors, means = {}, dict[object, Tensor]()
    for name, tensor in first.tensors.items():
        twins = [checkpoint.tensors[name] for checkpoint in checkpoints]
        # What is one tensor under two names stays so.
        key = (tensor.shape, tensor.dtype, *(twin.pieces.table.tobytes() for twin in twins))
        if key not in means:
            means[key] = (
                how.of_floats(first, name, twins, own_name(name))
                if how.method != "linear" and is_real(tensor) and tensor.size
                else mean_of(first, name, twins, how.weights, urls)
            )
        tensors[name] = means[key]
    if counters := [name for name, tensor in tensors.items() if is_counter(name, tensor)]:
        log.info("Took %s from %s: a counter has no mean.", some_names(counters), first.url)
    differing = {
        name: "it differs between the checkpoints"
        for name, value in first.values.items()
        if any(repr(other.values.get(name, value)) != repr(value) for other in others)
    }
    return replace(
        first,
        tensors=tensors,
        values={name: value for name, value in first.values.items() if name not in differing},
        opaque={},
        skipped=first.skipped | dict.fromkeys(first.opaque, "it has no mean") | differing,
    )


def _form(tensor: Tensor) -> object:
    return tensor.shape, tensor.fusion, tensor.dtype.is_float or tensor.dtype
