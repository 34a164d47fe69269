"""--quantize against numpy. tests/interop/test_quantisation.py has libraries load them."""

import json

import ml_dtypes
import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.errors import DamagedCheckpointError, UnsupportedError, UsageError
from ray_reshard.options import SCHEMES
from tests.support.command import run
from tests.support.quantised import BF16, FP8, e2m1, floats, lanes
from tests.support.tensors import assert_same_bits, load_whole

every_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 0.05, shape).astype(BF16)


def test_fp8_is_deepseeks_with_ragged_edges(bench):
    weight = normal(300, 2200)
    exact, codes, scales = weight.astype("f4"), np.empty(weight.shape, FP8), np.empty((3, 18), "f4")
    for row, column in np.ndindex(scales.shape):
        block = np.s_[128 * row : 128 * row + 128, 128 * column : 128 * column + 128]
        scales[row, column] = abs(exact[block]).max() / np.float32(448)
        codes[block] = exact[block] / scales[row, column]
    result = bench.whole(bench.source({"w.weight": weight}), quantize="FP8")
    assert_same_bits(result, {"w.weight": codes, "w.weight_scale_inv": scales})


def test_integers_are_rounded_to_nearest_with_the_stored_scale(bench):
    weight = normal(40, 192)
    source, exact = bench.source({"w.weight": weight}), weight.astype("f4")
    result = bench.whole(source, quantize="int4")
    groups = exact.astype("f8").reshape(40, 3, 64)
    scales = np.maximum(groups.max(axis=2) / 7.5, groups.min(axis=2) / -8.5).astype(BF16)
    assert result["w.weight_scale"].tobytes() == scales.tobytes()
    expected = np.rint(exact / scales.astype("f4").repeat(64, 1)).clip(-8, 7)
    np.testing.assert_array_equal(lanes(result["w.weight_packed"], 4) - 8, expected)
    result = bench.whole(source, quantize="int8")
    expected = np.rint(exact / result["w.weight_scale"].astype("f4")).clip(-128, 127)
    np.testing.assert_array_equal(result["w.weight"], expected)


def test_fp4_rounds_every_value_as_ml_dtypes_does(bench):
    values = np.arange(1 << 16, dtype="u2").view(BF16)
    weight = np.resize(values[abs(values.astype("f4")) < 7], (1100, 32))
    weight[:, 0] = 4
    result = bench.whole(bench.source({"w.weight": weight}), quantize="mxfp4")
    assert (result["w.weight_scale"] == 127).all()
    codes = e2m1(result["w.weight_packed"])
    assert codes.tobytes() == weight.astype("f4").astype(codes.dtype).tobytes()


def test_nvfp4_has_one_global_scale_for_what_is_served_fused(bench):
    tensors, config = floats(layers=1)
    source = bench.source(tensors, config)
    result = bench.whole(source, quantize="nvfp4")
    for group in (["q", "k", "v"], ["gate", "up"], ["o"], ["down"]):
        names = [name for name in tensors for kind in group if f".{kind}_proj" in name]
        largest = max(abs(tensors[name].astype("f4")).max() for name in names)
        assert {result[f"{name}_global_scale"].item() for name in names} == {2688 / largest}
    rounded = sum(array.nbytes for name, array in tensors.items() if "_proj" in name)
    assert ray_reshard.plan(source, quantize="nvfp4").first_pass_bytes == pytest.approx(
        rounded, rel=0.01
    )
    assert "first pass" in run("plan", source, "--quantize", "nvfp4").stdout


