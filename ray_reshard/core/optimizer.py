"""Recognising an optimizer's tensors and moving averages by name, so that they follow a weight."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from ray_reshard.core.errors import UnsupportedError
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.wrappers import PREFIXES

MASTER, AVERAGE = "master", "average"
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
# What people call a moving average. Inside a model, a module of such a name is no copy of it.
_MARKED = re.compile(
    r"(?P<outer>(?:(?:model|module|app|state|train\w*_state|\w*state_dict|callbacks(?:\.\w+)?)\.)"
    r"{0,4}?)(?:(?:(?:\w*_)?(?i:ema|swa)\d*(?:_\w+)?|EMA[A-Z]\w*|averaged?_model\w*"
    r"|shadow(?:_params)?)\.)+(?:online_model\.)?"
)
_MARKS = ("ema", "Ema", "EMA", "swa", "SWA", "average", "shadow")
_OF_TORCHTITAN = re.compile(r"((?:app\.)?ema\.state\.)(.+)(\.ema_params(?:\.\w+)?)")
ONLINE = "online_model."
"""Where ema-pytorch keeps the live weights, beside their average."""
_WRAPPER = re.compile(r"(?:(?!\d+\.)[^.]+\.)*")
_MOST_AVERAGES, _SAMPLE = 8, 64


class State(NamedTuple):
    """A tensor called `before + parameter + after`, whose weight is `wrapper + parameter`."""

    before: str
    parameter: str
    after: str
    wrapper: str = ""
    is_scalar: bool = False
    is_summary: bool = False
    """Whether it stands for rows, columns or blocks, as Adafactor's and 8-bit Adam's do."""
    is_average: bool = False
    """Whether it is a moving average of the weight, or a counter of one, and no optimizer's."""

    @property
    def kind(self) -> str:
        if self.is_average:
            return AVERAGE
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
        is_moved = self.is_average and not owner.startswith(self.wrapper)
        if is_moved and owner.endswith(f".{self.parameter}"):  # Only the wrapper has changed.
            owner = self.parameter
        parameter = owner if owner == self.parameter else owner.removeprefix(self.wrapper)
        return self.before + parameter + self.after


def optimizer_states(tensors: Mapping[str, Tensor]) -> dict[str, State]:
    """Return the moments, step counts and moving averages. Their weights may be absent."""
    states, averages = {}, moving_averages(tensors)
    for name, tensor in tensors.items():
        if name in averages:
            states[name] = averages[name]
            continue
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


def average_prefix(name: str) -> str | None:
    """Return the start of a name that says it is a moving average, as `model_ema.` does."""
    return match[0] if (match := _MARKED.match(name)) else None


def without_outer_keys(prefix: str) -> str:
    """Return such a start without the keys that the whole model is nested under."""
    return prefix[match.end("outer") :] if (match := _MARKED.match(prefix)) else prefix


def parse_average(name: str) -> State | None:
    """Take a name apart that may be an average's, where the other tensors are not at hand."""
    if match := _OF_TORCHTITAN.fullmatch(name):
        return State(match[1], match[2], match[3], is_average=True)
    if (before := average_prefix(name)) is None:
        return None
    before += "module." * name.startswith("module.", len(before))
    return State(before, name.removeprefix(before), "", is_average=True)


def moving_averages(tensors: Mapping[str, Tensor]) -> dict[str, State]:
    """Return the tensors that are named as a moving average, and are a copy of weights beside them.

    A copy under any other name may be a reference policy or a teacher, and is left alone.
    """
    text = "\n".join(tensors)
    if not any(mark in text for mark in _MARKS):
        return {}
    # torch's AveragedModel is known by its counter, whatever it is called.
    counters = (name for name in tensors if f".{name}".endswith(".n_averaged"))
    counted = tuple(f"{name.removesuffix('n_averaged')}module." for name in counters)
    found: dict[str, State] = {}
    marked: defaultdict[str, list[str]] = defaultdict(list)
    live: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if match := _OF_TORCHTITAN.fullmatch(name):
            wrapper = _wrapper_of(match[2], match[1].removesuffix("ema.state."), tensors) or ""
            found[name] = State(match[1], match[2], match[3], wrapper, is_average=True)
        elif prefix := average_prefix(name) or next(filter(name.startswith, counted), None):
            marked[prefix].append(name)
        else:
            live[name] = tensor
    for prefix in sorted(marked, key=lambda prefix: not prefix.endswith(ONLINE)):
        own = {name: tensors[name] for name in marked[prefix]}
        if copies := _copies(own, prefix, live):
            found |= copies | _counters(tensors, prefix, copies)
        elif prefix.endswith(ONLINE):
            live |= own
    return found


