"""Runs steps on numpy arrays, one per rank. It shares no logic with the planner."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ray_reshard.core.box import Box
from ray_reshard.sharding.collectives import CollectiveStep
from ray_reshard.sharding.tiling import Distribution

Array = NDArray[Any]


class Cluster:
    """Starts as `source` says, with one array for each of a rank's boxes, in their order."""

    def __init__(
        self, source: Distribution, target: Distribution, blocks: Iterable[Array], dtype: Any
    ) -> None:
        self._target, self._dtype = target, dtype
        self._blocks = [(*held, block) for held, block in zip(source.boxes(), blocks, strict=True)]
        self.slices: dict[int, Array] = {rank: block for rank, _, block in self._blocks}
        self._received: Counter[int] = Counter()

    def run(self, step: CollectiveStep) -> Counter[int]:
        """Take a step, and return the bytes that each rank received from others."""
        self._received = Counter()
        results: dict[int, Array] = {}
        for group in step.groups:
            results |= self._run_group(step, group)
        self.slices |= results
        return self._received

    def _run_group(self, step: CollectiveStep, group: tuple[int, ...]) -> Mapping[int, Array]:
        match step.kind:
            case "send":
                return {
                    rank: self._pass(self.slices[group[0]], group[0], rank) for rank in group[1:]
                }
            case "collect":
                return {rank: self._collect(rank) for rank in self._target.ranks}
            case "select":
                return {rank: self._select(rank) for rank in group}
            case "reshape":
                shape = step.result_shape or ()
                return {rank: self.slices[rank].reshape(shape) for rank in group}
            case "split":
                return {rank: self._offers(step, rank, group)[n] for n, rank in enumerate(group)}
            case "all_gather" | "all_to_all":
                offers = {sender: self._offers(step, sender, group) for sender in group}
                return {
                    rank: np.concatenate(
                        [self._pass(offers[sender][n], sender, rank) for sender in group],
                        axis=step.join_dimension,
                    )
                    for n, rank in enumerate(group)
                }

    def _offers(self, step: CollectiveStep, rank: int, group: tuple[int, ...]) -> list[Array]:
        """Return what a rank has for each member of its group."""
        if step.split_dimension is None:
            return [self.slices[rank]] * len(group)
        return np.split(self.slices[rank], len(group), axis=step.split_dimension)

    def _pass(self, array: Array, sender: int, receiver: int) -> Array:
        if sender != receiver:
            self._received[receiver] += array.nbytes
        return array

    def _collect(self, rank: int) -> Array:
        whole = np.zeros(self._target.shape, self._dtype)
        known = np.zeros(self._target.shape, bool)
        for sender, box, block in sorted(self._blocks, key=lambda held: held[0] != rank):
            index = _index(box)
            lacking = ~known[index]
            whole[index][lacking] = self._pass(block[lacking], sender, rank)
            known[index] = True
        return whole

    def _select(self, rank: int) -> Array:
        wanted = [np.zeros(length, bool) for length in self._target.shape]
        for holder, box in self._target.boxes():
            if holder == rank:
                for mask, start, stop in zip(wanted, box.start, box.stop, strict=True):
                    mask[start:stop] = True
        return self.slices[rank][np.ix_(*wanted)]


def _index(box: Box) -> tuple[Any, ...]:
    return (*map(slice, box.start, box.stop), ...)
