"""What ZeRO's files hold: flat master weights and moments, frozen and tied parameters, buffers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ray_reshard.containers.pickles.state import flatten, plain_value
from ray_reshard.containers.torch.saved import Saved, count, counts, is_tensor, text
from ray_reshard.containers.torch.saving import number_in
from ray_reshard.core import remap
from ray_reshard.core.arrays import Shape
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import DamagedCheckpointError, UnsupportedError
from ray_reshard.core.optimizer import average_prefix
from ray_reshard.core.tensor import Pieces, Tensor
from ray_reshard.core.training import MUON
from ray_reshard.ops.moving_average import tensors_of

_Unflatten = Callable[[Sequence[Tensor]], dict[str, Tensor]]
# These say where tensors are, which the tensors' pieces then say instead.
_BOOKKEEPING = frozenset(
    (
        "module",
        "buffer_names",
        "param_shapes",
        "shared_params",
        "frozen_param_shapes",
        "frozen_param_fragments",
    )
)


class CheckpointBuilder:
    """Collects the tensors and values of one save from its files.

    Its methods take the files' structure on trust, so call them within `expecting`.
    """

    def __init__(self, url: str, model: Saved) -> None:
        self._checkpoint = Checkpoint("deepspeed", url, [model.archive.file])
        self._model = model
        self._moments: dict[str, Tensor] = {}

    @property
    def root(self) -> Any:
        return self._model.root

    @property
    def has_frozen(self) -> bool:
        return bool(self.root.get("frozen_param_shapes"))

    @property
    def uses_zero(self) -> bool:
        return bool(self.root.get("param_shapes"))

    def add_source(self, saved: Saved) -> int:
        return self._checkpoint.add_source(saved.archive.file)

    def add_parameter(self, name: str, weight: Tensor, moments: Mapping[str, Tensor]) -> None:
        self._add(self._checkpoint.tensors, {name: weight})
        self._add(self._moments, {f"{name}.{kind}": moment for kind, moment in moments.items()})

    def add_trained(self, ranks: Sequence[Saved]) -> None:
        sources = list(map(self.add_source, ranks))
        states = [rank.root["optimizer_state_dict"] for rank in ranks]
        stage_3 = "fp32_flat_groups" in states[0]
        weights = "fp32_flat_groups" if stage_3 else "single_partition_of_fp32_groups"
        inner = [
            s.get("optimizer_state_dict" if stage_3 else "base_optimizer_state") for s in states
        ]
        groups = self.root["param_shapes"]
        if any(len(state[weights]) != len(groups) for state in states):
            raise ValueError("the model's and the optimizer's files have different groups")

        def partitions(values: list[Any], name: str) -> list[Tensor]:
            return list(map(Saved.tensor, ranks, values, [name] * len(ranks), sources))

        for group, listed in enumerate(groups):
            shapes = shapes_in(listed)
            unflatten = _unflattener(states[0], group, shapes, stage_3=stage_3)
            label = f"{weights}.{group}"
            flat = partitions([state[weights][group] for state in states], label)
            self._add(self._checkpoint.tensors, self._fitted(unflatten, flat, label, ranks))
            by_rank = [_group_state(optimizer, group) for optimizer in inner]
            for key, value in by_rank[0].items():
                label = f"optimizer.state.{group}.{text(key)}"
                if key in MUON and not stage_3 and _is_muon(inner[0], group):
                    own = {rank: state[key] for rank, state in enumerate(by_rank) if key in state}
                    stored = {r: ranks[r].tensor(own[r], label, sources[r]) for r in own}
                    paddings = _paddings(states[0], group, shapes)
                    if whole := _unflatten_whole(stored, flat, shapes, paddings):
                        self._add(self._moments, {f"{n}.{key}": t for n, t in whole.items()})
                        continue
                if not is_tensor(value):
                    self.add_value(label, value)
                elif (first := ranks[0].tensor(value, label)).ndim == 0:
                    self._checkpoint.values[label] = number_in(ranks[0], value, label)
                elif first.size < flat[0].size:
                    self._checkpoint.skipped[label] = why = "it is not laid out like the parameters"
                    unread = f"{label!r} is not read, as {why}"
                    self._checkpoint = self._checkpoint.with_training(unread=unread)
                else:
                    moment = partitions([state[key] for state in by_rank], label)
                    named = self._fitted(unflatten, moment, label, ranks).items()
                    self._add(self._moments, {f"{name}.{key}": part for name, part in named})
            self._checkpoint.values[f"optimizer.parameters.{group}"] = list(shapes)
        if type(inner[0]) is dict:
            self.add_value("optimizer.param_groups", inner[0].get("param_groups"))
        if scaler := states[0].get("loss_scaler"):
            self.add_value("optimizer.loss_scaler", getattr(scaler, "fields", scaler))

    def add_frozen_fragments(self, ranks: Sequence[Saved]) -> None:
        sources = [0, *map(self.add_source, ranks[1:])]
        for name, shape in shapes_in(self.root["frozen_param_shapes"]).items():
            fragments = [
                rank.tensor(rank.root["frozen_param_fragments"][name], name, source)
                for rank, source in zip(ranks, sources, strict=True)
            ]
            unflatten = partial(_unflatten_stage_3, shapes={name: shape})
            self._add(self._checkpoint.tensors, self._fitted(unflatten, fragments, name, ranks))

    def finish(self, *, has_placeholders: bool) -> Checkpoint:
        """Add what only the model's own file has, and put the moments last."""
        root, tensors = self.root, self._checkpoint.tensors
        if any("autoep" in text(key) and value for key, value in root.items()):
            raise UnsupportedError(
                f"{self._model.url} is from DeepSpeed's AutoEP, whose experts are partitioned "
                "apart. Merge it with ds_to_universal.py or the trainer's own script."
            )
        for alias, original in (root.get("shared_params") or {}).items():
            if text(original) in tensors:
                tensors.setdefault(text(alias), tensors[original])
        self._add_module(has_placeholders)
        self._add(tensors, self._moments)
        for key, value in root.items():
            if key not in _BOOKKEEPING and value is not None and not self._add_average(key, value):
                self.add_value(key, value)
        return self._checkpoint

    def _add_average(self, key: str, value: Any) -> bool:
        """Add a moving average that the trainer saved as `client_state`, if it is whole."""
        is_counted = isinstance(value, dict) and "n_averaged" in value
        if not (is_counted or average_prefix(f"{key}.")):
            return False
        checkpoint, flat = self._checkpoint, flatten({key: value}, self._model.url, is_tensor)
        own = {name: self._model.tensor(stored, name) for name, stored in flat.tensors.items()}
        with_it = replace(checkpoint, tensors=checkpoint.tensors | own)
        if not own or not own.keys() <= set(tensors_of(with_it)):
            return False
        self._add(checkpoint.tensors, own)
        checkpoint.values.update(flat.values)
        checkpoint.paths.update(flat.paths)
        checkpoint.skipped.update(flat.skipped)
        return True

    def _add_module(self, has_placeholders: bool) -> None:
        root, tensors = self.root, self._checkpoint.tensors
        buffers = set(map(text, root.get("buffer_names") or ()))
        stored = {}
        frozen = {} if has_placeholders else root.get("frozen_param_fragments") or {}
        for name, value in (frozen | root["module"]).items():
            if is_tensor(value):
                stored[text(name)] = self._model.tensor(value, name)
            else:
                self.add_value(text(name), value)
        # Releases before `shared_params` show a tie only by a shared storage.
        masters = {
            (tensor.shape, tensor.pieces.table.tobytes()): tensors[name]
            for name, tensor in stored.items()
            if name in tensors and tensor.size
        }
        for name, tensor in stored.items():
            if name in tensors:
                continue
            if has_placeholders and not tensor.size and name not in buffers:
                raise DamagedCheckpointError(
                    f"{self._model.url} has only a placeholder for {name!r}, and no rank has its "
                    "data. Old releases of DeepSpeed left out frozen and tied parameters: load "
                    "the checkpoint with its trainer, and save again."
                )
            tensors[name] = masters.get((tensor.shape, tensor.pieces.table.tobytes()), tensor)

    def _fitted(
        self, unflatten: _Unflatten, flat: list[Tensor], label: str, ranks: Sequence[Saved]
    ) -> dict[str, Tensor]:
        try:
            return unflatten(flat)
        except _MisfitError as error:
            raise DamagedCheckpointError(
                f"{label!r} in {ranks[0].url} and the other ranks' files {error}. "
                "Check that the files are from one save."
            ) from None

    @staticmethod
    def _add(tensors: dict[str, Tensor], new: Mapping[str, Tensor]) -> None:
        for name, tensor in new.items():
            if tensors.setdefault(name, tensor) is not tensor:
                raise ValueError(f"two tensors are called {name!r}")

    def add_value(self, name: str, value: Any) -> None:
        is_plain, plain = plain_value(value, self._model.url)
        if is_plain:
            self._checkpoint.values[name] = plain
        else:
            self._checkpoint.skipped[name] = "it is neither a parameter's state nor a plain value"


