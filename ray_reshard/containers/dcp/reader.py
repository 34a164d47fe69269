"""Reading a PyTorch distributed checkpoint."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, groupby, pairwise
from typing import Any, TypeVar

import numpy as np
import xxhash

from ray_reshard.containers.dcp import metadata as dcp_metadata
from ray_reshard.containers.dcp import ranks
from ray_reshard.containers.dcp.listing import DcpListing, decode, row_keys
from ray_reshard.containers.dcp.metadata import Item
from ray_reshard.containers.merge import STEP_COUNTS
from ray_reshard.containers.options import ReadOptions
from ray_reshard.containers.pickles.state import plain_value
from ray_reshard.containers.torch.archive import LOCAL_MARK, Archive
from ray_reshard.containers.torch.saved import Saved
from ray_reshard.core.arrays import Ints, Shape, ints
from ray_reshard.core.checkpoint import Checkpoint, Comparison
from ray_reshard.core.dtypes import BYTE
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    UnsupportedError,
    some_names,
)
from ray_reshard.core.tensor import Pieces, Tensor
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import Store, StoredFile, refuse_pointer

R = TypeVar("R")

_DATA_FILE = r"__\d+_\d+\.distcp"
_MEMBERS = re.compile(r"(.*\.)?param_groups\.\d+\.(params|param_names)")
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
            files = map(listing.texts.__getitem__, listing.file.tolist())
            items = list(map(Item, files, listing.offset.tolist(), map(len, heads)))
            alike &= np.array(self._fetch(items, lambda row, head: head == heads[row]), dtype=bool)
        odd = np.flatnonzero(~alike)
        kinds[odd] = len(found) + np.arange(len(odd))
        return found + parse(odd), kinds

    def plain_values(self, items: Mapping[str, Item]) -> dict[str, Any]:
        """Return the values of those items that hold nothing but plain values."""
        names = [name for name, item in items.items() if item.length <= _MAX_VALUE_BYTES]

        # Megatron saves the same empty state for every expert.
        known: dict[int, tuple[bool, Any]] = {}

        def load(row: int, data: bytes) -> tuple[bool, Any]:
            if (digest := xxhash.xxh3_128_intdigest(data)) not in known:
                known[digest] = parse(row, data)
            return known[digest]

        def parse(row: int, data: bytes) -> tuple[bool, Any]:
            if not data.startswith(LOCAL_MARK):
                return False, None  # A custom planner may store any bytes.
            archive = self._archive(names[row], items[names[row]], data)
            try:
                return plain_value(Saved(archive).root, archive.label)
            except UnsupportedError:
                return False, None

        loaded = self._fetch([items[name] for name in names], load)
        return {name: value for name, (plain, value) in zip(names, loaded, strict=True) if plain}

    def variants(self, copies: Mapping[str, Sequence[Item]]) -> dict[str, list[Item]]:
        """Return, for each name, one of its items with each distinct content."""
        blocks = [
            (item, Item(item.file, item.offset + at, min(_MAX_REQUEST_BYTES, item.length - at)))
            for item in dict.fromkeys(chain.from_iterable(copies.values()))
            for at in range(0, item.length, _MAX_REQUEST_BYTES)
        ]
        hashes = self._fetch([block for _, block in blocks], lambda _, d: xxhash.xxh3_128_digest(d))
        content: defaultdict[Item, bytes] = defaultdict(bytes)
        for (item, _), digest in zip(blocks, hashes, strict=True):
            content[item] += digest
        return {name: list({content[i]: i for i in held}.values()) for name, held in copies.items()}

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

        def request(runs: list[list[int]]) -> list[tuple[int, R]]:
            used = []
            with closing(self._files[items[runs[0][0]].file].open()) as reader:
                for rows in runs:
                    start = items[rows[0]].offset
                    stop = max([items[row].offset + items[row].length for row in rows])
                    if data := memoryview(bytearray(stop - start)):
                        reader.read_into(start, data)
                    for row in rows:
                        _, offset, length = items[row]
                        used.append((row, use(row, bytes(data[offset - start :][:length]))))
            return used

        if self._store.remote:
            work = [[rows] for rows in _neighbours(items, _MAX_REMOTE_GAP)]
        else:  # Opening a file costs more than reading a header from it.
            runs = _neighbours(items, _MAX_LOCAL_GAP)
            work = [list(same) for _, same in groupby(runs, lambda rows: items[rows[0]].file)]
        results = dict(pair for batch in self._store.map(request, work) for pair in batch)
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
    if metadata_file := folder.files.get(dcp_metadata.NAME):
        listing = decode(metadata_file)
        if ranks.has_rank_metadata(folder):
            ranks.require_same_save(folder, listing)
        files = _data_files(folder, listing, listing.others.values(), metadata_file.url)
        return _read_listed(folder, listing, files, options)
    if ranks.has_rank_metadata(folder):
        return _read_ranks(folder, options)
    raise IncompleteCheckpointError(
        f"{folder.url}/{dcp_metadata.NAME} is missing. Either the save never finished, or a copy "
        "left out this hidden file: fetch it, or use an earlier checkpoint."
    )


def _read_listed(
    folder: Folder, listing: DcpListing, files: dict[str, StoredFile], options: ReadOptions
) -> Checkpoint:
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


def _read_ranks(folder: Folder, options: ReadOptions) -> Checkpoint:
    """Read a save with use_collectives=False, in which every rank wrote all that it held."""
    joined = ranks.joined_ranks(folder)
    listing = joined.listing
    others = [(name, item) for name, items in joined.others.items() for item in items]
    files = _data_files(folder, listing, (item for _, item in others), "its rank's metadata")
    _require_inside(others, files)
    checkpoint = _read_listed(folder, listing, files, options)
    checkpoint.absent.update(joined.conflicts)
    checkpoint.skipped.update(joined.conflicts)
    bounds = listing.tensor.searchsorted(np.arange(len(listing.tensors) + 1)).tolist()
    for (name, _, _), (first, stop) in zip(listing.tensors, pairwise(bounds), strict=True):
        if joined.copy[first:stop].any():
            _keep_first_copy(checkpoint, name, joined.copy[first:stop])
    _keep_common_values(checkpoint, Items(folder.store, files), joined.others)
    return checkpoint


def _keep_first_copy(checkpoint: Checkpoint, name: str, copy: Ints) -> None:
    """Take each box of a tensor from its first holder, and have the other holders' compared."""
    held = checkpoint.tensors[name]
    first, *others = (
        replace(held, pieces=held.pieces.take(copy == number)) for number in range(copy.max() + 1)
    )
    checkpoint.tensors[name] = first

    def files_of(tensor: Tensor) -> str:
        numbers = dict.fromkeys(tensor.pieces.source.tolist())
        return some_names([checkpoint.sources[n].url.rpartition("/")[2] for n in numbers], 4)

    for other in others:
        problem = (
            f"Tensor {name!r} of {checkpoint.url} has other values in {files_of(first)} than in "
            f"{files_of(other)}, though those ranks saved the same part of it. Check that all the "
            "files are from one save. If the tensor is each rank's own state, such as that of a "
            "random generator, leave it out with --exclude."
        )
        checkpoint.comparisons.append(Comparison(first, other, problem))


