"""The first stage of a run whose target is encoded against a base, and the plan that follows it.

Tasks write one object each, and the journal keeps what they found. Once all have ended, the sizes
of the other files are known, and an ordinary plan writes those.
"""

from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from ray_reshard.core.arrays import Ints, ints
from ray_reshard.core.dtypes import BYTE
from ray_reshard.core.encoding import Encoded
from ray_reshard.core.shard import FileImage, Shard
from ray_reshard.core.sources import Source
from ray_reshard.core.tensor import Tensor
from ray_reshard.planner.tasks import Planner
from ray_reshard.runtime import checksums
from ray_reshard.runtime.copying import Totals, not_finite_in
from ray_reshard.runtime.encoding import (
    EncodedObject,
    EncodeJob,
    EncodingPlan,
    IntoStaging,
    IntoUpload,
    Output,
)
from ray_reshard.runtime.executor import ThreadExecutor
from ray_reshard.runtime.reductions import with_reductions
from ray_reshard.runtime.resources import Resources
from ray_reshard.runtime.task import Workspace, refuse_overflow
from ray_reshard.storage.state import EncodedRecord, JournalEntry, Receipt, RunRecord
from ray_reshard.storage.store import StoredFile
from ray_reshard.target import staging
from ray_reshard.target.folder import Target
from ray_reshard.target.verify import gives_files


