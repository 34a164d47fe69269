"""Reading `dp_reshardable`, the trainer's default: optimizer state in flat buckets with no names.

`unflattened` lists the buckets, lays each rank's shards into them, and gathers the pieces of each
parameter into the tensor that `fully_reshardable` would have stored.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from ray_reshard.core import remap
from ray_reshard.core.arrays import Ints, distinct, expand, ints
from ray_reshard.core.box import Box
from ray_reshard.core.checkpoint import Checkpoint, Comparison
from ray_reshard.core.errors import some_names
from ray_reshard.core.tensor import Pieces, Tensor
from ray_reshard.frameworks.megatron.keys import Key, is_known
from ray_reshard.frameworks.megatron.parameter_order import (
    Cut,
    LayerSpec,
    Part,
    Shard,
    StoredWeights,
    UnprovenError,
    degree,
    likely_layer_specs,
    stages_by_rank,
)

_MASTER = "param"
_OWNER = re.compile(r"(?:chained_(\d{1,4})\.)?optimizer\.distributed\.dp_group_idx_(\d{1,6})\.")
_BUCKET = re.compile(
    rf"({_OWNER.pattern})gbuf_idx_(\d{{1,6}})\.dtype_.*\.bucket_idx_(\d{{1,6}})\.(\w+)"
)
_ALIGNMENT = 64
_SAMPLE = 8192
"""Elements of each rank's part that are held against the weight."""
# Under each of these, the buffers hold other parameters, numbers or rows than the weights do.
_UNREADABLE = (
    "fp8_param_gather",
    "fp4_param_gather",
    "use_megatron_fsdp",
    "moe_mlp_glu_interleave_size",
    "moe_shared_expert_glu_interleave_size",
    "moe_single_grouped_weight",
    "moe_single_grouped_bias",
    "mla_down_proj_fusion",
    "freeze_base_model_for_mtp",
)
_ONLY = {
    "optimizer": ("adam", "lion", "sgd", "muon", "dist_muon"),
    "gtp_weight_remat_size": (1,),
    "expert_gtp_weight_remat_size": (1,),
}


@dataclass(frozen=True, slots=True, eq=False)
class Bucket:
    """A flat tensor for each kind of state."""

    name: str
    kinds: dict[str, Tensor]
    padded_length: int
    """0 where it is not known."""

    @property
    def length(self) -> int:
        return self.kinds[_MASTER].size

    def edges(self) -> Ints:
        pieces = self.kinds[_MASTER].pieces
        return distinct(np.concatenate([pieces.start[:, 0], pieces.stop[:, 0]]))


Buffers = list[list[Bucket]]


class Placed(NamedTuple):
    """Where in a bucket a part of a parameter begins."""

    bucket: Bucket
    start: int
    part: Part


@dataclass(frozen=True, slots=True)
class Chain:
    """One optimizer of the chain, and what it trains."""

    ranks: dict[int, Buffers]
    dense: bool
    experts: bool
    stages: slice


def unflattened(
    checkpoint: Checkpoint, arguments: dict[str, Any], for_experts: Mapping[int, bool]
) -> tuple[dict[str, Tensor], list[Comparison]]:
    """Return the states, and what is left to prove. `for_experts` tells the chain's optimizers."""
    for name in (*_UNREADABLE, *_ONLY):
        if (value := arguments.get(name)) and value not in _ONLY.get(name, ()):
            raise UnprovenError(f"it was trained with {name}={str(value)[:40]}")
    listed = _listed(checkpoint)
    keys = {name: Key.of(name) for name in checkpoint.tensors if not _OWNER.match(name)}
    tensors = {name: checkpoint.tensors[name] for name, key in keys.items() if not key.state}
    # A weight whose state is stored by name is Muon's, and is in no bucket.
    weights = StoredWeights(
        tensors, {n.partition(key.state)[2] for n, key in keys.items() if key.state}
    )
    try:
        placed = _place(_chains(listed, for_experts), weights, arguments)
    except UnprovenError as problem:
        if unknown := [name for name in tensors if not is_known(Key.of(name).leaf)]:
            raise UnprovenError(f"{some_names(unknown, 3)} has no known place in them") from None
        raise problem
    states = _gathered(placed, weights)
    proofs = [
        Comparison(master, weight, _differs(name, checkpoint.url))
        for name, master, weight in _samples(placed, weights, states[_MASTER])
    ]
    named = {
        f"optimizer.state.{kind}.{name}": (
            tensor
            if tensor.ndim == tensors[name].ndim
            else remap.reshape(tensor, tensors[name].shape)
        )
        for kind, by_name in states.items()
        for name, tensor in by_name.items()
    }
    return named, proofs


