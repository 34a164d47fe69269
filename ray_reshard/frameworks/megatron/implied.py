"""The saved arguments that must say what the config says, as `holds` in settings.yaml has them."""

from typing import Any

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import LayoutError
from ray_reshard.frameworks.megatron.keys import ARGUMENTS
from ray_reshard.frameworks.megatron.settings import settings
from ray_reshard.mapping.block_map import Routes


def require_implied(checkpoint: Checkpoint, routes: Routes) -> None:
    """An argument that was saved as null counts too: it switched something off."""
    saved, scope = checkpoint.values.get(ARGUMENTS), routes.scope()
    if not isinstance(saved, dict):
        return
    conditions: dict[str, Any] = {}
    for requirement in settings().requires:
        conditions |= requirement.holds if scope.truth(requirement.when) else {}
    layers = range(next((stack.count for stack in routes.model.stacks), 1))
    for name in [name for name in conditions if name in saved]:
        value = list(saved[name]) if isinstance(saved[name], tuple) else saved[name]
        scopes = (scope.given({"value": value, "layer": layer}) for layer in layers)
        if any(one.truth(conditions[name]) is False for one in scopes):
            raise LayoutError(
                f"{checkpoint.url} was trained with {name}={str(value)[:80]}, so a model of "
                f"{routes.model.name} with this config would compute something else from its "
                "weights. Give the --config of the model that was trained, or keep the stored "
                "names with --to safetensors."
            )
