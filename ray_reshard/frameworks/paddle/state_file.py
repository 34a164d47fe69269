"""One pickled dict of numpy arrays, as Paddle saves it: a .pdparams, .pdopt or .distcp file."""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ray_reshard.containers.pickles import emitter
from ray_reshard.containers.pickles.objects import Blob, Global, Instance
from ray_reshard.containers.pickles.reader import load_file
from ray_reshard.containers.pickles.state import flatten
from ray_reshard.core import limits, remap
from ray_reshard.core.arrays import Shape, row_major_strides
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import BY_NAME, DType
from ray_reshard.core.errors import DamagedCheckpointError, UnsupportedError
from ray_reshard.core.shard import FileImage, Shard
from ray_reshard.core.sources import MemorySource
from ray_reshard.core.tensor import Tensor
from ray_reshard.storage.store import StoredFile

_BLOCK_BYTES = 1 << 18

# numpy has no bfloat16, so Paddle keeps it as uint16, and reads every uint16 as bfloat16.
BY_CODE = {
    code: BY_NAME[name]
    for code, name in {
        "b1": "bool",
        "u1": "uint8",
        "i1": "int8",
        "i2": "int16",
        "i4": "int32",
        "i8": "int64",
        "u4": "uint32",
        "u8": "uint64",
        "f2": "float16",
        "u2": "bfloat16",
        "f4": "float32",
        "f8": "float64",
        "c8": "complex64",
    }.items()
}
FLOAT8 = (BY_NAME["float8_e4m3fn"], BY_NAME["float8_e5m2"])
"""Pickled as int8. Only the metadata of a dynamic checkpoint tells them from it."""
# Paddle makes no tensors of the wider unsigned integers.
CODES = {dtype: code for code, dtype in BY_CODE.items() if code not in ("u4", "u8")}
CODES |= dict.fromkeys(FLOAT8, "i1")

# numpy 2 still imports this module, and numpy 1 knows no other.
_RECONSTRUCT = Global("numpy.core.multiarray", "_reconstruct")
_EMPTY_ARRAY = (Global("numpy", "ndarray"), (0,), b"b")
_DTYPE = Global("numpy", "dtype")

_PROGRAM_NAMES = "StructuredToParameterName@@"
_SLICED = "UnpackBigParamInfor@@"
# How Paddle's optimizers name their state. Its loader reads both files into one dict.
OPTIMIZER_STATE = re.compile(
    r"learning_rate_\d+|.*_(moment[12]?(_max)?|beta[12]_pow_acc|velocity|fp32_master|inf_norm)_\d+"
)


@dataclass(frozen=True, slots=True)
class Latin1Source:
    """Decodes by range. Block i starts at `offsets[i]` of the file and `starts[i]` of the data."""

    file: StoredFile
    offsets: tuple[int, ...]
    starts: tuple[int, ...]

    @staticmethod
    def index(file: StoredFile, offset: int, length: int) -> "Latin1Source":
        """Go over the text once, as nothing else tells where a byte of the data lies."""
        offsets, starts, end = [offset], [0], offset + length
        while offsets[-1] < end:
            text = file.read(offsets[-1], min(_BLOCK_BYTES, end - offsets[-1]))
            if len(text) > 1 and text[-1] >= 0xC0:
                text = text[:-1]
            offsets.append(offsets[-1] + len(text))
            starts.append(starts[-1] + len(_decoded(text, file)))
        return Latin1Source(file, tuple(offsets), tuple(starts))

    @property
    def url(self) -> str:
        return self.file.url

    @property
    def size(self) -> int:
        return self.starts[-1]

    @property
    def version(self) -> str:
        return f"{self.file.version}@{self.offsets[0]}"

    @property
    def remote(self) -> bool:
        return self.file.remote

    def open(self) -> "Latin1Source":
        return self

    def read_into(self, offset: int, buffer: memoryview) -> None:
        end = offset + len(buffer)
        for block in range(bisect_right(self.starts, offset) - 1, bisect_left(self.starts, end)):
            text = self.file.read(
                self.offsets[block], self.offsets[block + 1] - self.offsets[block]
            )
            start = self.starts[block]
            data = _decoded(text, self.file)[max(0, offset - start) : end - start]
            filled = max(0, start - offset)
            buffer[filled : filled + len(data)] = data

    def close(self) -> None:
        pass


def _decoded(text: bytes, file: StoredFile) -> bytes:
    try:
        return text.decode().encode("latin1")
    except UnicodeError:
        raise DamagedCheckpointError(
            f"{file.url} has garbled bytes in an array. Copy the file again."
        ) from None


def is_array(value: Instance) -> bool:
    inner = _unwrapped(value)
    return (
        type(inner) is Instance
        and inner.kind.module.startswith("numpy.")
        and inner.kind.name in ("_reconstruct", "_frombuffer")
    )


def _unwrapped(value: Instance) -> Any:
    """Return the array inside a wrapper.

    Paddle wraps an array in a call where it is nested. The call is matched, and never made.
    """
    match value.kind.module, value.kind.name, value.args:
        case ("builtins", "tuple", ((str(), array),)):
            return array
        case ("builtins", "eval", ("data", {"data": array})):
            return array
    return value


