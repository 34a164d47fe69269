"""The files of Mistral's and Meta's own inference code: `consolidated` weights and params.json."""

from ray_reshard.discovery.file_kinds import PARAMS
from ray_reshard.frameworks.framework import FolderReader, Framework, Naming

PARTS = r"consolidated\.(?P<rank>\d+)\.pth?"

FRAMEWORK = Framework(
    "mistral",
    (
        FolderReader((PARTS,), "mistral.reading:read", last_resort=True),
        Naming(
            "mistral",
            "mistral.mapping:imported",
            marks=r"layers\.\d+\.attention\.wq\.",
            side_file=PARAMS,
        ),
    ),
)
