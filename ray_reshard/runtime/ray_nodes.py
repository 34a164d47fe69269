"""An actor on each node that serves its disk, through Ray's own transport."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_reshard.core.errors import ReshardError
from ray_reshard.storage.node_disk import Disk, LostNodeError, Node, ask

_THIS_PROCESS = os.urandom(8)
_THREADS = 8


class _Agent:
    def __init__(self, roots: Sequence[str]) -> None:
        self._disk = Disk(roots)

    def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        try:
            return getattr(self._disk, method)(*arguments)
        except ReshardError as error:
            return error


@lru_cache(maxsize=4096)
def _agent(name: str) -> Any:
    return ray.get_actor(name)


@dataclass(frozen=True, slots=True)
class RayLink:
    """Agents go by name, so that a task need not carry a handle to each."""

    nodes: tuple[Node, ...]
    roots: tuple[str, ...]
    name: str
    driver: bytes = _THIS_PROCESS

    def here(self) -> str | None:
        """A driver may see other mounts than its node's workers do."""
        return None if self.driver == _THIS_PROCESS else ray.get_runtime_context().get_node_id()

    def ask(self, calls: Iterable[tuple[Node, str, tuple[Any, ...]]]) -> list[Any]:
        asked = [(node, self._call(node, *call)) for node, *call in calls]
        return [_answer(node, future) for node, future in asked]

    def _call(self, node: Node, *call: Any) -> Future[Any] | None:
        """In `ray.get` a task would give up its core, and more would start than memory allows."""
        try:
            future: Future[Any] = _agent(f"{self.name}-{node.id}").call.remote(*call).future()
        except ValueError:
            return None
        return future


def _answer(node: Node, future: Future[Any] | None) -> Any:
    try:
        if future is not None:
            answer = future.result()
            is_error = isinstance(answer, ReshardError)
            return type(answer)(f"On the node {node}: {answer}") if is_error else answer
    except RayTaskError:
        raise
    except RayError:
        pass
    return LostNodeError(
        f"The node {node} was lost, and with it what only its disk holds. Bring it back, and run "
        "the same command again to resume."
    )


@contextmanager
def linked(roots: Sequence[str]) -> Iterator[RayLink]:
    link = RayLink(_nodes(), tuple(roots), f"ray-reshard-{os.urandom(8).hex()}")
    remote: Any = ray.remote(_Agent)
    agents = [
        remote.options(
            name=f"{link.name}-{node.id}",
            num_cpus=0,
            max_concurrency=_THREADS,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
        ).remote(link.roots)
        for node in link.nodes
    ]
    try:
        yield _with_folders_of_files(link)
    finally:
        _agent.cache_clear()
        for agent in agents:
            ray.kill(agent)


def _with_folders_of_files(link: RayLink) -> RayLink:
    """A file stands for its folder, which has its config and the files that an index names."""
    found = link.ask((node, "named_files", ()) for node in link.nodes)
    files = {path for paths in found if isinstance(paths, list) for path in paths}
    if not files:
        return link
    roots = tuple(os.path.dirname(root) if root in files else root for root in link.roots)
    ask(link, link.nodes, "serve", roots)
    return replace(link, roots=roots)


def _nodes() -> tuple[Node, ...]:
    """Each is called by the first of its names that no other has, and sorted by that."""
    alive = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    keys = ("NodeName", "NodeManagerHostname", "NodeManagerAddress", "NodeID")

    def names_of(node: dict[str, Any]) -> list[str]:
        # Unless it was given one, a node is named after its address.
        has_name = node["NodeName"] != node["NodeManagerAddress"]
        return list(dict.fromkeys(node[key] for key in keys[not has_name :]))

    uses = Counter(name for node in alive for name in names_of(node))
    nodes = (
        Node(
            node["NodeID"],
            tuple(name for name in names_of(node) if uses[name] == 1),
            node["Resources"].get("CPU", 0),
        )
        for node in alive
    )
    return tuple(sorted(nodes, key=lambda node: re.sub(r"\d+", lambda m: m[0].zfill(9), str(node))))
