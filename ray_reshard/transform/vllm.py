"""The tensors of vLLM's own modules, for its sharded_state files."""

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import UnsupportedError
from ray_reshard.layout.arrangement import Arrangement
from ray_reshard.transform.model import Model
from ray_reshard.transform.request import Request


def arrange(model: Model, checkpoint: Checkpoint, request: Request) -> Arrangement:
    raise UnsupportedError("Use --to hf.")
