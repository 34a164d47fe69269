"""The manual's commands run, on small stand-ins for the checkpoints that they name."""

import json
import re
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ray_reshard
from scripts import reference
from tests.support import maxtext, models
from tests.support.command import run
from tests.support.deltas import save_slime_version, stepped
from tests.support.manual import ON_A_CLUSTER, ROOT, commands, examples
from tests.support.quantised import adapter_for
from tests.support.shared import shared_path
from tests.support.tensors import load_file, save_file

PAGES = [ROOT / "README.md", *sorted({*ROOT.glob("C*.md"), *ROOT.glob("docs/**/*.md")})]


def blocks(language, starting):
    """Return each example, with the output that follows it, unless it needs other programs."""
    pattern = re.compile(f"```{language}\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.S)
    return [
        pytest.param(*match.groups(), id=f"{page.relative_to(ROOT)}-{number}")
        for page in PAGES
        for number, match in enumerate(pattern.finditer(page.read_text()))
        if match[1].startswith(starting) and ON_A_CLUSTER not in match[1]
        if page.name != "onward.md"
    ]


def save_model(path, tensors, config):
    save_file(path / "model.safetensors", tensors)
    (path / "config.json").write_text(json.dumps(config))
    (path / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 0}}}))


def llama(path):
    """With the sizes of the reference checkpoints, and finite values."""
    tensors, config = models.llama(hidden=32, ffn=80)
    draw = np.random.default_rng(0).standard_normal
    weights = {name: (draw(a.shape) / 50).astype(a.dtype) for name, a in tensors.items()}
    save_model(path, weights, config)


def later(steps):
    """That model after so many steps of training, each of which changes 1% of it."""

    def make(path):
        llama(path)
        tensors = dict(sorted(load_file(path / "model.safetensors").items()))
        for seed in range(steps):
            tensors = stepped(tensors, seed)
        save_file(path / "model.safetensors", tensors)

    return make


