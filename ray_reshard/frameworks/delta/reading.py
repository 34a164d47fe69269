"""Reading a delta: finding the chain beneath it, and making each tensor a source of its own."""

import math
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from ray_reshard.containers.options import Bases, ReadOptions
from ray_reshard.core import limits
from ray_reshard.core.arrays import BITS, Shape
from ray_reshard.core.checkpoint import CONFIG, Chain, Checkpoint, Training
from ray_reshard.core.dtypes import BY_NAME, DType
from ray_reshard.core.errors import (
    BaseError,
    DamagedCheckpointError,
    ReshardError,
    StorageError,
    UnsupportedError,
)
from ray_reshard.core.mesh import Mesh
from ray_reshard.core.optimizer import is_optimizers
from ray_reshard.core.rebuilt import BlockCache
from ray_reshard.core.sources import Source
from ray_reshard.core.tensor import Tensor
from ray_reshard.discovery.side_files import read_config, with_side_files
from ray_reshard.frameworks.delta import HEAD, INDEX, blocks
from ray_reshard.frameworks.delta.index import (
    Contents,
    Head,
    Index,
    Step,
    base_url_of,
    is_delta,
    read_head,
    read_index,
)
from ray_reshard.frameworks.delta.rebuilding import (
    MOST_NESTING,
    BaseTensor,
    Changes,
    DeltaTensor,
    fitted,
    nesting_of,
)
from ray_reshard.frameworks.native.manifest import from_json
from ray_reshard.frameworks.registry import WRITERS
from ray_reshard.storage.folder import Folder, is_inside
from ray_reshard.storage.store import StoredFile, stored_files

VIEWS: dict[str, dict[str, Any]] = {
    "hf": {"to": "hf"},
    "fused": {"fuse": True},
    "unfused": {"fuse": False},
    "state_dict": {"names": "state_dict"},
    **{name: {"to": name} for name, w in WRITERS.items() if w.export and w.trains},
}
"""The options under which a base may have the step's names, if it has others as it is stored."""


