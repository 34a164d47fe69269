"""One run at a time on a target."""

from ray_reshard.core.errors import TargetError


class ClaimedError(TargetError):
    """Another run holds the target."""
