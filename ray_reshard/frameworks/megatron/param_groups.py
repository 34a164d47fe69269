"""Megatron's param_groups: which parameters each holds, and the flags that make it build them.

Megatron lists no members. It sorts parameters by rules that a few flags change, and finds each
group among the saved ones by its rates and its `wd_mult`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ray_reshard.containers.torch.saving import float_of, scalar
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.errors import some_names
from ray_reshard.core.optimizer import MASTER
from ray_reshard.core.tensor import Tensor
from ray_reshard.core.training import (
    ADAM,
    MUON,
    Member,
    ParamGroup,
    Run,
    by_algorithm,
    count_in,
    role_of,
    state_would_be_lost,
)
from ray_reshard.frameworks.megatron import muon, optimizer
from ray_reshard.frameworks.megatron.arguments import saved_in
from ray_reshard.frameworks.megatron.flags import command_line
from ray_reshard.frameworks.megatron.keys import EMBEDDING, Key
from ray_reshard.ops.resuming import TrainingState, is_parameter, states_by_weight, uneven_steps

_SETTING = re.compile(r"(optimizer\.(?:\d+\.)?(?:optimizer\.)?param_groups\.\d+)\.(\w+)")
_SHARED = ("lr", "betas", "eps", "weight_decay", "decoupled_weight_decay", "min_lr")
_DEFAULTS = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01, "min_lr": 0.0}
_NORM = re.compile(r"norm\w*\.weight$|layer_norm_weight$")
_QK_NORM = re.compile(r"(^|\.)[qk]_(a_)?(layer)?norm\.")
_FLOAT32 = BY_NAME["float32"]


def _wd_mult(name: str, ndim: int, arguments: Mapping[str, Any]) -> Any:
    """Return the share of --weight-decay that the trainer gives a parameter."""
    if role_of(name, ndim) != "vector":
        return 1.0
    if _NORM.search(name) and (share := arguments.get("rmsnorm_weight_decay_mult")) is not None:
        return share
    return 1.0 if arguments.get("apply_wd_to_qk_layernorm") and _QK_NORM.search(name) else 0.0


def read_run(checkpoint: Checkpoint) -> Run | None:
    values = checkpoint.values
    if not (saved := _saved_groups(values)):
        return None
    arguments = saved_in(checkpoint)
    _require_whole_masters(arguments, checkpoint)
    of_muon = [group for group in saved if muon.is_muon(group, arguments)]
    saved = [group for group in saved if not muon.is_muon(group, arguments)] or saved
    dense = [group for group in saved if not group.get("is_expert_parallel")] or saved
    of_embeddings = next((group for group in dense if _is_decoupled(group, arguments)), None)
    usual = [g for g in dense if g.get("default_config", True) and g is not of_embeddings] or dense
    matrices = next((group for group in usual if group["wd_mult"] == 1), usual[0])
    steps = [step for group in saved if (step := count_in(group.get("step"))) is not None]
    step = max(steps) if steps else _common_step(checkpoint)
    order = [matrices, *(group for group in dense if group is not matrices)]
    order.sort(key=lambda group: group is of_embeddings)
    groups = {id(group): ParamGroup(_torch_settings(group)) for group in order}
    settings = [
        muon.in_torch_terms(_torch_settings(g), g.get("momentum"), arguments) for g in of_muon
    ]
    muons = list(map(ParamGroup, settings[:1]))
    for name, states in states_by_weight(checkpoint).items():
        moments = {kind: tensor for kind, tensor in states.items() if kind != MASTER}
        if muons and moments.keys() == {*MUON}:
            is_split = name.endswith(muon.QKV) and muon.splits_qkv(arguments)
            muons[0].members[name] = Member(moments, None, is_split)
        elif moments:
            member, key = Member(moments, step), Key.of(name)
            ndim = member.moment.ndim - key.stacks_layers - key.stacks_experts
            share = _wd_mult(name, ndim, arguments)
            group = next((group for group in usual if group["wd_mult"] == share), matrices)
            if of_embeddings and role_of(name, ndim) == "embedding":
                group = of_embeddings
            groups[id(group)].members[name] = member
    shares = (0, 1, arguments.get("rmsnorm_weight_decay_mult"))
    is_custom = any(
        group["wd_mult"] not in shares
        or not (group.get("default_config", True) or _is_decoupled(group, arguments))
        for group in saved
    )
    custom = (
        "The run has param_groups of its own making, whose members Megatron does not save. Those "
        "parameters get the settings of its usual groups."
    )
    return Run(
        framework="megatron",
        optimizers=by_algorithm("optimizer.", (g for g in (*muons, *groups.values()) if g.members)),
        iteration=count_in(values.get("iteration")),
        samples=count_in(values.get("opt_param_scheduler.num_steps")),
        source_names=frozenset(name for name in values if name.partition(".")[0] == "optimizer"),
        vocabulary=vocabulary_of(checkpoint),
        differences=(*[custom] * is_custom, *(muon.unlike_other_muons(arguments) if muons else ())),
    )


def _require_whole_masters(arguments: Mapping[str, Any], checkpoint: Checkpoint) -> None:
    """Transformer Engine's precision-aware Adam may keep only the bits that bf16 lacks."""
    is_engines = arguments.get("use_precision_aware_optimizer") and arguments.get("bf16")
    is_engines = is_engines and not arguments.get("optimizer_cpu_offload")
    is_float32 = "16" not in str(arguments.get("main_params_dtype"))
    is_fsdp = arguments.get("ckpt_format") == "fsdp_dtensor"
    if is_engines and is_float32 and arguments.get("store_param_remainders", True) and not is_fsdp:
        reason = "its precision-aware optimizer keeps only the last bits of each master weight"
        raise state_would_be_lost(checkpoint.url, reason)