@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_nvfp4_takes_the_best_of_eight_scales_for_each_block(bench, dtype):
    weight = np.random.default_rng(0).normal(0, 0.05, (37, 2352)).astype(dtype)
    result = bench.whole(bench.source({"w.weight": weight}), quantize="nvfp4")
    blocks, wide = weight.astype("f4").reshape(37, -1, 16), result["w.weight_global_scale"]

    def rounded(codes):
        scales = codes.astype("u1").view(FP8).astype("f4")[..., None] / wide
        levels = (blocks / scales).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
        return levels, np.square(levels.astype("f8") * scales - blocks).sum(axis=2)

    plain = (abs(blocks).max(axis=2) / np.float32(6) * wide).astype(FP8).view("u1").astype(int)
    tried = [np.where(plain < 126, plain + step, 126).clip(1, 126) for step in range(-1, 7)]
    least = np.min([rounded(codes)[1] for codes in tried], axis=0)
    levels, errors = rounded(result["w.weight_scale"].view("u1"))
    assert e2m1(result["w.weight_packed"]).tobytes() == levels.tobytes()
    np.testing.assert_allclose(errors, least, rtol=1e-4)
    assert errors.sum() < 0.76 * rounded(plain)[1].sum()


def test_mxfp4_takes_half_the_scale_where_that_errs_less(bench):
    weight = normal(200, 1056)
    result = bench.whole(bench.source({"w.weight": weight}), quantize="mxfp4")
    blocks = weight.astype("f8").reshape(200, -1, 32)

    def rounded(exponents):
        scales = 2.0 ** exponents[..., None]
        levels = (blocks / scales).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
        return levels, (abs(levels.astype("f8") * scales - blocks) ** 2.375).sum(axis=2)

    plain = np.floor(np.log2(abs(blocks).max(axis=2) / 3.5))
    chosen = result["w.weight_scale"].astype(int) - 127
    levels, errors = rounded(chosen)
    assert e2m1(result["w.weight_packed"]).tobytes() == levels.tobytes()
    assert {*np.unique(chosen - plain)} == {-1, 0}
    np.testing.assert_allclose(errors, np.minimum(rounded(plain)[1], rounded(plain - 1)[1]), 1e-4)


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
def test_fp4_loses_nothing_when_it_rounds_its_own_result_again(bench, scheme):
    first = bench.convert(bench.source({"w.weight": normal(64, 512)}, {}), quantize=scheme)
    second = bench.convert(first, quantize=scheme, dtype="fp32")
    once, twice = (bench.whole(each, dequantize=True, dtype="fp32") for each in (first, second))
    np.testing.assert_allclose(twice["w.weight"], once["w.weight"], rtol=1e-6)


@every_scheme
def test_errors_are_reported_and_zeros_stay_zeros(bench, tmp_path, scheme):
    tensors = {"a.weight": normal(256, 256), "b.weight": np.zeros((130, 128), BF16)}
    tensors["a.weight"][:128, :128] = 0
    source = bench.source(tensors, {})
    report = ray_reshard.convert(source, tmp_path / "out", quantize=scheme)
    assert all(np.isfinite(a.astype("f4")).all() for a in load_whole(tmp_path / "out").values())
    back, exact = bench.whole(tmp_path / "out", dequantize=True, dtype="fp32"), tensors["a.weight"]
    assert not back["b.weight"].any()
    assert not back["a.weight"][:128, :128].any()
    error = np.linalg.norm(back["a.weight"] - exact) / np.linalg.norm(exact.astype("f4"))
    assert report.relative_errors == {"a.weight": pytest.approx(error, rel=0.01), "b.weight": 0}
    assert ray_reshard.diff(source, tmp_path / "out", quantize=scheme).equal
    assert ray_reshard.diff(source, tmp_path / "out", dequantize=True, atol=0.06).equal
    assert not ray_reshard.diff(source, tmp_path / "out", dequantize=True, atol=1e-5).equal


@every_scheme
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_weight_that_is_not_finite_stops_the_run(bench, tmp_path, scheme, value):
    weight = normal(64, 64)
    weight[40, 3] = value
    with pytest.raises(DamagedCheckpointError, match=r"'w.weight'.*NaN or infinity"):
        ray_reshard.convert(bench.source({"w.weight": weight}), tmp_path / "out", quantize=scheme)
    assert not [*(tmp_path / "out").glob("*.safetensors")]


