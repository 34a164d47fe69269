"""Handing whole tensors to one rank of a server, and reading only what it takes of them.

Only the server knows how it cuts a tensor, but it cuts all layers alike. So the boxes that it took
of one layer are read ahead for the next ones. A wrong guess costs time, and never changes a value.
"""

import re
from collections.abc import Generator, Hashable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from ray_reshard.containers.in_memory import as_torch, torch_dtype
from ray_reshard.core.arrays import Array
from ray_reshard.core.box import Box
from ray_reshard.core.shard import Shard
from ray_reshard.core.stopping import Pool
from ray_reshard.opening import Opened, Wanted
from ray_reshard.serving.lazy_tensors import LazyTensor

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
# What is read ahead comes in batches, of which two are read at a time.
_BATCHES, _THREADS = 4, 2
_MOST_TENSORS_AHEAD = 4096

_Batch = Future[dict[int, dict[Box, Array]]]
"""The boxes of some tensors, each under its place in the order."""


class ShareReader:
    """Makes the tensors that `names` maps to those of a checkpoint. One thread may use it.

    It reads ahead at most `ahead` bytes, or one tensor's boxes.
    """

    def __init__(self, opened: Opened, names: Mapping[str, str], ahead: int) -> None:
        self._opened, self._names, self._ahead = opened, [*names], ahead
        self._shards = [opened.shards[name] for name in names.values()]
        self._kinds = [*map(_kinds, self._names, self._shards)]
        self._taken: dict[Hashable, list[Box]] = {}
        """What the rank took of the latest tensor of each kind."""
        self._started: dict[int, tuple[_Batch, int]] = {}
        self._held = self._next = 0
        self._is_local = not any(source.remote for source in opened.checkpoint.sources)

    def tensors(self) -> Generator[tuple[str, Any], None, None]:
        """Yield each name with its whole tensor, which stays readable while the source is open."""
        with Pool(_THREADS) as pool:
            for place, name in enumerate(self._names):
                self._next = max(self._next, place)
                while self._start_batch(pool, place):
                    pass
                yield name, self._tensor(place)

    def _tensor(self, place: int) -> Any:
        shard, taken = self._shards[place], list[Box]()
        batch, nbytes = self._started.pop(place, (None, 0))
        self._held -= nbytes
        ready = batch.result().pop(place) if batch else {}
        read = partial(self._read, place, ready, taken)
        if _is_taken_whole(shard):
            return read(Box.of_shape(shard.shape))
        self._taken |= dict.fromkeys(self._kinds[place], taken)
        fill = partial(self._fill, shard.name, ready) if self._is_local else None
        return LazyTensor.of(shard.shape, torch_dtype(shard.tensor.dtype), read, fill)

    def _fill(self, name: str, ready: dict[Box, Array], box: Box, target: Array) -> bool:
        """From a disk, reading ahead gains less than a second copy costs."""
        if box in ready:
            return False
        (_,) = self._opened.read([Wanted(name, box, into=target)])
        return True

    def _read(self, place: int, ready: dict[Box, Array], taken: list[Box], box: Box) -> Any:
        shard = self._shards[place]
        if box not in ready:
            (ready[box],) = self._opened.read([Wanted(shard.name, box)])
            if not taken:  # The rank's own layers or experts may begin here, so guess again.
                self._taken = {k: v for k, v in self._taken.items() if v or v is taken}
                self._next = 0
        taken.append(box)
        return as_torch(ready.pop(box), shard.tensor.dtype)

    def _guess(self, place: int) -> list[Box] | None:
        if _is_taken_whole(shard := self._shards[place]):
            return [Box.of_shape(shard.shape)]
        return next((self._taken[kind] for kind in self._kinds[place] if kind in self._taken), None)

    def _start_batch(self, pool: Pool, place: int) -> bool:
        """Begin to read the next tensors, up to one that is like none so far, if there is room."""
        most, total = self._ahead // _BATCHES, 0
        if self._held + most > self._ahead:
            return False
        guesses: dict[int, tuple[list[Box], int]] = {}
        while self._next < min(len(self._names), place + _MOST_TENSORS_AHEAD) and total < most:
            if (boxes := [] if self._next in self._started else self._guess(self._next)) is None:
                break
            nbytes = sum(box.size for box in boxes) * self._shards[self._next].tensor.dtype.size
            if 0 < self._held + total > self._ahead - nbytes:
                break
            if boxes:
                guesses[self._next] = [*boxes], nbytes
            total, self._next = total + nbytes, self._next + 1
        if guesses:
            batch = pool.submit(self._read_batch, {at: each[0] for at, each in guesses.items()})
            self._started |= {at: (batch, nbytes) for at, (_, nbytes) in guesses.items()}
            self._held += total
        return bool(guesses)

    def _read_batch(self, boxes: dict[int, list[Box]]) -> dict[int, dict[Box, Array]]:
        wanted = [Wanted(self._shards[at].name, box) for at in boxes for box in boxes[at]]
        arrays = iter([*self._opened.read(wanted)])
        return {at: {box: next(arrays) for box in boxes[at]} for at in boxes}


def _is_taken_whole(shard: Shard) -> bool:
    """Vectors are small, and loaders compute with them and keep them."""
    return len(shard.shape) < 2 or shard.selection.size < 2


def _kinds(name: str, shard: Shard) -> tuple[Hashable, Hashable]:
    """Return what a tensor shares with its like in any layer, and with its like in any expert."""
    return (_NUMBER.sub("", name, count=1), shard.shape), (_NUMBER.sub("", name), shard.shape)