def locate(name: str, value: Instance, file: StoredFile, checkpoint: Checkpoint) -> Tensor:
    """Return an array of the file that is the checkpoint's first source."""
    where = f"Tensor {name!r} in {file.url}"
    match _unwrapped(value):
        case Instance(state=(_, shape, numpy_dtype, bool(fortran), payload)):
            pass
        case Instance(args=(payload, numpy_dtype, shape, "C" | "F" as order)):
            fortran = order == "F"
        case _:
            raise _damaged(where, "it is not pickled as numpy pickles an array")
    shape, dtype = checked_shape(shape, where), _dtype(numpy_dtype, where)
    source, offset, length = _bytes_of(payload, file, checkpoint, where)
    if length != math.prod(shape) * dtype.size:
        raise _damaged(where, f"it is {dtype} {list(shape)}, but has {length:,} bytes")
    strides = row_major_strides(shape[::-1], dtype.size)[::-1] if fortran else None
    return Tensor.stored(source, offset, shape, dtype, strides)


def checked_shape(shape: object, where: str) -> Shape:
    if not isinstance(shape, tuple | list):
        raise _damaged(where, "its shape or offset is no list")
    limits.require_at_most(len(shape), limits.MAX_DIMENSIONS, "dimensions", where)
    if not all(type(n) is int and 0 <= n <= limits.MAX_FILE_BYTES for n in shape):
        raise _damaged(where, "its shape or offset is no list of possible lengths")
    limits.require_at_most(math.prod(shape), limits.MAX_FILE_BYTES, "elements", where)
    return tuple(shape)


def _dtype(numpy_dtype: object, where: str) -> DType:
    if not (type(numpy_dtype) is Instance and numpy_dtype.kind == _DTYPE):
        raise _damaged(where, "it has no dtype")
    match numpy_dtype.args, numpy_dtype.state:
        case (str(code), *_), (_, str(byte_order), *_):
            code = byte_order + code
        case (str(code), *_), None:
            pass
        case _:
            raise _damaged(where, "its dtype is garbled")
    dtype = BY_CODE.get(code.lstrip("<|="))
    if dtype is None:
        raise UnsupportedError(
            f"{where} has the numpy dtype {code[:20]!r}. Only little-endian booleans, integers, "
            "floats and complex64 can be converted: save it as one of those."
        )
    return dtype


def _bytes_of(
    payload: object, file: StoredFile, checkpoint: Checkpoint, where: str
) -> tuple[int, int, int]:
    """Return the source, offset and length of an array's data."""
    match payload:
        case Blob(text=False):
            return 0, payload.offset, payload.length
        case bytes():
            return checkpoint.add_source(MemorySource(file.url, payload)), 0, len(payload)
        case Instance(Global("_codecs", "encode"), (Blob(text=True) as text, "latin1")):
            source = Latin1Source.index(file, text.offset, text.length)
            return checkpoint.add_source(source), 0, source.size
    raise _damaged(where, "it has no data")


def _damaged(where: str, cause: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"{where} is damaged: {cause}. Copy the file again, or use an earlier checkpoint."
    )


def require_storable(checkpoint: Checkpoint, *, float8: bool) -> None:
    for name, tensor in checkpoint.tensors.items():
        if tensor.dtype not in CODES or (tensor.dtype in FLOAT8 and not float8):
            other = "--to paddle" if tensor.dtype in FLOAT8 else "another format"
            raise UnsupportedError(
                f"Tensor {name!r} is {tensor.dtype}, which Paddle would not load as such from "
                f"these files. Use {other}, or leave it out with --exclude."
            )


def pickled(shard: Shard) -> Instance:
    dtype = Instance(_DTYPE, ("<" + CODES[shard.tensor.dtype],))
    return Instance(_RECONSTRUCT, _EMPTY_ARRAY, state=(1, shard.shape, dtype, False, shard))


def read_state(file: StoredFile) -> Checkpoint:
    return checkpoint_of(load_dict(file), file)


def load_dict(file: StoredFile) -> dict[Any, Any]:
    root = load_file(file)
    if type(root) is not dict:
        raise DamagedCheckpointError(
            f"{file.url} is a pickle, but of no dict. Name a state dict that Paddle saved."
        )
    return root


def checkpoint_of(state: dict[Any, Any], file: StoredFile) -> Checkpoint:
    entries = {key: value for key, value in state.items() if key not in (_PROGRAM_NAMES, _SLICED)}
    flat = flatten(entries, file.url, is_array)
    checkpoint = Checkpoint(
        "paddle", file.url, [file], values=flat.values, paths=flat.paths, skipped=flat.skipped
    )
    for name, value in flat.tensors.items():
        checkpoint.tensors[name] = locate(name, value, file, checkpoint)
    sliced = state.get(_SLICED)
    for name, record in sliced.items() if type(sliced) is dict else ():
        _join_slices(checkpoint, str(name), record)
    return checkpoint


def _join_slices(checkpoint: Checkpoint, name: str, record: object) -> None:
    """Put a sliced array together again.

    Protocols 2 and 3 hold an array of over 1 GiB as flat slices under names of their own.
    """
    where, tensors = f"Tensor {name!r} in {checkpoint.url}", checkpoint.tensors
    match record:
        case {"OriginShape": shape, "slices": list(keys)}:
            shape = checked_shape(shape, where)
            slices = [tensors.pop(key) for key in keys if type(key) is str and key in tensors]
            kinds = {(part.ndim, part.dtype) for part in slices}
            whole = sum(part.size for part in slices) == math.prod(shape)
            if whole and len(kinds) == 1 and slices[0].ndim == 1:
                tensors[name] = remap.reshape(remap.concatenate(slices, 0), shape)
                return
    raise DamagedCheckpointError(f"{where} lacks some of its slices. Copy the file again.")


def file_image(
    name: str, shards: list[Shard], values: Mapping[str, Any] | None = None
) -> FileImage:
    state = {shard.name: pickled(shard) for shard in shards}
    return FileImage(name, emitter.segments({**state, **(values or {})}))
