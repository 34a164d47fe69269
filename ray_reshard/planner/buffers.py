"""How --memory is divided between tasks, and within one."""

from dataclasses import dataclass, replace

from ray_reshard.core.errors import UsageError
from ray_reshard.core.units import GIB, KIB, MIB, format_size

DEFAULT_MEMORY = 256 * MIB
LEAST_MEMORY = 64 * KIB

# Local reads and writes go through blocks that stay in the processor's cache.
BLOCK = 1 * MIB
_REQUEST = 8 * MIB
_LANES = 8
_MOST_REQUESTS = 128
_PER_CONNECTION = 64 * KIB
# What the HTTP client holds for a request in flight, beside our buffer.
_IN_FLIGHT = 1 * MIB
# With less, tiles are so small that fewer tasks get more done.
_COMPUTING_SHARE = 32 * MIB
# With less than this for each level, and for a step, Python would take nearly all of the time.
_LEAST_TO_COMPUTE = 512 * KIB
_LONGEST_BAND = 16 * MIB


@dataclass(frozen=True, slots=True)
class Demand:
    """What a plan's computations need. All but `depth` are bytes, for the one that needs most."""

    depth: int
    least_tile: int
    best_tile: int
    band: int
    """The output of one row of the least tiles. A shorter step would compute it again."""


@dataclass(frozen=True, slots=True)
class Computing:
    """Each level of nesting has a `batch` of inputs, a `tile` more, and `kept` outputs."""

    tile: int
    batch: int
    kept: int
    depth: int
    least_step: int

    @property
    def total(self) -> int:
        return self.depth * (self.tile + self.batch + self.kept)

    @staticmethod
    def within(memory: int, demand: Demand) -> "Computing":
        """The least tile is never divided, even if it does not fit."""
        level = max(memory // demand.depth, _LEAST_TO_COMPUTE)
        tile = max(min(demand.best_tile, level * 5 // 8), demand.least_tile)
        rest = max(1, (level - tile) // 2)
        least_step = max(min(demand.band, _LONGEST_BAND), _LEAST_TO_COMPUTE // 2)
        return Computing(tile, rest, rest, demand.depth, least_step)


@dataclass(frozen=True, slots=True)
class Buffers:
    """What one task may hold.

    A task works in steps. Each fills up to `step` bytes of the target from ranges of about
    `fetch` bytes, with the memory for `lanes` such requests at once, or for more that are smaller.
    """

    step: int
    fetch: int
    lanes: int
    remote_source: bool
    whole_parts: bool
    computing: Computing | None = None
    decoded: int = 0
    """For the decoded chunks of compressed sources."""
    long_gap: int = 0
    """Set where tasks take bands of ranks, whose reads pass over what others need."""

    @staticmethod
    def within(
        memory: int,
        tasks: int,
        *,
        remote_source: bool,
        whole_parts: bool,
        largest_part: int,
        demand: Demand | None = None,
        request: int = _REQUEST,
    ) -> "Buffers":
        """Return the largest buffers with which that many tasks fit, or else fewer."""
        if memory < LEAST_MEMORY:
            raise UsageError(f"--memory must be at least {format_size(LEAST_MEMORY)}.")
        least_step = largest_part if whole_parts else 0
        if least_step + LEAST_MEMORY // 2 > memory:
            raise UsageError(
                f"--memory {format_size(memory)} cannot hold one upload part of "
                f"{format_size(largest_part)}. Give at least {format_size(largest_part + MIB)}."
            )
        share = min(memory, max(memory // tasks, 2 * least_step, LEAST_MEMORY))
        computing = None
        if demand:
            least = max(_COMPUTING_SHARE, 4 * least_step, 4 * demand.depth * demand.least_tile)
            share = min(memory, max(share, least))
            for_copying = least_step + LEAST_MEMORY // 2
            computing = Computing.within(min(share // 2, share - for_copying), demand)
            share = max(share - computing.total, for_copying, share // 4, _LEAST_TO_COMPUTE)
        for_lanes = min(share * 3 // 8, share - least_step)
        lanes = 1
        if remote_source or whole_parts:
            lanes = min(_LANES, max(1, for_lanes // (_REQUEST if remote_source else 4 * BLOCK)))
        fetch = min(_REQUEST if remote_source else BLOCK, for_lanes // lanes // 3)
        if remote_source and for_lanes >= _lane_bytes(request, remote=True):
            fetch, lanes = request, min(_LANES, for_lanes // _lane_bytes(request, remote=True))
        step = share - lanes * _lane_bytes(fetch, remote=remote_source or whole_parts)
        step = max(step, computing.least_step if computing else 0)
        return Buffers(step, fetch, lanes, remote_source, whole_parts, computing)

    @staticmethod
    def for_long_reads(
        memory: int, *, remote_source: bool, whole_parts: bool, largest_part: int
    ) -> "Buffers":
        """Return those of a single task. A cluster's shared disk is read as a bucket would be."""
        buffers = Buffers.within(
            memory,
            1,
            remote_source=True,
            whole_parts=whole_parts,
            largest_part=largest_part,
            request=min(max(_REQUEST, memory // 64), 4 * _REQUEST),
        )
        return replace(buffers, remote_source=remote_source, step=min(buffers.step, 2 * GIB))

    def without_step(self) -> "Buffers":
        """Return those of a task that fills arrays in place, and so has room for more requests."""
        more = self.step // _lane_bytes(self.fetch, remote=True) if self.remote_source else 0
        return replace(self, step=0, lanes=self.lanes + more)

    @property
    def remote(self) -> bool:
        return self.remote_source or self.whole_parts

    @property
    def total(self) -> int:
        computing = self.computing.total if self.computing else 0
        lanes = self.lanes * _lane_bytes(self.fetch, remote=self.remote)
        return self.step + lanes + computing + self.decoded

    @property
    def for_requests(self) -> int:
        return self.lanes * self.for_request(self.fetch + self.longest_row)

    def for_request(self, length: int) -> int:
        """With the client's share."""
        client = min(_IN_FLIGHT, self.fetch // 2, length // 2 + _PER_CONNECTION) * self.remote
        return min(length, self.fetch + self.longest_row) + client

    @property
    def most_requests(self) -> int:
        """Each read of a compressed source may hold a decoded chunk besides."""
        return _MOST_REQUESTS if self.remote and not self.decoded else self.lanes

    @property
    def longest_row(self) -> int:
        """Ranges are cut between rows, so one can be this much longer than `fetch`."""
        return self.fetch // 8

    @property
    def scratch(self) -> int:
        """For the temporaries of a cast."""
        return min(self.fetch, BLOCK)

    @property
    def gap(self) -> int:
        """Ranges this close are read as one."""
        return self.long_gap or (64 * KIB if self.remote_source else 16 * KIB)

    @property
    def request_cost(self) -> int:
        """A request costs about as much time as this many bytes more."""
        return MIB if self.remote_source or self.long_gap else 16 * KIB


def _lane_bytes(fetch: int, *, remote: bool) -> int:
    """The range, a row more, the scratch, and the client's share."""
    return fetch + fetch // 8 + min(fetch, BLOCK) + (min(_IN_FLIGHT, fetch // 2) if remote else 0)
