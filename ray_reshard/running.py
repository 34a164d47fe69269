"""What the public calls share: their executor, the disks of nodes, and a second try at planning."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from ray_reshard.core.errors import (
    IncompleteCheckpointError,
    MispredictedError,
    some_names,
)
from ray_reshard.options import Options
from ray_reshard.runtime.executor import open_executor
from ray_reshard.runtime.progress import Progress
from ray_reshard.runtime.resources import Resources
from ray_reshard.stages.inputs import Sources, listed
from ray_reshard.storage import node_disk
from ray_reshard.storage.node_disk import SCHEME
from ray_reshard.storage.urls import locate, node_path

log = logging.getLogger(__name__)

R = TypeVar("R")

P = ParamSpec("P")


def predicting_first(work: Callable[[bool], R]) -> R:
    """Do work that may trust a reader's predictions, and once more without if one fails."""
    try:
        return work(True)
    except MispredictedError as error:
        log.info("%s Planning again from every item's header.", error)
        return work(False)


@contextmanager
def resources_for(options: Options, progress: Progress) -> Iterator[Resources]:
    memory = options.memory_bytes
    with open_executor(options.ray) as executor:
        yield Resources(executor, memory, progress)


def urls_read(src: Sources, options: Options) -> list[str]:
    """Return the URLs of the checkpoints from which weights are taken, or a scheme."""
    named = [*listed(src), *options.adapters, *filter(None, [options.files.get("quantize")])]
    named += filter(None, [options.merge_base])
    return [locate(at, options.source_storage)[1] for at in named if not isinstance(at, Mapping)]


def ray_for(sources: Iterable[object], ray: str | None) -> str | None:
    """Return the cluster on which tasks run. There is none if a source is in this process."""
    if ray is not None and any(isinstance(source, Mapping) for source in sources):
        log.info("A dict's tensors are in this process, so its threads work in place of Ray.")
        return None
    return ray


def is_on_nodes(location: object) -> bool:
    return isinstance(location, str) and location.lower().startswith(SCHEME)


@contextmanager
def reaching(locations: Iterable[object], ray: str | None) -> Iterator[None]:
    """Serve those of the folders that are on nodes. Without `ray`, using one is the error."""
    roots = [node_path(str(location)) for location in filter(is_on_nodes, locations)]
    if not roots or ray is None or node_disk.current.get():
        yield
        return
    with open_executor(ray):
        from ray_reshard.runtime.ray_nodes import linked

        with linked(roots) as link:
            token = node_disk.current.set(link)
            try:
                yield
            except IncompleteCheckpointError as error:
                asked = some_names([str(node) for node in link.nodes], most=64)
                raise IncompleteCheckpointError(f"{error} The nodes asked were {asked}.") from None
            finally:
                node_disk.current.reset(token)


def on_nodes(function: Callable[P, R]) -> Callable[P, R]:
    """Serve the `nodes://` locations of a public function, which takes `ray`, while it runs."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        given: list[Any] = [*args, *kwargs.values()]
        locations = (
            at for one in given for at in (one if isinstance(one, list | tuple) else [one])
        )
        ray = kwargs.get("ray")
        with reaching(locations, ray if isinstance(ray, str) else None):
            return function(*args, **kwargs)

    return call
