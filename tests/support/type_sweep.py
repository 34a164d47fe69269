"""Publishes a tiny model of a type from a trainer's DCP, and compares with `save_pretrained`.

`python -m tests.support.type_sweep [TYPE...]` does so for every type of the table.
"""

import copy
import json
import logging
import random
import re
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

import ray_reshard
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.tensor import Tensor
from ray_reshard.model.family import family_of
from ray_reshard.model.table import find_type, type_names
from ray_reshard.options import Options
from ray_reshard.stages.checking import checked
from ray_reshard.stages.importing import imported
from ray_reshard.stages.reading import request_of
from tests.support.tiny_models import build, tiny_config, tiny_model

KNOWN_FAILURES = {
    **dict.fromkeys(
        ["ernie4_5_vl_moe", "olmo_hybrid", "inkling2", "inkling2_text"], "names stay as in memory"
    ),
    **dict.fromkeys(["inkling2_loop", "inkling2_loop_text"], "names stay as in memory"),
    "zamba": "its shared layer is stored for each use",
    "fnet": "refused with use_tpu_fourier_optimizations, which adds buffers",
    "llava_onevision1_5": "refused if only a part of it has the names of a live model",
    "udop": "refused: its blocks share a position bias",
}
WRAPPERS = ("policy.", "state_dict.model.", "_forward_module.model.", "model.", "app.actor.module.")


