"""The `StorageReader` that `dcp_reader` returns. Importing this imports torch.

Each tensor is declared as one chunk, so torch's planner asks for just the boxes that a rank holds.
"""

import io
import logging
import os
import weakref
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader

from ray_reshard.containers.in_memory import as_torch, bits_of, is_on_host, torch_dtype
from ray_reshard.containers.pickles.state import paths_of
from ray_reshard.containers.torch.saving import saved_value
from ray_reshard.core.box import Box
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.collector import without_collection
from ray_reshard.core.errors import LayoutError, UnsupportedError
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.pytorch.live_keys import LiveKeys
from ray_reshard.opening import Opened, Share, Wanted
from ray_reshard.options import Options
from ray_reshard.pipeline import lay_out_inputs
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.stages.inputs import Sources, listed, read_inputs
from ray_reshard.stages.reading import request_of

log = logging.getLogger(__name__)


class CheckpointReader(StorageReader):  # type: ignore[misc]
    """Reads the source's metadata when it is made, and may then serve several loads."""

    def __init__(self, src: Sources, options: Options) -> None:
        self._options = options
        self._open(src)

    def _open(self, src: Sources) -> None:
        source = _Source(src, self._options)
        self._opened = Opened(source.sources, self._options, source.arranged)
        self._keys = LiveKeys(self._opened.checkpoint, exact=source.keeps_keys)
        weakref.finalize(self, self._opened.close)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            self._open(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return True

    @without_collection()
    def read_metadata(self) -> dcp.Metadata:
        checkpoint = self._opened.checkpoint
        entries = _Entries(self._keys, checkpoint.url)
        entries.update({name: _described(tensor) for name, tensor in checkpoint.tensors.items()})
        entries.update(
            dict.fromkeys([*checkpoint.opaque, *checkpoint.values], dcp.BytesStorageMetadata())
        )
        return dcp.Metadata(entries, planner_data=paths_of(entries, checkpoint.paths))

    def set_up_storage_reader(self, *_: Any, **__: Any) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        self._keys.require_distinct(item.storage_index.fqn for item in plan.items)
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """The ranks divide the checks of the source among them."""
        return [replace(plan, storage_data=Share(n, len(plans))) for n, plan in enumerate(plans)]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> torch.futures.Future[None]:
        self._keys.warn_of_other_groups(getattr(planner, "state_dict", {}))
        places = {name: place for place, name in enumerate(self._opened.shards)}
        named = [(self._keys[item.storage_index.fqn], item) for item in plan.items]
        stored = sorted((pair for pair in named if pair[0] in places), key=lambda p: places[p[0]])
        self._read(stored, planner, plan.storage_data)
        for name, item in named:
            if name not in places:
                value = self._opened.checkpoint.values[name]
                planner.load_bytes(item, io.BytesIO(saved_value(value)))
        done = torch.futures.Future()
        done.set_result(None)
        return done

    def _read(
        self, named: Sequence[tuple[str, ReadItem]], planner: LoadPlanner, share: Share
    ) -> None:
        """Make one read of all that a rank loads, so that its requests can be merged."""
        checkpoint = self._opened.checkpoint
        targets: list[_Target | None] = []
        by_memory: dict[object, _Target] = {}
        for name, item in named:
            if item.type == LoadItemType.BYTE_IO:
                targets.append(None)
                continue
            target = _Target(checkpoint, name, item, planner.resolve_tensor(item).detach())
            target.tie_to(by_memory.setdefault(target.memory, target))
            targets.append(target)
        wanted = [
            target.wanted() if target else Wanted(name)
            for (name, _), target in zip(named, targets, strict=True)
        ]
        with closing(self._opened.read(wanted, bounded=True, share=share)) as arrays:
            for (name, item), each, bits in zip(named, targets, arrays, strict=True):
                if each is None:
                    planner.load_bytes(item, _without_code(checkpoint, name, bits.tobytes()))
                else:
                    each.fill(as_torch(bits, each.stored.dtype))
                    planner.commit_tensor(item, each.tensor)


class _Source:
    """Lays a source out as whole tensors, beside the bytes of its pickled objects."""

    def __init__(self, src: Sources, options: Options) -> None:
        self.sources, self._options = listed(src), options
        self.keeps_keys = False

    @without_collection()
    def arranged(self, predict: bool) -> Arrangement:
        request = request_of(self._options, averages=len(self.sources) > 1)
        inputs = read_inputs(self.sources, request, predict=predict)
        writer = request.writer
        if writer.export_live and not (self._options.names or writer.always_live):
            # torch's own format was saved from the very state that is now loaded.
            self.keeps_keys = inputs.sources[0].format == writer.name and not request.edits_model
            request = replace(request, writer=replace(writer, always_live=not self.keeps_keys))
        checkpoint = lay_out_inputs(inputs, request, write=False).arrangement.checkpoint
        pickled = {
            name: content
            for name, content in checkpoint.opaque.items()
            if not isinstance(checkpoint.values.get(name, ()), bool | int | float | str | None)
        }
        return Arrangement.on_one_rank(replace(checkpoint, tensors=checkpoint.tensors | pickled))


class _Entries(dict[str, Any]):
    """The source's entries, which also answer to the keys that a live state has for them."""

    def __init__(self, keys: LiveKeys, url: str) -> None:
        self._keys, self._url, self._has_warned = keys, url, False

    def __missing__(self, key: str) -> Any:
        return self[self._keys[key]]

    def __contains__(self, key: object) -> bool:
        if self._keys.find(str(key)) is not None:
            return True
        if not self._has_warned:  # torch's own error names only the key.
            self._has_warned = True
            like = get_close_matches(str(key), self, n=1)
            log.warning(
                "%s has nothing for the key %r.%s %s",
                *(self._url, key, f" The nearest is {like[0]!r}." if like else ""),
                self._keys.advice,
            )
        return False


def _described(tensor: Tensor) -> dcp.TensorStorageMetadata:
    size = torch.Size(tensor.shape)
    chunk = dcp.ChunkStorageMetadata(torch.Size([0] * tensor.ndim), size)
    return dcp.TensorStorageMetadata(dcp.TensorProperties(torch_dtype(tensor.dtype)), size, [chunk])


class _Target:
    """A live tensor, and the box of a stored one that it is to hold."""

    def __init__(self, checkpoint: Checkpoint, name: str, item: ReadItem, tensor: Any) -> None:
        self.name, self.stored, self.tensor = name, checkpoint.tensors[name], tensor
        start = tuple(item.storage_offsets)
        self._box = Box(start, tuple(map(sum, zip(start, item.lengths, strict=True))))
        self._what = f"Tensor {name!r} of {checkpoint.url}"
        self._tied: _Target | None = None
        dtype = self.stored.dtype
        is_alike = tensor.dtype == torch_dtype(dtype)
        holds_codes = dtype.size == 1 or not dtype.is_float
        if holds_codes and tensor.ndim > 1 and tensor.is_floating_point() and not is_alike:
            raise LayoutError(
                f"{self._what} is {dtype}, and the live one is {tensor.dtype}. If the model is "
                "quantised, pass dequantize=True."
            )
        self._is_plain = is_on_host(tensor)
        self._is_in_place = is_alike and self._is_plain and tensor.is_contiguous()

    @property
    def memory(self) -> object:
        """Equal for the two names of a tied weight."""
        tensor = self.tensor
        address = tensor.data_ptr() if type(tensor) is torch.Tensor and tensor.numel() else 0
        return (tensor.device, address, tensor.shape, tensor.stride()) if address else id(self)

    def tie_to(self, first: "_Target") -> None:
        if first is not self:
            self._tied, self._is_in_place = first, False

    @property
    def _is_filled_by_another(self) -> bool:
        first = self._tied
        return bool(first and first._box == self._box and first.stored.has_same_pieces(self.stored))

    def wanted(self) -> Wanted:
        if self._is_filled_by_another:
            return Wanted(self.name, Box(self._box.start, self._box.start))
        return Wanted(
            self.name, self._box, into=bits_of(self.tensor) if self._is_in_place else None
        )

    def fill(self, values: Any) -> None:
        if self._is_in_place or self._is_filled_by_another:
            return
        tensor = self.tensor
        if self._tied is None:
            tensor.copy_(values)
        elif not torch.equal(_bytes(values.to(tensor.device, tensor.dtype)), _bytes(tensor)):
            raise LayoutError(
                f"{self._what} differs from {self._tied.name!r}, but the live model ties the two. "
                "Build it with tie_word_embeddings=False."
            )
        narrows = tensor.dtype == torch.float16 != values.dtype
        if narrows and int(tensor.isinf().sum()) > int(values.isinf().sum()):
            raise LayoutError(
                f"{self._what} has values too large for the live one's float16. Build the model "
                "in bfloat16 or float32."
            )


def _bytes(tensor: Any) -> Any:
    return tensor.contiguous().reshape(-1).view(torch.uint8)


def _without_code(checkpoint: Checkpoint, name: str, pickled: bytes) -> io.BytesIO:
    """torch's planner unpickles anything, so it gets only what a restricted load has made."""
    try:
        value = torch.load(io.BytesIO(pickled), map_location="cpu", weights_only=True)
    except Exception as error:
        if name in checkpoint.values:
            return io.BytesIO(saved_value(checkpoint.values[name]))
        raise UnsupportedError(
            f"{name!r} of {checkpoint.url} is a pickled object that could run code, or is damaged. "
            "If you trust its classes, name them with torch.serialization.add_safe_globals."
        ) from error
    torch.save(value, safe := io.BytesIO())
    safe.seek(0)
    return safe
