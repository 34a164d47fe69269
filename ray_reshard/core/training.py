"""A training run in no framework's own terms: its optimizers, their groups, and its progress."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ray_reshard.core.errors import IncompleteCheckpointError, ReshardError, UnsupportedError
from ray_reshard.core.tensor import Tensor

if TYPE_CHECKING:
    from ray_reshard.core.checkpoint import Checkpoint

ADAM = ("exp_avg", "exp_avg_sq")
"""The kinds of Adam's moments."""
MUON = ("momentum_buffer",)
"""Muon's one moment, which torch, torchtitan, DeepSpeed and Megatron all update alike."""
USUAL_MUON = {
    "nesterov": True,
    "ns_coefficients": (3.4445, -4.775, 2.0315),
    "ns_steps": 5,
    "adjust_lr_fn": None,
}
"""What the first Muon does, and DeepSpeed's, under the names of torch's settings."""

Role = Literal["matrix", "embedding", "vector"]
"""What trainers usually group parameters by."""

_EMBEDDING = re.compile(r"embed|(^|\.)(wte|lm_head|output|output_layer)\.weight$")


def role_of(name: str, ndim: int) -> Role:
    if ndim < 2 or name.endswith("bias"):
        return "vector"
    return "embedding" if _EMBEDDING.search(name) else "matrix"


class Member(NamedTuple):
    """What an optimizer keeps for one parameter."""

    moments: dict[str, Tensor]
    """By kind, such as `exp_avg`. There is at least one."""
    step: int | None
    """The count by which Adam corrects its moments."""
    is_split: bool = False
    """Whether Muon takes q, k and v apart before it orthogonalises this fused weight."""

    @property
    def moment(self) -> Tensor:
        """One that stands for all, since they are moved alike."""
        return self.moments[min(self.moments)]


@dataclass(frozen=True, slots=True)
class ParamGroup:
    """Parameters that an optimizer updates with the same settings."""

    settings: dict[str, Any]
    """Under the keys of torch's optimizers. A value that is not plain is its pickle's bytes."""
    members: dict[str, Member] = field(default_factory=dict)
    """By the parameter's name."""

    @property
    def signature(self) -> str:
        """Equal for groups with equal settings, in whatever order those were saved."""
        plain = {k: v for k, v in self.settings.items() if not isinstance(v, Tensor)}
        return repr(sorted(plain.items(), key=lambda item: str(item[0])))

    @property
    def completed(self) -> "ParamGroup":
        """The group with those settings of torch's Muon that other Muons take for granted."""
        if self.algorithm != "Muon":
            return self
        return ParamGroup(USUAL_MUON | {"eps": 1e-7} | self.settings, self.members)

    @property
    def algorithm(self) -> str:
        if "ns_steps" in self.settings or self.settings.get("use_muon") is True:
            return "Muon"
        kinds = {kind for member in self.members.values() for kind in member.moments}
        return "Adam" if kinds >= set(ADAM) or ("betas" in self.settings and not kinds) else ""


@dataclass(frozen=True, slots=True)
class Optimizer:
    """One of a run's optimizers. Its groups are in the trainer's order, and of one algorithm."""

    key: str
    """What the names of its state begin with in the source, such as `optimizers.0.`."""
    groups: list[ParamGroup]


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    """What a framework reads from the values that its trainer saved beside the tensors."""

    framework: str
    optimizers: list[Optimizer]
    iteration: int | None = None
    samples: int | None = None
    source_names: frozenset[str] = frozenset()
    """The source's values that say all this. A target writes its own in their place."""
    vocabulary: int | None = None
    """How many logits the loss was taken over, if the trainer pads them."""
    differences: tuple[str, ...] = ()
    """What the source does not record, so that a resumed run may differ. Each is a sentence."""
    relist: "Callable[[Checkpoint, Run], Checkpoint] | None" = None
    """Puts new names in the source's own lists of the groups' members, if it has such lists."""

    @property
    def groups(self) -> list[ParamGroup]:
        return [group for optimizer in self.optimizers for group in optimizer.groups]

    @property
    def step(self) -> int | None:
        return usual_step(member for group in self.groups for member in group.members.values())


def by_algorithm(key: str, groups: Iterable[ParamGroup]) -> list[Optimizer]:
    """Return neighbouring groups of one algorithm as one optimizer each, as torch has them."""
    runs = groupby(groups, lambda group: group.algorithm)
    return [Optimizer(key, list(own)) for _, own in runs]


def usual_step(members: Iterable[Member]) -> int | None:
    """Return the most common count. Parameters that were not always used have taken fewer steps."""
    counts = Counter(member.step for member in members if member.step is not None)
    return max(counts, key=lambda step: (counts[step], step), default=None)


def count_in(value: Any) -> int | None:
    """Return a count of steps, which torch keeps as a float."""
    is_count = type(value) in (int, float) and 0 <= value < 1 << 62 and value == int(value)
    return int(value) if is_count else None


def state_would_be_lost(url: str, reason: str, *, is_incomplete: bool = False) -> ReshardError:
    """Return the refusal of a training target. A job waits for a source that is incomplete."""
    return (IncompleteCheckpointError if is_incomplete else UnsupportedError)(
        f"The target would lose the optimizer's state of {url}: {reason}. To convert the weights "
        "alone, and train on with a new optimizer, add --drop-optimizer."
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class OptimizerState:
    """Whether a source has an optimizer's state, and what becomes of it."""

    in_source: bool
    in_target: bool | None = None
    reason: str | None = None
    """Why the state is not in the target, or with no target why it is not read."""
    differences: list[str] = field(default_factory=list)
    """Sentences on how the target's trainer will compute otherwise, where no flag prevents it."""

    def __str__(self) -> str:
        if not self.in_source:
            return "the source has no state"
        if self.reason is None:
            return f"the source has its state{', and the target keeps it' * bool(self.in_target)}"
        fate = "which is not read" if self.in_target is None else "and the target loses it"
        return f"the source has its state, {fate}: {self.reason}"


NO_STATE = OptimizerState(in_source=False, in_target=False)
