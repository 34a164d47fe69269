"""Reading a finished target again, against its checksums."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

from ray_reshard.core.arrays import Ints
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
    """Checks some rows of a file. Those that follow each other are read together."""

    file: StoredFile
    rows: Ints
    offsets: Ints
    lengths: Ints
    expected: NDArray[np.uint64]
    memory: int

    @property
    def node(self) -> str | None:
        return next(iter(nodes_of(self.file)), None)

    def __call__(self) -> tuple[int, list[int]]:
        """Return the bytes read, and the rows whose checksum differs."""
        found = np.fromiter(self._checksums(), np.uint64)
        return int(self.lengths.sum()), self.rows[found != self.expected].tolist()

    def _checksums(self) -> Iterator[int]:
        starts, stops = self.offsets, self.offsets + self.lengths
        run_ends = stops[np.append(stops[:-1] != starts[1:], True)]
        ends = run_ends[np.searchsorted(run_ends, stops)]
        buffer = np.empty(self.memory, dtype=np.uint8).data
        block = buffer[:0]
        with closing(self.file.open()) as reader:
            for start, stop, end in np.column_stack([starts, stops, ends]).tolist():
                digest = xxhash.xxh3_64()
                while start < stop:
                    if not len(block):
                        block = buffer[: end - start]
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
    """Read each file at the given rows, in ascending order, and return those that differ."""
    remote, cores = any(file.remote for file, _ in files), resources.executor.cores
    concurrency = _REMOTE_JOBS if remote and cores > 1 else cores
    memory = min(8 * MIB if remote else MIB, max(4 * KIB, resources.memory // (2 * concurrency)))
    jobs = (job for file, rows in files for job in _jobs(file, table, rows, memory))
    differing = []
    total = sum(int(table.length[rows].sum()) for _, rows in files)
    with resources.progress("Verifying", total) as advance:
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
    rows_of = table.rows_by_file()
    sizes = {path: int(table.length[rows].sum()) for path, rows in rows_of.items() if len(rows)}
    if sizes != {path: size for path, size in receipt.files.items() if size}:
        raise checksums.damaged(url)
    return {path: rows_of[path] for path in sizes}


def _jobs(file: StoredFile, table: Checksums, rows: Ints, memory: int) -> Iterator[_VerifyJob]:
    """A job reads many runs of a local file, and one of a remote file."""
    start, length = table.offset[rows], table.length[rows]
    apart = np.diff((length.cumsum() - length) // (memory if file.remote else _JOB_BYTES)) != 0
    if file.remote:
        apart |= start[1:] != (start + length)[:-1]
    for some in np.split(rows, np.flatnonzero(apart) + 1):
        offsets, lengths = table.offset[some], table.length[some]
        yield _VerifyJob(file, some, offsets, lengths, table.xxh3[some], memory)
