"""`plan`: what a conversion would cost, with nothing written."""

import resource
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ray_reshard.core.checkpoint import Quantization
from ray_reshard.core.errors import UsageError
from ray_reshard.core.training import NO_STATE, OptimizerState
from ray_reshard.core.units import KIB, parse_rate
from ray_reshard.options import Options
from ray_reshard.pipeline import Base, Conversion, encoding_of, lay_out
from ray_reshard.planner.costs import Estimate, estimate, most_copies, peak_memory
from ray_reshard.planner.pacing import choose_pace
from ray_reshard.planner.parts import SMALLEST_PART, Parts
from ray_reshard.planner.reads import Traffic
from ray_reshard.planner.reductions import Level, in_levels
from ray_reshard.planner.rounds import Rounds
from ray_reshard.planner.tasks import Pace, Planner
from ray_reshard.running import is_on_nodes, on_nodes
from ray_reshard.runtime.copying import part_copies
from ray_reshard.runtime.executor import local_cores
from ray_reshard.runtime.locality import divided
from ray_reshard.stages.inputs import Sources
from ray_reshard.storage.retries import with_retry_budget
from ray_reshard.storage.urls import PathOrUrl, StorageOptions, locate
from ray_reshard.target.earlier_runs import planned_removal
from ray_reshard.target.folder import Target, dealt_out, refuse_on_nodes, without_comparing_nodes
from ray_reshard.target.old_files import Replacement
from ray_reshard.target.overlap import refuse_inside_base, refuse_overlap, source_among

if TYPE_CHECKING:
    from ray_reshard.report.explain import Explanation


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """The result of `plan`.

    `buffer_bytes` is what `memory` bounds. `peak_memory_bytes` adds Python and the metadata.
    """

    source: str
    source_format: str
    format: str
    mesh: dict[str, int]
    tensors: int
    files: int
    tasks: int
    bytes_to_read: int
    first_pass_bytes: int = 0
    """Those of `bytes_to_read` that are read beforehand, for scales that span a whole tensor."""
    bytes_to_write: int
    read_requests: int
    write_requests: int
    buffer_bytes: int
    peak_memory_bytes: int
    estimate: Estimate | None
    steps: "list[Explanation] | None"
    removed: list[str] = field(default_factory=list)
    """The files of the target that `overwrite` would remove or replace."""
    kept: list[str] = field(default_factory=list)
    """Weights, configs and tokenizers that would stay there."""
    optimizer: OptimizerState = NO_STATE
    quantization: Quantization | None = None
    left_out: dict[str, list[str]] = field(default_factory=dict)


@with_retry_budget
@on_nodes
def plan(
    src: Sources,
    dst: PathOrUrl | None = None,
    *,
    to: str | None = None,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    fsdp: int | None = None,
    layout: PathOrUrl | Mapping[str, Any] | None = None,
    source_layout: PathOrUrl | None = None,
    source_release: str | None = None,
    base: PathOrUrl | None = None,
    model: PathOrUrl | None = None,
    config: PathOrUrl | None = None,
    fuse: bool | None = None,
    dtype: str | None = None,
    dequantize: bool = False,
    part: str | None = None,
    into: PathOrUrl | None = None,
    names: str | None = None,
    rename: Sequence[str] = (),
    ema: bool = False,
    keep_vocab: bool = False,
    quantize: PathOrUrl | None = None,
    skip_quantize: Sequence[str] = (),
    group_size: int | None = None,
    adapter: PathOrUrl | Sequence[PathOrUrl] | None = None,
    adapter_scale: float | Sequence[float] | None = None,
    merge_lora: bool = False,
    weights: Sequence[float] | None = None,
    method: str | None = None,
    density: float | None = None,
    seed: int | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    transforms: PathOrUrl | Sequence[Mapping[str, Any]] = (),
    max_shard_size: int | str | None = None,
    carry: Sequence[str] = (),
    drop_optimizer: bool = False,
    overwrite: bool = False,
    ranks_per_node: int | None = None,
    node_order: Sequence[str] = (),
    ray: str | None = None,
    memory: int | str | None = None,
    retry_for: float | str | None = None,
    source_storage: StorageOptions | None = None,
    target_storage: StorageOptions | None = None,
    explain: bool = False,
    html: PathOrUrl | None = None,
    nodes: int | None = None,
    bandwidth: int | str | None = None,
) -> Plan:
    """Plan a conversion from metadata. It takes most options of `convert`, and runs no task.

    `dst` is never changed. It says whether the target is remote, which by default it is if the
    source is on S3, and what `overwrite` would remove. `html` is a file to write a page to.
    `nodes` and `bandwidth`, in bytes a second for each, ask for an estimate of the time.
    Several sources stand for their mean, or with a `method` for what `merge` makes of them.
    """
    options = Options.among(locals())
    if (nodes is None) != (bandwidth is None) or (nodes is not None and nodes < 1):
        raise UsageError("An estimate needs both --nodes, at least 1, and --bandwidth.")
    rate = None if bandwidth is None else parse_rate(bandwidth, "--bandwidth")
    memory_bytes, on_ray = options.memory_bytes, ray is not None or nodes is not None
    conversion = lay_out(src, options, apart=is_on_nodes(dst))
    checkpoint = conversion.arrangement.checkpoint
    target = (
        None
        if dst is None
        else without_comparing_nodes(Target(*locate(dst, options.target_storage)))
    )
    cores = 1 if on_ray else local_cores()
    if conversion.writer.encodes:
        conversion, work = _encoding(conversion, src, options, target, cores)
    else:
        work = _copying(conversion, options, target, cores)
    planner, pace, tasks = work.planner, work.pace, work.tasks
    old = Replacement([], [])
    if target:
        old = planned_removal(target, conversion, [i.name for i in conversion.images], options)
    levels = [
        Level.of(numbers, planner.sources, planner.predictions, memory_bytes, cores)
        for numbers in in_levels(planner.reductions, planner.sources)
    ]
    first_pass = sum((level.traffic() for level in levels), Traffic())
    reads, writes = first_pass + work.reads, work.writes
    sent = Traffic(writes.requests, writes.nbytes - work.copied)
    held = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * KIB
    densest = most_copies(planner, work.runs, pace)
    paces = [pace, *(level.pace for level in levels)]
    totals = {
        "tensors": len(checkpoint.tensors),
        "files": len(conversion.images),
        "tasks": tasks,
        "bytes_to_read": reads.nbytes,
        "bytes_to_write": writes.nbytes,
        "read_requests": reads.requests,
        "write_requests": writes.requests,
        "buffer_bytes": max(each.concurrency * each.buffers.total for each in paces),
        "peak_memory_bytes": peak_memory(
            conversion.source, planner, paces, densest, held, ray=on_ray
        ),
    }
    if html is not None:
        _write_page(html, conversion, totals)
    return Plan(
        source=conversion.source.url,
        source_format=conversion.source.stored_format,
        format=conversion.writer.name,
        mesh=conversion.arrangement.mesh.axes,
        estimate=estimate(reads, sent, tasks, pace, nodes, rate) if nodes and rate else None,
        removed=old.removed,
        kept=old.kept,
        optimizer=conversion.optimizer,
        quantization=checkpoint.quantization,
        left_out=conversion.left_out,
        first_pass_bytes=first_pass.nbytes,
        steps=_steps(conversion) if explain else None,
        **totals,
    )


