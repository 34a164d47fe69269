"""What the commands that read weights share."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from ray_reshard.core.errors import MispredictedError
from ray_reshard.options import Options
from ray_reshard.runtime.executor import open_executor
from ray_reshard.runtime.progress import Progress
from ray_reshard.runtime.resources import Resources
from ray_reshard.stages.inputs import Sources, listed
from ray_reshard.storage.urls import locate

log = logging.getLogger(__name__)

R = TypeVar("R")


def predicting_first(work: Callable[[bool], R]) -> R:
    """Do work that may trust a reader's predictions, and once more without if one fails."""
    try:
        return work(True)
    except MispredictedError as error:
        log.warning("%s Planning again from every item's header.", error)
        return work(False)


@contextmanager
def resources_for(options: Options, progress: Progress) -> Iterator[Resources]:
    memory = options.memory_bytes
    with open_executor(options.ray) as executor:
        yield Resources(executor, memory, progress)


def urls_read(src: Sources, options: Options) -> list[str]:
    """Return the URLs of the checkpoints from which weights are taken, or a scheme."""
    named = [*listed(src), *filter(None, map(options.files.get, ("adapter", "quantize")))]
    return [locate(location, options.source_storage)[1] for location in named]