def vocabulary_of(checkpoint: Checkpoint) -> int | None:
    """Return how many of the embedding's rows take part in the loss."""
    keys = ((Key.of(name), tensor) for name, tensor in checkpoint.tensors.items())
    found = (t.shape[0] for key, t in keys if key.leaf == EMBEDDING and t.ndim)
    rows, saved = next(found, None), saved_in(checkpoint)
    # The trainer always saves its padded size. What we wrote has rows that no run has used.
    is_converted = saved.get("no_save_rng") and "padded_vocab_size" not in saved
    size = saved.get("vocab_size")
    return min(rows, size) if rows and is_converted and type(size) is int and size > 0 else rows


def _saved_groups(values: dict[str, Any]) -> list[dict[str, Any]]:
    flattened: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for match in filter(None, map(_SETTING.fullmatch, values)):
        flattened[match[1]][match[2]] = values[match.string]
    chained = [group for one in optimizer.chain_of(values) for group in optimizer.groups_of(one)]
    return [group for group in chained or flattened.values() if "wd_mult" in group]


def _is_decoupled(group: dict[str, Any], arguments: Mapping[str, Any]) -> bool:
    """Whether it is the group that --decoupled-lr makes of the embedding and the head."""
    rate = arguments.get("decoupled_lr")
    has_rate = rate is not None and group.get("max_lr") == rate
    return bool(group.get("is_decoupled_lr") or (has_rate and not group.get("default_config")))


def _torch_settings(group: dict[str, Any]) -> dict[str, Any]:
    settings = {key: group[key] for key in _SHARED if key in group}
    return settings | {"initial_lr": group.get("max_lr", group.get("lr"))}


def _common_step(checkpoint: Checkpoint) -> int | None:
    """Without the distributed optimizer, torch's Adam leaves its count as a tensor."""
    for one in optimizer.chain_of(checkpoint.training.common or {}):
        match one.get("optimizer", one):
            case {"state": {"common_step": step}}:
                return count_in(float_of(step))
    return None


