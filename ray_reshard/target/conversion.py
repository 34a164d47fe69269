"""One conversion into a target, from its plan to its report."""

import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from msgspec import structs

from ray_reshard.core.checkpoint import Quantization
from ray_reshard.core.collector import without_collection
from ray_reshard.core.training import NO_STATE, OptimizerState
from ray_reshard.discovery.file_kinds import likely_step
from ray_reshard.frameworks.registry import writer_named
from ray_reshard.options import Options
from ray_reshard.pipeline import Base, Conversion, encoding_of, lay_out
from ray_reshard.running import is_on_nodes, predicting_first, resources_for, urls_read
from ray_reshard.runtime.computing import relative_errors
from ray_reshard.runtime.copying import Totals
from ray_reshard.runtime.progress import Progress, Timings
from ray_reshard.stages.inputs import Sources
from ray_reshard.storage import retries
from ray_reshard.storage.claims import Claim
from ray_reshard.storage.state import JobRecord
from ray_reshard.storage.urls import PathOrUrl, locate, locate_target
from ray_reshard.target import staging
from ray_reshard.target.commit import FINITE, REPLICAS, AlreadyAddedError, PlannedRun, Transfer
from ray_reshard.target.earlier_runs import (
    EarlierRun,
    KnownDeltas,
    Preparation,
    TargetContents,
    renew_receipt,
    without_spent_run,
)
from ray_reshard.target.folder import (
    Target,
    claiming,
    dealt_out,
    refuse_on_nodes,
    without_comparing_nodes,
)
from ray_reshard.target.overlap import (
    files_read,
    privacy_of,
    refuse_inside_base,
    refuse_overlap,
    refuse_overlap_on_nodes,
    without_side_files_in,
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """What a conversion did. Tasks, bytes and requests leave out what an earlier run had done."""

    source: str
    source_format: str
    target: str
    format: str
    tensors: int
    ranks: int
    files: int
    tasks: int
    bytes_read: int
    bytes_written: int
    read_requests: int
    write_requests: int
    seconds: float
    already_done: bool
    retries: int
    stages: dict[str, float]
    nodes: dict[str, list[str]] = field(default_factory=dict)
    """For a target on nodes, each in order, with the files that it alone has."""
    removed: list[str] = field(default_factory=list)
    """The paths of the old files that --overwrite removed or replaced."""
    optimizer: OptimizerState = NO_STATE
    advice: str | None = None
    """How the target's trainer loads it: for Megatron, the flags."""
    relative_errors: dict[str, float] = field(default_factory=dict)
    """For each weight that --quantize rounded, |error| / |weight|, with the worst first."""
    quantization: Quantization | None = None
    left_out: dict[str, list[str]] = field(default_factory=dict)
    """The source's tensors, values and files that the target lacks, by the reason."""


def run_conversion(
    src: Sources,
    dst: PathOrUrl,
    options: Options,
    progress: Progress,
    *,
    distrust: bool = False,
    job_options: str = "",
    job: JobRecord | None = None,
    base: Base | None = None,
    deltas: KnownDeltas = dict,
) -> Report:
    """Convert, resume, or find that nothing is left to do.

    With `distrust`, a finished target is verified before it counts as done. A job gives the
    `base` that it has chosen for a delta, and the `deltas` that it has written.
    """
    with retries.retrying_for(options.retry_for):
        converting = _ConversionRun(
            src, dst, options, progress, distrust, job_options, job, base, deltas
        )
        return predicting_first(converting.attempt)


def _with_step(job: JobRecord, url: str, root: str) -> JobRecord:
    """Add the step that was read, if a job names a whole training run and no step of it."""
    if job.step is not None or not url.startswith(f"{root}/"):
        return job
    steps = map(likely_step, url.removeprefix(f"{root}/").split("/"))
    return structs.replace(job, step=next((step for step in steps if step is not None), None))


class _StalePlanError(Exception):
    """The target has gained a file since this run chose the name of its own."""


class _ConversionRun:
    def __init__(
        self,
        src: Sources,
        dst: PathOrUrl,
        options: Options,
        progress: Progress,
        distrust: bool,
        job_options: str,
        job: JobRecord | None,
        base: Base | None,
        deltas: KnownDeltas,
    ) -> None:
        self._started, self._retries, self._stages = time.monotonic(), retries.count(), Timings()
        self._src, self._options, self._progress = src, options, progress
        self._job_options, self._job = job_options, job
        self._earlier = EarlierRun(options, progress, self._stages, distrust=distrust)
        self._target = without_comparing_nodes(Target(*locate_target(dst, options.target_storage)))
        self._removed: list[str] = []
        self._nodes: dict[str, list[str]] = {}
        self._roots, self._base, self._deltas = urls_read(src, options), base, deltas
        if writer_named(options.format).encodes:
            self._base = base = base or Base.of(options, dst)
            refuse_on_nodes(self._target.url, options.format)
            self._roots += [locate(base.location, base.storage)[1]] if base.location else []
        refuse_overlap(self._roots, self._target.url)
        refuse_overlap_on_nodes(self._roots, self._target.url)

    def attempt(self, predict: bool) -> Report:
        with self._stages("plan"):
            contents = TargetContents.of(self._target)
            if not (contents.is_empty or contents.state.names or self._options.overwrite):
                raise contents.not_empty()
            if self._options.overwrite:
                contents.refuse_training_run()
            conversion, work = self._plan_for(contents, predict)
            contents.refuse_earlier_step(self._job)
            work = self._dealt_out(conversion, work)
            store = self._target.store.keeping(privacy_of(work.checkpoint, self._roots))
            self._target = replace(self._target, store=store)
            contents = replace(contents, target=self._target)
        # A finished target needs no claim, and so no right to write.
        is_tidy = len(contents.state.names) == 2
        if is_tidy and self._earlier.is_done(contents, work):
            renew_receipt(contents, work, overwrite=self._options.overwrite)
            return self._report(conversion, None)
        with claiming(self._target) as claim, suppress(_StalePlanError):
            return self._report(conversion, self._run(work, conversion, claim))
        return self.attempt(predict)

    def _dealt_out(self, conversion: Conversion, work: PlannedRun) -> PlannedRun:
        receipt, ranks = work.run.receipt, conversion.arrangement.mesh.size
        self._target, self._nodes = dealt_out(
            self._target, receipt.files, conversion.writer, ranks, self._options
        )
        if len(self._nodes) < 2:
            return work
        shared = receipt.files.keys() - {path for own in self._nodes.values() for path in own}
        receipt = structs.replace(receipt, copies=dict.fromkeys(sorted(shared), len(self._nodes)))
        return replace(work, run=structs.replace(work.run, receipt=receipt))

    def _plan_for(self, contents: TargetContents, predict: bool) -> tuple[Conversion, PlannedRun]:
        """Return the plan, made from every header if the target has another one.

        An earlier run with another plan may have found the predictions wrong.
        """
        conversion, work = self._plan(contents, predict)
        if contents.plan in (None, work.plan) or work.checkpoint.predictions is None:
            return conversion, work
        return self._plan(contents, False)

    @without_collection()
    def _plan(self, contents: TargetContents, predict: bool) -> tuple[Conversion, PlannedRun]:
        options, url = self._options, self._target.url
        conversion = lay_out(self._src, options, predict=predict, apart=is_on_nodes(url))
        conversion = without_side_files_in(url, conversion)
        checkpoint, writer, encoded = conversion.arrangement.checkpoint, conversion.writer, None
        refuse_inside_base(conversion.source.bases, url)
        kept, follows = contents.added_to(writer, overwrite=options.overwrite)
        if self._base is not None:
            from ray_reshard.target.encoded import EncodedRun

            encoding = encoding_of(
                conversion, self._src, options, url, self._base, kept, predict=predict
            )
            refuse_inside_base(encoding.bases, url)
            checkpoint, encoded = encoding.checkpoint, EncodedRun(encoding)
            conversion = replace(conversion, images=encoded.first_images())
        refuse_overlap(files_read(checkpoint), url)
        checks = [FINITE] * options.check_finite + [REPLICAS] * options.check_replicas
        self._job = self._job and _with_step(self._job, conversion.source.url, self._roots[0])
        work = PlannedRun.of(
            checkpoint, conversion.images, writer.name, checks, self._job_options, self._job
        )
        return conversion, work.encoding(encoded, follows) if encoded else work

    def _run(self, work: PlannedRun, conversion: Conversion, claim: Claim) -> Totals | None:
        target, writer = self._target, conversion.writer
        contents = without_spent_run(TargetContents.of(target))
        contents.refuse_earlier_step(self._job)
        if self._earlier.is_done(contents, work):
            staging.sweep(target)
            return None
        if contents.added_to(writer, overwrite=self._options.overwrite)[0] != work.run.kept:
            raise _StalePlanError
        preparation = Preparation(work, writer, self._deltas, overwrite=self._options.overwrite)
        earlier = preparation.make(contents, is_same=self._earlier.is_same(contents, work))
        with resources_for(self._options, self._progress) as resources:
            transfer = Transfer(work, target, claim, resources, self._stages, self._roots)
            try:
                totals = transfer(earlier, partial(preparation.old_files, target))
            except AlreadyAddedError:
                return None
            totals.retries += resources.executor.resubmitted
        self._removed = preparation.replacement.removed
        return totals

    def _report(self, conversion: Conversion, done: Totals | None) -> Report:
        totals = done or Totals()
        return Report(
            source=conversion.source.url,
            source_format=conversion.source.stored_format,
            target=self._target.url,
            format=conversion.writer.name,
            tensors=len(conversion.arrangement.checkpoint.tensors),
            ranks=conversion.arrangement.mesh.size,
            files=len(conversion.images),
            tasks=totals.tasks,
            bytes_read=totals.traffic.nbytes,
            bytes_written=totals.bytes_written,
            read_requests=totals.traffic.requests,
            write_requests=totals.parts,
            seconds=round(time.monotonic() - self._started, 3),
            already_done=done is None,
            retries=retries.count() - self._retries + totals.retries,
            stages=self._stages.seconds,
            removed=self._removed,
            nodes=self._nodes,
            optimizer=conversion.optimizer,
            advice=conversion.arrangement.checkpoint.training.advice,
            quantization=conversion.arrangement.checkpoint.quantization,
            relative_errors=relative_errors(totals.errors),
            left_out=conversion.left_out,
        )
