"""Targets that say how tensors differ from a base. The sizes of their files depend on the data.

Tasks encode the tensors block by block. Each task puts its records end to end in one object, and
reports a row of numbers for each block. Only then can the other files, such as an index, be made.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ray_reshard.core.arrays import Array, Ints, Tile
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.shard import FileImage
from ray_reshard.core.tensor import Tensor


class Pair(NamedTuple):
    """A tensor, and the one of the same shape that it is compared with, if there is one."""

    name: str
    new: Tensor
    old: Tensor | None


class Encoder(Protocol):
    """A pure function of a block, which is pickled to workers."""

    def __call__(
        self, first: int, count: int, new: Tile, old: Tile | None
    ) -> tuple[Sequence[bytes | Array], Sequence[int]]:
        """Return the record in pieces, and the block's notes as signed 64-bit numbers.

        The block is one row, and begins at element `first` of a tensor of `count` elements.
        """


@dataclass(frozen=True, slots=True)
class Encoded:
    """What the tasks have found. Each array has a row for every block, in the pairs' order."""

    pair: Ints
    object: Ints
    length: Ints
    """The bytes of the block's record."""
    notes: Ints
    source: Ints
    offset: Ints
    """Where the record can be read, if objects are not files of the target."""


class Finished(NamedTuple):
    """The files that follow the objects, and a hash of all that the target says."""

    images: list[FileImage]
    content: str


class Encoding(ABC):
    """How one such target is written. The pairs use the sources of `checkpoint`."""

    checkpoint: Checkpoint
    bases: tuple[str, ...]
    """The URLs of the base, and of all that it is rebuilt from."""
    pairs: list[Pair]
    encoder: Encoder
    notes: int
    """How many numbers the encoder returns for each block."""
    block: int
    """The bytes of a block of a new tensor. Its last block may be shorter."""
    identity: str
    """All that decides the target's bytes, beside the pairs. It enters the plan hash."""
    images: list[FileImage]
    """The files that do not depend on the data, such as side files."""
    names: list[str]
    """Those of the files that `finish` returns. The last is the marker."""
    kept: dict[str, int]
    """The sizes of the files in the target that this run adds to, and so does not replace."""

    def object_name(self, number: int) -> str | None:
        """Return the path of an object, or None if it is only staged, for `finish` to copy."""
        return None

    @abstractmethod
    def finish(self, encoded: Encoded) -> Finished: ...

    def require_next(self, before: str, content: str) -> None:  # noqa: B027
        """Refuse to add to files whose run had another `content` than this one builds on."""
