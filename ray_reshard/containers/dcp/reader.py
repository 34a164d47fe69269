"""Reading a PyTorch distributed checkpoint."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import xxhash

from ray_reshard.containers.dcp import metadata as dcp_metadata
from ray_reshard.containers.dcp.listing import DcpListing, decode, row_keys
from ray_reshard.containers.dcp.metadata import Item
from ray_reshard.containers.options import ReadOptions
from ray_reshard.containers.pickles.state import plain_value
from ray_reshard.containers.torch.archive import LOCAL_MARK, Archive
from ray_reshard.containers.torch.saved import Saved
from ray_reshard.core.arrays import Ints, Shape, ints
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import BYTE
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    UnsupportedError,
)
from ray_reshard.core.tensor import Pieces, Tensor
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import Store, StoredFile, refuse_pointer

R = TypeVar("R")

_MAX_HEAD_BYTES = 4 << 10
_MAX_VALUE_BYTES = 16 << 20
_MAX_REQUEST_BYTES = 4 << 20
_MAX_REMOTE_GAP, _MAX_LOCAL_GAP = 256 << 10, 8 << 10

# Up to here, reading every head from a disk is quick, and finds damage before any write.
MAX_CHUNKS_CHECKED_AHEAD = 20_000


@dataclass(frozen=True, slots=True)
class Contents:
    """Where an item keeps its data.

    Any item that starts with `head`, if there is one, holds its data in the same way.
    """

    data_offset: int
    strides: Shape
    head: bytes
    head_hash: int


class Items:
    """Reads the headers of a checkpoint's items."""

    def __init__(self, store: Store, files: Mapping[str, StoredFile]) -> None:
        self._store, self._files = store, files

    def contents(self, listing: DcpListing, *, predict: bool) -> tuple[list[Contents], Ints]:
        """Parse one item of each kind. Unless told to predict, check the heads of the others.

        Return what was found, and for each chunk its place in that list.
        """

        def parse(rows: Ints) -> list[Contents]:
            return self._store.map(lambda row: self._parse(listing, row), rows.tolist())

        dtypes = ints([listed.dtype.code for listed in listing.tensors])
        keys = row_keys([dtypes[listing.tensor], *listing.shape.T, listing.length])
        kinds = np.unique(keys).searchsorted(keys)
        samples = np.zeros(kinds.max(initial=-1) + 1, dtype=np.int64)
        np.maximum.at(samples, kinds, np.arange(len(kinds)))
        found = parse(samples)
        alike = np.array([bool(contents.head) for contents in found], dtype=bool)[kinds]
        if not predict:
            heads = [found[kind].head for kind in kinds.tolist()]
            items = [Item(*listing.item(row)[:2], len(head)) for row, head in enumerate(heads)]
            alike &= np.array(self._fetch(items, lambda row, head: head == heads[row]), dtype=bool)
        odd = np.flatnonzero(~alike)
        kinds[odd] = len(found) + np.arange(len(odd))
        return found + parse(odd), kinds

    def plain_values(self, items: Mapping[str, Item]) -> dict[str, Any]:
        """Return the values of those items that hold nothing but plain values."""
        names = [name for name, item in items.items() if item.length <= _MAX_VALUE_BYTES]

        def load(row: int, data: bytes) -> tuple[bool, Any]:
            if not data.startswith(LOCAL_MARK):
                return False, None  # A custom planner may store any bytes.
            archive = self._archive(names[row], items[names[row]], data)
            try:
                return plain_value(Saved(archive).root, archive.label)
            except UnsupportedError:
                return False, None

        loaded = self._fetch([items[name] for name in names], load)
        return {name: value for name, (plain, value) in zip(names, loaded, strict=True) if plain}

    def _archive(self, name: str, item: Item, head: bytes) -> Archive:
        file = self._files[item.file]
        label = f"The item of {name!r} at byte {item.offset:,} of {file.url}"
        return Archive(file, item.offset, item.length, label=label, head=head)

    def _parse(self, listing: DcpListing, row: int) -> Contents:
        name, dtype, whole = listing.tensors[listing.tensor[row]]
        shape, item = tuple(listing.shape[row, : len(whole)].tolist()), listing.item(row)
        file = self._files[item.file]
        head = file.read(item.offset, min(item.length, _MAX_HEAD_BYTES))
        if head[8:10] == b'{"':
            raise UnsupportedError(
                f"Tensor {name!r} in {file.url} was saved with serialization_format=SAFETENSORS, "
                "whose metadata does not say where each tensor is. Save with the default "
                "format, or with HuggingFaceStorageWriter."
            )
        saved = Saved(self._archive(name, item, head))
        tensor = saved.tensor(saved.root, name)
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            raise DamagedCheckpointError(
                f"{saved.url} is {tensor.dtype} {list(tensor.shape)}, but the metadata says "
                f"{dtype} {list(shape)}. Check that the files are from one save."
            )
        # The head vouches for the data only if it holds the pickle and the data's own header.
        length = max(saved.storage_starts.values())
        vouches = saved.archive.records["data.pkl"].end <= length <= len(head)
        head = head[:length] if vouches and len(saved.storage_starts) == 1 else b""
        return Contents(
            int(tensor.pieces.offset[0]) - item.offset,
            tuple(tensor.pieces.strides[0].tolist()),
            head,
            int.from_bytes(xxhash.xxh3_64_digest(head), "big", signed=True),
        )

    def _fetch(self, items: Sequence[Item], use: Callable[[int, bytes], R]) -> list[R]:
        """Read stretches, neighbours in one request, and keep only what `use` makes of each."""

        def request(rows: list[int]) -> list[tuple[int, R]]:
            file, start, _ = items[rows[0]]
            stop = max(items[row].offset + items[row].length for row in rows)
            data = self._files[file].read(start, stop - start)
            places = [(row, items[row].offset - start) for row in rows]
            return [(row, use(row, data[at : at + items[row].length])) for row, at in places]

        gap = _MAX_REMOTE_GAP if self._store.remote else _MAX_LOCAL_GAP
        batches = self._store.map(request, _neighbours(items, gap))
        results = dict(pair for batch in batches for pair in batch)
        return [results[row] for row in range(len(items))]


