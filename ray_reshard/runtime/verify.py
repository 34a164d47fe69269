"""Reading a finished target again, against its checksums."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import xxhash

from ray_reshard.core.arrays import Ints, ints
from ray_reshard.core.errors import DamagedCheckpointError
from ray_reshard.core.sizes import KIB, MIB
from ray_reshard.runtime import checksums
from ray_reshard.runtime.checksums import Checksums
from ray_reshard.runtime.locality import nodes_of
from ray_reshard.runtime.resources import Resources
from ray_reshard.runtime.target import Target
from ray_reshard.storage.state import CHECKSUMS, Receipt
from ray_reshard.storage.store import StoredFile

_JOB_BYTES = 32 * MIB
_REMOTE_JOBS = 16


@dataclass(frozen=True, slots=True, kw_only=True)
class Damage:
    """`tensor` is None for a file's own structure, or for a file that is missing or cut."""

    file: str
    tensor: str | None
    offset: int
    length: int
    problem: str


@dataclass(frozen=True, slots=True)
class _VerifyJob:
    """Consecutive stretches of a file: `edges` are their offsets, and the end of the last."""

    file: StoredFile
    rows: Ints
    edges: list[int]
    expected: list[int]
    memory: int

    @property
    def node(self) -> str | None:
        return next(iter(nodes_of(self.file)), None)

    def __call__(self) -> tuple[int, list[int]]:
        """Return the bytes read, and the rows whose checksum differs."""
        found = np.fromiter(self._checksums(), np.uint64)
        differing = self.rows[found != np.array(self.expected, dtype=np.uint64)]
        return self.edges[-1] - self.edges[0], differing.tolist()

    def _checksums(self) -> Iterator[int]:
        buffer = np.empty(self.memory, dtype=np.uint8).data
        block = buffer[:0]
        with closing(self.file.open()) as reader:
            for start, stop in pairwise(self.edges):
                digest = xxhash.xxh3_64()
                while start < stop:
                    if not len(block):
                        block = buffer[: self.edges[-1] - start]
                        reader.read_into(start, block)
                    count = min(len(block), stop - start)
                    digest.update(block[:count])
                    block, start = block[count:], start + count
                yield digest.intdigest()


def find_damage(target: Target, receipt: Receipt, resources: Resources) -> list[Damage]:
    files = target.files([CHECKSUMS, *receipt.files], receipt.copies)
    if CHECKSUMS not in files:
        raise checksums.damaged(target.url_of(CHECKSUMS))
    table = checksums.decode(files[CHECKSUMS])
    rows_of = _rows_by_file(table, receipt, files[CHECKSUMS].url)
    damage = []
    for path, size in receipt.files.items():
        if path not in files or files[path].size != size:
            found = f"has {files[path].size:,} bytes, not {size:,}" if path in files else None
            problem = f"the file {found or 'is missing'}{' on a node' * (path in receipt.copies)}"
            damage.append(Damage(file=path, tensor=None, offset=0, length=size, problem=problem))
            rows_of.pop(path, None)
    differing = differing_rows(table, [(files[p], rows) for p, rows in rows_of.items()], resources)
    return damage + [
        Damage(
            file=table.file_names[table.file[row]],
            tensor=table.tensor_names[table.tensor[row]],
            offset=int(table.offset[row]),
            length=int(table.length[row]),
            problem="the checksum differs",
        )
        for row in differing
    ]


def differing_rows(
    table: Checksums, files: Sequence[tuple[StoredFile, Ints]], resources: Resources
) -> list[int]:
    """Read each file at the given rows, which follow each other, and return those that differ."""
    remote, cores = any(file.remote for file, _ in files), resources.executor.cores
    concurrency = _REMOTE_JOBS if remote and cores > 1 else cores
    memory = min(8 * MIB if remote else MIB, max(4 * KIB, resources.memory // (2 * concurrency)))
    jobs = (job for file, rows in files for job in _jobs(file, table, rows, memory))
    differing = []
    with resources.progress("Verifying", sum(file.size for file, _ in files)) as advance:
        for nbytes, rows in resources.executor.run(jobs, concurrency):
            advance(nbytes)
            differing += rows
    return sorted(differing)


def is_intact(target: Target, receipt: Receipt, resources: Resources) -> bool:
    try:
        return not find_damage(target, receipt, resources)
    except DamagedCheckpointError:
        return False


def _rows_by_file(table: Checksums, receipt: Receipt, url: str) -> dict[str, Ints]:
    """Prove as well that the rows cover every byte, so that none goes unchecked."""
    order = np.lexsort((table.offset, table.file))
    edges = np.searchsorted(table.file[order], np.arange(len(table.file_names) + 1)).tolist()
    rows_of = {
        name: order[first:stop]
        for name, (first, stop) in zip(table.file_names, pairwise(edges), strict=True)
    }
    if not rows_of.keys() <= receipt.files.keys() or (table.length <= 0).any():
        raise checksums.damaged(url)
    for path, size in receipt.files.items():
        rows = rows_of.get(path, ints([]))
        stops = table.offset[rows] + table.length[rows]
        if not np.array_equal(np.append(table.offset[rows], size), np.append(0, stops)):
            raise checksums.damaged(url)
    return rows_of


def _jobs(file: StoredFile, table: Checksums, rows: Ints, memory: int) -> Iterator[_VerifyJob]:
    span = memory if file.remote else _JOB_BYTES
    for some in np.split(rows, np.flatnonzero(np.diff(table.offset[rows] // span)) + 1):
        edges = [*table.offset[some].tolist(), int(table.offset[some[-1]] + table.length[some[-1]])]
        yield _VerifyJob(file, some, edges, table.xxh3[some].tolist(), memory)
