"""Running the tasks of a plan, and keeping what they report."""

from collections.abc import Collection, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, cast

from ray_reshard.core.arrays import distinct, ints
from ray_reshard.core.errors import DamagedCheckpointError, some_names
from ray_reshard.planner.pacing import choose_pace
from ray_reshard.planner.reads import Traffic
from ray_reshard.planner.rounds import Rounds
from ray_reshard.planner.segments import file_of
from ray_reshard.planner.tasks import Pace, Planner, Task
from ray_reshard.runtime import checksums
from ray_reshard.runtime.computing import Errors, add_errors
from ray_reshard.runtime.executor import Job, ThreadExecutor
from ray_reshard.runtime.locality import Locality, divided
from ray_reshard.runtime.reductions import with_reductions
from ray_reshard.runtime.resources import Resources
from ray_reshard.runtime.task import CopyJob, Outcome, Workspace, refuse_overflow
from ray_reshard.storage import retries
from ray_reshard.storage.state import JournalEntry
from ray_reshard.storage.store import Store, Upload

if TYPE_CHECKING:
    from ray_reshard.runtime.part_copies import PartCopies
    from ray_reshard.storage.s3 import S3Store


@dataclass(slots=True)
class Totals:
    """`retries` are those of other processes."""

    tasks: int = 0
    parts: int = 0
    bytes_written: int = 0
    traffic: Traffic = field(default_factory=Traffic)
    retries: int = 0
    errors: Errors = field(default_factory=dict)

    def add(self, outcome: Outcome, retried: int) -> None:
        self.tasks += 1
        self.parts += len(outcome.receipts)
        self.bytes_written += outcome.bytes_written
        self.traffic += outcome.traffic
        self.retries += retried
        add_errors(self.errors, outcome.errors)


class Nowhere:
    """In place of an upload, for tasks that only check."""

    def open(self) -> "Nowhere":
        return self

    def write(self, part: int, offset: int, data: memoryview) -> str:
        return ""

    def close(self) -> None:
        pass

    sync = close


@dataclass(frozen=True, slots=True)
class _Job:
    """`uploads` are synced, for a worker: the driver's fsync does not reach its node's cache."""

    job: Job[Outcome]
    uploads: list[Upload | Nowhere]
    node: str | None = None

    @property
    def memory(self) -> int:
        return self.job.memory

    def __call__(self) -> tuple[Outcome, int]:
        """Return the process's retries meanwhile, too."""
        retried, outcome = retries.count(), self.job()
        for upload in self.uploads:
            upload.sync()
        return outcome, retries.count() - retried


def part_copies(
    planner: Planner, store: Store, pace: Pace, done: Collection[tuple[int, int]] = ()
) -> "list[PartCopies]":
    if not (store.copies_parts and pace.buffers.remote_source):
        return []
    from ray_reshard.runtime.part_copies import find

    return find(planner, cast("S3Store", store), pace.buffers.fetch, done)


class Copying:
    def __init__(self, planner: Planner, store: Store, resources: Resources) -> None:
        self._planner, self._resources, self._in_order = planner, resources, not store.takes_parts
        self._pace = choose_pace(
            planner,
            resources.memory,
            resources.executor.cores,
            remote_target=store.remote,
            whole_files=self._in_order,
        )
        self._store, self._in_threads = store, isinstance(resources.executor, ThreadExecutor)
        self.totals = Totals()

    def run(
        self,
        uploads: Sequence[Upload | Nowhere],
        done: Collection[tuple[int, int]],
        source_url: str,
        *,
        check_finite: bool,
    ) -> Generator[JournalEntry, None, None]:
        """Yield an entry for each task that has nothing to object to."""
        parts = self._planner.parts.take(self._planner.undone(done))
        if len(parts):
            self._planner, traffic = with_reductions(self._planner, self._resources)
            self.totals.traffic += traffic
        not_finite: set[int] = set()
        with (
            self._resources.progress("Writing", parts.nbytes) as advance,
            closing(self._outcomes(uploads, set(done), check_finite)) as outcomes,
        ):
            for outcome, retried in outcomes:
                self.totals.add(outcome, 0 if self._in_threads else retried)
                advance(outcome.bytes_written)
                not_finite |= outcome.not_finite
                refuse_overflow(outcome, self._planner)
                if outcome.receipts and not outcome.not_finite:
                    tags = [(*key, tag) for key, tag in outcome.receipts.items()]
                    yield JournalEntry(
                        tags, checksums.pack(outcome.stretches, outcome.checksums), check_finite
                    )
        if not_finite:
            raise not_finite_in(self._planner, not_finite, source_url)

    def _outcomes(
        self, uploads: Sequence[Upload | Nowhere], done: set[tuple[int, int]], check_finite: bool
    ) -> Generator[tuple[Outcome, int], None, None]:
        """What the store can copy by itself comes first, as it may fall to tasks after all."""
        pace, executor, workspace = self._pace, self._resources.executor, Workspace()
        copies = [] if check_finite else part_copies(self._planner, self._store, pace, done)
        with_uploads = (
            replace(copy, uploads={file: cast(Upload, uploads[file]) for file, _ in copy.keys})
            for copy in copies
        )
        jobs = (_Job(copy, []) for copy in with_uploads)
        for result in executor.run(jobs, pace.concurrency) if copies else ():
            done.update(result[0].receipts)
            yield result

        def job(task: Task) -> _Job:
            sinks = {n: uploads[n] for n in distinct(file_of(task.parts.start)).tolist()}
            copy = CopyJob(
                task, sinks, check_finite=check_finite, in_order=self._in_order, workspace=workspace
            )
            synced = [] if self._in_threads else list(sinks.values())
            return _Job(copy, synced, locality.node_for(task, sinks.values()))

        locality = Locality(self._planner.sources)
        by_node = divided(self._planner, pace, done, uploads)
        for tasks in (rounds := Rounds(self._planner, pace, done, by_node)):
            for result in executor.run(map(job, tasks), pace.concurrency):
                rounds.hold(result[0].kept)
                yield result


def not_finite_in(planner: Planner, addresses: set[int], url: str) -> DamagedCheckpointError:
    names = dict.fromkeys(planner.segments.names_at(ints(sorted(addresses))))
    return DamagedCheckpointError(
        f"Tensor {some_names(names, most=20)} of {url} holds NaN or infinity. "
        "Nothing was committed. Convert an earlier checkpoint, or drop --check-finite."
    )
