"""Whether a target holds the right bytes: by reading it, or by computing them again.

A file that is replaced by one of the same size and time has another inode or change time. So it
has after a chmod or a move, so a new stamp only raises the question, and checksums answer it.
"""

import logging
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from ray_reshard.core.arrays import Ints, ints
from ray_reshard.core.errors import DamagedCheckpointError
from ray_reshard.core.sources import Source
from ray_reshard.planner.segments import address, file_of, offset_of
from ray_reshard.planner.tasks import Planner
from ray_reshard.runtime import checksums
from ray_reshard.runtime.checksums import Checksums, differing_rows
from ray_reshard.runtime.copying import Copying, Nowhere
from ray_reshard.runtime.resources import Resources
from ray_reshard.storage.local import LocalStore
from ray_reshard.storage.state import CHECKSUMS, JournalEntry, Receipt
from ray_reshard.storage.store import StoredFile
from ray_reshard.target.folder import Target

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class Damage:
    """A stretch of a target that is not as it was written.

    `tensor` is None for a file's own structure, or for a file that is missing or cut. If a delta
    cannot be rebuilt, `file` is empty, and `problem` is the whole message.
    """

    file: str
    tensor: str | None
    offset: int
    length: int
    problem: str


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


def is_intact(target: Target, receipt: Receipt, resources: Resources) -> bool:
    try:
        return not find_damage(target, receipt, resources)
    except DamagedCheckpointError:
        return False


def _rows_by_file(table: Checksums, receipt: Receipt, url: str) -> dict[str, Ints]:
    """Prove as well that the rows cover every byte, so that none goes unchecked."""
    # A run that was to add a file, and was removed, may have left that file's rows.
    rows_of = {path: rows for path, rows in table.rows_by_file().items() if path in receipt.files}
    sizes = {path: int(table.length[rows].sum()) for path, rows in rows_of.items() if len(rows)}
    if sizes != {path: size for path, size in receipt.files.items() if size}:
        raise checksums.damaged(url)
    return {path: rows_of[path] for path in sizes}


def stamp_of(sources: Sequence[Source]) -> str:
    """Return a hash of the inodes and change times of a source's files.

    It is empty for objects, whose version tells their content.
    """
    files = (source for source in sources if isinstance(source, StoredFile))
    stamps = [stamp for file in files if (stamp := file.store.stamp(file))]
    return xxhash.xxh3_64_hexdigest(repr(stamps).encode()) if stamps else ""


def gives_entries(planner: Planner, entries: Sequence[JournalEntry], resources: Resources) -> bool:
    """Whether the plan gives the bytes that these tasks wrote."""
    written = {(file, part) for entry in entries for file, part, _ in entry.parts}
    rows = checksums.rows_of(entries)
    computed = _computed(planner, _parts(planner) - written, rows, resources)
    return computed is not None and np.array_equal(computed, rows)


def gives_files(
    planner: Planner, target: Target, paths: Collection[str], resources: Resources
) -> bool:
    """Whether the plan gives the bytes that a finished target has in these files."""
    names = planner.segments.names
    stored = _stored_rows(target, names)
    if stored is None:
        return False
    others = {(file, part) for file, part in _parts(planner) if names[file] not in paths}
    computed = _computed(planner, others, stored, resources)
    if computed is None:
        return False
    # Where S3 copied a range, the stored rows have other edges. Those files are read instead.
    start, stop, xxh3 = computed.T
    file = file_of(start)
    unmatched = np.unique(file[_matching(computed, stored) < 0]).tolist()
    if not unmatched:
        return True
    table = Checksums(names, [], file, file, offset_of(start), stop - start, xxh3.astype(np.uint64))
    found = target.files(names[number] for number in unmatched)
    files = [(found[names[number]], np.flatnonzero(file == number)) for number in unmatched]
    return not differing_rows(table, files, resources)


def _parts(planner: Planner) -> set[tuple[int, int]]:
    parts = planner.parts
    return set(zip(file_of(parts.start).tolist(), parts.number.tolist(), strict=True))


def _stored_rows(target: Target, names: list[str]) -> Ints | None:
    """Return the target's checksums as `checksums.rows_of` would, with files in this order."""
    try:
        table = (
            checksums.decode(file)
            if (file := target.store.stat(target.url_of(CHECKSUMS)))
            else None
        )
    except DamagedCheckpointError:
        return None
    if table is None:
        return None
    numbers = {name: number for number, name in enumerate(names)}
    number = ints([numbers.get(name, -1) for name in table.file_names])[table.file]
    start = address(number, table.offset)
    rows = np.stack([start, start + table.length, table.xxh3.view(np.int64)], axis=1)[number >= 0]
    return rows[np.argsort(rows[:, 0])]


def _matching(rows: Ints, known: Ints) -> Ints:
    """Return for each row the known one with the same start and stop, or -1."""
    if len(known) == 0:
        return np.full(len(rows), -1)
    place = np.minimum(np.searchsorted(known[:, 0], rows[:, 0]), len(known) - 1)
    return np.where((known[place, :2] == rows[:, :2]).all(axis=1), place, -1)


def _computed(
    planner: Planner, skip: set[tuple[int, int]], known: Ints, resources: Resources
) -> Ints | None:
    """Return the plan's checksums, writing nothing, or None once one contradicts a known one."""
    log.info("Reading the source to see whether it gives what the target holds.")
    nowhere = [Nowhere()] * len(planner.segments.names)
    comparing = replace(resources, progress=lambda _, total: resources.progress("Comparing", total))
    tasks = Copying(planner, LocalStore(), comparing).run(nowhere, skip, "", check_finite=False)
    entries = []
    with closing(tasks):
        for entry in tasks:
            rows = checksums.rows_of([entry])
            place = _matching(rows, known)
            if (known[place[place >= 0], 2] != rows[place >= 0, 2]).any():
                return None
            entries.append(entry)
    return checksums.rows_of(entries)
