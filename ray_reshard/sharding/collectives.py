"""The collective steps that change the cut of a tensor on a live cluster, and what each costs."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

from ray_reshard.core.arrays import Shape
from ray_reshard.core.shape_algebra import NoRefinementError
from ray_reshard.sharding.tiling import (
    Axes,
    Distribution,
    Groups,
    IrregularCutError,
    Tiling,
    on_one_matrix,
    on_one_shape,
)

Kind = Literal["split", "all_gather", "all_to_all", "reshape", "send", "collect", "select"]


@dataclass(frozen=True, slots=True)
class CollectiveStep:
    """What each of `groups` does; docs/reference/plans.md defines the kinds.

    `slice_shape` is a rank's slice before the step and `result_shape` after it, or None where
    ranks differ. `bytes_per_rank` is the most that one rank receives.
    """

    kind: Kind
    groups: Groups
    slice_shape: Shape | None
    result_shape: Shape | None
    split_dimension: int | None = None
    join_dimension: int | None = None
    bytes_per_rank: int = 0
    total_bytes: int = 0


Steps = tuple[CollectiveStep, ...]


def total_bytes(steps: Iterable[CollectiveStep]) -> int:
    return sum(step.total_bytes for step in steps)


class StepBuilder:
    """Records steps, and follows the tiling that they lead to."""

    def __init__(self, tiling: Tiling, item_size: int) -> None:
        self.tiling, self._item_size = tiling, item_size
        self._steps: list[CollectiveStep] = []

    def split(self, dimension: int, axes: Axes) -> None:
        after = self.tiling.with_axes(dimension, self.tiling.axes[dimension] + axes)
        self._add("split", self.tiling.groups(axes), after, 0, split=dimension)

    def all_gather(self, dimension: int, count: int = 1) -> None:
        """Undo the cuts of a dimension's last `count` axes."""
        axes = self.tiling.axes[dimension]
        groups, after = self.tiling.groups(axes[-count:]), self._without(dimension, count)
        received = self._slice_bytes * (len(groups[0]) - 1)
        self._add("all_gather", groups, after, received, join=dimension)

    def all_to_all(self, *, split: int, join: int) -> None:
        """Move the last axis of dimension `join` to dimension `split`."""
        axes = self.tiling.axes[join][-1:]
        groups = self.tiling.groups(axes)
        after = self._without(join, 1).with_axes(split, self.tiling.axes[split] + axes)
        received = self._slice_bytes - self._slice_bytes // len(groups[0])
        self._add("all_to_all", groups, after, received, split=split, join=join)

    def view_as(self, tiling: Tiling) -> None:
        """Go on with another description of the same elements on the same ranks."""
        if tiling.slice_shape != self.tiling.slice_shape:
            self._add("reshape", (tiling.ranks,), tiling, 0)
        self.tiling = tiling

    def send(self, sender_of: Mapping[int, int], after: Tiling) -> None:
        receivers: dict[int, list[int]] = {}
        for rank, sender in sender_of.items():
            if rank != sender:
                receivers.setdefault(sender, []).append(rank)
        if receivers:
            groups = tuple((sender, *ranks) for sender, ranks in receivers.items())
            self._add("send", groups, after, self._slice_bytes)
        self.tiling = after

    def finish(self, ranks: Sequence[int]) -> Steps:
        """Return the steps, less the groups whose result never reaches one of `ranks`."""
        needed, steps = set(ranks), []
        for step in reversed(self._steps):
            sending = step.kind == "send"
            groups = tuple(group for group in step.groups if not needed.isdisjoint(group[sending:]))
            receivers = [rank for group in groups for rank in group[sending:]]
            needed.update(*groups)
            total = step.bytes_per_rank * len(receivers)
            steps.append(replace(step, groups=groups, total_bytes=total))
        return tuple(step for step in reversed(steps) if step.groups)

    @property
    def _slice_bytes(self) -> int:
        return math.prod(self.tiling.slice_shape) * self._item_size

    def _without(self, dimension: int, count: int) -> Tiling:
        return self.tiling.with_axes(dimension, self.tiling.axes[dimension][:-count])

    def _add(
        self,
        kind: Kind,
        groups: Groups,
        after: Tiling,
        received: int,
        *,
        split: int | None = None,
        join: int | None = None,
    ) -> None:
        shapes = self.tiling.slice_shape, after.slice_shape
        self._steps.append(CollectiveStep(kind, groups, *shapes, split, join, received))
        self.tiling = after


