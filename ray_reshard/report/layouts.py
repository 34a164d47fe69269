"""What `layouts` lists: the degrees that work on some devices, and the strategies of norms."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ray_reshard.core.arrays import Ints, Shape, ints
from ray_reshard.core.errors import LayoutError, UnsupportedError, UsageError
from ray_reshard.core.placement import Placement
from ray_reshard.core.tensor import Tensor
from ray_reshard.model.degrees import ModelLayouts
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.sharding.norms import Norm, NormStrategy, SizedNorm, divisors, matching

_CUT = -2


@dataclass(frozen=True, slots=True)
class Degrees:
    """One choice of degrees."""

    tp: int
    pp: int
    ep: int
    fsdp: int


@dataclass(frozen=True, slots=True)
class WorkableDegrees(Degrees):
    """The tensor bytes of the fullest rank and of the emptiest."""

    bytes_per_rank: int
    least_bytes_per_rank: int


@dataclass(frozen=True, slots=True)
class RefusedDegrees(Degrees):
    """A choice of degrees that does not work, and why."""

    reason: str


@dataclass(frozen=True, slots=True)
class _Slices:
    """The sizes of the shards at one degree of --tp.

    It has each tensor's kind, and a row for each kind with a column for each rank. --fsdp chunks
    the `rows` of the kinds that are `chunked`.
    """

    kind: Ints
    rows: Ints
    row_bytes: Ints
    chunked: Ints

    @staticmethod
    def of(arrangement: Arrangement) -> "_Slices":
        tensors, placements = arrangement.checkpoint.tensors, arrangement.placements
        kinds: dict[object, int] = {}
        kind, table = [], []
        for name, tensor in tensors.items():
            key = (id(placements[name]), tensor.shape, tensor.dtype.size)
            if key not in kinds:
                kinds[key] = len(kinds)
                shapes = _local_shapes(arrangement, name)
                size, chunked = tensor.dtype.size, bool(placements[name].storage)
                table.append([(s[0], math.prod(s[1:]) * size, chunked) for s in shapes])
            kind.append(kinds[key])
        columns = ints(table).reshape(len(table), arrangement.mesh.axes.get("tp", 1), 3)
        return _Slices(ints(kind), *columns.transpose(2, 0, 1))

    def first_and_last_chunk(self, fsdp: int) -> Ints:
        """Return the bytes on the two ends of --fsdp: no chunk is longer than the one before."""
        first = -(-self.rows // fsdp)
        last = (self.rows - first * (fsdp - 1)).clip(0)
        ends = [np.where(self.chunked, rows, self.rows) * self.row_bytes for rows in (first, last)]
        return np.hstack(ends)


def _local_shapes(arrangement: Arrangement, name: str) -> list[Shape]:
    """Return a tensor's shape on each rank of --tp.

    --tp is the mesh's last axis, so the first holders are one of each of its ranks.
    """
    selections = arrangement.selections(name)[: arrangement.mesh.axes.get("tp", 1)]
    return [selection.shape or (1,) for _, selection in selections]


def _coordinate(placement: Placement, axis: str) -> int:
    """Return a tensor's one place on the axis, -1 if it is at all of them, or `_CUT`."""
    return _CUT if placement.shard[:1] == ((axis,),) else dict(placement.only).get(axis, (-1,))[0]


