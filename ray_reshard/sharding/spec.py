"""The layout file, as types. docs/reference/layouts.md describes each key."""

from typing import Annotated, Any

import msgspec

from ray_reshard.core.placement import Uneven
from ray_reshard.sharding.norms import Norm

Count = Annotated[int, msgspec.Meta(ge=1, le=2**40)]


class Strict(msgspec.Struct, forbid_unknown_fields=True, frozen=True, omit_defaults=True):
    """A part of a user's file, in which an unknown key is a typo."""


class LayoutRule(Strict, frozen=True):
    """How the tensors whose name matches are cut. Without `shard` they are replicated."""

    match: str
    shard: list[str | list[str] | None] | None = None
    sections: list[Count] | None = None
    heads: Count | list[Count] | None = None
    repeat: bool | list[bool] = False
    pad_to: Count = 1
    storage: str | None = None
    only: dict[str, int | list[int]] = {}
    uneven: Uneven | None = None
    may_differ: bool = False


class Spread(Strict, frozen=True):
    """Deals numbered layers or experts out along a mesh axis, in runs that differ by at most one.

    With `local`, each rank's file counts its own from 0. Up to `extra` numbers past `count` go
    to the last place, as layers for multi-token prediction do.
    """

    match: Annotated[str, msgspec.Meta(pattern=r"^[^{]*\{n\}[^{]*$")]
    over: str
    count: Count | None = None
    local: bool = False
    extra: Annotated[int, msgspec.Meta(ge=0)] = 0


class LayoutSpec(Strict, frozen=True):
    """A mesh, and rules of which the first that matches a tensor wins."""

    mesh: dict[str, Count]
    rules: list[LayoutRule]
    uneven: Uneven = "error"
    spread: list[Spread] = []
    norms: list[Norm] = []
    transforms: list[dict[str, Any]] = []
