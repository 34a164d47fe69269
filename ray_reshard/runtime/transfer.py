"""Staging the files of a target, and committing them."""

import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import numpy as np

from ray_reshard.core.arrays import ints
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import DamagedCheckpointError, some_names
from ray_reshard.core.shard import FileImage
from ray_reshard.planner.pacing import choose_pace
from ray_reshard.planner.segments import file_of
from ray_reshard.planner.steps import Traffic
from ray_reshard.planner.tasks import Planner
from ray_reshard.runtime import receipt
from ray_reshard.runtime.kernel import CopyJob
from ray_reshard.runtime.resources import Resources
from ray_reshard.storage.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Target:
    """`files` and `markers` match the paths of an old checkpoint in any format."""

    store: Store
    url: str
    format: str
    files: re.Pattern[str]
    markers: re.Pattern[str]


@dataclass(frozen=True, slots=True)
class Transferred:
    tasks: int
    traffic: Traffic
    bytes_written: int
    parts: int


def transfer(
    checkpoint: Checkpoint,
    images: Sequence[FileImage],
    target: Target,
    resources: Resources,
    *,
    check_finite: bool,
) -> Transferred:
    store, executor = target.store, resources.executor
    planner = Planner(images, checkpoint.sources, checkpoint.predictions)
    segments, in_order = planner.segments, not store.takes_parts
    pace = choose_pace(
        planner, resources.memory, executor.cores, remote_target=store.remote, whole_files=in_order
    )
    runs, plan = planner.divide(pace), segments.fingerprint(checkpoint.sources)
    staging, sizes = f"{target.url}/{receipt.FOLDER}/{plan}", segments.file_sizes.tolist()
    uploads = store.map(
        lambda n: store.begin(f"{target.url}/{images[n].name}", sizes[n], f"{staging}/{n}"),
        range(len(images)),
    )
    jobs = (
        CopyJob(
            task,
            {n: uploads[n] for n in np.unique(file_of(task.parts.start)).tolist()},
            check_finite=check_finite,
            in_order=in_order,
        )
        for task in planner.tasks(runs, pace.buffers)
    )
    outcomes = []
    try:
        with resources.progress("Writing", planner.parts.nbytes) as advance:
            for outcome in executor.run(jobs, pace.concurrency):
                outcomes.append(outcome)
                advance(outcome.bytes_written)
        if at := [address for outcome in outcomes for address in outcome.not_finite]:
            names = some_names(dict.fromkeys(segments.names_at(ints(sorted(at)))), most=20)
            raise DamagedCheckpointError(
                f"Tensor {names} of {checkpoint.url} holds NaN or infinity. Nothing was committed."
            )
    except BaseException:
        store.map(lambda upload: upload.abort(), uploads)
        for folder in (staging, os.path.dirname(staging), target.url):
            with suppress(OSError):
                os.rmdir(folder)
        raise
    if at := [address for outcome in outcomes for address in outcome.overflowed]:
        names = some_names(dict.fromkeys(segments.names_at(ints(sorted(at)))), most=20)
        log.warning("The cast overflowed to infinity in %s.", names)
    receipts: list[list[str]] = [[] for _ in images]
    for (file, _), tag in sorted(item for o in outcomes for item in o.receipts.items()):
        receipts[file].append(tag)
    store.map(lambda upload: upload.sync(), uploads)
    old = store.listing(target.url).files
    for pattern in (target.markers, target.files):
        store.map(store.delete, [file.url for name, file in old.items() if pattern.fullmatch(name)])
    stretches = np.concatenate([outcome.stretches for outcome in outcomes], axis=1)
    checksums = [checksum for outcome in outcomes for checksum in outcome.checksums]
    table = receipt.encode_checksums(segments, stretches, checksums)
    store.put(f"{target.url}/{receipt.CHECKSUMS}", table)
    files = dict(zip(segments.names, sizes, strict=True))
    record = receipt.Receipt(receipt.VERSION, target.format, plan, files)
    store.put(f"{target.url}/{receipt.RECEIPT}", msgspec.json.encode(record))
    plain = [n for n, image in enumerate(images) if not image.marker]
    store.map(lambda n: uploads[n].complete(receipts[n]), plain)
    for n in range(len(plain), len(images)):
        uploads[n].complete(receipts[n])
    with suppress(OSError):
        os.rmdir(staging)
    traffic = sum((outcome.traffic for outcome in outcomes), Traffic())
    return Transferred(len(runs), traffic, planner.parts.nbytes, len(planner.parts))
