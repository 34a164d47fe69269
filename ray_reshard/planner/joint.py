"""Ending tasks where they part few tensors that are computed together.

A weight's scales follow it in its file. The task that writes them must compute all of the weight
again that an earlier task wrote, so a task runs on until that is little.
"""

from collections.abc import Sequence

import numpy as np

from ray_reshard.core.computed import Computation, sources_of
from ray_reshard.core.sizes import MIB
from ray_reshard.core.sources import Source
from ray_reshard.planner.parts import Parts, tensor_line
from ray_reshard.planner.segments import Segments

_TOLERATED = 0.05
_LONGEST_TASK = 512 * MIB
# With short steps there is no room to keep the scales of a longer task.
_MOST_STEPS = 32


class JointOutputs:
    def __init__(self, segments: Segments, sources: Sequence[Source]) -> None:
        line, widths = tensor_line(segments)
        spans: dict[int, tuple[float, float]] = {}
        for tensor, begin, end in zip(segments.tensors, line, line + widths, strict=True):
            for number in sources_of([tensor]):
                if isinstance(source := sources[number], Computation) and len(source.outputs) > 1:
                    known = spans.get(number, (begin, end))
                    spans[number] = (min(known[0], begin), max(known[1], end))
        self._begins, ends = np.array([*sorted(spans.values()), (np.inf, np.inf)]).T
        self._reach = np.maximum.accumulate(ends)

    def divide(self, parts: Parts, goal: int, step: int) -> list[int]:
        """Return the edges of runs of whole waves, each of at least `goal` bytes."""
        longest = max(goal, min(_LONGEST_TASK, _MOST_STEPS * step))
        totals = np.append(0, np.cumsum(parts.stop - parts.start))
        waves = np.array([*parts.divide(1, longest)[1:-1]], dtype=np.int64)
        at, done = parts.progress[waves, 0], totals[waves]
        repeated = np.maximum(at - self._begins[np.searchsorted(self._reach, at, side="right")], 0)
        edges = [0]
        while True:
            first, last = np.searchsorted(
                done, totals[edges[-1]] + np.array([max(goal, 1), longest])
            )
            shares = repeated[first : last + 1] / (done[first : last + 1] - totals[edges[-1]])
            if (good := np.flatnonzero(shares <= _TOLERATED)).size:
                edges.append(int(waves[first + good[0]]))
            elif last < len(waves):
                edges.append(int(waves[first + shares.argmin()]))
            else:
                break
        return [*edges, len(parts)] if len(parts) else edges
