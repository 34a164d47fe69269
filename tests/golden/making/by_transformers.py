"""The tiny models: their configs, the names and shapes in their files, and their live state."""

import json
from pathlib import Path

import torch
import transformers
import yaml

from tests.golden.notation import traceable
from tests.support import tiny_models
from tests.support.tensors import load_whole, save_file

CASES = yaml.safe_load(Path(__file__).with_name("cases.yaml").read_text())
COMMON, PUBLISHED = CASES.pop("_all"), CASES.pop("_published")
CONFIGS, FOR_VLLM = CASES.pop("_configs"), CASES.pop("_for_vllm")


def edit_config(folder, changes):
    def merged(config, changes):
        for key, new in changes.items():
            config[key] = merged(config.get(key, {}), new) if isinstance(new, dict) else new
        return {key: config[key] for key in config if changes.get(key, True) is not None}

    file = folder / "config.json"
    file.write_text(json.dumps(merged(json.loads(file.read_text()), changes)))


def save_model(case, folder, fill=traceable, **others):
    """Save the model, by default with weights that can be traced. Return its config and those."""
    model_type = case.partition("-")[0]
    defaults = tiny_models.default_values(model_type)
    prefix = "text_config." if "text_config" in defaults else ""
    common = {key: COMMON[key] for key in COMMON if key in defaults.get("text_config", defaults)}
    changes = {
        key if "." in key else prefix + key: value
        for key, value in (common | CASES.get(case, {})).items()
    }
    changes |= {at + key: others[key] for key in others for at in ("", prefix)}
    changes = {key.removeprefix("."): value for key, value in changes.items()}
    tiny_models.build(tiny_models.tiny_config(model_type, **changes)).save_pretrained(folder)
    shapes = {name: array.shape for name, array in sorted(load_whole(folder).items())}
    for old, new in PUBLISHED.get(case, {}).items():
        shapes = {name.replace(old, new): shape for name, shape in shapes.items()}
    weights = fill(shapes)
    save_file(folder / "model.safetensors", weights, {"format": "pt"})
    edit_config(folder, CONFIGS.get(case, {}))
    written = json.loads((folder / "config.json").read_text())
    del written["transformers_version"]
    return written, weights


def loaded(folder):
    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model_class = getattr(transformers, architecture)
    model, problems = model_class.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values()), problems
    return model.eval()


def state_dict(folder):
    return {name: tensor.numpy() for name, tensor in loaded(folder).state_dict().items()}


def logits(folder, tokens):
    with torch.no_grad():
        return loaded(folder)(torch.tensor(tokens)).logits
