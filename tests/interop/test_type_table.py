"""The table of model types against transformers, and against the families of blocks."""

import json
import random

import pytest
import transformers

from ray_reshard.model.building import model_of
from ray_reshard.model.family import family_of
from ray_reshard.model.findings import Findings
from ray_reshard.model.spec import spec_of_type
from ray_reshard.model.table import FOLDER, TRANSFORMERS, find_type, type_names
from scripts.type_table.__main__ import entry_text
from tests.support.tiny_models import MAIN_CLASSES, tiny_config
from tests.support.type_sweep import KNOWN_FAILURES, check_spellings, check_type, check_variants

SEEDED = [t for t in random.Random(0).sample(sorted(type_names()), 14) if t not in KNOWN_FAILURES]
WITH_OPS = ["mixtral", "qwen3_5_moe", "qwen2_5_vl", "deepseek_v4", "kimi_k25", "inkling_text"]
# The first four need timm or scipy, and the rest have no tiny config.
NOT_BUILT = {
    *("fast_vlm", "gemma3n", "perception_lm", "inkling_mm_model", "dots3_note", "perceiver"),
    *("kyutai_speech_to_text", "moonshine_streaming", "musicgen", "musicgen_melody"),
}


def test_the_table_has_the_types_of_this_transformers():
    assert transformers.__version__ == TRANSFORMERS
    assert MAIN_CLASSES.keys() ^ type_names() == NOT_BUILT


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "gemma3", "t5", *SEEDED[:4]])
def test_an_entry_is_what_the_script_writes(model_type):
    assert entry_text(model_type) == (FOLDER / f"{model_type}.json").read_text(), "make type-table"


@pytest.mark.parametrize("model_type", [*WITH_OPS, *SEEDED, "gemma4", "t5", "bert", "whisper"])
def test_a_trainers_state_is_published_as_transformers_saves_it(model_type, tmp_path):
    check_type(model_type, tmp_path)
    check_variants(model_type)


@pytest.mark.parametrize(
    "model_type", sorted(t for t in type_names() if family_of({"model_type": t}))
)
def test_a_family_has_the_tensors_of_its_entry(model_type):
    config = json.loads(tiny_config(model_type).to_json_string())
    model = spec_of_type(find_type(model_type), MAIN_CLASSES[model_type], config)
    wanted = Findings(model, {}).missing()
    family = model_of(family_of(config), config)
    assert [name for name in wanted if not family.find(name)] == []
    for name, (template, _) in wanted.items():
        lengths = family.find(name).slot.shape
        for length, allowed in zip(lengths or (), template.shape or (), strict=bool(lengths)):
            assert length is None or not allowed or length in allowed, name
    required = (name for name, place in family.places.items() if place.slot.presence == "required")
    needed = (
        name.replace("{n}", "0") for name in required if not family.places[name].block.optional
    )
    branches = [f".{name}." for names in family.family.branches.values() for name in names or ()]
    if family.family.stored_fused:
        needed = (name for name in needed if not any(branch in name for branch in branches))
    index = model.in_files
    assert [name for name in needed if index.find(index.respelled(name)).rest is not None] == []


@pytest.mark.parametrize("model_type", ["deepseek_v4", "kimi_linear", "minimax_m3_vl", "llava"])
def test_names_that_transformers_loads_but_does_not_save_are_taken(model_type):
    assert check_spellings(model_type) > 0
