"""What long work is done with."""

from dataclasses import dataclass

from ray_reshard.runtime.executor import Executor
from ray_reshard.runtime.progress import Progress


@dataclass(frozen=True, slots=True)
class Resources:
    executor: Executor
    memory: int
    """For the buffers of one process."""
    progress: Progress
