"""A checkpoint that is laid out once, and then read box by box, with no converted copy.

`open`, `load` and the loaders for other programs all read through this.
"""

import logging
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ray_reshard.containers.in_memory import EntrySource
from ray_reshard.core import remap
from ray_reshard.core.arrays import Array, Shape
from ray_reshard.core.box import Box
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import sources_of, with_inputs
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    MispredictedError,
    UsageError,
    some_names,
)
from ray_reshard.core.shard import Shard
from ray_reshard.core.sources import Source
from ray_reshard.core.stopping import AbandonedError
from ray_reshard.options import DECLARED, Options
from ray_reshard.pipeline import lay_out
from ray_reshard.running import reaching, urls_read
from ray_reshard.runtime.arrays import ArrayReader
from ray_reshard.runtime.executor import ThreadExecutor
from ray_reshard.runtime.progress import silent
from ray_reshard.runtime.read_checks import ReadChecks
from ray_reshard.runtime.resources import Resources
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.sharding.replicas import replica_comparisons
from ray_reshard.stages.inputs import Sources, listed
from ray_reshard.storage.retries import retrying_for
from ray_reshard.storage.store import StoredFile, stored_files

log = logging.getLogger(__name__)

# These options say how files are written, and so mean nothing where none is.
_OF_FILES = {
    *("max_shard_size", "carry", "target_storage", "overwrite", "ranks_per_node", "node_order"),
}


def options_for(function: str, given: Mapping[str, Any], but: Sequence[str] = ()) -> Options:
    """Return the keywords of a function that takes `convert`'s options, as far as they read."""
    taken = [name for name in DECLARED if name not in _OF_FILES and name not in but]
    if unknown := [name for name in given if name not in taken]:
        raise UsageError(
            f"{function} has no option {some_names(unknown)}. It takes {', '.join(taken)}."
        )
    return Options.among(given)


class Wanted(NamedTuple):
    """A tensor, or a box of it, of which only every so many `steps` may be taken."""

    name: str
    box: Box | None = None
    steps: Shape | None = None
    into: Array | None = None
    """A contiguous array to fill, in place of a new one."""


class Share(NamedTuple):
    """The part of a process among several that load one model, and that fail together."""

    place: int
    readers: int


_Files = dict[str, tuple[StoredFile, object]]
"""By URL: each file as it was listed, with its store's stamp."""


class _Layout:
    """What one rank holds, with all that reading it needs."""

    def __init__(
        self, arrangement: Arrangement, rank: int | None, roots: list[str], options: Options
    ) -> None:
        checkpoint, ranks = arrangement.checkpoint, arrangement.mesh.size
        if rank not in range(ranks) and not (rank is None and ranks == 1):
            raise UsageError(f"rank is {rank!r}, but the layout has ranks 0 to {ranks - 1}.")
        if options.check_replicas:
            more = replica_comparisons(checkpoint).comparisons
            checkpoint = replace(checkpoint, comparisons=[*checkpoint.comparisons, *more])
        self.checkpoint, self._ranks, self._roots = checkpoint, ranks, roots
        self.shards = {shard.name: shard for shard in arrangement.shards_of(int(rank or 0))}
        sources = checkpoint.sources
        self.files = {file.url: (file, file.store.stamp(file)) for file in stored_files(sources)}
        self.reader = ArrayReader(
            sources,
            checkpoint.predictions,
            options.memory_bytes,
            check_finite=options.check_finite,
            confirm=partial(_require_unchanged, self.files),
        )
        self._held = sum(shard.nbytes for shard in self.shards.values())
        is_live = any(isinstance(source, EntrySource) for source in sources)
        self._found = None if is_live else self._nothing_found()

    def found_so_far(self) -> tuple[ReadChecks, dict[Source, bytes]]:
        """Return the checks and the reductions of earlier reads, unless values may have changed."""
        return self._found or self._nothing_found()

    def entries_behind(self, shards: Sequence[Shard]) -> list[EntrySource]:
        """Return the entries of a caller's dict from which these shards are made."""
        if self._found:
            return []
        sources = self.checkpoint.sources
        numbers = with_inputs(sources_of([shard.tensor for shard in shards]), sources)
        return [entry for number in numbers if isinstance(entry := sources[number], EntrySource)]

    def _nothing_found(self) -> tuple[ReadChecks, dict[Source, bytes]]:
        return ReadChecks(self.checkpoint, self._roots, self._held, self._ranks), {}


def _require_unchanged(known: _Files, sources: Sequence[Source]) -> None:
    """Refuse a file that was replaced by one of the same size and time, as `cp -p` does."""
    for file in stored_files(sources):
        if (stamp := known[file.url][1]) is not None and file.store.stamp(file) != stamp:
            raise file.changed()