class _Work(NamedTuple):
    """The tasks of a conversion, and what they read and write."""

    planner: Planner
    pace: Pace
    runs: list[Parts]
    tasks: int
    reads: Traffic
    writes: Traffic
    copied: int = 0
    """The bytes that a store copies by itself."""


def _copying(conversion: Conversion, options: Options, target: Target | None, cores: int) -> _Work:
    checkpoint = conversion.arrangement.checkpoint
    planner = Planner(conversion.images, checkpoint.sources, checkpoint.predictions)
    staged = []
    if target:
        sizes = dict(zip(planner.segments.names, planner.segments.file_sizes.tolist(), strict=True))
        ranks = conversion.arrangement.mesh.size
        dealt, nodes_given = dealt_out(target, sizes, conversion.writer, ranks, options)
        staged = [dealt.store.resume(dealt.url_of(path), "") for path in sizes if nodes_given]
    store = target.store if target else None
    pace = choose_pace(
        planner,
        options.memory_bytes,
        cores,
        remote_target=store.remote if store else checkpoint.url.startswith("s3://"),
        whole_files=store is not None and not store.takes_parts,
    )
    copies = part_copies(planner, store, pace) if store else []
    done = {key for copy in copies for key in copy.keys}
    rounds = Rounds(planner, pace, done, divided(planner, pace, done, staged))
    return _Work(
        planner,
        pace,
        rounds.runs,
        tasks=len(copies) + len(rounds.runs),
        reads=sum((copy.traffic for copy in copies), rounds.traffic()),
        writes=Traffic(len(planner.parts), planner.parts.nbytes),
        copied=sum(copy.nbytes for copy in copies),
    )


def _encoding(
    conversion: Conversion, src: Sources, options: Options, target: Target | None, cores: int
) -> tuple[Conversion, _Work]:
    """How much has changed is not known from metadata, so the writes are those of the tensors."""
    from ray_reshard.target.encoded import EncodedRun

    url = target.url if target else conversion.source.url
    encoding = encoding_of(conversion, src, options, url, Base.of(options, url), {})
    if target:
        refuse_on_nodes(url, options.format)
        refuse_overlap(encoding.bases, url)
        refuse_inside_base(encoding.bases, url)
    encoded = EncodedRun(encoding)
    pace, images = encoded.pace(options.memory_bytes, cores), encoded.first_images()
    runs = [blocks.ranges()[0] for blocks in encoded.objects]
    others = Planner(images, encoding.checkpoint.sources).parts
    writes = Traffic(len(images) + encoded.nbytes // SMALLEST_PART, encoded.nbytes + others.nbytes)
    reads = encoded.traffic(pace.buffers) + Traffic(len(others), others.nbytes)
    whole = replace(
        pace,
        buffers=replace(
            pace.buffers, step=pace.buffers.step + pace.task_bytes - pace.buffers.total
        ),
    )
    return replace(conversion, images=images), _Work(
        encoded.planner, whole, runs, len(runs), reads, writes
    )


def _steps(conversion: Conversion) -> "list[Explanation]":
    from ray_reshard.report.explain import explain

    return explain(conversion.source, conversion.arrangement)


def _write_page(location: PathOrUrl, conversion: Conversion, totals: Mapping[str, int]) -> None:
    from ray_reshard.report.page import render

    store, url = locate(location)
    if source_among([url], conversion.source):
        raise UsageError(f"--html names {url}, a file of the source. Choose another.")
    store.put(url, render(conversion.source, conversion.arrangement, totals).encode())