class DegreeSearch:
    """Arranges once for each degree of each axis, and combines those by arithmetic.

    A thousand devices have hundreds of choices, too many to arrange 92,000 tensors for each.
    """

    def __init__(
        self,
        whole: Callable[[], Arrangement],
        layouts: Callable[[], ModelLayouts],
        stored: Callable[[Arrangement], Arrangement],
    ) -> None:
        """Take the functions that arrange the checkpoint.

        `whole` gives the arrangement at --fsdp 1, which needs no model. `stored` turns the
        stand-ins of packed weights into their parts.
        """
        self._whole, self._layouts, self._stored = whole, layouts, stored
        self._arranged: dict[Degrees, Arrangement | LayoutError] = {}
        self._slices: dict[tuple[int, bool], _Slices] = {}
        self._places: dict[tuple[str, int, bool], Ints] = {}

    def choices(self, devices: int) -> Iterator[WorkableDegrees | RefusedDegrees]:
        for tp in divisors(devices):
            for pp in divisors(devices // tp):
                for ep in divisors(devices // (tp * pp)):
                    fsdp = devices // (tp * pp * ep)
                    try:
                        loads = self._loads(tp, pp, ep, fsdp)
                    except LayoutError as error:
                        yield RefusedDegrees(tp, pp, ep, fsdp, str(error))
                    else:
                        yield WorkableDegrees(tp, pp, ep, fsdp, int(loads.max()), int(loads.min()))

    @cached_property
    def by_family(self) -> ModelLayouts | LayoutError:
        try:
            return self._layouts()
        except (LayoutError, UnsupportedError) as error:  # --fsdp needs no family, and may work.
            return LayoutError(str(error))

    def _loads(self, tp: int, pp: int, ep: int, fsdp: int) -> Ints:
        if tp == pp == ep == 1:
            whole = _Slices.of(self._whole())
            loads: Ints = whole.first_and_last_chunk(fsdp)[whole.kind].sum(axis=0)
            return loads
        # Stages may add a copy of a tied head, which the other axes then have to cut as well.
        names = [self._arrange("pp", n, False).checkpoint.tensors for n in (1, pp)]
        staged = names[0].keys() != names[1].keys()
        if (tp, staged) not in self._slices:
            self._slices[tp, staged] = _Slices.of(self._arrange("tp", tp, staged))
        slices = self._slices[tp, staged]
        stage, place = self._place("pp", pp, False), self._place("ep", ep, staged)
        stacked = np.isin(np.arange(len(slices.rows)), slices.kind[place == _CUT])
        place = np.maximum(place, -1)
        slices = replace(slices, rows=slices.rows // np.where(stacked, ep, 1)[:, None])
        counts = np.zeros((pp + 1, ep + 1, len(slices.rows)), dtype=np.int64)
        np.add.at(counts, (stage, place, slices.kind), 1)
        # The last entry on either axis counts the tensors that are everywhere along it.
        counts = counts[:-1] + counts[-1:]
        return (counts[:, :-1] + counts[:, -1:]) @ slices.first_and_last_chunk(fsdp)

    def _place(self, axis: str, degree: int, staged: bool) -> Ints:
        key = (axis, degree, staged)
        if key not in self._places:
            arrangement = self._arrange(*key)
            placements = map(arrangement.placements.__getitem__, arrangement.checkpoint.tensors)
            self._places[key] = ints([_coordinate(p, axis) for p in placements])
        return self._places[key]

    def _arrange(self, axis: str, degree: int, staged: bool) -> Arrangement:
        if isinstance(self.by_family, LayoutError):
            raise LayoutError(str(self.by_family))
        degrees = {"tp": 1, "pp": 2 if staged else 1, "ep": 1, "fsdp": 1} | {axis: degree}
        key = Degrees(**degrees)
        if key not in self._arranged:
            try:
                self._arranged[key] = self._stored(self.by_family.arrange(degrees))
            except LayoutError as error:
                self._arranged[key] = error
        if isinstance(found := self._arranged[key], LayoutError):
            raise LayoutError(str(found))
        return found


@dataclass(frozen=True, slots=True)
class Normalisation:
    """Normalisations that are alike, by their gammas. With a `misfit` the input is not theirs."""

    gammas: list[str]
    gamma_shape: Shape
    begin_norm_axis: int
    strategies: list[NormStrategy]
    misfit: str | None


def normalisations(
    norms: Sequence[Norm], tensors: Mapping[str, Tensor], shape: Shape, devices: int
) -> list[Normalisation]:
    gammas: defaultdict[SizedNorm, list[str]] = defaultdict(list)
    for norm in norms:
        for name, sized in _sized(norm, tensors, shape):
            gammas[sized].append(name)
    if not gammas:
        raise UsageError(
            "--norm-input needs a normalisation, but no 'norms' of the family or layout match a "
            "tensor. Declare one in a --model or --layout file."
        )
    return [
        Normalisation(
            gammas=names,
            gamma_shape=sized.gamma,
            begin_norm_axis=sized.norm.first_axis,
            strategies=[] if sized.misfit() else sized.strategies(devices),
            misfit=sized.misfit(),
        )
        for sized, names in gammas.items()
    ]


def _sized(
    norm: Norm, tensors: Mapping[str, Tensor], shape: Shape
) -> Iterator[tuple[str, SizedNorm]]:
    """Yield each gamma of a norm with its shapes. A gamma's beta is the one in the same module."""
    betas = {name.rpartition(".")[0]: tensors[name].shape for name in matching(norm.beta, tensors)}
    for name in matching(norm.gamma, tensors):
        gamma, beta = tensors[name], betas.get(name.rpartition(".")[0])
        yield name, SizedNorm(norm, shape, gamma.shape, beta, gamma.dtype.size)
