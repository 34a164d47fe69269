"""From the source's tensors to those of the target, each with its placement."""

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.layout.arrangement import Arrangement
from ray_reshard.layout.rules import RuleLayout
from ray_reshard.transform.request import Request


def undo_source_layout(checkpoint: Checkpoint, layout: RuleLayout) -> Checkpoint:
    """Apply the inverses of the transforms of the layout that describes the source."""
    return checkpoint


def prepare(checkpoint: Checkpoint, request: Request) -> Arrangement:
    if request.layout is not None:
        return request.layout.arrange(checkpoint)
    return Arrangement.on_one_rank(checkpoint)
