"""Waiting out a store's outage for a whole cluster.

A worker soon hands its task back. The driver then starts no new ones, and says that it waits.
"""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Generic, TypeVar

from ray_reshard.runtime.executor import Executor, Job, node_of
from ray_reshard.storage import retries
from ray_reshard.storage.retries import OutageError

R = TypeVar("R")


@dataclass(frozen=True, slots=True)
class _Numbered(Generic[R]):
    number: int
    job: Job[R]

    @property
    def memory(self) -> int:
        return self.job.memory

    @property
    def node(self) -> str | None:
        return node_of(self.job)

    def __call__(self) -> tuple[int, R | OutageError]:
        try:
            return self.number, self.job()
        except OutageError as error:
            return self.number, error


class Outlasting:
    def __init__(self, executor: Executor) -> None:
        self._executor, self._handed_back = executor, 0

    @property
    def cores(self) -> int:
        return self._executor.cores

    @property
    def resubmitted(self) -> int:
        return self._executor.resubmitted + self._handed_back

    def run(self, jobs: Iterable[Job[R]], concurrency: int) -> Iterator[R]:
        run, queue = retries.current_budget(), _Queue(map(_Numbered, count(), jobs))
        failing_since = math.inf
        job_failing_since: dict[int, float] = {}
        while True:
            for number, result in self._executor.run(queue.until_one_fails(), concurrency):
                job = queue.running.pop(number)
                if not isinstance(result, OutageError):
                    failing_since = math.inf
                    yield result
                    continue
                began = time.monotonic() - result.seconds
                failing_since = min(failing_since, began)
                since = min(failing_since, job_failing_since.setdefault(number, began))
                run.time_left(result.failure, since)
                queue.failed.append(job)
                self._handed_back += 1
            if not queue.failed:
                return


@dataclass(slots=True)
class _Queue(Generic[R]):
    waiting: Iterator[_Numbered[R]]
    running: dict[int, _Numbered[R]] = field(default_factory=dict)
    failed: list[_Numbered[R]] = field(default_factory=list)

    def until_one_fails(self) -> Iterator[_Numbered[R]]:
        self.waiting, self.failed = chain(self.failed, self.waiting), []
        while not self.failed and (job := next(self.waiting, None)) is not None:
            self.running[job.number] = job
            yield job
