"""Finding an adapter's files, and the settings that it was trained with."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.computed import sources_of
from ray_reshard.core.documents import parse_json
from ray_reshard.core.errors import IncompleteCheckpointError, UnsupportedError, some_names
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
SUBFOLDER = "lora_adapter"
PREFIX = "base_model.model."
"""What peft puts before each name of the model that it wraps."""
TRAINED_BESIDE = (
    r"(non_lora_(trainables|state_dict)|mm_projector|vit|trainable_params|value_head)"
    r"\.(bin|pth?|safetensors)"
)
"""Where LLaVA and its forks, ms-swift, LongLoRA and LLaMA-Factory save what they train in full."""

_VERL = "lora_train_meta.json"
_VERL_KEYS = ("r", "lora_alpha", "task_type")


def _folders_with_settings(folder: Folder) -> Iterator[Folder]:
    yield folder
    if SUBFOLDER in folder.folders:
        yield folder.subfolder(SUBFOLDER)


def saved_weights(folder: Folder) -> StoredFile | None:
    near = _folders_with_settings(folder)
    return next((f.files[name] for f in near for name in WEIGHTS if name in f.files), None)


def saved_folder(checkpoint: Checkpoint) -> str | None:
    """Return the folder of a checkpoint that was read from peft's own file of weights."""
    for number in sources_of([*checkpoint.tensors.values()][:1]):
        folder, _, name = checkpoint.sources[number].url.rpartition("/")
        if name in WEIGHTS:
            return folder
    return None


def with_settings(checkpoint: Checkpoint, folders: Iterable[Folder]) -> Checkpoint:
    """Add the settings of the first folder that has any. peft's own file says more than verl's."""
    for folder in folders:
        near = list(_folders_with_settings(folder))
        for file in (f.files[name] for name in (CONFIG, _VERL) for f in near if name in f.files):
            stated = parse_json(file.read_all(), dict[str, Any], file.url)
            if file.name == _VERL:
                stated = {key: stated.get(key) for key in _VERL_KEYS}
            is_lora = stated.get("peft_type") in (None, "LORA")
            if not is_lora or None not in (stated.get("r"), stated.get("lora_alpha")):
                checkpoint.add_source(file)
                return replace(checkpoint, adapter_config={"peft_type": "LORA"} | stated)
    return checkpoint


def required_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    if checkpoint.adapter_config is None:
        # peft saves its config after the weights.
        is_being_saved = saved_folder(checkpoint) and CONFIG not in checkpoint.side_files
        raise (IncompleteCheckpointError if is_being_saved else UnsupportedError)(
            f"{checkpoint.url} has no {CONFIG} or {_VERL} with r and lora_alpha, so the strength "
            f"of its adapter would be a guess. Put {CONFIG} beside the weights."
        )
    return checkpoint.adapter_config


def without_adapter_files(checkpoint: Checkpoint, *, merged: Checkpoint | None) -> Checkpoint:
    """Forget an adapter's files in a model's folder, which are neither copied nor left out."""
    names = {CONFIG, f"{SUBFOLDER}/", *WEIGHTS}
    if merged is not None:
        urls = (merged.sources[number].url for number in sources_of(merged.tensors.values()))
        names |= {url.removeprefix(f"{checkpoint.url}/") for url in urls}
    return replace(
        checkpoint,
        side_files={n: file for n, file in checkpoint.side_files.items() if n not in names},
        skipped={name: why for name, why in checkpoint.skipped.items() if name not in names},
    )


def refuse_unmerged(checkpoint: Checkpoint, *, is_given: bool) -> None:
    """Refuse a checkpoint whose trained weights are in adapters. The user may have given one."""
    if names := sorted(checkpoint.parameters.adapters, key=lambda name: "base_layer" in name):
        raise UnsupportedError(
            f"{checkpoint.url} holds LoRA weights, such as {some_names(names, most=2)}. Without "
            "them the model would be the untrained base. If it holds the base too, add "
            f"--merge-lora. If not, convert the base with --adapter {checkpoint.url}."
        )
    for name in () if is_given else (CONFIG, f"{SUBFOLDER}/"):
        if name in checkpoint.side_files or name in checkpoint.skipped:
            raise UnsupportedError(
                f"The weights of {checkpoint.url} come with {name}, so they are probably the "
                "untrained base of a LoRA adapter. Add --merge-lora. If they are merged already, "
                f"move {name} out of the folder."
            )
