"""A plan's tasks, in rounds. One begins when all tasks of the one before have ended."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial

from ray_reshard.planner.bands import SmallPieces
from ray_reshard.planner.costs import planned_traffic, traffic_of
from ray_reshard.planner.parts import Parts
from ray_reshard.planner.reads import Traffic
from ray_reshard.planner.tasks import Pace, Planner, Task


class Rounds:
    """There are two where tasks take bands of ranks, and else one."""

    def __init__(
        self,
        planner: Planner,
        pace: Pace,
        done: Collection[tuple[int, int]] = (),
        runs: list[Parts] | None = None,
    ):
        """`runs` are the parts of each task, where the caller has divided them."""
        self._planner, self._buffers, self._small_pieces = planner, pace.buffers, None
        if runs is not None:
            self._rounds = [runs]
        elif pace.bands:
            wanted, step = planner.undone(done), pace.buffers.step
            self._rounds = planner.places.rounds(planner.parts, wanted, pace.bands, step)
            self._small_pieces = SmallPieces(planner.segments.tensors, planner.is_stored)
        else:
            self._rounds = [planner.divide(pace, done)]
        self.runs = [run for runs in self._rounds for run in runs]

    def __iter__(self) -> Iterator[Iterator[Task]]:
        planner, unchecked = self._planner, self._planner.unchecked()
        keeping, given = self._small_pieces, None
        for runs in self._rounds:
            yield map(
                partial(
                    planner.task,
                    buffers=self._buffers,
                    unchecked=unchecked,
                    keeping=keeping,
                    given=given,
                ),
                runs,
            )
            keeping, given = None, keeping

    def hold(self, kept: Mapping[int, bytes]) -> None:
        if self._small_pieces is not None:
            self._small_pieces.hold(kept)

    def traffic(self) -> Traffic:
        """Count the reads, in place of running the tasks."""
        if self._small_pieces is None:
            return planned_traffic(self._planner, self.runs, self._buffers)
        traffic = Traffic()
        for tasks in self:
            traffic += traffic_of(tasks)
            self._small_pieces.pretend_to_hold()
        return traffic
