"""What an adapter does to each weight of its base, and the tensors that result from that."""

import logging
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from ray_reshard.compute import lora
from ray_reshard.compute.adapters.adapter import BIAS, LINEAR, MAGNITUDES, Adapter, plain
from ray_reshard.compute.adapters.live import LiveModel, weights_in
from ray_reshard.core import remap
from ray_reshard.core.arrays import Shape
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import UnsupportedError
from ray_reshard.core.tensor import Tensor
from ray_reshard.model.naming import declared_class

log = logging.getLogger(__name__)

# Before this release, peft applied the factors of a MultiheadAttention's output twice.
_SINGLE_OUT_PROJ = (0, 21, 1)
# From this release on, it takes a stack for outputs by inputs, unless its module says otherwise.
OUTPUTS_FIRST = (0, 22)


class Update(NamedTuple):
    """`scaling * up @ down`, for a matrix or for each expert of a stack."""

    up: Tensor
    down: Tensor
    scaling: float
    is_turned: bool
    """Whether the weight is stored inputs by outputs."""
    experts: int | None = None
    magnitudes: Tensor | None = None


class Tokens(NamedTuple):
    indices: list[int]
    rows: Tensor


@dataclass(slots=True)
class Change:
    """What becomes of one weight, in the order in which it happens."""

    whole: Tensor | None = None
    tokens: Tokens | None = None
    update: Update | None = None
    bias: tuple[Tensor, float] | None = None
    """What `lora_bias` adds, and its scaling."""

    @property
    def only_adds(self) -> bool:
        is_dora = self.update is not None and self.update.magnitudes is not None
        return not (self.whole or self.tokens or is_dora)

    def applied(self, base: Checkpoint, name: str, tensor: Tensor, strength: float) -> Tensor:
        """Do all but `whole` to a tensor. The `strength` multiplies what is added."""
        if self.tokens:
            tensor = _with_rows(tensor, self.tokens)
        if self.update:
            update = self.update._replace(scaling=strength * self.update.scaling)
            tensor = replace(_updated(base, name, tensor, update), fusion=tensor.fusion)
        if self.bias:
            tensor = lora.with_bias(base, name, tensor, self.bias[0], strength * self.bias[1])
        return tensor


def _updated(base: Checkpoint, name: str, weight: Tensor, update: Update) -> Tensor:
    up, down, scaling, turned, count, magnitudes = update

    def merged(matrix: Tensor, factors: tuple[Tensor, Tensor]) -> Tensor:
        made = lora.merged(base, name, _turn(matrix, turned), factors, scaling, magnitudes)
        return _turn(made, turned)

    if count is None:
        return remap.reshape(merged(_flat(weight), (up, down)), weight.shape)
    ups, downs = by_expert(up, down, count)
    pairs = zip(remap.unstack(ups, 2), remap.unstack(downs), strict=True)
    return remap.stack(list(map(merged, remap.unstack(weight), pairs)))


