"""The files of blocks and families, as types. docs/presets.md describes each key."""

from typing import Annotated, Any, Literal

import msgspec

from ray_reshard.modeling.formulas import Choices, Formula, check
from ray_reshard.ops.spec import Transform
from ray_reshard.sharding.norms import Norm
from ray_reshard.sharding.spec import Strict

_Axis = Annotated[int, msgspec.Meta(ge=0)]
Sizes = dict[str, Choices]
Steps = list[dict[str, Any]]
"""Transforms whose numbers may be formulas, and which may each have a `when`."""


class Stretch(Strict, frozen=True):
    """A part of the cut dimension, of which every rank has its share."""

    size: Formula
    heads: Formula | None = None
    repeat: Formula = False

    def __post_init__(self) -> None:
        check(self.size, self.heads, self.repeat)


class Entry(Strict, frozen=True):
    """One tensor. Without `shape` any shape will do, and without `cut` it is replicated."""

    shape: list[Formula | None] | None = None
    cut: _Axis | None = None
    heads: Formula | None = None
    repeat: Formula = False
    sections: list[Stretch] = []
    vocabulary: bool = False
    stacked: bool = False
    when: Formula = True
    optional: Formula = False
    bias: Formula | None = None

    def __post_init__(self) -> None:
        check(*self.shape or (), self.heads, self.repeat, self.when, self.optional, self.bias)
        if self.cut is not None and self.cut >= len(self.shape or ()):
            raise ValueError("'cut' must be an axis of 'shape'")
        if self.cut is None and (self.heads is not None or self.vocabulary or self.sections):
            raise ValueError("'heads', 'sections' and 'vocabulary' need 'cut'")


class BlockSpec(Strict, frozen=True):
    """A kind of module. `plain` turns its tensors into those of the block that it extends."""

    extends: str | None = None
    sizes: Sizes = {}
    tensors: dict[str, Entry | None] = {}
    plain: Steps = []

    def __post_init__(self) -> None:
        check(*self.sizes.values())


class Use(Strict, frozen=True, rename={"block": "is"}):
    """A block in its place, which by default is its key."""

    block: str
    at: str | list[str] | None = None
    when: Formula = True
    sizes: Sizes = {}
    names: dict[str, str | list[str]] = {}

    def __post_init__(self) -> None:
        check(self.when, *self.sizes.values())


class Stack(Strict, frozen=True):
    """Blocks that repeat `count` times, or stand once if `at` has no `{layer}`."""

    at: str | list[str] = ""
    config: str | None = None
    count: Choices | None = None
    extra: Choices | None = None
    stage: Literal["first", "last"] | None = None
    when: Formula = True
    optional: bool = False
    like: str | None = None
    either: Annotated[list[str], msgspec.Meta(max_length=4)] = []
    sizes: Sizes = {}
    blocks: dict[str, Use | None] = {}
    tensors: dict[str, Entry | None] = {}

    def __post_init__(self) -> None:
        check(self.count, self.extra, self.when, *self.either, *self.sizes.values())


class Tied(Strict, frozen=True):
    """The names are by default those of the blocks `head` and `embedding`."""

    head: str | None = None
    embedding: str | None = None
    default: bool = False


class Family(Strict, frozen=True):
    """The loader sets `name`, and `kin` to the family's own and those that it extends."""

    name: str
    kin: list[str]
    stacks: dict[str, Stack | None]
    config: str | None = None
    defaults: dict[str, Any] = {}
    prefix: str | list[str] = ""
    base: str | None = None
    sizes: Sizes = {}
    blocks: dict[str, BlockSpec] = {}
    branches: dict[str, Annotated[list[str], msgspec.Meta(min_length=2)] | None] = {}
    stored_fused: bool | list[str] = False
    tied: Tied | None = None
    keep_fp32: list[str] = []
    norms: list[Norm] = []
    packed: list[Transform] = []
    transforms: list[Transform] = []
    output_axis: Annotated[int, msgspec.Meta(ge=0, le=1)] = 0
    loose: bool = False
    """Whether it lists what some of its models have, and not what a config calls for."""

    def __post_init__(self) -> None:
        check(*self.sizes.values())

    @property
    def is_listed(self) -> bool:
        """Whether it has a name, and is no user's file."""
        return self.kin[0].isidentifier()


class FlatKeys(Strict, frozen=True):
    """The short form of a family with one stack of layers, which lists tensors and no blocks."""

    layers: str | None = None
    first: dict[str, Entry | None] | None = None
    layer: dict[str, Entry | None] | None = None
    last: dict[str, Entry | None] | None = None
