"""Parts that S3 copies within itself, where the source's checksums can stand for the target's.

A copied range takes over the source's rows of checksums. Only what they leave at its ends is read.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import xxhash

from ray_reshard.core.arrays import Ints, Mask
from ray_reshard.core.units import GIB, KIB, MIB
from ray_reshard.planner.parts import Parts
from ray_reshard.planner.reads import Traffic
from ray_reshard.planner.segments import file_of
from ray_reshard.planner.tasks import Planner
from ray_reshard.planner.unchanged import unchanged_runs
from ray_reshard.runtime.source_checksums import SourceChecksums
from ray_reshard.runtime.task import Outcome
from ray_reshard.storage.objects import RefusedError
from ray_reshard.storage.s3 import Multipart, S3Store
from ray_reshard.storage.store import StoredFile, Upload

_TASK_BYTES = GIB
_BLOCK = 8 * MIB
_TELLING_ROW = 64 * KIB
# A copy is not worth it if more than this share must be read all the same.
_MOST_READ = 0.5


@dataclass(frozen=True, slots=True, eq=False)
class PartCopies:
    """Parts from one source file. They are left to other tasks if it fails to copy them.

    `parts` has rows of file, number, offset in the source and length. `stretches` has rows of the
    target's start and stop, the offset in the source, and the checksum of those that are `known`.
    """

    file: StoredFile
    parts: Ints
    stretches: Ints
    known: Mask
    memory: int
    uploads: Mapping[int, Upload]

    @property
    def keys(self) -> list[tuple[int, int]]:
        return [(file, number) for file, number, _, _ in self.parts.tolist()]

    @property
    def nbytes(self) -> int:
        return int(self.parts[:, 3].sum())

    @property
    def traffic(self) -> Traffic:
        lengths = self._lengths[self._to_read]
        return Traffic(int((-(-lengths // self.memory)).sum()), int(lengths.sum()))

    @property
    def _lengths(self) -> Ints:
        return self.stretches[:, 1] - self.stretches[:, 0]

    @property
    def _to_read(self) -> Mask:
        """One known row is read too, in case the file is newer than its checksums."""
        lengths, to_read = self._lengths, ~self.known
        to_read[np.lexsort((lengths, lengths < _TELLING_ROW, to_read))[0]] = True
        return to_read

    def __call__(self) -> Outcome:
        nothing = Outcome(np.zeros((2, 0), dtype=np.int64))
        try:
            first = self._copy(self.parts[0].tolist(), is_first=True)
            hashes = self.stretches[:, 3].astype(np.uint64)
            found = hashes.copy()
            found[self._to_read] = np.fromiter(self._read_checksums(), np.uint64)
            if (found != hashes)[self.known].any():
                return replace(nothing, traffic=self.traffic)
            tags = [first, *self.file.store.map(self._copy, self.parts[1:].tolist())]
        except RefusedError:
            return nothing
        receipts = dict(zip(self.keys, tags, strict=True))
        return Outcome(self.stretches.T[:2], found.tolist(), receipts, self.nbytes, self.traffic)

    def _copy(self, part: list[int], *, is_first: bool = False) -> str:
        file, number, offset, length = part
        upload = self.uploads[file]
        assert isinstance(upload, Multipart)
        return upload.copy(number, self.file, offset, length, distrust=is_first)

    def _read_checksums(self) -> Iterator[int]:
        buffer = np.empty(self.memory, dtype=np.uint8).data
        with closing(self.file.open()) as reader:
            for start, stop, offset, _ in self.stretches[self._to_read].tolist():
                digest = xxhash.xxh3_64()
                for done in range(0, stop - start, len(buffer)):
                    reader.read_into(offset + done, block := buffer[: stop - start - done])
                    digest.update(block)
                yield digest.intdigest()


def find(
    planner: Planner, store: S3Store, memory: int, done: Collection[tuple[int, int]] = ()
) -> list[PartCopies]:
    """Return tasks with no `uploads` yet. They are cut alike for any `memory` and `done`."""
    files = [source for source in planner.sources if isinstance(source, StoredFile)]
    if len(planner.predicted) or not all(store.reaches(file) for file in files):
        return []
    runs = defaultdict(list)
    for source, offset, parts in unchanged_runs(planner):
        runs[source].append((offset, parts))
    tasks: list[PartCopies] = []
    rows_of = SourceChecksums(store)
    for source, some in runs.items():
        file = planner.sources[source]
        if isinstance(file, StoredFile) and (rows := rows_of(file)) is not None:
            made = [_task(planner, file, rows, *run, min(memory, _BLOCK)) for run in some]
            tasks += _joined([task for task in made if _is_worth_it(task)])
    return [task for task in tasks if not any(key in done for key in task.keys)]


def _is_worth_it(task: PartCopies) -> bool:
    return bool(task.known.any()) and task.traffic.nbytes <= _MOST_READ * task.nbytes


def _task(
    planner: Planner, file: StoredFile, rows: Ints, offset: int, parts: Parts, memory: int
) -> PartCopies:
    start, stop = int(parts.start[0]), int(parts.stop[-1])
    shift, tensors = offset - start, planner.segments.start
    inside = rows[slice(*np.searchsorted(rows[:, 0], [offset, stop + shift]))]
    cuts = tensors[slice(*np.searchsorted(tensors, [start, stop]))]
    edges = np.unique(np.concatenate([[start, stop], cuts, inside[:, 0] - shift]))
    row = rows[np.searchsorted(rows[:, 0], edges[:-1] + shift, side="right") - 1]
    known = (row[:, 0] == edges[:-1] + shift) & (row[:, 1] == np.diff(edges))
    stretches = np.column_stack([edges[:-1], edges[1:], edges[:-1] + shift, row[:, 2]])
    columns = [file_of(parts.start), parts.number, parts.start + shift, parts.stop - parts.start]
    return PartCopies(file, np.column_stack(columns), stretches, known, memory, {})


def _joined(tasks: list[PartCopies]) -> Iterator[PartCopies]:
    groups = np.cumsum([task.nbytes for task in tasks]) // _TASK_BYTES
    for first, stop in pairwise([*np.unique(groups, return_index=True)[1].tolist(), len(tasks)]):
        columns = ((task.parts, task.stretches, task.known) for task in tasks[first:stop])
        parts, stretches, known = map(np.concatenate, zip(*columns, strict=True))
        yield replace(tasks[first], parts=parts, stretches=stretches, known=known)
