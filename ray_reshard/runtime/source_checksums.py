"""Checking a source against the checksums that the conversion which wrote it left there.

To hash all of it would take about as long as a copy, so each file is sampled. A file from
another model differs in nearly every tensor, and is found. `verify` reads every byte.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from ray_reshard.core.arrays import Ints
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import sources_of, with_inputs
from ray_reshard.core.errors import DamagedCheckpointError, StorageError, some_names
from ray_reshard.core.sources import ZEROS, Source
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.units import KIB, MIB
from ray_reshard.runtime import checksums
from ray_reshard.runtime.checksums import Checksums, differing_rows
from ray_reshard.runtime.resources import Resources
from ray_reshard.storage.objects import RefusedError
from ray_reshard.storage.state import CHECKSUMS, FOLDER
from ray_reshard.storage.store import Store, StoredFile, stored_files

log = logging.getLogger(__name__)

# The share of a file that is sampled, and the bytes that one more request is as dear as.
_LOCAL_SHARE, _LOCAL_REQUEST = 1 / 16, 16 * KIB
_REMOTE_SHARE, _REMOTE_REQUEST = 1 / 32, MIB
LEAST_LOCAL_BYTES = 4 * MIB
# Smaller tensors are often equal in two models, as norms of ones are.
_TELLING_TENSOR, _TELLING_ROW = 64 * KIB, 64
_FEW_TENSORS = 4
# The folders of weights inside a result, which a user may name in its place.
_INNER_STEP = re.compile(r"release|(iter_|global_step|rank_)\d+")


@dataclass(frozen=True, slots=True)
class Recorded:
    """The checksums of a folder, and their rows by the URL of each file."""

    folder: str
    table: Checksums
    rows: dict[str, Ints]

    @staticmethod
    def read(store: Store, folder: str) -> "Recorded | None":
        try:
            file = store.stat(f"{folder}/{CHECKSUMS}")
            table = None if file is None else checksums.decode(file)
        except DamagedCheckpointError as error:
            log.warning("The source is not checked against its receipt. %s", error)
            return None
        except StorageError as error:  # Keys may reach no further than the weights.
            if isinstance(error, RefusedError) or isinstance(error.__cause__, PermissionError):
                return None
            raise
        if table is None:
            return None
        rows = {f"{folder}/{path}": rows for path, rows in table.rows_by_file().items()}
        return Recorded(folder, table, rows)

    def fits(self, file: StoredFile) -> bool:
        """Whether the file has the size that was recorded."""
        rows = self.rows.get(file.url)
        return rows is not None and file.size == self.table.length[rows].sum() > 0


def check_receipts(
    checkpoint: Checkpoint,
    roots: Iterable[str],
    resources: Resources,
    parts: float = 1,
    *,
    every_file: bool = True,
) -> None:
    """Refuse a source of which some weights are as a conversion wrote them, and others are not.

    `roots` are the URLs that the user named. A caller that reads one of several `parts` of the
    checkpoint gets a smaller sample. Without `every_file`, it may then have nothing of some files.
    """
    files = _files_behind(checkpoint.tensors.values(), checkpoint.sources)
    needed = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    share = min(1.0, needed / max(1, sum(file.size for file in files))) / parts
    roots = [*roots, *checkpoint.bases]
    stores = {folder: file.store for root in roots for folder, file in _folders(root, files)}
    for recorded in _read_all(stores):
        used = [file for file in files if file.url in recorded.rows]
        if used:
            _check(
                recorded, used, _like(used, recorded, checkpoint), share, resources, int(every_file)
            )


def _files_behind(tensors: Iterable[Tensor], sources: Sequence[Source]) -> list[StoredFile]:
    numbers = with_inputs(sources_of(tensors), sources)
    return stored_files(sources[number] for number in numbers if number != ZEROS)


def _folders(root: str, files: list[StoredFile]) -> Iterator[tuple[str, StoredFile]]:
    """Yield the folders in which a conversion may have written the files that a URL led to."""
    inside = [file for file in files if file.url.startswith(f"{root}/")]
    if not inside:  # It is a file, or a description of those beside it.
        root = root.rpartition("/")[0]
        inside = [file for file in files if file.url.startswith(f"{root}/")]
    if not inside:
        return
    first, last = (pick(file.url for file in inside) for pick in (min, max))
    folder = first.rpartition("/")[0]
    while not last.startswith(f"{folder}/"):
        folder = folder.rpartition("/")[0]
    while len(folder) >= len(root) > 0:
        yield folder, inside[0]
        folder = folder.rpartition("/")[0]
    if _INNER_STEP.fullmatch(root.rpartition("/")[2]) and re.search(r"[^/:]/", root):
        yield folder, inside[0]


def _read_all(stores: dict[str, Store]) -> list[Recorded]:
    by_store: defaultdict[Store, list[str]] = defaultdict(list)
    for folder, store in stores.items():
        by_store[store].append(folder)
    found = (store.map(partial(Recorded.read, store), some) for store, some in by_store.items())
    return [recorded for some in found for recorded in some if recorded]


def _like(used: list[StoredFile], recorded: Recorded, checkpoint: Checkpoint) -> list[StoredFile]:
    """Return the used files and the others of their series, as of ranks that are not needed."""
    series = {re.sub(r"\d+", "", file.url) for file in used}
    listed = (file for file in stored_files(checkpoint.sources) if file.url in recorded.rows)
    return [file for file in listed if re.sub(r"\d+", "", file.url) in series]


def _check(
    recorded: Recorded,
    used: list[StoredFile],
    files: list[StoredFile],
    share: float,
    resources: Resources,
    least_rows: int,
) -> None:
    table = recorded.table

    def differing(chosen: list[StoredFile], part: float) -> dict[str, list[int]]:
        """Return the rows that differ by file, or none for a file of another size."""
        found: dict[str, list[int]] = {f.url: [] for f in chosen if not recorded.fits(f)}
        samples = [
            (f, _sample(recorded, f, part, least_rows)) for f in chosen if f.url not in found
        ]
        for row in differing_rows(table, samples, resources):
            url = f"{recorded.folder}/{table.file_names[table.file[row]]}"
            found.setdefault(url, []).append(row)
        return found

    def is_saved_anew(changed: dict[str, list[int]]) -> bool:
        # One stretch that differs in a file that is otherwise the same is damage.
        is_one_place = sum(map(len, changed.values())) == len(changed) == 1
        has_many_tensors = len(table.tensor_names) > _FEW_TENSORS
        return len(changed) == len(files) and not (is_one_place and has_many_tensors)

    if files[0].remote:
        changed = differing(used, share * _REMOTE_SHARE)
    elif sum(file.size for file in files) <= LEAST_LOCAL_BYTES:
        changed = differing(files, 1)
    else:
        least = LEAST_LOCAL_BYTES / sum(file.size for file in used)
        changed = differing(used, share * max(_LOCAL_SHARE, least))
    if not changed:
        return
    if not is_saved_anew(changed):
        undecided = [f for f in files if f.url not in changed or len(changed[f.url]) == 1]
        changed |= differing(undecided, 1)
    if is_saved_anew(changed):
        _refuse_exchanged(recorded, files, changed[files[0].url], resources)
    else:
        names = [url.removeprefix(f"{recorded.folder}/") for url in changed]
        tensors = {
            table.tensor_names[table.tensor[r]]: 0 for rows in changed.values() for r in rows
        }
        where = f", in {some_names(named, most=3)}" if (named := [*filter(None, tensors)]) else ""
        raise DamagedCheckpointError(
            f"{some_names(names)} in {recorded.folder} is not as it was written{where}, while the "
            "other weights are. It is damaged, or from another checkpoint: copy it again. If you "
            f"changed it on purpose, remove {recorded.folder}/{FOLDER}, which holds the checksums."
        )


def _refuse_exchanged(
    recorded: Recorded, files: list[StoredFile], changed: list[int], resources: Resources
) -> None:
    """Files that have taken each other's names all differ too, as if they were saved anew.

    `changed` are the rows that differ in the first file.
    """
    table, first = recorded.table, files[0]
    telling = [row for row in changed if table.length[row] >= _TELLING_ROW][:_FEW_TENSORS]
    others = {}
    for file in files[1:]:
        rows = recorded.rows[file.url]
        if table.length[rows].sum() == first.size:
            alike = rows[np.isin(table.offset[rows], table.offset[telling])]
            others[file.url] = (
                alike if recorded.fits(first) else _sample(recorded, file, 0, _FEW_TENSORS)
            )
    differing = set(differing_rows(table, [(first, rows) for rows in others.values()], resources))
    for url, rows in others.items():
        if len(rows) and differing.isdisjoint(rows.tolist()):
            raise DamagedCheckpointError(
                f"{first.url} holds what was written to {url}, so the files have changed places. "
                "Give them their own names, or copy them again. If you did that on purpose, "
                f"remove {recorded.folder}/{FOLDER}, which holds the checksums."
            )


def _sample(recorded: Recorded, file: StoredFile, share: float, least_rows: int) -> Ints:
    """Return rows of about that share of a file, in as many of its tensors as that allows."""
    rows = recorded.rows[file.url]
    if share >= 1:
        return rows
    length, tensor = recorded.table.length[rows], recorded.table.tensor[rows]
    # A tensor that crosses the edge of a part has a short row there, which stands for it.
    order = np.lexsort((length, length < _TELLING_ROW, tensor))
    firsts = np.flatnonzero(np.diff(tensor[order], prepend=-2))
    sizes, shortest = np.add.reduceat(length[order], firsts), order[firsts]
    is_header = tensor[shortest] == -1
    is_large = (sizes >= min(_TELLING_TENSOR, sizes[~is_header].max(initial=0))) & ~is_header
    # Large and small tensors take turns, each from the cheapest on.
    turn = np.empty(len(shortest))
    for kind, delay in ((is_large, 0), (~is_large, 0.5)):
        turn[kind] = length[shortest[kind]].argsort().argsort() + delay
    chosen = shortest[turn.argsort()]
    cost = (length[chosen] + (_REMOTE_REQUEST if file.remote else _LOCAL_REQUEST)).cumsum()
    count = max(least_rows, int(np.searchsorted(cost, share * file.size, side="right")))
    return rows[np.sort(chosen[:count])]


class SourceChecksums:
    """Finds a file's checksums, in its own folder or the one above: offset, length and hash."""

    def __init__(self, store: Store) -> None:
        self._recorded = cache(partial(Recorded.read, store))

    def __call__(self, file: StoredFile) -> Ints | None:
        for depth in (1, 2):
            folder = file.url.rsplit("/", depth)[0]
            if "://" in folder and (recorded := self._recorded(folder)) and recorded.fits(file):
                table, rows = recorded.table, recorded.rows[file.url]
                hashes = table.xxh3[rows].view(np.int64)
                return np.column_stack([table.offset[rows], table.length[rows], hashes])
        return None
