"""The write stage: all the files of a target, within the limits on what can be read back."""

import logging
import math
import re
from collections import Counter, defaultdict

from ray_reshard.containers.options import WriteOptions
from ray_reshard.core import limits
from ray_reshard.core.arrays import Shape
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import UnsupportedError, UsageError
from ray_reshard.core.limits import MAX_FILE_BYTES, usable_memory
from ray_reshard.core.omissions import TRAINERS_STATE, leave_out, leave_out_routinely
from ray_reshard.core.placement import Placement
from ray_reshard.core.shard import FileImage, Shard
from ray_reshard.core.units import KIB, format_size
from ray_reshard.discovery.side_files import MAY_BE_TRAINED, NOT_THE_MODELS
from ray_reshard.frameworks.framework import Writer
from ray_reshard.frameworks.native import manifest, notes
from ray_reshard.sharding.arrangement import Arrangement

DEFAULT_SHARD_SIZE = 5_000_000_000
_MOST_FILES = 25


def file_images(
    writer: Writer, arrangement: Arrangement, shard_bytes: int | None, *, apart: bool = False
) -> list[FileImage]:
    if arrangement.mesh.size > 1 and not writer.sharded:
        raise UsageError(
            f"--to {writer.name} holds whole tensors, but the layout has {arrangement.mesh.size} "
            "ranks. Drop the layout and the degrees, or use --to ranks."
        )
    checkpoint = arrangement.checkpoint
    require_writable(arrangement, writer)
    usual = MAX_FILE_BYTES if writer.one_file else DEFAULT_SHARD_SIZE
    options = WriteOptions(usual if shard_bytes is None else shard_bytes, apart)
    images = [] if writer.encodes else writer.write(arrangement, options)
    taken = {image.name for image in images}
    if manifest.NAME not in taken and not (writer.export or writer.encodes):
        images += notes.images(checkpoint, writer)
    require_readable(images)
    folders = {name.partition("/")[0] for name in taken}
    for name, content in checkpoint.side_files.items():
        if name.partition("/")[0] in folders or re.fullmatch(writer.loaded, name):
            reason = f"that name has a meaning for --to {writer.name}"
            leave_out([name], reason, level=logging.WARNING)
        else:
            images.append(FileImage(name, [Shard.whole(name, content)]))
    name_what_is_left_out(checkpoint, writer)
    return sorted(images, key=lambda image: image.marker)


def name_what_is_left_out(checkpoint: Checkpoint, writer: Writer) -> None:
    items = {"values": checkpoint.values.keys(), "opaque": checkpoint.opaque.keys()}
    held = {name for kind in writer.holds for name in items[kind]}
    held.update(writer.some_values(checkpoint) if writer.some_values else ())
    held.update(notes.noted_values(checkpoint, writer))
    values = [name for name in checkpoint.values | checkpoint.opaque if name not in held]
    reason = f"--to {writer.name} has no place for such values"
    if writer.trains or (writer.sharded and not writer.takes_model):  # A run may go on from it.
        leave_out(values, reason)
    else:
        leave_out_routinely(values, reason, kind=TRAINERS_STATE)
    by_reason = defaultdict(list)
    for name, reason in checkpoint.skipped.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        level = logging.WARNING if reason.startswith(MAY_BE_TRAINED) else logging.INFO
        leave_out(names, reason, level=level, most=_MOST_FILES if reason == NOT_THE_MODELS else 5)


_PER_PIECE = 1 * KIB
_NO_TEXT = re.compile("[\ud800-\udfff]")


def require_room_to_cut(checkpoint: Checkpoint, ranks: int, writer: Writer) -> None:
    """Cutting itself lists each rank's box of each distinct shape, so ask this before."""
    shapes = [tensor.shape for tensor in checkpoint.tensors.values()]
    _require_room(ranks * len(set(shapes) if writer.stores_global_tensors else shapes), ranks)


def require_writable(arrangement: Arrangement, writer: Writer) -> None:
    checkpoint = arrangement.checkpoint
    tensors = checkpoint.tensors
    limits.require_at_most(len(tensors), limits.MAX_TENSORS, "tensors", "The target")
    cuts = Counter((arrangement.placements[name], t.shape) for name, t in tensors.items())
    pieces = sum(count * _pieces(*cut, writer) for cut, count in cuts.items())
    _require_room(pieces, arrangement.mesh.size)
    for name, tensor in tensors.items():
        if tensor.ndim > limits.MAX_DIMENSIONS:
            where = f"Tensor {name!r} of the target"
            limits.require_at_most(tensor.ndim, limits.MAX_DIMENSIONS, "dimensions", where)
    names = [*tensors, *arrangement.stored_names.values()]
    refused = (
        filter(re.compile(writer.refuses, re.DOTALL).fullmatch, names) if writer.refuses else ()
    )
    for name in (*filter(_NO_TEXT.search, names), *refused):
        raise UnsupportedError(
            f"--to {writer.name} cannot hold a tensor called {name[:100]!r}: that name is too "
            "long, is no Unicode text, or has a meaning in the format. Rename the tensor."
        )


def require_readable(images: list[FileImage]) -> None:
    for image in images:
        if image.marker and image.name.endswith((".json", "metadata")):
            size = sum(len(part) for part in image.segments if isinstance(part, bytes))
            is_json = image.name.endswith(".json")
            most = limits.MAX_HEADER_BYTES if is_json else limits.MAX_METADATA_BYTES
            limits.require_at_most(size, most, "bytes", f"The target's {image.name}")


def _pieces(placement: Placement, shape: Shape, writer: Writer) -> int:
    mesh, only = placement.mesh, dict(placement.only)
    holders = math.prod(len(only.get(axis, range(size))) for axis, size in mesh.axes.items())
    if not writer.stores_global_tensors:
        return holders
    # Replicas and empty shards are not stored.
    parts = [mesh.parts(axes) for axes in placement.shard]
    parts[:1] = [first * mesh.parts(placement.storage) for first in parts[:1]]
    return min(holders, math.prod(map(min, parts, shape)))


def _require_room(pieces: int, ranks: int) -> None:
    if pieces > limits.MAX_PIECES:
        why = f"the limit is {limits.MAX_PIECES:,}"
    elif (needed := pieces * _PER_PIECE) > (memory := usable_memory()):
        why = f"they take {format_size(needed)} of memory, and there is {format_size(memory)}"
    else:
        return
    raise UnsupportedError(
        f"On {ranks:,} ranks the target has {pieces:,} pieces of tensors, but {why}. Choose fewer "
        "ranks or tensors. A target of --to dcp loads on any number of ranks."
    )
