"""Megatron-Core's `torch_dist` checkpoints, and the older folders of ranks."""

from pathlib import Path

from ray_reshard.frameworks.framework import FolderReader, Framework, Naming, Writer

BLOCKS = Path(__file__).with_name("blocks.yaml")
TRACKER = "latest_checkpointed_iteration.txt"
LATEST_STATE = "latest_train_state.pt"
TRAINER_FILES = r"run_config\.yaml|train_state\.pt|tokenizer/\w[\w.-]*"
RANK_FOLDER = r"mp_rank_(\d{1,6}(?:_\d{1,6}){0,2})"
_TRACKERS = r"latest_checkpointed_iteration\.txt|latest_train_state\.pt"
_STEP = r"(release|iter_\d+)/"

FRAMEWORK = Framework(
    "megatron",
    (
        FolderReader(
            (_TRACKERS,),
            "megatron.tracker:read",
            proof=(r"release|iter_\d+", rf"{RANK_FOLDER}/|metadata\.json|common\.pt|\.metadata"),
        ),
        FolderReader(
            (f"{RANK_FOLDER}/",), "megatron.rank_folders:read", proof=(RANK_FOLDER, r".*\.pt")
        ),
        FolderReader(
            (r"metadata\.json|common\.pt", r"\.metadata|common\.pt|__\d+_\d+\.distcp"),
            "megatron.distributed:read",
        ),
        Writer(
            "megatron",
            "megatron.writer:write",
            files=rf"{_STEP}(__\d+_\d+\.distcp|common\.pt|config\.json|{TRAINER_FILES})",
            markers=rf"{_TRACKERS}|{_STEP}(\.metadata|metadata\.json)",
            sharded=True,
            stores_global_tensors=True,
            holds=("values", "opaque"),
            takes_model=True,
            trains=True,
            naming="megatron",
            accept="megatron.writer:accept",
            export="megatron.writer:exported",
            shard="megatron.writer:sharded",
        ),
        Naming(
            "megatron",
            "megatron.mapping:imported",
            marks=r"(\w+\.){0,4}decoder\.layers\.(\d+\.)?self_attention\.linear_(qkv|proj)\.weight",
            values=("args",),
            pads=True,
        ),
    ),
    blocks=BLOCKS,
    saved_run="megatron.param_groups:read_run",
)
