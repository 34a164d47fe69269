"""torchtitan's checkpoints: DCP or torch_checkpointing, under each release's own names."""

from pathlib import Path

from ray_reshard.frameworks.framework import FolderReader, Framework, Naming, Writer
from ray_reshard.frameworks.pytorch import DCP_FILES, DCP_RANK_FILES

BLOCKS = Path(__file__).with_name("blocks.yaml")
METADATA = "metadata.pkl"
_ITEM = r"[\w-]+_{}\.(pt|safetensors)"
RELEASES = {"torchtitan": 4, "torchtitan-0.3": 3, "torchtitan-0.2": 2}

FRAMEWORK = Framework(
    "torchtitan",
    (
        FolderReader(
            (r"metadata\.pkl", _ITEM.format("0"), _ITEM.format(r"\d+")),
            "torchtitan.checkpointing:read",
        ),
        Naming(
            "torchtitan",
            "torchtitan.mapping:imported",
            # InternLM2's names are these with `model.` in front, but its attention is `wqkv`.
            marks=r"(_orig_mod\.)?layers\.\d+\.(_\w+\.)*"
            r"(attention\.w[qkvo]|feed_forward\.w\d+|(attention|ffn)_norm)\."
            r"|(\w+\.){0,4}layers\.\d+\.(_\w+\.)*"
            r"attention\.(qkv_linear|wq)\.",
        ),
        *(
            Writer(
                name,
                "pytorch.dcp:write",
                files=DCP_FILES,
                rank_files=DCP_RANK_FILES,
                markers=r"(__\d+)?\.metadata",
                sharded=True,
                holds=("values", "opaque"),
                stores_global_tensors=True,
                takes_model=True,
                trains=True,
                keeps_averages=RELEASES[name] >= 4,
                accept="torchtitan.mapping:accept",
                export="torchtitan.mapping:exported",
            )
            for name in RELEASES
        ),
    ),
    blocks=BLOCKS,
)
