"""Element types. The copy kernel needs only their width, unless it casts."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, slots=True)
class DType:
    """`name` is what numpy, ml_dtypes and torch call it; `code` is its place in `DTYPES`."""

    code: int
    name: str
    safetensors: str
    size: int

    def __str__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return "float" in self.name

    def to_numpy(self) -> np.dtype[Any]:
        if self.name.startswith(("bfloat", "float8")):
            import ml_dtypes  # Slow to import, and a plain copy never needs it.

            scalar: type[np.generic] = getattr(ml_dtypes, self.name)
            return np.dtype(scalar)
        return np.dtype(self.name)


DTYPES = tuple(
    DType(code, *fields)
    for code, fields in enumerate(
        [
            ("uint8", "U8", 1),
            ("int8", "I8", 1),
            ("bool", "BOOL", 1),
            ("uint16", "U16", 2),
            ("int16", "I16", 2),
            ("uint32", "U32", 4),
            ("int32", "I32", 4),
            ("uint64", "U64", 8),
            ("int64", "I64", 8),
            ("float16", "F16", 2),
            ("bfloat16", "BF16", 2),
            ("float32", "F32", 4),
            ("float64", "F64", 8),
            ("complex64", "C64", 8),
            ("float8_e4m3fn", "F8_E4M3", 1),
            ("float8_e5m2", "F8_E5M2", 1),
            ("float8_e4m3fnuz", "F8_E4M3FNUZ", 1),
            ("float8_e5m2fnuz", "F8_E5M2FNUZ", 1),
            ("float8_e8m0fnu", "F8_E8M0", 1),
        ]
    )
)
BY_NAME = {dtype.name: dtype for dtype in DTYPES}
BY_SAFETENSORS = {dtype.safetensors: dtype for dtype in DTYPES}
SIZE_BY_CODE = np.array([dtype.size for dtype in DTYPES], dtype=np.int64)
BYTE = BY_NAME["uint8"]
