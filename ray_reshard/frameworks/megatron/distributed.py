"""Reading `torch_dist`: a PyTorch distributed checkpoint, and the values of all ranks."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

from ray_reshard.containers.dcp import reader as dcp_reader
from ray_reshard.containers.options import ReadOptions
from ray_reshard.containers.torch.archive import Archive
from ray_reshard.containers.torch.saved import Saved
from ray_reshard.containers.torch.saving import detached
from ray_reshard.core.checkpoint import Checkpoint, Training
from ray_reshard.core.documents import parse_json
from ray_reshard.core.errors import DamagedCheckpointError, UnsupportedError
from ray_reshard.discovery.file_kinds import BACKEND_FILE
from ray_reshard.discovery.side_files import with_side_files
from ray_reshard.frameworks.megatron import (
    TRAINER_FILES,
    common,
    optimizer,
    run_config,
)
from ray_reshard.frameworks.megatron.keys import ARGUMENTS, COMMON_FILE, COMMON_ITEM, NAMING
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

BACKEND = "torch_dist"
_TOKENIZER = "tokenizer"
_CONVENTIONS = ("rotary_interleaved", "layernorm_zero_centered_gamma")


def read(folder: Folder, options: ReadOptions) -> Checkpoint:
    backend_file = folder.file(BACKEND_FILE, "Megatron's torch_dist format")
    match parse_json(backend_file.read_all(), object, backend_file.url):
        case {"sharded_backend": backend} if backend != BACKEND:
            raise UnsupportedError(
                f"{folder.url} was saved with Megatron's {str(backend)[:40]!r} backend. Have the "
                "trainer save it again with --ckpt-convert-format torch_dist."
            )
        case {"sharded_backend": _}:
            return _read_torch_dist(folder, options)
    return dcp_reader.read(folder, options)  # Another program's metadata.json.


def _read_torch_dist(folder: Folder, options: ReadOptions) -> Checkpoint:
    checkpoint = replace(dcp_reader.read(folder, options), format="megatron", naming=NAMING)
    state, url = _common_state(checkpoint, folder)
    arguments = common.saved_arguments(state, url)
    if file := folder.files.get(run_config.NAME):
        arguments = run_config.with_run_config(arguments, file)
    arguments = arguments or _conventions_beside(folder)
    checkpoint = replace(checkpoint, training=Training(common=state))
    checkpoint = optimizer.in_model_shape(checkpoint, arguments, partial(_object, checkpoint))
    common.add_values(checkpoint, checkpoint.training.common, url)
    checkpoint.values[ARGUMENTS] = arguments | {"ckpt_format": BACKEND}
    return with_trainer_files(checkpoint, folder)


def _conventions_beside(folder: Folder) -> dict[str, Any]:
    """verl saves no arguments, but a file beside its `dist_ckpt` tells how the weights are held."""
    if not folder.url.endswith("/dist_ckpt"):
        return {}
    file = folder.above(folder.url)[0].files.get("transformer_config.json")
    fields = parse_json(file.read_all(), dict[str, Any], file.url) if file else {}
    return {name: fields[name] for name in _CONVENTIONS if type(fields.get(name)) is bool}


def with_trainer_files(checkpoint: Checkpoint, folder: Folder) -> Checkpoint:
    """Add what the trainer saves beside the tensors, in a step's folder."""
    files = dict(folder.files)
    checkpoint = with_side_files(checkpoint, folder, ReadOptions())
    if _TOKENIZER in folder.folders:
        tokenizer = folder.subfolder(_TOKENIZER)
        files |= {f"{_TOKENIZER}/{name}": file for name, file in tokenizer.files.items()}
    kept = {
        name: checkpoint.bytes_of(file)
        for name, file in files.items()
        if re.fullmatch(TRAINER_FILES, name)
    }
    return checkpoint.with_training(files=kept)


def _common_state(checkpoint: Checkpoint, folder: Folder) -> tuple[dict[Any, Any], str]:
    checkpoint.values.pop(COMMON_ITEM, None)
    if COMMON_ITEM in checkpoint.opaque and COMMON_FILE not in folder.files:
        state, url = _object(checkpoint, COMMON_ITEM), f"The item {COMMON_ITEM!r} of {folder.url}"
    else:
        file = folder.file(COMMON_FILE, "Megatron's torch_dist format")
        checkpoint.opaque[COMMON_FILE] = checkpoint.bytes_of(file)
        state, url = detached(Saved.open(file)), file.url
    if type(state) is not dict:
        raise DamagedCheckpointError(
            f"{url} is not the dict that Megatron saves. Use an earlier checkpoint."
        )
    return state, url


def saved_item(checkpoint: Checkpoint, name: str) -> Saved:
    """Open an item that is no tensor."""
    item = checkpoint.opaque[name]
    if not item.size:
        raise DamagedCheckpointError(
            f"The item {name!r} of {checkpoint.url} is empty. Use an earlier checkpoint."
        )
    file = checkpoint.sources[item.pieces.source[0]]
    assert isinstance(file, StoredFile)
    label = f"The item {name!r} of {file.url}"
    return Saved(Archive(file, int(item.pieces.offset[0]), item.size, label=label))


def _object(checkpoint: Checkpoint, name: str) -> Any:
    """Megatron keeps each of its objects in a list of one."""
    root = detached(saved_item(checkpoint, name))
    return root[0] if type(root) is list and root else None
