"""Running one task: fill a buffer, checksum it and write it, step by step."""

import threading
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from ray_reshard.core.arrays import Ints, ints
from ray_reshard.core.computed import too_large_for
from ray_reshard.core.dtypes import DType
from ray_reshard.core.errors import DamagedCheckpointError
from ray_reshard.planner.reads import Traffic
from ray_reshard.planner.steps import Steps, steps_of
from ray_reshard.planner.tasks import Planner, Task
from ray_reshard.runtime.computing import Errors
from ray_reshard.runtime.decompression import DecodedChunks
from ray_reshard.runtime.filling import Filler
from ray_reshard.runtime.requests import Handles, Requests
from ray_reshard.runtime.writing import Backlog, Output, blocks_by_step
from ray_reshard.storage.store import PartWriter


def allocate(size: int) -> memoryview:
    return np.empty(size, dtype=np.uint8).data


class Workspace:
    """Another process gets an empty one."""

    def __init__(self) -> None:
        self.busy_files: set[int] = set()
        """Those being written just now, as a hint."""
        self._thread = threading.local()

    def __reduce__(self) -> tuple[type["Workspace"], tuple[()]]:
        return Workspace, ()

    def buffer(self, size: int) -> memoryview:
        """Return this thread's buffer again, since new pages cost as much as copying into them."""
        if len(getattr(self._thread, "buffer", b"")) < size:
            self._thread.buffer = b""  # Freed before the larger one is made.
            self._thread.buffer = allocate(size)
        buffer: memoryview = self._thread.buffer
        return buffer[:size]


_STEPS_AHEAD = 4


class Sink(Protocol):
    """Where the bytes of one target file go: an upload, or a caller's memory."""

    def open(self) -> PartWriter: ...


@dataclass(slots=True)
class Outcome:
    """All that a task returns. No weights travel back but small_pieces."""

    stretches: Ints
    checksums: list[int] = field(default_factory=list)
    receipts: dict[tuple[int, int], str] = field(default_factory=dict)
    """By file and part number."""
    bytes_written: int = 0
    traffic: Traffic = field(default_factory=Traffic)
    overflowed: dict[int, tuple[DType, str]] = field(default_factory=dict)
    """Addresses in tensors where a cast overflowed, each with its dtype and the file it read."""
    not_finite: set[int] = field(default_factory=set)
    errors: Errors = field(default_factory=dict)
    kept: dict[int, bytes] = field(default_factory=dict)
    """Small pieces, for the tasks of a later round."""


def refuse_overflow(outcome: Outcome, planner: Planner) -> None:
    for address, (dtype, url) in sorted(outcome.overflowed.items()):
        (name,) = planner.segments.names_at(ints([address]))
        raise DamagedCheckpointError(f"Tensor {name!r} of {url} {too_large_for(dtype)}")


@dataclass(frozen=True, slots=True)
class CopyJob:
    """A task with the sinks of its files, by number."""

    task: Task
    sinks: Mapping[int, Sink]
    checksums: bool = True
    check_finite: bool = False
    in_order: bool = False
    """Whether the sinks take one write at a time, from start to end."""
    workspace: Workspace = field(default_factory=Workspace)
    decoded: DecodedChunks | None = None
    """Given if the task shares decoded chunks with those around it."""

    @property
    def memory(self) -> int:
        return self.task.buffers.total

    def __call__(self) -> Outcome:
        with ExitStack() as stack:
            return _TaskRun(self, stack).run()


class _TaskRun:
    def __init__(self, job: CopyJob, stack: ExitStack) -> None:
        self._job, task = job, job.task
        decoded = job.decoded or stack.enter_context(closing(DecodedChunks([task])))
        readers = stack.enter_context(closing(Handles(lambda n: decoded.open(task.sources[n]))))
        writers = stack.enter_context(closing(Handles(lambda n: job.sinks[n].open())))
        self._decoded, self._lanes = decoded, Requests(task.buffers, stack)
        self._filler = Filler(task, readers, self._lanes, check_finite=job.check_finite)
        self._output = Output(writers, checksums=job.checksums)

    def run(self) -> Outcome:
        task, filler = self._job.task, self._filler
        for steps in steps_of(task):
            self._take(steps)
        return Outcome(
            task.stretches,
            self._output.checksums(),
            self._output.receipts,
            task.parts.nbytes,
            filler.traffic + self._decoded.traffic,
            filler.overflowed,
            filler.not_finite,
            filler.results.errors,
            filler.kept,
        )

    def _take(self, steps: Steps) -> None:
        task, workspace, size = self._job.task, self._job.workspace, steps.size
        whole_parts = task.buffers.whole_parts
        most = 1 if whole_parts else min(_STEPS_AHEAD, int(steps.block_step[-1]) + 1)
        room = workspace.buffer(size * max(1, min(most, task.buffers.step // size)))
        buffers = [room[at : at + size] for at in range(0, len(room), size)]
        backlog = Backlog(buffers, workspace.busy_files, self._output.write)
        fill = self._filler.of_steps(steps)
        for step, blocks in enumerate(blocks_by_step(steps, task.stretches)):
            fill(step, backlog.buffer)
            for block in blocks:
                self._decoded.filled(block.file, block.offset + block.length)
            if self._job.in_order:
                for block in blocks:
                    self._output.write(backlog.buffer, block)
            elif whole_parts:
                writes = [(backlog.buffer, block) for block in blocks]
                self._lanes.each(self._output.write, writes, [block.length for block in blocks])
            else:
                backlog.add(blocks)
        backlog.finish()
