"""`inspect`: what a checkpoint holds."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.training import NO_STATE, OptimizerState
from ray_reshard.core.wrappers import is_training_state
from ray_reshard.ops.config import stated_quantisation
from ray_reshard.options import Options
from ray_reshard.pipeline import open_source
from ray_reshard.running import on_nodes
from ray_reshard.stages.optimizer import in_source
from ray_reshard.stages.quantising import packed_sizes
from ray_reshard.storage.retries import with_retry_budget
from ray_reshard.storage.urls import PathOrUrl, StorageOptions


@dataclass(frozen=True, slots=True, kw_only=True)
class TensorInfo:
    """What `inspect` tells of one tensor.

    `pieces` tile the tensor, and each is stored up to `replicas` times.
    """

    shape: tuple[int, ...]
    dtype: str
    pieces: int
    replicas: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Inspection:
    """The result of `inspect`."""

    source: str
    format: str
    mesh: dict[str, int] | None
    bytes: int
    tensors: dict[str, TensorInfo]
    values: dict[str, Any]
    opaque: list[str]
    skipped: dict[str, str]
    side_files: list[str]
    model_type: str | None = None
    parameters: int = 0
    """The elements of weights and biases as stored: no optimizer's state, and no scales."""
    quantization: str | None = None
    optimizer: OptimizerState = NO_STATE
    bases: tuple[str, ...] = ()
    """For a delta, all that it is rebuilt from, with the nearest first."""


@with_retry_budget
@on_nodes
def inspect(
    src: PathOrUrl,
    *,
    source_layout: PathOrUrl | None = None,
    source_release: str | None = None,
    base: PathOrUrl | None = None,
    config: PathOrUrl | None = None,
    model: PathOrUrl | None = None,
    ray: str | None = None,
    retry_for: float | str | None = None,
    source_storage: StorageOptions | None = None,
) -> Inspection:
    """Describe a checkpoint from its metadata, after proving that it is complete."""
    checkpoint = open_source(src, Options.among(locals()))
    return Inspection(
        source=checkpoint.url,
        format=checkpoint.stored_format,
        mesh=None if checkpoint.mesh is None else checkpoint.mesh.axes,
        bytes=sum(tensor.nbytes for tensor in checkpoint.tensors.values()),
        tensors={
            name: TensorInfo(
                shape=tensor.shape,
                dtype=tensor.dtype.name,
                pieces=int(np.count_nonzero(tensor.pieces.replica == 0)),
                replicas=int(tensor.pieces.replica.max(initial=0)) + 1,
            )
            for name, tensor in checkpoint.tensors.items()
        },
        values=checkpoint.values,
        opaque=[name for name in checkpoint.opaque if name not in checkpoint.values],
        skipped=checkpoint.skipped,
        side_files=list(checkpoint.side_files),
        model_type=_text((checkpoint.config or {}).get("model_type")),
        parameters=_count_parameters(checkpoint),
        quantization=_quantization(checkpoint),
        optimizer=in_source(checkpoint),
        bases=checkpoint.bases,
    )


def _text(value: object) -> str | None:
    return value if isinstance(value, str) else None


def _count_parameters(checkpoint: Checkpoint) -> int:
    """Count the elements of weights and biases. Tied weights that share their bytes count once."""
    known, packed = checkpoint.parameters, packed_sizes(checkpoint)
    distinct = {
        tensor.pieces.table.tobytes(): packed.get(name, tensor.size)
        for name, tensor in checkpoint.tensors.items()
        if name in packed
        or not (name in known.states or known.is_scale(name) or is_training_state(name))
    }
    return sum(distinct.values())


def _quantization(checkpoint: Checkpoint) -> str | None:
    """Return the config's method, and the dtypes of the weights that have scales."""
    stated, tensors = stated_quantisation(checkpoint), checkpoint.tensors
    words = [_text(stated.get(key)) for key in ("quant_method", "format", "quant_algo")]
    if stated.get("load_in_4bit"):
        words.append(_text(stated.get("bnb_4bit_quant_type")))
    elif stated.get("load_in_8bit"):
        words.append("int8")
    words += sorted({tensors[weight].dtype.name for weight in checkpoint.parameters.grids.values()})
    return ", ".join(filter(None, words)) or None
