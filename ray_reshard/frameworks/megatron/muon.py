"""Megatron's Muon, whose settings are arguments of the run, in the terms of torch's Muon.

Megatron gives Muon every matrix but the embedding, the head and Mamba's first projection, and
gives the rest to Adam. The two share one rate, so a factor on Muon's update makes up for that.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.training import MUON, USUAL_MUON, ParamGroup, Run, state_would_be_lost
from ray_reshard.frameworks.megatron.keys import EMBEDDING, HEAD, Key
from ray_reshard.ops.resuming import regrouped

STATE = f"optimizer.state.{MUON[0]}."
QKV = "self_attention.linear_qkv.weight"
_ROUTER = "mlp.router.weight"
# Each way to scale an update by its shape: torch's name for it, and the factor that torch adds.
_SCALES = {
    "shape_scaling": ("original", 1.0),
    "spectral": ("match_rms_adamw", 0.2),
    "unit_rms_norm": ("spectral_unclamped", 1.0),
}
_RATES = ("lr", "initial_lr", "min_lr")


def is_muon(group: Mapping[str, Any], arguments: Mapping[str, Any]) -> bool:
    """Whether a saved group is Muon's. Those of the other parameters name their optimizer."""
    is_run = arguments.get("optimizer") in ("muon", "dist_muon")
    return is_run and group.get("optimizer", "muon") == "muon"


def splits_qkv(arguments: Mapping[str, Any]) -> bool:
    """Whether it orthogonalises just q, k and v, as a model that has them apart does."""
    is_finer = arguments.get("muon_split_qkv_per_head") or arguments.get("attention_output_gate")
    return arguments.get("muon_split_qkv") is not False and not is_finer


