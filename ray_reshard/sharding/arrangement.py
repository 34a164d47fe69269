"""A checkpoint with a placement for every tensor: what a writer turns into files."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from ray_reshard.core import remap
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import starts_computed
from ray_reshard.core.errors import LayoutError
from ray_reshard.core.mesh import Mesh
from ray_reshard.core.placement import CutError, Placement
from ray_reshard.core.shard import Selection, Shard
from ray_reshard.core.tensor import Tensor

_WORD = 4


@dataclass(frozen=True, slots=True)
class Arrangement:
    """A checkpoint with a placement for every tensor.

    `mesh` numbers all the ranks. A placement may have a mesh of its own, on some of them.
    """

    checkpoint: Checkpoint
    mesh: Mesh
    placements: Mapping[str, Placement]
    stored_names: Mapping[str, str] = field(default_factory=dict)
    """The names that rank files use, where those are not the global ones."""

    @staticmethod
    def on_one_rank(checkpoint: Checkpoint) -> "Arrangement":
        ndims = {tensor.ndim for tensor in checkpoint.tensors.values()}
        whole = {ndim: Placement.replicated(Mesh(), ndim) for ndim in ndims}
        placements = {name: whole[tensor.ndim] for name, tensor in checkpoint.tensors.items()}
        return Arrangement(checkpoint, Mesh(), placements)

    def selections(self, name: str) -> tuple[tuple[int, Selection], ...]:
        shape = self.checkpoint.tensors[name].shape
        try:
            return self.placements[name].selections(shape)
        except CutError as error:
            raise LayoutError(f"Tensor {name!r} of shape {list(shape)}: {error}.") from None

    def padded(self, name: str) -> Tensor:
        tensor, placement = self.checkpoint.tensors[name], self.placements[name]
        if placement.pad_to == 1 or (axis := placement.main_cut) is None:
            return tensor
        return remap.pad(tensor, axis, placement.padded(tensor.shape)[axis])

    def shards_by_rank(self) -> list[list[Shard]]:
        """Return each rank's shards in the order that its file should keep.

        That is the source's order, so that tasks read each range once, but with wider dtypes
        first, so that every tensor of a packed file is aligned.
        """
        ranks: list[list[Shard]] = [[] for _ in range(self.mesh.size)]
        for name, tensor, selections in self._in_file_order():
            for rank, selection in selections:
                ranks[rank].append(Shard(name, tensor, selection))
        return ranks

    def shards_of(self, rank: int) -> list[Shard]:
        return [
            Shard(name, tensor, selection)
            for name, tensor, selections in self._in_file_order()
            for holder, selection in selections
            if holder == rank
        ]

    def alignment(self, name: str) -> int:
        """Return the width by which a tensor is ordered in its file.

        What is computed together stays together if it can, so that a task computes it once.
        """
        tensor = self.checkpoint.tensors[name]
        is_alone = tensor.dtype.size == 2 and name.endswith("weight")  # It has no scales.
        if is_alone or tensor.dtype.size >= _WORD or not starts_computed(tensor):
            return tensor.dtype.size
        sizes = {selection.size for _, selection in self.selections(name)}
        return tensor.dtype.size if any(n * tensor.dtype.size % _WORD for n in sizes) else _WORD

    def _in_file_order(self) -> Iterator[tuple[str, Tensor, tuple[tuple[int, Selection], ...]]]:
        tensors = self.checkpoint.tensors
        for name in sorted(tensors, key=lambda name: -self.alignment(name)):
            selections = self.selections(name)
            yield self.stored_names.get(name, name), self.padded(name), selections


class Layout(Protocol):
    """A layout file, a family at given degrees, or another framework's strategy file."""

    def arrange(self, checkpoint: Checkpoint) -> Arrangement: ...
