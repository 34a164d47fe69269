"""The forms that one model's weights come in: packed, fused, and tied or not."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.model.building import model_of
from ray_reshard.model.family import Family
from ray_reshard.model.naming import recognise, with_file_names
from ray_reshard.model.structure import (
    Block,
    Model,
    Slot,
    in_family_words,
    numbered_once,
    resolved_steps,
)
from ray_reshard.ops.apply import apply, chained
from ray_reshard.ops.changes import Changes, Tensors, changed, with_states
from ray_reshard.ops.spec import Fuse, Split, Tie


def with_experts_apart(family: Family, checkpoint: Checkpoint) -> Checkpoint:
    """Part a live model's packed experts, for a type that the table lacks and so cannot rename."""
    names = (*checkpoint.tensors, *checkpoint.left_out.tensors)
    if not any(".experts.down_proj" in n or ".experts.gate_up_proj" in n for n in names):
        return checkpoint
    if not any(block.kind == "experts" for block in model_of(family, checkpoint.config).blocks):
        return checkpoint
    match = recognise(checkpoint, family.nearest_type) if family.nearest_type else None
    if match and match.in_memory and match.spec.ops:
        return with_file_names(checkpoint, match, match.wrapper)
    gone = apply(replace(checkpoint, tensors=checkpoint.left_out.tensors), family.packed).tensors
    return apply(
        replace(checkpoint, left_out=replace(checkpoint.left_out, tensors=gone)), family.packed
    )


def with_experts_stacked(model: Model, checkpoint: Checkpoint) -> Checkpoint:
    """Stack the experts that a quantiser stored one by one, once they are plain floats again."""
    unstacked = {block.place: block for block in model.blocks if block.is_unstacked}
    if not unstacked or checkpoint.has_stand_ins or checkpoint.parameters.quantised:
        return checkpoint
    others = {n: t for n, t in checkpoint.tensors.items() if ".experts." not in n}
    usual = model_of(model.family, model.config, replace(checkpoint, tensors=others))
    stacks = {b.place: b for b in usual.of_kind("experts") if b.place in unstacked}

    def stack(tensors: Tensors) -> Changes:
        by_block: defaultdict[Block, dict[str, str]] = defaultdict(dict)
        for name in tensors:
            if (place := model.find(name)) and place.block.is_unstacked:
                role = f"{numbered_once(name)[1]}.{place.slot.role.partition('.')[2]}"
                by_block[place.block][role] = name
        changes: Changes = {}
        for apart, names in by_block.items():
            block = stacks[apart.place]
            steps = resolved_steps(block.lineage[0][1].plain, block.scope, f"{block.at}*")
            back = [inverse for step in reversed(steps) if (inverse := step.inverse())]
            made = chained(back, checkpoint, {role: tensors[n] for role, n in names.items()})
            for role, results in made.items():
                wrapper = names[role].removesuffix(apart.at + role)
                changes[names[role]] = {
                    wrapper + block.at + in_family_words(new, block.names): replace(t, fusion=None)
                    for new, t in results.items()
                }
        return changes

    return changed(checkpoint, with_states(checkpoint.tensors, stack, counts=False))


def with_experts_unstacked(model: Model, checkpoint: Checkpoint) -> Checkpoint:
    """Store each expert as linear layers of its own, which is how loaders take quantised ones."""
    changes: Changes = {}
    for name, tensor in checkpoint.tensors.items():
        place = model.find(name) if tensor.ndim == 3 else None
        if place and "stacked_experts" in dict(place.block.lineage) and not place.leaf:
            block, role = place.block, place.slot.role
            steps = resolved_steps(block.lineage[0][1].plain, block.scope, f"{block.at}*")
            at = name.removesuffix(in_family_words(role, block.names)).removesuffix("experts.")
            made = chained(steps, checkpoint, {role: tensor})[role]
            changes[name] = {f"{at}experts.{n}": replace(t, fusion=None) for n, t in made.items()}
    return changed(checkpoint, changes)


