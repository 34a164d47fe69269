"""Writing the folder that the trainer's --load names."""

import json
from dataclasses import replace
from functools import lru_cache
from itertools import product

from ray_reshard.containers.dcp.writer import dcp_images
from ray_reshard.containers.options import WriteOptions
from ray_reshard.core.arrays import Shape, row_major_strides
from ray_reshard.core.checkpoint import CONFIG
from ray_reshard.core.mesh import Mesh
from ray_reshard.core.placement import Placement
from ray_reshard.core.shard import FileImage, Shard
from ray_reshard.discovery.file_kinds import BACKEND_FILE
from ray_reshard.frameworks.megatron import LATEST_STATE, TRACKER
from ray_reshard.frameworks.megatron.distributed import BACKEND
from ray_reshard.frameworks.megatron.keys import COMMON_FILE, OBJECT_MARK
from ray_reshard.frameworks.megatron.starting import has_state
from ray_reshard.frameworks.megatron.tracker import RELEASE, folder_name
from ray_reshard.frameworks.megatron.trainer_files import TRAIN_STATE
from ray_reshard.sharding.arrangement import Arrangement

_BACKENDS = {
    "sharded_backend": BACKEND,
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


def write(arrangement: Arrangement, options: WriteOptions) -> list[FileImage]:
    """A checkpoint with optimizer state resumes. Any other is a release."""
    checkpoint = arrangement.checkpoint
    step = checkpoint.values["iteration"] if has_state(checkpoint) else RELEASE
    folder = f"{folder_name(step)}/"
    # The config is in there too, for whoever names that folder and not the one around it.
    homes = {COMMON_FILE: checkpoint.opaque, CONFIG: checkpoint.side_files}
    copied = {name: home[name] for name, home in homes.items() if name in home}
    copied |= checkpoint.training.files
    images = [FileImage(folder + name, [Shard.whole(name, data)]) for name, data in copied.items()]
    if TRAIN_STATE in copied:
        latest = Shard.whole(LATEST_STATE, copied[TRAIN_STATE])
        trackers = [FileImage(LATEST_STATE, [latest], marker=True)]
    else:
        trackers = []
    return [
        *images,
        *dcp_images(
            _distributed_part(arrangement), prefix=folder, planner_data=False, storage_meta=True
        ),
        FileImage(folder + BACKEND_FILE, [json.dumps(_BACKENDS).encode()], marker=True),
        *trackers,
        FileImage(TRACKER, [str(step).encode()], marker=True),
    ]


def _distributed_part(arrangement: Arrangement) -> Arrangement:
    checkpoint = arrangement.checkpoint
    objects = replace(
        checkpoint,
        values={name: value for name, value in checkpoint.values.items() if OBJECT_MARK in name},
        opaque={name: item for name, item in checkpoint.opaque.items() if OBJECT_MARK in name},
    )
    placements = {
        name: _slice_by_slice(arrangement.placements[name], tensor.shape)
        for name, tensor in checkpoint.tensors.items()
    }
    return Arrangement(objects, arrangement.mesh, placements)


@lru_cache(maxsize=1024)
def _slice_by_slice(placement: Placement, shape: Shape) -> Placement:
    """Make each layer and expert a chunk: the trainer reads a whole chunk for each of them."""
    mesh = placement.mesh
    slices = {
        axes[0]: length
        for axes, length in zip(placement.shard, shape, strict=True)
        if axes in (("pp",), ("ep",)) and length
    }
    if not slices:
        return placement
    sizes = mesh.axes | slices
    terms = [
        [at * degree // size * stride for at in range(size)]
        for size, degree, stride in zip(
            sizes.values(), mesh.sizes, row_major_strides(mesh.sizes), strict=True
        )
    ]
    ranks = tuple(map(sum, product(*terms)))
    return replace(placement, mesh=Mesh(mesh.names, tuple(sizes.values()), ranks))
