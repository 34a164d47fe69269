"""Counting the reads of a plan without making them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ray_reshard.core.sizes import GIB
from ray_reshard.planner.buffers import Buffers
from ray_reshard.planner.copies import Copies
from ray_reshard.planner.fills import checks_of
from ray_reshard.planner.parts import Parts
from ray_reshard.planner.reads import Traffic, coalesce
from ray_reshard.planner.steps import steps_of, transposes_much
from ray_reshard.planner.tasks import Planner, Task
from ray_reshard.planner.unpacking import any_compressed, stored_reads

_TASKS_AT_ONCE = 12


def traffic_of(tasks: Iterable[Task]) -> Traffic:
    traffic = Traffic()
    for task in tasks:
        traffic += sum((steps.fill.all_traffic() for steps in steps_of(task)), stored_reads(task))
    return traffic


def planned_traffic(planner: Planner, runs: Sequence[Parts], buffers: Buffers) -> Traffic:
    """Exact, but for tasks that stream between local files: each counts as if it were one step.

    Those need not be built, since only where they read matters, not where they write.
    """
    if buffers.remote or buffers.computing or any_compressed(planner.sources):
        return traffic_of(planner.tasks(runs, buffers))
    traffic, unchecked = Traffic(), planner.unchecked()
    for first in range(0, len(runs), _TASKS_AT_ONCE):
        batch = runs[first : first + _TASKS_AT_ONCE]
        copies = planner.reading(batch)
        if transposes_much(copies):
            traffic += traffic_of(planner.task(parts, buffers, unchecked) for parts in batch)
        elif len(copies):
            rows, tasks = planner.claim(copies, unchecked)
            if len(rows):
                copies = Copies.concatenate([copies, checks_of(planner.predicted, rows, tasks)])
            reads = coalesce(copies, replace(buffers, fetch=GIB))
            traffic += reads.traffic(planner.is_stored)
    return traffic