def with_states(state: TrainingState) -> Checkpoint:
    """The trainer asks for the state of every parameter, and zeros are what Adam starts from."""
    checkpoint, moments = state.checkpoint, state.moments
    if not moments:
        return checkpoint
    weights = checkpoint.tensors
    trained = [name for name in weights if name in moments or is_parameter(name, weights[name])]
    if frozen := [name for name in trained if name not in moments]:
        checkpoint = checkpoint.differing(
            f"{some_names(frozen, 2)} has no optimizer state, as if it was frozen. Megatron will "
            "train it, from moments of zero."
        )
    tensors, has_muon = dict(weights), bool(_muon_groups(state.run))
    has_masters = _is_distributed(state)
    for name in trained:
        is_matrix = has_muon and role_of(name, weights[name].ndim) == "matrix"
        zeros = Tensor.zeros(weights[name].shape, _FLOAT32)
        own = moments.get(name, dict.fromkeys(MUON if is_matrix else ADAM, zeros))
        if has_masters:
            own = {"fp32_param" if own.keys() == {*MUON} else "param": state.masters[name]} | own
        for kind, tensor in own.items():
            tensors[f"optimizer.state.{kind}.{name}"] = replace(tensor, dtype=_FLOAT32)
    return replace(checkpoint, tensors=tensors)


def _muon_groups(run: Run) -> list[ParamGroup]:
    return [group for group in run.groups if group.members and group.algorithm == "Muon"]


def _is_distributed(state: TrainingState) -> bool:
    """Whether the trainer gets --use-distributed-optimizer, which its Muon takes only in bf16."""
    tensors = state.checkpoint.tensors.items()
    dtypes = {t.dtype.name for name, t in tensors if role_of(name, t.ndim) == "embedding"}
    if _muon_groups(state.run) and "float16" in dtypes:
        reason = "Megatron's Muon does not train in float16. Add --dtype bf16"
        raise state_would_be_lost(state.checkpoint.url, reason)
    return not _muon_groups(state.run) or "bfloat16" in dtypes


@dataclass(frozen=True, slots=True)
class Resumption:
    """What makes the trainer go on with a run from another framework, at EP 1."""

    common_state: dict[str, Any]
    grouping: dict[str, Any]
    """The arguments that change which group a parameter is in, and Muon's."""
    flags: dict[str, Any]
    differences: list[str]


def resumption(state: TrainingState) -> Resumption:
    """Choose the flags that give most parameters the settings that they had."""
    state.require_settings()
    run = state.run
    members = {name: member for group in run.groups for name, member in group.members.items()}
    had: dict[str, dict[str, Any]] = {}
    url, muons, folded = state.checkpoint.url, _muon_groups(run), None
    for group in (group for group in run.groups if group.algorithm != "Muon"):
        had |= dict.fromkeys(group.members, _checked(group, url))
    roles = {name: role_of(name, member.moment.ndim) for name, member in members.items()}
    if muons:
        if not had:
            raise state_would_be_lost(url, "Megatron needs Adam beside Muon, for the vectors")
        adam = _commonest([had[name] for name in had if roles[name] == "vector"] or had.values())
        folded = muon.folded(muons, adam, url)
        for group in muons:
            had |= dict.fromkeys(group.members, _checked(folded.like_adams(group, adam), url))
    usual = _commonest([had[name] for name in had if roles[name] == "matrix"] or had.values())
    embeddings = _commonest([had[name] for name in had if roles[name] == "embedding"] or [usual])
    grouping = _decay_of_norms({n: had[n] for n in had if roles[n] == "vector"}, usual)
    if embeddings["max_lr"] != usual["max_lr"]:
        grouping |= {"decoupled_lr": embeddings["max_lr"], "decoupled_min_lr": embeddings["min_lr"]}
    # The loader takes these from each saved group, and the scheduler sets the rest.
    rates = {key: embeddings[key] for key in ("lr", "max_lr", "min_lr", "betas", "eps")}
    decoupled = usual | rates if "decoupled_lr" in grouping else usual
    gets = {}
    for name, member in members.items():
        share = _wd_mult(name, member.moment.ndim, grouping)
        own = decoupled if roles[name] == "embedding" else usual
        gets[name] = own | {"weight_decay": usual["weight_decay"] * share}
    schedule, unfollowed = _schedule(usual, is_decoupled="decoupled_lr" in grouping)
    differences = [*_changed_settings(had, gets), *uneven_steps(members, "Megatron")]
    common, flags = _common_state(run, usual, decoupled, grouping), _flags(run, usual)
    if folded:
        grouping, differences = grouping | folded.arguments, differences + folded.differences
        flags["use_distributed_optimizer"] = _is_distributed(state)
        common = _with_muon(common, grouping, is_distributed=_is_distributed(state))
    differences += _other_differences(run) + unfollowed
    return Resumption(common, grouping, flags | grouping | schedule, differences)