def sweep_to(route: StepBuilder, target: Tiling, *, all_to_all: bool) -> None:
    while route.tiling.axes != target.axes:
        if not (
            _split_free_axes(route, target)
            or _move_an_axis(route, target, all_to_all=all_to_all)
            or _gather_unused_axes(route, target)
        ):
            # The dimensions that are left wait on each other in a cycle.
            route.all_gather(_miscut(route.tiling, target)[0])


def _next_axes(now: Tiling, target: Tiling) -> dict[int, int]:
    """Return the axis to cut by next, for each dimension that is cut rightly so far."""
    return {
        dimension: wanted[len(axes)]
        for dimension, (axes, wanted) in enumerate(zip(now.axes, target.axes, strict=True))
        if axes != wanted and axes == wanted[: len(axes)]
    }


def _miscut(now: Tiling, target: Tiling) -> list[int]:
    return [d for d, axes in enumerate(now.axes) if axes != target.axes[d][: len(axes)]]


def _split_free_axes(route: StepBuilder, target: Tiling) -> bool:
    used = {axis for axes in route.tiling.axes for axis in axes}
    free = {d: axis for d, axis in _next_axes(route.tiling, target).items() if axis not in used}
    for dimension, axis in free.items():
        route.split(dimension, (axis,))
    return bool(free)


def _move_an_axis(route: StepBuilder, target: Tiling, *, all_to_all: bool) -> bool:
    last_of = {axes[-1]: dimension for dimension, axes in enumerate(route.tiling.axes) if axes}
    for dimension, axis in _next_axes(route.tiling, target).items():
        if axis in last_of:
            if all_to_all:
                route.all_to_all(split=dimension, join=last_of[axis])
            else:
                route.all_gather(last_of[axis])
                route.split(dimension, (axis,))
            return True
    return False


def _gather_unused_axes(route: StepBuilder, target: Tiling) -> bool:
    """Gather one that blocks a dimension if there is one: the others can wait for a split."""
    now, wanted = route.tiling, {axis for axes in target.axes for axis in axes}
    unused = [d for d in _miscut(now, target) if now.axes[d][-1] not in wanted]
    if unused:
        route.all_gather(max(unused, key=lambda dimension: bool(target.axes[dimension])))
    return bool(unused)


@dataclass(frozen=True, slots=True)
class Redistribution:
    """Three lists of steps that give the same shards. With an `obstacle`, all are the fallback."""

    steps: Steps
    without_all_to_all: Steps
    fallback: Steps
    obstacle: str | None = None


def redistribute(source: Distribution, target: Distribution, item_size: int) -> Redistribution:
    """Find the steps between two cuts.

    Both are brought to a common device matrix: 2x4 and 4x2 become 2x2x2. Then, until the cuts
    agree, the first of these that is possible is done: split by a free axis, move an axis with an
    all-to-all, or gather one. The result is the best of the routes tried, and no proven minimum.
    """
    if len(target.rank) == 0:
        return Redistribution((), (), ())
    tilings = []
    for side, cut in (("source", source), ("target", target)):
        try:
            tilings.append(Tiling.of_cut(cut))
        except IrregularCutError as error:
            fallback = _collect_and_select(source, target, item_size)
            if source.equals(target):
                return Redistribution((), (), fallback)
            obstacle = f"the {side} has {error}, which no device matrix describes"
            return Redistribution(fallback, fallback, fallback, obstacle)
    return _between_tilings(tilings[0], tilings[1], item_size)


