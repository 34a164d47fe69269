"""The strategies of all pipeline stages as one layout, of a source or of a target."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from ray_reshard.containers.layout_files import other_ranks, require_listed
from ray_reshard.core import limits
from ray_reshard.core.arrays import Shape
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import DamagedCheckpointError, LayoutError, some_names
from ray_reshard.core.mesh import Mesh
from ray_reshard.core.placement import CutError, Placement
from ray_reshard.frameworks.mindspore import strategy
from ray_reshard.frameworks.mindspore.strategy import (
    STAGE,
    Stages,
    StrategyEntry,
    TensorMap,
    placement_of,
    require_even,
)
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.storage.store import StoredFile

log = logging.getLogger(__name__)

_COUNTERS = ("global_step", "learning_rate", "step", "beta1_power", "beta2_power")


def unsaved_training_state(absent: list[str], held: Collection[str]) -> set[str]:
    """Return the counters, and each kind of state, such as `adam_m.`, that no weight has here.

    A file that ends between two records lacks only some tensors of a kind.
    """
    split = {name: name.partition(".") for name in (*absent, *held)}
    saved = {split[name][0] for name in held}
    return {
        name
        for name in absent
        if name in _COUNTERS or (split[name][0] not in saved and split[name][2] in split)
    }


class StrategyLayout:
    """A layout made of MindSpore's strategies.

    `parameters` has each name's entries by stage. `origin` is what messages call the files.
    """

    def __init__(self, stages: Stages, origin: str) -> None:
        if sorted(stages) != list(range(len(stages))):
            raise DamagedCheckpointError(
                f"{origin} describes only pipeline stages {some_names(sorted(stages))}. Put the "
                "strategy file of every stage beside it, or name the merged one."
            )
        self.origin, self.stage_count = origin, len(stages)
        self.parameters: dict[str, dict[int, StrategyEntry]] = {}
        for stage, parameters in sorted(stages.items()):
            for name, parameter in parameters.items():
                self.parameters.setdefault(name, {})[stage] = parameter
        matrices = {p.cut.devices for entries in stages.values() for p in entries.values()}
        self.stage_size = max(map(math.prod, matrices))
        pipeline = {STAGE: len(stages)} if len(stages) > 1 else {}
        self.mesh = Mesh.of(pipeline | {"device": self.stage_size})
        limits.require_at_most(self.mesh.size, limits.MAX_RANKS, "ranks", origin)

    def cut(self, name: str, stage: int, shape: Shape, where: str) -> TensorMap:
        """Return how a stage cuts a tensor, given its local or global shape as `where` has it."""
        cut = self.parameters[name][stage].cut
        uncut = math.prod(cut.parts) == 1
        if len(cut.axes) != len(shape) and not (uncut and math.prod(shape) == 1):
            raise LayoutError(
                f"Tensor {name!r} has shape {list(shape)} in {where}, but its tensor map in "
                f"{self.origin} has {len(cut.axes)} dimensions. Name this model's strategy."
            )
        if uncut:
            whole = math.prod(cut.devices) == self.stage_size
            return TensorMap(cut.devices if whole else (self.stage_size,), ((),) * len(shape))
        if math.prod(cut.devices) != self.stage_size:
            raise DamagedCheckpointError(
                f"Tensor {name!r} has the device matrix {list(cut.devices)} in {self.origin}, but "
                f"other tensors there span {self.stage_size} ranks. Name the strategy of one run."
            )
        return cut

    def arrange(self, checkpoint: Checkpoint) -> Arrangement:
        tensors = checkpoint.tensors
        unlisted = [name for name in tensors if name not in self.parameters]
        if unlisted and len(unlisted) == len(tensors):
            raise LayoutError(
                f"{self.origin} lists {some_names(self.parameters)}, and none of the tensors "
                f"{some_names(tensors)}. Name this model's strategy, or rename the tensors."
            )
        if large := [name for name in unlisted if tensors[name].size > 1]:
            log.warning("%s lacks %s, so every rank gets it whole.", self.origin, some_names(large))
        lacking = [name for name in self.parameters if name not in tensors]
        require_listed(checkpoint, lacking, unsaved_training_state(lacking, tensors), self.origin)
        placements = {
            name: self._placement(name, tensor.shape, checkpoint.url)
            for name, tensor in tensors.items()
        }
        return Arrangement(checkpoint, self.mesh, placements)

    def _placement(self, name: str, shape: Shape, url: str) -> Placement:
        if name not in self.parameters:
            return Placement.replicated(self.mesh, len(shape))
        stages = tuple(self.parameters[name])
        cut, *others = (self.cut(name, stage, shape, url) for stage in stages)
        try:
            if any(o != cut and math.prod(o.parts + cut.parts) > 1 for o in others):
                raise CutError("its stages cut it in different ways. Give them the same entry")
            require_even(cut.parts, shape)
        except CutError as error:
            raise LayoutError(f"Tensor {name!r} in {self.origin}: {error}.") from None
        return placement_of(cut, stages, self.stage_count)


def read_layout(file: StoredFile) -> StrategyLayout | None:
    """Read the strategy that a user named, and further stages from the other ranks' files."""
    data = file.read_all()
    if not strategy.is_strategy(file.name, data):
        return None
    stages = strategy.decode(data, file.url)
    for other in _decode_distinct(other_ranks(file)).values():
        stages = other | stages
    return StrategyLayout(stages, file.url)


def agreed_layout(files: Sequence[StoredFile]) -> StrategyLayout:
    """Read strategy files that nobody chose, and which therefore must not contradict each other."""
    stages: Stages = {}
    urls: defaultdict[int, list[str]] = defaultdict(list)
    for url, described in _decode_distinct(files).items():
        for stage, parameters in described.items():
            urls[stage].append(url)
            if _cuts(stages.setdefault(stage, parameters)) != _cuts(parameters):
                raise LayoutError(
                    f"{urls[stage][0]} and {url} are different strategies. Name the one that "
                    "these files were saved under with --source-layout."
                )
    return StrategyLayout(
        stages, files[0].url + (" and the strategies beside it" if len(files) > 1 else "")
    )


def _cuts(parameters: dict[str, StrategyEntry]) -> dict[str, TensorMap]:
    return {name: parameter.cut for name, parameter in parameters.items()}


def _decode_distinct(files: Sequence[StoredFile]) -> dict[str, Stages]:
    """Return the stages of each distinct strategy.

    All the ranks of a stage write the same bytes, which are held and parsed once.
    """
    urls: dict[bytes, str] = {}
    if files:
        files[0].store.map(lambda file: urls.setdefault(file.read_all(), file.url), files)
    return {url: strategy.decode(data, url) for data, url in urls.items()}
