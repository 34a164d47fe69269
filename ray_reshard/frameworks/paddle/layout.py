"""Files of dist_attrs, as the layout of a source or of a target."""

from collections.abc import Iterable, Sequence

import xxhash

from ray_reshard.containers.layout_files import other_ranks, require_listed
from ray_reshard.containers.pickles.reader import load_bytes
from ray_reshard.core import limits
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.documents import parse_json
from ray_reshard.core.errors import DamagedCheckpointError, LayoutError, some_names
from ray_reshard.core.mesh import Mesh
from ray_reshard.core.placement import Placement
from ray_reshard.frameworks.paddle.dist_attr import DistAttr
from ray_reshard.frameworks.paddle.state_file import OPTIMIZER_STATE
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.storage.store import StoredFile


class AttrLayout:
    """A layout made of dist_attrs.

    `attrs` has each tensor's distinct dist_attrs, with a file that gives each. A tensor has several
    if pipeline stages share it. `world_size` is the least number of ranks.
    """

    def __init__(self, files: Sequence[StoredFile]) -> None:
        self.origin, self.world_size = files[0].url, 1
        self.attrs: dict[str, dict[DistAttr, str]] = {}
        seen: dict[int, bytes] = {}  # The ranks of a stage write the same bytes.

        def fetch(file: StoredFile) -> int:
            data = file.read_all()
            seen.setdefault(key := xxhash.xxh3_128_intdigest(data), data)
            return key

        for file, key in zip(files, files[0].store.map(fetch, files), strict=True):
            if key in seen:
                self._add(seen.pop(key), file)

    def _add(self, data: bytes, file: StoredFile) -> None:
        if file.name.lower().endswith(".json"):
            root = parse_json(data, dict[str, object], file.url)
        else:
            root = load_bytes(data, file.url)
        match root:
            case {"model": dict(root), "world_size": int(world_size)}:
                limits.require_at_most(world_size, limits.MAX_RANKS, "ranks", file.url)
                self.world_size = max(self.world_size, world_size)
        if type(root) is not dict or not all(type(name) is str for name in root):
            raise DamagedCheckpointError(
                f"{file.url} holds no dict of dist_attrs by tensor name. Copy the file again."
            )
        for name, entry in root.items():
            try:
                attr = DistAttr.parse(entry)
            except ValueError as error:
                raise DamagedCheckpointError(
                    f"Tensor {name!r} in {file.url}: {error}. Correct it, or copy the file again."
                ) from None
            self.attrs.setdefault(name, {}).setdefault(attr, file.url)
            self.world_size = max(self.world_size, max(attr.process_group) + 1)

    def arrange(self, checkpoint: Checkpoint) -> Arrangement:
        if unlisted := [name for name in checkpoint.tensors if name not in self.attrs]:
            raise LayoutError(
                f"{self.origin} has no dist_attr for tensor {some_names(unlisted)}. Add one, put "
                "the files of the other pipeline stages beside it, or use --exclude."
            )
        lacking = [name for name in self.attrs if name not in checkpoint.tensors]
        require_listed(
            checkpoint, lacking, {*filter(OPTIMIZER_STATE.fullmatch, lacking)}, self.origin
        )
        placements = {}
        for name, tensor in checkpoint.tensors.items():
            try:
                placements[name] = _on_all(list(self.attrs[name])).placement(tensor.shape)
            except ValueError as error:
                raise LayoutError(
                    f"Tensor {name!r} in {self.origin}: {error}. Name this model's dist_attr."
                ) from None
        return Arrangement(checkpoint, self.mesh_of(placements.values()), placements)

    def mesh_of(self, placements: Iterable[Placement]) -> Mesh:
        """Return the mesh of all ranks: the tensors' own, if one of those spans them in order."""
        meshes = dict.fromkeys(placement.mesh for placement in placements)
        spanning = [m for m in meshes if m.size == self.world_size and m.ranks is None]
        return max(spanning, key=lambda m: len(m.sizes), default=Mesh.of({"rank": self.world_size}))


def _on_all(attrs: list[DistAttr]) -> DistAttr:
    """Return one dist_attr for a tensor that several pipeline stages hold."""
    first = attrs[0]
    if len(attrs) == 1:
        return first
    attrs = sorted(attrs, key=lambda attr: attr.process_group)
    group = tuple(rank for attr in attrs for rank in attr.process_group)
    alike = len({(attr.process_shape, attr.dims_mapping) for attr in attrs}) == 1
    if not alike or len(set(group)) < len(group):
        raise ValueError("the files of the ranks give it dist_attrs that contradict each other")
    mapping = tuple(-1 if axis == -1 else axis + 1 for axis in first.dims_mapping)
    return DistAttr((len(attrs), *first.process_shape), group, mapping)


def read_layout(file: StoredFile) -> AttrLayout | None:
    """Read the file that a user named, and those of the other ranks beside it."""
    if file.name.lower().endswith(".json") and b'"dims_mapping"' not in file.read_all():
        return None
    return AttrLayout([file, *other_ranks(file)])
