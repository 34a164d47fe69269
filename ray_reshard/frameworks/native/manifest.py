"""manifest.json, and plain values as JSON.

Tensors share placements, and placements meshes, to keep it small. A value that JSON lacks is an
object with one key that starts with `$`.
"""

import base64
import math
from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from ray_reshard.core import limits
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    UnsupportedError,
)
from ray_reshard.core.mesh import Mesh
from ray_reshard.core.placement import Placement, Section, Uneven
from ray_reshard.core.tensor import Fusion
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.sharding.spec import Count
from ray_reshard.storage.store import StoredFile

_DECODERS: dict[str, Callable[[Any], Any]] = {
    "$float": float,
    "$bytes": base64.b64decode,
    "$tuple": lambda items: tuple(map(from_json, items)),
    "$set": lambda items: set(map(from_json, items)),
    "$dict": lambda items: {from_json(key): from_json(value) for key, value in items},
}

NAME = "manifest.json"
FORMAT = "ray-reshard"
VERSION = 1

_Index = Annotated[int, msgspec.Meta(ge=0, le=limits.MAX_FILE_BYTES)]


def to_json(value: Any) -> Any:
    match value:
        case float() if not math.isfinite(value):
            return {"$float": repr(value)}
        case bytes():
            return {"$bytes": base64.b64encode(value).decode()}
        case tuple():
            return {"$tuple": [to_json(item) for item in value]}
        case set() | frozenset():
            return {"$set": [to_json(item) for item in sorted(value, key=repr)]}
        case list():
            return [to_json(item) for item in value]
        case dict() if all(isinstance(key, str) and key not in _DECODERS for key in value):
            return {key: to_json(item) for key, item in value.items()}
        case dict():
            return {"$dict": [[to_json(key), to_json(item)] for key, item in value.items()]}
    return value


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    for tag in _DECODERS.keys() & value.keys():
        return _DECODERS[tag](value[tag])
    return {key: from_json(item) for key, item in value.items()}


class _ManifestPart(msgspec.Struct, omit_defaults=True, kw_only=True, gc=False):
    pass


class _Version(_ManifestPart):
    format: str
    version: int


class _Submesh(_ManifestPart):
    axes: dict[str, Count]
    ranks: tuple[_Index, ...] | None = None


class _InnerSections(_ManifestPart):
    """Sections along another dimension than the first that is cut.

    Not a list, so that a release which knows no `along` refuses it.
    """

    along: _Index
    sections: tuple[Section, ...]


class _Placement(_ManifestPart):
    shard: tuple[tuple[str, ...], ...]
    only: dict[str, tuple[_Index, ...]] = {}
    uneven: Uneven = "error"
    sections: tuple[Section, ...] | _InnerSections = ()
    pad_to: Count = 1
    storage: tuple[str, ...] = ()
    submesh: _Index | None = None


class TensorRecord(_ManifestPart):
    """What the manifest says of one tensor."""

    shape: tuple[_Index, ...]
    dtype: str
    placement: _Index
    stored_as: str | None = None
    copy_of: str | None = None
    fusion: Fusion | None = None


class Manifest(_Version, kw_only=True):
    """The content of manifest.json."""

    mesh: dict[str, Count]
    submeshes: list[_Submesh] = []
    placements: list[_Placement]
    tensors: dict[str, TensorRecord]
    values: dict[str, Any] = {}
    paths: dict[str, tuple[str | int, ...]] = {}
    naming: str | None = None


