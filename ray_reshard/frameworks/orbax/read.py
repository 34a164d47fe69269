"""Reading an Orbax checkpoint: one tree, or a step's folder with a tree for each item."""

import copy
import logging
import re
from contextlib import closing
from typing import Any

import msgspec
import numpy as np

from ray_reshard.containers.options import ReadOptions
from ray_reshard.core import limits
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.documents import parse_json
from ray_reshard.core.errors import IncompleteCheckpointError, UnsupportedError, some_names
from ray_reshard.core.sources import ZEROS
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.orbax import COMMITTED, MANIFEST, STEP, STRINGS, TREE
from ray_reshard.frameworks.orbax.arrays import Arrays, Database, plain_keys
from ray_reshard.frameworks.orbax.metadata import EMPTY, SCALAR, STRING, Kind, Tree, UnreadableError
from ray_reshard.frameworks.registry import WRITERS
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

log = logging.getLogger(__name__)

_BEING_SAVED = re.compile(r"\.orbax-checkpoint-tmp[^/]*(/[^/]+)?$")
_TREE_HANDLER = re.compile(r"\.(PyTree|Standard)(Checkpoint)?Handler$")

_DEPTH = 3


class _StepMetadata(msgspec.Struct):
    item_handlers: dict[str, str | None] | str | None = None
    commit_timestamp_nsecs: int | None = 0
    metrics: Any = None
    custom_metadata: Any = None


def read(folder: Folder, options: ReadOptions) -> Checkpoint:
    checkpoint, file = Checkpoint("orbax", folder.url), folder.files.get(STEP)
    step = _StepMetadata() if file is None else parse_json(file.read_all(), _StepMetadata, file.url)
    is_open = step.commit_timestamp_nsecs is None and COMMITTED not in folder.files
    if is_open or _BEING_SAVED.search(folder.url):
        raise IncompleteCheckpointError(
            f"Orbax has not finished saving {folder.url}. Wait for it, or convert an earlier step."
        )
    if step.metrics or step.custom_metadata:
        checkpoint.skipped[STEP] = "Orbax's metrics and custom metadata are not carried"
    is_tree = TREE in folder.files or MANIFEST in folder.files
    trees = {"": folder} if is_tree else _items(checkpoint, folder, step)
    for item, tree in trees.items():
        _add_tree(checkpoint, tree, (item,) if len(trees) > 1 else ())
    return checkpoint


def _items(checkpoint: Checkpoint, folder: Folder, step: _StepMetadata) -> dict[str, Folder]:
    handlers = step.item_handlers if isinstance(step.item_handlers, dict) else {}
    trees = {}
    for name in sorted({*handlers, *(n for n in folder.folders if not n.startswith("."))}):
        item = folder.subfolder(name)
        if {TREE, MANIFEST} & item.files.keys() or _TREE_HANDLER.search(handlers.get(name) or ""):
            trees[name] = item
        else:
            checkpoint.skipped[f"{name}/"] = "it is no tree of arrays"
    if not trees:
        (folder if STEP in folder.files else folder.subfolder("default")).file(TREE, "Orbax")
    return trees


def _add_tree(checkpoint: Checkpoint, folder: Folder, prefix: tuple[str, ...]) -> None:
    file = folder.file(TREE, "Orbax's format")
    tree = parse_json(file.read_all(limits.MAX_METADATA_BYTES), Tree, file.url)
    leaves = list(tree.tree_metadata.values())
    limits.require_at_most(len(leaves), limits.MAX_TENSORS, "leaves", file.url)
    if tree.custom_metadata:
        checkpoint.skipped[TREE] = "Orbax's metrics and custom metadata are not carried"
    names = [leaf.name for leaf in leaves if _is_array(leaf.value_metadata)]
    arrays = _open_arrays(checkpoint, folder, tree, names)
    for unread in _bookkeeping(folder):
        arrays.number_of(unread)
    described = dict(zip(names, folder.store.map(arrays.describe, names), strict=True))
    strings: dict[str, str] = {}
    if STRINGS in folder.files:
        strings = parse_json(folder.files[STRINGS].read_all(), dict[str, str], folder.url)
    for leaf in leaves:
        name, kind = ".".join([*prefix, leaf.name]), leaf.value_metadata.value_type
        if name in checkpoint.paths:
            raise UnsupportedError(
                f"Two leaves of {file.url} are both named {name!r}. Save one under another key."
            )
        checkpoint.paths[name] = (*prefix, *leaf.path)
        if kind in EMPTY:
            checkpoint.values[name] = copy.copy(EMPTY[kind])
        elif kind == STRING and leaf.name in strings:
            checkpoint.values[name] = strings[leaf.name]
        elif kind == "NamedTuple":  # One with no fields, such as optax's EmptyState.
            checkpoint.values[name] = None
        elif leaf.name not in described:
            checkpoint.absent[name] = f"{file.url} lists it as {kind!r}, with no stored value"
        else:
            try:
                tensor = arrays.tensor(leaf.name, *described[leaf.name])
            except UnreadableError as reason:
                checkpoint.absent[name] = f"{reason}, which is not supported"
                continue
            if kind == SCALAR and not tensor.shape:
                checkpoint.values[name] = _number(checkpoint, tensor)
            else:
                checkpoint.tensors[name] = tensor
    if arrays.zero_filled:
        log.warning(
            "Chunks of %s are not in %s. They are read as zeros, which this save left out.",
            *(some_names(arrays.zero_filled), folder.url),
        )


def _bookkeeping(folder: Folder) -> list[StoredFile]:
    """Return the unread files that must go with the tree, or Orbax applies them to the next."""
    files = [folder.files[name] for name in ("_sharding", COMMITTED) if name in folder.files]
    if "array_metadatas" in folder.folders:
        files += [file for _, file in folder.subfolder("array_metadatas").matching(r"process_\d+")]
    return files


def _is_array(kind: Kind) -> bool:
    return not kind.skip_deserialize and kind.value_type not in (*EMPTY, STRING)


def _open_arrays(checkpoint: Checkpoint, folder: Folder, tree: Tree, names: list[str]) -> Arrays:
    omits_zeros = not tree.store_array_data_equal_to_fill_value
    is_database = MANIFEST in folder.files if tree.use_ocdbt is None else tree.use_ocdbt
    if not (is_database and names):
        return Arrays(checkpoint, folder, plain_keys(folder, names), omits_zeros, in_files=True)
    database = Database(folder)
    arrays = Arrays(checkpoint, folder, database.keys(), omits_zeros)
    for file in database.files.values():
        arrays.number_of(file)
    return arrays


def _number(checkpoint: Checkpoint, tensor: Tensor) -> Any:
    data, source = bytearray(tensor.dtype.size), int(tensor.pieces.source[0])
    if source != ZEROS:
        with closing(checkpoint.sources[source].open()) as reader:
            reader.read_into(int(tensor.pieces.offset[0]), memoryview(data))
    return np.frombuffer(data, tensor.dtype.to_numpy()).item()


def own_files(folder: Folder) -> list[str]:
    """Return the paths that Orbax gives to its own files, at the top and in each item's tree."""
    own = re.compile(f"{WRITERS['orbax'].markers}|{WRITERS['orbax'].files}")
    paths = folder.walk(_DEPTH)
    items = () if TREE in paths else (n for n in folder.folders if f"{n}/{TREE}" in paths)
    tops = ["", *(f"{name}/" for name in items)]
    return [p for p in paths if any(own.fullmatch(p.removeprefix(top)) for top in tops)]
