"""The redistribution steps of each group of like tensors, in words, for `plan --explain`."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from ray_reshard.core.arrays import Shape
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.placement import Placement
from ray_reshard.core.units import counted, format_size
from ray_reshard.report.groups import Group, group_tensors
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.sharding.collectives import CollectiveStep, Steps, redistribute, total_bytes
from ray_reshard.sharding.tiling import Distribution

_MOST_PATTERNS = 6

_MOST_RUNS = 4
_MOST_GROUPS = 3
_NUMBER = re.compile(r"(?<![^._/])([0-9]{1,9})(?![^._/])")


@dataclass(frozen=True, slots=True)
class Explanation:
    """Ranks and bytes are those of the first of `tensors`. `shape` includes any padding."""

    patterns: tuple[str, ...]
    tensors: tuple[str, ...]
    shape: Shape
    dtype: str
    source: str
    target: str
    notes: tuple[str, ...]
    steps: Steps
    without_all_to_all: Steps
    fallback: Steps

    def variants(self) -> list[tuple[str, Steps]]:
        return variants(self.steps, self.without_all_to_all, self.fallback)


def explain(source: Checkpoint, arrangement: Arrangement) -> list[Explanation]:
    return [explain_group(group) for group in group_tensors(source, arrangement)]


def explain_group(group: Group) -> Explanation:
    change = group.example
    found = redistribute(change.source, change.target, change.dtype.size)
    return Explanation(
        patterns=patterns(group.names),
        tensors=tuple(group.names),
        shape=change.target.shape,
        dtype=change.dtype.name,
        source=cut_text(change.source, change.source_placement),
        target=cut_text(change.target, change.target_placement),
        notes=tuple(_notes(group, found.obstacle)),
        steps=found.steps,
        without_all_to_all=found.without_all_to_all,
        fallback=found.fallback,
    )


def _notes(group: Group, obstacle: str | None) -> Iterator[str]:
    first = group.example
    if first.transformed:
        yield "Made by a transform, which each source rank first applies to its own part."
    if obstacle is not None:
        yield f"Only the fallback applies: {obstacle}."
    if not all(
        change.source.ranks == first.source.ranks and change.target.ranks == first.target.ranks
        for change in group.changes
    ):
        name = printable(first.names[0])
        yield f"Shown on the ranks of {name}; other tensors use other ranks."


def describe(explanations: Sequence[Explanation]) -> str:
    return "\n\n".join("\n".join(_lines(explanation)) for explanation in explanations)


def _lines(explanation: Explanation) -> Iterator[str]:
    patterns = explanation.patterns
    yield from map(printable, patterns[:_MOST_PATTERNS])
    if len(patterns) > _MOST_PATTERNS:
        yield f"and {len(patterns) - _MOST_PATTERNS:,} more"
    count = counted(len(explanation.tensors), "tensor")
    yield f"  {count} of {explanation.dtype} {list(explanation.shape)}"
    yield f"  From: {explanation.source}"
    yield f"  To:   {explanation.target}"
    yield from (f"  {note}" for note in explanation.notes)
    for title, steps in explanation.variants():
        yield f"  {title}"
        rows = [(f"{n}.", *step_row(step)) for n, step in enumerate(steps, 1)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        yield from (f"    {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in rows)


def printable(name: str) -> str:
    """Escape a name if need be.

    A name from a checkpoint may hold a terminal's control sequences.
    """
    return name if name.isprintable() else ascii(name)


def rank_list(ranks: Collection[int]) -> str:
    """Return ranks as runs, such as "0-3,8"."""
    runs = []
    for _, members in groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in members]
        runs.append(f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)))
    if len(runs) > _MOST_RUNS:
        runs[_MOST_RUNS - 2 : -1] = ["..."]
    return ",".join(runs)


def patterns(names: Iterable[str]) -> tuple[str, ...]:
    """Write names that differ only in their numbers as one, such as "layers.{0-31}.bias"."""
    alike: dict[tuple[str, ...], list[list[str]]] = {}
    for name in names:
        parts = _NUMBER.split(name)
        alike.setdefault(tuple(parts[::2]), []).append(parts)
    return tuple(
        "".join(_either(set(column)) for column in zip(*members, strict=True))
        for members in alike.values()
    )


def _either(texts: set[str]) -> str:
    return texts.pop() if len(texts) == 1 else f"{{{rank_list(set(map(int, texts)))}}}"


def cut_text(cut: Distribution, placement: Placement | None) -> str:
    ranks, boxes = cut.ranks, cut.holders()
    if not ranks:
        return "no stored elements"
    shapes = {box.shape for box in boxes}
    size = f"of {list(min(shapes))}" if len(shapes) == 1 else "of unequal size"
    what = "whole" if shapes == {cut.shape} else f"{counted(len(boxes), 'part')} {size}"
    where = f"on rank{'s' if len(ranks) > 1 else ''} {rank_list(ranks)}"
    return f"{what} {where}{'' if placement is None else _mesh_axes(placement)}"


def _mesh_axes(placement: Placement) -> str:
    sizes, cuts = placement.mesh.axes, []
    for dimension, axes in enumerate(placement.shard):
        every = axes if dimension else (*axes, *placement.storage)
        if names := [printable(axis) for axis in every if sizes[axis] > 1]:
            cuts.append(f"dimension {dimension} by {' and '.join(names)}")
    return f" ({', '.join(cuts)})" if cuts else ""


def step_row(step: CollectiveStep) -> tuple[str, str, str, str]:
    """Return the action, the rank groups, the slice before and after, and the bytes."""
    before, after = (
        "own parts" if shape is None else str(list(shape))
        for shape in (step.slice_shape, step.result_shape)
    )
    moved = f"{format_size(step.bytes_per_rank)} a rank" if step.total_bytes else "local"
    return (
        _action(step),
        _groups(step),
        before if before == after else f"{before} -> {after}",
        moved,
    )


def _action(step: CollectiveStep) -> str:
    return {
        "split": f"split dimension {step.split_dimension}",
        "all_gather": f"all-gather dimension {step.join_dimension}",
        "all_to_all": f"all-to-all, join {step.join_dimension}, split {step.split_dimension}",
        "collect": "collect the whole tensor",
        "select": "keep own parts",
    }.get(step.kind, step.kind)


def _groups(step: CollectiveStep) -> str:
    shown = [
        f"{{{group[0]} to {rank_list(group[1:])}}}"
        if step.kind == "send"
        else f"{{{rank_list(group)}}}"
        for group in step.groups[: _MOST_GROUPS + 1]
    ]
    if len(step.groups) > len(shown):
        shown[_MOST_GROUPS - 1 :] = [f"and {len(step.groups) - _MOST_GROUPS + 1:,} more"]
    return " ".join(shown)


def variants(steps: Steps, without_all_to_all: Steps, fallback: Steps) -> list[tuple[str, Steps]]:
    """Return a title and the steps of each distinct way, the cheapest first."""
    if not steps:
        return [("No steps: every rank has its part already", ())]
    titles = {steps: "Steps, which are the fallback" if steps == fallback else "Steps"}
    is_fallback = without_all_to_all == fallback
    titles.setdefault(without_all_to_all, f"Without all-to-all{', the fallback' * is_fallback}")
    titles.setdefault(fallback, "Fallback")
    return [(f"{title}: {_moved(way)}", way) for way, title in titles.items()]


def _moved(steps: Steps) -> str:
    total = total_bytes(steps)
    return f"{format_size(total)} moved per tensor" if total else "no traffic"
