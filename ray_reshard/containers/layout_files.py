"""Files that describe how ranks are cut: our layouts, and the strategies of Paddle and MindSpore.

In both frameworks each rank describes only its own pipeline stage.
"""

import logging
import re
from collections.abc import Container, Sequence

from ray_reshard.core.checkpoint import Checkpoint, Comparison
from ray_reshard.core.documents import MAX_YAML_BYTES, parse_yaml
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    LayoutError,
    some_names,
)
from ray_reshard.core.patterns import FirstMatch
from ray_reshard.core.tensor import Tensor
from ray_reshard.sharding.replicas import sampled_replicas
from ray_reshard.sharding.rules import RuleLayout
from ray_reshard.sharding.spec import LayoutSpec
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

log = logging.getLogger(__name__)


def other_ranks(file: StoredFile) -> list[StoredFile]:
    """Return the files beside this one whose names differ from its own only in rank or stage."""
    named = re.fullmatch(r"(.*(?:rank|dist|stage)_?)\d+(\D*)", file.name)
    if named is None:
        return []
    folder = Folder.open(file.store, file.url.rpartition("/")[0] or "/")
    matches = folder.matching(rf"{re.escape(named[1])}\d+{re.escape(named[2])}")
    return [other for _, other in matches if other.name != file.name]


def note_absent(
    checkpoint: Checkpoint, names: Sequence[str], optional: Container[str], origin: str
) -> None:
    """Record what a strategy lists and no file holds. Only the `optional` may pass unasked."""
    reason = f"{origin} lists such a tensor, but no rank's file holds it"
    checkpoint.skipped.update(dict.fromkeys(names, reason))
    checkpoint.absent.update({name: reason for name in names if name not in optional})


def add_copies(
    checkpoint: Checkpoint, name: str, copies: Sequence[tuple[str, Tensor]], why: str
) -> None:
    """Keep the first of a tensor's copies, each given with its file, if the rest prove equal."""
    (first_url, first), *others = copies
    checkpoint.tensors[name] = first
    for url, other in others:
        if (other.shape, other.dtype) != (first.shape, first.dtype):
            raise DamagedCheckpointError(
                f"Tensor {name!r} is {first.dtype} {list(first.shape)} by {first_url}, but "
                f"{other.dtype} {list(other.shape)} by {url}, though {why}. "
                "Check that all the files are from one save."
            )
        problem = (
            f"Tensor {name!r} differs between {first_url} and {url}, though {why}. Check that "
            "all the files are from one save, or leave the tensor out with --exclude."
        )
        checkpoint.comparisons.append(Comparison(first, other, problem))


def check_named_strategy(checkpoint: Checkpoint, origin: str) -> None:
    """Compare the replicas of a strategy that the user named, as it may be another run's."""
    advice = (
        "Name the strategy that these files were saved under. If this is it, and the copies have "
        "only drifted, as batch statistics do, keep it as the only one beside the files, and drop "
        "--source-layout."
    )
    checks = sampled_replicas(checkpoint, checkpoint.tensors, origin, lambda name: advice)
    checkpoint.comparisons.extend(checks)


def require_listed(
    checkpoint: Checkpoint, lacking: Sequence[str], optional: Container[str], origin: str
) -> None:
    """Refuse a target that lacks weights which its strategy lists, unless they were excluded."""
    left_out = checkpoint.left_out
    included, excluded = FirstMatch(left_out.include or ["*"]), FirstMatch(left_out.exclude)
    wanted = (name for name in lacking if included(name) is not None and excluded(name) is None)
    if needed := [name for name in wanted if name not in optional]:
        raise LayoutError(
            f"{origin} lists {some_names(needed)}, which {checkpoint.url} lacks, so that model "
            "would not be loaded whole. Name this model's strategy, or rename the tensors. If they "
            "are to start afresh, say so with --exclude."
        )
    if lacking:
        log.warning("%s lists %s, which the source lacks.", origin, some_names(lacking))


def read_rule_layout(file: StoredFile) -> RuleLayout:
    spec = parse_yaml(file.read_all(MAX_YAML_BYTES), LayoutSpec, file.url, LayoutError)
    return RuleLayout(spec, file.url)