def _with_muon(
    common: dict[str, Any], arguments: dict[str, Any], *, is_distributed: bool
) -> dict[str, Any]:
    """Put Muon first in the chain, with the settings of the matrices."""
    groups = optimizer.groups_of(common["optimizer"])
    own = {key: value for key, value in groups[0].items() if key not in ("betas", "eps", "step")}
    first = {"param_groups": [own | {"momentum": arguments["muon_momentum"]}]}
    second: dict[str, Any] = {"param_groups": [group | {"optimizer": "adam"} for group in groups]}
    if is_distributed:
        chain = [{"optimizer": first}, common["optimizer"] | {"optimizer": second}]
        return common | {"optimizer": dict(enumerate(chain))}
    second["state"] = {"common_step": scalar(groups[0]["step"], "float32")}
    content = {"chained_optim_avoid_prefix": True}
    return common | {"optimizer": {0: first, 1: second}, "content_metadata": content}


def _checked(group: ParamGroup, url: str) -> dict[str, Any]:
    settings = {key: group.settings.get(key, default) for key, default in _DEFAULTS.items()}
    settings["max_lr"] = group.settings.get("initial_lr", settings["lr"])
    betas = settings["betas"]
    betas = settings["betas"] = tuple(betas) if type(betas) in (list, tuple) else ()
    numbers = [*betas, *(value for key, value in settings.items() if key != "betas")]
    if group.members and (len(betas) != 2 or {*map(type, numbers)} - {int, float}):
        raise state_would_be_lost(url, f"its settings {str(settings)[:200]} are not Adam's")
    return settings


def _commonest(settings: Iterable[dict[str, Any]]) -> dict[str, Any]:
    counts = Counter(tuple(each.items()) for each in settings)
    return dict(counts.most_common(1)[0][0])


def _decay_of_norms(vectors: dict[str, dict[str, Any]], usual: dict[str, Any]) -> dict[str, Any]:
    decays = {name: own["weight_decay"] for name, own in vectors.items() if _NORM.search(name)}
    decayed = {name for name, decay in decays.items() if decay}
    if not (decayed and usual["weight_decay"]):
        return {}
    if decayed == set(filter(_QK_NORM.search, decays)) and decayed != decays.keys():
        return {"apply_wd_to_qk_layernorm": True}
    share = Counter(decays.values()).most_common(1)[0][0] / usual["weight_decay"]
    return {"rmsnorm_weight_decay_mult": share} if share else {}


def _changed_settings(had: dict[str, dict[str, Any]], gets: dict[str, dict[str, Any]]) -> list[str]:
    changed: defaultdict[str, list[str]] = defaultdict(list)
    for name, own in had.items():
        for key in ("lr", "weight_decay", "betas", "eps"):
            if _rounded(own[key]) != _rounded(gets[name][key]):
                changed[key].append(name)
    return [
        f"No flag of Megatron gives {some_names(names, 2)} the {key} that the run did, so the "
        f"losses will differ: the first gets {gets[names[0]][key]} for {had[names[0]][key]}."
        for key, names in changed.items()
    ]


