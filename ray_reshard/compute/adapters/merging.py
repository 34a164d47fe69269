"""Merging an adapter into the tensors that it names."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from ray_reshard.compute import lora
from ray_reshard.compute.adapters.names import Adapter, plain
from ray_reshard.compute.adapters.settings import Settings
from ray_reshard.core import remap
from ray_reshard.core.arrays import Shape
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import DType
from ray_reshard.core.errors import UnsupportedError
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.wrappers import unwrapped

_LINEAR = {"lora_A", "lora_B"}
_EMBEDDING = {"lora_embedding_A", "lora_embedding_B"}
_MAGNITUDES, _BIAS = "lora_magnitude_vector", "lora_B.bias"


class UnmatchedError(UnsupportedError):
    """The base has no tensor of such a name, though it may under the names of another form."""


class Merge:
    """`is_turned` says of a weight whether it is stored inputs by outputs, if that is known.

    `tied` are the weights that the base has under several names.
    """

    def __init__(
        self,
        base: Checkpoint,
        adapter: Adapter,
        settings: Settings,
        is_turned: Callable[[str], bool | None],
        tied: Sequence[Tensor],
    ) -> None:
        self._base, self._adapter, self._settings, self._tied = base, adapter, settings, tied
        self._is_turned, self._made = is_turned, dict[str, Tensor]()
        forms = [(n, form, name) for name in base.tensors for n, form in enumerate(unwrapped(name))]
        self._names = {form: name for _, form, name in sorted(forms, reverse=True)}

    def tensors(self, dtype: DType | None) -> dict[str, Tensor]:
        """Return those of the base that change. `dtype` is what all will be cast to."""
        for own, tensor in self._adapter.whole.items():
            name = self._find(plain(own), own)
            self._made[name] = _in_place_of(self._base.tensors[name], tensor, dtype)
            if not (own in self._adapter.copies or self._settings.trains_a_copy(own)):
                for twin in self._twins(name):
                    self._made.setdefault(twin, self._made[name])
        for module, factors in self._adapter.factors.items():
            kinds = factors.keys() - {_MAGNITUDES, _BIAS}
            if kinds not in (_LINEAR, _EMBEDDING):
                raise self._refusal(module, f"has {sorted(factors)}, and lacks a factor")
            if (_MAGNITUDES in factors) != self._settings.use_dora:
                raise self._refusal(module, f"contradicts use_dora: {self._settings.use_dora}")
            if module in self._stacks:
                self._merge_stack(self._stacks[module], module, factors)
            else:
                self._merge_matrix(module, factors)
        return self._made

    def _twins(self, name: str) -> list[str]:
        """Loading a tied weight by one of its names changes it for all."""
        weight, tensors = self._base.tensors[name], self._base.tensors
        is_tied = any(map(weight.has_same_pieces, self._tied))
        return (
            [twin for twin in tensors if weight.has_same_pieces(tensors[twin])] if is_tied else []
        )

    def _merge_matrix(self, module: str, factors: Mapping[str, Tensor]) -> None:
        own, is_embedding = f"{plain(module)}.weight", "lora_A" not in factors
        name = self._find(own, module)
        down, up = (factors[kind] for kind in sorted(_EMBEDDING if is_embedding else _LINEAR))
        down, up, weight = _flat(down), _flat(up), _flat(stored := self._current(name))
        key = own if self._is_targeted(own) else plain(module)
        self._require_rank(module, key, down, up, 1)
        product = (up.shape[0], down.shape[1])
        turned = is_embedding or self._turned(name, module, weight.shape, product)
        if turned is None:
            turned = self._settings.fan_in_fan_out
        if (weight := _turn(weight, turned)).shape != product:
            raise self._misfit(module, name, product)
        scaling, magnitudes = self._settings.scaling(key), factors.get(_MAGNITUDES)
        if magnitudes is not None:
            if magnitudes.size != product[0]:
                raise self._refusal(module, f"has {magnitudes.size} magnitudes, not {product[0]}")
            magnitudes = remap.reshape(magnitudes, (product[0], 1))
        made = lora.merged(self._base, name, weight, (up, down), scaling, magnitudes)
        made = remap.reshape(_turn(made, turned), stored.shape)
        self._made[name] = replace(made, fusion=stored.fusion)
        if _BIAS in factors:
            name = self._find(f"{plain(module)}.bias", module)
            if (bias := self._current(name)).shape != factors[_BIAS].shape:
                raise self._misfit(module, name, factors[_BIAS].shape)
            self._made[name] = lora.with_bias(self._base, name, bias, factors[_BIAS], scaling)

    def _merge_stack(self, own: str, module: str, factors: Mapping[str, Tensor]) -> None:
        """The experts' factors follow each other in A, and take turns in B."""
        name = self._names[own]
        stack, down, up = self._current(name), factors["lora_A"], factors["lora_B"]
        count, rank = stack.shape[0], self._settings.rank(own)
        self._require_rank(module, own, down, up, count)
        downs = remap.unstack(remap.reshape(down, (count, rank, down.shape[1])))
        ups = remap.unstack(remap.reshape(up, (up.shape[0], rank, count)), 2)
        turned, scaling = self._stack_is_turned(module), self._settings.scaling(own)
        made = [
            _turn(lora.merged(self._base, name, _turn(weight, turned), pair, scaling), turned)
            for weight, pair in zip(remap.unstack(stack), zip(ups, downs, strict=True), strict=True)
        ]
        self._made[name] = replace(remap.stack(made), fusion=stack.fusion)

    @cached_property
    def _stacks(self) -> dict[str, str]:
        """peft does not name the parameter that it adapts, so that is found by its shape."""
        found: dict[str, str] = {}
        leaves = {target.rpartition(".")[2] for target in self._settings.target_parameters or ()}
        for module, factors in self._adapter.factors.items():
            owns = [own for leaf in leaves if self._is_targeted(own := f"{plain(module)}.{leaf}")]
            if f"{plain(module)}.weight" in self._names or not owns:
                continue
            if not (factors.keys() == _LINEAR and {f.ndim for f in factors.values()} == {2}):
                raise self._refusal(module, "is no pair of matrices")
            shapes = {own: self._base.tensors[self._find(own, module)].shape for own in owns}
            product = sorted(self._product(module))
            fitting = [own for own, s in shapes.items() if len(s) == 3 and sorted(s[1:]) == product]
            if len(fitting) != 1 or fitting[0] in found.values():
                raise self._refusal(module, f"does not fit exactly one of {sorted(owns)}")
            found[module] = fitting[0]
        return found

    def _stack_is_turned(self, module: str) -> bool:
        """A square stack lies as the others do. Without any, peft's release must tell."""
        for other in (module, *self._stacks):
            shape = self._base.tensors[self._names[self._stacks[other]]].shape[1:]
            if shape[0] != shape[1]:
                return shape != self._product(other)
        if self._is_turned(self._names[self._stacks[module]]):
            return True
        parent = plain(module)
        first, last = (
            self._names.get(f"{parent}.{leaf}") for leaf in ("gate_up_proj", "down_proj")
        )
        if first and last:
            (_, rows, _), (_, _, inner) = (self._base.tensors[name].shape for name in (first, last))
            release = [
                int(n) for n in (self._settings.peft_version or "0").split(".")[:2] if n.isdigit()
            ]
            if rows == 2 * inner and release >= [0, 22]:
                return False
        raise self._refusal(module, "adapts square experts, whose orientation would be a guess")

    def _turned(self, name: str, module: str, shape: Shape, product: Shape) -> bool | None:
        return self._is_turned(name) if shape[0] == shape[1] else shape != product

    def _product(self, module: str) -> Shape:
        factors = self._adapter.factors[module]
        return factors["lora_B"].shape[0], factors["lora_A"].shape[1]

    def _is_targeted(self, own: str) -> bool:
        return any(f".{own}".endswith(f".{end}") for end in self._settings.target_parameters or ())

    def _require_rank(self, module: str, key: str, down: Tensor, up: Tensor, count: int) -> None:
        if not down.shape[0] == up.shape[1] == count * (rank := self._settings.rank(key)) > 0:
            shapes = f"{list(down.shape)} and {list(up.shape)}"
            raise self._refusal(module, f"has factors of {shapes}, but the config says rank {rank}")

    def _current(self, name: str) -> Tensor:
        if not (tensor := self._made.get(name, self._base.tensors[name])).dtype.is_float:
            raise self._refusal(name, f"is {tensor.dtype} in the base, and cannot be added to")
        return tensor

    def _find(self, own: str, module: str) -> str:
        if own not in self._names:
            raise UnmatchedError(
                f"{module!r} of {self._adapter.url} matches nothing: {self._base.url} has no "
                f"{own!r}. Check that this is the adapter's base, with the same head."
            )
        return self._names[own]

    def _misfit(self, module: str, name: str, shape: Shape) -> UnsupportedError:
        found = list(self._current(name).shape)
        return self._refusal(module, f"makes {list(shape)}, but {name!r} has shape {found}")

    def _refusal(self, module: str, cause: str) -> UnsupportedError:
        return UnsupportedError(
            f"{module!r} of {self._adapter.url} {cause}. Check that the adapter, its "
            "adapter_config.json and the base belong together."
        )


def _in_place_of(old: Tensor, new: Tensor, dtype: DType | None) -> Tensor:
    """peft trains in float32, and a merged model has one dtype."""
    is_cast = old.dtype.is_float and new.dtype.is_float
    return replace(new, dtype=(dtype or old.dtype) if is_cast else new.dtype)


def _flat(tensor: Tensor) -> Tensor:
    """A convolution's kernel is a row for each output."""
    return remap.reshape(tensor, (math.prod(tensor.shape[:1]), math.prod(tensor.shape[1:])))


def _turn(matrix: Tensor, turned: bool) -> Tensor:
    return remap.transpose(matrix, [1, 0]) if turned else matrix
