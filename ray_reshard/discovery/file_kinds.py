"""What a name says of a file or a folder, whichever framework wrote it."""

import re

INDEX = r".*\.index\.json"
TRACKER = r"latest(_checkpointed_iteration\.txt|_train_state\.pt|_universal)?|last_checkpoint"
DESCRIPTION = rf"{INDEX}|model_index\.json|(manifest|delta)\.json|.*\.metadata|.*\.pdattr|{TRACKER}"
"""It says how other files belong together, so naming it means its folder."""

WEIGHTS = (
    r"(?i:.*\.(safetensors|pth?|bin|ckpt|distcp|pdparams|pdopt|pdmodel|gguf|ggml|onnx|onnx_data"
    r"|onnx\.data|h5|keras|msgpack|ot|nemo|tflite|mlmodel|llamafile|engine|ocdbt|pth?\.tar))"
    r"|_METADATA|.*\.data-\d+-of-\d+|(changes-\d+|index)\.delta"
)
"""Files of tensors, in the formats that are read and in others."""
SAVED_STATE = (
    r"(training_args|optim|optimizer|scheduler|scaler|sampler|rng_state|random_states|extra_state"
    r"|recipe_state|(latest_)?train_state|dl_state_dict|custom_checkpoint|data)"
    r"(_world_size)?(_\d+)?(_rank_?\d+)?\.(bin|pth?|pkl)"
)
"""What a trainer pickles beside the weights, and which is never the model."""

WHOLE_FILES = (
    rf"(?!({SAVED_STATE}|.*strateg.*\.ckpt)$).*\.(?i:safetensors|pth?|bin|ckpt)(\.index\.json)?"
)
"""Files that may hold whole tensors, and their indexes."""
PARAMS = "params.json"
"""The config of Mistral's and Meta's own code."""
BACKEND_FILE = "metadata.json"
"""Megatron says in it how a step is stored. Other programs use the name too."""

# Our own files of ranks, then those of vLLM, DCP, verl, Accelerate and DeepSpeed.
_ALWAYS_A_RANK = re.compile(
    r"/(rank-\d{5}\.(safetensors|pt)|model-(rank|pp-\d+-tp)-\d+-part-\d+\.safetensors"
    r"|shard-\d+-model-\d+-of-\d+\.safetensors|model_world_size_(?!1_)\d+_rank_\d+\.pt"
    r"|pytorch_model_fsdp_0_rank\d+\.bin|\w*zero_pp_rank_\w+\.pt|layer_\d+-model_[\w-]+\.pt)$"
)
# DeepSpeed, Megatron, Meta, Paddle and MindSpore also save a whole model as that of rank 0.
_MAYBE_A_RANK = re.compile(
    r"/(?P<numbered>mp_rank_\d+_model_states\.pt$|mp_rank_[\d_]+(?=/[^/]+$)"
    r"|consolidated\.\d+\.pth?$|[^/]*_dist\d+\.pdparams$"
    r"|rank_\d+(?=/[^/]+\.(ckpt|safetensors)$))"
)

_APART = r"(?<![a-z])"
_UPDATES = re.compile(rf"(?i){_APART}(?:steps?|iter|iteration|ba)[-_=]?(\d+)")
# torchtune ends the name of each part with the epoch.
_EPOCHS = re.compile(rf"(?i)(?:{_APART}epochs?[-_=]?|^hf_model_\d+_)(\d+)")
# Such a number may also be that of a rank or a part.
_SAVES = re.compile(
    rf"(?i)(?:{_APART}(?:checkpoint|ckpt|chkpt|^weight_v)[-_=]?|^(?=\d+(?:\.metadata)?$))(\d+)"
)
# MindSpore's net-3_100.ckpt.
_EPOCH_AND_STEP = re.compile(r"-\d+_(\d+)\D*\.(ckpt|safetensors)$")


def stated_step(name: str) -> int | None:
    """Return the step, or else the epoch, that a name gives as such."""
    match = _UPDATES.search(name) or _EPOCH_AND_STEP.search(name) or _EPOCHS.search(name)
    return int(match[1]) if match else None


def likely_step(name: str) -> int | None:
    """Like `stated_step`, but also for `checkpoint-500`, a bare number and the like."""
    if (step := stated_step(name)) is not None:
        return step
    match = _SAVES.search(name)
    return int(match[1]) if match else None


def series_of(name: str) -> str:
    """Return what names have in common if they differ only in their numbers."""
    return re.sub(r"\d+", "0", name)


def is_weights(path: str) -> bool:
    return re.fullmatch(WEIGHTS, path.rpartition("/")[2]) is not None


def is_always_a_rank(path: str) -> bool:
    return _ALWAYS_A_RANK.search(path) is not None


def maybe_a_rank(path: str) -> str | None:
    """Return the name in a path that has a rank's number, where one rank may also hold all."""
    return match["numbered"] if (match := _MAYBE_A_RANK.search(path)) else None


def is_first_rank(name: str) -> bool:
    return re.search(r"(rank_|dist|consolidated\.)[0_]*[1-9]", name) is None
