"""The distributed checkpoint of `dcp.save` and `dcp.load`, and its variant in safetensors files."""

import logging
import re
from collections import defaultdict
from typing import Annotated, Any

import msgspec

from ray_reshard.containers.dcp import reader as dcp_reader
from ray_reshard.containers.dcp.writer import dcp_images
from ray_reshard.containers.options import ReadOptions, WriteOptions
from ray_reshard.containers.safetensors import Header, read_header
from ray_reshard.core import limits, remap
from ray_reshard.core.arrays import Shape
from ray_reshard.core.checkpoint import CONFIG, Checkpoint
from ray_reshard.core.documents import parse_json
from ray_reshard.core.errors import DamagedCheckpointError, IncompleteCheckpointError, some_names
from ray_reshard.core.shard import FileImage
from ray_reshard.core.tensor import Tensor
from ray_reshard.discovery.side_files import read_config
from ray_reshard.frameworks.pytorch import DCP_SAFETENSORS_FILES
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

log = logging.getLogger(__name__)

_PER_RANK = re.compile(r"(?i)(?<![a-z])(rng|random_state|data_?loader|sampler|rank_?\d+)(?![a-z])")
_OF_MEGATRON = re.compile(
    r"model\d*\.(module\.)*(language_model\.)?decoder\.layers\.\d+\."
    r"(self_attention\.linear_|mlp\.linear_fc|mixer\.)"
)
_EMBEDDING = "embed_tokens.weight"


def read(folder: Folder, options: ReadOptions) -> Checkpoint:
    """Only the names inside tell Megatron-FSDP's folder from any other."""
    checkpoint = dcp_reader.read(folder, options)
    if not any(map(_OF_MEGATRON.match, checkpoint.tensors)):
        return checkpoint
    from ray_reshard.frameworks.megatron import fsdp

    return fsdp.from_dcp(checkpoint, folder) if fsdp.is_its(checkpoint, folder) else checkpoint


def write(arrangement: Arrangement, options: WriteOptions) -> list[FileImage]:
    checkpoint = arrangement.checkpoint
    names = dict.fromkeys([*checkpoint.opaque, *checkpoint.values, *checkpoint.tensors])
    if per_rank := [name for name in names if _PER_RANK.search(name)]:
        log.warning(
            "%s may be the dataloader or RNG state of single ranks. It is copied as it is, and "
            "may not fit another number of ranks.",
            some_names(per_rank),
        )
    return dcp_images(arrangement, padded=False, apart=options.apart)


class _Place(msgspec.Struct):
    saved_offsets: tuple[Annotated[int, msgspec.Meta(ge=0, le=limits.MAX_FILE_BYTES)], ...]


def read_safetensors(folder: Folder, options: ReadOptions) -> Checkpoint:
    """Read what `HuggingFaceStorageWriter` saved: each rank's shards, in safetensors files."""
    found = sorted(folder.matching(DCP_SAFETENSORS_FILES), key=lambda f: (int(f[0][1]), f[1].name))
    files = [file for _, file in found]
    _require_every_part(folder, {(int(match[2]), int(match[3])) for match, _ in found})
    _require_every_rank(folder, {int(match[1]) for match, _ in found})
    headers = folder.store.map(lambda n: read_header(files[n], source=n), range(len(files)))
    blocks: defaultdict[str, list[tuple[Shape, Tensor]]] = defaultdict(list)
    for file, header in zip(files, headers, strict=True):
        for name, start in _starts(header, file).items():
            blocks[name].append((start, header.tensors[name]))
    tensors = {name: _joined(name, parts, folder.url) for name, parts in blocks.items()}
    beside = folder.files.get(CONFIG)
    config = options.config or (read_config(beside) if beside else {})
    if shortfall := _shortfall(tensors, config):
        raise IncompleteCheckpointError(
            f"In {folder.url}, {shortfall}. The files of the ranks after {files[-1].name} seem "
            "to be missing: fetch them, or check that the config is this model's."
        )
    log.warning(
        "Unchecked: %s records neither global shapes nor its number of ranks, so a lost last "
        "file would look like smaller tensors. Check that %s is from the last rank.",
        folder.url,
        files[-1].name,
    )
    return Checkpoint("dcp", folder.url, [*files], tensors)


def _require_every_part(folder: Folder, parts: set[tuple[int, int]]) -> None:
    total = max(total for _, total in parts)
    if len(parts) != total or any(not 0 < part <= of == total for part, of in parts):
        raise IncompleteCheckpointError(
            f"The files of {folder.url} are named as parts 1 to {total} of a model, but "
            f"{len(parts)} different parts are there. Fetch the rest, or remove another save's."
        )


def _require_every_rank(folder: Folder, numbers: set[int]) -> None:
    """A lost rank need leave no hole: it may have held whole tensors."""
    limits.require_at_most(max(numbers), limits.MAX_RANKS, "ranks", folder.url)
    if missing := [f"shard-{n:05}-*" for n in range(1, max(numbers)) if n not in numbers]:
        raise IncompleteCheckpointError(
            f"{folder.url} has no file {some_names(missing)}, though it has those of a later "
            "rank. Fetch what is missing, or use an earlier checkpoint."
        )


def _shortfall(tensors: dict[str, Tensor], config: dict[str, Any]) -> str | None:
    """Return how a language model with transformers' usual names shows that it was cut short."""
    names = [name for name in tensors if f".{name}".endswith(f".{_EMBEDDING}")]
    if len(names) != 1 or tensors[names[0]].ndim != 2 or "quantization_config" in config:
        return None
    rows, columns = tensors[names[0]].shape
    vocabulary = config.get("vocab_size")
    if type(vocabulary) is int and rows < vocabulary:
        return f"tensor {names[0]!r} has {rows} rows, but the config has vocab_size {vocabulary}"
    norm = names[0].removesuffix(_EMBEDDING) + "norm.weight"
    if norm in tensors and tensors[norm].size < columns:
        return f"tensor {norm!r} is {tensors[norm].size} long, but {names[0]!r} is {columns} wide"
    return None


def _starts(header: Header, file: StoredFile) -> dict[str, Shape]:
    described = header.metadata.get("DCP_SHARDING_INFO", "{}").encode()
    places = parse_json(described, dict[str, _Place], f"DCP_SHARDING_INFO in {file.url}")
    for name, tensor in header.tensors.items():
        if name not in places or len(places[name].saved_offsets) != tensor.ndim:
            raise DamagedCheckpointError(
                f"{file.url} does not say where its shard of tensor {name!r} belongs: "
                "DCP_SHARDING_INFO has no offsets that fit it. Copy the file again."
            )
    return {name: places[name].saved_offsets for name in header.tensors}


def _joined(name: str, blocks: list[tuple[Shape, Tensor]], url: str) -> Tensor:
    if len({(block.dtype, block.ndim) for _, block in blocks}) > 1:
        raise DamagedCheckpointError(
            f"The shards of tensor {name!r} in {url} differ in dtype or in their number of "
            "dimensions. Check that the files are from one save."
        )
    corners = [tuple(map(int.__add__, start, block.shape)) for start, block in blocks]
    return remap.assemble(tuple(map(max, zip(*corners, strict=True))), blocks, replicas=True)
