"""The figures of `stats`, and what they show across the steps of a run."""

import heapq
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

_JUMPS = 5


@dataclass(frozen=True, slots=True, kw_only=True)
class TensorStats:
    """`norm`, `mean` and `max_abs` are those of the finite elements, and 0 if there are none."""

    norm: float
    mean: float
    max_abs: float
    nan: int
    inf: int
    zeros: int
    elements: int
    dtype: str
    optimizer: bool
    """Whether it is an optimizer's state."""

    @property
    def is_finite(self) -> bool:
        return not (self.nan or self.inf)

    @property
    def is_trained(self) -> bool:
        """Integers and an optimizer's single numbers only count, and their sizes tell nothing."""
        return "float" in self.dtype and not (self.optimizer and self.elements == 1)


@dataclass(frozen=True, slots=True, kw_only=True)
class CheckpointStats:
    source: str
    step: int | None
    finite: bool
    tensors: dict[str, TensorStats]


@dataclass(frozen=True, slots=True, kw_only=True)
class NotFinite:
    """A checkpoint, and its tensors that hold a NaN or an infinity."""

    source: str
    step: int | None
    tensors: list[str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Jump:
    """How a tensor's norm changed from the checkpoint before `source` to that one."""

    tensor: str
    source: str
    step: int | None
    before: float
    after: float

    @property
    def size(self) -> float:
        return abs(math.log(self.after) - math.log(self.before)) if self.after else math.inf


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """The result of `stats`."""

    finite: bool
    first_not_finite: NotFinite | None
    jumps: list[Jump]
    """The largest of the weights, and then those of the optimizer's state, which moves more."""
    skipped: dict[str, str]
    """The steps of a run that could not be read, and why."""
    checkpoints: list[CheckpointStats]


def summarize(checkpoints: list[CheckpointStats], skipped: dict[str, str]) -> Stats:
    first = None
    if bad := next((each for each in checkpoints if not each.finite), None):
        names = [name for name, tensor in bad.tensors.items() if not tensor.is_finite]
        first = NotFinite(source=bad.source, step=bad.step, tensors=names)
    jumps = [
        jump
        for of_optimizer in (False, True)
        for jump in heapq.nlargest(_JUMPS, _jumps(checkpoints, of_optimizer), lambda j: j.size)
    ]
    return Stats(
        finite=first is None,
        first_not_finite=first,
        jumps=jumps,
        skipped=skipped,
        checkpoints=checkpoints,
    )


def _jumps(checkpoints: Sequence[CheckpointStats], of_optimizer: bool) -> Iterator[Jump]:
    """Biases and moments begin as zeros, so leaving 0 is no jump."""
    for earlier, later in pairwise(checkpoints):
        for name, new in later.tensors.items():
            old = earlier.tensors.get(name)
            if not (old and new.is_trained and new.optimizer == of_optimizer):
                continue
            if old.is_finite and new.is_finite and old.norm not in (0, new.norm, math.inf):
                yield Jump(
                    tensor=name,
                    source=later.source,
                    step=later.step,
                    before=old.norm,
                    after=new.norm,
                )


def joint_norm(tensors: Collection[TensorStats]) -> float:
    return math.hypot(*(tensor.norm for tensor in tensors))


def labels_of(checkpoints: Sequence[CheckpointStats]) -> dict[str, str]:
    """Return what people call each source: its step, if all have different ones."""
    steps = {each.step for each in checkpoints} - {None}
    has_steps = len(steps) == sum(each.step is not None for each in checkpoints)
    return {
        each.source: f"step {each.step}" if has_steps and each.step is not None else each.source
        for each in checkpoints
    }
