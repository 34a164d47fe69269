"""Models that ModelOpt and bitsandbytes saved mean to us what they mean to those libraries."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.errors import UnsupportedError
from tests.support.tensors import assert_same_bits, load_file, load_ranks, load_whole

BITSANDBYTES = [
    f"bitsandbytes-{name}" for name in ("nf4", "nf4-nested", "fp4", "fp4-nested-in-bf16", "int8")
]
MODELOPT = [
    f"modelopt-{name}"
    for name in (
        *("nvfp4", "nvfp4-of-32", "nvfp4-mlp", "nvfp4-stacks"),
        *("fp8", "fp8-rows", "fp8-blocks", "fp8-stacks", "mxfp8"),
    )
]
SETTINGS = "hf_quant_config.json"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder, peer = tmp_path_factory.mktemp("made"), Path(__file__).with_name("scripts")
    places = {"PYTHONPATH": f"{sys.prefix}/quantisers", "TORCHDYNAMO_DISABLE": "1"}
    command = [sys.executable, "-Wignore", peer / "quantisers_peer.py", folder]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | places)
    assert done.returncode == 0, done.stderr[-6000:]
    return folder


def original(made, name):
    return made / ("ragged" if name in BITSANDBYTES else "llama4" if "stacks" in name else "llama")


def meaning(made, name):
    plain = {key: array.astype("f4") for key, array in load_whole(original(made, name)).items()}
    return plain | load_file(made / f"{name}.safetensors")


def with_settings_apart(bench, folder):
    """As ModelOpt saved models up to its release 0.29."""
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    source = bench.source(load_whole(folder), config)
    (source / SETTINGS).write_bytes((folder / SETTINGS).read_bytes())
    return source


@pytest.fixture(params=[*MODELOPT, *(f"{name} apart" for name in MODELOPT if "mxfp8" not in name)])
def modelopt(request, bench, made):
    name, _, apart = request.param.partition(" ")
    return name, with_settings_apart(bench, made / name) if apart else made / name


def assert_is_read(bench, source, expected, plain):
    target = bench.convert(source, to="hf", dequantize=True, dtype="fp32", memory="256KiB")
    found = load_whole(target)
    assert found.keys() == expected.keys()
    for key, array in expected.items():
        np.testing.assert_array_max_ulp(found[key], array, maxulp=1)
    assert "quantization_config" not in json.loads((target / "config.json").read_text())
    assert not (target / SETTINGS).exists()
    assert ray_reshard.diff(source, bench.convert(source, dequantize=True), dequantize=True).equal
    assert not ray_reshard.diff(source, plain, dequantize=True).equal
    assert ray_reshard.diff(source, plain, dequantize=True, atol=0.02).equal
    assert_same_bits(bench.whole(source, to="hf"), load_whole(source))
    assert ray_reshard.inspect(source).parameters == sum(each.size for each in expected.values())


@pytest.mark.parametrize("name", BITSANDBYTES)
def test_bitsandbytes_is_read(bench, made, name):
    assert_is_read(bench, made / name, meaning(made, name), original(made, name))
    method, kind = name.split("-")[:2]
    assert ray_reshard.inspect(made / name).quantization == f"{method}, {kind}"
    plain = bench.convert(made / name, dequantize=True)
    cut = bench.ranks(made / name, dequantize=True, tp=2)
    for rank, expected in zip(cut, bench.ranks(plain, tp=2), strict=True):
        assert_same_bits(rank, expected)
    for options in ({"tp": 2}, {"to": "vllm"}):
        with pytest.raises(UnsupportedError, match="--dequantize"):
            bench.convert(made / name, **options)


@pytest.mark.parametrize("name", ["bitsandbytes-nf4-nested", "bitsandbytes-int8"])
def test_an_adapter_of_qlora_is_merged(bench, made, name):
    adapter, expected = made / f"{name}-adapter", meaning(made, name)
    factors = load_file(adapter / "adapter_model.safetensors")
    for key in (key for key in expected if "_proj" in key):
        up, down = (factors[f"base_model.model.{key[:-7]}.lora_{x}.weight"] for x in "BA")
        expected[key] += 2 * up.astype("f4") @ down.astype("f4")
    merged = bench.whole(made / name, to="hf", adapter=adapter, dtype="fp32")
    assert merged.keys() == expected.keys()
    for key, array in expected.items():
        np.testing.assert_allclose(merged[key], array, atol=1e-6)
    live = bench.whole(made / f"{name}-live", to="hf", merge_lora=True, dtype="fp32")
    assert_same_bits(live, merged)


def test_modelopt_is_read(bench, made, modelopt):
    name, source = modelopt
    assert_is_read(bench, source, meaning(made, name), original(made, name))
    assert ray_reshard.inspect(source).quantization.startswith("modelopt, ")


def test_each_rank_of_modelopt_means_its_share(bench, made, modelopt):
    _, source = modelopt
    cut, config = bench.convert(source, tp=2), json.loads((source / "config.json").read_text())
    plain = bench.convert(source, dequantize=True)
    settings = {"quantization_config": json.loads((source / SETTINGS).read_text())}
    for rank, expected in zip(load_ranks(cut), bench.ranks(plain, tp=2), strict=True):
        assert_same_bits(bench.whole(bench.source(rank, settings), dequantize=True), expected)
    back = bench.convert(cut, to="hf")
    assert_same_bits(load_whole(back), load_whole(source))
    assert json.loads((back / "config.json").read_text()) == config
    assert (back / SETTINGS).read_bytes() == (source / SETTINGS).read_bytes()


def test_modelopt_is_imitated_with_no_larger_error(bench, made, modelopt):
    name, template = modelopt
    if name.endswith("of-32"):
        with pytest.raises(UnsupportedError, match="cannot imitate"):
            bench.convert(original(made, name), to="hf", quantize=template)
        return
    target = bench.convert(original(made, name), to="hf", quantize=template)
    ours, theirs = load_whole(target), load_whole(template)
    assert {n: (a.dtype, a.shape) for n, a in ours.items()} == {
        n: (a.dtype, a.shape) for n, a in theirs.items()
    }
    configs = [json.loads((each / "config.json").read_text()) for each in (target, template)]
    assert configs[0].get("quantization_config") == configs[1].get("quantization_config")
    assert (target / SETTINGS).read_bytes() == (template / SETTINGS).read_bytes()
    for key in (key for key in ours if key.endswith(("scale_2", "input_scale", "k_scale"))):
        np.testing.assert_allclose(ours[key], theirs[key], rtol=1e-6, err_msg=key)
    exact, read = load_whole(original(made, name)), meaning(made, name)
    for key, array in bench.whole(target, dequantize=True, dtype="fp32").items():
        own, its = (np.linalg.norm(each - exact[key].astype("f4")) for each in (array, read[key]))
        assert own <= 1.03 * its, key
