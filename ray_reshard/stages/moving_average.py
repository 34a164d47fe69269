"""Deciding what becomes of a run's moving average: it is published, carried along or left out.

The pipeline calls `before_selection`, and then has the optimizer's stage call `selected`.
"""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import msgspec

from ray_reshard.containers.merge import joining
from ray_reshard.core.checkpoint import CONFIG, Checkpoint
from ray_reshard.core.errors import UnsupportedError, some_names
from ray_reshard.core.optimizer import average_prefix
from ray_reshard.core.patterns import FirstMatch
from ray_reshard.core.wrappers import is_training_state
from ray_reshard.frameworks.framework import Request
from ray_reshard.model.family import family_of
from ray_reshard.ops import moving_average as averages
from ray_reshard.ops.changes import select, without
from ray_reshard.options import Options
from ray_reshard.sharding.rules import RuleLayout
from ray_reshard.stages import editing
from ray_reshard.stages.importing import naming_of
from ray_reshard.stages.reading import read
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.store import stored_files
from ray_reshard.storage.urls import locate

log = logging.getLogger(__name__)

_IN_THE_FOLDER = re.compile(r"(model[_.])?ema(_model)?(\.(safetensors|pth?|bin|ckpt)|/)")


def with_average_beside(source: Checkpoint, options: Options) -> Checkpoint:
    """For --ema, add an average that the trainer saved as a checkpoint of its own."""
    if averages.tensors_of(source) or averages.swapped_prefix(source):
        return source
    if (url := next(_beside(source, options), None)) is None:
        return source
    log.info("Reading the moving average from %s.", url)
    other = read(url, Options(source_storage=options.source_storage), None, predict=False)
    other = joining(source, other)
    own = {f"ema.{name}": t for name, t in other.tensors.items() if not is_training_state(name)}
    return replace(
        source,
        tensors=source.tensors | {n: t for n, t in own.items() if ".callbacks." not in n},
        comparisons=source.comparisons + other.comparisons,
        skipped={n: why for n, why in source.skipped.items() if not _IN_THE_FOLDER.fullmatch(n)},
    )


def _beside(source: Checkpoint, options: Options) -> Iterator[str]:
    """Yield a file in the source's folder, NeMo's `-EMA` twin, and diffusers' `_ema` folder."""
    if not stored_files(source.sources):
        return  # A dict has nothing beside it.
    store, url = locate(source.url, options.source_storage)
    around, name = Folder(store, url, {}, []).above(url)
    twin = re.sub(r"(\.ckpt)?$", r"-EMA\1", name, count=1)
    if twin in around.files or twin in around.folders:
        yield f"{around.url}/{twin}"
    if name in around.files:
        url = around.url
        around, name = around.above(url)
    for inner in filter(_IN_THE_FOLDER.fullmatch, source.skipped):
        yield f"{url}/{inner.rstrip('/')}"
    if f"{name}_ema" in around.folders:
        config = around.subfolder(f"{name}_ema").files.get(CONFIG)
        if config and b'"optimization_step"' in config.read(0, min(config.size, 1 << 20)):
            yield f"{around.url}/{name}_ema"


def before_selection(source: Checkpoint, request: Request) -> Checkpoint:
    """With --ema, put the average in the weights' place, so that patterns on their names apply."""
    options = request.options
    is_excluded = _matcher(options.exclude)
    if not options.ema:
        # NeMo keeps its average inside the optimizer's state, and it is not to go with that.
        is_kept = options.drop_optimizer and request.writer.trains
        if is_kept and not all(map(is_excluded, averages.tensors_of(source))):
            return averages.named_after_weights(source, in_optimizer=True)
        return source
    source, is_included = averages.unswapped(source), _matcher(options.include or "*")
    seen = without(source, set(filter(is_excluded, source.tensors)))
    if averages.alone_as_weights(seen):
        return source
    named = set(averages.averages_in(seen))
    seen = averages.named_after_weights(seen)
    live = averages.live_weights(seen)
    if any(map(is_included, live)) and len(_wrappers(live)) > 1:
        meant = _wrappers(filter(is_included, live))
        fewer = without(seen, {name for name in live if _wrappers([name]) - meant})
        seen = fewer if averages.averages_in(fewer) else seen
    glob = _chosen(seen, is_included)
    # A list and torchtitan's state have only the parameters that are trained.
    is_whole = glob in named and glob.endswith("*")
    return averages.in_place_of_weights(
        source, seen, glob, is_whole=is_whole, is_excluded=is_excluded
    )


def _listed(globs: str | list[str]) -> list[str]:
    return [globs] if isinstance(globs, str) else globs


def _matcher(globs: str | list[str]) -> Callable[[str], bool]:
    first = FirstMatch(_listed(globs))
    return lambda name: first(name) is not None


def _wrappers(names: Iterable[str]) -> set[str]:
    return {name.partition(".")[0] for name in names}


