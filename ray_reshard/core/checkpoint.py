"""Everything that is known of a checkpoint before its weights are read."""

import json
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ray_reshard.core import remap
from ray_reshard.core.arrays import Array, Ints
from ray_reshard.core.box import Box
from ray_reshard.core.documents import parse_json
from ray_reshard.core.dtypes import BYTE
from ray_reshard.core.mesh import Mesh
from ray_reshard.core.parameter import Parameters
from ray_reshard.core.placement import Placement
from ray_reshard.core.sources import ZEROS, MemorySource, Source
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.training import Run
from ray_reshard.core.units import MIB

CONFIG = "config.json"
CARD = "README.md"
_LONGEST_READ = 8 * MIB


@dataclass(frozen=True, slots=True)
class Comparison:
    """Two tensors of one shape and dtype whose bytes are compared before the commit.

    The run stops unless they are equal, or with `equal=False` unless they differ. `problem`
    is the whole message for that case.
    """

    first: Tensor
    second: Tensor
    problem: str
    equal: bool = True
    boxes: tuple[Box, ...] | None = None
    """If given, only these parts are compared."""


@dataclass(frozen=True, slots=True)
class Training:
    """What a reader knows of the run that saved a checkpoint, beside tensors and values."""

    unread: str | None = None
    """Why the source's optimizer state, or some of it, is not among the tensors."""
    is_incomplete: bool = False
    """Whether that is because files are missing, as they are during a save."""
    proofs: tuple[Comparison, ...] = ()
    """What must hold if any of the optimizer's tensors is written."""
    files: dict[str, Tensor] = field(default_factory=dict)
    """The bytes of files that only the same trainer reads, by their path in a step's folder."""
    common: Any = None
    """The trainer's own pickled state, with inert objects, for its writer to edit."""
    run: Run | None = None
    """The source's optimizers, for a target that writes them in its own way."""
    advice: str | None = None
    """How the target's trainer is to load it."""
    differences: tuple[str, ...] = ()
    """Sentences on how that trainer will compute otherwise, where no flag prevents it."""


