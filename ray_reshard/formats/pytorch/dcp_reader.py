"""Reading a PyTorch distributed checkpoint."""

from itertools import islice

import numpy as np

from ray_reshard.core.arrays import Ints, ints
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import BYTE
from ray_reshard.core.errors import IncompleteCheckpointError, UnsupportedError
from ray_reshard.core.tensor import Pieces, Tensor
from ray_reshard.formats.entries import ReadOptions
from ray_reshard.formats.pointers import refuse_pointer
from ray_reshard.formats.pytorch import dcp_metadata
from ray_reshard.formats.pytorch.dcp_items import Contents, Items, Wanted
from ray_reshard.formats.pytorch.dcp_metadata import Entry, Item
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile


def read(folder: Folder, options: ReadOptions) -> Checkpoint:
    metadata_file = _metadata_file(folder)
    metadata = dcp_metadata.decode(metadata_file)
    chunks = [
        Wanted(name, entry.dtype, chunk.shape, chunk.item)
        for name, entry in metadata.tensors.items()
        for chunk in entry.chunks
    ]
    named_items = [*((chunk.name, chunk.item) for chunk in chunks), *metadata.others.items()]
    files = _data_files(folder, named_items, metadata_file.url)
    source_of = {name: number for number, name in enumerate(files)}
    items = Items(folder.store, files)
    predict = options.predict and folder.store.remote
    contents = items.contents(chunks, predict=predict)
    remaining = iter(contents)
    tensors = {
        name: _tensor(entry, list(islice(remaining, len(entry.chunks))), source_of)
        for name, entry in metadata.tensors.items()
    }
    return Checkpoint(
        "dcp",
        folder.url,
        [*files.values()],
        dict(sorted(tensors.items(), key=lambda named: _first_byte(named[1]))),
        values=items.plain_values(metadata.others),
        opaque={
            name: Tensor.stored(source_of[item.file], item.offset, (item.length,), BYTE)
            for name, item in metadata.others.items()
        },
        paths=metadata.paths or {},
        predictions=_predictions(chunks, contents, source_of) if predict and chunks else None,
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


def _data_files(
    folder: Folder, named_items: list[tuple[str, Item]], named_by: str
) -> dict[str, StoredFile]:
    names = sorted({item.file for _, item in named_items}, key=lambda name: (len(name), name))
    files = {name: folder.file(name, named_by) for name in names}
    for name, (file_name, offset, length) in named_items:
        if offset + length > (file := files[file_name]).size:
            refuse_pointer(file.read(0, 64), file.url)
            raise IncompleteCheckpointError(
                f"An item of {name!r} ends at byte {offset + length:,} of {file.url}, which has "
                f"only {file.size:,}. The file is truncated: copy it again, or use an earlier "
                "checkpoint."
            )
    return files


def _tensor(entry: Entry, contents: list[Contents], source_of: dict[str, int]) -> Tensor:
    if not contents:
        return Tensor(entry.shape, entry.dtype, Pieces.none(len(entry.shape)))
    starts, shapes, items = zip(*entry.chunks, strict=True)
    start = ints(starts)
    pieces = Pieces.from_columns(
        source=ints([source_of[item.file] for item in items]),
        offset=ints([item.offset for item in items]) + ints([c.data_offset for c in contents]),
        stored=entry.dtype.code,
        start=start,
        stop=start + ints(shapes),
        strides=ints([c.strides for c in contents]),
    )
    return Tensor(entry.shape, entry.dtype, pieces)


def _first_byte(tensor: Tensor) -> list[int]:
    places: list[list[int]] = np.column_stack([tensor.pieces.source, tensor.pieces.offset]).tolist()
    return min(places, default=[])


def _predictions(chunks: list[Wanted], contents: list[Contents], source_of: dict[str, int]) -> Ints:
    rows = [
        (source_of[chunk.item.file], chunk.item.offset, len(found.head), found.head_hash)
        for chunk, found in zip(chunks, contents, strict=True)
        if found.head
    ]
    return ints(sorted(rows)).reshape(-1, 4)
