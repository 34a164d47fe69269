"""Repeated options, and empty or odd values in a user's files, get a message and no traceback."""

import copy
import itertools
from pathlib import Path

import click
import pytest
import yaml
from click.testing import CliRunner

import ray_reshard
from ray_reshard.cli.main import program
from tests.support.llama import save_llama

ODD = [[], {}, "", None, 0, -1, True, 1.5, 10**30, "x", [[]], [None], [0], [""], {"": None}]
FLAT_FAMILY = Path(__file__).parents[1] / "data/version-1-presets/llama.yaml"
CUT = {"shape": ["heads * head", "hidden"], "cut": 0, "heads": "heads", "repeat": False}
FAMILY = {
    **{"extends": "llama", "with": [], "config": None, "defaults": {}, "prefix": "model."},
    **{"base": "model.", "stored_fused": False, "keep_fp32": ["*.inv_freq"], "output_axis": 0},
    "sizes": {"heads": ["num_attention_heads"], "layers": "num_hidden_layers", "vocab": 64},
    "branches": {"qkv_proj": ["q_proj", "k_proj", "v_proj"]},
    "tied": {"head": "lm_head.weight", "embedding": "model.embed_tokens.weight", "default": False},
    "norms": [{"gamma": "*norm.weight"}],
    "transforms": [],
    "blocks": {"own": {"extends": "gated_mlp", "sizes": {}, "tensors": {}, "plain": []}},
    "stacks": {
        "layer": {
            **{"at": "{prefix}layers.{layer}", "count": "layers", "extra": 0, "when": True},
            **{"either": [], "like": None, "stage": None, "optional": False, "config": None},
            "blocks": {"mlp": {"is": "own", "at": "mlp", "names": {"up_proj": "up_proj"}}},
            "tensors": {
                "self_attn.q_proj.weight": CUT | {"when": True, "bias": None, "stacked": False},
                "self_attn.k_proj.weight": {
                    **{"shape": [None, "hidden"], "cut": 0, "vocabulary": False},
                    "sections": [{"size": 16, "heads": 4, "repeat": True}],
                },
            },
        }
    },
}
LAYOUT = {
    "mesh": {"pp": 2, "tp": 2},
    "uneven": "error",
    "spread": [{"match": "model.layers.{n}.*", "over": "pp", "count": 2, "extra": 0}],
    "norms": [{"gamma": "*norm.weight"}],
    "rules": [
        {"match": "*q_proj*", "shard": ["tp", None], "heads": [4, 4], "repeat": [False, True]},
        {"match": "*up_proj*", "shard": [["tp"], None], "sections": [1, 1], "pad_to": 2},
        {"match": "lm_head*", "only": {"pp": [-1]}, "storage": "tp"},
        {"match": "*"},
    ],
}


def variants(node):
    """Yield a document with each odd value in each place."""
    for key in range(len(node)) if isinstance(node, list) else node:
        inner = variants(node[key]) if isinstance(node[key], list | dict) else ()
        for value in itertools.chain(ODD, inner):
            changed = copy.copy(node)
            changed[key] = value
            yield changed


@pytest.mark.parametrize(
    ("option", "document", "every"),
    [
        ("model", FAMILY, 7),
        ("model", yaml.safe_load(FLAT_FAMILY.read_text()), 23),
        ("layout", LAYOUT, 4),
    ],
)
def test_odd_values_in_a_family_or_a_layout(tmp_path, option, document, every):
    save_llama(tmp_path / "model")
    file = tmp_path / "file.yaml"
    options = {option: file} | ({"tp": 2, "pp": 2, "fuse": True} if option == "model" else {})
    file.write_text(yaml.dump(document, Dumper=yaml.CSafeDumper))
    ray_reshard.plan(tmp_path / "model", **options)
    refused = 0
    for variant in itertools.islice(variants(document), 0, None, every):
        file.write_text(yaml.dump(variant, Dumper=yaml.CSafeDumper))
        try:
            ray_reshard.plan(tmp_path / "model", **options)
        except ray_reshard.ReshardError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("text", ["sizes: {heads: []}", "stacks: {layer: {either: ['']}}"])
def test_an_empty_value_in_a_family_is_named(tmp_path, text):
    save_llama(tmp_path / "model")
    (tmp_path / "family.yaml").write_text(f"extends: llama\n{text}")
    with pytest.raises(ray_reshard.ReshardError, match=r"family\.yaml: .*formula"):
        ray_reshard.plan(tmp_path / "model", tp=2, model=tmp_path / "family.yaml")


def single_options():
    for name in program.list_commands(None):
        for option in program.get_command(None, name).params:
            if isinstance(option, click.Option) and not (option.multiple or option.is_flag):
                yield name, option.opts[0]


def test_no_command_drops_a_repeated_value():
    found = list(single_options())
    assert {("convert", "--tp"), ("diff", "--atol"), ("run", "--watch")} <= {*found}
    for name, flag in found:
        result = CliRunner().invoke(program, [name, "a", flag, "1", f"{flag}=2"])
        assert (result.exit_code, f"{flag} is given 2 times" in result.output) == (2, True)
    result = CliRunner().invoke(program, ["convert", "a", "b", "--fuse", "--unfuse"])
    assert (result.exit_code, "--fuse or --unfuse is given" in result.output) == (2, True)


@pytest.mark.parametrize(
    "text", ["tp: 2\ntp: 4\ntargets: [{path: a}]", "targets: [{path: a, path: b}]"]
)
def test_a_job_file_with_a_repeated_key(tmp_path, text):
    (tmp_path / "job.yaml").write_text(f"source: model\n{text}")
    with pytest.raises(ray_reshard.ReshardError, match="given twice"):
        ray_reshard.run(tmp_path / "job.yaml")
