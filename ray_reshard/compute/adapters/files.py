"""Finding an adapter's files, and the settings that it was trained with."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.documents import parse_json
from ray_reshard.core.errors import UnsupportedError
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
SUBFOLDER = "lora_adapter"
_VERL = "lora_train_meta.json"
_VERL_KEYS = ("r", "lora_alpha", "task_type")


def folders_with_settings(folder: Folder) -> Iterator[Folder]:
    yield folder
    if SUBFOLDER in folder.folders:
        yield folder.subfolder(SUBFOLDER)


def saved_weights(folder: Folder) -> StoredFile | None:
    near = folders_with_settings(folder)
    return next((f.files[name] for f in near for name in WEIGHTS if name in f.files), None)


def with_settings(checkpoint: Checkpoint, folders: Iterable[Folder]) -> Checkpoint:
    """The first folder with any counts. peft's own file says more than verl's."""
    for folder in folders:
        near = list(folders_with_settings(folder))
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
        raise UnsupportedError(
            f"{checkpoint.url} has no {CONFIG} or {_VERL} with r and lora_alpha, so the strength "
            f"of its adapter would be a guess. Put {CONFIG} beside the weights."
        )
    return checkpoint.adapter_config
