"""Conversions whose bits no release may change, and a digest of each.

`python -m tests.support.recorded_bits` prints the digests that the importable package gives.
Those in tests/compute/recorded_bits.json are of the first release, which computed with numpy and
ml_dtypes. Adapters are not among them, since their last bits are those of the machine's BLAS.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import xxhash

import ray_reshard
from tests.support.models import Bench
from tests.support.quantised import BF16, FORMS, floats, quantised

SCHEMES = ("fp8", "fp8-channel", "int8")
# Their scales are chosen better than the first release did. test_quantize.py has the rules.
IMPROVED = ("int4", "mxfp4", "nvfp4")
MIXED = (BF16, np.float32, np.float16)


def awkward(shape, dtype, seed=0):
    """Rows of very different sizes, with zeros of both signs, ties and subnormals."""
    rng = np.random.default_rng(seed)
    values = rng.normal(0, 1, shape) * 2.0 ** rng.integers(-22, 6, (shape[0], 1))
    values[::7] = np.round(values[::7] * 16) / 16
    values[1, :40], values[2], values[3] = -0.0, 0.0, values[3] * 1e-33
    return values.astype(dtype)


def cases(bench):
    """Yield a name, and what `load` is called with."""
    for dtype in (BF16, np.float16, np.float32):
        kind = np.dtype(dtype).name
        tensors = [
            {"a.weight": awkward((300, 1216), dtype, n), "b.weight": awkward((33, 64), dtype, n)}
            for n in range(3)
        ]
        sources = [bench.source(each, {}) for each in tensors]
        for scheme in SCHEMES if dtype is BF16 else ("fp8", "int8"):
            yield f"{kind} to {scheme}", sources[0], {"quantize": scheme}
        yield f"mean of two {kind}", sources[:2], {}
        if dtype is not np.float16:
            yield f"weighted mean of three {kind}", sources, {"weights": [0.3, 1, 2.7]}
    yield "mean to int8", sources[:2], {"quantize": "int8"}
    doubles = [bench.source({"w": awkward((40, 50), np.float64, n)}) for n in range(4)]
    yield "weighted mean of four float64", doubles, {"weights": [0.1, 2, 3, 4]}
    yield "mean of mixed types", [bench.source({"w": awkward((40, 50), t)}) for t in MIXED], {}
    tuned = bench.source(*floats(seed=5, layers=1))
    for name, form in FORMS.items():
        if name.startswith("modelopt"):  # The first release did not read it.
            continue
        source = bench.source(*quantised(form, layers=1))
        yield f"{name} to bfloat16", source, {"dequantize": True}
        if name not in IMPROVED:
            yield f"like {name}", tuned, {"quantize": source}


def digest(source, options):
    found = xxhash.xxh3_64()
    for name, array in sorted(ray_reshard.load(source, **options).items()):
        found.update(f"{name}{array.dtype.name}{array.shape}".encode() + array.tobytes())
    return found.hexdigest()


def digests(folder, wanted=None):
    each = cases(Bench(folder))
    return {name: digest(*case) for name, *case in each if wanted is None or name in wanted}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(digests(Path(scratch), sys.argv[1:] or None), indent=1))
