"""`dcp_reader`: any checkpoint as the source of `torch.distributed.checkpoint.load`."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ray_reshard.core.errors import UsageError
from ray_reshard.opening import options_for
from ray_reshard.stages.inputs import Sources

if TYPE_CHECKING:
    from ray_reshard.api.storage_reader import CheckpointReader

# The state that is loaded says how each tensor is cut.
_CUTS = ("tp", "pp", "ep", "fsdp", "layout")


def dcp_reader(src: Sources, **options: Any) -> "CheckpointReader":
    """Return a `storage_reader` for `dcp.load`, which fills a live model and its optimizer.

    Call it on every rank. The `options` are those of `open`, apart from the degrees and `layout`.
    A plain distributed checkpoint keeps its keys, and any other source gets those of its live
    model. See docs/reference/loading.md.
    """
    chosen = options_for("dcp_reader", {"to": "dcp"} | options, but=_CUTS)
    if not find_spec("torch"):
        raise UsageError("dcp_reader needs torch. Install it, or read arrays with `open`.")
    from ray_reshard.api.storage_reader import CheckpointReader

    return CheckpointReader(src, chosen)