def by_expert(up: Tensor, down: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Give B and A an axis of experts, who take turns in B and follow each other in A."""
    rank = down.shape[0] // count
    return (
        remap.reshape(up, (up.shape[0], rank, count)),
        remap.reshape(down, (count, rank, down.shape[1])),
    )


def _with_rows(tensor: Tensor, tokens: Tokens) -> Tensor:
    """Put the trained rows in their places, which may lie past the last row."""
    rows, places = replace(tokens.rows, dtype=tensor.dtype), _places(tokens)
    parts, done = [], 0
    runs = groupby(enumerate(places), key=lambda at: (at[1][0] - at[0], at[1][1] - at[0]))
    for _, run in runs:
        (_, (index, place)), *others = run
        if done < index:
            parts.append(remap.narrow(tensor, 0, done, index))
        parts.append(remap.narrow(rows, 0, place, place + 1 + len(others)))
        done = index + 1 + len(others)
    if done < tensor.shape[0]:
        parts.append(remap.narrow(tensor, 0, done, tensor.shape[0]))
    return remap.concatenate(parts, 0)


def _places(tokens: Tokens) -> list[tuple[int, int]]:
    """Return each index with the place of its row, in rising order. Of two, the later counts."""
    return sorted({index: place for place, index in enumerate(tokens.indices)}.items())


class Changes:
    """Finds the change to each weight of a base, and refuses whatever does not fit that base."""

    def __init__(self, live: LiveModel, adapter: Adapter) -> None:
        self._live, self._adapter, self._settings = live, adapter, adapter.settings
        self.by_name: defaultdict[str, Change] = defaultdict(Change)
        self._add_whole_tensors()
        self._add_tokens()
        for module in adapter.factors:
            if module in self._parameters:
                self._add_to_parameter(module, self._parameters[module])
            else:
                self._add_to_module(module)

    def _add_whole_tensors(self) -> None:
        """A weight of the base is saved under one of its names, and holds for all of them."""
        for own, tensor in self._adapter.weights.items():
            self.by_name[self._place_for(own, tensor)].whole = tensor
        ties = self._live.weights.ties
        for copy, first in ties.items():
            if copy in self.by_name and first not in self.by_name:
                self.by_name[first].whole = self.by_name[copy].whole
        for copy, first in ties.items():
            if first in self.by_name and copy not in self.by_name:
                self.by_name[copy].whole = self.by_name[first].whole
        for own, tensor in self._adapter.copies.items():
            self.by_name[self._place_for(own, tensor)].whole = tensor

    def _place_for(self, own: str, tensor: Tensor) -> str:
        """Return the weight that a whole tensor replaces, or the name of a new head's."""
        if (name := self._live.find(plain(own))) is not None:
            return name
        if (name := self._live.new_name(plain(own))) is None:
            raise self._unmatched(own, plain(own))
        if template := self._live.weights.template(name):
            if not template.allows(tensor.shape) and not self._has_other_count(name, tensor):
                cause = f"has shape {list(tensor.shape)}, which does not fit the base's config"
                raise self._adapter.refusal(own, cause)
        elif kind := self._other_class():
            url = self._live.weights.checkpoint.url
            raise UnsupportedError(
                f"{own!r} of {self._adapter.url} matches nothing: by its task_type or auto_mapping "
                f"it is of a model {kind}, and no class with such a head is known for {url}. Load "
                "the base as that class and save it, or for a text model's head add --part text."
            )
        else:
            log.info("Kept %r of %s, which its base does not have.", name, self._adapter.url)
        return name

    def _other_class(self) -> str | None:
        """Return the class that was trained, or how its name ends, unless it is the base's."""
        trained, declared = (
            self._settings.trained_class,
            declared_class(self._live.weights.checkpoint),
        )
        return self._settings.head or (trained if declared and trained != declared else None)

    def _has_other_count(self, name: str, tensor: Tensor) -> bool:
        """Whether a tensor differs from its template only in the count of labels or tokens."""
        template = self._live.weights.template(name)
        if template is None or template.shape is None:
            return False
        free = (template.labels, template.vocabulary)
        shape = tuple(() if axis in free else n for axis, n in enumerate(template.shape))
        return replace(template, shape=shape).has(tensor.shape)

    def _add_tokens(self) -> None:
        """peft gives the embedding's rows to all that is tied to it, unless one has other rows."""
        adapter, ties, sharing = self._adapter, self._live.weights.ties, {}
        for module, rows in adapter.tokens.items():
            name = self._find(f"{plain(module)}.weight", module)
            if (indices := self._settings.token_indices(plain(module))) is None:
                sharing[name] = module
                continue
            shape = self._current(name).shape
            if rows.shape != (len(indices), *shape[1:]):
                cause = f"has rows of {list(rows.shape)} for {len(indices)} trainable_token_indices"
                raise adapter.refusal(module, cause)
            added = {index for index in indices if not 0 <= index < shape[0]}
            if added != set(range(shape[0], shape[0] + len(added))):
                raise UnsupportedError(
                    f"{adapter.url} has trainable_token_indices up to {max(added)}, and {name!r} "
                    f"of its base has {shape[0]} rows. Save the adapter with "
                    "save_embedding_layers=True, or give the base that was resized."
                )
            self.by_name[name].tokens = Tokens(indices, rows)
        copied = {self._live.find(plain(name)) for name in adapter.copies}
        own = {name: change.tokens for name, change in self.by_name.items() if change.tokens}
        pairs = [(copy, first) for copy, first in ties.items() if first in own]
        apart = {f for c, f in pairs if c in own and own[c].indices != own[f].indices}
        for copy, first in pairs:
            if not (copy in own or copy in copied or first in apart):
                self.by_name[copy].tokens = own[first]
                sharing.pop(copy, None)
        for module in sharing.values():
            raise adapter.refusal(module, "has trained rows that trainable_token_indices lacks")

    def _add_to_module(self, module: str) -> None:
        factors, own = self._adapter.factors[module], plain(module)
        name = self._live.find(f"{own}.weight") or self._live.find(f"{own}.in_proj_weight")
        name = name or self._find(f"{own}.weight", module)
        is_parameter = f"{own}.weight" in self._settings.targeted_parameters(own)
        key = f"{own}.weight" if is_parameter else own
        down, up = self._adapter.pair(module)
        if up.ndim > 2 and up.shape[1] < down.shape[0]:
            raise UnsupportedError(
                f"{module!r} of {self._adapter.url} is a convolution in groups, whose factors no "
                "weight of its shape can hold. Keep the adapter apart, or train without that "
                "module in target_modules."
            )
        down, up, shape = _flat(down), _flat(up), _flat_shape(self._shape_with_tokens(name))
        self._require_rank(module, key, down, up, 1)
        product = (up.shape[0], down.shape[1])
        if LINEAR[0] not in factors:
            turned = True
        elif shape[0] == shape[1]:
            turned = not is_parameter and self._is_conv1d(name)
        else:
            turned = shape != product
        if shape[:: -1 if turned else 1] != product:
            raise self._misfit(module, name, product)
        if (magnitudes := factors.get(MAGNITUDES)) is not None:
            if magnitudes.size != product[0]:
                cause = f"has {magnitudes.size} magnitudes, not {product[0]}"
                raise self._adapter.refusal(module, cause)
            magnitudes = remap.reshape(magnitudes, (product[0], 1))
        scaling = self._settings.scaling(key)
        if module.endswith(".base_layer.out_proj") and self._settings.release < _SINGLE_OUT_PROJ:
            scaling *= 2
        self._add_update(module, name, Update(up, down, scaling, turned, magnitudes=magnitudes))
        if BIAS in factors:
            self._add_to_bias(module, factors[BIAS], scaling)

    def _add_update(self, module: str, name: str, update: Update) -> None:
        if self.by_name[name].update is not None:
            raise self._adapter.refusal(module, f"adapts {name!r} a second time, by another name")
        self.by_name[name].update = update

    def _add_to_bias(self, module: str, added: Tensor, scaling: float) -> None:
        own = plain(module)
        if not (name := self._live.find(f"{own}.in_proj_bias") or self._live.find(f"{own}.bias")):
            raise UnsupportedError(
                f"{module!r} of {self._adapter.url} was trained with lora_bias, and has no bias in "
                f"{self._live.weights.checkpoint.url} that could take it. Keep the adapter apart."
            )
        if self._current(name).shape != added.shape:
            raise self._misfit(module, name, added.shape)
        self.by_name[name].bias = added, scaling

    def _is_conv1d(self, name: str) -> bool:
        """Whether a square matrix is stored inputs by outputs.

        peft sets `fan_in_fan_out` anew for each module, so it is asked last.
        """
        weights = self._live.weights
        if name not in weights.checkpoint.tensors:
            return False
        if (parameter := weights.parameter(name)).is_transposed is not None:
            return parameter.is_transposed
        if weights.spec.entries and weights.template(name):
            is_matrix = self._current(name).ndim == 2 and name.endswith(".weight")
            return is_matrix and parameter.kind != "linear"
        return self._settings.fan_in_fan_out

    @cached_property
    def _parameters(self) -> dict[str, str]:
        """For each module that adapts another parameter than `weight`, that parameter.

        peft's names do not say which it is. Shapes do, or else the order of its wrappers.
        """
        found: dict[str, str] = {}
        for module in sorted(self._adapter.factors, key=len, reverse=True):
            weight, _, *targeted = weights_in(module, self._adapter)
            owns = [own for own in targeted if self._live.find(own)]
            if not owns or (self._live.find(weight) and owns == [weight]):
                continue
            factors = self._adapter.factors[module]
            if not (factors.keys() == {*LINEAR} and {f.ndim for f in factors.values()} == {2}):
                raise self._adapter.refusal(module, "is no pair of matrices")
            product, taken = sorted(self._product(module)), found.values()
            shapes = {own: self._current(self._find(own, module)).shape for own in owns}
            fitting = [o for o, shape in shapes.items() if sorted(shape[-2:]) == product]
            if not (fitting := [own for own in fitting if own not in taken]):
                raise self._adapter.refusal(module, f"fits none of target_parameters {owns}")
            found[module] = fitting[0]
        return found

    def _add_to_parameter(self, module: str, own: str) -> None:
        name, (down, up) = self._find(own, module), self._adapter.pair(module)
        shape = self._current(name).shape
        experts = shape[0] if len(shape) == 3 else None
        self._require_rank(module, own, down, up, experts or 1)
        turned = experts is not None and self._stack_is_turned(module)
        if shape[-2:][:: -1 if turned else 1] != self._product(module) or len(shape) > 3:
            raise self._misfit(module, name, self._product(module))
        self._add_update(
            module, name, Update(up, down, self._settings.scaling(own), turned, experts)
        )

    def _stack_is_turned(self, module: str) -> bool:
        """A square stack lies as the others do. Without any, the model and peft's release tell."""
        for other in (module, *self._parameters):
            shape = self._current(self._find(self._parameters[other], other)).shape
            if len(shape) == 3 and shape[1] != shape[2]:
                return shape[1:] != self._product(other)
        model = self._live.weights.model
        if model and model.scope.truth("declares_transposed"):
            return True
        first, last = (self._live.find(f"{plain(module)}.{n}_proj") for n in ("gate_up", "down"))
        is_usual = (
            first and last and self._current(first).shape[1] == 2 * self._current(last).shape[2]
        )
        if (model or is_usual) and self._settings.release >= OUTPUTS_FIRST:
            return False
        cause = "adapts square experts by target_parameters, whose orientation would be a guess"
        raise self._adapter.refusal(module, cause)

    def _product(self, module: str) -> Shape:
        down, up = self._adapter.pair(module)
        return up.shape[0], down.shape[1]

    def _require_rank(self, module: str, key: str, down: Tensor, up: Tensor, count: int) -> None:
        if not down.shape[0] == up.shape[1] == count * (rank := self._settings.rank(key)) > 0:
            shapes = f"{list(down.shape)} and {list(up.shape)}"
            cause = f"has factors of {shapes}, but the config says rank {rank}"
            raise self._adapter.refusal(module, cause)

    def _current(self, name: str) -> Tensor:
        """Return the tensor that a weight's change starts from."""
        whole = self.by_name[name].whole if name in self.by_name else None
        if not (tensor := whole or self._live.tensors[name]).dtype.is_float:
            cause = f"is {tensor.dtype} in the base, and cannot be added to"
            raise self._adapter.refusal(name, cause)
        return tensor

    def _shape_with_tokens(self, name: str) -> Shape:
        shape, change = self._current(name).shape, self.by_name.get(name)
        if change is None or change.tokens is None:
            return shape
        return (max(shape[0], max(change.tokens.indices) + 1), *shape[1:])

    def _find(self, own: str, module: str) -> str:
        name = self._live.find(own) or self._live.new_name(own)
        if name is None or not (name in self._live.tensors or name in self.by_name):
            raise self._unmatched(module, own)
        return name

    def _unmatched(self, module: str, own: str) -> UnsupportedError:
        weights = self._live.weights
        renaming = (
            " If transformers renames its tensors when it loads them, save it again with "
            "save_original_format=False."
        )
        return UnsupportedError(
            f"{module!r} of {self._adapter.url} matches nothing: {weights.checkpoint.url} has no "
            f"{own!r}. Check that this is the adapter's base."
            + renaming
            * (not weights.spec.entries)
        )

    def _misfit(self, module: str, name: str, shape: Shape) -> UnsupportedError:
        found = list(self._current(name).shape)
        return self._adapter.refusal(module, f"makes {list(shape)}, but {name!r} has shape {found}")


def _flat_shape(shape: Shape) -> Shape:
    return math.prod(shape[:1]), math.prod(shape[1:])


def _flat(tensor: Tensor) -> Tensor:
    """A convolution's kernel is a row for each output."""
    return remap.reshape(tensor, _flat_shape(tensor.shape))


def _turn(matrix: Tensor, turned: bool) -> Tensor:
    return remap.transpose(matrix, [1, 0]) if turned else matrix
