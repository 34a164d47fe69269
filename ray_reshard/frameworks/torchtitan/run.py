"""Writing a run as torchtitan's checkpointer saves it."""

from dataclasses import replace
from functools import partial

from ray_reshard.core import remap
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import UnsupportedError
from ray_reshard.core.tensor import Tensor
from ray_reshard.frameworks.pytorch.optimizer import as_state_dict
from ray_reshard.ops.changes import renamed, without
from ray_reshard.ops.moving_average import averages_in, decay_of
from ray_reshard.ops.resuming import Moments, TrainingState, groups_in_words

_OWN = "train_state.ntokens_seen"
_USUAL_DECAY = 0.999
_QUERY = "qkv_linear.wq.weight"


def with_run(checkpoint: Checkpoint, release: int, kv_heads: int) -> Checkpoint:
    """Return a checkpoint to resume from, or with no optimizer state one to start from."""
    is_own = _OWN in checkpoint.paths
    rearranged = partial(_with_qkv_fused, kv_heads=kv_heads) if release == 3 else dict
    framework, algorithms = (
        "pytorch" if is_own else "torchtitan",
        ["Adam"] + ["Muon"] * (release > 2),
    )
    state = TrainingState.of(checkpoint, framework, algorithms, rearranged)
    if not state.moments:
        checkpoint = state.checkpoint
        left = dict.fromkeys([*checkpoint.values, *checkpoint.opaque], "they are not model weights")
        checkpoint = _with_own_averages(replace(checkpoint, paths={}))
        return replace(checkpoint, values={}, opaque={}, skipped=checkpoint.skipped | left)
    checkpoint = _with_own_averages(as_state_dict(state, flattened=True))
    step = state.run.iteration or 0
    checkpoint = checkpoint.differing(*_differences(state, is_own=is_own))
    advice = f"torchtitan resumes from it as step-{step} of its checkpoint folder"
    if is_own:
        return checkpoint.advising(f"{advice}.")
    counts = {
        "train_state.step": step,
        _OWN: checkpoint.values.get(_OWN, 0),
        "lr_scheduler.last_epoch": step,
    }
    paths = checkpoint.paths | {name: tuple(name.split(".")) for name in counts}
    excluded = "dataloader" if release > 2 else "dataloader,lr_scheduler"
    checkpoint = replace(checkpoint, values=checkpoint.values | counts, paths=paths)
    return checkpoint.advising(
        f"Its data loader starts anew. {advice}, with --checkpoint.exclude_from_loading {excluded}"
    )


def _differences(state: TrainingState, *, is_own: bool) -> list[str]:
    """Its loader gives each of its groups the settings of that group's first parameter."""
    groups = [group for group in state.run.groups if group.members]
    if is_own or len({group.signature for group in groups}) < 2:
        return []
    has_muon = any(group.algorithm == "Muon" for group in groups)
    return [
        "torchtitan gives all parameters of one of its groups the same settings, and by default "
        f"has only one group, so give it this run's.{groups_in_words(groups, ordered=False)}"
        + " Its Muon is DistMuon, whose compute layouts must keep each matrix whole."
        * has_muon
    ]


def _with_own_averages(checkpoint: Checkpoint) -> Checkpoint:
    """Name the moving averages as torchtitan does, which tells them apart by their decay."""
    names: dict[str, str] = {}
    keys: dict[str, str] = {}
    for glob, average in averages_in(checkpoint).items():
        first = next(iter(average.values()))
        key = first.after or _key_for(decay := decay_of(checkpoint, first.before) or _USUAL_DECAY)
        if keys.setdefault(key, glob) != glob:
            raise UnsupportedError(
                f"torchtitan tells moving averages apart by their decay, and {checkpoint.url} "
                f"records no different ones for {keys[key]!r} and {glob!r}. Leave one out with "
                "--exclude."
            )
        names |= {name: f"ema.state.{state.owner}{key}" for name, state in average.items()}
        if not first.after:
            checkpoint = checkpoint.differing(
                f"torchtitan goes on with the moving average if optim.ema.decays is [{decay}], "
                "and with no warm-up. For another decay, convert the result with --to dcp "
                f"--rename '*{key}=*.ema_params.decay_0p9999', for example."
            )
    others = [name for name in checkpoint.parameters.averages if name not in names]
    skipped = dict.fromkeys(others, "torchtitan keeps only the values of a moving average")
    checkpoint = renamed(without(checkpoint, others), lambda name: names.get(name, name))
    paths = checkpoint.paths | {name: ("ema", name.removeprefix("ema.")) for name in names.values()}
    return replace(checkpoint, paths=paths, skipped=checkpoint.skipped | skipped)


def _key_for(decay: float) -> str:
    return ".ema_params.decay_" + repr(decay).replace(".", "p").replace("-", "m")


def _with_qkv_fused(moments: Moments, kv_heads: int) -> Moments:
    """Release 0.3 trains one parameter, grouped by KV head, and splits only its weight to save."""
    moments = dict(moments)
    for query in [name for name in moments if name.endswith(_QUERY)]:
        names = [query.replace(".wq.", f".w{role}.") for role in ("q", "k", "v", "qkv")]
        if not moments.keys() >= set(names[:3]):
            continue
        parts = [moments.pop(name) for name in names[:3]]
        moments[names[3]] = {
            kind: _grouped([part[kind] for part in parts], kv_heads) for kind in parts[0]
        }
    return moments


def _grouped(parts: list[Tensor], groups: int) -> Tensor:
    shares = [remap.split(part, 0, [part.shape[0] // groups] * groups) for part in parts]
    return remap.concatenate([share for group in zip(*shares, strict=True) for share in group], 0)
