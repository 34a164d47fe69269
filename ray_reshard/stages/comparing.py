"""For `diff`: a trainer's checkpoint under the names that its export has."""

import logging
from dataclasses import replace

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import ReshardError
from ray_reshard.core.wrappers import is_training_state
from ray_reshard.frameworks.registry import PUBLISHED_FORMAT, PUBLISHING_WRITER
from ray_reshard.model.naming import recognise
from ray_reshard.options import Options
from ray_reshard.stages.checking import checked
from ray_reshard.stages.components import flattened
from ray_reshard.stages.importing import imported
from ray_reshard.stages.reading import request_of

log = logging.getLogger(__name__)


def comparable(first: Checkpoint, second: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """Where only one of the two is a published model, map the other as --to hf does."""
    if first.components and second.components:
        first, second = flattened(first), flattened(second)
    if first.tensors.keys() == second.tensors.keys():
        return first, second
    match _is_published(first), _is_published(second):
        case True, False:
            return first, _as_published(second, first)
        case False, True:
            return _as_published(first, second), second
    return first, second


def _is_published(checkpoint: Checkpoint) -> bool:
    if checkpoint.format != PUBLISHED_FORMAT or checkpoint.config is None or checkpoint.naming:
        return False
    if checkpoint.parameters.states or any(map(is_training_state, checkpoint.tensors)):
        return False
    match = recognise(checkpoint)
    return match is None or not (match.wrapper or match.in_memory)


def _as_published(checkpoint: Checkpoint, export: Checkpoint) -> Checkpoint:
    """The export's config is the one that is true of the result, as to its vocabulary."""
    own, its = ((side.config or {}).get("model_type") for side in (checkpoint, export))
    text = (checkpoint.config or {}).get("text_config")
    part = "text" if own != its and isinstance(text, dict) else None
    source = checkpoint if part else replace(checkpoint, config=export.config)
    try:
        request = request_of(Options(to=PUBLISHING_WRITER, part=part))
        result = checked(imported(source, request), request).checkpoint
    except ReshardError as error:
        log.warning("Comparing by stored names, since --to hf refuses. %s", error)
        return checkpoint
    log.info("Comparing %s as --to hf would write it.", checkpoint.url)
    return result
