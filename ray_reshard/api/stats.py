"""`stats`: the size of every tensor of one checkpoint, or of each step of a run."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ray_reshard.compute.statistics import statistics
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.collector import without_collection
from ray_reshard.core.computed import FLOAT32, sources_of
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    UnsupportedError,
    UsageError,
)
from ray_reshard.core.optimizer import is_optimizers
from ray_reshard.core.parameter import is_activation_scale
from ray_reshard.discovery.file_kinds import likely_step, series_of
from ray_reshard.ops.changes import select
from ray_reshard.options import Options
from ray_reshard.pipeline import open_source
from ray_reshard.report.statistics import CheckpointStats, Stats, TensorStats, summarize
from ray_reshard.running import on_nodes, predicting_first, resources_for
from ray_reshard.runtime.compare import check_comparisons
from ray_reshard.runtime.progress import shown, silent
from ray_reshard.runtime.reductions import find_reductions
from ray_reshard.runtime.resources import Resources
from ray_reshard.stages.finding import steps_in
from ray_reshard.stages.inputs import listed
from ray_reshard.stages.optimizer import in_source
from ray_reshard.stages.quantising import may_be_quantised
from ray_reshard.stages.reading import locate_source
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.retries import with_retry_budget
from ray_reshard.storage.urls import PathOrUrl, StorageOptions, locate
from ray_reshard.target.overlap import source_among

log = logging.getLogger(__name__)


@with_retry_budget
@on_nodes
def stats(
    sources: PathOrUrl | Sequence[PathOrUrl],
    *,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    html: PathOrUrl | None = None,
    source_layout: PathOrUrl | None = None,
    source_release: str | None = None,
    base: PathOrUrl | None = None,
    config: PathOrUrl | None = None,
    model: PathOrUrl | None = None,
    ray: str | None = None,
    memory: int | str | None = None,
    retry_for: float | str | None = None,
    source_storage: StorageOptions | None = None,
    progress: bool = False,
) -> Stats:
    """Read checkpoints once, for each tensor's norm, mean, largest magnitude and special values.

    A run's folder stands for all of its steps. Optimizer state is included, and a quantised weight
    is taken for what it means. `html` is a file to draw layers against steps in.
    """
    options = Options.among(locals())
    page = None if html is None else locate(html)
    found, skipped = list[CheckpointStats](), dict[str, str]()
    with resources_for(options, shown if progress else silent) as resources:
        for url, (step, is_named) in _steps(sources, options).items():
            try:
                found.append(scan(url, step, options, resources, output=page and page[1]))
            except DamagedCheckpointError as error:
                if is_named:
                    raise
                log.warning("Passed over a step. %s", error)
                skipped[url] = str(error)
    if not found:
        raise DamagedCheckpointError(f"No step can be read. {next(iter(skipped.values()))}")
    result = summarize(found, skipped)
    if page:
        from ray_reshard.report.statistics_page import render

        page[0].put(page[1], render(result).encode(errors="backslashreplace"))
    return result


def _steps(
    sources: PathOrUrl | Sequence[PathOrUrl], options: Options
) -> dict[str, tuple[int | None, bool]]:
    """Return each checkpoint's URL with its step, and whether the user named it."""
    found = dict[str, tuple[int | None, bool]]()
    for location in listed(sources):
        if isinstance(location, Mapping):
            raise UsageError("stats takes paths and URLs, and no dict of tensors.")
        store, url = locate_source(location, options)
        if of_run := steps_in(Folder.open(store, url)):
            found |= {inner: (step, False) for inner, step in of_run.items()}
        else:
            steps = map(likely_step, reversed(url.split("/")[-2:]))
            found[url] = next((step for step in steps if step is not None), None), True
    # A shell puts step_1000 before step_200.
    if len(set(map(series_of, found))) == 1 and all(s is not None for s, _ in found.values()):
        return dict(sorted(found.items(), key=lambda item: item[1][0] or 0))
    return found


def scan(
    url: str, step: int | None, options: Options, resources: Resources, output: str | None = None
) -> CheckpointStats:
    """Return the figures of one checkpoint. Refuse an `output` that is one of its files."""

    def attempt(predict: bool) -> dict[str, TensorStats]:
        stored = _opened(url, options, predict=predict)
        if output and source_among([output], stored):
            raise UsageError(f"{output} is a file of the source. Choose another for the results.")
        figures = partial(_figures, options=options, resources=resources)
        if may_be_quantised(stored):
            try:
                return figures(_with_meanings(stored))
            except (UnsupportedError, DamagedCheckpointError) as error:
                log.info("The figures are those of the stored codes and scales. %s", error)
        return figures(stored)

    tensors = predicting_first(attempt)
    finite = all(tensor.is_finite for tensor in tensors.values())
    return CheckpointStats(source=url, step=step, finite=finite, tensors=tensors)


def _opened(url: str, options: Options, *, predict: bool) -> Checkpoint:
    source = open_source(url, options, predict=predict, optimizer=True)
    if source.components:
        from ray_reshard.stages.components import flattened

        source = flattened(source)
    if reason := in_source(source).reason:
        log.warning("The optimizer's state of %s has no figures: %s.", url, reason)
    return source


def _with_meanings(stored: Checkpoint) -> Checkpoint:
    """The scales of activations belong to no weight, and stay."""
    from ray_reshard.compute.dequantize import dequantize
    from ray_reshard.compute.schemes.recognising import recognise

    if not ((found := recognise(stored)).weights or found.misfits):
        return stored
    meant = dequantize(stored, FLOAT32)
    scales = {name: t for name, t in stored.tensors.items() if is_activation_scale(name)}
    return replace(meant, tensors=meant.tensors | scales)


def _figures(
    checkpoint: Checkpoint, options: Options, resources: Resources
) -> dict[str, TensorStats]:
    globs = (
        [each] if isinstance(each, str) else each for each in (options.include, options.exclude)
    )
    checkpoint, resources = select(checkpoint, *globs), replace(resources, reduced={})
    check_comparisons(checkpoint, resources)
    tensors, states = checkpoint.tensors, checkpoint.parameters.of_optimizer
    with without_collection():
        numbers = sources_of(statistics(checkpoint, name, t) for name, t in tensors.items())
    sources, total = [*checkpoint.sources], sum(tensor.nbytes for tensor in tensors.values())
    with resources.progress(f"Reading {checkpoint.url.rpartition('/')[2]}", total) as advance:
        find_reductions(numbers, sources, checkpoint.predictions, resources, advance)
    figures = {}
    for (name, tensor), number in zip(tensors.items(), numbers, strict=True):
        row = np.frombuffer(resources.reduced[checkpoint.sources[number]]).tolist()
        summed, norm, zeros, inf, nan, largest = row
        figures[name] = TensorStats(
            norm=norm,
            mean=summed / max(1, tensor.size - inf - nan),
            max_abs=largest,
            nan=int(nan),
            inf=int(inf),
            zeros=int(zeros),
            elements=tensor.size,
            dtype=tensor.dtype.name,
            optimizer=name in states or is_optimizers(name),
        )
    return figures
