"""A run that went well says little, and what it says is true."""

import json
import re

import numpy as np
import pytest
import yaml

import ray_reshard
from ray_reshard.core.errors import some_names
from tests.support import models
from tests.support.command import run
from tests.support.quantised import adapter_for
from tests.support.shared import shared_path
from tests.support.tensors import load_whole

CARD = "---\nlicense: mit\nbase_model: org/older\nmodel-index: [{name: x}]\n---\n# Tiny\n"


def test_an_export_counts_the_optimizer_and_names_it_on_request(tmp_path):
    source = shared_path("fixtures/torch/dcp_fsdp2_3ranks_adamw/src")
    config = shared_path("fixtures/torch/hf_llama_sharded/src")
    found = ray_reshard.inspect(source)
    state = {name for name in (*found.tensors, *found.values) if name.startswith("optim.")}

    def convert(target, *options):
        return run("convert", source, tmp_path / target, "--to=hf", "--config", config, *options)

    short = convert("short")
    assert [line.split()[0] for line in short.stdout.splitlines()] == ["Read", "Wrote", "Next:"]
    (note,) = (line for line in short.stderr.splitlines() if not line.startswith("Writing"))
    assert note.startswith(f"Note: Left out the optimizer's state ({len(state)} items)")
    assert state <= {*convert("long", "--verbose").stderr.split()}
    left_out = json.loads(convert("json", "--json").stdout)["left_out"]
    assert {name for names in left_out.values() for name in names} == state | {"step"}
    assert ray_reshard.plan(source, to="hf", config=config).left_out == left_out


def test_names_that_differ_in_a_number_are_folded_and_the_rest_counted():
    names = [f"layers.{n}.{leaf}" for leaf in "abc" for n in range(40) if (n, leaf) != (7, "b")]
    assert some_names(names, 2) == "'layers.{0-39}.a', 'layers.{0-6,8-39}.b' and 40 more"
    assert some_names(names[:2]) == "'layers.0.a', 'layers.1.a'"


@pytest.mark.parametrize("option", [None, "--config", "--adapter", "--quantize", "--into"])
def test_a_bare_name_of_the_hub_gets_a_hint(bench, tmp_path, option):
    name, source = "Qwen/Qwen2.5-0.5B", bench.source(*models.llama())
    arguments = [source, "out", option, name] if option else [name, "out"]
    status = 2 if option == "--quantize" else 1
    assert f"hf://{name}" in run("convert", *arguments, cwd=tmp_path, status=status).stderr


def with_card(folder, bench, card=CARD, **config):
    tensors, stated = models.llama(hidden=32, ffn=80)
    source = bench.source({n: np.ones_like(a) for n, a in tensors.items()}, stated | config)
    folder.parent.mkdir(parents=True, exist_ok=True)
    source.rename(folder)
    (folder / "README.md").write_bytes(card if isinstance(card, bytes) else card.encode())
    return folder


def card_of(folder):
    _, settings, text = re.split(r"(?m)^---\n", (folder / "README.md").read_text(), maxsplit=2)
    return yaml.safe_load(settings), text


@pytest.mark.parametrize("card", [CARD, b"\xef\xbb\xbf" + CARD.replace("\n", "\r\n").encode()])
def test_a_quantised_model_names_its_base(bench, tmp_path, card):
    source = with_card(tmp_path / "models--org--tiny/snapshots/abc", bench, card)
    settings, text = card_of(bench.convert(source, to="hf", quantize="int8"))
    assert settings == {
        "license": "mit",
        "base_model": "org/tiny",
        "base_model_relation": "quantized",
    }
    assert text.endswith("# Tiny\n")
    copied = bench.convert(source, to="hf") / "README.md"
    assert copied.read_bytes() == (source / "README.md").read_bytes()


def test_merged_models_and_adapters_name_their_bases(bench, tmp_path):
    sources = [with_card(tmp_path / name, bench, _name_or_path=f"org/{name}") for name in "ab"]
    ray_reshard.average(sources, tmp_path / "mean", to="hf")
    settings, _ = card_of(tmp_path / "mean")
    assert (settings["base_model"], settings["base_model_relation"]) == (
        ["org/a", "org/b"],
        "merge",
    )
    adapter_for(load_whole(sources[0]), adapter := tmp_path / "adapter")
    config = json.loads((adapter / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = "org/named"
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    settings, _ = card_of(bench.convert(sources[0], to="hf", adapter=adapter))
    assert (settings["base_model"], settings["base_model_relation"]) == ("org/named", "finetune")


@pytest.mark.parametrize("loaded_by", ["/home/me/x", "checkpoints/x", "me/step_5", "org/older"])
def test_no_path_and_no_ancestor_is_taken_for_the_base(bench, tmp_path, caplog, loaded_by):
    source = with_card(tmp_path / "model", bench, _name_or_path=loaded_by)
    settings, _ = card_of(bench.convert(source, to="hf", quantize="int8"))
    assert settings == {"license": "mit", "base_model_relation": "quantized"}
    assert "base_model" in caplog.text


@pytest.mark.parametrize(
    "card", ["---\n[broken\n---\n", "---\n- list\n---\n", CARD.encode("utf-16")]
)
def test_a_card_that_cannot_be_read_is_copied_with_a_warning(bench, tmp_path, caplog, card):
    source = with_card(tmp_path / "model", bench, card)
    copied = bench.convert(source, to="hf", quantize="int8") / "README.md"
    assert copied.read_bytes() == (source / "README.md").read_bytes()
    assert "describes the source" in caplog.text


def test_a_target_whose_card_was_copied_still_counts_as_done(bench, tmp_path, monkeypatch):
    source, options = with_card(tmp_path / "model", bench), {"to": "hf", "quantize": "int8"}
    with monkeypatch.context() as earlier:
        earlier.setattr("ray_reshard.pipeline._with_model_card", lambda weights, *_: weights)
        target = bench.convert(source, **options)
    assert ray_reshard.convert(source, target, **options).already_done


def test_the_next_step_names_what_the_folder_lacks(bench, tmp_path):
    tensors, config = models.llama()
    bare, base = bench.source(tensors), bench.source(tensors, config)
    (base / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 0}}}))
    with pytest.raises(ray_reshard.ReshardError, match=r"has no config\.json\. Give --config"):
        bench.convert(bare, tp=2)

    def advice(**options):
        return ray_reshard.convert(
            bare, tmp_path / "out", to="hf", overwrite=True, **options
        ).advice

    assert "no config.json" in advice()
    assert "no tokenizer" in advice(config=base / "config.json")
    assert advice(config=base) is None
