"""Random weights in each scheme's stored form, and what they mean, in plain numpy.

Each maker takes a generator, outputs and inputs, and returns tensors by leaf. Each reader takes
those, or one rank's share of them, and returns the float32 matrix.
"""

import json
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.support.models import llama
from tests.support.tensors import load_file, save_file

BF16, FP8, E8M0 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
GROUP = 32
SIZES = {"hidden": 128, "heads": 4, "kv_heads": 2, "head": 32, "ffn": 192, "vocab": 96}


class Form(NamedTuple):
    settings: dict
    make: object
    read: object


def floats(seed=0, dtype=BF16, **sizes):
    """A Llama with weights of a usual size, and its config."""
    tensors, config = llama(**SIZES | sizes)
    rng = np.random.default_rng(seed)
    tensors = {name: rng.normal(0, 0.05, t.shape).astype(dtype) for name, t in tensors.items()}
    return tensors, config | {"torch_dtype": np.dtype(dtype).name}


def quantised(form, **sizes):
    """Return a Llama's tensors with its projections in this form, and its config."""
    (plain, config), rng, tensors = floats(**sizes), np.random.default_rng(1), {}
    for name, array in plain.items():
        parts = form.make(rng, *array.shape) if "_proj" in name else {"weight": array}
        tensors |= {name.removesuffix("weight") + leaf: part for leaf, part in parts.items()}
    return tensors, config | {"quantization_config": form.settings}


def meaning(form, tensors, dtype=np.float32):
    modules = {}
    for name, array in tensors.items():
        module, _, leaf = name.rpartition(".")
        modules.setdefault(module, {})[leaf] = array
    return {
        f"{module}.weight": (form.read(parts) if len(parts) > 1 else parts["weight"]).astype(dtype)
        for module, parts in modules.items()
    }


def adapter_for(tensors, folder, **settings):
    """Save an adapter of rank 4 and scaling 2 on every projection."""
    rng, factors = np.random.default_rng(2), {}
    for name, array in tensors.items():
        if "_proj" in name:
            module = f"base_model.model.{name.removesuffix('.weight')}"
            for factor, shape in (("A", (4, array.shape[1])), ("B", (array.shape[0], 4))):
                factors[f"{module}.lora_{factor}.weight"] = rng.normal(0, 0.05, shape).astype("f4")
    save_file(folder / "adapter_model.safetensors", factors)
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "added_later": None} | settings
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def with_adapter(tensors, folder):
    factors, merged = load_file(folder / "adapter_model.safetensors"), {}
    for name, array in tensors.items():
        up, down = (f"base_model.model.{name[:-7]}.lora_{factor}.weight" for factor in "BA")
        merged[name] = array.astype("f4") + (
            2 * factors[up] @ factors[down] if up in factors else 0
        )
    return merged


def words(rng, *shape):
    return rng.integers(0, 1 << 32, shape, dtype=np.uint32).view(np.int32)


def small(rng, *shape, dtype=BF16):
    return rng.uniform(0.001, 0.02, shape).astype(dtype)


def lanes(packed, bits, order=None):
    """Take the last axis apart, lowest bits first."""
    count = 8 * packed.itemsize // bits
    shifts = bits * np.array(order or range(count))
    codes = packed.astype(np.int64)[..., None] >> shifts & (1 << bits) - 1
    return codes.reshape(*packed.shape[:-1], -1)


