"""Joining the metadata of a checkpoint that was saved with `use_collectives=False`.

Each rank then writes a `__R.metadata` that lists its own chunks, with their places in the global
tensors. Nothing is left out as a duplicate, and nothing records the number of ranks.
"""

import logging
import math
import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ray_reshard.containers.dcp import metadata as dcp_metadata
from ray_reshard.containers.dcp.listing import DcpListing, Listed, decode, row_keys
from ray_reshard.containers.dcp.metadata import Item
from ray_reshard.containers.pickles.records import ABSENT
from ray_reshard.containers.pickles.skimming import Texts
from ray_reshard.core import limits
from ray_reshard.core.arrays import Ints, ints
from ray_reshard.core.errors import IncompleteCheckpointError, UnsupportedError, some_names
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

log = logging.getLogger(__name__)

_RANKS_FILE = re.compile(r"__(\d{1,9})(\.metadata(\.tmp)?|_\d+\.distcp)")


@dataclass(frozen=True, slots=True)
class Joined:
    """What all ranks list. Unlike a single file's, its `listing` has a box once for each holder."""

    listing: DcpListing
    copy: Ints
    """For each chunk, the number of earlier ranks that hold the same box."""
    others: dict[str, list[Item]]
    """Each rank's item, for what is no tensor. The listing has the first."""
    conflicts: dict[str, str]
    """Names to which the ranks give different shapes or dtypes, and which are not listed."""


def has_rank_metadata(folder: Folder) -> bool:
    return bool(folder.matching(r"__\d+\.metadata"))


def joined_ranks(folder: Folder) -> Joined:
    files = _metadata_files(folder)
    listings = folder.store.map(decode, files)
    limits.require_at_most(
        sum(len(listing.tensor) for listing in listings), limits.MAX_PIECES, "chunks", folder.url
    )
    joined = _joined(listings, files)
    _require_last_rank(joined, folder.url, len(files))
    if len({frozenset(listed.name for listed in each.tensors) for each in listings}) > 1:
        log.warning(
            "Unchecked: the ranks of %s hold different tensors, and nothing records their number, "
            "so a lost last pipeline stage would look like a smaller model. Check that %s is from "
            "the last rank.",
            folder.url,
            files[-1].name,
        )
    return joined


def require_same_save(folder: Folder, whole: DcpListing) -> None:
    """Both kinds of save use the same data files, so the later one spoils the other's metadata."""
    files = [file for _, file in folder.matching(r"__\d+\.metadata")]
    if _places(whole) <= set().union(*map(_places, folder.store.map(decode, files))):
        return
    raise UnsupportedError(
        f"{folder.url} holds the metadata of two saves: {dcp_metadata.NAME}, and "
        f"{some_names([file.name for file in files], 2)} from one with use_collectives=False. The "
        "data files are those of the later save. Move the metadata of the earlier one away."
    )


def _places(listing: DcpListing) -> set[tuple[str, tuple[int, ...], Item]]:
    places = {(name, (), item) for name, item in listing.others.items()}
    starts = listing.start.tolist()
    return {
        (name, tuple(starts[row][: len(shape)]), listing.item(row))
        for row, (name, _, shape) in enumerate(listing.tensors[n] for n in listing.tensor)
    } | places


def _metadata_files(folder: Folder) -> list[StoredFile]:
    """Return the file of each rank, up to the last of which the folder has any trace."""
    count = 1 + max(int(match[1]) for match, _ in folder.matching(_RANKS_FILE.pattern))
    limits.require_at_most(count, limits.MAX_RANKS, "ranks", folder.url)
    names = [f"__{rank}.metadata" for rank in range(count)]
    if missing := [name for name in names if name not in folder.files]:
        raise IncompleteCheckpointError(
            f"{folder.url} lacks {some_names(missing)}. It was saved with use_collectives=False on "
            f"at least {count} ranks, each of which writes such a file when its data is complete. "
            "Fetch that rank's files, or use an earlier checkpoint."
        )
    return [folder.files[name] for name in names]


