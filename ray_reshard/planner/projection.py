"""What a plan will cost, as plain arithmetic."""

from dataclasses import dataclass
from typing import Literal

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.sizes import KIB, MIB
from ray_reshard.planner.steps import Traffic
from ray_reshard.planner.tasks import Pace, Planner

# Python with numpy and pyarrow; and the clients of a remote store or of Ray, each.
_LIBRARIES = 128 * MIB
_CLIENT = 96 * MIB
_PER_PIECE = 128
# Outside the native format, each stored piece is first a handful of Python objects.
_PER_PARSED_PIECE = 3 * KIB
_PER_SEGMENT = 1 * KIB

_REQUEST_SECONDS = 0.03
_DRIVER_TASKS_PER_SECOND = 300
_START_SECONDS = 1.0
_CORES_PER_NODE = 16


def peak_memory(source: Checkpoint, planner: Planner, pace: Pace, *, ray: bool) -> int:
    """Return a bound on the resident memory of any one process."""
    segments = planner.segments
    per_piece = _PER_PIECE if source.format == "ranks" else _PER_PARSED_PIECE
    metadata = (
        sum(len(tensor.pieces) for tensor in source.tensors.values()) * per_piece
        + sum(len(tensor.pieces) for tensor in segments.tensors) * _PER_PIECE
        + len(segments.items) * _PER_SEGMENT
    )
    libraries = _LIBRARIES + _CLIENT * (pace.buffers.remote + ray)
    return libraries + metadata + pace.concurrency * pace.buffers.total


@dataclass(frozen=True, slots=True, kw_only=True)
class Estimate:
    """A model of the wall time on `nodes`, each with a link of `bandwidth` bytes a second."""

    nodes: int
    bandwidth: int
    seconds: float
    bottleneck: Literal["network", "requests", "driver"]


def estimate(
    reads: Traffic, writes: Traffic, tasks: int, pace: Pace, nodes: int, bandwidth: int
) -> Estimate:
    """Reads and writes share a node's link, and the slowest of three limits sets the time."""
    busy = min(nodes, tasks) or 1
    in_flight = min(busy * _CORES_PER_NODE, tasks or 1) * pace.buffers.lanes
    limits: dict[Literal["network", "requests", "driver"], float] = {
        "network": (reads.nbytes + writes.nbytes) / (busy * bandwidth),
        "requests": (reads.requests + writes.requests) * _REQUEST_SECONDS / in_flight,
        "driver": tasks / _DRIVER_TASKS_PER_SECOND,
    }
    bottleneck = max(limits, key=limits.__getitem__)
    seconds = round(_START_SECONDS + limits[bottleneck], 1)
    return Estimate(nodes=nodes, bandwidth=bandwidth, seconds=seconds, bottleneck=bottleneck)
