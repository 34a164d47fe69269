"""Has Megatron 0.21 build converted models from the flags that the conversion prints."""

import json
import shlex
from types import SimpleNamespace

import torch
import transformers

import ray_reshard
from tests.support.megatron_runs import run_script
from tests.support.tensors import load_whole

TOKENS = [[1, 99, 37, 52, 26, 98, 4, 77, 13, 50, 51, 8]]
# Sparse attention is cut only with sequence parallelism, and Bridge cannot cut OLMoE's norms.
UNCUT = ("deepseek_v32", "glm_moe_dsa", "olmoe")
GRID = [[1, 4, 4]]


def judged(sources, scratch, trained=()):
    """Return for each case what transformers and Megatron compute, and what Megatron saves."""
    jobs, results = {}, {}
    for case, source in sources.items():
        (folder := scratch / case).mkdir()
        config = json.loads((source / "config.json").read_text())
        weights = load_whole(source)
        degrees = {"tp": 1 if config["model_type"] in UNCUT else 2}
        degrees |= {"ep": 2} if any(".experts." in name for name in weights) else {}
        result = ray_reshard.convert(source, folder / "load", to="megatron", **degrees)
        job = jobs[case] = {name: folder / name for name in ("load", "distributed", "logits")}
        job |= {"trained": folder / "trained"} if case in trained else {}
        flags = shlex.split(result.advice.partition("flags: ")[2])
        job |= {"flags": flags, "tokens": TOKENS, "model_type": config["model_type"]}
        if tower := {n[7:]: weights[n].shape for n in weights if n.startswith("visual.")}:
            live = transformers.AutoModel.from_pretrained(source).visual.state_dict()
            job["visual"] = {name: tower[name] for name in live}
        elif "vision_config" in config:
            job |= {"vision_config": config["vision_config"], "image": folder / "image"}
        expected = computed(source, job.get("image"))
        results[case] = SimpleNamespace(source=source, expected=expected, degrees=degrees, **job)
    (scratch / "jobs.json").write_text(json.dumps(list(jobs.values()), default=str))
    run_script("megatron_families.py", scratch / "jobs.json")
    return results


@torch.no_grad()
def computed(folder, image=None):
    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model = getattr(transformers, architecture).from_pretrained(folder, attn_implementation="eager")
    results = {"text": model(input_ids=torch.tensor(TOKENS), use_cache=False).logits}
    if image:
        tower, grid = model.model.visual, torch.tensor(GRID)
        shape = (int(grid.prod()), tower.patch_embed.proj.weight[0].numel())
        pixels = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        torch.save((pixels, grid), image)
        output = tower(pixels, grid)
        earlier = getattr(output, "deepstack_features", None) or []
        results["image"] = torch.stack([output.pooler_output, *earlier])
    return results


def assert_computes_the_same(result, atol):
    error = result.logits.with_suffix(".error")
    assert not error.exists(), error.read_text()
    theirs = torch.load(result.logits)
    assert theirs.keys() == result.expected.keys()
    for name, expected in result.expected.items():
        actual = theirs[name][..., : expected.shape[-1]]
        torch.testing.assert_close(actual, expected, atol=atol, rtol=0)
