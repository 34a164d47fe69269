"""Which rank wrote which source file, as far as the names of the files tell."""

import re

import numpy as np

from ray_reshard.core import limits
from ray_reshard.core.arrays import Ints, ints
from ray_reshard.core.checkpoint import Checkpoint

# Files that are numbered for their size alone, as in model-00001-of-00004.safetensors.
_WHOLE_TENSORS = re.compile(r"\d+-of-\d+")
_RANK_FROM_ONE = re.compile(r"shard-0*([1-9]\d{0,8})-model-")


def rank_of_sources(checkpoint: Checkpoint) -> Ints:
    """Return a rank for each of the checkpoint's sources.

    If one number varies among the names, it is the rank. Else files count in the order read.
    """
    extras = [*checkpoint.side_files.values()]
    ignored = {number for tensor in extras for number in tensor.pieces.source.tolist()}
    keys = {
        number: key
        for number, source in enumerate(checkpoint.sources)
        if number not in ignored and (key := _numbers(source.url.removeprefix(checkpoint.url)))
    }
    # A file with fewer numbers, such as ZeRO's model states, is shared, and rank 0 writes it.
    most = max(map(len, keys.values()), default=0)
    keys = {number: key for number, key in keys.items() if len(key) == most}
    rank_of = _ranks(list(dict.fromkeys(keys.values())))
    ranks = np.zeros(len(checkpoint.sources), dtype=np.int64)
    ranks[ints(list(keys))] = [rank_of[key] for key in keys.values()]
    return ranks


def _numbers(name: str) -> tuple[int, ...]:
    if shard := _RANK_FROM_ONE.search(name):
        return (int(shard[1]) - 1,)
    if _WHOLE_TENSORS.search(name):
        return ()
    numbers = tuple(map(int, re.findall(r"\d{1,9}", name)))
    # A rank of a distributed checkpoint writes several files, told apart by a last number.
    return numbers[:-1] if name.endswith(".distcp") else numbers


def _ranks(keys: list[tuple[int, ...]]) -> dict[tuple[int, ...], int]:
    varying = {column for column in zip(*keys, strict=True) if len(set(column)) > 1}
    if len(varying) == 1 and max(column := varying.pop()) < limits.MAX_RANKS:
        return dict(zip(keys, column, strict=True))
    return {key: rank for rank, key in enumerate(keys)}
