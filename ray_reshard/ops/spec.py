"""The entries of a `transforms:` list, as types. docs/reference/layouts.md describes each."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec

from ray_reshard.core.documents import check_document
from ray_reshard.core.errors import LayoutError
from ray_reshard.core.patterns import pattern
from ray_reshard.sharding.spec import Count, Strict

_Branches = Annotated[list[str], msgspec.Meta(min_length=2)]
_Lengths = list[Annotated[int, msgspec.Meta(ge=-1)]]
_KEYS = {"source": "from", "target": "to"}


class _Step(Strict, frozen=True, tag_field="op", tag=str.lower, rename=_KEYS.get):
    """Each has an `inverse`, which is None if it cannot be undone."""


def _require_captures(given: Iterable[str], needed: Iterable[str], *, own: str = "") -> None:
    """Every name must be computable from the other side's. `own` is the step's to supply."""
    for source in given:
        for target in needed:
            if set(pattern(target).keys) - {*pattern(source).keys, own}:
                raise ValueError(f"{target!r} has a capture that {source!r} lacks")


def _require_branches(fused: str, branches: list[str], sections: list[int] | None) -> None:
    _require_captures([fused, *branches], [fused, *branches])
    if len(set(branches)) < len(branches):
        raise ValueError("a branch is listed twice")
    if sections is not None and len(sections) != len(branches):
        raise ValueError("'sections' needs one entry for each branch")


def _require_number(numbered: str, stacked: str) -> None:
    if "n" not in pattern(numbered).keys or "n" in pattern(stacked).keys:
        raise ValueError(f"{numbered!r} needs the number {{n}}, and {stacked!r} must not have it")
    _require_captures([numbered, stacked], [numbered, stacked], own="n")


class Rename(_Step, frozen=True):
    source: str
    target: str

    def __post_init__(self) -> None:
        _require_captures([self.source], [self.target])

    def inverse(self) -> "Rename | None":
        lost = set(pattern(self.source).keys) - set(pattern(self.target).keys)
        return None if lost else Rename(self.target, self.source)


class Drop(_Step, frozen=True):
    match: str

    def inverse(self) -> None:
        return None


class Fuse(_Step, frozen=True):
    source: _Branches
    target: str
    axis: int = 0
    sections: list[Count] | None = None
    groups: Count = 1
    min_branches: Annotated[int, msgspec.Meta(ge=2)] | None = None

    def __post_init__(self) -> None:
        _require_branches(self.target, self.source, self.sections)

    def inverse(self) -> "Split":
        return Split(self.target, self.source, self.axis, self.sections, self.groups)


class Split(_Step, frozen=True):
    """Whatever is left out comes from the record of the fusion."""

    source: str
    target: _Branches | None = None
    axis: int | None = None
    sections: list[Count] | None = None
    groups: Count | None = None

    def __post_init__(self) -> None:
        if self.target is not None:
            _require_branches(self.source, self.target, self.sections)

    def inverse(self) -> Fuse | None:
        if self.target is None:
            return None
        return Fuse(self.target, self.source, self.axis or 0, self.sections, self.groups or 1)


class Interleave(Fuse, frozen=True):
    """For frameworks: `fuse` by reshaping, which makes the same tensor of other pieces.

    A stopped run is resumed only by a plan with the same pieces, so neither replaces the other.
    """

    def inverse(self) -> "Deinterleave":
        return Deinterleave(self.target, self.source, self.axis, self.sections, self.groups)


class Deinterleave(Split, frozen=True):
    def inverse(self) -> Interleave:
        sources, axis = self.target or [], self.axis or 0
        return Interleave(sources, self.source, axis, self.sections, self.groups or 1)


class Stack(_Step, frozen=True):
    source: str
    target: str
    axis: int = 0

    def __post_init__(self) -> None:
        _require_number(self.source, self.target)

    def inverse(self) -> "Unstack":
        return Unstack(self.target, self.source, self.axis)


class Unstack(_Step, frozen=True):
    source: str
    target: str
    axis: int = 0

    def __post_init__(self) -> None:
        _require_number(self.target, self.source)

    def inverse(self) -> Stack:
        return Stack(self.target, self.source, self.axis)


class Transpose(_Step, frozen=True):
    """Without `axes`, the last two are swapped."""

    match: str
    axes: list[int] | None = None

    def __post_init__(self) -> None:
        if self.axes is not None and sorted(self.axes) != list(range(len(self.axes))):
            raise ValueError("'axes' must list every axis once, counted from 0")

    def inverse(self) -> "Transpose":
        axes = self.axes and [self.axes.index(axis) for axis in range(len(self.axes))]
        return Transpose(self.match, axes)


class Reshape(_Step, frozen=True):
    match: str
    target: _Lengths
    source: _Lengths | None = None

    def inverse(self) -> "Reshape | None":
        return None if self.source is None else Reshape(self.match, self.source, self.target)


class Pad(_Step, frozen=True):
    match: str
    target: Count
    source: Count | None = None
    axis: int = 0

    def inverse(self) -> "Trim | None":
        return Trim(self.match, self.source, self.target, self.axis) if self.source else None


class Trim(_Step, frozen=True):
    match: str
    target: Count
    source: Count | None = None
    axis: int = 0

    def inverse(self) -> Pad | None:
        return Pad(self.match, self.source, self.target, self.axis) if self.source else None


class Tie(_Step, frozen=True):
    copy: str
    original: str

    def __post_init__(self) -> None:
        _require_captures([self.copy], [self.original])

    def inverse(self) -> "Untie | None":
        lost = set(pattern(self.copy).keys) - set(pattern(self.original).keys)
        return None if lost else Untie(self.copy, self.original)


class Untie(_Step, frozen=True):
    copy: str
    original: str

    def __post_init__(self) -> None:
        _require_captures([self.original], [self.copy])

    def inverse(self) -> Tie | None:
        lost = set(pattern(self.original).keys) - set(pattern(self.copy).keys)
        return None if lost else Tie(self.copy, self.original)


class Rotary(_Step, frozen=True):
    match: str
    head_size: Count
    target: Literal["halves", "pairs"]

    def inverse(self) -> "Rotary":
        return Rotary(self.match, self.head_size, "pairs" if self.target == "halves" else "halves")


class Cast(_Step, frozen=True):
    match: str
    dtype: str

    def inverse(self) -> None:
        return None


class Scale(_Step, frozen=True):
    match: str
    by: Annotated[float, msgspec.Meta(ge=1e-30, le=1e30)]

    def inverse(self) -> "Scale":
        return Scale(self.match, 1 / self.by)


class Shift(_Step, frozen=True):
    """For frameworks: add a number. Master weights move with their weight, and moments do not."""

    match: str
    by: int

    def inverse(self) -> "Shift":
        return Shift(self.match, -self.by)


Transform = (Rename | Drop | Fuse | Split | Stack | Unstack) | (
    Transpose | Reshape | Pad | Trim | Tie | Untie | Rotary | Cast | Scale
)
MapStep = Transform | Interleave | Deinterleave | Shift


class _Document(Strict, frozen=True):
    transforms: list[Transform]


def parse_transforms(entries: Sequence[Mapping[str, Any]], origin: str) -> list[Transform]:
    if not entries:
        return []
    return check_document({"transforms": entries}, _Document, origin, LayoutError).transforms


def describe(step: Transform) -> str:
    return msgspec.json.encode(step).decode()