class EncodedRun(EncodingPlan):
    """An encoding as a part of a target's life."""

    @property
    def object_names(self) -> list[str]:
        """Those that are files of the target. They are the first of its files."""
        return list(filter(None, map(self.encoding.object_name, range(len(self.objects)))))

    def first_images(self) -> list[FileImage]:
        """Return the target's files, with no bytes in those whose size is not yet known."""
        *others, marker = self.encoding.names
        return [
            *(FileImage(name, []) for name in self.object_names),
            *(replace(image, marker=False) for image in self.encoding.images),
            *(FileImage(name, []) for name in others),
            FileImage(marker, [], marker=True),
        ]

    def write(
        self,
        target: Target,
        run: RunRecord,
        earlier: Sequence[JournalEntry],
        resources: Resources,
        totals: Totals,
        *,
        check_finite: bool,
    ) -> Generator[JournalEntry, None, None]:
        """Yield an entry for each object that the `earlier` entries lack."""
        uploads, is_staged = staging.uploads_of(target, run), not self.object_names
        syncs = not isinstance(resources.executor, ThreadExecutor)

        def output(number: int) -> Callable[[], Output]:
            if is_staged:
                return partial(IntoStaging, target.store, target.url_of(staging.folder_of(run)))
            return partial(IntoUpload, uploads[number], syncs)

        done = _by_object(earlier)
        return self._encode(output, done, resources, totals, check_finite=check_finite)

    def dry_run(
        self, resources: Resources, skip: Collection[int] = (), *, check_finite: bool = False
    ) -> list[JournalEntry]:
        """Encode the objects, and write nothing."""
        comparing = replace(resources, progress=lambda _, n: resources.progress("Comparing", n))
        nowhere = partial(IntoUpload, None)
        return [
            *self._encode(lambda _: nowhere, skip, comparing, Totals(), check_finite=check_finite)
        ]

    def _encode(
        self,
        output: Callable[[int], Callable[[], Output]],
        done: Collection[int],
        resources: Resources,
        totals: Totals,
        *,
        check_finite: bool,
    ) -> Generator[JournalEntry, None, None]:
        sizes = {n: int(some.nbytes.sum()) for n, some in enumerate(self.objects) if n not in done}
        if not sizes:
            return
        executor, workspace, not_finite = resources.executor, Workspace(), set[int]()
        planner, traffic = with_reductions(self.planner, resources)
        totals.traffic += traffic
        pace, encoder = self.pace(resources.memory, executor.cores), self.encoding.encoder
        jobs = (
            EncodeJob(
                n,
                task,
                self.objects[n],
                encoder,
                output(n),
                check_finite,
                pace.task_bytes,
                workspace,
            )
            for n, task in self.tasks(planner, pace.buffers, done)
        )
        is_staged, in_threads = not self.object_names, isinstance(executor, ThreadExecutor)
        with (
            resources.progress("Writing", sum(sizes.values())) as advance,
            closing(
                cast(Generator[EncodedObject, None, None], executor.run(jobs, pace.concurrency))
            ) as results,
        ):
            for result in results:
                number, outcome = result.number, result.outcome
                if is_staged:  # Only what is copied from there counts as written.
                    outcome.bytes_written, outcome.stretches = 0, outcome.stretches[:, :0]
                    outcome.checksums = []
                else:
                    outcome.receipts = {(number, n): tag for n, tag in enumerate(result.receipts)}
                totals.add(outcome, 0 if in_threads else result.retries)
                advance(sizes[number])
                refuse_overflow(outcome, planner)
                not_finite |= outcome.not_finite
                if not outcome.not_finite:
                    rows = result.rows.astype("<i8").tobytes()
                    yield JournalEntry(
                        [(*key, tag) for key, tag in outcome.receipts.items()],
                        checksums.pack(outcome.stretches, outcome.checksums),
                        check_finite,
                        EncodedRecord(number, rows, result.receipts * is_staged),
                    )
        if not_finite:
            raise not_finite_in(planner, not_finite, self.encoding.checkpoint.url)

    def gives_entries(self, entries: Sequence[JournalEntry], resources: Resources) -> bool:
        """Whether the step and its base give what these tasks found."""
        found = _by_object(entries)
        again = _by_object(self.dry_run(resources, set(range(len(self.objects))) - found.keys()))
        return {n: e.rows for n, e in again.items()} == {n: e.rows for n, e in found.items()}

    def gives_target(
        self, target: Target, receipt: Receipt, paths: Collection[str], resources: Resources
    ) -> bool:
        """Whether the step and its base give what a finished target holds in these files."""
        planner, content = self.finish(self.dry_run(resources), {})
        others = set(paths).difference(self.object_names)
        return content == receipt.content and gives_files(planner, target, others, resources)

    def finish(
        self, entries: Sequence[JournalEntry], staged: Mapping[str, StoredFile]
    ) -> tuple[Planner, str]:
        """Return the plan of all the target's files, and the hash of its content.

        The objects are written already, and are in the plan only for their sizes and checksums.
        """
        found, sources = _by_object(entries), list[Source](self.planner.sources)
        records = [found[number] for number in range(len(self.objects))]
        counts = [len(blocks.pair) for blocks in self.objects]
        tables = [
            np.frombuffer(r.rows, "<i8").reshape(n, -1)
            for r, n in zip(records, counts, strict=True)
        ]
        table = (
            np.concatenate(tables) if tables else np.zeros((0, 1 + self.encoding.notes), np.int64)
        )
        length, number = table[:, 0], np.repeat(np.arange(len(counts)), ints(counts))
        files = [staged[name] for record in records for name in record.staged]
        edges, start = np.cumsum([0, *(file.size for file in files)]), length.cumsum() - length
        place = np.searchsorted(edges, start, side="right") - 1
        encoded = Encoded(
            self.blocks.pair,
            number,
            length,
            table[:, 1:],
            len(sources) + place,
            start - edges[place],
        )
        last, content = self.encoding.finish(encoded)
        objects = [
            self._stand_in(name, blocks.pair, rows[:, 0])
            for name, blocks, rows in zip(self.object_names, self.objects, tables, strict=False)
        ]
        return Planner([*objects, *self.encoding.images, *last], [*sources, *files]), content

    def _stand_in(self, name: str, pairs: Ints, lengths: Ints) -> FileImage:
        firsts = np.flatnonzero(np.diff(pairs, prepend=-1))
        sizes = zip(pairs[firsts].tolist(), np.add.reduceat(lengths, firsts).tolist(), strict=True)
        return FileImage(
            name,
            [
                Shard.whole(self.encoding.pairs[n].name, Tensor.zeros((size,), BYTE))
                for n, size in sizes
            ],
        )

    def usable(
        self, target: Target, run: RunRecord, entries: Sequence[JournalEntry]
    ) -> list[JournalEntry]:
        """Return the entries whose objects are still there, and begin the other objects anew."""
        files = target.store.listing(target.url_of(staging.folder_of(run))).files

        def is_there(record: EncodedRecord) -> bool:
            if not 0 <= record.number < len(self.objects):
                return False
            count = len(self.objects[record.number].pair)
            if len(record.rows) != 8 * count * (1 + self.encoding.notes):
                return False
            if self.object_names and target.store.remote:
                return True
            names = [str(record.number)] if self.object_names else record.staged
            size = np.frombuffer(record.rows, "<i8").reshape(count, -1)[:, 0].sum()
            return files.keys() >= set(names) and bool(sum(files[n].size for n in names) == size)

        kept = [entry for entry in entries if entry.encoded and is_there(entry.encoded)]
        # What a stopped task has left could be longer than what the next one writes.
        written = _by_object(kept).keys() if self.object_names else ()
        staging.begin_again(
            target, run, [n for n in range(len(run.receipt.files)) if n not in written]
        )
        return kept


def _by_object(entries: Sequence[JournalEntry]) -> dict[int, EncodedRecord]:
    return {entry.encoded.number: entry.encoded for entry in entries if entry.encoded}
