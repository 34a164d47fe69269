"""The usual tool for each job of computing.py: PEER OUT INPUT..."""

import json
import os
import sys
import tempfile

WORKERS = len(os.sched_getaffinity(0))
KEPT = ["lm_head", "model.embed_tokens"]


def llmcompressor(out, model, scheme="FP8_BLOCK"):
    from llmcompressor import model_free_ptq

    model_free_ptq(model, out, scheme=scheme, ignore=KEPT, max_workers=WORKERS, device="cpu")


def llmcompressor_search(out, model):
    llmcompressor(out, model, preset("NVFP4A16", observer="nvfp4_expanded_mse"))


def preset(name, **settings):
    """Return one of llmcompressor's schemes, with other settings for its weights."""
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(name, ["Linear"])
    for key, value in settings.items():
        setattr(scheme.weights, key, value)
    return scheme


def compressed_tensors(out, model):
    from compressed_tensors.entrypoints import convert

    undo = convert.CompressedTensorsDequantizer(model, ignore=["re:.*norm$"])
    convert.convert_checkpoint(model, out, undo, max_workers=WORKERS, device="cpu")


def peft(out, model, adapter):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(model)
    PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(out)


def mergekit(out, *models):
    listed = [{"model": model, "parameters": {"weight": 1}} for model in models]
    mergekit_recipe(
        out, json.dumps({"merge_method": "linear", "dtype": "bfloat16", "models": listed})
    )


def mergekit_recipe(out, text):
    from mergekit.scripts.run_yaml import main

    with tempfile.NamedTemporaryFile("w", suffix=".yml") as recipe:
        recipe.write(text)
        recipe.flush()
        main(
            [recipe.name, out, "--no-copy-tokenizer", "--no-write-model-card"],
            standalone_mode=False,
        )


if __name__ == "__main__":
    os.environ.pop("OMP_NUM_THREADS", None)
    globals()[sys.argv[1].replace("-", "_")](*sys.argv[2:])
