"""Joining consolidated.00.pth and the rest: one file for each tensor-parallel rank."""

import re
from typing import Annotated

import msgspec

from ray_reshard.containers.merge import adopt, in_rank_order
from ray_reshard.containers.options import ReadOptions
from ray_reshard.core.box import replaced
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.documents import parse_json
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    UnsupportedError,
)
from ray_reshard.core.mesh import Mesh
from ray_reshard.core.placement import Placement, Section
from ray_reshard.core.tensor import Tensor
from ray_reshard.discovery.file_kinds import PARAMS
from ray_reshard.frameworks.mistral import PARTS
from ray_reshard.frameworks.pytorch.files import read_file
from ray_reshard.sharding.join import join
from ray_reshard.storage.folder import Folder

_BY_ROWS = re.compile(
    r"output\.weight|layers\.\d+\.(attention\.w[qkv]|feed_forward\.w[13])\.weight"
)
_BY_COLUMNS = re.compile(r"layers\.\d+\.(attention\.wo|feed_forward\.w2)\.weight")
_WHOLE = re.compile(r"rope\.freqs|(layers\.\d+\.(attention|ffn)_)?norm\.weight")
_KEYS_AND_VALUES = re.compile(r"layers\.\d+\.attention\.w[kv]\.weight")
_EMBEDDING = "tok_embeddings.weight"
_QUERIES = "layers.0.attention.wq.weight"
Size = Annotated[int, msgspec.Meta(ge=1)]


class Heads(msgspec.Struct, kw_only=True):
    """What params.json says of the attention heads."""

    dim: Size
    n_heads: Size
    n_kv_heads: Size | None = None
    head_dim: Size | None = None

    @property
    def size(self) -> int:
        return self.head_dim or self.dim // self.n_heads


def read(folder: Folder, options: ReadOptions) -> Checkpoint:
    found = folder.matching(PARTS)
    files = in_rank_order(folder, found, width=len(found[0][0]["rank"]))
    parts = folder.store.map(read_file, files)
    if len(files) == 1 and (PARAMS not in folder.files or _QUERIES not in parts[0].tensors):
        return parts[0]
    params = folder.file(PARAMS, "joining these files")
    heads = parse_json(params.read_all(), Heads, params.url)
    _require_every_part(folder, parts, heads)
    if len(files) == 1:
        return parts[0]
    mesh = Mesh(("tp",), (len(files),))
    checkpoint = Checkpoint("torch", folder.url, mesh=mesh)
    ranks = [adopt(checkpoint, part) for part in parts]
    for name, first in {n: t for rank in reversed(ranks) for n, t in rank.items()}.items():
        axis, shape = _axis(name, first, heads, folder), first.shape
        kv_heads = heads.n_kv_heads or heads.n_heads
        cut = tuple(("tp",) if n == axis else () for n in range(first.ndim))
        placement = Placement(mesh, cut)
        if _KEYS_AND_VALUES.fullmatch(name) and kv_heads < mesh.size:
            placement = Placement(mesh, cut, sections=(Section(heads=kv_heads, repeat=True),))
            shape = replaced(shape, 0, shape[0] * kv_heads)
        elif axis is not None:
            shape = replaced(shape, axis, shape[axis] * mesh.size)
        local = {number: rank[name] for number, rank in enumerate(ranks) if name in rank}
        checkpoint.tensors[name] = join(name, placement, local, lambda n: files[n].url, shape=shape)
        checkpoint.placements[name] = placement
    return checkpoint


def _require_every_part(folder: Folder, parts: list[Checkpoint], heads: Heads) -> None:
    """No file says how many there are, but each holds its share of the heads."""
    queries, rows = parts[0].tensors.get(_QUERIES), heads.n_heads * heads.size
    if queries and queries.ndim and (found := queries.shape[0] * len(parts)) != rows:
        raise (IncompleteCheckpointError if found < rows else DamagedCheckpointError)(
            f"The files of {folder.url} up to {parts[-1].url} have {found} rows of {_QUERIES!r}, "
            f"but {PARAMS} calls for {rows}. Fetch every consolidated file of one model."
        )


def _axis(name: str, tensor: Tensor, heads: Heads, folder: Folder) -> int | None:
    if _WHOLE.fullmatch(name):
        return None
    if tensor.ndim == 2 and name == _EMBEDDING:  # Llama 3 cuts its rows, and Llama 2 its columns.
        return int(tensor.shape[1] != heads.dim)
    if tensor.ndim == 2 and (_BY_ROWS.fullmatch(name) or _BY_COLUMNS.fullmatch(name)):
        return int(not _BY_ROWS.fullmatch(name))
    raise UnsupportedError(
        f"The files of {folder.url} do not say how tensor {name!r} is cut, and Llama 1 to 3 have "
        "no such tensor. Describe the files with --source-layout."
    )
