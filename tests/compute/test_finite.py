"""No run makes a NaN or an infinity. Those that are only copied or cast stay as they are."""

import json

import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.errors import DamagedCheckpointError, UnsupportedError, UsageError
from tests.support.command import run
from tests.support.quantised import BF16, FP8, adapter_for
from tests.support.tensors import assert_same_bits, load_file, load_whole, save_file

WEIGHT = "q_proj.weight"
FP8_CONFIG = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def weight(value=None, dtype=BF16):
    array = np.random.default_rng(0).normal(0, 0.05, (40, 64)).astype(dtype)
    if value is not None:
        array[17, 5] = value
    return array


@pytest.mark.parametrize(
    ("stored", "value", "wanted"),
    [("f4", 65520, "fp16"), (BF16, -7e4, "fp16"), ("f4", 3.4e38, "bf16"), ("f8", 1e39, "fp32")],
)
def test_a_cast_that_overflows_stops_the_run(bench, tmp_path, stored, value, wanted):
    source = bench.source({"fine": weight(dtype=stored), "large": weight(value, stored)})
    result = run("convert", source, tmp_path / "out", "--dtype", wanted, status=1)
    assert all(words in result.stderr for words in ("'large'", str(source), "too large", "--dtype"))
    assert not [*tmp_path.glob("out/**/*.safetensors")]
    with pytest.raises(DamagedCheckpointError, match=r"'large'.*too large"):
        ray_reshard.load(source, dtype=wanted)


def test_what_is_copied_or_cast_keeps_its_nans_and_infinities(bench):
    mask = np.float32([[0, -np.inf, np.inf, np.nan, 65519]])
    source = bench.source({"mask": mask})
    assert_same_bits(bench.whole(source), {"mask": mask})
    for name, dtype in (("fp16", "f2"), ("bf16", BF16), ("fp64", "f8")):
        assert_same_bits(bench.whole(source, dtype=name), {"mask": mask.astype(dtype)})


@pytest.mark.parametrize("more", [{}, {"quantize": "int8"}])
@pytest.mark.parametrize(("dtype", "value"), [(BF16, np.nan), (BF16, -np.inf), ("f8", np.nan)])
def test_a_mean_names_the_source_that_is_not_finite(bench, tmp_path, dtype, value, more):
    sources = [bench.source({WEIGHT: weight(each, dtype)}) for each in (None, value, None)]
    with pytest.raises(DamagedCheckpointError, match=rf"'{WEIGHT}' of {sources[1]}/.*NaN"):
        ray_reshard.average(sources, tmp_path / "out", weights=[1, 0, 1], **more)
    assert not [*tmp_path.glob("out/**/*.safetensors")]


@pytest.mark.parametrize("dtype", [BF16, np.float64])
def test_an_infinity_that_all_sources_have_stays_in_their_mean(bench, dtype):
    sources = [bench.source({"mask": np.array([n, -np.inf], dtype)}) for n in (1, 2)]
    found = ray_reshard.load(sources, weights=[2, -1])
    assert_same_bits(found, {"mask": np.array([0, -np.inf], dtype)})
    with pytest.raises(DamagedCheckpointError, match="NaN"):
        ray_reshard.load([bench.source({"w": weight(np.nan, dtype)}) for _ in range(2)])


@pytest.mark.parametrize("weights", ["1e308,1e308", "1e39,1", "1e-46,1e-46", "1e-40,1e-40"])
def test_weights_past_float32_are_refused(bench, tmp_path, weights):
    source = bench.source({WEIGHT: weight()})
    with pytest.raises(UsageError, match="near 1"):
        ray_reshard.average([source] * 2, tmp_path / "out", weights=json.loads(f"[{weights}]"))


@pytest.mark.parametrize(("dtype", "value"), [("f2", 6e4), (BF16, 3e38), ("f8", 1e308)])
def test_a_mean_that_overflows_stops_the_run(bench, dtype, value):
    sources = [bench.source({WEIGHT: weight(sign * value, dtype)}) for sign in (1, -1)]
    with pytest.raises(DamagedCheckpointError, match="too large"):
        ray_reshard.load(sources, weights=[2, -1])