def _listed(checkpoint: Checkpoint) -> dict[int, dict[int, Buffers]]:
    """Return the buffers of each optimizer of the chain, by model-parallel rank."""
    found: defaultdict[tuple[int, int, int, int, str], dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in checkpoint.tensors.items():
        if match := _BUCKET.fullmatch(name):
            owner, chain, rank, buffer, number, kind = match.groups()
            found[int(chain or 0), int(rank), int(buffer), int(number), owner][kind] = tensor
    all_kinds = {_MASTER}.union(*found.values())
    chains: dict[int, dict[int, Buffers]] = {}
    for (chain, rank, buffer, number, owner), kinds in sorted(found.items()):
        name = f"{owner}gbuf_idx_{buffer}.*.bucket_idx_{number}"
        buffers = chains.setdefault(chain, {}).setdefault(rank, [])
        if number == 0:
            buffers.append([])
        if not buffers or (buffer, number) != (len(buffers) - 1, len(buffers[-1])):
            raise UnprovenError(f"a bucket before {name!r} is missing")
        if _MASTER in kinds and kinds[_MASTER].dtype.name == "int16":
            raise UnprovenError(
                "its precision-aware optimizer keeps only the last bits of each master weight, "
                "which cannot be held against the weight"
            )
        if kinds.keys() != all_kinds or any(
            (tensor.shape, tensor.dtype.name) != ((kinds[_MASTER].size,), "float32")
            for tensor in kinds.values()
        ):
            raise UnprovenError(f"{name!r} lacks some of {sorted(all_kinds)} in flat float32")
        lengths = checkpoint.values.get(f"{owner}per_bucket_numel/shard_0_1")
        buffers[-1].append(Bucket(name, kinds, _padded_length(lengths, buffer, number)))
    return chains


def _padded_length(item: Any, buffer: int, number: int) -> int:
    try:
        (lengths,) = item[0][buffer].values()
        length = lengths[number]
    except (AttributeError, LookupError, TypeError, ValueError):
        return 0
    return length if type(length) is int and 0 < length < 1 << 62 else 0


def _place(chains: list[Chain], weights: StoredWeights, arguments: dict[str, Any]) -> list[Placed]:
    """Lay the shards into the buckets, in the first order that the chunks' edges confirm."""
    problems = []
    for kind in likely_layer_specs(arguments, weights):
        try:
            return [one for chain in chains for one in _chain(chain, weights, arguments, kind)]
        except UnprovenError as problem:
            problems.append(problem)
    raise problems[0]


def _chain(
    chain: Chain, weights: StoredWeights, arguments: dict[str, Any], kind: LayerSpec
) -> Iterator[Placed]:
    tp, ep = degree(arguments, "tensor_model_parallel_size"), 1
    if not chain.dense:
        tp = degree(arguments, "expert_tensor_parallel_size", tp)
        ep = degree(arguments, "expert_model_parallel_size")
    pipeline = stages_by_rank(arguments, weights.layers, predicts=weights.predicting > 0)
    if not len(pipeline) * ep * tp > max(chain.ranks, default=0) >= ep * tp - 1:
        raise UnprovenError(f"its {len(chain.ranks)} ranks are not those of its saved degrees")
    share = weights.experts // ep if chain.experts else 0
    for rank, (stages, e, t) in enumerate(product(pipeline, range(ep), range(tp))):
        expected: list[list[Shard]] = []
        for stage in stages[chain.stages]:
            by_dtype: dict[str, list[Shard]] = {}
            for shard in weights.shards(stage, kind, Cut(t, tp), range(e * share, (e + 1) * share)):
                if chain.dense or shard.key.expert is not None:
                    dtype = weights.tensors[shard.parts[0].name].dtype
                    by_dtype.setdefault(dtype.name, []).append(shard)
            expected += by_dtype.values()
        buffers = chain.ranks.get(rank, [])
        if len(buffers) != len(expected):
            raise UnprovenError(
                f"rank {rank} saved {len(buffers)} buffers, and its saved degrees call for "
                f"{len(expected)}"
            )
        for buckets, shards in zip(buffers, expected, strict=True):
            for bucket in buckets:
                yield from _fill(bucket, shards)
            if shards:
                raise UnprovenError(f"no room for {str(shards[-1].key)!r} in {buckets[-1].name!r}")


def _fill(bucket: Bucket, shards: list[Shard]) -> Iterator[Placed]:
    """Take shards from the end of the list: buffers are in the order of the backward pass."""
    edges, derived, at = set(bucket.edges().tolist()), {bucket.length}, 0
    while (at := -(-at // _ALIGNMENT) * _ALIGNMENT) < bucket.length:
        if not shards:
            raise UnprovenError(f"{bucket.name!r} holds more than the known parameters")
        shard = shards.pop()
        derived |= (ends := {at, at + shard.size})
        if not ends <= edges:
            raise UnprovenError(
                f"{str(shard.key)!r} should fill {at:,} to {at + shard.size:,} of "
                f"{bucket.name!r}, where no chunk has those edges"
            )
        for part in shard.parts:
            if not shard.is_copy:
                yield Placed(bucket, at, part)
            at += part.rows * part.columns
    # Any other edge must lie between two data-parallel ranks, and those are evenly spaced.
    if others := edges - derived:
        spacing = math.gcd(bucket.padded_length, *others)
        if not all(edge in edges for edge in range(0, bucket.length, spacing)):
            raise UnprovenError(f"{bucket.name!r} has more chunks than its parameters explain")


def _gathered(placed: list[Placed], weights: StoredWeights) -> dict[str, dict[str, Tensor]]:
    """Return each kind of state, by the name of its weight."""
    buckets = list(dict.fromkeys(one.bucket for one in placed))
    bases = dict(zip(buckets, np.cumsum([0, *(b.length for b in buckets)]).tolist(), strict=False))
    numbers = {name: number for number, name in enumerate(weights.tensors)}
    rows = [(numbers[part.name], bases[bucket] + at, *part[1:]) for bucket, at, part in placed]
    table = ints(sorted(rows))
    states = {}
    for kind, sample in buckets[0].kinds.items():
        flat = Pieces.concatenate([b.kinds[kind].pieces.moved((bases[b],)) for b in buckets])
        owner, pieces = _boxes(flat.take(np.argsort(flat.start[:, 0])), table)
        bounds = pairwise(owner.searchsorted(np.arange(len(numbers) + 1)).tolist())
        states[kind] = {
            name: Tensor(
                weight.shape, sample.dtype, Pieces(pieces.table[a:b]).with_axes(weights.axes[name])
            )
            for (name, weight), (a, b) in zip(weights.tensors.items(), bounds, strict=True)
            if a < b
        }
    return states


def _boxes(flat: Pieces, table: Ints) -> tuple[Ints, Pieces]:
    """Return pieces with axes of layers, experts, rows and columns, and the tensor of each."""
    starts, stops = table[:, 1], table[:, 1] + table[:, 6] * table[:, 7]
    first = flat.stop[:, 0].searchsorted(starts, side="right")
    part, nth = expand(np.maximum(flat.start[:, 0].searchsorted(stops) - first, 0))
    chunk, width = first[part] + nth, table[part, 7]
    start = np.maximum(flat.start[chunk, 0], starts[part]) - starts[part]
    stop = np.minimum(flat.stop[chunk, 0], stops[part]) - starts[part]
    # Each stretch is the rest of a row, some whole rows, and the start of a row.
    body = np.minimum(-(-start // width) * width, stop)
    cuts = np.column_stack([start, body, np.maximum(stop // width * width, body), stop])
    stretch, third = np.nonzero(cuts[:, :-1] < cuts[:, 1:])
    part, chunk, width = part[stretch], chunk[stretch], width[stretch]
    start, stop, step = cuts[stretch, third], cuts[stretch, third + 1], flat.strides[chunk, 0]
    none, corner = np.zeros_like(part), table[part, 2:6]
    return table[part, 0], Pieces.from_columns(
        source=flat.source[chunk],
        offset=flat.offset[chunk] + (starts[part] + start - flat.start[chunk, 0]) * step,
        stored=flat.stored[chunk],
        start=corner + np.column_stack([none, none, *np.divmod(start, width)]),
        stop=corner + np.column_stack([none, none, *np.divmod(stop - 1, width)]) + 1,
        strides=np.column_stack([none, none, width * step, step]),
    )


def _samples(
    placed: list[Placed], weights: StoredWeights, masters: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield the first rows of every part, of the rounded master weight and of the weight."""
    for part in dict.fromkeys(one.part._replace(layer=0, expert=0) for one in placed):
        weight, axes = weights.tensors[part.name], weights.axes[part.name]
        box = Box.of_shape(weight.shape)
        box = box.with_range(weight.ndim - 1, part.column, part.column + part.columns)
        if 2 in axes:
            rows = min(part.rows, max(1, _SAMPLE // max(1, part.columns)))
            box = box.with_range(weight.ndim - 2, part.row, part.row + rows)
        rounded = Tensor(weight.shape, weight.dtype, masters[part.name].pieces)
        yield part.name, remap.crop(rounded, box), remap.crop(weight, box)


def _chains(listed: dict[int, dict[int, Buffers]], for_experts: Mapping[int, bool]) -> list[Chain]:
    """Gathering parameters during the step gives the first virtual stage its own optimizer."""
    dense = [number for number in sorted(listed) if not for_experts.get(number)]
    if listed.keys() != for_experts.keys() or len(dense) not in (1, 2):
        raise UnprovenError("its buckets and its parameter groups are of different optimizers")
    stages = [slice(None)] if len(dense) == 1 else [slice(1), slice(1, None)]
    apart = [listed[number] for number in listed if number not in dense]
    return [
        *(Chain(listed[n], True, not apart, own) for n, own in zip(dense, stages, strict=True)),
        *(Chain(ranks, False, True, slice(None)) for ranks in apart),
    ]


def _differs(name: str, url: str) -> str:
    return (
        f"In the optimizer's flat buckets of {url}, what should be the master weight of {name!r} "
        "does not round to that weight, so the state may be another parameter's. Have the "
        "trainer save it again with --dist-ckpt-optim-fully-reshardable, or convert the weights "
        "alone with --drop-optimizer or --exclude 'optimizer.*'."
    )
