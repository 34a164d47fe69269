"""Writing a tree as Orbax does without OCDBT: a folder of raw zarr 2 chunks for each array."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from ray_reshard.containers.options import WriteOptions
from ray_reshard.containers.pickles.state import paths_of, require_distinct
from ray_reshard.core import remap
from ray_reshard.core.arrays import Shape
from ray_reshard.core.box import Box
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import BY_NAME, DType
from ray_reshard.core.errors import UnsupportedError, some_names
from ray_reshard.core.shard import FileImage, Shard
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.units import MIB
from ray_reshard.frameworks.orbax import (
    COMMITTED,
    MANIFEST,
    STEP,
    STRINGS,
    TREE,
    held_values,
    metadata,
)
from ray_reshard.frameworks.orbax.metadata import ZARR2, zarr2_dtype
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.storage.folder import is_inside

# A restoring device reads each chunk that it touches whole.
CHUNK_BYTES = 32 * MIB
_LONGEST_NAME = 255
_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"


def write(arrangement: Arrangement, options: WriteOptions) -> list[FileImage]:
    checkpoint = arrangement.checkpoint
    values = {name: checkpoint.values[name] for name in held_values(checkpoint)}
    require_distinct([*checkpoint.tensors, *values])
    kinds = dict.fromkeys(checkpoint.tensors, "np.ndarray")
    kinds |= {name: _kind_of(value) for name, value in values.items()}
    scalars = {name: np.array(values[name]) for name in values if kinds[name] == metadata.SCALAR}
    _require_folder_names([*checkpoint.tensors, *scalars], checkpoint)
    images = [image for item in checkpoint.tensors.items() for image in _array(*item)]
    for name, scalar in scalars.items():
        images.append(_description(name, (), (), BY_NAME[scalar.dtype.name]))
        images.append(FileImage(f"{name}/0", [scalar.tobytes()]))
    if strings := {name: value for name, value in values.items() if isinstance(value, str)}:
        images.append(FileImage(STRINGS, [json.dumps(strings).encode()]))
    return [
        *images,
        FileImage(TREE, [_tree(kinds, checkpoint)], marker=True),
        FileImage(STEP, [json.dumps({"item_handlers": _HANDLER}).encode()], marker=True),
        FileImage(COMMITTED, [b"Written by ray-reshard.\n"], marker=True),
    ]


def _kind_of(value: Any) -> str:
    if isinstance(value, int | float):
        return metadata.SCALAR
    return next((kind for kind, empty in metadata.EMPTY.items() if value == empty), metadata.STRING)


def _require_folder_names(names: list[str], checkpoint: Checkpoint) -> None:
    files = {TREE, STEP, STRINGS, COMMITTED, MANIFEST, "_sharding", *checkpoint.side_files}
    arrays = set(names)

    def fits(name: str) -> bool:
        steps = name.split("/")
        parents = ("/".join(steps[:count]) for count in range(1, len(steps)))
        return (
            is_inside(name)
            and not (name.startswith(".") or steps[0] in files or arrays.intersection(parents))
            and all(len(step.encode(errors="replace")) <= _LONGEST_NAME for step in steps)
        )

    if unfit := [name for name in names if not fits(name)]:
        raise UnsupportedError(
            f"Orbax keeps each array in a folder of its name, and {some_names(unfit)} cannot name "
            "one here. Rename it with a transform, or leave it out with --exclude."
        )


def _array(name: str, tensor: Tensor) -> Iterator[FileImage]:
    chunk = _chunk_shape(tensor, CHUNK_BYTES // tensor.dtype.size)
    yield _description(name, tensor.shape, chunk, tensor.dtype)
    counts = [-(-length // step) for length, step in zip(tensor.shape, chunk, strict=True)]
    for axis, (count, step) in enumerate(zip(counts, chunk, strict=True)):
        if count * step > tensor.shape[axis]:  # Zarr stores the chunks at the edge at full size.
            tensor = remap.pad(tensor, axis, count * step)
    for index in itertools.product(*map(range, counts)):
        start = tuple(place * step for place, step in zip(index, chunk, strict=True))
        stop = tuple(first + step for first, step in zip(start, chunk, strict=True))
        content = Shard.whole(name, remap.crop(tensor, Box(start, stop)))
        yield FileImage(f"{name}/{'.'.join(map(str, index)) or 0}", [content])


def _chunk_shape(tensor: Tensor, most: int) -> Shape:
    """Cut the outer axes, into parts so even that little padding is needed."""
    axes = _outermost_first(tensor)
    chunk = [max(1, tensor.shape[axis]) for axis in axes]
    for axis, length in enumerate(chunk):
        fewest = -(-length // max(1, most // math.prod(chunk[axis + 1 :])))
        count = min(range(fewest, 2 * fewest), key=lambda count: -length % count)
        chunk[axis] = -(-length // count)
    return tuple(chunk[axes.index(axis)] for axis in range(tensor.ndim))


def _outermost_first(tensor: Tensor) -> list[int]:
    """Follow the source's order of a transposed tensor, or each chunk would read all of it."""
    axes, pieces = list(range(tensor.ndim)), tensor.pieces
    if not (axes and len(pieces)):
        return axes
    spanned = pieces.stop[0] - pieces.start[0] > 1
    strides = np.where(spanned, pieces.strides[0], np.inf)
    is_transposed = bool((strides[spanned] > strides[0]).any())
    return sorted(axes, key=lambda axis: -strides[axis]) if is_transposed else axes


def _description(name: str, shape: Shape, chunk: Shape, dtype: DType) -> FileImage:
    fields = {"zarr_format": 2, "shape": shape, "chunks": chunk, "dtype": zarr2_dtype(dtype)}
    fields |= {"order": "C", "dimension_separator": "."}
    fields |= dict.fromkeys(["compressor", "filters", "fill_value"])
    return FileImage(f"{name}/{ZARR2}", [json.dumps(fields).encode()])


def _tree(kinds: dict[str, str], checkpoint: Checkpoint) -> bytes:
    """Return the file that lists the leaves.

    A name keeps the nesting that it had, and else has a level for each dot.
    """
    known = {
        name: path
        for name, path in checkpoint.paths.items()
        if ".".join(map(str, path)) == name and (len(path) > 1 or checkpoint.format == "orbax")
    }
    paths = paths_of(kinds, {name: tuple(name.split(".")) for name in kinds} | known)
    children = defaultdict(set)
    for path in paths.values():
        for depth, key in enumerate(path):
            children[path[:depth]].add(key)
    lists = {parent for parent, keys in children.items() if keys == set(range(len(keys)))}
    leaves = {}
    # Orbax appends to a list in the order of its leaves.
    for name in sorted(kinds, key=lambda n: [(isinstance(key, str), key) for key in paths[n]]):
        path, kind = paths[name], kinds[name]
        keys = [
            metadata.LeafKey(
                str(key), metadata.LIST_KEY if path[:depth] in lists else metadata.DICT_KEY
            )
            for depth, key in enumerate(path)
        ]
        leaves[str(tuple(map(str, path)))] = metadata.Leaf(
            keys, metadata.Kind(kind, kind in metadata.EMPTY)
        )
    listing = metadata.Tree(leaves, use_ocdbt=False, store_array_data_equal_to_fill_value=True)
    return msgspec.json.encode(listing)