def keyed(
    tensors: Mapping[str, Any], opaque: Mapping[str, Any], files: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a step's tensors, opaque items and trainer's files under the keys of an index."""
    others = {f"opaque:{name}": item for name, item in opaque.items()}
    return others | {f"file:{name}": item for name, item in files.items()} | dict(tensors)


def keyed_items(checkpoint: Checkpoint) -> dict[str, Tensor]:
    return keyed(checkpoint.tensors, checkpoint.opaque, checkpoint.training.files)


def stored_side_files(checkpoint: Checkpoint) -> dict[str, StoredFile]:
    """Return the side files at the top that are files as they lie, which a delta can share."""
    contents = ((n, content) for n, content in checkpoint.side_files.items() if content.size)
    sources = ((n, checkpoint.sources[content.pieces.source[0]]) for n, content in contents)
    return {n: file for n, file in sources if isinstance(file, StoredFile) and "/" not in n}


def hash_of_file(source: Source) -> str:
    digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(min(source.size, 8 << 20)))
    with closing(source.open()) as reader:
        for offset in range(0, source.size, len(buffer)):
            reader.read_into(offset, part := buffer[: source.size - offset])
            digest.update(part)
    return digest.hexdigest()


class _Link(NamedTuple):
    """One delta of a chain, and the URL at which its base is taken to be."""

    folder: Folder
    head: Head
    base_url: str | None


def read(folder: Folder, options: ReadOptions) -> Checkpoint:
    if options.bases is None:
        return _own_files(folder)
    bases = options.bases()
    links, is_given_used = _chain_of(folder, bases)
    indexes = folder.store.map(lambda link: read_index(link.folder, link.head), links)
    if bases.moved and not is_given_used:
        count = _links_above(bases.moved, links, indexes, bases)
        links = [*links[: count - 1], links[count - 1]._replace(base_url=bases.moved)]
    config = options.config
    if (file := folder.files.get(CONFIG)) and any(
        link.head.base and link.head.base.view for link in links
    ):
        config = read_config(file)
    below: _Whole | _Level | None = None
    if (root := links[-1].base_url) is not None:
        below = _Whole.of(root, read_base(root, links[-1].folder.url, bases))
    for link, index in reversed([*zip(links, indexes, strict=False)]):
        below = _Level(link, index, below, bases, config)
    assert isinstance(below, _Level)
    return below.checkpoint(options)


def _own_files(folder: Folder) -> Checkpoint:
    """Return what tells whose files these are, for a caller that reads no tensor."""
    index = read_index(folder, read_head(folder.files[HEAD]))
    files: list[Source] = [folder.files[HEAD], folder.files[INDEX], *index.objects]
    return Checkpoint("delta", folder.url, files, absent={"*": "a delta cannot be used here"})


def _chain_of(folder: Folder, bases: Bases) -> tuple[list[_Link], bool]:
    """Return the deltas from this one down, and whether --base named the base of one of them."""
    links, seen, head = list[_Link](), {folder.url}, read_head(folder.files[HEAD])
    given = bases.open(bases.moved) if bases.moved else None
    given_head = _head_if_delta(given) if given else None
    while (wanted := head.base) is not None:
        limits.require_at_most(len(links) + 1, limits.MAX_CHAIN, "deltas or more", "The chain")
        url, below, found = "", None, None
        if not (given and (wanted.id is None or (given_head and given_head.id == wanted.id))):
            try:
                below = bases.open(url := base_url_of(folder.url, wanted.path))
                found = _head_if_delta(below)
            except ReshardError:
                if given is None:
                    raise
        if given and not (found and found.id == wanted.id):
            url, below, found, given = given.url, given, given_head, None
        links.append(_Link(folder, head, url))
        if found is None or below is None:
            break
        if wanted.id not in (None, found.id):
            raise BaseError(
                f"{url} is not the base that {folder.url} was written on: it holds another step. "
                "Restore that base, or name it with --base."
            )
        if url in seen:
            raise BaseError(f"The bases of {links[0].folder.url} lead in a circle, through {url}.")
        folder, head, seen = below, found, seen | {url}
    else:
        links.append(_Link(folder, head, None))
    # A whole checkpoint that --base names may be any of the steps, and not only the first.
    return links, given is None and (given_head is not None or len(links) == 1)


def _head_if_delta(folder: Folder) -> Head | None:
    return read_head(folder.files[HEAD]) if is_delta(folder) else None


def read_base(url: str, delta_url: str, bases: Bases, *, optimizer: bool = True) -> Checkpoint:
    try:
        return bases.read(url, optimizer=optimizer)
    except StorageError:
        raise
    except ReshardError as error:
        raise BaseError(
            f"The base of {delta_url} cannot be read. {error} If the base has moved, name its new "
            "place with --base."
        ) from None


def _links_above(url: str, links: list[_Link], indexes: list[Index], bases: Bases) -> int:
    """Return how many of the deltas come after the step at a URL.

    A step is known by a block that changed in it. If this errs, the hashes of the blocks say so.
    """
    given = read_base(url, links[0].folder.url, bases)
    tensors = keyed_items(given)
    for count, index in enumerate(indexes[1:], 1):
        contents, step = index.contents, index.contents.step
        for name, number in step.tensors.items():
            first, array = index.firsts[number], contents.arrays[number]
            changed = np.flatnonzero(index.rows["kind"][first : index.firsts[number + 1]])
            old = tensors.get(name)
            old = old and fitted(old, array.shape, old.dtype)
            if len(changed) and old and old.dtype.name == array.dtype and old.ndim > 1:
                each = contents.block // old.dtype.size
                start = int(changed[0]) * each
                bits = np.empty(min(each, old.size - start), BITS[old.dtype.size])
                BaseTensor.of(old, given.sources).read(start, bits, BlockCache(0))
                if blocks.hash_of(bits) == index.rows["hash"][first + changed[0]]:
                    return count
                break
    if links[-1].base_url != url:
        raise BaseError(
            f"--base names {url}, which is no step of the chain of {links[0].folder.url}. "
            "That chain is whole, so drop --base."
        )
    return len(links)


@dataclass(frozen=True, slots=True)
class _Whole:
    """A base as an ordinary checkpoint."""

    checkpoint: Checkpoint
    tensors: dict[str, Tensor]
    side_files: dict[str, StoredFile]
    files: list[StoredFile]
    urls: tuple[str, ...]

    @staticmethod
    def of(url: str, checkpoint: Checkpoint) -> "_Whole":
        urls = (url, *checkpoint.bases)
        files = stored_files(checkpoint.sources)
        return _Whole(
            checkpoint, keyed_items(checkpoint), stored_side_files(checkpoint), files, urls
        )

    @property
    def is_predicted(self) -> bool:
        return self.checkpoint.predictions is not None

    def tensor(self, key: str, shape: Shape, dtype: DType) -> BaseTensor | None:
        old = self.tensors.get(key)
        old = old and fitted(old, shape, dtype)
        return BaseTensor.of(old, self.checkpoint.sources) if old else None


class _Level:
    """A delta with all that lies beneath it. An array whose base is lacking is an error instead."""

    def __init__(
        self,
        link: _Link,
        index: Index,
        below: "_Whole | _Level | None",
        bases: Bases,
        config: dict[str, Any] | None,
    ) -> None:
        self._link, self._index, self._contents = link, index, index.contents
        folder, step = link.folder, index.contents.step
        self._numbers: dict[str, int] = keyed(step.tensors, step.opaque, step.trainer_files)
        self.urls: tuple[str, ...] = (folder.url, *(below.urls if below else ()))
        self.is_predicted: bool = below is not None and below.is_predicted
        own = [folder.files[HEAD], folder.files[INDEX], *index.objects]
        self.files: list[StoredFile] = [*own, *(below.files if below else ())]
        theirs = below.side_files if below else {}
        self.side_files: dict[str, StoredFile] = {
            name: theirs[name] for name in self._contents.inherited if name in theirs
        } | folder.files
        self._arrays = self._made(below and self._viewed(below, bases, config))

    def _viewed(
        self, below: "_Whole | _Level", bases: Bases, config: dict[str, Any] | None
    ) -> "_Whole | _Level":
        """Return the base under the names that the delta has for it.

        That is by the recorded view, unless the base has since been put in another format.
        """
        assert self._link.head.base is not None
        recorded, step = self._link.head.base.view, self._contents.step
        if recorded is not None and recorded not in VIEWS:
            raise UnsupportedError(
                f"{self._link.folder.url} sees its base as {recorded[:40]!r}, which this "
                "ray-reshard does not know. Upgrade ray-reshard."
            )
        keys = {self._contents.arrays[number].base for number in step.tensors.values()} - {None}
        if recorded is None and (
            isinstance(below, _Level) or not keys or _has_weights(below, keys)
        ):
            return below
        stored = (
            below.checkpoint(ReadOptions(optimizer=True))
            if isinstance(below, _Level)
            else below.checkpoint
        )
        for view in dict.fromkeys([recorded, None, *VIEWS]):
            seen = bases.seen_as(stored, VIEWS[view], config) if view else stored
            if seen and _has_weights(whole := _Whole.of(below.urls[0], seen), keys):
                return whole
        return below

    def _made(self, below: "_Whole | _Level | None") -> list[DeltaTensor | BaseError | None]:
        index, rows, url = self._index, self._index.rows, self._link.folder.url
        firsts, block = index.firsts, self._contents.block
        counts = np.diff(firsts)
        lowest = np.append(index.object, 0)[firsts[:-1]]
        columns = [rows["kind"], index.object - np.repeat(lowest, counts), index.offset]
        columns += [rows[name] for name in ("length", "plain", "hash", "record_hash")]
        table = np.stack(columns, axis=1, dtype=np.int64)
        highest = np.append(index.object, 0)[np.array(firsts[1:], np.int64) - 1]
        places = zip(pairwise(firsts), lowest.tolist(), highest.tolist(), strict=True)
        is_remote, base_url = self._link.folder.store.remote, self._link.base_url or ""
        arrays: list[DeltaTensor | BaseError | None] = []
        names = {number: name for name, number in reversed(self._numbers.items())}
        for number, ((first, stop), low, high) in enumerate(places):
            array = self._contents.arrays[number]
            if first == stop:
                arrays.append(None)
                continue
            dtype, name = BY_NAME[array.dtype], names.get(number, "")
            own = Changes(url, base_url, index.objects[low : high + 1], table[first:stop])
            made = DeltaTensor(
                name,
                url,
                math.prod(array.shape) * dtype.size,
                self._link.head.index,
                is_remote,
                block,
                dtype,
                (own,),
                self.is_predicted,
            )
            if array.base is None:
                arrays.append(made)
            elif isinstance(below, _Level) and (same := below.alike(array.base, array.shape, made)):
                arrays.append(made.after(same))
            elif old := below and below.tensor(array.base, array.shape, dtype):
                arrays.append(made.upon(old))
            elif isinstance(below, _Level) and (fault := below.fault_of(array.base)):
                arrays.append(fault)
            else:
                arrays.append(
                    BaseError(
                        f"{base_url} is not the base that {url} was written on: it has no tensor "
                        f"{array.base!r} that fits {dtype} {list(array.shape)}. Restore that base, "
                        "or name it with --base."
                    )
                )
        return arrays

    def alike(self, key: str, shape: Shape, later: DeltaTensor) -> DeltaTensor | None:
        """Return the array of this key, if a later one can simply add its changes to the chain."""
        if (number := self._numbers.get(key)) is None:
            return None
        array = self._arrays[number]
        if not isinstance(array, DeltaTensor) or self._contents.arrays[number].shape != shape:
            return None
        return array if (array.dtype, array.block) == (later.dtype, later.block) else None

    def fault_of(self, key: str) -> BaseError | None:
        """Return why this level lacks the array, if the cause lies in a base below it."""
        array = self._arrays[self._numbers[key]] if key in self._numbers else None
        return array if isinstance(array, BaseError) else None

    def tensor(self, key: str, shape: Shape, dtype: DType) -> BaseTensor | None:
        if (number := self._numbers.get(key)) is None:
            return None
        array = self._arrays[number]
        if not isinstance(array, DeltaTensor) or nesting_of([array]) >= MOST_NESTING:
            return None
        old = fitted(
            Tensor.stored(0, 0, self._contents.arrays[number].shape, array.dtype), shape, dtype
        )
        return BaseTensor.of(old, [array]) if old else None

    def checkpoint(self, options: ReadOptions) -> Checkpoint:
        folder, head = self._link.folder, self._link.head
        step = _as_read(self._contents, with_optimizer=options.optimizer)
        sources, made = list[Source](self.files), dict[int, Tensor]()

        def tensor_of(number: int) -> Tensor:
            if number not in made:
                record, array = self._contents.arrays[number], self._arrays[number]
                if isinstance(array, BaseError):
                    raise array
                sources.extend([array] if array else [])
                made[number] = Tensor.stored(
                    len(sources) - 1, 0, record.shape, BY_NAME[record.dtype]
                )
            return made[number]

        def bytes_of(numbers: Mapping[str, int]) -> dict[str, Tensor]:
            items = {name: tensor_of(number) for name, number in numbers.items()}
            if any((item.ndim, item.dtype.name) != (1, "uint8") for item in items.values()):
                raise ValueError("an item that is no tensor is not a row of bytes")
            return items

        try:
            tensors = {name: replace(tensor_of(number)) for name, number in step.tensors.items()}
            for name, fusion in step.fusions.items():
                if name not in tensors or not fusion.fits(tensors[name].shape):
                    raise ValueError(f"the sections of tensor {name!r} do not fit it")
                tensors[name] = replace(tensors[name], fusion=fusion)
            if not all(map(is_inside, step.trainer_files)):
                raise ValueError("it names a file that is not inside the checkpoint")
            training = Training(step.unread, files=bytes_of(step.trainer_files))
            checkpoint = Checkpoint(
                step.format,
                folder.url,
                sources,
                tensors,
                values={name: from_json(value) for name, value in step.values.items()},
                opaque=bytes_of(step.opaque),
                skipped=step.skipped,
                paths=step.paths,
                naming=step.naming,
                mesh=None if step.mesh is None else Mesh.of(step.mesh),
                training=replace(training, common=step.common and _common(step.common, folder)),
                chain=Chain("delta", self.urls[1:], head.id, head.depth),
            )
        except (ValueError, TypeError, RecursionError) as error:
            raise DamagedCheckpointError(
                f"{folder.url}/{INDEX} is damaged: {error}. Copy the delta again."
            ) from None
        if checkpoint.mesh:
            limits.require_at_most(checkpoint.mesh.size, limits.MAX_RANKS, "ranks", folder.url)
        self._require_inherited()
        return with_side_files(checkpoint, replace(folder, files=self.side_files), options)

    def _require_inherited(self) -> None:
        folder = self._link.folder
        for name, expected in self._contents.inherited.items():
            file = self.side_files.get(name)
            if name not in folder.files and (file is None or hash_of_file(file) != expected):
                raise BaseError(
                    f"{folder.url} takes {name!r} from its base, where that file "
                    f"{f'({file.url}) has changed' if file else 'is missing'}. Restore it there, "
                    "or put the file that you want into the delta's own folder."
                )


def _has_weights(base: _Whole, keys: set[str | None]) -> bool:
    """A trainer may have removed the optimizer's files, and the weights can do without those."""
    weights = {key for key in keys if key and not is_optimizers(key)} or keys
    return weights <= base.tensors.keys()


def _as_read(contents: Contents, *, with_optimizer: bool) -> Step:
    """Some trainers keep the optimizer in files of its own, which are read only to train."""
    step, light = contents.step, contents.without_optimizer
    if with_optimizer or light is None:
        return step
    hidden = set(light.hidden)

    def shown(items: dict[str, Any]) -> dict[str, Any]:
        return {name: item for name, item in items.items() if name not in hidden}

    return msgspec.structs.replace(
        step,
        tensors=shown(step.tensors),
        values=shown(step.values),
        paths=shown(step.paths),
        fusions=shown(step.fusions),
        skipped=light.skipped,
        unread=light.unread,
    )


@dataclass(frozen=True, slots=True)
class _HeldFile(StoredFile):
    """Bytes of the index, for a reader that takes a file."""

    data: bytes = field(repr=False)

    def read(self, offset: int, length: int) -> bytes:
        return self.data[offset : offset + max(0, length)]


def _common(data: bytes, folder: Folder) -> dict[Any, Any]:
    """Return the trainer's own pickled state, with inert objects."""
    from ray_reshard.containers.torch.saved import Saved
    from ray_reshard.containers.torch.saving import detached

    file = _HeldFile(folder.store, f"{folder.url}/{INDEX}", len(data), "", data)
    if type(state := detached(Saved.open(file))) is not dict:
        raise ValueError("the trainer's state is no dict")
    return state
