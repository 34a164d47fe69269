"""The folder that a conversion writes to: its files, its nodes, and the claim of one run on it."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar, cast

from ray_reshard.core.errors import UsageError, some_names
from ray_reshard.frameworks.framework import Writer
from ray_reshard.options import Options
from ray_reshard.running import is_on_nodes
from ray_reshard.storage.claims import Claim, ClaimedError, FileLock
from ray_reshard.storage.local import LocalStore
from ray_reshard.storage.node_disk import SCHEME, Node, NodeLink
from ray_reshard.storage.retries import give_up_soon_if_interrupted
from ray_reshard.storage.state import FOLDER, Receipt, TargetState
from ray_reshard.storage.store import Store, StoredFile

if TYPE_CHECKING:
    from ray_reshard.storage.s3 import S3Store


log = logging.getLogger(__name__)

CLAIM = f"{FOLDER}/claim"


R = TypeVar("R")


@dataclass(frozen=True, slots=True)
class Target:
    """The folder that a conversion writes to, in its store."""

    store: Store
    url: str

    @property
    def s3(self) -> "S3Store | None":
        return cast("S3Store", self.store) if self.url.startswith("s3://") else None

    def url_of(self, path: str) -> str:
        return f"{self.url}/{path}"

    def files(self, paths: Iterable[str], copies: Mapping[str, int] = {}) -> dict[str, StoredFile]:
        """Return those that exist, from one listing of each folder."""
        split = {path: self.url_of(path).rpartition("/") for path in paths}
        folders = list({folder for folder, _, _ in split.values()})
        listings = dict(zip(folders, self.store.map(self.store.listing, folders), strict=True))
        found = {
            path: listings[folder].files.get(name) for path, (folder, _, name) in split.items()
        }
        in_place = self.store.is_in_place
        return {p: f for p, f in found.items() if f and in_place(f, f.url, copies.get(p, 1))}

    def missing(self, sizes: Mapping[str, int], copies: Mapping[str, int] = {}) -> list[str]:
        """Return the paths at which there is no file of that size."""
        files = self.files(sizes, copies)
        return [path for path in sizes if path not in files or files[path].size != sizes[path]]

    def delete(self, paths: Iterable[str]) -> None:
        urls = list(map(self.url_of, paths))
        self.store.map(self.store.delete, urls)
        self.store.prune(urls, self.url)


def finished_receipt(store: Store, url: str) -> Receipt | None:
    """Return the receipt, if no run is unfinished and every file is there at its size."""
    state = TargetState.read(store, url)
    if (
        state.run
        or not state.receipt
        or Target(store, url).missing(state.receipt.files, state.receipt.copies)
    ):
        return None
    return state.receipt


class Unguarded:
    """The claim on a store that has neither locks nor conditional writes."""

    lost = False

    def renew(self) -> bool:
        return True

    def release(self) -> None:
        pass


@contextmanager
def claiming(target: Target) -> Iterator[Claim]:
    claim = _acquire(target)
    try:
        yield claim
    except BaseException as error:
        give_up_soon_if_interrupted(error)
        raise
    finally:
        claim.release()


def _acquire(target: Target) -> Claim:
    if isinstance(target.store, LocalStore):
        return FileLock(target.store, target.url, target.url_of(CLAIM))
    if on_nodes := getattr(target.store, "claim", None):
        claim: Claim = on_nodes(target.url, target.url_of(CLAIM))
        return claim
    from ray_reshard.storage.lease import Lease
    from ray_reshard.storage.objects import ObjectStore, RefusedError

    if isinstance(target.store, ObjectStore):
        try:
            return Lease(target.store, target.url, target.url_of(CLAIM))
        except RefusedError as error:
            if error.status != 501:
                raise
        log.warning("%s has no conditional writes. Start no second run on it.", target.url)
    return Unguarded()


def confirm(claim: Claim, target: Target) -> None:
    if not claim.renew():
        raise taken_over(target)


def taken_over(target: Target) -> ClaimedError:
    return ClaimedError(
        f"This run has lost its claim on {target.url}, and stops without committing. "
        "Another run has taken over: let it finish, or run again."
    )


def without_comparing_nodes(target: Target) -> Target:
    """Return a target whose files may differ from node to node."""
    if not is_on_nodes(target.url):
        return target
    from ray_reshard.storage.nodes import NodesStore

    return replace(target, store=replace(NodesStore.of_this_command(target.url), compares=False))


def refuse_on_nodes(url: str, format_name: str) -> None:
    if is_on_nodes(url):
        raise UsageError(
            f"--to {format_name} has no files of ranks to deal out to nodes. Write it to shared "
            "storage or to a bucket."
        )


def dealt_out(
    target: Target, sizes: Mapping[str, int], writer: Writer, ranks: int, options: Options
) -> tuple[Target, dict[str, list[str]]]:
    """Return the target with a place for each file, and the files that each node alone has."""
    if not is_on_nodes(target.url):
        if options.ranks_per_node or options.node_order:
            raise UsageError(f"--ranks-per-node and --node-order are for a {SCHEME} target.")
        return target, {}
    from ray_reshard.storage.nodes import Homes, NodesStore

    assert isinstance(target.store, NodesStore)
    nodes = _in_order(target.store.link, options.node_order)
    each = options.ranks_per_node or -(-ranks // len(nodes))
    if ranks > each * len(nodes):
        raise UsageError(
            f"{ranks} ranks at {each} to a node need {-(-ranks // each)} nodes, and there are only "
            f"{some_names(list(map(str, nodes)), most=64)}. Raise --ranks-per-node, or add nodes."
        )
    rank_of = _ranks(sizes, writer) if ranks > 1 else {}
    homes = {path: (nodes[rank_of[path] // each],) if path in rank_of else nodes for path in sizes}
    files = {target.url_of(path): (size, homes[path]) for path, size in sizes.items()}
    own = {str(node): [path for path in rank_of if homes[path] == (node,)] for node in nodes}
    return replace(target, store=replace(target.store, homes=Homes(nodes, files))), own


def _in_order(link: NodeLink, order: str | Sequence[str]) -> tuple[Node, ...]:
    """Return the nodes that take part, in order.

    By default they are the nodes that run tasks, which a head often does not.
    """
    given = [order] if isinstance(order, str) else order
    names = [name.strip() for text in given for name in text.split(",") if name.strip()]
    if not names:
        return tuple(node for node in link.nodes if node.cores) or tuple(link.nodes)
    by_name = {name.lower(): node for node in link.nodes for name in node.names}
    nodes = tuple(dict.fromkeys(by_name[n.lower()] for n in names if n.lower() in by_name))
    if len(nodes) < len(names):
        raise UsageError(
            f"--node-order is {some_names(names, most=64)}, but must name each node once, from "
            f"{some_names(list(map(str, link.nodes)), most=64)}."
        )
    return nodes


def _ranks(paths: Iterable[str], writer: Writer) -> dict[str, int]:
    """Return the rank of each file that one rank alone loads.

    Where a file has several numbers, as a stage and a share of it, the first is the slowest.
    """
    if writer.rank_files is None:
        raise UsageError(
            f"Any rank may read any file of --to {writer.name}, so they cannot be dealt out to "
            "nodes. Drop the degrees to put all of it on every node, or use shared storage."
        )
    matches = filter(None, map(re.compile(writer.rank_files).fullmatch, paths))
    numbers = {m[0]: tuple(int(number) for number in m.groups() if number) for m in matches}
    places = {at: place for place, at in enumerate(sorted({*numbers.values()}))}
    return {path: at[0] if len(at) == 1 else places[at] for path, at in numbers.items()}
