"""Steps that are stored as what changed: our own deltas, slime's, and vLLM's patches."""

from ray_reshard.frameworks.framework import FolderReader, Framework, Writer

HEAD = "delta.json"
INDEX = "index.delta"
PATCH_FILES = r"patch-\d{12}\.safetensors"
SLIME_INDEX = "model.safetensors.index.json"
SLIME_VERSION = r"weight_v\d+"

FRAMEWORK = Framework(
    "delta",
    (
        FolderReader(
            (r"delta\.json", r"index\.delta"), "delta.reading:read", takes_source_layout=True
        ),
        FolderReader((PATCH_FILES,), "delta.vllm_patch:refuse_to_read"),
        Writer(
            "delta",
            "delta.writing:DeltaEncoding",
            files=r"(changes-\d+|index)\.delta",
            markers=r"delta\.json",
            sharded=False,
            holds=("values", "opaque"),
            trains=True,
            keeps_averages=True,
            next_step="Give the folder as a source to any command, and keep its base.",
            encodes=True,
        ),
        Writer(
            "vllm-patch",
            "delta.vllm_patch:PatchEncoding",
            files=PATCH_FILES,
            markers=PATCH_FILES,
            sharded=False,
            takes_model=True,
            takes_quantised=True,
            accept="hugging_face.files:accept",
            encodes=True,
            adds_files=True,
        ),
    ),
)
