"""Decoding the `.metadata` of a distributed checkpoint into columns with a row for each chunk."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ray_reshard.containers.dcp.metadata import Item, chunk_record, item_record, storage_record
from ray_reshard.containers.pickles.records import ABSENT, Hole
from ray_reshard.containers.pickles.skimming import Form, RecordRun, Texts, load_skimming
from ray_reshard.containers.pickles.state import Path
from ray_reshard.containers.torch.saved import count, counts, dtype_of, expecting, text
from ray_reshard.core import limits
from ray_reshard.core.arrays import Ints, Shape, ints
from ray_reshard.core.dtypes import DType
from ray_reshard.core.errors import DamagedCheckpointError, UnsupportedError
from ray_reshard.storage.store import StoredFile

_CHUNK = chunk_record(Hole.COUNTS, Hole.COUNTS)
_STORED = storage_record(Hole.TEXT, Hole.COUNT, Hole.COUNTS, Hole.TEXT, Hole.COUNT, Hole.COUNT)
_ITEM = item_record(Hole.TEXT, Hole.TEXT, Hole.COUNT, Hole.COUNT)


class Listed(NamedTuple):
    """What the metadata of a checkpoint lists."""

    name: str
    dtype: DType
    shape: Shape


@dataclass(frozen=True, slots=True)
class DcpListing:
    """Chunks are in the order of their tensors. None is empty, and none is there twice."""

    tensors: list[Listed]
    others: dict[str, Item]
    paths: dict[str, Path]
    texts: list[str]
    tensor: Ints
    """A place in `tensors`."""
    start: Ints
    shape: Ints
    """Rows of this and of `start` are filled up with ABSENT."""
    file: Ints
    """A place in `texts`."""
    offset: Ints
    length: Ints

    def item(self, row: int) -> Item:
        return Item(self.texts[self.file[row]], int(self.offset[row]), int(self.length[row]))


def decode(file: StoredFile) -> DcpListing:
    texts = Texts()
    root = load_skimming(file, (_CHUNK, _STORED, _ITEM), texts)
    with expecting("the metadata of a distributed checkpoint", file.url):
        stored, items = _storage(root.state["storage_data"], texts, file.url)
        entries = root.state["state_dict_metadata"]
        paths = _paths(root.state.get("planner_data"))
        others = {}
        for name in [name for name in entries if entries[name].kind.name == "BytesStorageMetadata"]:
            if text(name) not in items:
                raise _no_file(repr(name), file.url)
            others[name] = items[name]
        entries = {name: entry.state for name, entry in entries.items() if name not in others}
        tensors = [_listed(text(name), state, file.url) for name, state in entries.items()]
        tensor, start, shape = _chunks(tensors, [s["chunks"] for s in entries.values()], file)
    del root, entries  # Their runs are as large as the columns.
    names = ints([texts[listed.name] for listed in tensors])
    rows = _last_equal_rows([names[tensor], start], stored[:2])
    if (rows == ABSENT).any():
        row = rows.argmin()
        name, _, whole = tensors[tensor[row]]
        raise _no_file(
            f"the chunk at {start[row, : len(whole)].tolist()} of tensor {name!r}", file.url
        )
    places = (column[rows] for column in stored[2:])
    return DcpListing(tensors, others, paths, list(texts), tensor, start, shape, *places)


def row_keys(columns: Iterable[Ints]) -> Ints:
    """Return a number for each row of some columns. They are ordered as the rows are."""
    keys = ints(0)
    for column in columns:
        digits = column - ABSENT
        if (int(keys.max(initial=0)) + 1) * (int(digits.max(initial=0)) + 1) >= 1 << 63:
            keys, digits = (np.unique(part, return_inverse=True)[1] for part in (keys, digits))
        keys = keys * (digits.max(initial=0) + 1) + digits
    return keys


def _no_file(what: str, url: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"{url} lists {what}, but no file for it. Use an earlier checkpoint."
    )


def _storage(data: dict[Any, Any], texts: Texts, url: str) -> tuple[list[Ints], dict[str, Item]]:
    """Return the name, start, file, offset and length of chunks, and the items that are none."""
    parts: list[Any] = []
    items, spelt = {}, list(texts)
    for index, info in data.items():
        if type(index) is RecordRun and index.form == _ITEM:
            for name, file, *place in zip(*(c.tolist() for c in index.columns), strict=True):
                items[spelt[name]] = Item(spelt[file], *place)
            continue
        if type(index) is RecordRun:
            parts.append(RecordRun(index.form, [index.columns[0], *index.columns[2:]]))
            continue
        name, start, place = text(index.state["fqn"]), index.state.get("offset"), info.state
        if place.get("transform_descriptors"):
            raise UnsupportedError(
                f"Item {name!r} of {url} is compressed or encoded by a stream extension, so it "
                "cannot be read by range. Save the checkpoint again without `_extensions`."
            )
        item = Item(text(place["relative_path"]), count(place["offset"]), count(place["length"]))
        if start is None:
            items[name] = item
        else:
            parts.append((texts[name], counts(start), texts[item.file], item.offset, item.length))
    return _columns(parts, _STORED, (False, True, False, False, False)), items


def _listed(name: str, state: dict[str, Any], url: str) -> Listed:
    properties = state["properties"].state
    dtype = dtype_of(properties[0] if type(properties) is tuple else properties["dtype"], name, url)
    shape = counts(state["size"])
    count(math.prod(filter(None, shape)))
    return Listed(name, dtype, shape)


def _chunks(tensors: list[Listed], lists: list[Any], file: StoredFile) -> tuple[Ints, Ints, Ints]:
    parts: list[Any] = []
    totals, budget = [], file.size
    for chunks in lists:
        totals.append(sum(len(chunk) if type(chunk) is RecordRun else 1 for chunk in chunks))
        if (budget := budget - totals[-1]) < 0:
            raise ValueError("it has more chunks than bytes")
        parts += (
            c if type(c) is RecordRun else (counts(c.state["offsets"]), counts(c.state["sizes"]))
            for c in chunks
        )
    limits.require_at_most(sum(totals), limits.MAX_PIECES, "chunks", file.url)
    start, shape = _columns(parts, _CHUNK, (True, True))
    tensor = np.repeat(np.arange(len(tensors)), totals)
    ndim = ints([len(listed.shape) for listed in tensors])[tensor]
    odd = np.any([sum(rows.T != ABSENT) != ndim for rows in (start, shape)], axis=0)
    if odd.any():
        name = tensors[tensor[odd.argmax()]].name
        raise ValueError(f"a chunk of {name!r} has another number of dimensions than the tensor")
    # A chunk that is listed twice is still stored once.
    keys, filled = row_keys([tensor, *start.T, *shape.T]), np.all(shape.T.copy(), axis=0)
    if filled.all() and np.diff(np.sort(keys)).all():
        return tensor, start, shape
    _, rows = np.unique(keys, return_index=True)
    rows = np.sort(rows[filled[rows]])
    return tensor[rows], start.take(rows, axis=0), shape.take(rows, axis=0)


def _columns(parts: list[Any], form: Form, are_tuples: Sequence[bool]) -> list[Ints]:
    """Join runs and single rows, in their order."""
    stops = np.cumsum(
        ints([len(part) if type(part) is RecordRun else 1 for part in parts])
    ).tolist()
    runs = [
        (stop, part) for stop, part in zip(stops, parts, strict=True) if type(part) is RecordRun
    ]
    singles = {
        stop - 1: p for stop, p in zip(stops, parts, strict=True) if type(p) is not RecordRun
    }
    if any(run.form != form for _, run in runs):
        raise TypeError("a record is of the wrong class")
    total, columns = max(stops, default=0), []
    for hole, is_tuple in enumerate(are_tuples):
        blocks = [(stop, run.columns[hole].reshape(len(run), -1)) for stop, run in runs]
        values = [row[hole] if is_tuple else (row[hole],) for row in singles.values()]
        width = max([1, *map(len, values), *(block.shape[1] for _, block in blocks)])
        column = np.full((total, width), ABSENT, dtype=np.int64)
        filled = [value + (ABSENT,) * (width - len(value)) for value in values]
        column[list(singles)] = ints(filled).reshape(-1, width)
        for stop, block in blocks:
            column[stop - len(block) : stop, : block.shape[1]] = block
        count(int(column.max(initial=0)))
        columns.append(column if is_tuple else column[:, 0])
    return columns


def _last_equal_rows(wanted: list[Ints], stored: list[Ints]) -> Ints:
    """Return, for each name and start that is wanted, the last row that has them, or ABSENT."""

    def axis(starts: Ints, number: int) -> Ints:
        return starts[:, number] if number < starts.shape[1] else np.full(len(starts), ABSENT)

    width = max(wanted[1].shape[1], stored[1].shape[1])
    pairs = [(wanted[0], stored[0])]
    pairs += [(axis(wanted[1], number), axis(stored[1], number)) for number in range(width)]
    asked, held = np.split(row_keys(map(np.concatenate, pairs)), [len(wanted[0])])
    if len(held) == 0:
        return np.full(len(asked), ABSENT)
    order = np.argsort(held, kind="stable")
    rows = order[held[order].searchsorted(asked, side="right") - 1]
    return np.where(held[rows] == asked, rows, ABSENT)


def _paths(planner_data: Any) -> dict[str, Path]:
    """Return the nested keys of each name, where the planner's data has them.

    Planners other than the default one keep what they like there.
    """
    if type(planner_data) is not dict:
        return {}
    return {
        name: path
        for name, path in planner_data.items()
        if type(name) is str
        and type(path) is tuple
        and 1 < len(path) <= limits.MAX_NESTING
        and all(type(key) in (str, int) for key in path)
    }
