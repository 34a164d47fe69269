"""Recognising an optimizer's tensors by name, so that they can follow their parameter."""

import re
from collections.abc import Container, Mapping
from typing import NamedTuple

from ray_reshard.core.errors import UnsupportedError
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.wrappers import PREFIXES

MASTER = "master"
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg")
_PADDLE_MOMENTS = ("moment1_0", "moment2_0", "moment2_max_0")
_PADDLE_COUNTS = ("beta1_pow_acc_0", "beta2_pow_acc_0")
_COUNT_SUFFIXES = (".step", *(mark + leaf for leaf in _PADDLE_COUNTS for mark in "._"))
_SUFFIXES = (
    *(f".{leaf}" for leaf in _MOMENTS),
    *(mark + leaf for leaf in _PADDLE_MOMENTS for mark in "._"),
    *_COUNT_SUFFIXES,
)
_MASTERS = ("optimizer.state.param.", "optimizer.state.fp32_param.")
_PREFIXES = (
    *("adam_m.", "adam_v.", "moment1.", "moment2.", "moments."),
    *(f"optimizer.state.{kind}." for kind in _MOMENTS),
    *_MASTERS,
    *(f"{outer}{kind}." for outer in ("", "optim.", "optimizer.") for kind in _MOMENTS),
)
_CONTAINER = re.compile(
    r"((?:\w+\.)*?)(?:\w*optim\w*\.(?:(?:\d+\.)?(?:\w+\.)?state\.)?|\w+\.state\.)|state\."
)
_OPTIMIZERS = re.compile(
    r"(app\.)?((\w+_)?optim(izer)?s?(_?\d+|_states?|_state_dict)?|opt_state)(\.|$)"
)


class State(NamedTuple):
    """A tensor called `before + parameter + after`, whose weight is `wrapper + parameter`."""

    before: str
    parameter: str
    after: str
    wrapper: str = ""
    is_scalar: bool = False
    is_summary: bool = False
    """Whether it stands for rows, columns or blocks, as Adafactor's and 8-bit Adam's do."""

    @property
    def kind(self) -> str:
        return MASTER if self.is_master else self.after[1:] or self.before.split(".")[-2]

    @property
    def owner(self) -> str:
        return self.wrapper + self.parameter

    @property
    def is_count(self) -> bool:
        return self.is_scalar or self.after in _COUNT_SUFFIXES

    @property
    def is_master(self) -> bool:
        """Whether it is the weight itself, in the optimizer's precision."""
        return self.before in _MASTERS

    def name_for(self, owner: str) -> str:
        """Return what this state would be called for another weight."""
        parameter = owner if owner == self.parameter else owner.removeprefix(self.wrapper)
        return self.before + parameter + self.after


def optimizer_states(tensors: Mapping[str, Tensor]) -> dict[str, State]:
    """Return the moments and step counts among the tensors. Their weights may be absent."""
    states = {}
    for name, tensor in tensors.items():
        state = parse_state(name, tensors) or _of_another_optimizer(name, tensors)
        if state is None or (state.is_count and tensor.size > 1):
            continue
        weight = None if state.is_count else tensors.get(state.owner)
        if weight is not None and weight.ndim and not tensor.ndim:
            state = state._replace(is_scalar=True)
        elif weight is not None and (tensor.shape != weight.shape or tensor.dtype.size == 1):
            state = state._replace(is_summary=True)
        states[name] = state
    return states


def _of_another_optimizer(name: str, weights: Container[str]) -> State | None:
    """Whatever an optimizer keeps under a weight's name is that weight's state."""
    container = _CONTAINER.match(name) if "state." in name else None
    if container is None or not container[0].endswith("state."):
        return None
    parameter, _, kind = name.removeprefix(container[0]).rpartition(".")
    wrapper = _wrapper_of(parameter, container[1] or "", weights)
    return None if wrapper is None else State(container[0], parameter, f".{kind}", wrapper)


def _wrapper_of(parameter: str, outer: str, weights: Container[str]) -> str | None:
    """The model lies beside its optimizer, in `outer`, or beside something that holds it."""
    while True:
        for wrapper in PREFIXES:
            if outer + wrapper + parameter in weights:
                return outer + wrapper
        if not outer:
            return None
        outer = outer[: outer.rfind(".", 0, -1) + 1]


def is_optimizers(name: str) -> bool:
    """Whether a tensor or a value lies under one of the usual keys of an optimizer."""
    return "opt" in name and _OPTIMIZERS.match(name) is not None


def cannot_follow(name: str, state: State, what: str) -> UnsupportedError:
    glob = f"{state.before}*" if state.before else f"*{state.after}"
    return UnsupportedError(
        f"The optimizer's {name!r} is factored or quantised, as Adafactor's and 8-bit Adam's state "
        f"is, and cannot follow {state.owner!r} when that is {what}. Keep that weight as it is, or "
        f"start the optimizer anew with --drop-optimizer or --exclude '{glob}'."
    )


def parse_state(name: str, weights: Container[str] = ()) -> State | None:
    outer = before = after = ""
    if name.startswith(_PREFIXES):
        before = next(filter(name.startswith, _PREFIXES))
    elif name.endswith(_SUFFIXES):
        after = next(filter(name.endswith, _SUFFIXES))
        if container := _CONTAINER.match(name.removesuffix(after)):
            before, outer = container[0], container[1] or ""
    else:
        return None
    parameter = name[len(before) : len(name) - len(after)]
    return State(before, parameter, after, _wrapper_of(parameter, outer, weights) or "")
