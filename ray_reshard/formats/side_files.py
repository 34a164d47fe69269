"""The config, tokenizer and other small files that travel with a model."""

from typing import Any

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.documents import parse_json
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

CONFIG = "config.json"
SIDE_FILES = (
    r"(\w+_)?config\.json|tokenizer[\w.]*|special_tokens_map\.json|added_tokens\.json"
    r"|vocab\.\w+|merges\.txt|tekken\.json|chat_template\.\w+|\w[\w.]*\.(model|tiktoken|spm)"
    r"|(configuration|modeling|tokenization|(image_|video_)?processing)_\w+\.py"
    r"|README\.md|LICENSE[\w.-]*|NOTICE[\w.]*"
)


def read_config(file: StoredFile) -> dict[str, Any]:
    return parse_json(file.read_all(), dict[str, Any], file.url)


def add_side_files(checkpoint: Checkpoint, folder: Folder) -> None:
    """Add those of a folder that the checkpoint does not have yet."""
    for match, file in folder.matching(SIDE_FILES):
        if match[0] not in checkpoint.side_files:
            checkpoint.side_files[match[0]] = checkpoint.bytes_of(file)
            if match[0] == CONFIG:
                checkpoint.config = read_config(file)