def shapes_in(listed: Mapping[Any, Any]) -> dict[str, Shape]:
    shapes = {text(name): counts(shape) for name, shape in listed.items()}
    count(sum(math.prod(filter(None, shape)) for shape in shapes.values()))
    return shapes


def _unflattener(
    state: dict[str, Any], group: int, shapes: dict[str, Shape], *, stage_3: bool
) -> _Unflatten:
    if stage_3:
        return partial(_unflatten_stage_3, shapes=shapes)
    paddings = _paddings(state, group, shapes)
    return partial(_unflatten_stages_1_and_2, shapes=shapes, paddings=paddings)


def _paddings(state: dict[str, Any], group: int, shapes: dict[str, Shape]) -> list[int]:
    listed = state.get("param_alignment_paddings")
    return list(map(count, listed[group])) if listed else [0] * len(shapes)


def _is_muon(optimizer: Any, group: int) -> bool:
    return type(optimizer) is dict and optimizer["param_groups"][group].get("use_muon") is True


def _group_state(optimizer: Any, group: int) -> Any:
    """An elastic checkpoint has a list of states in place of the optimizer's state_dict."""
    if type(optimizer) is list:
        return optimizer[group]
    return optimizer["state"].get(group, {}) if optimizer else {}


class _MisfitError(Exception):
    """A buffer is not as long as its parameters. The caller names the buffer and the files."""


