"""Any chain of computations stays within the projected memory, and its work grows linearly.

`make bench ARGS=chains` draws more of them, and takes layers of large models.
"""

import json
import math

import pytest

import ray_reshard
from benchmarks.chains import LAYER_8B, SMALL, Chain, Site
from benchmarks.computing import write_adapter
from benchmarks.harness import MIB, RESHARD, measure
from benchmarks.models import llama_config, llama_shapes, write_safetensors
from ray_reshard.runtime.computing import Tiles

HARD = [
    Chain(adapter="DoRA", memory="256KiB"),
    Chain(("fused ranks", "fused ranks"), "LoRA", "int4", memory="64KiB"),
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return Site(tmp_path_factory.mktemp("site"), SMALL)


@pytest.mark.parametrize("chain", [*HARD, *map(Chain.draw, range(5))], ids=str)
def test_the_peak_stays_under_the_projection(site, chain):
    plan, planning, run = site.run(chain)
    assert max(run.peak, planning.peak) <= plan["peak_memory_bytes"]
    assert plan["peak_memory_bytes"] <= 384 * MIB + plan["buffer_bytes"]


def test_also_while_the_loops_are_compiled(site, tmp_path):
    chain = Chain(("fp8", "bf16"), "LoRA", "int8", memory="64KiB")
    plan, _, run = site.run(chain, {"NUMBA_CACHE_DIR": str(tmp_path)})
    assert run.peak <= plan["peak_memory_bytes"]


def sparse(folder, config):
    tensors = {name: ("BF16", shape) for name, shape in llama_shapes(config).items()}
    write_safetensors(folder / "base/model.safetensors", tensors, sparse=True)
    (folder / "base/config.json").write_text(json.dumps(config))
    write_adapter(folder / "adapter", folder / "base", None)
    return folder / "base", folder / "adapter"


def test_planning_a_large_layer_in_little_memory_takes_little(tmp_path):
    base, adapter = sparse(tmp_path, LAYER_8B)
    options = ["--adapter", adapter, "--quantize", "int4", "--memory", "256KiB", "--json"]
    planning = measure([*RESHARD, "average", base, base, tmp_path / "out", "--plan", *options])
    assert planning.peak < 128 * MIB


@pytest.mark.parametrize("memory", ["64KiB", "8MiB"])
@pytest.mark.parametrize("scheme", ["fp8", "int4"])
def test_each_element_is_computed_a_few_times_at_most(tmp_path, monkeypatch, memory, scheme):
    base, adapter = sparse(tmp_path, llama_config(1, 2048, 4096, 16, 4, 16))
    evaluate, boxes = Tiles._evaluate, []

    def counting(tiles, visit, computation, *rest):
        if "down_proj" in computation.name:
            boxes.append(math.prod(tiles._box(visit)[1]))
        evaluate(tiles, visit, computation, *rest)

    monkeypatch.setattr(Tiles, "_evaluate", counting)
    options = {"adapter": adapter, "quantize": scheme, "memory": memory}
    ray_reshard.average([base, base], tmp_path / "out", **options)
    assert 1 <= sum(boxes) / (2048 * 4096) <= 4
