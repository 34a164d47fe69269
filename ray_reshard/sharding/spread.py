"""Numbered layers and experts, dealt out along mesh axes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate

from ray_reshard.core.errors import DamagedCheckpointError, LayoutError, some_names
from ray_reshard.core.mesh import Mesh
from ray_reshard.core.optimizer import parse_average, parse_state
from ray_reshard.core.patterns import Pattern
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.wrappers import PREFIXES
from ray_reshard.sharding.spec import Spread

Only = tuple[tuple[str, tuple[int, ...]], ...]


class Spreader:
    """Deals numbered tensors out to ranks, and gathers them again."""

    def __init__(self, spreads: Sequence[Spread], mesh: Mesh, origin: str) -> None:
        if unknown := [spread.over for spread in spreads if spread.over not in mesh.names]:
            raise LayoutError(
                f"{origin}: 'over' names {some_names(unknown)}, but the mesh has the axes "
                f"{some_names(mesh.names)}."
            )
        self._spreads = [(spread, Pattern(spread.match)) for spread in spreads]
        self._mesh, self._origin = mesh, origin

    def deal(self, names: Collection[str]) -> tuple[dict[str, Only], dict[str, str]]:
        """Return where each numbered tensor goes, and its stored name if that is another."""
        only: dict[str, Only] = {}
        stored_names: dict[str, str] = {}
        for spread, pattern in self._spreads:
            numbers = _numbers(pattern, names)
            count = spread.count or max(numbers.values(), default=0) + 1
            places = self._mesh.axes[spread.over]
            for name, number in numbers.items():
                if number >= count + spread.extra:
                    raise LayoutError(
                        f"Tensor {name!r} has number {number}, but {self._origin} counts only "
                        f"{count} of {spread.match!r}. Correct 'count'."
                    )
                place, local_number = dealt(number, count, places)
                only[name] = (*only.get(name, ()), (spread.over, (place,)))
                if spread.local and local_number != number:
                    stored = stored_names.get(name, name)
                    stored_names[name] = _renumbered(pattern, stored, local_number - number)
        return only, stored_names

    def gather(
        self, ranks: Sequence[Mapping[str, Tensor]], file_of: Callable[[int], str]
    ) -> tuple[dict[str, dict[int, Tensor]], dict[str, Only]]:
        """Return each global name's local tensors by rank, and where the numbered ones lie."""
        positions = [coordinates for _, coordinates in self._mesh.positions({})]
        names = [{name: name for name in tensors} for tensors in ranks]
        for spread, pattern in self._spreads:
            if spread.local:
                places = [self._mesh.part_at(at, [spread.over]) for at in positions]
                firsts = self._first_numbers(spread, pattern, ranks, places, file_of)
                for renamed, place in zip(names, places, strict=True):
                    for stored, name in renamed.items():
                        renamed[stored] = _renumbered(pattern, name, firsts[place])
        local: defaultdict[str, dict[int, Tensor]] = defaultdict(dict)
        for rank, tensors in enumerate(ranks):
            for stored, tensor in tensors.items():
                local[names[rank][stored]][rank] = tensor
        only: dict[str, Only] = {}
        for spread, pattern in self._spreads:
            for name in _numbers(pattern, local):
                held = {self._mesh.part_at(positions[r], [spread.over]) for r in local[name]}
                # A second place is reported by the caller, as a rank that is no holder.
                only[name] = (*only.get(name, ()), (spread.over, (min(held),)))
        return dict(local), only

    def _first_numbers(
        self,
        spread: Spread,
        pattern: Pattern,
        ranks: Sequence[Mapping[str, Tensor]],
        places: list[int],
        file_of: Callable[[int], str],
    ) -> list[int]:
        counts = [0] * self._mesh.axes[spread.over]
        for rank, place in enumerate(places):
            numbers = set(_numbers(pattern, ranks[rank]).values())
            if numbers != set(range(len(numbers))):
                raise DamagedCheckpointError(
                    f"{file_of(rank)} numbers {spread.match!r} {some_names(sorted(numbers))}, "
                    f"but {self._origin} says that each rank counts from 0. Correct 'local'."
                )
            counts[place] = max(counts[place], len(numbers))
        if spread.count is not None and not 0 <= sum(counts) - spread.count <= spread.extra:
            raise DamagedCheckpointError(
                f"{file_of(0)} and the other ranks hold {sum(counts)} of {spread.match!r}, but "
                f"{self._origin} counts {spread.count}. Check that no file is from another save."
            )
        return list(accumulate(counts, initial=0))


def _numbers(pattern: Pattern, names: Iterable[str]) -> dict[str, int]:
    return {name: int(name[span]) for name in names if (span := _number_span(pattern, name))}


def _number_span(pattern: Pattern, name: str) -> slice | None:
    """Find the number in a name. State and averages have that of their parameter."""
    if match := pattern.fullmatch(name):
        return slice(*match.span("n"))
    if state := parse_average(name) or parse_state(name):
        for wrapper in PREFIXES:
            if match := pattern.fullmatch(wrapper + state.parameter):
                shift = len(state.before) - len(wrapper)
                return slice(match.start("n") + shift, match.end("n") + shift)
    return None


def _renumbered(pattern: Pattern, name: str, shift: int) -> str:
    span = _number_span(pattern, name)
    if span is None:
        return name
    return f"{name[: span.start]}{int(name[span]) + shift}{name[span.stop :]}"


@lru_cache(maxsize=4096)
def dealt(number: int, count: int, places: int) -> tuple[int, int]:
    """Return a number's place and its local number. Earlier places take the longer runs."""
    size, longer = divmod(count, places)
    if number >= count:
        return places - 1, size + number - count
    if number < longer * (size + 1):
        return divmod(number, size + 1)
    return divmod(number - longer, size)
