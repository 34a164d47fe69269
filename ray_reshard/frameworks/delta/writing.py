"""Writing a delta: pairing a step's tensors with those of its base, and making the index."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import msgspec
import numpy as np
import xxhash

from ray_reshard.containers.merge import joined_with
from ray_reshard.core import limits
from ray_reshard.core.arrays import Array
from ray_reshard.core.checkpoint import CONFIG, Checkpoint
from ray_reshard.core.computed import sources_of
from ray_reshard.core.encoding import Encoded, Encoding, Finished, Pair
from ray_reshard.core.errors import BaseError, some_names
from ray_reshard.core.optimizer import is_optimizers
from ray_reshard.core.shard import FileImage
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.units import KIB
from ray_reshard.frameworks.delta import HEAD, INDEX, blocks, index
from ray_reshard.frameworks.delta.blocks import Kind
from ray_reshard.frameworks.delta.index import (
    ArrayRecord,
    BaseRecord,
    Contents,
    Head,
    Step,
    WithoutOptimizer,
)
from ray_reshard.frameworks.delta.reading import VIEWS, hash_of_file, keyed_items, stored_side_files
from ray_reshard.frameworks.delta.rebuilding import MOST_NESTING, fitted, nesting_of
from ray_reshard.frameworks.framework import EncodingRequest
from ray_reshard.frameworks.native.manifest import to_json
from ray_reshard.frameworks.registry import NAMINGS

# Models that differ in one of these are different models, whatever their tensors are called.
_DEFINING_KEYS = ("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads")
_ENOUGH = 0.95
"""With counterparts for this share of the weights, no other view of the base is tried."""
# A side file that is small beside the tensors is copied, so that editing the base's does no harm.
_ALWAYS_COPIED, _COPIED_SHARE = 4 * KIB, 1 / 20_000
_MOST_WRAPPERS = 4


class DeltaEncoding(Encoding):
    """One step as the changes since its base, or whole if it has none."""

    def __init__(self, request: EncodingRequest) -> None:
        step, self._base, self._depth = _main_model(request), None, 0
        self.encoder, self.notes, self.block = blocks.encode, 4, blocks.BLOCK
        self.names, self.kept, self.checkpoint = [INDEX, HEAD], {}, step
        self.bases = (request.base_url, *request.base.bases) if request.base else ()
        items, matches, inherited = keyed_items(step), dict[str, tuple[str, Tensor]](), {}
        if (stored := request.base) is not None:
            view, seen = _best_view(step, stored, request)
            self.checkpoint, olds = joined_with(step, seen, keyed_items(seen))
            matches = _counterparts(items, olds, self.checkpoint)
            inherited, chain = _inherited(step, stored), stored.chain
            self._depth = 1 + (chain.depth if chain else 0)
            limits.require_at_most(self._depth, limits.MAX_CHAIN, "deltas", "The new chain")
            path = index.path_to_base(request.target_url, request.base_url)
            self._base = BaseRecord(path=path, id=chain.id if chain else None, view=view)
        self.images = [image for image in request.images if image.name not in inherited]
        # Tied tensors are stored once.
        arrays: dict[object, int] = {}
        self.pairs, self._keys, numbers = [], list[str | None](), {}
        for name, tensor in items.items():
            same = (tensor.shape, tensor.dtype.code, tensor.pieces.table.tobytes())
            numbers[name] = arrays.setdefault(same, len(arrays))
            if numbers[name] == len(self.pairs):
                key, old = matches.get(name, (None, None))
                self.pairs.append(Pair(name, tensor, old))
                self._keys.append(key)
        self._contents = Contents(
            block=self.block,
            objects=[],
            arrays=[],
            step=_described(step, numbers),
            without_optimizer=_without_optimizer(request),
            inherited=inherited,
        )
        stated = msgspec.json.encode(
            [index.VERSION, self._contents, self._keys, self._base, self._depth]
        )
        self.identity = xxhash.xxh3_128_hexdigest(stated)

    def object_name(self, number: int) -> str:
        return index.object_name(number)

    def finish(self, encoded: Encoded) -> Finished:
        rows = np.empty(len(encoded.length), index.ROW)
        rows["kind"], rows["plain"], rows["hash"], rows["record_hash"] = encoded.notes.T
        rows["length"] = encoded.length
        needs_base = set(encoded.pair[rows["kind"] < Kind.PLANES].tolist())
        arrays = [
            ArrayRecord(
                dtype=new.dtype.name, shape=new.shape, base=key if n in needs_base else None
            )
            for n, ((_, new, _), key) in enumerate(zip(self.pairs, self._keys, strict=True))
        ]
        objects = np.bincount(encoded.object).tolist()
        contents = msgspec.structs.replace(self._contents, objects=objects, arrays=arrays)
        data = index.encode_index(contents, rows)
        head = Head(
            format=index.FORMAT,
            version=index.VERSION,
            id=_id_of(contents, encoded, rows["hash"]),
            index=xxhash.xxh3_128_hexdigest(data),
            depth=self._depth,
            base=self._base,
        )
        text = json.dumps(msgspec.to_builtins(head), indent=2).encode() + b"\n"
        images = [FileImage(INDEX, [data]), FileImage(HEAD, [text], marker=True)]
        return Finished(images, xxhash.xxh3_128_hexdigest(text))


def _main_model(request: EncodingRequest) -> Checkpoint:
    """Sub-modules are written whole in their own folders, where a reader finds them again."""
    step, inside = request.checkpoint, tuple(f"{path}/" for path in request.source.components)
    return replace(
        step, tensors={n: t for n, t in step.tensors.items() if not n.startswith(inside)}
    )


def _id_of(contents: Contents, encoded: Encoded, hashes: Array) -> str:
    """Hash the tensors in the order of their names, so that the source's layout does not matter."""
    edges = np.searchsorted(encoded.pair, np.arange(len(contents.arrays) + 1)).tolist()
    digest, hashes = xxhash.xxh3_128(), np.ascontiguousarray(hashes)
    for name, number in sorted(contents.step.tensors.items()):
        array = contents.arrays[number]
        digest.update(msgspec.json.encode([name, array.dtype, array.shape]))
        digest.update(hashes[edges[number] : edges[number + 1]].tobytes())
    return digest.hexdigest()


