"""Families of one's own: files in either form, and what other packages add."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import yaml

import ray_reshard
from ray_reshard.core.errors import LayoutError
from tests.support.command import run
from tests.support.models import arrays, llama
from tests.support.tensors import assert_same_bits, load_ranks, load_whole

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.parametrize("to", ["megatron", "vllm", "torchtitan"])
@pytest.mark.parametrize("as_file", [False, True])
def test_a_copy_of_llama_goes_to_every_framework_and_back(bench, to, as_file):
    tensors, config = llama()
    model = bench.file(extends="llama") if as_file else "llama"
    degrees = {} if to == "torchtitan" else {"tp": 2}
    copy = bench.source(tensors, config | {"model_type": "vicuna"})
    saved = bench.convert(copy, to=to, model=model, **degrees)
    original = bench.convert(bench.source(tensors, config), to=to, **degrees)
    assert_same_bits(
        ray_reshard.load(saved, model=model if to == "vllm" else None),
        ray_reshard.load(original, model=model if to == "vllm" else None),
    )
    assert_same_bits(bench.whole(saved, to="hf", model=model), tensors)


def test_a_flat_file_cuts_as_the_family_of_blocks_does(bench):
    tensors, config = llama(tied=True)
    source, flat = bench.source(tensors, config), ROOT / "tests/data/version-1-presets/llama.yaml"
    options = {"tp": 4, "pp": 2, "fuse": True}
    sharded = bench.convert(source, model=flat, **options)
    for ours, theirs in zip(load_ranks(sharded), bench.ranks(source, **options), strict=True):
        assert_same_bits(ours, theirs)
    assert_same_bits(bench.whole(sharded, to="hf", model=flat), tensors)


def test_a_flat_file_lists_what_some_models_have(bench):
    tensors, config = llama()
    layer = {"mlp.side.weight": {"shape": ["ffn", "hidden"], "cut": 0}, "mlp.up_proj.weight": None}
    model = bench.file(extends="qwen3_moe", layer=layer)
    with pytest.raises(LayoutError, match=r"up_proj.* is unknown"):
        bench.convert(bench.source(tensors, config), to="hf", model=model)
    tensors = {name.replace("up_proj", "side"): array for name, array in tensors.items()}
    assert_same_bits(bench.whole(bench.source(tensors, config), to="hf", model=model), tensors)
    del tensors["model.layers.1.mlp.side.weight"]
    with pytest.raises(LayoutError, match=r"layers\.1\.mlp\.side\.weight' is missing"):
        bench.convert(bench.source(tensors, config), to="hf", model=model)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"sizes": {"ffn": "__import__('os').getcwd()"}}, "no formula"),
        ({"sizes": {"ffn": "2 ** 99"}}, "no formula"),
        ({"sizes": {"ffn": "[x for x in y]"}}, "no formula"),
        ({"stacks": {"layer": {"blocks": {"mlp": {"is": "perceptron"}}}}}, "block 'perceptron'"),
        ({"stacks": {"layer": {"count": 10**9}}}, "limit is 10,000"),
        ({"with": ["wings"]}, "names 'wings'"),
    ],
)
def test_mistakes_in_a_family_file(bench, document, message):
    with pytest.raises(ray_reshard.ReshardError, match=message):
        bench.convert(bench.source(*llama()), tp=2, model=bench.file(extends="llama", **document))


def example(name):
    """The block of docs/architecture.md whose first line is a comment with that file's name."""
    text = (ROOT / "docs/architecture.md").read_text()
    return re.search(rf"```\w+\n(# {re.escape(name)}\n.*?)```", text, re.S)[1]


def acme(adapters=True):
    tensors, config = llama()
    for layer in range(2):
        shapes = {"down": (6, 16), "up": (16, 6)} if adapters else {}
        names = {f"model.layers.{layer}.bottleneck.{n}.weight": s for n, s in shapes.items()}
        tensors |= arrays(names, seed=100 + 10 * layer)
    return tensors, config | {"model_type": "acme", "bottleneck_size": 6}


@pytest.fixture
def installed(tmp_path):
    """The manual's example package, as pip would leave it."""
    site = tmp_path / "site"
    for name in ("__init__.py", "families/acme.yaml", "blocks/bottleneck.yaml", "names.yaml"):
        (file := site / "acme_reshard" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(example(f"acme_reshard/{name}"))
    (info := site / "acme_reshard-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-reshard\nVersion: 1\n")
    points = re.sub(r'project\.entry-points\.|"', "", example("pyproject.toml"))
    (info / "entry_points.txt").write_text(points)
    return {"PYTHONPATH": f"{site}:{ROOT}"}


def test_the_manuals_family_and_block_as_one_file(bench):
    tensors, config = acme()
    block = yaml.safe_load(example("acme_reshard/blocks/bottleneck.yaml"))
    family = yaml.safe_load(example("acme_reshard/families/acme.yaml"))
    model = bench.file(**family, blocks={"bottleneck": block})
    _, second = bench.ranks(bench.source(tensors, config), tp=2, model=model)
    name = "model.layers.1.bottleneck.{}.weight".format
    assert second[name("down")].tobytes() == tensors[name("down")][3:].tobytes()
    assert second[name("up")].tobytes() == tensors[name("up")][:, 3:].tobytes()
    with pytest.raises(ray_reshard.ReshardError, match="no place for the block 'bottleneck'"):
        bench.convert(bench.source(tensors, config), to="megatron", model=model)


def test_another_package_adds_a_family_a_block_and_a_framework(bench, installed, tmp_path):
    tensors, config = acme()
    run("convert", bench.source(tensors, config), tmp_path / "a", "--to", "acme", env=installed)
    written = load_whole(tmp_path / "a")
    halves = [tensors[f"model.layers.1.mlp.{branch}_proj.weight"] for branch in ("up", "gate")]
    assert written["h.1.ff.in.weight"].tobytes() == np.concatenate(halves).tobytes()
    run("convert", tmp_path / "a", tmp_path / "b", "--to", "hf", env=installed)
    assert_same_bits(load_whole(tmp_path / "b"), tensors)
    listed = json.loads(run("models", "--json", env=installed).stdout)["families"]
    frameworks = {family["name"]: family["frameworks"] for family in listed}
    assert frameworks["acme"] == ["hf", "acme"]
    assert "acme" in frameworks["llama"]
    assert "acme" not in frameworks["mixtral"]