def saved_tensors(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def as_published(model_type, saved):
    """For the few types that save_pretrained writes under other names than their publishers."""

    def renamed(name):
        for wrong, right in find_type(model_type).missaved.items():
            if match := re.match(re.escape(wrong).replace(r"\{i\}", r"(\d+)"), name):
                return right.format(i=[*match.groups(), ""][0]) + name[match.end() :]
        return name

    return {renamed(name): tensor for name, tensor in saved.items()}


def save_state(state, folder, wrapper=""):
    with warnings.catch_warnings(action="ignore"):
        wrapped = {wrapper + name: tensor for name, tensor in state.items()}
        dcp.save(
            wrapped, storage_writer=dcp.FileSystemWriter(folder, sync_files=False), no_dist=True
        )
    return folder


def assert_same(actual, expected):
    only = sorted(actual.keys() ^ expected.keys())
    assert not only, f"names differ: {only[:4]}"
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype, f"{name} has another dtype"
        assert torch.equal(actual[name], tensor), f"{name} differs"


def assert_only_served(written, given):
    """A config may gain the keys that its family says vLLM needs, and must not change otherwise."""
    configs = (given, given.get("text_config"))
    families = filter(None, map(family_of, configs))
    needed = {part for family in families for key in family.serving for part in key.split(".")}

    def compare(new, old):
        assert old.keys() <= new.keys() <= old.keys() | needed
        for key, value in old.items():
            if isinstance(value, dict):
                compare(new[key], value)
            elif isinstance(value, list) and key in needed:
                assert new[key][: len(value)] == value, key
            else:
                assert new[key] == value or (value is None and key in needed), key

    compare(written, given)


def check_type(model_type, folder):
    """Only the config is given, so all that is expected comes from the table."""
    model, choose = tiny_model(model_type), random.Random(model_type).choice
    state, wrapper = model.state_dict(), choose(WRAPPERS)
    model.save_pretrained(folder / "saved")
    config = folder / "saved" / "config.json"

    save_state(state, folder / "dcp", wrapper)
    ray_reshard.convert(folder / "dcp", folder / "hf", to="hf", config=config)
    saved = saved_tensors(folder / "saved")
    saved = as_published(model_type, saved)
    assert_same(saved_tensors(folder / "hf"), saved)
    written = json.loads((folder / "hf" / "config.json").read_text())
    assert_only_served(written, json.loads(config.read_text()))

    ray_reshard.convert(folder / "saved", folder / "live", to="safetensors", names="state_dict")
    unsaved = model._keys_to_ignore_on_save or ()
    assert_same(
        saved_tensors(folder / "live"), {n: t for n, t in state.items() if n not in unsaved}
    )

    removed = state[choose([name for name, p in model.named_parameters() if name not in unsaved])]
    rest = {name: t for name, t in state.items() if t.data_ptr() != removed.data_ptr()}
    save_state(rest, folder / "lacking", wrapper)
    try:
        ray_reshard.convert(folder / "lacking", folder / "refused", to="hf", config=config)
    except ray_reshard.ReshardError as error:
        assert "missing" in str(error), f"refused for another reason: {error}"  # noqa: PT017
    else:
        raise AssertionError(f"accepted without {sorted(state.keys() - rest.keys())}")


def check_variants(model_type, count=4):
    """Configs that the table's script never saw, with many keys changed, must be accepted.

    Not every draw is a valid config, so it draws until `count` are.
    """
    draw, base = random.Random(model_type), tiny_config(model_type).to_dict()
    done, refusals = 0, []
    while done < count:
        assert len(refusals) < 40, f"transformers builds no variant: {refusals[-1]!r}"
        try:
            config = type(tiny_config(model_type)).from_dict(_varied(base, draw))
            with torch.device("meta"), warnings.catch_warnings(action="ignore"):
                state = build(config).state_dict()
        except Exception as error:  # Its checks of a config raise errors of every kind.
            refusals.append(error)
            continue
        published(state, config)
        done += 1


def published(state, config):
    """Return the names that --to hf gives tensors of these names and shapes."""
    tensors = {name: Tensor.zeros(tuple(t.shape), BY_NAME["float32"]) for name, t in state.items()}
    source = Checkpoint("dcp", "it", [], tensors, config=json.loads(config.to_json_string()))
    request = request_of(Options(to="hf"))
    return {*checked(imported(source, request), request).checkpoint.tensors}


def check_spellings(model_type):
    """Names that transformers loads but does not save must be accepted. Return how many it tried.

    Each spelling is that of save_pretrained, but for one rename that is not undone.
    """
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        model = build(tiny_config(model_type))
    state, steps = model.state_dict(), get_model_conversion_mapping(model, add_legacy=False)
    saved, spellings = revert_weight_conversion(model, state), set()
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if step not in renamings]

    def loaded(name):
        new = rename_source_key(name, renamings, converters, model.base_model_prefix, state)[0]
        return name if name in state and new not in state else new

    for step in renamings:
        names = {name: step.rename_source_key(name)[0] for name in saved}
        names = {old: new if loaded(new) == loaded(old) else old for old, new in names.items()}
        spelling = frozenset(names.values())
        if spelling != {*saved} and len(spelling) == len(saved) and spelling not in spellings:
            spellings.add(spelling)
            result = published({names[name]: t for name, t in saved.items()}, model.config)
            assert {*map(loaded, result)} <= {*map(loaded, saved), *state}
    return len(spellings)


def _varied(values, draw):
    varied = copy.deepcopy(values)
    for key, value in values.items():
        if isinstance(value, dict) and "model_type" in value:
            varied[key] = _varied(value, draw)
        elif (
            key.startswith(("is_", "output_", "add_cross")) or "token" in key or draw.random() > 0.3
        ):
            continue
        elif isinstance(value, bool):
            varied[key] = not value
        elif isinstance(value, int) and re.search("size|dim|rank|heads|experts", key):
            varied[key] = value * 2
        elif isinstance(value, list) and key.endswith("_types"):
            varied[key] = draw.sample(value, len(value))
    return varied


def main(model_types):
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    failed = []
    for model_type in model_types:
        with tempfile.TemporaryDirectory() as folder:
            try:
                check_type(model_type, Path(folder))
                check_variants(model_type, count=1)
                check_spellings(model_type)
            except Exception as error:
                failed.append(model_type)
                print(f"{model_type}: {type(error).__name__}: {str(error)[:400]}", flush=True)
    print(f"{len(model_types) - len(failed)} of {len(model_types)} types pass.")
    return bool(set(failed) - KNOWN_FAILURES.keys())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or sorted(type_names())))