def _unflatten_stages_1_and_2(
    partitions: Sequence[Tensor], shapes: Mapping[str, Shape], paddings: Sequence[int]
) -> dict[str, Tensor]:
    """Stages 1 and 2: the parameters follow each other, and the ranks share out the whole."""
    _require_flat(partitions)
    buffer = remap.concatenate(partitions, 0)
    sizes = [math.prod(shape) for shape in shapes.values()]
    needed = sum(sizes) + sum(paddings)
    if not needed <= buffer.size < needed + 2 * len(partitions):
        raise _MisfitError(f"has {buffer.size:,} elements in all, but its parameters {needed:,}")
    tensors, start = {}, 0
    for (name, shape), size, padding in zip(shapes.items(), sizes, paddings, strict=True):
        tensors[name] = remap.reshape(remap.narrow(buffer, 0, start, start + size), shape)
        start += size + padding
    return tensors


def _unflatten_whole(
    buffers: Mapping[int, Tensor],
    partitions: Sequence[Tensor],
    shapes: Mapping[str, Shape],
    paddings: Sequence[int],
) -> dict[str, Tensor] | None:
    """Muon at stages 1 and 2: a rank keeps the whole of each matrix that it has any part of.

    Return None if the buffers are of other lengths. With offloading they are like the partitions.
    """
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    lengths = map(sum, zip(sizes.values(), paddings, strict=True))
    starts = dict(zip(shapes, accumulate(lengths, initial=0), strict=False))
    tensors: dict[str, Tensor] = {}
    borders = pairwise(accumulate((partition.size for partition in partitions), initial=0))
    for rank, (first, stop) in enumerate(borders):
        own = [n for n, at in starts.items() if max(at, first) < min(at + sizes[n], stop)]
        buffer = buffers.get(rank)
        if own and (buffer is None or buffer.shape != (sum(sizes[name] for name in own),)):
            return None
        if own and buffer:
            parts = remap.split(buffer, 0, [sizes[name] for name in own])
            for name, part in zip(own, parts, strict=True):
                tensors.setdefault(name, remap.reshape(part, shapes[name]))
    return tensors


def _unflatten_stage_3(
    partitions: Sequence[Tensor], shapes: Mapping[str, Shape]
) -> dict[str, Tensor]:
    """Stage 3: each parameter is padded and shared out alone, at the same place of every rank."""
    _require_flat(partitions)
    shares = [-(-math.prod(shape) // len(partitions)) for shape in shapes.values()]
    if wrong := {partition.size for partition in partitions} - {sum(shares)}:
        raise _MisfitError(
            f"has {min(wrong):,} elements on a rank, but its parameters {sum(shares):,}"
        )
    stored = Pieces.concatenate([partition.pieces for partition in partitions])
    tensors, position = {}, 0
    for (name, shape), share in zip(shapes.items(), shares, strict=True):
        size, pieces = math.prod(shape), stored.copy()
        pieces.offset[:] += position * pieces.strides[:, 0]
        pieces.start[:, 0] = share * np.arange(len(pieces))
        pieces.stop[:] = np.minimum(pieces.start + share, size)
        flat = Tensor((size,), partitions[0].dtype, pieces.without_empty())
        tensors[name] = remap.reshape(flat, shape)
        position += share
    return tensors


def _require_flat(partitions: Sequence[Tensor]) -> None:
    if any(part.ndim != 1 or part.dtype is not partitions[0].dtype for part in partitions):
        raise _MisfitError("is not flat and of one dtype on all ranks")
