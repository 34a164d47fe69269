"""PaddlePaddle: the dynamic distributed checkpoint, and the static auto-parallel one."""

from typing import TYPE_CHECKING, Any

from ray_reshard.frameworks.framework import (
    FileReader,
    FolderReader,
    Framework,
    LayoutReader,
    Writer,
)
from ray_reshard.frameworks.pytorch import TOO_LONG

if TYPE_CHECKING:
    from ray_reshard.core.checkpoint import Checkpoint

_REFUSED = rf"{TOO_LONG}|(StructuredToParameterName|UnpackBigParamInfor)@@"
_SCALARS = (type(None), bool, int, float, str)


def static_values(checkpoint: "Checkpoint") -> dict[str, Any]:
    """Return the values that a .pdopt file can hold. Paddle's loader makes an array of each."""
    return {
        name: value
        for name, value in checkpoint.values.items()
        if name not in checkpoint.tensors
        and all(type(v) in _SCALARS for v in (value if type(value) in (list, tuple) else [value]))
    }


FRAMEWORK = Framework(
    "paddle",
    (
        FolderReader((r"\d+\.metadata",), "paddle.dynamic:read", takes_source_layout=True),
        FolderReader((r"\d+_\d+\.distcp",), "paddle.dynamic:read"),
        FolderReader(
            (r".*(_dist|_rank)\d+\.pdattr",),
            "paddle.static:read",
            takes_source_layout=True,
            owns=r"rank_mapping\.csv|.*_(dist\d+|serial)\.pdmodel",
        ),
        FolderReader((r".*_dist\d+\.pdparams|model_state_rank\d+\.pdmodel",), "paddle.static:read"),
        FileReader((".pdparams", ".pdopt"), "paddle.state_file:read_state"),
        LayoutReader((".pdattr", ".json"), "paddle.layout:read_layout"),
        Writer(
            "paddle",
            "paddle.dynamic:write",
            files=r"\d+_\d+\.(distcp|safetensors)",
            rank_files=r"(\d+)_0\.distcp",
            markers=r"\d+\.metadata",
            refuses=_REFUSED,
            sharded=True,
        ),
        Writer(
            "paddle-static",
            "paddle.static:write",
            files=r"model_dist\d+\.(pdparams|pdopt)",
            rank_files=r"model_dist(\d+)\.(?:pdparams|pdopt)",
            markers=r"model_dist\d+\.pdattr",
            sharded=True,
            some_values=static_values,
            listed=True,
            refuses=_REFUSED,
        ),
    ),
)
