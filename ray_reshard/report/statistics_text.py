"""The figures of `stats` as a few lines, with layers folded."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from ray_reshard.core.errors import some_names
from ray_reshard.core.folding import folded, without_numbers
from ray_reshard.core.units import counted
from ray_reshard.report.statistics import CheckpointStats, Stats, TensorStats, joint_norm, labels_of

Rows = list[tuple[str, ...]]
_MOST_TENSORS, _MOST_STEPS, _MOST_NAMES = 40, 16, 10


def tensor_rows(tensors: Mapping[str, TensorStats], *, every: bool) -> Rows:
    """Tensors whose names differ only in numbers share a row, unless just some are finite."""
    groups = defaultdict[object, list[str]](list)
    for name, tensor in tensors.items():
        groups[name if every else (without_numbers(name), tensor.is_finite)].append(name)
    chosen = [*groups.values()]
    if not every and len(chosen) > _MOST_TENSORS:
        chosen.sort(key=lambda names: tensors[names[0]].is_finite)
        del chosen[_MOST_TENSORS:]
    rows: Rows = [("tensor", "norm", "mean", "largest", "zeros", "NaN", "infinite")]
    for names in chosen:
        some, (label, *others) = [tensors[name] for name in names], _folded(names)
        zeros = sum(each.zeros for each in some) / max(1, sum(each.elements for each in some))
        spans = _span(each.norm for each in some), _span(each.mean for each in some)
        label += f" and {len(others)} like it" * bool(others)
        rows.append((label, *spans, _largest(some), f"{zeros:.1%}", *_specials(some)))
    return rows + _left_out(len(groups) - len(chosen), len(rows[0]))


def step_rows(checkpoints: Sequence[CheckpointStats], *, every: bool) -> Rows:
    """Of many steps, keep the ends and those around the first that is not finite."""
    count, labels = len(checkpoints), labels_of(checkpoints)
    bad = next((n for n, each in enumerate(checkpoints) if not each.finite), 0)
    near = sorted(range(count), key=lambda n: min(n, count - 1 - n, abs(n - bad)))
    chosen = [checkpoints[n] for n in sorted(near[: None if every else _MOST_STEPS])]
    rows: Rows = [("checkpoint", "tensors", "weights' norm", "largest weight", "NaN", "infinite")]
    for each in chosen:
        tensors = [*each.tensors.values()]
        weights = [tensor for tensor in tensors if tensor.is_trained and not tensor.optimizer]
        sizes = f"{joint_norm(weights):.6g}", _largest(weights)
        rows.append((labels[each.source], f"{len(tensors):,}", *sizes, *_specials(tensors)))
    return rows + _left_out(count - len(chosen), len(rows[0]))


def jump_rows(stats: Stats) -> Rows:
    labels = labels_of(stats.checkpoints)
    return [
        (
            jump.tensor,
            f"at {labels[jump.source]}",
            f"{jump.before:.6g} to {jump.after:.6g}",
            f"{jump.after / jump.before:.4g}x",
        )
        for jump in stats.jumps
        if f"{jump.after:.6g}" != f"{jump.before:.6g}"
    ]


def verdict(stats: Stats) -> list[str]:
    """Return the lines that say what is not finite, and where that begins."""
    count, unread = len(stats.checkpoints), len(stats.skipped)
    notes = [f"{counted(unread, 'step')} could not be read: {some_names(stats.skipped)}."]
    notes *= bool(unread)
    if (first := stats.first_not_finite) is None:
        return [*notes, f"All values are finite, in {counted(count, 'checkpoint')}."]
    where = first.source if first.step is None else f"step {first.step}, {first.source}"
    lead = "The first checkpoint that is not finite is" if count > 1 else "Not finite:"
    names = _folded(first.tensors)
    more = [f"  and {len(names) - _MOST_NAMES:,} more"] * (len(names) > _MOST_NAMES)
    return [
        *notes,
        f"{lead} {where}, in {counted(len(first.tensors), 'tensor')}:",
        *(f"  {name}" for name in islice(names, _MOST_NAMES)),
        *more,
    ]


def _folded(names: Iterable[str]) -> list[str]:
    return [name for name, _ in folded(dict.fromkeys(names))]


def _span(values: Iterable[float]) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(f"{value:.4g}" for value in (ordered[0], ordered[-1])))


def _largest(tensors: Iterable[TensorStats]) -> str:
    return f"{max((each.max_abs for each in tensors), default=0):.4g}"


def _specials(tensors: Sequence[TensorStats]) -> tuple[str, str]:
    return f"{sum(each.nan for each in tensors):,}", f"{sum(each.inf for each in tensors):,}"


def _left_out(count: int, width: int) -> Rows:
    return [(f"({count:,} more with --all)", *[""] * (width - 1))] * bool(count)
