"""The record of a finished target: its plan, its files and their checksums."""

import io
from collections.abc import Sequence

import msgspec
import numpy as np

from ray_reshard.core.arrays import Ints
from ray_reshard.planner.segments import Segments, file_of, offset_of

FOLDER = ".ray-reshard"
RECEIPT = f"{FOLDER}/receipt.json"
CHECKSUMS = f"{FOLDER}/checksums.parquet"
VERSION = 1


class Receipt(msgspec.Struct):
    version: int
    format: str
    plan: str
    files: dict[str, int]


def encode_checksums(segments: Segments, stretches: Ints, checksums: Sequence[int]) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    order = np.argsort(stretches[0])
    start, stop = stretches[:, order]
    table = pa.table(
        {
            "file": pa.array(segments.names, pa.string()).take(file_of(start)),
            "tensor": pa.array(segments.names_at(start), pa.string()),
            "offset": offset_of(start),
            "length": stop - start,
            "xxh3": np.array(checksums, dtype=np.uint64)[order],
        }
    )
    buffer = io.BytesIO()
    pq.write_table(table, buffer)
    return buffer.getvalue()
