"""--to peft: only what was trained, as `PeftModel.from_pretrained` loads it."""

import json
from dataclasses import replace
from typing import Any

from ray_reshard.compute.adapters.adapter import (
    MAGNITUDES,
    Adapter,
    adapter_names,
    holds_base,
    plain,
)
from ray_reshard.compute.adapters.files import CONFIG, SUBFOLDER, WEIGHTS
from ray_reshard.compute.adapters.settings import changed_base
from ray_reshard.containers.options import WriteOptions
from ray_reshard.containers.safetensors import file_image
from ray_reshard.core.checkpoint import CONFIG as MODEL_CONFIG
from ray_reshard.core.errors import UnsupportedError
from ray_reshard.core.omissions import leave_out_routinely
from ray_reshard.core.shard import FileImage
from ray_reshard.frameworks.framework import Request
from ray_reshard.model.bind import Weights
from ray_reshard.ops.changes import without
from ray_reshard.sharding.arrangement import Arrangement


def exported(weights: Weights, request: Request) -> Weights:
    checkpoint = weights.checkpoint
    if not adapter_names(checkpoint):
        raise UnsupportedError(
            f"--to peft writes the adapter that a checkpoint holds, and {checkpoint.url} has no "
            "tensor that peft names lora_A or lora_B."
        )
    adapter = Adapter.of(checkpoint)
    if holds_base(checkpoint) and not adapter.settings.loads_onto_base:
        raise changed_base(adapter.settings, checkpoint.url)
    config, tensors = adapter.document, adapter.saved()
    kept = {id(tensor) for tensor in (*tensors.values(), *adapter.tokens.values())}
    others = dict.fromkeys(n for n, t in checkpoint.tensors.items() if id(t) not in kept)
    leave_out_routinely(others, "they are no part of the adapter", kind="all but the adapter")
    checkpoint = without(checkpoint, others)
    if "target_modules" not in config:
        config = config | _targets(adapter)
    text = checkpoint.literal(CONFIG, json.dumps(config, indent=2).encode() + b"\n")
    # With a config.json, transformers would take the folder for a whole model.
    files = {name: file for name, file in checkpoint.side_files.items() if name != MODEL_CONFIG}
    skipped = {name: why for name, why in checkpoint.skipped.items() if name != f"{SUBFOLDER}/"}
    if MODEL_CONFIG in checkpoint.side_files:
        skipped[MODEL_CONFIG] = "it describes the base"
    side_files = files | {CONFIG: text}
    return Weights(replace(checkpoint, tensors=tensors, side_files=side_files, skipped=skipped))


def _targets(adapter: Adapter) -> dict[str, Any]:
    """verl records only the rank and alpha, so the tensors tell the rest."""
    return {
        "target_modules": sorted(set(map(plain, adapter.factors))),
        "modules_to_save": sorted({name.rpartition(".")[0] for name in adapter.copies}) or None,
        "use_dora": any(MAGNITUDES in factors for factors in adapter.factors.values()),
    }


def write(arrangement: Arrangement, options: WriteOptions) -> list[FileImage]:
    return [file_image(WEIGHTS[0], arrangement.shards_of(0), marker=True)]
