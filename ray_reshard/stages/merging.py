"""What the options ask of a merge, checked before anything is read."""

from typing import TYPE_CHECKING

from ray_reshard.core.errors import UsageError
from ray_reshard.frameworks.registry import writer_named
from ray_reshard.options import Options

if TYPE_CHECKING:
    from ray_reshard.compute.merge import Merge


def merge_of(options: Options, count: int) -> "Merge":
    """Return how so many sources are merged. Without a method, they are averaged."""
    from ray_reshard.compute.merge import Merge

    method, writer = options.method or "linear", writer_named(options.format)
    how = Merge.of(method, count, options.weights, options.density, options.seed)
    if options.method and writer.encodes:
        raise UsageError(
            f"merge does not go with --to {writer.name}: --base would name both the model that the "
            "sources were tuned from and the one to compare with. Merge first, and then convert "
            f"the result --to {writer.name}."
        )
    if how.needs_base and options.base is None:
        raise UsageError(
            f"--method {method} works on the sources' differences from the model that they were "
            "tuned from. Name that model with --base."
        )
    if writer.takes_adapter and (method != "linear" or options.merge_base):
        raise UsageError(
            f"--to {writer.name} writes an adapter, and only --method linear without --base makes "
            "one. Use --to hf for the merged model."
        )
    return how
