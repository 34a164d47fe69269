"""Reading a PyTorch distributed checkpoint."""

from itertools import pairwise

import numpy as np

from ray_reshard.containers.dcp import metadata as dcp_metadata
from ray_reshard.containers.dcp.items import Contents, Items
from ray_reshard.containers.dcp.listing import Listing, decode, row_keys
from ray_reshard.containers.options import ReadOptions
from ray_reshard.core.arrays import Ints, ints
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import BYTE
from ray_reshard.core.errors import IncompleteCheckpointError, UnsupportedError
from ray_reshard.core.tensor import Pieces, Tensor
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile, refuse_pointer

# Up to here, reading every head from a disk is quick, and finds damage before any write.
MAX_CHUNKS_CHECKED_AHEAD = 20_000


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


def _data_files(folder: Folder, listing: Listing, named_by: str) -> dict[str, StoredFile]:
    names = {listing.texts[number] for number in np.flatnonzero(np.bincount(listing.file))}
    names.update(item.file for item in listing.others.values())
    ordered = sorted(names, key=lambda name: (len(name), name))
    return {name: folder.file(name, named_by) for name in ordered}


def _require_stored(listing: Listing, files: dict[str, StoredFile], sources: Ints) -> None:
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
    listing: Listing, sources: Ints, contents: list[Contents], kinds: Ints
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


def _predictions(listing: Listing, sources: Ints, contents: list[Contents], kinds: Ints) -> Ints:
    heads = ints([(len(found.head), found.head_hash) for found in contents])
    rows = np.argsort(row_keys([sources, listing.offset]), kind="stable")
    rows = rows[heads[kinds[rows], 0] > 0]
    return np.column_stack([sources[rows], listing.offset[rows], heads.take(kinds[rows], axis=0)])