def diverged(path):
    for step, factor in ((800, 1), (900, 40), (1000, np.nan)):
        later(step // 100 - 8)(path / f"step_{step}")
        tensors = load_file(file := path / f"step_{step}/model.safetensors")
        tensors["model.layers.1.mlp.up_proj.weight"][0] *= factor
        save_file(file, tensors)


def job(path):
    path.write_text(examples("docs/guides/jobs.md", "yaml")[0])
    llama(Path("run/step_1000"))


def experts():
    tensors, config = models.mixture()
    norms = {f"model.layers.0.self_attn.{side}_norm.weight": (4,) for side in "qk"}
    return tensors | models.arrays(norms), config | {"num_experts_per_tok": 2}


def mixture(path):
    save_model(path, *experts())


def converted(model=llama, **options):
    def make(path):
        model(original := path.with_name(f"{path.name}-original"))
        ray_reshard.convert(original, path, **options)

    return make


def quantised(path):
    tensors, config = experts()
    name = "model.layers.0.mlp.experts.0.up_proj.weight"
    tensors[name] = np.ones(tensors[name].shape, ml_dtypes.float8_e4m3fn)
    tensors[f"{name}_scale_inv"] = np.ones((1, 1), np.float32)
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    save_model(path, tensors, config)


def adapter(path):
    adapter_for(models.llama(hidden=32, ffn=80)[0], path)


def adapted(path):
    llama(path)
    adapter(path)
    factors = load_file(path / "adapter_model.safetensors")
    tensors = {name.replace(".weight", ".default.weight"): array for name, array in factors.items()}
    for name, array in load_file(path / "model.safetensors").items():
        tensors["base_model.model." + name.replace("_proj.", "_proj.base_layer.")] = array
    (path / "adapter_model.safetensors").unlink()
    save_file(path / "model.safetensors", tensors)


def composite(path):
    """A Llama beside a tower of one tensor."""
    text, config = models.llama()
    shapes = {"vision_tower.patches.weight": (16, 16)}
    for number in (1, 2):
        shapes[f"multi_modal_projector.linear_{number}.weight"] = (16, 16)
    tensors = {f"language_model.{name}": array for name, array in text.items()}
    parts = {"text_config": config, "vision_config": {"model_type": "tower"}}
    stated = {"model_type": "llava", "multimodal_projector_bias": False}
    save_model(path, tensors | models.arrays(shapes), stated | parts)


def reward(path):
    tensors, config = models.llama(tied=True)
    save_model(path, tensors | models.arrays({"value_head.weight": (1, 16)}), config)


def averaged(path):
    tensors, config = models.llama()
    save_model(path, tensors | {f"ema.{name}": array for name, array in tensors.items()}, config)


def trainer(path):
    converted(to="dcp", fsdp=2)(path.with_name("distributed"))
    shutil.copytree(path.with_name("distributed"), path / "pytorch_model_fsdp_0")


def first_layout_of_the_manual(path):
    path.write_text(examples("docs/reference/layouts.md", "yaml")[0])


def bare_ranks(path):
    first_layout_of_the_manual(Path("layout.yaml"))
    converted(layout="layout.yaml")(path)
    (path / "manifest.json").unlink()
    shutil.rmtree(path / ".ray-reshard")


def slime_versions(path):
    llama(Path("base-model"))
    tensors = load_file(Path("base-model/model.safetensors"))
    for version in (1, 2):
        old, tensors = tensors, stepped(tensors, version)
        save_slime_version(path.parent, version, tensors, old)


def fixture(relative):
    return lambda path: path.symlink_to(shared_path(f"fixtures/{relative}"))


STAND_INS = {
    **dict.fromkeys(["checkpoint", "base-model", "llama", "llama-70b", "Llama-3.1-8B"], llama),
    **{f"step_{800 + 100 * steps}": later(steps) for steps in range(3)},
    "job.yaml": job,
    "diverged-run": diverged,
    **dict.fromkeys(["my-adapter", "other-adapter"], adapter),
    **dict.fromkeys(["code-model", "math-model", "code", "math"], llama),
    "lora-run": adapted,
    "ema-run": averaged,
    "slime-run/weight_v000002": slime_versions,
    **dict.fromkeys(["checkpoint-500", "trainer-run/checkpoint-500"], trainer),
    **dict.fromkeys(["shards", "bare-ranks"], bare_ranks),
    "olmo-run/step1000": lambda path: path.symlink_to(shared_path("cases/olmo-core/src")),
    "Llama-3.1": lambda path: maxtext.saved(path, maxtext.both_forms(np.float32)[0]),
    "maxtext-llama3.1.yaml": lambda path: path.symlink_to(maxtext.LAYOUT),
    "llava": composite,
    "reward-model": reward,
    "layout.yaml": first_layout_of_the_manual,
    **dict.fromkeys(["Qwen3-30B-A3B", "models/Qwen3-30B-A3B"], mixture),
    **dict.fromkeys(["DeepSeek-V3", "models/DeepSeek-V3"], quantised),
    "checkpoint/step-1000": converted(to="torchtitan"),
    "global_step_100/actor": fixture("torch/verl_fsdp2_3ranks/src"),
    "verl-run/global_step_100/actor": fixture("torch/verl_fsdp2_3ranks/src"),
    "deepspeed-run": fixture("torch/deepspeed_zero3_3ranks/src"),
    "megatron-run": fixture("torch/megatron021_flat_pp2_ep2/src"),
    "runs/llama": converted(to="megatron", tp=2, pp=2),
    "runs/qwen3-moe": converted(mixture, to="megatron", ep=2),
    "run/step_1000": fixture("torch/dcp_fsdp2_3ranks_adamw/src"),
    "run/step_100": fixture("paddle/dcp_mesh2x2_pp_uneven/src"),
    "run/engine": fixture("paddle/static_mesh2x2_bf16/src"),
    "next": fixture("paddle/static_mesh2x2_bf16/src"),
    "run/checkpoints": fixture("mindspore/dp_mp_both_dims/src"),
    "run/strategy.ckpt": fixture("mindspore/dp_mp_both_dims/src/strategy.ckpt"),
    "serve_strategy.ckpt": fixture("mindspore/dp_mp_both_dims/src/strategy.ckpt"),
}


def provide(arguments):
    for argument in arguments:
        path = Path(argument if argument in STAND_INS else argument.partition("/")[0])
        if str(path) in STAND_INS and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            STAND_INS[str(path)](path)


def output_of(block):
    """Run a block's commands in the current folder, which the output calls /data."""
    lines = []
    for command, *arguments in commands(block):
        if command == "convert":
            # Lines that share a target are alternatives.
            shutil.rmtree(arguments[1], ignore_errors=True)
        provide(arguments[:1] + arguments[2:] if command == "convert" else arguments)
        result = run(command, *arguments, status=int("diverged-run" in arguments))
        assert result.stdout
        lines += re.findall("(?m)^(?:Note|Warning): .*", result.stderr)
        lines += result.stdout.splitlines()
    return "".join(f"{line.rstrip()}\n" for line in lines).replace(str(Path.cwd()), "/data")


def without_times(text):
    return re.sub(r"in [\d.]+ s\b", "", text)


@pytest.mark.parametrize(("block", "shown"), blocks("sh", "ray-reshard"))
def test_commands_succeed_and_print_what_is_shown(block, shown, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = output_of(block)
    assert shown is None or without_times(output) == without_times(shown)


@pytest.mark.parametrize(("block", "shown"), blocks("python", "import"))
def test_python_examples_run(block, shown, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    provide(["checkpoint"])
    names = {}
    exec(block, names)
    assert names.keys() & {"weights", "converter"}
    assert capsys.readouterr().out == (shown or "")


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    linked = set()
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"
            if page.name == "README.md":
                linked.add(target)
    assert set(PAGES[1:]) <= linked


def test_the_code_names_only_pages_that_exist():
    files = [*ROOT.glob("ray_reshard/**/*.py"), *ROOT.glob("[ic][no]*/**/*.yaml")]
    named = {path for file in files for path in re.findall(r"docs/\S+\.md", file.read_text())}
    assert named
    assert [path for path in named if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", reference.PAGES, ids=lambda page: page.name)
def test_the_generated_tables_are_current(page):
    assert page.read_text() == reference.renewed(page.read_text()), "run: make reference"


def test_the_page_of_errors_quotes_real_messages(tmp_path):
    page = (ROOT / "docs/guides/errors.md").read_text()
    code = "".join(file.read_text() for file in (ROOT / "ray_reshard").rglob("*.py"))
    code = re.sub(r'"\s+f?"', "", code)
    phrases = re.findall(r"^\| `(.+?)`", page, re.M)
    assert phrases
    assert [phrase for phrase in phrases if phrase not in code] == []
    save_model(tmp_path, *models.llama(heads=8, kv_heads=2))
    assert run("convert", tmp_path, tmp_path / "out", "--tp", 3, status=1).stderr in page
