"""Jobs that are modelled on public bug reports."""

import json

import pytest

from tests.support.command import run
from tests.support.shared import shared_path
from tests.support.tensors import assert_within_ulps, load_file, load_whole

CASES = [
    *("diffusers-name", "sentence-modules"),
    *(
        "adapter-template",
        "added-tokens",
        "forward-module",
        "lightning-callbacks",
        "lightning-prefix",
    ),
    *("mistral-consolidated", "model-state", "other-model-type", "stale-index"),
    *("torchtune-parts", "ungathered", "verl-megatron", "weights-beside"),
    *("saved-embeddings", "trainable-tokens", "new-head", "beside-adapter", "text-adapter"),
    *("ungathered-adapter", "olmo-core", "legacy-bin", "modelopt-nvfp4", "qlora-base"),
]


@pytest.mark.parametrize("name", CASES)
def test_a_job_gives_its_stated_result(tmp_path, name):
    folder, out = shared_path(f"cases/{name}"), tmp_path / "out"
    case = json.loads((folder / "case.json").read_text())
    is_refused = case["expect"] == "refusal"
    arguments = [argument.format(case=folder) for argument in case["args"]]
    said = run("convert", folder / "src", out, *arguments, status=int(is_refused)).stderr
    assert all(word in said or (out / word).is_file() for word in case["mentions"]), said
    if is_refused:
        assert not out.exists()
    else:
        expected = load_file(folder / "expected.safetensors")
        assert_within_ulps(load_whole(out), expected, case.get("ulps", 0))
    for name, original in case.get("files", {}).items():
        assert (out / name).read_bytes() == (folder / (original or out / name)).read_bytes(), name
