"""The names, shapes and configs of published models, as sparse files."""

import json
import re
import subprocess
import sys

import pytest

from ray_reshard.core.errors import UnsupportedError
from ray_reshard.options import Options
from ray_reshard.pipeline import lay_out
from tests.support.shared import SHARED, shared_path

LISTINGS = sorted(file.name.removesuffix(".json.xz") for file in SHARED.glob("published/*.xz"))
WITHOUT_WHOLE_BLOCKS = ("gemma4", "nemotron-nano")
PUBLISHERS_SCHEMES = {
    **dict.fromkeys(("devstral-fp8", "dsv3", "dsv32", "dsv4-flash", "dsv4-pro", "kimi-k2"), "fp8"),
    **dict.fromkeys(("glm52-fp8", "llama70-modelopt", "minimax-m2", "mistral-small-4-fp8"), "fp8"),
    **dict.fromkeys(("qwen3-235b-fp8", "qwen3-next-fp8"), "fp8"),
    **dict.fromkeys(("glm45-fp8", "maverick-fp8"), "fp8-channel"),
    **{"gpt-oss": "mxfp4", "kimi-k25": "int4", "qwen3-235b-nvfp4": "nvfp4"},
}
ALL_BUT_EXPERTS = {
    "kimi-k25": ["*.self_attn", "*.shared_experts", "*.layers.0.mlp"],
    "maverick-fp8": ["*.self_attn", "*.shared_expert", "*.feed_forward.[gud]*"],
}


def sparse(name, folder):
    listing, source = shared_path(f"published/{name}.json.xz"), folder / "model"
    subprocess.run([sys.executable, SHARED / "bin/sparse-checkpoint", listing, source], check=True)
    return source


def written(source, **options):
    tensors = lay_out(source, Options(**options), write=False).arrangement.checkpoint.tensors
    return {name: (tensor.dtype.name, tensor.shape) for name, tensor in tensors.items()}


@pytest.mark.parametrize("name", LISTINGS or ["any"])
def test_every_ordinary_job_takes_it(tmp_path, name):
    source = sparse(name, tmp_path)
    stored = written(source)
    if name != "qwen35-35b":  # Its experts are published stacked, and saved one by one.
        assert written(source, to="hf") == stored
    ep = 2 if "experts" in json.dumps([*stored]) else None
    assert written(source, tp=2, pp=2, ep=ep).keys() >= written(source, to="hf").keys()
    plain = written(source, to="hf", dequantize=True)
    assert not any("float8" in dtype or "int8" in dtype for dtype, _ in plain.values())
    scheme = "fp8-channel" if name in WITHOUT_WHOLE_BLOCKS else "fp8"
    rounded = written(source, to="hf", quantize=scheme)
    assert "float8_e4m3fn" in {dtype for dtype, _ in rounded.values()}
    if name in WITHOUT_WHOLE_BLOCKS:
        with pytest.raises(UnsupportedError, match="Use --quantize fp8-channel"):
            written(source, to="hf", quantize="fp8")


def kinds(names):
    """Experts count as one module, since some publishers stack them."""
    modules = (re.sub(r"\.experts\..*", ".experts", name) for name in names)
    return {re.sub(r"(\.weight\w*)$", "", module) for module in modules}


@pytest.mark.parametrize("name", PUBLISHERS_SCHEMES)
def test_the_same_scheme_rounds_what_the_publisher_did(tmp_path, name):
    source = sparse(name, tmp_path)
    skipped = ALL_BUT_EXPERTS.get(name, [])
    options = Options(to="hf", quantize=PUBLISHERS_SCHEMES[name], skip_quantize=skipped)
    result = lay_out(source, options, write=False).arrangement.checkpoint
    narrow = ("float8_e4m3fn", "int8", "uint8", "int32")
    stored = written(source).items()
    theirs = (n for n, (dtype, _) in stored if dtype in narrow and not re.search("scale|shape", n))
    assert kinds(result.quantization.rounded) == kinds(theirs)
    if name.startswith("dsv4"):
        assert result.config["expert_dtype"] == "fp8"
        plain = lay_out(source, Options(to="hf", dequantize=True), write=False)
        assert "expert_dtype" not in plain.arrangement.checkpoint.config