def _joined(listings: list[DcpListing], files: list[StoredFile]) -> Joined:
    others: defaultdict[str, list[Item]] = defaultdict(list)
    kinds: dict[str, tuple[Listed | None, StoredFile]] = {}
    conflicts: dict[str, str] = {}
    for listing, file in zip(listings, files, strict=True):
        for name, item in listing.others.items():
            others[name].append(item)
        held = dict.fromkeys(listing.others) | {listed.name: listed for listed in listing.tensors}
        for name, kind in held.items():
            first, origin = kinds.setdefault(name, (kind, file))
            if kind != first and name not in conflicts:
                conflicts[name] = (
                    f"it is {_described(first)} by {origin.name}, but {_described(kind)} by "
                    f"{file.name}"
                )
    tensors = [kind for name, (kind, _) in kinds.items() if kind and name not in conflicts]
    number_of, texts = {listed.name: number for number, listed in enumerate(tensors)}, Texts()
    width = max(listing.start.shape[1] for listing in listings)

    def widened(rows: Ints) -> Ints:
        return np.pad(rows, ((0, 0), (0, width - rows.shape[1])), constant_values=ABSENT)

    def columns(listing: DcpListing) -> tuple[Ints, ...]:
        tensor = ints([number_of.get(listed.name, ABSENT) for listed in listing.tensors])
        file = ints([texts[text] for text in listing.texts])[listing.file]
        boxes = widened(listing.start), widened(listing.shape)
        return tensor[listing.tensor], *boxes, file, listing.offset, listing.length

    table = [np.concatenate(column) for column in zip(*map(columns, listings), strict=True)]
    rows = np.argsort(table[0], kind="stable")
    table = [column[rows[table[0][rows] != ABSENT]] for column in table]
    kept = {name: items for name, items in others.items() if name not in conflicts}
    paths = {name: path for listing in listings for name, path in listing.paths.items()}
    firsts = {name: items[0] for name, items in kept.items()}
    whole = DcpListing(tensors, firsts, paths, list(texts), *table)
    return Joined(whole, _earlier_equals(_boxes(whole)), kept, conflicts)


def _described(listed: Listed | None) -> str:
    return f"{listed.dtype} {list(listed.shape)}" if listed else "no tensor"


def _boxes(listing: DcpListing) -> Ints:
    return row_keys([listing.tensor, *listing.start.T, *listing.shape.T])


def _earlier_equals(keys: Ints) -> Ints:
    """Return for each key how often it occurs before its place."""
    order = np.argsort(keys, kind="stable")
    counts = np.empty_like(keys)
    counts[order] = np.arange(len(keys)) - keys[order].searchsorted(keys[order])
    return counts


def _require_last_rank(joined: Joined, url: str, count: int) -> None:
    """The last ranks are lost if a tensor, or one of its copies, is there only in part."""
    listing = joined.listing
    sizes = np.where(listing.shape == ABSENT, 1, listing.shape).prod(axis=1, dtype=float)
    held = np.bincount(listing.tensor, sizes, len(listing.tensors))
    copies = np.ones(len(listing.tensors), dtype=np.int64)
    np.maximum.at(copies, listing.tensor, joined.copy + 1)
    expected = np.array([math.prod(listed.shape) for listed in listing.tensors], float) * copies
    for number in np.flatnonzero(held < expected)[:1]:
        name, _, shape = listing.tensors[number]
        raise IncompleteCheckpointError(
            f"{url} lacks __{count}.metadata and __{count}_0.distcp, and perhaps the files of "
            f"later ranks: the ranks before hold only {held[number] / expected[number]:.0%} of "
            f"tensor {name!r} of shape {list(shape)}{' and its copies' * int(copies[number] > 1)}. "
            "Fetch those files, or use an earlier checkpoint. If they were never there, the other "
            "files are from different saves."
        )