def encode(arrangement: Arrangement) -> bytes:
    checkpoint = arrangement.checkpoint
    placements: dict[Placement, int] = {}
    submeshes: dict[Mesh, int] = {}
    tensors = {
        name: TensorRecord(
            shape=tensor.shape,
            dtype=tensor.dtype.name,
            placement=placements.setdefault(arrangement.placements[name], len(placements)),
            stored_as=arrangement.stored_names.get(name),
            copy_of=checkpoint.head_copies.get(name),
            fusion=tensor.fusion,
        )
        for name, tensor in checkpoint.tensors.items()
    }
    records = [
        _Placement(
            shard=placement.shard,
            only=dict(placement.only),
            uneven=placement.uneven,
            sections=placement.sections
            if placement.along is None
            else _InnerSections(along=placement.along, sections=placement.sections),
            pad_to=placement.pad_to,
            storage=placement.storage,
            submesh=None
            if placement.mesh == arrangement.mesh
            else submeshes.setdefault(placement.mesh, len(submeshes)),
        )
        for placement in placements
    ]
    kept = tensors.keys() | checkpoint.values.keys()
    manifest = Manifest(
        format=FORMAT,
        version=VERSION,
        mesh=arrangement.mesh.axes,
        submeshes=[_Submesh(axes=mesh.axes, ranks=mesh.ranks) for mesh in submeshes],
        placements=records,
        tensors=tensors,
        values={name: to_json(value) for name, value in checkpoint.values.items()},
        paths={name: path for name, path in checkpoint.paths.items() if name in kept},
        naming=checkpoint.naming,
    )
    return msgspec.json.encode(manifest) + b"\n"


def decode(file: StoredFile) -> tuple[Manifest, list[Placement]]:
    """Return the manifest with its values restored, and its placements."""
    text = file.read_all(limits.MAX_METADATA_BYTES).removeprefix(b"\xef\xbb\xbf")
    try:
        stamp = msgspec.json.decode(text, type=_Version)
        if stamp.format != FORMAT or stamp.version < 1:
            raise ValueError(f"it is version {stamp.version} of {stamp.format!r}")
        if stamp.version > VERSION:
            raise UnsupportedError(
                f"{file.url} has format version {stamp.version}, and this ray-reshard reads up to "
                f"version {VERSION}. Upgrade ray-reshard."
            )
        manifest = msgspec.json.decode(text, type=Manifest)
        limits.require_at_most(Mesh.of(manifest.mesh).size, limits.MAX_RANKS, "ranks", file.url)
        limits.require_at_most(len(manifest.tensors), limits.MAX_TENSORS, "tensors", file.url)
        manifest.values = {name: from_json(value) for name, value in manifest.values.items()}
        placements = [_placement(record, manifest) for record in manifest.placements]
        for name, record in manifest.tensors.items():
            if not _is_sound(record, manifest):
                raise ValueError(f"the entry of tensor {name!r} is inconsistent")
    except (msgspec.DecodeError, ValueError, TypeError, IndexError, RecursionError) as error:
        cut_short = type(error) is msgspec.DecodeError
        raise (IncompleteCheckpointError if cut_short else DamagedCheckpointError)(
            f"{file.url} is not a sound manifest: {error}. Copy the file again."
        ) from None
    return manifest, placements


def _is_sound(record: TensorRecord, manifest: Manifest) -> bool:
    if record.copy_of is not None:
        original = manifest.tensors.get(record.copy_of)
        if original is None or original.copy_of is not None:
            return False
        if (original.shape, original.dtype) != (record.shape, record.dtype):
            return False
    if record.fusion and not record.fusion.fits(record.shape):
        return False
    return record.dtype in BY_NAME and record.placement < len(manifest.placements)


def _placement(record: _Placement, manifest: Manifest) -> Placement:
    mesh = whole = Mesh.of(manifest.mesh)
    if record.submesh is not None:
        submesh = manifest.submeshes[record.submesh]
        mesh = Mesh(tuple(submesh.axes), tuple(submesh.axes.values()), submesh.ranks)
    ranks = mesh.ranks or range(min(mesh.size, whole.size))
    axes = [*(axis for axes in record.shard for axis in axes), *record.storage, *record.only]
    inner = record.sections
    along, sections = (None, inner) if isinstance(inner, tuple) else (inner.along, inner.sections)
    if not (
        len(ranks) == mesh.size
        and max(ranks) < whole.size
        and set(axes) <= set(mesh.names)
        and all(at and max(at) < mesh.axes[axis] for axis, at in record.only.items())
        and all(s.weight > 0 and (s.heads is None or s.heads > 0) for s in sections)
        and (along is None or record.shard[along])
    ):
        raise ValueError("a placement does not fit its mesh")
    only = tuple(record.only.items())
    return Placement(
        mesh, record.shard, only, record.uneven, sections, record.pad_to, record.storage, along
    )