def times(codes, scales):
    """Scales of equal blocks."""
    for axis in (-2, -1):
        scales = scales.repeat(codes.shape[axis] // scales.shape[axis], axis)
    return codes.astype("f4") * scales.astype("f4")


def e2m1(packed):
    return lanes(packed, 4).astype("u1").view(ml_dtypes.float4_e2m1fn)


def exponents(rng, *shape):
    return rng.integers(115, 125, shape, dtype=np.uint8)


def nibbles(rng, *shape):
    return rng.integers(0, 256, shape, dtype=np.uint8)


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def packed_integers(bits, symmetric):
    def make(rng, rows, columns):
        parts = {
            "weight_packed": words(rng, rows, columns * bits // 32),
            "weight_scale": small(rng, rows, columns // GROUP),
            "weight_shape": np.array([rows, columns]),
        }
        zeros = {"weight_zero_point": words(rng, rows * bits // 32, columns // GROUP)}
        return parts if symmetric else parts | zeros

    def read(parts):
        zeros = 1 << bits - 1
        if not symmetric:
            zeros = lanes(parts["weight_zero_point"].T, bits).T.repeat(GROUP, 1)
        return times(lanes(parts["weight_packed"], bits) - zeros, parts["weight_scale"])

    stated = compressed(num_bits=bits, type="int", group_size=GROUP, symmetric=symmetric)
    return Form(stated, make, read)


def gptq(bits, shuffled=False, version="gptq"):
    def make(rng, rows, columns):
        groups = np.arange(columns, dtype=np.int32) // GROUP
        return {
            "g_idx": rng.permutation(groups) if shuffled else groups,
            "qweight": words(rng, columns * bits // 32, rows),
            "qzeros": words(rng, columns // GROUP, rows * bits // 32),
            "scales": small(rng, columns // GROUP, rows, dtype=np.float16),
        }

    def read(parts):
        # A rank with columns in order has only its own groups.
        groups = parts["g_idx"] - (0 if shuffled else parts["g_idx"][0])
        zeros = (lanes(parts["qzeros"], bits) + (version == "gptq")) % (1 << bits)
        return times(lanes(parts["qweight"].T, bits) - zeros[groups].T, parts["scales"][groups].T)

    stated = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "sym": False}
    return Form(stated | {"desc_act": shuffled, "checkpoint_format": version}, make, read)


def _read_awq(parts):
    codes, zeros = (lanes(parts[n], 4, [0, 4, 1, 5, 2, 6, 3, 7]) for n in ("qweight", "qzeros"))
    return times(codes - zeros.repeat(GROUP, 0), parts["scales"]).T


def _fp8(rng, rows, columns):
    return rng.uniform(-448, 448, (rows, columns)).astype(FP8)


_FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [32, 32]}
FORMS = {
    "int4": packed_integers(4, symmetric=True),
    "int4 with zero points": packed_integers(4, symmetric=False),
    "packed int8": packed_integers(8, symmetric=False),
    "int2": packed_integers(2, symmetric=True),
    "gptq": gptq(4),
    "gptq v2 of 8 bits": gptq(8, version="gptq_v2"),
    "gptq in activation order": gptq(4, shuffled=True),
    "awq": Form(
        {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"},
        lambda rng, rows, columns: {
            "qweight": words(rng, columns, rows // 8),
            "qzeros": words(rng, columns // GROUP, rows // 8),
            "scales": small(rng, columns // GROUP, rows, dtype=np.float16),
        },
        _read_awq,
    ),
    "mxfp4": Form(
        compressed(num_bits=4, type="float", group_size=32),
        lambda rng, rows, columns: {
            "weight_packed": nibbles(rng, rows, columns // 2),
            "weight_scale": exponents(rng, rows, columns // 32),
        },
        lambda p: times(e2m1(p["weight_packed"]), p["weight_scale"].view(E8M0)),
    ),
    "nvfp4": Form(
        compressed(num_bits=4, type="float", group_size=16),
        lambda rng, rows, columns: {
            "weight_packed": nibbles(rng, rows, columns // 2),
            "weight_scale": rng.uniform(1, 448, (rows, columns // 16)).astype(FP8),
            "weight_global_scale": np.array([12345.6], "f4"),
        },
        lambda p: times(
            e2m1(p["weight_packed"]), p["weight_scale"].astype("f4") / p["weight_global_scale"]
        ),
    ),
    "modelopt nvfp4": Form(
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
        lambda rng, rows, columns: {
            "weight": nibbles(rng, rows, columns // 2),
            "weight_scale": rng.uniform(1, 448, (rows, columns // 16)).astype(FP8),
            "weight_scale_2": np.array(8.1e-5, "f4"),
            "input_scale": np.array(0.01, "f4"),
        },
        lambda p: times(e2m1(p["weight"]), p["weight_scale"].astype("f4") * p["weight_scale_2"]),
    ),
    "modelopt fp8": Form(
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        lambda rng, rows, columns: {
            "weight": _fp8(rng, rows, columns),
            "weight_scale": np.array(0.001, "f4"),
            "input_scale": np.array(0.01, "f4"),
        },
        lambda p: p["weight"].astype("f4") * p["weight_scale"],
    ),
    "deepseek v4 fp4": Form(
        _FP8_BLOCKS | {"scale_fmt": "ue8m0"},
        lambda rng, rows, columns: {
            "weight": nibbles(rng, rows, columns // 2).view("i1"),
            "scale": exponents(rng, rows, columns // 32).view(E8M0),
        },
        lambda p: times(e2m1(p["weight"].view("u1")), p["scale"]),
    ),
    "deepseek v4 fp8": Form(
        _FP8_BLOCKS | {"scale_fmt": "ue8m0"},
        lambda rng, rows, columns: {
            "weight": _fp8(rng, rows, columns),
            "scale": exponents(rng, rows // 32, columns // 32).view(E8M0),
        },
        lambda p: times(p["weight"], p["scale"]),
    ),
    "fp8 by block": Form(
        compressed(num_bits=8, type="float", block_structure=[32, 32]),
        lambda rng, rows, columns: {
            "weight": _fp8(rng, rows, columns),
            "weight_scale": small(rng, rows // 32, columns // 32),
        },
        lambda p: times(p["weight"], p["weight_scale"]),
    ),
    "fp8 by tensor": Form(
        compressed(num_bits=8, type="float", strategy="tensor"),
        lambda rng, rows, columns: {
            "weight": _fp8(rng, rows, columns),
            "weight_scale": np.array([0.001], "f4"),
        },
        lambda p: times(p["weight"], p["weight_scale"][None]),
    ),
    "int8 in groups with zero points": Form(
        compressed(num_bits=8, type="int", group_size=GROUP, symmetric=False),
        lambda rng, rows, columns: {
            "weight": nibbles(rng, rows, columns).view("i1"),
            "weight_scale": small(rng, rows, columns // GROUP),
            "weight_zero_point": nibbles(rng, rows, columns // GROUP).view("i1"),
        },
        lambda p: times(
            p["weight"].astype(int) - p["weight_zero_point"].repeat(GROUP, 1), p["weight_scale"]
        ),
    ),
}
