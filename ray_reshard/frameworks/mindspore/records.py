"""A .ckpt file: a run of protobuf records, each with a tensor or a stretch of one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from ray_reshard.containers.protobuf import (
    Message,
    TruncatedError,
    Wire,
    WireError,
    nested,
    numbers,
)
from ray_reshard.core import limits, remap
from ray_reshard.core.arrays import Shape
from ray_reshard.core.box import Box
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import DTYPES, DType
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    UnsupportedError,
)
from ray_reshard.core.shard import Shard
from ray_reshard.core.sources import MemorySource
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.registry import file_reader
from ray_reshard.storage.store import StoredFile, refuse_pointer

RECORD_BYTES = 512 << 20
DTYPE_NAMES = {
    dtype: dtype.name.title().replace("Uint", "UInt").replace("Bfloat", "BFloat")
    for dtype in DTYPES
    if not dtype.name.startswith(("float8", "complex"))
}
_BY_NAME = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_TRAILER, _TRAILER_BYTES = b"crc_num", 17
# A field of our own, which MindSpore skips. It marks a scalar that was a plain number.
_PLAIN = 1000
_LOCAL_WINDOW, _REMOTE_WINDOW = 8 << 10, 256 << 10


@dataclass(frozen=True, slots=True)
class _TensorRecord:
    name: str
    dims: Shape
    dtype: str
    data: range
    plain: bool


def read_any_ckpt(file: StoredFile) -> Checkpoint:
    """Read a file with this suffix, which PyTorch Lightning gives to its torch.save files too."""
    if file.read(0, 2).startswith((b"PK", b"\x80")) and (torch_save := file_reader(".pt")):
        return torch_save.read(file)
    return read_ckpt(file)


def read_ckpt(file: StoredFile) -> Checkpoint:
    checkpoint = Checkpoint("mindspore", file.url, [file])
    wire = Wire(file, _REMOTE_WINDOW if file.remote else _LOCAL_WINDOW)
    try:
        for name, records in groupby(_records(wire, file), key=lambda record: record.name):
            if name in checkpoint.tensors or name in checkpoint.values:
                raise WireError(f"it holds tensor {name!r} twice")
            _add(checkpoint, wire, list(records))
    except WireError as error:
        short = isinstance(error, TruncatedError)
        raise (IncompleteCheckpointError if short else DamagedCheckpointError)(
            f"{file.url} is not a sound MindSpore checkpoint: {error}. "
            "Copy the file again, or use an earlier checkpoint."
        ) from None
    return checkpoint


def _records(wire: Wire, file: StoredFile) -> Iterator[_TensorRecord]:
    head = bytes(wire.read(range(min(32, file.size))))
    refuse_pointer(head, file.url)
    if not head:
        raise TruncatedError("it is empty, so it is truncated")
    if head[0] != 0x0A:
        raise UnsupportedError(
            f"{file.url} does not begin with a tensor. If it is encrypted, load it in MindSpore "
            "and save it without 'enc_key'. If it is a strategy, name the folder of ranks instead."
        )
    position = 0
    while position < file.size:
        rest = range(position, file.size)
        if len(rest) <= _TRAILER_BYTES and _TRAILER.startswith(wire.read(rest)[: len(_TRAILER)]):
            if len(rest) < _TRAILER_BYTES:
                raise TruncatedError("it is truncated inside its checksum")
            return
        number, span, position = wire.field(position, file.size)
        if number != 1:
            raise WireError(f"byte {rest.start:,} begins no tensor")
        record = Message(wire, span)
        name = record.text(1)
        if 3 in record:
            raise UnsupportedError(
                f"{name!r} in {file.url} is a hash table, which has no shape to cut. "
                "Save the checkpoint without it."
            )
        tensor = record.message(2)
        yield _TensorRecord(
            name, tensor.numbers(1), tensor.text(2), tensor.span(3), _PLAIN in record
        )


def _add(checkpoint: Checkpoint, wire: Wire, records: list[_TensorRecord]) -> None:
    first, spans = records[0], [record.data for record in records]
    where = f"Tensor {first.name!r} in {checkpoint.url}"
    if any((record.dims, record.dtype) != (first.dims, first.dtype) for record in records):
        raise WireError(f"the records of tensor {first.name!r} differ in shape or dtype")
    if first.dtype == "str":
        try:
            text = b"".join(map(wire.read, spans)).decode("utf-32-le")
        except UnicodeDecodeError:
            raise WireError(f"the string {first.name!r} is garbled") from None
        checkpoint.values[first.name] = text.rstrip("\0")
        return
    dtype = _BY_NAME.get(first.dtype)
    if dtype is None:
        raise unsupported_dtype(where, first.dtype)
    limits.require_at_most(len(first.dims), limits.MAX_DIMENSIONS, "dimensions", where)
    stored = sum(map(len, spans))
    shape = () if first.dims == (0,) and stored else first.dims
    possible = all(0 <= length <= limits.MAX_FILE_BYTES for length in shape)
    if not possible or stored != math.prod(shape) * dtype.size:
        at_end = spans[-1].stop == checkpoint.sources[0].size
        raise (TruncatedError if at_end else WireError)(
            f"tensor {first.name!r} is {dtype} {list(shape)}, but has {stored:,} bytes, "
            "so it is truncated or garbled"
        )
    if first.plain and not shape:
        data = b"".join(map(wire.read, spans))
        checkpoint.values[first.name] = np.frombuffer(data, dtype.to_numpy())[0].item()
        return
    if len(spans) == 1 or not stored:
        tensor = Tensor.stored(0, spans[0].start, shape, dtype)
    else:
        stretches = list(_stretches(checkpoint, wire, spans, dtype))
        tensor = remap.reshape(remap.concatenate(stretches, 0), shape)
    checkpoint.tensors[first.name] = tensor


def _stretches(
    checkpoint: Checkpoint, wire: Wire, spans: list[range], dtype: DType
) -> Iterator[Tensor]:
    """Yield flat runs of whole elements. One that straddles two records is fetched and joined."""
    straddling = b""
    for span in spans:
        if straddling:
            missing = dtype.size - len(straddling)
            straddling, span = straddling + wire.read(span[:missing]), span[missing:]
            if len(straddling) < dtype.size:
                continue
            source = checkpoint.add_source(MemorySource(checkpoint.url, straddling))
            yield Tensor.stored(source, 0, (1,), dtype)
        count, rest = divmod(len(span), dtype.size)
        yield Tensor.stored(0, span.start, (count,), dtype)
        straddling = bytes(wire.read(span[-rest:])) if rest else b""


def unsupported_dtype(where: str, dtype: str) -> UnsupportedError:
    return UnsupportedError(
        f"{where} has dtype {dtype!r}, which cannot be cut or stored elsewhere. "
        f"Save it as one of {', '.join(_BY_NAME)}."
    )


def value_record(name: str, value: bool | int | float | str) -> bytes:
    """Return a plain value as MindSpore saves those of `append_dict`, but floats in full."""
    if isinstance(value, str):
        tensor = numbers(1, [0]) + nested(2, b"str") + nested(3, value.encode("utf-32-le"))
    else:
        array = np.asarray(value)
        tensor = nested(2, array.dtype.name.title().encode()) + nested(3, array.tobytes())
    return nested(1, nested(1, name.encode()) + numbers(_PLAIN, [1]) + nested(2, tensor))


def segments(shard: Shard, record_bytes: int = RECORD_BYTES) -> Iterator[bytes | Shard]:
    """Yield a shard's records, none larger than MindSpore itself writes."""
    dtype = shard.tensor.dtype
    description = numbers(1, shard.shape) + nested(2, DTYPE_NAMES[dtype].encode())
    for box in Box.of_shape(shard.shape).runs(record_bytes // dtype.size):
        size = box.size * dtype.size
        tensor = nested(2, description + nested(3, b"", size), size)
        yield nested(1, nested(1, shard.name.encode()) + tensor, size)
        whole = size == shard.nbytes
        yield shard if whole else Shard(shard.name, shard.tensor, shard.selection.crop(box))
