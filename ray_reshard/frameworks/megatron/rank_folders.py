"""Reading `mp_rank_TP[_PP][_EP]` folders, whose files say nothing of how they fit together."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from ray_reshard.containers.options import ReadOptions
from ray_reshard.containers.torch.saved import Saved, is_tensor
from ray_reshard.core import limits
from ray_reshard.core.checkpoint import Checkpoint, Comparison
from ray_reshard.core.errors import (
    DamagedCheckpointError,
    IncompleteCheckpointError,
    UnsupportedError,
    some_names,
)
from ray_reshard.core.mesh import Mesh
from ray_reshard.core.placement import Placement, Section
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.megatron import RANK_FOLDER, common
from ray_reshard.frameworks.megatron.keys import (
    ARGUMENTS,
    NAMING,
    Key,
    is_first_linear,
    is_known,
    tensor_parallel_axis,
    with_numbers,
)
from ray_reshard.sharding.join import join
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import StoredFile

_FILE = "model_optim_rng.pt"
_MODEL = re.compile(r"model\d*")
_PER_RANK = {
    "optimizer": "this format numbers the optimizer's state and does not name it. To keep it, "
    "save as torch_dist with --dist-ckpt-optim-fully-reshardable",
    "rng_state": "it belongs to single ranks",
    "rerun_state_machine": "it belongs to single ranks",
}
_DEGREES = {
    "pp": "pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "tp": "tensor_model_parallel_size",
}
_INTERLEAVINGS = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")
_RESAVE = "Have the trainer save it again with --ckpt-convert-format torch_dist."
_LATENT_ROWS = {
    "self_attention.linear_q_down_proj.weight": ("q_lora_rank",),
    "self_attention.linear_kv_down_proj.weight": ("kv_lora_rank", "qk_pos_emb_head_dim"),
}
_Local = dict[str, dict[int, Tensor]]


@dataclass(frozen=True, slots=True)
class RankFile:
    """What one rank saved in its `model_optim_rng.pt`."""

    url: str
    chunks: list[dict[str, Tensor]]
    """The local tensors of each virtual pipeline stage."""
    common: dict[Any, Any]
    skipped: dict[str, str]


def _read_rank(file: StoredFile, source: int) -> RankFile:
    saved = Saved.open(file)
    state = saved.root if type(saved.root) is dict else {}
    found = {key for key in state if type(key) is str and _MODEL.fullmatch(key)}
    keys = ["model"] if "model" in found else [f"model{n}" for n in range(len(found))]
    if not keys or found != set(keys) or any(type(state[key]) is not dict for key in keys):
        raise DamagedCheckpointError(
            f"{file.url} holds {some_names(state) or 'no dict'}, not a 'model' or virtual stages "
            "from 'model0' on. Check that Megatron saved this file."
        )
    skipped = {key: reason for key, reason in _PER_RANK.items() if key in state}
    chunks = [_tensors(saved, state[key], source, skipped) for key in keys]
    common = {key: value for key, value in state.items() if key not in {*keys, *_PER_RANK}}
    return RankFile(file.url, chunks, common, skipped)


def _tensors(
    saved: Saved, model: dict[Any, Any], source: int, skipped: dict[str, str]
) -> dict[str, Tensor]:
    if "language_model" in model:
        raise UnsupportedError(
            f"{saved.url} holds a 'language_model' from before Megatron-Core. Convert it with "
            "Megatron-LM's tools/checkpoint/convert.py --loader legacy --saver core first."
        )
    tensors = {}
    for name, value in model.items():
        if value is None:
            continue
        if type(name) is str and "_extra_state" in name:
            if not is_tensor(value) or saved.tensor(value, name).size:
                skipped["*._extra_state"] = "it is the fp8 scaling history of single ranks"
        elif type(name) is str and is_tensor(value):
            tensors[name] = saved.tensor(value, name, source)
        else:
            raise UnsupportedError(
                f"The model in {saved.url} holds {str(name)[:200]!r}, which is no plain tensor. "
                "Have the trainer save it again with --ckpt-convert-format torch_dist."
            )
    return tensors


def read(folder: Folder, options: ReadOptions) -> Checkpoint:
    found = sorted(name for name in folder.folders if re.fullmatch(RANK_FOLDER, name))
    first = _read_rank(_file(folder, found[0]), 0)
    arguments = common.saved_arguments(first.common, first.url)
    mesh = _mesh(found, arguments, first)
    limits.require_at_most(mesh.size, limits.MAX_RANKS, "ranks", folder.url)
    _refuse_other_cuts(arguments, mesh, first.url)
    names = [_folder_name(mesh, at) for _, at in mesh.positions({})]
    _require_same(folder, found, names, mesh)
    files = folder.store.map(lambda name: _file(folder, name), names)
    ranks = [first, *folder.store.map(lambda n: _read_rank(files[n], n), range(1, mesh.size))]
    checkpoint = Checkpoint("megatron", folder.url, [*files], naming=NAMING, mesh=mesh)
    for rank in ranks:
        _require_one_save(first, rank)
        checkpoint.skipped.update(rank.skipped)
    common.add_values(checkpoint, first.common, first.url)
    checkpoint.values[ARGUMENTS] = arguments | {"ckpt_format": "torch"}
    Joiner(checkpoint, mesh, ranks, arguments).add_tensors()
    return checkpoint


def _file(folder: Folder, name: str) -> StoredFile:
    return folder.file(f"{name}/{_FILE}", "Megatron's format")


def _mesh(folders: list[str], arguments: dict[str, Any], first: RankFile) -> Mesh:
    """The saved degrees win over the folders, so that a missing last rank is noticed."""
    numbers = [[int(part) for part in name.split("_")[2:]] for name in folders]
    counts = [max(column) + 1 for column in zip(*numbers, strict=False)]
    stated = {axis: arguments.get(name) for axis, name in _DEGREES.items()}
    degrees = {axis: n for axis, n in stated.items() if type(n) is int and n > 0}
    axes = ["tp", "pp", "ep"][: len(counts)]
    if len(counts) == 2 and _suffix_is_expert_rank(degrees, first):
        axes[1] = "ep"
    return Mesh.of(dict.fromkeys(_DEGREES, 1) | dict(zip(axes, counts, strict=True)) | degrees)


def _suffix_is_expert_rank(degrees: dict[str, int], first: RankFile) -> bool:
    if "pp" in degrees or "ep" in degrees:
        return degrees.get("pp", 1) == 1 and degrees.get("ep", 2) > 1
    return any(name.startswith("decoder.final_layernorm.") for name in first.chunks[-1])


def _folder_name(mesh: Mesh, coordinates: tuple[int, ...]) -> str:
    *outer, tp = coordinates
    suffixes = (f"_{at:03}" for at, size in zip(outer, mesh.sizes, strict=False) if size > 1)
    return f"mp_rank_{tp:02}{''.join(suffixes)}"


def _require_same(folder: Folder, found: list[str], names: list[str], mesh: Mesh) -> None:
    if strays := sorted(set(found) - set(names)):
        raise DamagedCheckpointError(
            f"{folder.url} holds {some_names(strays)}, but a save at {mesh} has no such folder. "
            "Move the folders of the other save away."
        )
    if missing := sorted(set(names) - set(found)):
        raise IncompleteCheckpointError(
            f"{folder.url} lacks {some_names(missing)} of a save at {mesh}. The save or copy is "
            "incomplete: fetch those folders, or use an earlier checkpoint."
        )


def _refuse_other_cuts(arguments: dict[str, Any], mesh: Mesh, url: str) -> None:
    tp = mesh.axes["tp"]
    odd = [name for name in _INTERLEAVINGS if arguments.get(name)]
    if arguments.get("num_experts") and (arguments.get("expert_tensor_parallel_size") or tp) != tp:
        odd.append("expert_tensor_parallel_size")
    if arguments.get("encoder_pipeline_model_parallel_size"):
        odd.append("encoder_pipeline_model_parallel_size")
    if odd:
        raise UnsupportedError(
            f"{url} was saved with {odd[0]}={arguments[odd[0]]!r}, which cuts tensors in a way "
            "that the folders' names do not tell. Have the trainer save it again with "
            "--ckpt-convert-format torch_dist."
        )


def _require_one_save(first: RankFile, other: RankFile) -> None:
    ours, theirs = (repr(rank.common.get("iteration"))[:40] for rank in (first, other))
    if ours != theirs or len(first.chunks) != len(other.chunks):
        raise DamagedCheckpointError(
            f"{other.url} has {len(other.chunks)} virtual stages of iteration {theirs}, but "
            f"{first.url} has {len(first.chunks)} of {ours}. Copy all the files of one save."
        )


# Transformer Engine's layers hold these whole, and Megatron's own cut them by rows.


class Joiner:
    """Makes global tensors of those of the ranks, which count their layers and experts from 0."""

    def __init__(
        self, checkpoint: Checkpoint, mesh: Mesh, ranks: list[RankFile], arguments: dict[str, Any]
    ) -> None:
        self._checkpoint, self._mesh, self._ranks = checkpoint, mesh, ranks
        self._arguments = arguments
        self._layers: Counter[str] = Counter()

    def add_tensors(self) -> None:
        """Layers run through the first virtual stage of every rank, then through the second."""
        for chunk, stage in product(range(len(self._ranks[0].chunks)), range(self._mesh.sizes[0])):
            local, expert_ranks = self._renumbered(chunk, stage)
            for name, shards in local.items():
                only: tuple[tuple[str, tuple[int, ...]], ...] = (("pp", (stage,)),)
                if name in expert_ranks:
                    only += (("ep", (expert_ranks[name],)),)
                placement = replace(self._placement(name, local), only=only)
                self._add(name, placement, shards)
        self._require_count("num_layers", self._layers["decoder"], self._checkpoint.url)

    def _renumbered(self, chunk: int, stage: int) -> tuple[_Local, dict[str, int]]:
        """Return a stage's shards by global name and rank, and where each expert is."""
        holders = {rank: at[1] for rank, at in self._mesh.positions({"pp": [stage]})}
        keys = {name: Key.of(name) for rank in holders for name in self._ranks[rank].chunks[chunk]}
        url = self._ranks[min(holders)].url
        experts = _count((key.expert for key in keys.values()), "experts", url)
        if experts:
            self._require_count("num_experts", experts * self._mesh.axes["ep"], url)
        local: _Local = defaultdict(dict)
        expert_ranks = {}
        for rank, ep in holders.items():
            for stored, tensor in self._ranks[rank].chunks[chunk].items():
                key = keys[stored]
                layer = None if key.layer is None else key.layer + self._layers[key.block]
                expert = None if key.expert is None else key.expert + ep * experts
                name = with_numbers(stored, layer=layer, expert=expert)
                local[name][rank] = tensor
                if expert is not None:
                    expert_ranks[name] = ep
        for block in ("decoder", "mtp"):
            numbers = (key.layer for key in keys.values() if key.block == block)
            self._layers[block] += _count(numbers, "layers", url)
        return dict(local), expert_ranks

    def _placement(self, name: str, local: _Local) -> Placement:
        key, (rank, tensor) = Key.of(name), next(iter(local[name].items()))
        unnumbered = key.stacks_layers or key.stacks_experts
        if self._mesh.size > 1 and (unnumbered or not is_known(key.leaf)):
            raise UnsupportedError(
                f"Tensor {name!r} in {self._ranks[rank].url} is unknown, so how the ranks share "
                f"it would be a guess. {_RESAVE}"
            )
        if self._mesh.axes["tp"] == 1:
            return Placement.replicated(self._mesh, tensor.ndim)
        axis = tensor_parallel_axis(key.leaf)
        ndim = 2 if axis == 1 or key.leaf in _LATENT_ROWS else 1
        if tensor.ndim < ndim:
            raise DamagedCheckpointError(
                f"Tensor {name!r} in {self._ranks[rank].url} has too few dimensions: "
                f"{list(tensor.shape)}. Check that Megatron saved this file."
            )
        if key.leaf in _LATENT_ROWS and tensor.shape[0] != self._latent_rows(name, key.leaf):
            axis = 0
        shard = tuple(("tp",) if n == axis else () for n in range(tensor.ndim))
        gated = is_first_linear(key.leaf) and self._is_gated(name, tensor, local)
        return Placement(self._mesh, shard, sections=(Section(), Section()) if gated else ())

    def _latent_rows(self, name: str, leaf: str) -> int:
        lengths = [self._arguments.get(argument) for argument in _LATENT_ROWS[leaf]]
        if not all(type(length) is int for length in lengths):
            raise UnsupportedError(
                f"{self._ranks[0].url} has no {' and '.join(_LATENT_ROWS[leaf])} among its "
                f"arguments, so tensor {name!r} may be whole or cut. {_RESAVE}"
            )
        return sum(filter(None, lengths))

    def _is_gated(self, name: str, tensor: Tensor, local: _Local) -> bool:
        """A gate doubles the rows that the second linear layer takes in."""
        second = name.replace("linear_fc1.bias", "linear_fc1.weight").replace("_fc1.", "_fc2.")
        widths = {shard.shape[-1:] for shard in local.get(second, {}).values()}
        if widths not in ({tensor.shape[:1]}, {(tensor.shape[0] / 2,)}):
            raise DamagedCheckpointError(
                f"Tensor {name!r} of {self._checkpoint.url} has no {second!r} that fits its shape "
                f"{list(tensor.shape)}. Check that the files are from one save."
            )
        return widths != {tensor.shape[:1]}

    def _add(self, name: str, placement: Placement, shards: dict[int, Tensor]) -> None:
        checkpoint = self._checkpoint
        tensor = join(name, placement, shards, lambda rank: self._ranks[rank].url)
        if (earlier := checkpoint.tensors.get(name)) is None:
            checkpoint.tensors[name], checkpoint.placements[name] = tensor, placement
            return
        # The stage that predicts further tokens has its own copy of the embedding.
        problem = (
            f"Tensor {name!r} in {self._ranks[min(shards)].url} differs from the one on an "
            "earlier pipeline stage, so neither can be dropped. Copy all the files of one save."
        )
        if (earlier.shape, earlier.dtype) != (tensor.shape, tensor.dtype):
            raise DamagedCheckpointError(problem)
        checkpoint.comparisons.append(Comparison(earlier, tensor, problem))

    def _require_count(self, argument: str, count: int, url: str) -> None:
        if (stated := self._arguments.get(argument)) not in (None, count):
            raise DamagedCheckpointError(
                f"{url} was saved with {argument}={stated!r}, but the ranks hold {count}. "
                "Check that the files are all those of one save."
            )


def _count(numbers: Iterable[int | None], what: str, url: str) -> int:
    present = {number for number in numbers if number is not None}
    if max(present, default=-1) + 1 != len(present):
        raise UnsupportedError(
            f"{url} does not count its {what} from 0 without a gap, as Megatron-Core does, so "
            f"their place in the model is not known. {_RESAVE}"
        )
    return len(present)