@dataclass(frozen=True, slots=True)
class LeftOut:
    """What the user did not select, and so is not missing. The patterns are on stored names."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Chain:
    """How a checkpoint is stored, if that is as changes to others."""

    format: str
    bases: tuple[str, ...]
    """The URLs of all that it is rebuilt from, with the nearest first."""
    id: str | None = None
    """The hash by which a later delta knows it."""
    depth: int = 0
    """How many of our own deltas lie between it and a whole step, itself included."""


@dataclass(frozen=True, slots=True)
class Quantization:
    """What --quantize makes of a model."""

    rounded: list[str]
    kept: dict[str, str]
    """The matrices that stay, each with the reason."""
    bytes_before: int
    bytes_after: int
    tp: list[int] | None
    """The degrees at which the result can be served, or None if no family tells."""
    tp_with_ep: list[int] | None
    """The same with expert parallelism, which leaves each expert whole."""


@dataclass(frozen=True)
class Checkpoint:
    """A reader fills in its tables. Later stages make a new one, and only add to `sources`."""

    format: str
    url: str
    sources: list[Source] = field(default_factory=list)
    """Pieces name their source by its place in this list."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """Under flat, dotted names, in the order of their bytes in the source."""
    values: dict[str, Any] = field(default_factory=dict)
    """None, bool, int, float, str and bytes, and lists, tuples, sets and dicts of them."""
    opaque: dict[str, Tensor] = field(default_factory=dict)
    """The torch.save bytes of items that are no tensors. A name may be in `values` as well."""
    skipped: dict[str, str] = field(default_factory=dict)
    """What the source holds and no target can, each with the reason."""
    absent: dict[str, str] = field(default_factory=dict)
    """Tensors that should be there and are not, with the reason. Each must be excluded."""
    left_out: LeftOut = LeftOut()
    paths: dict[str, tuple[str | int, ...]] = field(default_factory=dict)
    """The keys that lead to a flat name in the nested state, where it was nested."""
    side_files: dict[str, Tensor] = field(default_factory=dict)
    """The bytes of the config, the tokenizer and the like, by file name."""
    components: "dict[str, Checkpoint]" = field(default_factory=dict)
    """The models that it declares in subfolders, by path: a pipeline's parts, or sub-modules.

    They share its list of sources.
    """
    config: dict[str, Any] | None = None
    """A Hugging Face config.json, as found, given or derived from a trainer's arguments."""
    base: Callable[[], "Checkpoint | None"] | None = None
    """Reads the headers of the model that gave the config, if it has weights."""
    may_be_padded: bool = False
    """Whether its trainer pads the vocabulary, with rows that need not stay zero."""
    keeps_padding: bool = False
    """Whether the user wants those rows, so that no framework's import trims them."""
    naming: str | None = None
    """The trainer whose conventions the tensors follow, if not Hugging Face's."""
    adapter_config: dict[str, Any] | None = None
    """peft's settings, which are read only where an adapter is merged or written."""
    has_stand_ins: bool = False
    """Whether some float tensors stand for packed weights (see packed.py)."""
    quantization: Quantization | None = None
    mesh: Mesh | None = None
    placements: dict[str, Placement] = field(default_factory=dict)
    """How the source is cut, where its format says."""
    head_copies: dict[str, str] = field(default_factory=dict)
    """Tied tensors that only a layout needs, each with the name of its original."""
    comparisons: list[Comparison] = field(default_factory=list)
    training: Training = field(default_factory=Training)
    predictions: Ints | None = None
    """Rows of source, offset, length and signed xxh3-64 of bytes that a reader did not fetch.

    Each vouches for the pieces behind it, up to the next row. Tasks check what they rely on.
    """

    chain: Chain | None = None
    """Set for a delta. Its `format` is then that of the step which it stands for."""
    _parameters: Parameters | None = field(default=None, repr=False, compare=False)

    @property
    def parameters(self) -> Parameters:
        """For the stages after reading. Copies with the same tensors share it."""
        known = self._parameters
        if known is None or known.tensors is not self.tensors or known.count != len(self.tensors):
            object.__setattr__(self, "_parameters", known := Parameters(self.tensors))
        return known

    @property
    def stored_format(self) -> str:
        """The format that people are told."""
        return self.chain.format if self.chain else self.format

    @property
    def bases(self) -> tuple[str, ...]:
        return self.chain.bases if self.chain else ()

    def with_training(self, **changes: Any) -> "Checkpoint":
        return replace(self, training=replace(self.training, **changes))

    def advising(self, advice: str) -> "Checkpoint":
        return self.with_training(advice=advice)

    def differing(self, *sentences: str) -> "Checkpoint":
        return self.with_training(differences=(*self.training.differences, *sentences))

    def add_source(self, source: Source) -> int:
        self.sources.append(source)
        return len(self.sources) - 1

    def bytes_of(self, source: Source) -> Tensor:
        """Add a source, and return all of it as a tensor of bytes."""
        return Tensor.stored(self.add_source(source), 0, (source.size,), BYTE)

    def literal(self, name: str, data: bytes) -> Tensor:
        return self.bytes_of(MemorySource(name, data))

    def side_file(self, name: str) -> bytes:
        """Read a side file. One that is absent is empty."""
        content = self.side_files.get(name)
        if content is None or not content.size:
            return b""
        source, data = self.sources[int(content.pieces.source[0])], bytearray(content.size)
        with closing(source.open()) as reader:
            reader.read_into(int(content.pieces.offset[0]), memoryview(data))
        return bytes(data)

    def json_file(self, name: str) -> dict[str, Any]:
        if not (data := self.side_file(name)):
            return {}
        return parse_json(data, dict[str, Any], self.url_of_side_file(name))

    def url_of_side_file(self, name: str) -> str:
        """An empty file has no source, and gets the checkpoint's URL."""
        content = self.side_files[name]
        return self.sources[int(content.pieces.source[0])].url if content.size else self.url

    def with_json_file(self, name: str, document: dict[str, Any]) -> "Checkpoint":
        text = self.literal(name, json.dumps(document, indent=2).encode() + b"\n")
        config = document if name == CONFIG else self.config
        return replace(self.with_side_file(name, text), config=config)

    def with_side_file(self, name: str, content: Tensor) -> "Checkpoint":
        return replace(self, side_files={**self.side_files, name: content})


def read_bits(tensor: Tensor, sources: Sequence[Source]) -> Array:
    """Return the bits of a small tensor that is stored in its own dtype."""
    bits = np.zeros(tensor.shape, f"u{tensor.dtype.size}")
    pieces = tensor.pieces.take((tensor.pieces.replica == 0) & (tensor.pieces.source != ZEROS))
    columns = (pieces.source, pieces.offset, pieces.start, pieces.stop, pieces.strides)
    for number, offset, start, stop, strides in zip(*columns, strict=True):
        lengths = stop - start
        if (span := int((lengths - 1) @ strides) + bits.itemsize) > _LONGEST_READ:
            # It is a part of wider rows, which are read one by one.
            axis = int(np.argmax((lengths - 1) * strides))
            halves = remap.split(
                tensor, axis, [tensor.shape[axis] // 2, -(-tensor.shape[axis] // 2)]
            )
            return np.concatenate([read_bits(half, sources) for half in halves], axis)
        with closing(sources[number].open()) as reader:
            reader.read_into(int(offset), memoryview(data := bytearray(span)))
        place = tuple(map(slice, start, stop))
        bits[place] = np.ndarray(tuple(lengths), bits.dtype, data, strides=tuple(strides))
    return bits
