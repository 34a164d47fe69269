"""What long work is done with."""

from dataclasses import dataclass, field

from ray_reshard.core.sources import Source
from ray_reshard.runtime.executor import Executor
from ray_reshard.runtime.progress import Progress


@dataclass(frozen=True, slots=True)
class Resources:
    executor: Executor
    memory: int
    """For the buffers of one process."""
    progress: Progress
    reduced: dict[Source, bytes] = field(default_factory=dict)
    """The result of each reduction that this run has found."""
