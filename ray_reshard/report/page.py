"""One self-contained page that draws a plan, for `plan --html`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from string import Template
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ray_reshard.core.arrays import Ints
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.units import counted, format_size
from ray_reshard.planner.segments import overlaps
from ray_reshard.report.assets import asset, digest
from ray_reshard.report.explain import Explanation, explain_group, rank_list, step_row
from ray_reshard.report.groups import Change, group_tensors
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.sharding.collectives import total_bytes
from ray_reshard.sharding.tiling import Distribution

_MOST_PATTERNS = 4
_MOST_COLOURS = 4

MOST_BINS = 64


def render(source: Checkpoint, arrangement: Arrangement, totals: Mapping[str, int]) -> str:
    """Return the HTML page of a plan. Totals whose key has "bytes" in it are shown as sizes."""
    groups = group_tensors(source, arrangement)
    changes = [change for group in groups for change in group.changes]
    last = max((int(change.source.rank.max(initial=0)) for change in changes), default=0)
    source_ranks = max(last + 1, source.mesh.size if source.mesh else 1)
    cut = source.mesh or counted(source_ranks, "rank")
    explained = sorted(((explain_group(group), group.example) for group in groups), key=_busiest)
    data = {
        "url": source.url,
        "source": f"{cut} ({source.stored_format} format)",
        "target": str(arrangement.mesh),
        "totals": [_total(key, value) for key, value in totals.items()],
        "rankBytes": bytes_per_rank(changes, arrangement.mesh.size),
        "traffic": asdict(traffic(changes, source_ranks, arrangement.mesh.size)),
        "groups": [_card(*pair) for pair in explained],
    }
    style, script = asset("page.css"), asset("page.js")
    return Template(asset("page.html")).substitute(
        style=style,
        script=script,
        style_hash=digest(style),
        script_hash=digest(script),
        # With no "<" in the data, no name can end its script element or open a comment.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _total(key: str, value: int) -> tuple[str, str]:
    is_size = "bytes" in key
    return key.removesuffix("_bytes").replace("_", " "), format_size(
        value
    ) if is_size else f"{value:,}"


def _busiest(pair: tuple[Explanation, Change]) -> int:
    return -total_bytes(pair[0].steps) * len(pair[0].tensors)


def _card(explanation: Explanation, change: Change) -> dict[str, Any]:
    stored = int(change.target.sizes.sum()) * change.dtype.size * len(explanation.tensors)
    count, shown = counted(len(explanation.tensors), "tensor"), _dimensions(change)
    notes = list(explanation.notes)
    if len(explanation.shape) > 2:
        notes.append(f"The pictures show dimensions {shown[0]} and {shown[1]}.")
    return {
        "names": explanation.tensors,
        "patterns": explanation.patterns[:_MOST_PATTERNS],
        "morePatterns": max(0, len(explanation.patterns) - _MOST_PATTERNS),
        "summary": (
            f"{count} of {explanation.dtype} {list(explanation.shape)}, "
            f"{format_size(stored)} in the target"
        ),
        "extent": _as_plane([explanation.shape[d] for d in shown], 1),
        "source": {"text": explanation.source, "boxes": _boxes(change.source, shown)},
        "target": {"text": explanation.target, "boxes": _boxes(change.target, shown)},
        "notes": notes,
        "variants": [
            {"title": title, "rows": [step_row(step) for step in steps]}
            for title, steps in explanation.variants()
        ],
    }


def _dimensions(change: Change) -> list[int]:
    """Return the two dimensions that are cut most, or failing that the longest."""
    shape = change.target.shape

    def interest(dimension: int) -> tuple[int, int]:
        starts = (cut.start[:, dimension].tolist() for cut in (change.source, change.target))
        return len(set().union(*starts)), shape[dimension]

    return sorted(sorted(range(len(shape)), key=interest, reverse=True)[:2])


def _as_plane(values: list[int], filler: int) -> list[int]:
    """Return the last two of some lengths or indices.

    A vector is drawn as one row, and a scalar as one element.
    """
    return [filler, filler, *values][-2:]


def _boxes(cut: Distribution, shown: list[int]) -> list[list[Any]]:
    """Return the top, left, bottom and right of each box, its holders, and the first few."""
    holders: dict[tuple[int, ...], dict[int, None]] = {}
    for rank, box in cut.boxes():
        start, stop = ([corner[d] for d in shown] for corner in (box.start, box.stop))
        holders.setdefault((*_as_plane(start, 0), *_as_plane(stop, 1)), {})[rank] = None
    return [
        [*corners, rank_list([*ranks]), [*ranks][:_MOST_COLOURS]]
        for corners, ranks in holders.items()
    ]


@dataclass(frozen=True, slots=True)
class TrafficMatrix:
    """A row for each `source_step` source ranks, and a column for each `target_step`."""

    source_ranks: int
    source_step: int
    target_step: int
    matrix: list[list[int]]


def bytes_per_rank(changes: Sequence[Change], ranks: int) -> list[int]:
    totals = np.zeros(ranks, dtype=np.int64)
    for change in changes:
        np.add.at(totals, change.target.rank, change.target.sizes * _bytes_per_element(change))
    return [int(total) for total in totals]


def traffic(changes: Sequence[Change], source_ranks: int, target_ranks: int) -> TrafficMatrix:
    """Return the bytes that go from each source rank to each target rank.

    The copies of a part take equal shares of it. Padding comes from no rank.
    """
    source_step, target_step = (-(-ranks // MOST_BINS) for ranks in (source_ranks, target_ranks))
    matrix = np.zeros((-(-source_ranks // source_step), -(-target_ranks // target_step)))
    for change in changes:
        (source, held), (target, wanted) = (
            _binned(change.source, source_step),
            _binned(change.target, target_step),
        )
        sender, receiver, elements = _intersect(source, target)
        share = held / _copies(source, held)
        moved = elements * share[sender] * wanted[receiver] * _bytes_per_element(change)
        np.add.at(matrix, (source.rank[sender], target.rank[receiver]), moved)
    return TrafficMatrix(
        source_ranks, source_step, target_step, np.rint(matrix).astype(int).tolist()
    )


def _bytes_per_element(change: Change) -> int:
    return change.dtype.size * len(change.names)


def _binned(cut: Distribution, step: int) -> tuple[Distribution, Ints]:
    """Return the distinct boxes of each run of `step` ranks, and how often each is there."""
    rows = np.column_stack([cut.rank // step, cut.start, cut.stop])
    counts = np.ones(len(rows), dtype=np.int64)
    if step > 1 and len(rows) > 1:
        rows, counts = np.unique(rows, axis=0, return_counts=True)
    return Distribution(cut.shape, rows[:, 0], *np.hsplit(rows[:, 1:], [len(cut.shape)])), counts


def _copies(cut: Distribution, counts: Ints) -> NDArray[np.float64]:
    """Return how many ranks hold the first element of each box."""
    box, holder, _ = _intersect(Distribution(cut.shape, cut.rank, cut.start, cut.start + 1), cut)
    return np.bincount(box, counts[holder], len(counts)).astype(np.float64)


def _intersect(first: Distribution, second: Distribution) -> tuple[Ints, Ints, Ints]:
    """Return the rows of the pairs of boxes that meet, and the elements that each pair shares."""
    if first.shape:
        axis = max(range(len(first.shape)), key=lambda d: len(set(first.start[:, d].tolist())))
        order = np.argsort(first.start[:, axis])
        reach = np.maximum.accumulate(first.stop[order, axis])
        place, right = overlaps(
            first.start[order, axis], reach, second.start[:, axis], second.stop[:, axis]
        )
        left = order[place]
    else:
        left, right = np.indices((len(first.rank), len(second.rank))).reshape(2, -1)
    low = np.maximum(first.start[left], second.start[right])
    high = np.minimum(first.stop[left], second.stop[right])
    elements = (high - low).clip(0).prod(axis=1)
    meet = elements > 0
    return left[meet], right[meet], elements[meet]