def _neighbours(items: Sequence[Item], gap: int) -> Iterator[list[int]]:
    rows: list[int] = []
    for row in sorted(range(len(items)), key=items.__getitem__):
        file, offset, length = items[row]
        if rows:
            first, last = items[rows[0]], items[rows[-1]]
            near = file == last.file and offset <= last.offset + last.length + gap
            if not near or offset + length - first.offset > _MAX_REQUEST_BYTES:
                yield rows
                rows = []
        rows.append(row)
    if rows:
        yield rows


def read(folder: Folder, options: ReadOptions) -> Checkpoint:
    metadata_file = _metadata_file(folder)
    listing = decode(metadata_file)
    files = _data_files(folder, listing, metadata_file.url)
    source_of = {name: number for number, name in enumerate(files)}
    sources = ints([source_of.get(text, -1) for text in listing.texts])[listing.file]
    _require_stored(listing, files, sources)
    items = Items(folder.store, files)
    most_checked = 0 if folder.store.remote else MAX_CHUNKS_CHECKED_AHEAD
    predict = options.predict and len(sources) > most_checked
    contents, kinds = items.contents(listing, predict=predict)
    predictions = _predictions(listing, sources, contents, kinds) if predict else None
    return Checkpoint(
        "dcp",
        folder.url,
        [*files.values()],
        _tensors(listing, sources, contents, kinds),
        values=items.plain_values(listing.others),
        opaque={
            name: Tensor.stored(source_of[item.file], item.offset, (item.length,), BYTE)
            for name, item in listing.others.items()
        },
        paths=listing.paths,
        predictions=predictions,
    )


def _metadata_file(folder: Folder) -> StoredFile:
    if dcp_metadata.NAME in folder.files:
        return folder.files[dcp_metadata.NAME]
    if folder.matching(r"__\d+\.metadata"):
        raise UnsupportedError(
            f"{folder.url} was saved with use_collectives=False, so nothing says which ranks' "
            "tensors are copies of each other. Load it on the same ranks, and save it with "
            "use_collectives=True."
        )
    raise IncompleteCheckpointError(
        f"{folder.url}/{dcp_metadata.NAME} is missing. Either the save never finished, or a copy "
        "left out this hidden file: fetch it, or use an earlier checkpoint."
    )


def _data_files(folder: Folder, listing: DcpListing, named_by: str) -> dict[str, StoredFile]:
    names = {listing.texts[number] for number in np.flatnonzero(np.bincount(listing.file))}
    names.update(item.file for item in listing.others.values())
    ordered = sorted(names, key=lambda name: (len(name), name))
    return {name: folder.file(name, named_by) for name in ordered}


def _require_stored(listing: DcpListing, files: dict[str, StoredFile], sources: Ints) -> None:
    sizes = ints([file.size for file in files.values()])
    beyond = np.flatnonzero(listing.offset + listing.length > sizes[sources])[:1]
    suspects = [(listing.tensors[listing.tensor[row]].name, listing.item(row)) for row in beyond]
    for name, (file_name, offset, length) in [*suspects, *listing.others.items()]:
        if offset + length > (file := files[file_name]).size:
            refuse_pointer(file.read(0, 64), file.url)
            raise IncompleteCheckpointError(
                f"An item of {name!r} ends at byte {offset + length:,} of {file.url}, which has "
                f"only {file.size:,}. The file is truncated: copy it again, or use an earlier "
                "checkpoint."
            )


def _tensors(
    listing: DcpListing, sources: Ints, contents: list[Contents], kinds: Ints
) -> dict[str, Tensor]:
    """Return them in the order of their first bytes."""
    offsets = listing.offset + ints([found.data_offset for found in contents])[kinds]
    strides = np.zeros((len(contents), listing.shape.shape[1]), dtype=np.int64)
    for row, found in zip(strides, contents, strict=True):
        row[: len(found.strides)] = found.strides
    places = row_keys([sources, offsets])
    bounds = listing.tensor.searchsorted(np.arange(len(listing.tensors) + 1)).tolist()
    tensors, first_bytes = {}, {}
    for (name, dtype, shape), (first, stop) in zip(listing.tensors, pairwise(bounds), strict=True):
        rows, ndim = slice(first, stop), len(shape)
        if first == stop:
            tensors[name], first_bytes[name] = Tensor(shape, dtype, Pieces.none(ndim)), -1
            continue
        pieces = Pieces.from_columns(
            source=sources[rows],
            offset=offsets[rows],
            stored=dtype.code,
            start=listing.start[rows, :ndim],
            stop=listing.start[rows, :ndim] + listing.shape[rows, :ndim],
            strides=strides[kinds[rows], :ndim],
        )
        tensors[name], first_bytes[name] = Tensor(shape, dtype, pieces), int(places[rows].min())
    return {name: tensors[name] for name in sorted(tensors, key=first_bytes.__getitem__)}


def _predictions(listing: DcpListing, sources: Ints, contents: list[Contents], kinds: Ints) -> Ints:
    heads = ints([(len(found.head), found.head_hash) for found in contents])
    rows = np.argsort(row_keys([sources, listing.offset]), kind="stable")
    rows = rows[heads[kinds[rows], 0] > 0]
    return np.column_stack([sources[rows], listing.offset[rows], heads.take(kinds[rows], axis=0)])
