"""The table of checksums: a row for each stretch of a tensor or a header inside a part."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import xxhash
from numpy.typing import NDArray

from ray_reshard.core.arrays import Ints, ints
from ray_reshard.core.errors import DamagedCheckpointError
from ray_reshard.core.units import KIB, MIB
from ray_reshard.planner.segments import Segments, file_of, offset_of
from ray_reshard.runtime import parquet
from ray_reshard.runtime.locality import nodes_of
from ray_reshard.runtime.parquet import Names
from ray_reshard.runtime.resources import Resources
from ray_reshard.storage.state import JournalEntry
from ray_reshard.storage.store import StoredFile

_MOST_BYTES = 2 << 30

_JOB_BYTES = 32 * MIB
_REMOTE_JOBS = 16


@dataclass(frozen=True, slots=True)
class Checksums:
    """The table of a target's checksums.

    `file` and `tensor` index the names. The tensor of a file's own structure is None.
    """

    file_names: list[str]
    tensor_names: list[str | None]
    file: Ints
    tensor: Ints
    offset: Ints
    length: Ints
    xxh3: NDArray[np.uint64]

    def rows_by_file(self) -> dict[str, Ints]:
        """Return the rows of each file whose bytes they cover once from the start, in order."""
        order = np.lexsort((self.offset, self.file))
        edges = np.searchsorted(self.file[order], np.arange(len(self.file_names) + 1)).tolist()
        found = {}
        for name, (first, stop) in zip(self.file_names, pairwise(edges), strict=True):
            length = self.length[rows := order[first:stop]]
            if (length > 0).all() and np.array_equal(self.offset[rows], length.cumsum() - length):
                found[name] = rows
        return found


def pack(stretches: Ints, checksums: Sequence[int]) -> bytes:
    rows = np.empty((len(checksums), 3), dtype="<u8")
    rows[:, :2], rows[:, 2] = stretches.T, np.array(checksums, dtype=np.uint64)
    return rows.tobytes()


def rows_of(entries: Sequence[JournalEntry]) -> Ints:
    """Return start, stop and checksum, in the order of their addresses."""
    rows = np.frombuffer(b"".join(entry.checksums for entry in entries), "<i8").reshape(-1, 3)
    return rows[np.unique(rows[:, 0], return_index=True)[1]]


def encode(segments: Segments, entries: Sequence[JournalEntry]) -> bytes:
    start, stop, xxh3 = rows_of(entries).T
    numbers: dict[str | None, int] = {None: -1}
    tensor = ints([numbers.setdefault(n, len(numbers) - 1) for n in segments.names_at(start)])
    columns: dict[str, parquet.Column] = {
        "file": Names(segments.names, file_of(start)),
        "tensor": Names([name for name in numbers if name is not None], tensor),
        "offset": offset_of(start),
        "length": stop - start,
        "xxh3": xxh3.astype(np.uint64),
    }
    return parquet.encode(columns, len(start))


def after_earlier(data: bytes, earlier: StoredFile, paths: Collection[str]) -> bytes:
    """Return a table with the rows that an earlier one has for some files, and then its own."""
    old, new = decode(earlier), _decode(data, earlier.url)
    rows = np.flatnonzero(np.array([name in paths for name in old.file_names], bool)[old.file])
    columns: dict[str, parquet.Column] = {}
    for key in ("file", "tensor"):
        numbers: dict[str | None, int] = {None: -1}
        names = [getattr(old, f"{key}_names")[n] for n in getattr(old, key)[rows].tolist()]
        names += [getattr(new, f"{key}_names")[n] for n in getattr(new, key).tolist()]
        places = ints([numbers.setdefault(name, len(numbers) - 1) for name in names])
        columns[key] = Names([name for name in numbers if name is not None], places)
    for key in ("offset", "length", "xxh3"):
        columns[key] = np.concatenate([getattr(old, key)[rows], getattr(new, key)])
    return parquet.encode(columns, len(rows) + len(new.file))


def decode(file: StoredFile) -> Checksums:
    return _decode(file.read_all(_MOST_BYTES), file.url)


def _decode(data: bytes, url: str) -> Checksums:
    try:
        columns = parquet.decode(data)
    except ValueError:
        columns = _decode_with_pyarrow(data)
    files, tensors, *numbers = map(columns.get, ("file", "tensor", "offset", "length", "xxh3"))
    arrays = [column.astype(np.int64) for column in numbers if isinstance(column, np.ndarray)]
    if not (isinstance(files, Names) and isinstance(tensors, Names) and len(arrays) == 3):
        raise damaged(url)
    if (files.places < 0).any():
        raise damaged(url)
    offset, length, xxh3 = arrays
    # A null is -1, the last place.
    names = [*files.names], [*tensors.names, None]
    return Checksums(*names, files.places, tensors.places, offset, length, xxh3.view(np.uint64))


def _decode_with_pyarrow(data: bytes) -> dict[str, parquet.Column]:
    """Read a table from any writer, or return no columns."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns: dict[str, parquet.Column] = {}
    try:
        table = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True).read(
            use_threads=False
        )
        for name in ("file", "tensor"):
            texts = table[name].combine_chunks().dictionary_encode()
            places = np.from_dlpack(texts.indices.fill_null(-1)).astype(np.int64)
            columns[name] = Names(texts.dictionary.to_pylist(), places)
        for name in ("offset", "length", "xxh3"):
            columns[name] = np.from_dlpack(table[name].combine_chunks()).astype(np.int64)
    except (pa.ArrowException, OSError, LookupError, ValueError, TypeError):
        return {}
    return columns


def damaged(url: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"{url} is missing or damaged, so the checkpoint cannot be verified. "
        "Copy it again, or compare the checkpoint with its source by 'ray-reshard diff'."
    )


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


def differing_rows(
    table: Checksums, files: Sequence[tuple[StoredFile, Ints]], resources: Resources
) -> list[int]:
    """Read each file at the given rows, in ascending order, and return those that differ."""
    remote, cores = any(file.remote for file, _ in files), resources.executor.cores
    concurrency = _REMOTE_JOBS if remote and cores > 1 else cores
    memory = min(8 * MIB if remote else MIB, max(4 * KIB, resources.memory // (2 * concurrency)))
    jobs = (job for file, rows in files if len(rows) for job in _jobs(file, table, rows, memory))
    differing = []
    total = sum(int(table.length[rows].sum()) for _, rows in files)
    with resources.progress("Verifying", total) as advance:
        for nbytes, rows in resources.executor.run(jobs, concurrency):
            advance(nbytes)
            differing += rows
    return sorted(differing)


def _jobs(file: StoredFile, table: Checksums, rows: Ints, memory: int) -> Iterator[_VerifyJob]:
    """Divide the rows of a file into jobs.

    A job reads many runs of a local file, and one of a remote file.
    """
    start, length = table.offset[rows], table.length[rows]
    apart = np.diff((length.cumsum() - length) // (memory if file.remote else _JOB_BYTES)) != 0
    if file.remote:
        apart |= start[1:] != (start + length)[:-1]
    for some in np.split(rows, np.flatnonzero(apart) + 1):
        offsets, lengths = table.offset[some], table.length[some]
        yield _VerifyJob(file, some, offsets, lengths, table.xxh3[some], memory)