@pytest.mark.parametrize("more", [{}, {"quantize": "int8"}])
@pytest.mark.parametrize("factor", ["lora_A", "lora_B", "lora_magnitude_vector"])
def test_a_nan_in_an_adapter_is_blamed_on_it(bench, tmp_path, factor, more):
    tensors, is_dora = {WEIGHT: weight()}, "magnitude" in factor
    adapter = adapter_for(tensors, tmp_path / "adapter", use_dora=is_dora)
    factors = {n: a.copy() for n, a in load_file(adapter / "adapter_model.safetensors").items()}
    if is_dora:
        factors["base_model.model.q_proj.lora_magnitude_vector"] = np.ones(40, "f4")
    next(array for name, array in factors.items() if factor in name).flat[3] = np.nan
    save_file(adapter / "adapter_model.safetensors", factors)
    with pytest.raises(DamagedCheckpointError, match=rf"'{WEIGHT}' of {adapter}/.*NaN"):
        bench.convert(bench.source(tensors), adapter=adapter, **more)


@pytest.mark.parametrize(
    ("settings", "dtype", "error"),
    [
        ({"lora_alpha": 1e40}, BF16, UnsupportedError),
        ({"alpha_pattern": {"q_proj": -1e40}}, BF16, UnsupportedError),
        ({"lora_alpha": 1e30}, "f2", DamagedCheckpointError),
    ],
)
def test_an_adapter_that_is_too_strong_stops_the_run(bench, tmp_path, settings, dtype, error):
    tensors = {WEIGHT: weight(dtype=dtype)}
    adapter = adapter_for(tensors, tmp_path / "adapter", **settings)
    with pytest.raises(error, match="infinit"):
        bench.convert(bench.source(tensors), adapter=adapter)


def test_dora_does_not_zero_a_row_whose_norm_overflows(bench, tmp_path):
    tensors = {WEIGHT: weight(1e30)}
    adapter = adapter_for(tensors, tmp_path / "adapter", use_dora=True)
    lengths = {"base_model.model.q_proj.lora_magnitude_vector": np.ones(40, "f4")}
    save_file(file := adapter / "adapter_model.safetensors", load_file(file) | lengths)
    with pytest.raises(DamagedCheckpointError, match="too large"):
        bench.convert(bench.source(tensors), adapter=adapter)


@pytest.mark.parametrize(
    ("scale", "dtype", "cause"),
    [(np.nan, "bf16", "scale"), (1e37, "fp32", "too large"), (1e3, "fp16", "too large")],
)
def test_dequantizing_makes_none_either(bench, scale, dtype, cause):
    tensors = {WEIGHT: weight(448, FP8), f"{WEIGHT}_scale_inv": np.float32([[scale]])}
    with pytest.raises(DamagedCheckpointError, match=rf"'{WEIGHT}'.*{cause}"):
        bench.convert(bench.source(tensors, FP8_CONFIG), dequantize=True, dtype=dtype)


def test_a_code_that_is_nan_is_dequantized_as_it_would_be_cast(bench):
    tensors = {WEIGHT: weight(np.nan, FP8), f"{WEIGHT}_scale_inv": np.float32([[2]])}
    found = load_whole(bench.convert(bench.source(tensors, FP8_CONFIG), dequantize=True))
    assert_same_bits(found, {WEIGHT: (tensors[WEIGHT].astype("f4") * 2).astype(BF16)})


def test_an_overflow_on_the_way_into_a_computation_stops_the_run(bench):
    with pytest.raises(DamagedCheckpointError, match=rf"'{WEIGHT}'.*too large for float32"):
        bench.convert(bench.source({WEIGHT: weight(1e300, "f8")}), quantize="fp8")


@pytest.mark.parametrize("factor", ["lora_A", "lora_B"])
def test_a_mean_of_adapters_names_the_one_with_a_nan(tmp_path, factor):
    sound, bad = (adapter_for({WEIGHT: weight()}, tmp_path / name) for name in ("sound", "bad"))
    factors = {n: a.copy() for n, a in load_file(bad / "adapter_model.safetensors").items()}
    next(array for name, array in factors.items() if factor in name).flat[3] = np.nan
    save_file(bad / "adapter_model.safetensors", factors)
    with pytest.raises(DamagedCheckpointError, match=rf"of {bad}/.*NaN"):
        ray_reshard.average([sound, bad], tmp_path / "out", to="peft")