def _described(step: Checkpoint, numbers: Mapping[str, int]) -> Step:
    common = None
    if step.training.common is not None:
        from ray_reshard.containers.torch.saving import resaved

        common = resaved(step.training.common)
    return Step(
        format=step.format,
        tensors={name: numbers[name] for name in step.tensors},
        opaque={name: numbers[f"opaque:{name}"] for name in step.opaque},
        trainer_files={name: numbers[f"file:{name}"] for name in step.training.files},
        fusions={name: tensor.fusion for name, tensor in step.tensors.items() if tensor.fusion},
        values={name: to_json(value) for name, value in step.values.items()},
        paths=step.paths,
        skipped=_printable(step.skipped, step.url),
        naming=step.naming,
        mesh=step.mesh.axes if step.mesh else None,
        unread=step.training.unread and _printable({"": step.training.unread}, step.url)[""],
        common=common,
    )


def _printable(reasons: Mapping[str, str], url: str) -> dict[str, str]:
    """Return names and reasons as text that tells nothing of where the step was read."""

    def plain(text: str) -> str:
        text = re.sub(r"\w+://\S*@", "", text.replace(f"{url}/", "").replace(url, "the step"))
        return text.encode(errors="backslashreplace").decode()

    return {plain(name): plain(why) for name, why in reasons.items()}


def _without_optimizer(request: EncodingRequest) -> WithoutOptimizer | None:
    """Note what the source's reader takes only for a target that trains.

    That can only be an optimizer which shares no file with the weights.
    """
    source = request.source
    states = source.parameters.of_optimizer
    weights = sources_of(
        t for name, t in source.tensors.items() if name not in states and not is_optimizers(name)
    )
    if not states or not set(weights).isdisjoint(sources_of(source.tensors[n] for n in states)):
        return None
    light = request.source_without_optimizer()
    hidden = [
        n
        for n in (*source.tensors, *source.values)
        if n not in light.tensors and n not in light.values
    ]
    if not hidden:
        return None
    skipped = _printable(light.skipped, light.url)
    return WithoutOptimizer(hidden=hidden, skipped=skipped, unread=light.training.unread)