def in_torch_terms(
    settings: dict[str, Any], momentum: Any, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """Move the factor on the update into the rate, and out of the weight decay again."""
    name, factor = _SCALES.get(str(arguments.get("muon_scale_mode")), _SCALES["spectral"])
    factor = (_number(arguments.get("muon_extra_scale_factor")) or 1.0) / factor
    scaled = {key: _number(settings[key]) * factor for key in _RATES if key in settings}
    return (
        USUAL_MUON
        | scaled
        | {
            "weight_decay": _number(settings.get("weight_decay")) / factor,
            "momentum": momentum,
            "nesterov": bool(arguments.get("muon_nesterov")),
            "ns_steps": arguments.get("muon_num_ns_steps", 5),
            "adjust_lr_fn": name,
        }
    )


def _number(value: Any) -> float:
    return value if type(value) in (int, float) else 0.0


def unlike_other_muons(arguments: Mapping[str, Any]) -> list[str]:
    """Return a sentence for each setting of the run that no other framework has."""
    found = []
    if (kind := arguments.get("muon_coefficient_type", "quintic")) != "simple":
        found.append(
            f"The run's Muon took the {str(kind)[:40]!r} coefficients, which change from one "
            "Newton-Schulz step to the next. The target's takes the usual three, so its updates "
            "will differ slightly."
        )
    finer = [n for n in ("muon_split_qkv_per_head", "muon_split_mla_qkv") if arguments.get(n)]
    if is_by_rank(arguments):
        finer.append("muon_tp_mode=blockwise")
    if finer:
        found.append(
            f"With {finer[0]}, the run's Muon orthogonalised parts of matrices. The target's "
            "takes them whole, so its updates will differ."
        )
    return found


def is_by_rank(arguments: Mapping[str, Any]) -> bool:
    """Whether each tensor-parallel rank orthogonalises its own part alone."""
    is_cut = arguments.get("tensor_model_parallel_size", 1) != 1
    return is_cut and arguments.get("muon_tp_mode") == "blockwise"


@dataclass(frozen=True, slots=True)
class Folded:
    """A Muon from elsewhere, as Megatron must be told of it."""

    arguments: dict[str, Any]
    ratio: float
    """How many times Adam's rate Muon's was."""
    differences: list[str]

    def like_adams(self, group: ParamGroup, adam: dict[str, Any]) -> ParamGroup:
        """Return the group with the settings that give its updates under these arguments."""
        settings = group.settings
        rates = {key: _number(settings[key]) / self.ratio for key in _RATES if key in settings}
        # A quotient that should be Adam's rate must be just that, since groups are found by it.
        for key, rate in rates.items():
            own = adam["max_lr" if key == "initial_lr" else key]
            rates[key] = own if abs(rate - own) <= 1e-12 * own else rate
        decay = {
            "weight_decay": float(f"{_number(settings.get('weight_decay')) * self.ratio:.12g}")
        }
        return ParamGroup(
            {key: adam[key] for key in ("betas", "eps")} | rates | decay, group.members
        )


def folded(groups: list[ParamGroup], adam: dict[str, Any], url: str) -> Folded:
    """The largest group speaks for all."""
    settings = max(groups, key=lambda group: len(group.members)).completed.settings
    rate = _number(settings.get("initial_lr", settings.get("lr")))
    modes = {name: (mode, factor) for mode, (name, factor) in _SCALES.items()}
    scale = modes.get(str(settings["adjust_lr_fn"] or "original"))
    if scale is None or not (rate > 0 and adam["max_lr"] > 0):
        raise state_would_be_lost(url, f"its settings {str(settings)[:200]} are not Muon's")
    ratio, differences = rate / adam["max_lr"], []
    keys = ("momentum", *USUAL_MUON)
    if len({repr([group.completed.settings.get(key) for key in keys]) for group in groups}) > 1:
        differences.append("Megatron gives all of Muon's groups the settings of the largest one.")
    usual: Any = USUAL_MUON["ns_coefficients"]
    if (coefficients := settings["ns_coefficients"]) not in (usual, list(usual)):
        differences.append(f"Megatron's Muon takes the coefficients {usual}, not {coefficients}.")
    arguments = {
        "optimizer": "muon",
        "muon_momentum": settings.get("momentum", 0.95),
        "muon_nesterov": bool(settings["nesterov"]),
        "muon_coefficient_type": "simple",
        "muon_num_ns_steps": settings["ns_steps"],
        "muon_scale_mode": scale[0],
        "muon_extra_scale_factor": float(f"{ratio * scale[1]:.12g}"),
    }
    return Folded(arguments | _of_qkv(groups), ratio, differences)


def _of_qkv(groups: list[ParamGroup]) -> dict[str, Any]:
    """A model that has q, k and v in one weight has had them orthogonalised as one."""
    is_fused = any(name.endswith(".qkv_proj.weight") for group in groups for name in group.members)
    return {"muon_split_qkv": False} if is_fused else {}


def choice_of_weights(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the argument that gives Muon just the weights that have its state, or refuse."""
    has_muon: dict[str, bool] = {}
    for name, tensor in checkpoint.tensors.items():
        key = Key.of(name)
        if key.state in (STATE, "optimizer.state.exp_avg."):
            is_matrix = tensor.ndim - key.stacks_layers - key.stacks_experts == 2
            is_taken = key.leaf not in (EMBEDDING, HEAD) and "mixer.in_proj" not in key.leaf
            # An argument decides for all routers, so the first speaks for them.
            expected = is_matrix and is_taken
            if key.leaf == _ROUTER:
                expected = has_muon.setdefault(_ROUTER, key.state == STATE)
            if expected != (key.state == STATE):
                raise state_would_be_lost(
                    checkpoint.url,
                    "Megatron gives Muon all matrices but the embedding and the head, and the run "
                    f"has trained {name.removeprefix(key.state)!r} with "
                    f"{'Adam' if expected else 'Muon'}. --to dcp keeps any choice",
                )
    return {} if has_muon.get(_ROUTER, True) else {"moe_router_skip_muon": True}


def fused_differently(run: Run, sliced: Checkpoint, arguments: Mapping[str, Any]) -> list[str]:
    """Return what to say of Megatron's own fusions, given a tensor for each layer and expert."""
    moments = {
        name.removeprefix(STATE): {MUON[0]: tensor}
        for name, tensor in sliced.tensors.items()
        if name.startswith(STATE) and (tensor.pieces.source >= 0).any()
    }
    is_split = splits_qkv({**arguments, **_of_qkv(run.groups)})
    split = {name for name in moments if name.endswith(QKV) and is_split}
    found = regrouped(run, moments, sliced, split).differences if moments else ()
    return [sentence for sentence in found if sentence not in run.differences]