def test_embeddings_heads_norms_routers_and_towers_stay(bench):
    kept = ["embed_tokens", "wte", "lm_head", "mlp.gate", "moe.router", "visual.blocks.0.attn.qkv"]
    kept += ["mlp.shared_expert_gate", "vision_tower.fc1", "multi_modal_projector.linear_1"]
    taken = ["mlp.gate_proj", "mlp.shared_expert.up_proj", "attention.output.dense"]
    tensors = {f"model.{name}.weight": normal(32, 32) for name in kept + taken}
    tensors |= {"model.norm.weight": normal(32), "model.mixer.A_log": normal(32, 32)}
    target = bench.convert(bench.source(tensors, {}), quantize="fp8")
    rounded = {name for name, array in load_whole(target).items() if array.dtype == FP8}
    assert rounded == {f"model.{name}.weight" for name in taken}
    stated = json.loads((target / "config.json").read_text())["quantization_config"]
    assert {f"model.{name}" for name in kept} <= {*stated["modules_to_not_convert"]}


@pytest.mark.parametrize(
    "cut",
    [{}, {"layout": {"mesh": {"tp": 4}, "rules": [{"match": "*.weight", "shard": [None, "tp"]}]}}],
)
@pytest.mark.parametrize("scheme", ["fp8", "fp8-channel", "int4"])
def test_a_weight_and_its_scales_come_from_one_read_that_the_plan_counts(
    bench, tmp_path, reads, scheme, cut
):
    weight = normal(1024, 4096)
    source = bench.source({f"{n}.weight": weight for n in range(5)})
    plan = ray_reshard.plan(source, quantize=scheme, **cut)
    report = ray_reshard.convert(source, tmp_path / "out", quantize=scheme, **cut)
    assert plan.read_requests == report.read_requests == len(reads)
    assert plan.bytes_to_read == report.bytes_read == sum(reads) <= 1.1 * 5 * weight.nbytes


@pytest.mark.parametrize("scheme", ["fp8", "int4", "nvfp4"])
@pytest.mark.parametrize("outlier", [1, 300])
def test_the_error_of_a_large_weight_is_true_also_with_an_outlying_row(
    bench, tmp_path, scheme, outlier
):
    weight = normal(512, 2048)
    weight[3] *= BF16(outlier)
    report = ray_reshard.convert(
        bench.source({"w.weight": weight}), tmp_path / "q", quantize=scheme
    )
    back = ray_reshard.load(tmp_path / "q", dequantize=True, dtype="fp32")["w.weight"]
    error = np.linalg.norm(back - weight) / np.linalg.norm(weight.astype("f4"))
    assert report.relative_errors["w.weight"] == pytest.approx(error, rel=0.01)


def test_the_command_names_the_worst_error(bench, tmp_path):
    source = bench.source(*floats())
    result = run("convert", source, tmp_path / "out", "--quantize", "int8")
    errors = ray_reshard.convert(source, tmp_path / "again", quantize="int8").relative_errors
    assert "Quantised 14 weights" in result.stdout
    assert f"The worst is {max(errors, key=errors.get)}," in result.stdout


def test_what_cannot_be_done_is_refused(bench):
    source = bench.source(*floats())
    with pytest.raises(UsageError, match="one of fp8, fp8-channel"):
        bench.convert(source, quantize="fp7")
    with pytest.raises(UsageError, match="holds no quantised"):
        bench.convert(source, quantize="fp8", to="megatron")
    with pytest.raises(UnsupportedError, match="no quantised weights"):
        bench.convert(source, quantize=source)
    with pytest.raises(UnsupportedError, match=r"layers\.1.*same model"):
        bench.convert(
            source, quantize=bench.convert(bench.source(*floats(layers=1)), quantize="int8")
        )
    with pytest.raises(UnsupportedError, match="nothing to round"):
        bench.convert(bench.source({"norm.weight": normal(8)}), quantize="fp8")