def _inherited(step: Checkpoint, base: Checkpoint) -> dict[str, str]:
    """Return the hashes of the large side files that the base has too, such as a tokenizer."""
    small = max(_ALWAYS_COPIED, _COPIED_SHARE * sum(t.nbytes for t in step.tensors.values()))
    ours, theirs = stored_side_files(step), stored_side_files(base)
    alike = [n for n, file in ours.items() if n in theirs and file.size == theirs[n].size > small]
    hashes = {name: hash_of_file(ours[name]) for name in alike if name != CONFIG}
    return {name: found for name, found in hashes.items() if found == hash_of_file(theirs[name])}


def _counterparts(
    news: Mapping[str, Tensor], olds: Mapping[str, Tensor], checkpoint: Checkpoint
) -> dict[str, tuple[str, Tensor]]:
    """Return the key and the tensor of the base that each of the step's is compared with."""
    found = {}
    for name, key in _matched(news, olds).items():
        old = fitted(olds[key], news[name].shape, news[name].dtype)
        if old and nesting_of(checkpoint.sources[n] for n in sources_of([old])) < MOST_NESTING:
            found[name] = key, old
    return found


def _matched(news: Mapping[str, Tensor], olds: Mapping[str, Tensor]) -> dict[str, str]:
    """Match equal names, and then those that differ by a wrapper such as `model.`.

    A wrong match would only make the delta larger.
    """
    matched = {name: name for name in news if name in olds}
    unused = [key for key in olds if key not in matched]
    if len(matched) == len(news) or not unused:
        return matched
    by_ending: defaultdict[str, list[str]] = defaultdict(list)
    for key in unused:
        for ending in _endings(key):
            by_ending[ending].append(key)
    for name in (name for name in news if name not in olds):
        keys = next((by_ending[end] for end in _endings(name) if end in by_ending), [])
        if len(keys) == 1 and (name.endswith(keys[0]) or keys[0].endswith(name)):
            matched[name] = keys[0]
    return matched


def _endings(name: str) -> list[str]:
    return [name.split(".", n)[-1] for n in range(min(_MOST_WRAPPERS, name.count(".")) + 1)]


def _best_view(
    step: Checkpoint, base: Checkpoint, request: EncodingRequest
) -> tuple[str | None, Checkpoint]:
    """Return the view in which the base has most of the step's weights. Refuse another model."""
    require_same_config(step, base)
    states = step.parameters.of_optimizer
    weights = {n: t for n, t in step.tensors.items() if n not in states and not is_optimizers(n)}
    weights = weights or step.tensors
    total = sum(tensor.size for tensor in weights.values()) or 1
    best: tuple[float, str | None, Checkpoint, set[str]] = (-1, None, base, set())
    for view in (None, *VIEWS):
        if view and "to" in VIEWS[view] and view != "hf" and not view.startswith(_naming(step)):
            continue
        seen = request.bases.seen_as(base, VIEWS[view], step.config) if view else base
        olds = seen.tensors if seen else {}
        found = {n for n, key in _matched(weights, olds).items() if _is_like(weights[n], olds[key])}
        share = sum(weights[name].size for name in found) / total
        if seen and share > best[0]:
            best = share, view, seen, found
        if share >= _ENOUGH:
            break
    share, view, seen, found = best
    if share < 0.5 and len(found) < len(weights) / 2:
        lacking = some_names([name for name in weights if name not in found], 3)
        raise BaseError(
            f"{step.url} and its base {base.url} are not steps of one model: the base has no "
            f"tensor with the name and shape of {lacking}. "
            "Name an earlier step of the same run with --base."
        )
    return view, seen


def _naming(step: Checkpoint) -> str:
    """Return the trainer whose names the step has, or else a word that is no trainer's."""
    marked = (n.name for n in NAMINGS.values() if any(map(re.compile(n.marks).match, step.tensors)))
    return step.naming or next(marked, "none")


def _is_like(new: Tensor, old: Tensor) -> bool:
    return new.shape == old.shape or (new.ndim > 1 and new.shape[1:] == old.shape[1:])


def require_same_config(step: Checkpoint, base: Checkpoint) -> None:
    ours, theirs = step.config or {}, base.config or {}
    for key in _DEFINING_KEYS:
        if key in ours and key in theirs and ours[key] != theirs[key]:
            raise BaseError(
                f"{step.url} and its base {base.url} are not steps of one model: their {key} is "
                f"{ours[key]!r} and {theirs[key]!r}. Name a step of the same run with --base."
            )
