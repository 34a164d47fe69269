"""vLLM's loaders for quantised models, on a CPU: `python vllm_quantised.py JOBS.json`.

The jobs are those of vllm_peer.py, each with a `task`. Every rank leaves `rank-N.json` in `saved`.

- `trace` finds which tensors each layer is filled from, and whether it asks the config.
- `reference` loads an unquantised model, for the jobs that follow.
- `compare` loads a quantised one, dequantises what was loaded with plain torch, and measures each
  tensor's distance from the reference.
"""

import json
import re
import sys
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from unittest.mock import MagicMock

import torch
import vllm_peer
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.registry import ModelRegistry
from vllm.utils.torch_utils import set_default_torch_dtype

QUANTIZATION = "vllm.model_executor.layers.quantization"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
FIRST_MARK = 0x4400
"""Matrices are filled with the bf16 numbers from 512 upwards, which tell them apart."""
SCALES = re.compile(
    r"(weight|input)_(global_)?(scale(_inv)?|shape)$|\._?(q|k|v|prob)_(scale|zero_point)$"
)
reference = {}


def without_quantised_kernels():
    """Which kernel a GPU would choose changes no parameter until after loading."""
    tensors = "compressed_tensors.compressed_tensors"
    experts = ("w4a4_nvfp4", "w8a8_fp8", "w8a8_int8", "wna16")
    for name in (
        "fp8",
        "mxfp4",
        tensors,
        *(f"{tensors}_moe.compressed_tensors_moe_{e}" for e in experts),
    ):
        import_module(f"{QUANTIZATION}.{name}")
    for name, module in list(sys.modules.items()):
        for key in list(vars(module)) if name.startswith(QUANTIZATION) else ():
            if re.fullmatch(r"init_\w+_kernel|choose_mp_linear_kernel", key):
                setattr(module, key, MagicMock(return_value=MagicMock(__name__="Kernel")))
            elif re.fullmatch(r"select_\w+_moe_backend", key):
                setattr(module, key, lambda *_, **__: (MagicMock(), MagicMock()))
    # As on a GPU: Marlin, which alone takes a scale for each row, or else Triton.
    integers = sys.modules[f"{QUANTIZATION}.{tensors}_moe.compressed_tensors_moe_wna16"]

    def select(config, quant_config, **_):
        fits = integers.check_moe_marlin_supports_config(
            config, quant_config.group_size or -1, True
        )
        return integers.WNA16MoEBackend["MARLIN" if fits else "TRITON"], MagicMock()

    integers.select_wna16_moe_backend = select
    config = sys.modules[f"{QUANTIZATION}.{tensors}"].CompressedTensorsConfig
    config._check_scheme_supported = staticmethod(lambda *_, **__: True)
    type(vllm_peer.current_platform).supported_quantization = []


def loaded(config, *, marked=False):
    """Return the model as its loader leaves it, and the names of the matrices that it was given."""
    names = []

    def mark(name, tensor):
        if not (marked and tensor.is_floating_point()):
            return tensor
        if tensor.ndim < 2:
            return torch.zeros_like(tensor)
        names.append(name)
        bits = torch.full(tensor.shape, FIRST_MARK + len(names) - 1, dtype=torch.int16)
        return bits.view(torch.bfloat16).to(tensor.dtype)

    config.compilation_config.static_forward_context.clear()  # It has the last model's layers.
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        model = initialize_model(vllm_config=config)
        for parameter in model.parameters():
            parameter.data.zero_()
        stored = get_model_loader(config.load_config).get_all_weights(config.model_config, model)
        model.load_weights((name, mark(name, tensor)) for name, tensor in stored)
    return model, names


def marks(tensor, names):
    """Return for each element its tensor's place in `names`, or the length of that."""
    places = tensor.data.bfloat16().view(torch.int16).long() - FIRST_MARK
    return places.where((places >= 0) & (places < len(names)), len(names))


def trace(config):
    def ask(layer, prefix):
        if isinstance(layer, LinearBase | RoutedExperts):
            layer.asked_as = prefix
            is_linear = isinstance(layer, LinearBase)
            return (
                UnquantizedLinearMethod()
                if is_linear
                else UnquantizedFusedMoEMethod(layer.moe_config)
            )
        return None

    config.quant_config.get_quant_method = ask
    model, names = loaded(config, marked=True)
    layers = []
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.ndim < 2 or not parameter.numel():
                continue
            rows = marks(parameter, names).flatten(0, -2)[:, 0]
            sizes = getattr(module, "output_partition_sizes", [len(rows)])
            parts = rows.split(sizes) if sum(sizes) == len(rows) else [rows]
            places = [place for part in parts for place in part.unique_consecutive().tolist()]
            layers.append(
                {
                    "asked_as": getattr(module, "asked_as", None),
                    "experts": isinstance(module, RoutedExperts),
                    "sources": [names[place] for place in places if place < len(names)],
                }
            )
    return layers