def _between_tilings(source: Tiling, target: Tiling, item_size: int) -> Redistribution:
    fallback = _gather_everything(source, target, item_size)
    gathers = list(_routes(source, target, item_size, all_to_all=False))
    if not gathers:
        obstacle = f"{_matrix(source)} and {_matrix(target)} ranks have no common refinement"
        return Redistribution(fallback, fallback, fallback, obstacle)
    without = min(*gathers, fallback, key=_cost)
    best = min(without, *_routes(source, target, item_size, all_to_all=True), key=_cost)
    return Redistribution(best, without, fallback)


def _matrix(tiling: Tiling) -> str:
    return "x".join(map(str, tiling.matrix))


def _cost(steps: Steps) -> tuple[int, int]:
    return total_bytes(steps), len(steps)


def _routes(source: Tiling, target: Tiling, item_size: int, *, all_to_all: bool) -> Iterator[Steps]:
    """Yield a route for each way to match the ranks and to view the tensor that has one."""
    fewer, more = sorted((len(source.ranks), len(target.ranks)))
    if more % fewer:
        return
    for major, reshape in product((True, False) if fewer < more else (True,), (False, True)):
        with suppress(NoRefinementError):
            route = StepBuilder(source, item_size)
            # The collectives run on the side with more ranks; the other's cut is repeated there.
            if len(source.ranks) < more:
                _spread(route, target.ranks, major=major)
            goal = target.repeated(route.tiling.ranks, major=major)
            start, end = on_one_matrix(route.tiling, goal)
            if reshape:
                start, end = on_one_shape(start, end)
            route.view_as(start)
            sweep_to(route, end, all_to_all=all_to_all)
            route.view_as(goal)
            _hand_over(route, target, major=major)
            yield route.finish(target.ranks)


def _copies(ranks: tuple[int, ...], count: int, *, major: bool) -> list[tuple[int, ...]]:
    """Deal ranks into `count` sets that hold the same part, as `Tiling.repeated` has them."""
    size = len(ranks) // count
    return [ranks[n::count] if major else ranks[n * size : (n + 1) * size] for n in range(count)]


def _spread(route: StepBuilder, ranks: tuple[int, ...], *, major: bool) -> None:
    now = route.tiling
    sets = zip(now.ranks, _copies(ranks, len(now.ranks), major=major), strict=True)
    senders = {rank: sender for sender, receivers in sets for rank in receivers}
    route.send(senders, now.repeated(ranks, major=major))


def _hand_over(route: StepBuilder, target: Tiling, *, major: bool) -> None:
    copies = _copies(route.tiling.ranks, len(target.ranks), major=major)
    sets = zip(target.ranks, copies, strict=True)
    route.send({rank: rank if rank in holders else holders[0] for rank, holders in sets}, target)


def _gather_everything(source: Tiling, target: Tiling, item_size: int) -> Steps:
    route = StepBuilder(source, item_size)
    for dimension, axes in enumerate(source.axes):
        if axes:
            route.all_gather(dimension, len(axes))
    holders = set(source.ranks)
    newcomers = [rank for rank in target.ranks if rank not in holders]
    senders = {rank: source.ranks[n % len(holders)] for n, rank in enumerate(newcomers)}
    route.send(senders, Tiling(target.shape, target.matrix, ((),) * len(target.axes), target.ranks))
    for dimension, axes in enumerate(target.axes):
        if axes:
            route.split(dimension, axes)
    return route.finish(target.ranks)


def _collect_and_select(source: Distribution, target: Distribution, item_size: int) -> Steps:
    held: Counter[int] = Counter()
    for rank, box in source.boxes():
        held[rank] += box.size
    # Copies may be cut otherwise than their original, and then their boxes overlap.
    stored = min(sum(box.size for box in source.holders()), math.prod(source.shape))
    received = [(stored - held[rank]) * item_size for rank in target.ranks]
    everyone = tuple(sorted({*source.ranks, *target.ranks}))
    return (
        CollectiveStep(
            "collect", (everyone,), None, source.shape, None, None, max(received), sum(received)
        ),
        CollectiveStep("select", (target.ranks,), source.shape, None),
    )
