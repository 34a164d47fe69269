"""What tensors mean, kept beside files that have no place for it.

Nothing in its shape tells a tensor that is interleaved by head from one of plain sections, and
nothing in Megatron's weights tells the arguments that they were trained with.
"""

import logging
from dataclasses import replace
from typing import Any

import msgspec

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.documents import parse_json
from ray_reshard.core.errors import DamagedCheckpointError, some_names
from ray_reshard.core.shard import FileImage
from ray_reshard.core.tensor import Fusion
from ray_reshard.frameworks.framework import Writer
from ray_reshard.frameworks.native.manifest import from_json, to_json
from ray_reshard.frameworks.registry import NAMINGS
from ray_reshard.storage.store import StoredFile

log = logging.getLogger(__name__)

NAME = "ray-reshard.json"


class _Notes(msgspec.Struct, omit_defaults=True):
    fusions: dict[str, Fusion] = {}
    naming: str | None = None
    values: dict[str, Any] = {}


def noted_values(checkpoint: Checkpoint, writer: Writer) -> list[str]:
    naming = NAMINGS.get(checkpoint.naming or "")
    if naming is None or "values" in writer.holds:
        return []
    return [name for name in naming.values if name in checkpoint.values]


def images(checkpoint: Checkpoint, writer: Writer) -> list[FileImage]:
    """Return the file of notes, if one is needed.

    A naming alone needs no note, since its names show it.
    """
    fusions = {
        n: t.fusion for n, t in checkpoint.tensors.items() if t.fusion and t.fusion.groups > 1
    }
    if fusions:
        log.warning(
            "--to %s cannot record that %s is interleaved in groups, so other programs will take "
            "it for plain sections. Keep %s with the files: it tells ray-reshard.",
            *(writer.name, some_names(fusions), NAME),
        )
    values = {name: to_json(checkpoint.values[name]) for name in noted_values(checkpoint, writer)}
    notes = _Notes(fusions, checkpoint.naming, values)
    return [FileImage(NAME, [msgspec.json.encode(notes) + b"\n"])] if fusions or values else []


def with_notes(checkpoint: Checkpoint, file: StoredFile | None) -> Checkpoint:
    if file is None:
        return checkpoint
    notes, tensors = parse_json(file.read_all(), _Notes, file.url), dict(checkpoint.tensors)
    try:
        values = {name: from_json(value) for name, value in notes.values.items()}
        for name in notes.fusions.keys() & tensors.keys():
            if not notes.fusions[name].fits(tensors[name].shape):
                raise ValueError(f"its sections are not those of tensor {name!r}")
            tensors[name] = replace(tensors[name], fusion=notes.fusions[name])
    except (ValueError, TypeError) as error:
        raise DamagedCheckpointError(
            f"{file.url} does not describe the weights beside it: {error}. Copy both again."
        ) from None
    return replace(
        checkpoint,
        tensors=tensors,
        naming=checkpoint.naming or notes.naming,
        values=values | checkpoint.values,
        side_files={name: held for name, held in checkpoint.side_files.items() if name != NAME},
    )
