"""Paddle's files, through the standard pickle module and plain numpy."""

import pickle
import warnings

import ml_dtypes
import numpy as np


def attr(process_shape, dims_mapping, group=None):
    group = list(range(int(np.prod(process_shape)))) if group is None else group
    return {"process_shape": process_shape, "process_group": group, "dims_mapping": dims_mapping}


def shard_of(array, dist_attr, rank):
    shape = dist_attr["process_shape"]
    coordinates = np.unravel_index(dist_attr["process_group"].index(rank), shape)
    index = []
    for length, axis in zip(array.shape, dist_attr["dims_mapping"], strict=True):
        size, part = (length, 0) if axis == -1 else (-(-length // shape[axis]), coordinates[axis])
        index.append(slice(part * size, (part + 1) * size))
    return array[(*index, ...)].copy()


def shards_of(array, dist_attr):
    return [shard_of(array, dist_attr, rank) for rank in dist_attr["process_group"]]


def dump(path, value, protocol=4):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(value, protocol))
    return path


def save_static(folder, tensors, attrs, prefix="model"):
    for rank in {rank for one in attrs.values() for rank in one["process_group"]}:
        own = {name: one for name, one in attrs.items() if rank in one["process_group"]}
        local = {name: shard_of(tensors[name], one, rank) for name, one in own.items()}
        dump(folder / f"{prefix}_dist{rank}.pdparams", local)
        dump(folder / f"{prefix}_dist{rank}.pdattr", own)
    return folder


class Record:
    """Stands in for Paddle's metadata classes."""

    def __init__(self, **fields):
        vars(self).update(fields)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        return Record if module.startswith("paddle.") else super().find_class(module, name)


def load(path):
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return _Unpickler(file).load()


def load_arrays(*paths):
    arrays = {name: array for path in paths for name, array in load(path).items()}
    return {n: a.view(ml_dtypes.bfloat16) if a.dtype == np.uint16 else a for n, a in arrays.items()}


def load_static(folder):
    """Return each rank's arrays and dist_attrs, in the order in which Paddle takes the files."""
    return [
        (load_arrays(path.with_suffix(".pdparams"), path.with_suffix(".pdopt")), load(path))
        for path in sorted(folder.glob("*.pdattr"))
    ]
