"""`convert`: writing a target."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ray_reshard.api.options import Options
from ray_reshard.api.pipeline import lay_out, predicting_first, resources_for
from ray_reshard.core.errors import TargetError
from ray_reshard.formats.side_files import SIDE_FILES
from ray_reshard.formats.table import WRITERS
from ray_reshard.runtime import progress as progress_styles
from ray_reshard.runtime.compare import check_comparisons
from ray_reshard.runtime.progress import Progress
from ray_reshard.runtime.transfer import Target, transfer
from ray_reshard.storage.urls import PathOrUrl, StorageOptions, locate


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """What a conversion did."""

    source: str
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


def convert(
    src: PathOrUrl,
    dst: PathOrUrl,
    *,
    to: str | None = None,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    fsdp: int | None = None,
    layout: PathOrUrl | Mapping[str, Any] | None = None,
    source_layout: PathOrUrl | None = None,
    model: PathOrUrl | None = None,
    config: PathOrUrl | None = None,
    fuse: bool | None = None,
    dtype: str | None = None,
    dequantize: bool = False,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    transforms: Sequence[Mapping[str, Any]] = (),
    max_shard_size: int | str | None = None,
    overwrite: bool = False,
    check_replicas: bool = False,
    check_finite: bool = False,
    ray: str | None = None,
    memory: int | str | None = None,
    source_storage: StorageOptions | None = None,
    target_storage: StorageOptions | None = None,
    progress: bool = False,
) -> Report:
    """Write the checkpoint at `src` to the folder `dst`, in another layout or format.

    The keywords are the options of `ray-reshard convert`. `fuse=False` is `--unfuse`.
    Raises a ReshardError, whose message says what to do, for anything that the input causes.
    """
    options = Options.among(locals())
    style = progress_styles.shown if progress else progress_styles.silent
    return run_conversion(src, dst, options, style)


def run_conversion(src: PathOrUrl, dst: PathOrUrl, options: Options, progress: Progress) -> Report:
    started = time.monotonic()
    target = _open_target(src, dst, options)

    def attempt(predict: bool) -> Report:
        conversion = lay_out(src, options, predict=predict)
        checkpoint = conversion.arrangement.checkpoint
        for source in checkpoint.sources:
            _refuse_overlap(source.url, target.url)
        with resources_for(options, progress) as resources:
            check_comparisons(checkpoint, resources)
            done = transfer(
                checkpoint, conversion.images, target, resources, check_finite=options.check_finite
            )
        return Report(
            source=conversion.source.url,
            target=target.url,
            format=target.format,
            tensors=len(checkpoint.tensors),
            ranks=conversion.arrangement.mesh.size,
            files=len(conversion.images),
            tasks=done.tasks,
            bytes_read=done.traffic.nbytes,
            bytes_written=done.bytes_written,
            read_requests=done.traffic.requests,
            write_requests=done.parts,
            seconds=round(time.monotonic() - started, 3),
            already_done=False,
            retries=0,
            stages={},
        )

    return predicting_first(attempt)


def _open_target(src: PathOrUrl, dst: PathOrUrl, options: Options) -> Target:
    store, url = locate(dst, options.target_storage)
    _refuse_overlap(locate(src, options.source_storage)[1], url)
    if store.stat(url):
        raise TargetError(f"The target {url} exists and is a file. Name a folder.")
    listing = store.listing(url)
    if (listing.files or listing.folders) and not options.overwrite:
        raise TargetError(
            f"The target {url} exists and is not empty. Choose another, or give --overwrite."
        )
    files = re.compile("|".join([SIDE_FILES, *(writer.files for writer in WRITERS.values())]))
    markers = re.compile("|".join(writer.markers for writer in WRITERS.values()))
    return Target(store, url, options.writer.name, files, markers)


def _refuse_overlap(source_url: str, target_url: str) -> None:
    source, target = (
        os.path.realpath(url) if os.path.isabs(url) else url for url in (source_url, target_url)
    )
    if f"{source}/".startswith(f"{target.rstrip('/')}/"):
        raise TargetError(
            f"The target {target_url} is or contains the source {source_url}, which is never "
            "changed. Choose another target."
        )