def _chosen(source: Checkpoint, is_included: Callable[[str], bool]) -> str:
    """Return the glob of the one average that is meant."""
    found = averages.averages_in(source)
    globs = [glob for glob in found if any(map(is_included, found[glob]))] or list(found)
    if len(globs) > 1:
        raise UnsupportedError(
            f"{source.url} has {len(globs)} moving averages, {some_names(globs)}, and --ema takes "
            f"one. Leave out the others, for example with --exclude '{globs[-1]}'."
        )
    if globs:
        return globs[0]
    hint = "Drop --ema to take the weights that it has."
    if prefix := next(filter(None, map(average_prefix, source.tensors)), None):
        hint = f"Its '{prefix}*' is no copy of weights that lie beside it. {hint}"
    elif name := next((name for name in source.skipped if average_prefix(f"{name}.")), None):
        hint = f"{name!r} is not read, as {source.skipped[name]}. {hint}"
    raise UnsupportedError(
        f"--ema finds no moving average among the tensors of {source.url}. {hint}"
    )


def selected(checkpoint: Checkpoint, request: Request) -> Checkpoint:
    """Apply the user's patterns, settle what becomes of the averages, and make the first edits."""
    options = request.options
    own = set(averages.tensors_of(checkpoint))
    if not (own or options.ema or averages.swapped_prefix(checkpoint)):
        return editing.selected(checkpoint, request)
    include, exclude = _listed(options.include), _listed(options.exclude)
    if options.ema and not any(map(_matcher(include), averages.live_weights(checkpoint))):
        include = []  # It only chose among the averages.
    picked = replace(select(checkpoint, include, exclude), absent={})
    live = set(averages.live_weights(checkpoint)) & picked.tensors.keys()
    is_alone = not (own and any(picked.tensors[name].size > 1 for name in live))
    if options.ema and not is_alone:
        picked = averages.without_averages(picked, own)
    elif options.ema or (is_alone and request.takes_model and picked.parameters.averages):
        picked = averages.alone_as_weights(picked) or picked
    elif averages.swapped_prefix(picked) or (not is_alone and own & picked.tensors.keys()):
        picked = _carried_or_left(picked, own, request)
    rest = msgspec.structs.replace(options, include=[], exclude=[])
    return editing.selected(picked, replace(request, options=rest))


def _carried_or_left(checkpoint: Checkpoint, own: set[str], request: Request) -> Checkpoint:
    """Leave out the averages where the target holds one model, and else ready them to follow."""
    options, writer = request.options, request.writer
    are_new = bool(options.adapter or options.merge_lora or options.quantize)
    is_one_model = are_new or writer.takes_adapter or (writer.takes_model and not writer.trains)
    if not (is_one_model or _changes_weights(request)):
        return checkpoint
    if live := averages.swapped_prefix(checkpoint):
        checkpoint = averages.unswapped(checkpoint)
        own, globs = set(averages.tensors_of(checkpoint)), ["state_dict.*"]
        choice = f"--include '{live}*'"
    else:
        globs = _globs_for(checkpoint, own)
        choice = " ".join(f"--exclude '{glob}'" for glob in globs)
    if writer.trains and (are_new or not writer.keeps_averages):
        cause = "it is not that of the new weights" if are_new else "that trainer keeps none"
        raise UnsupportedError(
            f"--to {writer.name} would lose the moving average {globs[0]!r} of {checkpoint.url}: "
            f"{cause}. To go on without it, add {choice}. To start a new run from it, add --ema "
            "--drop-optimizer."
        )
    if is_one_model:
        log.info(
            "Left out the moving average %s. --ema takes it in place of the live weights.",
            some_names(globs),
        )
        return averages.without_averages(checkpoint, own)
    if (named := averages.named_after_weights(checkpoint)).tensors is not checkpoint.tensors:
        log.info("The tensors of the moving average %r get their weights' names.", globs[0])
    family = request.family or family_of(named.config)
    is_unwrapped = request.takes_model and not naming_of(named, family)
    return averages.with_whole_names(named) if is_unwrapped else named


def _globs_for(checkpoint: Checkpoint, names: set[str]) -> list[str]:
    """Return few patterns that select these tensors and no others, those of matrices first."""
    tensors = checkpoint.tensors
    live = [name for name in tensors if name not in names]
    globs: list[str] = []
    for name in sorted(names & tensors.keys(), key=lambda name: (tensors[name].size == 1, name)):
        if not name.startswith(tuple(glob.removesuffix("*") for glob in globs)):
            starts = (name[: dot.end()] for dot in re.finditer(r"\.", name))
            free = (start for start in starts if not any(n.startswith(start) for n in live))
            globs.append(next((f"{start}*" for start in free), name))
    return globs


def _changes_weights(request: Request) -> bool:
    """Whether weights may be fused, split or cut by their meaning, which an average must follow."""
    options, layout = request.options, request.layout
    has_transforms = isinstance(layout, RuleLayout) and bool(layout.spec.transforms)
    by_model = request.takes_model or request.cuts_model or options.keep_vocab
    is_edited = has_transforms or bool(request.transforms[0]) or options.fuse is not None
    return by_model or request.writer.always_live or is_edited