def _copies(marked: dict[str, Tensor], prefix: str, live: Mapping[str, Tensor]) -> dict[str, State]:
    """One prefix may hold several averages, each under a key of its own."""
    found: dict[str, State] = {}
    for _ in range(_MOST_AVERAGES):
        rest = {name: t for name, t in marked.items() if name not in found and t.size > 1}
        if (pairing := _best_pairing(rest, prefix, live)) is None:
            break
        before, wrapper = pairing
        for name in (name for name in marked if name.startswith(before) and name not in found):
            parameter = name.removeprefix(before)
            own = "" if parameter in live and wrapper + parameter not in live else wrapper
            if marked[name].size != 1 or own + parameter in live:
                found[name] = State(before, parameter, "", own, is_average=True)
    return found


def _best_pairing(
    marked: dict[str, Tensor], prefix: str, live: Mapping[str, Tensor]
) -> tuple[str, str] | None:
    """Return the two starts of names under which most of a copy has a weight of its shape."""
    sample = list(marked)[:: max(1, len(marked) // _SAMPLE)]
    best, most = None, 0
    for before, wrapper in sorted(set(_pairings(sample, prefix, live)), key=_shortest):
        own = [name for name in sample if name.startswith(before)]
        twins = ((marked[name], live.get(wrapper + name.removeprefix(before))) for name in own)
        count = sum(twin is not None and twin.shape == copy.shape for copy, twin in twins)
        if count > most and 2 * count > len(own):
            best, most = (before, wrapper), count
    return best


def _shortest(pairing: tuple[str, str]) -> tuple[int, int, str]:
    return len(pairing[0]), len(pairing[1]), pairing[1]


def _pairings(
    sample: list[str], prefix: str, live: Mapping[str, Tensor]
) -> Iterator[tuple[str, str]]:
    """Yield the starts that make a few of the names end as a weight's does.

    The copy may have up to three wrappers of its own. The model's wrapper has no number in it.
    """
    for name in {*sample[:1], *sample[len(sample) // 2 :][:1], *sample[-1:]}:
        keys = name.removeprefix(prefix).split(".")
        ends = [".".join(keys[skipped:]) for skipped in range(max(1, min(4, len(keys) - 1)))]
        alike = [other for other in live if other.endswith(ends[-1])]
        for end in ends:
            wrappers = (other.removesuffix(end) for other in alike if other.endswith(end))
            plain = (wrapper for wrapper in wrappers if _WRAPPER.fullmatch(wrapper))
            yield from ((name.removesuffix(end), wrapper) for wrapper in islice(plain, _SAMPLE))


def _counters(
    tensors: Mapping[str, Tensor], prefix: str, copies: Container[str]
) -> dict[str, State]:
    """Return the single numbers of an average: those under its prefix, and its library's beside."""
    outer = prefix[: prefix.rfind(".", 0, -1) + 1]
    beside = [f"{outer}n_averaged"]
    if f"{outer}initted" in tensors:
        beside += [f"{outer}initted", f"{outer}step"]
    return {
        name: State(outer, name.removeprefix(outer), "", is_scalar=True, is_average=True)
        for name, tensor in tensors.items()
        if (name.startswith(prefix) or name in beside) and tensor.size == 1 and name not in copies
        if name in beside or "." not in name.removeprefix(prefix)
    }
