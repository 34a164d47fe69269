"""DeepSpeed's ZeRO checkpoints, and its universal ones."""

from ray_reshard.frameworks.framework import FolderReader, Framework, Writer

LATEST_UNIVERSAL = "latest_universal"
_TAG = r"global_step\d+/"
_STATES = r".*_(model|optim)_states\.pt"
_MASTERS = "where DeepSpeed keeps the float32 weights"

FRAMEWORK = Framework(
    "deepspeed",
    (
        FolderReader(
            (_STATES,), "deepspeed.reader:read_step", owns=_STATES, before_whole_model=_MASTERS
        ),
        FolderReader(
            (r"latest(_universal)?",),
            "deepspeed.reader:read_latest",
            proof=(r".*", _STATES),
            before_whole_model=_MASTERS,
        ),
        Writer(
            "deepspeed",
            "deepspeed.writer:write",
            files=rf"{_TAG}zero/([^/]+/\w+|optimizer_state)\.pt",
            markers=rf"{LATEST_UNIVERSAL}|{_TAG}(zero_pp_rank_0_)?mp_rank_00_model_states\.pt",
            sharded=False,
            holds=("values",),
            trains=True,
            keeps_averages=True,
            export_live="deepspeed.writer:exported",
            always_live=True,
        ),
    ),
    saved_run="deepspeed.reader:read_run",
)