def with_records_split(checkpoint: Checkpoint) -> Checkpoint:
    """Split whatever an earlier conversion fused."""
    is_fused = any(tensor.fusion for tensor in checkpoint.tensors.values())
    return apply(checkpoint, [Split("*")]) if is_fused else checkpoint


def with_stored_branches(model: Model, checkpoint: Checkpoint) -> Checkpoint:
    """Fuse what the family's files have fused, as one weight that no later step takes apart."""
    checkpoint = with_branches(model, checkpoint, fused=model.family.stored_fused)
    fused = {n: replace(t, fusion=None) for n, t in checkpoint.tensors.items() if t.fusion}
    return replace(checkpoint, tensors=checkpoint.tensors | fused) if fused else checkpoint


def with_branches(
    model: Model, checkpoint: Checkpoint, *, fused: bool | Collection[str]
) -> Checkpoint:
    """Fuse all of the family's branches, or those of the listed modules, and part the rest."""
    names = "\n".join(checkpoint.tensors)
    for module, branches in model.family.branches.items():
        fuses = fused if isinstance(fused, bool) else module in fused
        if branches and f".{branches[0] if fuses else module}." in names:
            change = partial(_rebranched, model, checkpoint, module, branches, fuses)
            checkpoint = changed(checkpoint, with_states(checkpoint.tensors, change, counts=False))
    return checkpoint


def _rebranched(
    model: Model,
    checkpoint: Checkpoint,
    module: str,
    branches: list[str],
    fuses: bool,
    tensors: Tensors,
) -> Changes:
    """Kinds of layers have sections of their own."""
    groups: defaultdict[Slot, list[str]] = defaultdict(list)
    for mark in (f".{name}." for name in (branches if fuses else [module])):
        for name in [name for name in tensors if mark in name]:
            place = model.find(f"{name.rpartition(mark)[0]}.{module}.weight")
            if place and place.slot.branches:
                groups[place.slot].append(name)
    changes: Changes = {}
    for slot, names in groups.items():
        sources = [f"*.{branch}.weight" for branch in branches]
        step = Fuse(sources, f"*.{module}.weight", slot.output, slot.proportions)
        made = chained(
            [step if fuses else step.inverse()], checkpoint, {n: tensors[n] for n in names}
        )
        changes |= {name: new for name, new in made.items() if name not in new}
    return changes


def tied_names(model: Model, checkpoint: Checkpoint) -> tuple[str, str] | None:
    """Return what a tied head and its embedding are or would be called, wrappers included."""
    if (tied := model.tied) is None:
        return None
    endings = tuple(name.removeprefix(model.base) for name in tied)
    candidates = {name for name in checkpoint.tensors if name.endswith(endings)}
    found, wrapper = {}, ""
    for name in sorted(candidates - checkpoint.parameters.states.keys()):
        if place := model.find(name):
            found[place.name], own = name, model.own_name(name)
            wrapper = name.removesuffix(own) if name.endswith(own) else ""
    head, embedding = (found.get(name, wrapper + name) for name in tied)
    return head, embedding


def stored_once(model: Model, checkpoint: Checkpoint) -> Checkpoint:
    """Keep tied weights under the embedding's name alone."""
    names = tied_names(model, checkpoint)
    return apply(checkpoint, [Tie(*names)]) if names else checkpoint


def with_head_copy(checkpoint: Checkpoint, head: str, embedding: str) -> Checkpoint:
    """Give a tied head a copy of the embedding, and of its optimizer state."""
    tensors = checkpoint.tensors
    if head in tensors or embedding not in tensors:
        return checkpoint
    states = checkpoint.parameters.of(embedding).states
    copies = {head: embedding} | {
        state.name_for(head): name
        for name, state in states.items()
        if state.name_for(head) not in tensors
    }
    changes = {name: dict.fromkeys((name, copy), tensors[name]) for copy, name in copies.items()}
    return replace(changed(checkpoint, changes), head_copies=copies)
