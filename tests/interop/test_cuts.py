"""Every family's cuts, proved by computing with each rank's file in transformers' own modules."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import ray_reshard
from tests.support import rank_models
from tests.support.models import Bench
from tests.support.rank_models import STACKED, UNITS, VOCABULARY, cut_axis, sections
from tests.support.tiny_models import tiny_model

FAMILIES = {family.name: family for family in ray_reshard.models().families}
# transformers has no such type; and GPT-2's heads are fixed by its width, so test_forward has it.
TYPES = sorted(FAMILIES.keys() - {"kimi_k2", "gpt2"})
TP = 2
# What the frameworks replicate too, beside vectors.
WHOLE = re.compile(
    r"(q_a_proj|kv_a_proj_with_mqa|[fg]_a_proj|wq_a|wkv)\.weight|indexer\.|compressor\."
    r"|(gate|router(\.layer|\.proj)?)\.(weight|tid2eid)|e_score|down_proj_bias|latent_proj|hc_|hyper_connection|per_layer_"
    r"|patch_|pos_emb|position|downsample|merger\.proj|projector|embed_vision|adapter|tower\.head"
)
# Without these, transformers cannot run the tiny model.
SIZES = {
    "helium": {"head_dim": 8},
    "llama4": {"vision_config.intermediate_size": 192, "vision_config.image_size": 28},
}
VARIANTS = {
    "granitemoehybrid": {"mamba_n_groups": 1},
    "nemotron_h": {"moe_latent_size": 24},
    "glm4_moe": {"use_qk_norm": True, "attention_bias": True},
    "glm_moe_dsa": {"indexer_types": ["full", "shared", "full", "shared"]},
    "gemma4_text": {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "deepseek_v3": {"q_lora_rank": None},
}


def as_published(name):
    """save_pretrained gives Kimi-K2.5 other names than its makers did, which are those we write."""
    name = name.replace("language_model.model.blocks.", "language_model.model.layers.")
    name = name.replace("vision_tower.encoder.patch_embed.", "vision_tower.patch_embed.")
    return re.sub(r"^model\.mm_projector\.", "mm_projector.", name)


class Cut:
    def __init__(self, folder, model_type, **changes):
        self.model = tiny_model(model_type, **SIZES.get(model_type, {}) | changes)
        self.model.save_pretrained(folder / "source")
        self.saved = {
            as_published(name): tensor
            for name, tensor in load_file(folder / "source/model.safetensors").items()
        }
        save_file(self.saved, folder / "source/model.safetensors", {"format": "pt"})
        self.ep = 2 if "ep" in FAMILIES[model_type].degrees else 1
        self.folder = Bench(folder).convert(folder / "source", tp=TP, ep=self.ep)
        self.ranks = [load_file(file) for file in sorted(self.folder.glob("rank-*"))]
        self.calls = rank_models.calls_of(self.model)

    def wrong_units(self, ranks):
        models = [
            rank_models.rank_model(self.model, self.saved, held, tp=TP, ep_rank=number // TP)
            for number, held in enumerate(ranks)
        ]
        whole = self.model.state_dict()
        changed = {n for m in models for n, t in m.state_dict().items() if not t.equal(whole[n])}
        units = [
            name
            for name, module in self.model.named_modules()
            if UNITS.fullmatch(type(module).__name__)
            and any(n.startswith(f"{name}.") for n in changed)
        ]
        units = [unit for unit in units if f"{unit}.experts" not in units]
        unproved = {n for n in changed if not n.startswith(tuple(f"{unit}." for unit in units))}
        assert not [name for name in unproved if not VOCABULARY.fullmatch(name)]
        return [unit for unit in units if not self.adds_up(unit, models)]

    def adds_up(self, unit, models):
        routed = type(self.model.get_submodule(unit)).__name__.endswith("Experts")
        parts = [
            rank_models.partial_result(model, unit, self.calls, tp=TP, tp_rank=number % TP)
            for number, model in enumerate(models if routed else models[-TP:])
        ]
        expected = self.calls[unit][2]
        return (sum(parts) / TP - expected).abs().max() <= 1e-4 * expected.abs().max()

    def is_one_head(self, name):
        """Gemma 4 can have one KV head in some layers."""
        norm = self.saved.get(name.replace("k_proj", "k_norm"))
        return (
            self.model.config.model_type == "gemma4_text"
            and norm is not self.saved[name]
            and len(norm) == len(self.saved[name])
        )

    def axes(self):
        held = self.ranks[0]
        return {name: cut_axis(name, held[name], self.saved[name]) for name in held}


@pytest.fixture(scope="module", params=[*((t, {}) for t in TYPES), *VARIANTS.items()], ids=str)
def cut(request, tmp_path_factory):
    model_type, changes = request.param
    return Cut(tmp_path_factory.mktemp("cut"), model_type, **changes)


def test_transformers_is_listed_as_a_judge_of_just_the_families_that_it_runs_here():
    listed = {name for name, family in FAMILIES.items() if "hf" in family.judged}
    assert listed == {*TYPES, "gpt2"}


def test_the_ranks_results_add_up_to_each_module(cut):
    assert cut.wrong_units(cut.ranks) == []
    for name in filter(VOCABULARY.fullmatch, cut.saved):
        assert torch.cat([rank[name] for rank in cut.ranks[:TP]]).equal(cut.saved[name])


def test_a_rank_holds_its_real_share(cut):
    whole = [name for name, axis in cut.axes().items() if axis is None and cut.saved[name].ndim > 1]
    assert [name for name in whole if not (WHOLE.search(name) or cut.is_one_head(name))] == []
    for name, tensor in cut.saved.items():
        if STACKED.fullmatch(name):
            assert len(cut.ranks[0][name]) * cut.ep == len(tensor)
        elif ".experts." in name:
            assert sum(name in rank for rank in cut.ranks) == TP


def test_cuts_agree_with_transformers_own_plan(cut):
    plan = cut.model.config.get_text_config().base_model_tp_plan or {}
    styles = {"colwise": 0, "rowwise": 1}
    for name, axis in cut.axes().items():
        module = re.sub(r"^.*?layers\.\d+", "layers.*", name).removesuffix(".weight")
        is_plain = not (WHOLE.search(name) or STACKED.fullmatch(name) or "vis" in name)
        if plan.get(module) in styles and is_plain:
            assert axis == (None if cut.is_one_head(name) else styles[plan[module]]), name


def test_stages_and_back(cut, tmp_path):
    bench = Bench(tmp_path)
    staged = bench.convert(cut.folder, pp=2, tp=TP, fsdp=3, fuse=True)
    assert ray_reshard.diff(cut.folder.parent / "source", bench.convert(staged, to="hf")).equal


@pytest.mark.parametrize(
    "model_type", ["qwen3_5", "nemotron_h", "granitemoehybrid", "llama4_text", "mistral4", "glm4"]
)
def test_a_sectioned_tensor_that_is_cut_straight_through_fails(tmp_path, model_type):
    cut, kinds = Cut(tmp_path, model_type), {}
    for name, axis in cut.axes().items():
        if (
            axis is not None
            and len(sections(name, cut.saved[name].shape[axis], cut.model.config)) > 1
        ):
            kinds.setdefault(re.sub(r"\d+", "", name), (name, axis))
    assert kinds
    for name, axis in kinds.values():
        shares = cut.saved[name].chunk(cut.ep if STACKED.fullmatch(name) else 1)
        straight = [part for share in shares for part in share.chunk(TP, axis)] * cut.ep
        ranks = [held | {name: straight[number]} for number, held in enumerate(cut.ranks)]
        assert cut.wrong_units(ranks), name