def declare(job):
    """Leave what a class says that it fuses, which needs no model."""
    config = json.loads(Path(job["model"], "config.json").read_text())
    model_class = ModelRegistry._try_load_model_cls(config["architectures"][0])
    if fused := getattr(model_class, "packed_modules_mapping", None):
        Path(job["saved"], "declared.json").write_text(json.dumps([*fused.values()]))


def remember(config):
    marked, names = loaded(config, marked=True)
    reference.clear()
    reference["origins"] = {name: marks(each, names) for name, each in floats(marked).items()}
    reference.update(names=names, values=floats(loaded(config)[0]))
    return {}


def floats(model):
    """Return the weights that a kernel would compute with."""
    found = {}
    for path, module in model.named_modules():
        own = {name: each.data for name, each in module.named_parameters(recurse=False)}
        for name, tensor in own.items():
            stem = name.removesuffix("_packed")
            scales = own.get(f"{stem}_scale_inv", own.get(f"{stem}_scale"))
            if scales is not None and stem.endswith("weight"):
                found[f"{path}.{stem}"] = dequantised(module, own, stem, tensor, scales)
            elif not SCALES.search(f".{name}"):
                found[f"{path}.{name}"] = tensor.float()
    return found


def dequantised(module, own, stem, codes, scales):
    if codes.dtype == torch.uint8:
        values = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
    elif codes.dtype == torch.int32:
        bits = getattr(module, "scheme", module.quant_method).num_bits
        lanes = codes[..., None] >> torch.arange(0, 32, bits) & (1 << bits) - 1
        values = lanes.flatten(-2).float() - (1 << bits - 1)
    else:
        values = codes.float()
    scales = 2.0 ** (scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    block = [
        length // count for length, count in zip(values.shape[-2:], scales.shape[-2:], strict=True)
    ]
    if getattr(module, "weight_block_size", None):
        block = getattr(module.quant_method, "scale_block_size", None) or module.weight_block_size
    grid = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    values = values * grid[..., : values.shape[-2], : values.shape[-1]]
    if (wide := own.get(f"{stem}_global_scale")) is not None:
        # A kernel takes one for a fused layer: the largest, or for an expert that of its gate.
        values /= wide.max() if codes.ndim == 2 else wide.reshape(len(codes), -1)[:, :1, None]
    return values


def without_padding(actual, expected):
    """For MXFP4, vLLM widens the experts with zeros: after each branch, or after the last row."""
    if actual.ndim < 2 or actual.shape == expected.shape:
        return actual
    corner = tuple(map(slice, expected.shape))
    if actual[corner].count_nonzero() < actual.count_nonzero():
        halves = actual.unflatten(1, (2, -1))[:, :, : expected.shape[1] // 2].flatten(1, 2)
        assert halves.count_nonzero() == actual.count_nonzero()
        actual = halves
    return actual[corner]


def compare(config):
    """Return the squares of each tensor's error and size, under vLLM's key if it is no matrix."""
    actual, names = floats(loaded(config)[0]), reference["names"]
    squares = defaultdict(lambda: torch.zeros(2))
    for key, expected in reference["values"].items():
        assert key in actual, f"{key} is not among {[*actual]}"
        if ".experts." in key:
            actual[key] = without_padding(actual[key], expected)
        if key.endswith("w2_weight"):  # Columns of padding meet only zeros, whatever they hold.
            actual[key] *= expected.ne(0).any(1, keepdim=True)
        assert actual[key].shape == expected.shape, (key, actual[key].shape, expected.shape)
        places = reference["origins"][key].flatten()
        error = (actual[key] - expected).where(actual[key] != expected, 0)
        sums = [
            torch.bincount(places, each.flatten().square(), len(names) + 1)
            for each in (error, expected.nan_to_num(0, 0, 0))
        ]
        for place in (sums[0] + sums[1]).nonzero().flatten().tolist():
            squares[[*names, key][place]] += torch.stack([sums[0][place], sums[1][place]])
    return {name: pair.tolist() for name, pair in squares.items()}


def perform(job, config):
    result = {"trace": trace, "reference": remember, "compare": compare}[job["task"]](config)
    Path(job["saved"], f"rank-{torch.distributed.get_rank()}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    without_quantised_kernels()
    jobs = json.loads(Path(sys.argv[1]).read_text())
    vllm_peer.main(jobs, perform)
    for job in jobs:
        if job["task"] == "trace":
            declare(job)
