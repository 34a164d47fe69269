"""Models of sentence-transformers and diffusers, judged by what their own libraries load."""

import shutil

import diffusers
import peft
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import BertTokenizer, CLIPTextConfig, CLIPTextModel, CLIPTokenizer

import ray_reshard
from tests.support.tiny_models import tiny_model
from tests.support.type_sweep import assert_same

TEXTS = ["a b c", "c c a"]


def sentence_model(folder, seed, routed=False):
    tiny_model("bert", "BertModel", seed=seed).save_pretrained(folder / "bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(folder / "bert")
    body = modules.Transformer(str(folder / "bert"))
    width = body.auto_model.config.hidden_size
    dense = modules.Dense(width, 8)
    if routed:
        dense = modules.Router({"query": [dense], "document": [modules.Dense(width, 8)]}, "query")
    model = SentenceTransformer(modules=[body, modules.Pooling(width), dense], device="cpu")
    model.save(str(folder / "saved"), create_model_card=False)
    return model, folder / "saved"


def loaded(folder):
    return SentenceTransformer(str(folder), device="cpu", local_files_only=True)


@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("via", [None, {"to": "dcp", "fsdp": 2}])
def test_a_sentence_model_keeps_its_modules(tmp_path, routed, via):
    model, source = sentence_model(tmp_path, 0, routed)
    if via:
        ray_reshard.convert(source, source := tmp_path / "between", **via)
    ray_reshard.convert(source, tmp_path / "out", to="hf")
    assert_same(loaded(tmp_path / "out").state_dict(), model.state_dict())
    assert (loaded(tmp_path / "out").encode(TEXTS) == model.encode(TEXTS)).all()
    assert ray_reshard.diff(tmp_path / "saved", tmp_path / "out").tensors == len(model.state_dict())


def test_its_modules_are_averaged_and_cast_like_the_rest(tmp_path):
    (a, first), (b, second) = (sentence_model(tmp_path / str(seed), seed) for seed in (0, 1))
    ray_reshard.average([first, second], tmp_path / "out", to="hf", dtype="bf16")
    result = loaded(tmp_path / "out")
    mean = {n: ((t + b.state_dict()[n]) / 2).bfloat16() for n, t in a.state_dict().items()}
    assert_same(result.to(torch.bfloat16).state_dict(), mean)
    assert (
        ray_reshard.inspect(tmp_path / "out/2_Dense").tensors["linear.weight"].dtype == "bfloat16"
    )


def adapted(source, folder):
    """Its trainer changes the adapter, and all of each sub-module."""
    model = loaded(source)
    model.add_adapter(peft.LoraConfig(r=2, task_type="FEATURE_EXTRACTION"))
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += torch.randn_like(weight) / 10
    model.prompts, model.default_prompt_name = {"query": "b "}, "query"
    model.save(str(folder), create_model_card=False)
    return model


@pytest.mark.parametrize("base", ["saved", "bert"])
def test_modules_that_were_trained_beside_an_adapter_arrive(tmp_path, base):
    model = adapted(sentence_model(tmp_path, 0)[1], tmp_path / "adapter")
    ray_reshard.convert(tmp_path / base, tmp_path / "out", to="hf", adapter=tmp_path / "adapter")
    torch.testing.assert_close(loaded(tmp_path / "out").encode(TEXTS), model.encode(TEXTS))


def test_they_follow_a_strength_and_a_mean_of_adapters(tmp_path):
    base, source = sentence_model(tmp_path, 0)
    one, other = (adapted(source, tmp_path / name)[2].linear.weight for name in "ab")
    ray_reshard.average([tmp_path / "a", tmp_path / "b"], mean := tmp_path / "mean", to="peft")
    ray_reshard.convert(source, tmp_path / "out", to="hf", adapter=mean, adapter_scale=0.5)
    expected = (base[2].linear.weight + (one + other) / 2) / 2
    torch.testing.assert_close(loaded(tmp_path / "out")[2].linear.weight, expected)


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("pipeline")
    sizes = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    text = CLIPTextConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    made = diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(**sizes),
        unet=diffusers.UNet2DConditionModel(
            sample_size=64, cross_attention_dim=8, **sizes, **blocks
        ),
        text_encoder=CLIPTextModel(text),
        tokenizer=CLIPTokenizer({"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2}, []),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    made.save_pretrained(folder, safe_serialization=False)
    return made, folder


def test_a_pipeline_is_converted_part_by_part(pipeline, tmp_path):
    made, source = pipeline
    ray_reshard.convert(source, tmp_path / "out", to="hf", dtype="fp16", max_shard_size="20kB")
    assert (tmp_path / "out/unet/diffusion_pytorch_model.safetensors.index.json").exists()
    result = diffusers.DiffusionPipeline.from_pretrained(
        tmp_path / "out", dtype=torch.float16, use_safetensors=True
    )
    for part in ("unet", "vae", "text_encoder"):
        halves = {name: t.half() for name, t in getattr(made, part).state_dict().items()}
        assert_same(getattr(result, part).state_dict(), halves)
    assert result.tokenizer("a").input_ids == made.tokenizer("a").input_ids
    assert ray_reshard.verify(tmp_path / "out").intact
    assert ray_reshard.diff(source, tmp_path / "out", rtol=1e-3, atol=1e-6).equal


@pytest.mark.parametrize("fault", ["no part", "no weights", "a short file"])
def test_a_pipeline_is_written_whole_or_not_at_all(pipeline, tmp_path, fault):
    source = shutil.copytree(pipeline[1], tmp_path / "source")
    weights = source / "vae/diffusion_pytorch_model.bin"
    if fault == "no part":
        shutil.rmtree(source / "vae")
    elif fault == "no weights":
        weights.unlink()
    else:
        weights.write_bytes(weights.read_bytes()[:-2000])
    with pytest.raises(ray_reshard.ReshardError, match="vae"):
        ray_reshard.convert(source, tmp_path / "out", to="hf")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("options", [{"to": "hf", "quantize": "fp8"}, {"fsdp": 2}, {"to": "dcp"}])
def test_an_option_for_one_model_is_refused_for_a_pipeline(pipeline, tmp_path, options):
    with pytest.raises(ray_reshard.ReshardError, match="is several models"):
        ray_reshard.convert(pipeline[1], tmp_path / "out", **options)