def _keep_common_values(
    checkpoint: Checkpoint, items: Items, copies: Mapping[str, Sequence[Item]]
) -> None:
    """Leave out what is no tensor and differs between ranks, such as a dataloader's position."""
    several = {name: held for name, held in copies.items() if len(held) > 1}
    for name, variants in items.variants(several).items():
        if len(variants) == 1:
            continue
        # Equal values may be pickled in different ways.
        plain = [items.plain_values({name: item}) for item in variants]
        if all(each and each == plain[0] for each in plain):
            continue
        del checkpoint.opaque[name]
        lists: list[Any] = [each.get(name) for each in plain]
        if _MEMBERS.fullmatch(name) and all(map(_is_list_of_names, lists)):
            # Each pipeline stage lists only its own parameters in an optimizer's group.
            checkpoint.values[name] = list(dict.fromkeys(chain.from_iterable(lists)))
            continue
        checkpoint.values.pop(name, None)
        checkpoint.skipped[name] = "it differs from rank to rank"
        if name.rpartition(".")[2] in STEP_COUNTS:
            checkpoint.absent[name] = "the ranks state different values for it"


def _is_list_of_names(value: Any) -> bool:
    return type(value) is list and all(type(name) is str for name in value)


def _data_files(
    folder: Folder, listing: DcpListing, others: Iterable[Item], named_by: str
) -> dict[str, StoredFile]:
    """Return the files with data, and then the save's other files, which are no foreign weights.

    A rank writes a file for each of its threads, also for one that got nothing or an empty chunk.
    """
    names = {listing.texts[number] for number in np.flatnonzero(np.bincount(listing.file))}
    names.update(item.file for item in others)
    ordered = sorted(names, key=lambda name: (len(name), name))
    files = {name: folder.file(name, named_by) for name in ordered}
    listed = set(listing.texts)
    idle = (file for _, file in folder.matching(_DATA_FILE) if file.name in listed or not file.size)
    return files | {file.name: file for file in idle}


def _require_stored(listing: DcpListing, files: dict[str, StoredFile], sources: Ints) -> None:
    sizes = ints([file.size for file in files.values()])
    beyond = np.flatnonzero(listing.offset + listing.length > sizes[sources])[:1]
    suspects = [(listing.tensors[listing.tensor[row]].name, listing.item(row)) for row in beyond]
    _require_inside([*suspects, *listing.others.items()], files)


def _require_inside(items: Iterable[tuple[str, Item]], files: Mapping[str, StoredFile]) -> None:
    for name, (file_name, offset, length) in items:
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