def _rounded(value: Any) -> Any:
    return value if type(value) is tuple else f"{value:.12g}"


def _other_differences(run: Run) -> list[str]:
    found, settings = [], [g.settings for g in run.groups if g.members and g.algorithm != "Muon"]
    if any(s.get("weight_decay") and s.get("decoupled_weight_decay") is False for s in settings):
        found.append(
            "The run added its weight decay to the gradient, as Adam does. Megatron will decouple "
            "it, as AdamW does."
        )
    if lacking := [
        k for k in ("betas", "eps", "weight_decay") if any(k not in s for s in settings)
    ]:
        found.append(f"The source does not state {some_names(lacking)}, so AdamW's default is set.")
    return found


def _schedule(usual: dict[str, Any], *, is_decoupled: bool) -> tuple[dict[str, Any], list[str]]:
    """Return the flags for the rate, and what to say of a schedule, which no source records."""
    rate, first = usual["lr"], usual["max_lr"]
    held = {"lr_decay_style": "constant"}
    if rate != first and rate > 0 and first > 0:
        held["step_lr_rescale_schedule"] = f"0:{rate / first}"
    if is_decoupled:
        return held | {"use_checkpoint_opt_param_scheduler": True}, [
            "These flags keep every rate where it is, and Megatron ignores those of a schedule. "
            "With --override-opt-param-scheduler it would take one, but drop --decoupled-lr."
        ]
    if rate == first:
        return held | {"override_opt_param_scheduler": True}, []
    return {"override_opt_param_scheduler": True}, [
        f"The run's schedule does not follow, and had taken its rate from {first} to {rate}. Add "
        "the --lr-decay-* and --lr-warmup-* flags of that schedule"
        + (f", or `{command_line(held)}` to stay at that rate." if len(held) > 1 else ".")
    ]


def _common_state(
    run: Run, usual: dict[str, Any], decoupled: dict[str, Any], grouping: dict[str, Any]
) -> dict[str, Any]:
    same: dict[str, Any] = {
        "is_expert_parallel": False,
        "default_config": True,
        "is_decoupled_lr": False,
    }
    same |= usual | {"lr_mult": 1.0, "step": run.step, "bias_correction": True}
    groups = [same | {"wd_mult": 1.0}, same | {"wd_mult": 0.0, "weight_decay": 0.0}]
    if (share := grouping.get("rmsnorm_weight_decay_mult", 1)) != 1:
        groups.append(same | {"wd_mult": share, "weight_decay": usual["weight_decay"] * share})
    if "decoupled_lr" in grouping:
        groups.append(same | decoupled | {"wd_mult": 1.0, "default_config": False})
    scheduler = {key: usual[key] for key in ("max_lr", "min_lr")}
    scheduler |= {"num_steps": run.samples or 0, "lr_decay_style": "constant"}
    return {
        "iteration": run.iteration or run.step,
        "optimizer": {
            "optimizer": {"param_groups": groups},
            optimizer.SHARDING: optimizer.IN_MODEL_SHAPE,
        },
        "opt_param_scheduler": scheduler | {"lr_warmup_steps": 0, "lr_decay_steps": 1},
        "content_metadata": optimizer.RESHARDABLE_CONTENT,
    }


def _flags(run: Run, usual: dict[str, Any]) -> dict[str, Any]:
    """The trainer finds its groups by their least and greatest rate, so those must be the same."""
    return {
        "use_distributed_optimizer": True,
        "lr": usual["max_lr"],
        "min_lr": usual["min_lr"],
        "adam_eps": usual["eps"],
        "weight_decay": usual["weight_decay"],
        **dict(zip(("adam_beta1", "adam_beta2"), usual["betas"], strict=True)),
        "override_ckpt_iteration": (run.iteration or run.step) if run.samples is None else None,
    }
