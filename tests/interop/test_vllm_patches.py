"""vLLM's own receiver applies our patches, and then holds what it would load from the last step."""

import json
import os

import pytest

import ray_reshard
from tests.golden.making import by_transformers
from tests.support import vllm
from tests.support.deltas import save, stepped
from tests.support.tensors import assert_same_bits, load_whole

RELEASES = [release for release in vllm.RELEASES if release >= "0.35"]
# Each case's dtype, and the layout in which its trainer saves.
CASES = {
    "llama": ("bf16", {"to": "megatron", "tp": 2}),
    "gemma": ("fp32", {"to": "dcp", "fsdp": 3}),
    "qwen3_moe": ("bf16", {"to": "megatron", "ep": 2}),
}


def jobs_of(case, folder):
    """Write three patches, of which the second changes nothing."""
    dtype, layout = CASES[case]
    by_transformers.save_model(case, folder / "model")
    ray_reshard.convert(folder / "model", first := folder / "first", to="hf", dtype=dtype)
    base, tensors, config = (
        first,
        load_whole(first),
        json.loads((first / "config.json").read_text()),
    )
    for version, share in enumerate([0.05, 0, 0.3], 1):
        tensors = stepped(tensors, version, share)
        last, step = save(folder / f"hf-{version}", tensors, config), folder / f"saved-{version}"
        ray_reshard.convert(last, step, **layout)
        ray_reshard.convert(step, folder / "patches", to="vllm-patch", base=base)
        base = step
    patches = {"patches": str(folder / "patches"), "versions": [1, 3]}
    return [
        vllm.job(first, folder / "patched", tp=2) | patches,
        vllm.job(last, folder / "fresh", tp=2),
    ]


@pytest.mark.parametrize("release", RELEASES if os.getenv("SWEEP") else RELEASES[-1:])
def test_a_patched_server_holds_the_last_step(tmp_path, release):
    vllm.run(release, [job for case in CASES for job in jobs_of(case, tmp_path / case)], tmp_path)
    for case in CASES:
        folders = [tmp_path / case / name for name in ("patched", "fresh")]
        assert not (failure := "".join(map(vllm.failure, folders))), failure
        patched, fresh = map(vllm.ranks_in, folders)
        assert len(patched) == len(fresh) == 2
        for actual, expected in zip(patched, fresh, strict=True):
            assert_same_bits(actual, expected)