class Opened:
    """One rank's tensors of a source. Threads may share it.

    `arrange` lays the source out, and is told whether its reader may predict headers.
    """

    def __init__(
        self,
        src: Sources,
        options: Options,
        arrange: Callable[[bool], Arrangement],
        rank: int | None = None,
    ) -> None:
        self._src, self._options, self._arrange, self._rank = src, options, arrange, rank
        self._lock, self._is_closed = threading.Lock(), False
        # A link to the disks of nodes is set for a context, which must outlast this call.
        self._context = copy_context()
        self._context.run(self._open)

    @staticmethod
    def of(src: Sources, options: Options, rank: int | None = None) -> "Opened":
        """Open what `convert` would write with these options."""
        sources = listed(src)

        def arrange(predict: bool) -> Arrangement:
            return lay_out(sources, options, predict=predict, write=False).arrangement

        return Opened(sources, options, arrange, rank)

    def _open(self) -> None:
        with ExitStack() as stack:
            locations = [*listed(self._src), *self._options.paths]
            stack.enter_context(reaching(locations, self._options.ray))
            self._layout = self._lay_out(predict=True)
            self._stack = stack.pop_all()

    def _lay_out(self, *, predict: bool) -> _Layout:
        with retrying_for(self._options.retry_for):
            roots = urls_read(self._src, self._options)
            return _Layout(self._arrange(predict), self._rank, roots, self._options)

    @property
    def checkpoint(self) -> Checkpoint:
        return self._layout.checkpoint

    @property
    def shards(self) -> Mapping[str, Shard]:
        """In the order in which they are read fastest."""
        return self._layout.shards

    def read(
        self, wanted: Sequence[Wanted], *, bounded: bool = False, share: Share | None = None
    ) -> Generator[Array, None, None]:
        """Yield the bits of each item, in order. If `bounded`, `memory` bounds the reading ahead.

        With a `share`, this is all that the process loads, so no check is left for later.
        """
        done = 0
        while done < len(wanted):
            layout = self._layout
            try:
                with closing(self._read(layout, wanted[done:], bounded, share)) as arrays:
                    while done < len(wanted):
                        self.require_open()
                        yield next(arrays)
                        done += 1
            except MispredictedError as error:
                self._lay_out_again(layout, error)
            except (AbandonedError, CancelledError, RuntimeError):  # Its threads were stopped.
                self.require_open()
                raise

    def _read(
        self, layout: _Layout, wanted: Sequence[Wanted], bounded: bool, share: Share | None
    ) -> Generator[Array, None, None]:
        boxes = [_cropped(layout.shards[item.name], item.box) for item in wanted]
        shards = [_stepped(shard, item.steps) for shard, item in zip(boxes, wanted, strict=True)]
        checks, reduced = layout.found_so_far()
        resources = self._resources(reduced)
        if share is None:
            checks.before_some(boxes, sum(shard.nbytes for shard in shards), resources)
        elif share.place == 0:
            checks.before_all(boxes, resources, share.readers)
        else:
            checks.before_share(boxes, resources)
        into = [item.into for item in wanted]
        stamps = {entry: entry.stamp() for entry in layout.entries_behind(shards)}
        with closing(layout.reader.read(shards, reduced, into, bounded=bounded)) as arrays:
            for shard in shards:
                ready = [next(arrays)]  # Popped, so that only the caller keeps it alive.
                for entry in layout.entries_behind([shard]):
                    entry.require_stamp(stamps[entry])
                yield ready.pop()

    @contextmanager
    def reading(self, share: Share) -> Iterator[None]:
        """Within this a process reads its share bit by bit, and no check is left for later."""
        checks, reduced = self._layout.found_so_far()
        checks.sample_once(self._resources(reduced), share.readers, is_first=share.place == 0)
        yield
        if share.place == 0:
            checks.before_all([], self._resources(reduced), share.readers)

    def _resources(self, reduced: dict[Source, bytes]) -> Resources:
        return Resources(ThreadExecutor(), self._options.memory_bytes, silent, reduced)

    def _lay_out_again(self, failed: _Layout, error: MispredictedError) -> None:
        """What was read before stays right, since each read checks what it relies on."""
        with self._lock:
            if self._layout is failed:
                if failed.checkpoint.predictions is None:
                    raise error
                log.info("%s Planning again from every item's header.", error)
                layout = self._context.run(self._lay_out, predict=False)
                if _versions(layout.files) != _versions(failed.files):
                    raise DamagedCheckpointError(
                        f"{failed.checkpoint.url} has changed since it was opened. Open it again."
                    )
                self._stack.callback(failed.reader.stop)
                self._layout = layout

    def require_open(self) -> None:
        if self._is_closed:
            raise UsageError(f"{self.checkpoint.url} is closed. Read it inside its `with` block.")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._layout.reader.stop()
            self._context.run(self._stack.close)


def _versions(files: _Files) -> dict[str, tuple[str, object]]:
    return {url: (file.version, stamp) for url, (file, stamp) in files.items()}


def _cropped(shard: Shard, box: Box | None) -> Shard:
    return shard if box is None else Shard(shard.name, shard.tensor, shard.selection.crop(box))


def _stepped(shard: Shard, steps: Shape | None) -> Shard:
    if steps is None or set(steps) <= {1} or not shard.selection.size:
        return shard
    blocks = ((r.local_start, remap.crop(shard.tensor, r.box)) for r in shard.selection.regions)
    return Shard.whole(shard.name, remap.every(remap.assemble(shard.shape, blocks), steps))
