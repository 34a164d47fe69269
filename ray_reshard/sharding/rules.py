"""A layout made of rules: those of a layout file, or the one of --fsdp."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from ray_reshard.core import limits
from ray_reshard.core.checkpoint import Checkpoint, Comparison
from ray_reshard.core.errors import DamagedCheckpointError, LayoutError, some_names
from ray_reshard.core.mesh import Mesh
from ray_reshard.core.parameter import Parameters
from ray_reshard.core.patterns import FirstMatch
from ray_reshard.core.placement import Placement, Section
from ray_reshard.core.tensor import Tensor
from ray_reshard.sharding import scales
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.sharding.cut_checks import by_sections, require_sound_cuts
from ray_reshard.sharding.join import join
from ray_reshard.sharding.norms import require_uncut
from ray_reshard.sharding.replicas import sampled_replicas
from ray_reshard.sharding.spec import LayoutRule, LayoutSpec
from ray_reshard.sharding.spread import Only, Spreader

log = logging.getLogger(__name__)


class RuleLayout:
    """A layout in which the first rule that matches a tensor places it.

    `origin` is what messages call the layout.
    """

    def __init__(self, spec: LayoutSpec, origin: str, *, warn_unused: bool = True) -> None:
        self.spec, self.origin, self.mesh = spec, origin, Mesh.of(spec.mesh)
        limits.require_at_most(self.mesh.size, limits.MAX_RANKS, "ranks", origin)
        self._warn_unused = warn_unused
        self._first_rule = FirstMatch([rule.match for rule in spec.rules])
        self._spreader = Spreader(spec.spread, self.mesh, origin)
        self._templates = [self._template(place, rule) for place, rule in enumerate(spec.rules)]
        self._placements: dict[tuple[int, int, Only, bool], Placement] = {}

    def arrange(self, checkpoint: Checkpoint) -> Arrangement:
        only, stored_names = self._spreader.deal(checkpoint.tensors)
        placements = self._place(checkpoint.parameters, only, checkpoint.left_out.tensors)
        arrangement = Arrangement(checkpoint, self.mesh, placements, stored_names)
        require_sound_cuts(arrangement)
        require_uncut(self.spec.norms, arrangement)
        return arrangement

    def speaks_of(self, weight: str, parts: Sequence[str]) -> bool:
        """Whether a rule for a packed weight's own name comes before any for its parts."""
        own, others = self._first_rule(weight), map(self._first_rule, parts)
        is_first = own is not None and all(rule is None or rule > own for rule in others)
        return is_first or (own is not None and weight in parts)

    def join_ranks(
        self, ranks: Sequence[Mapping[str, Tensor]], file_of: Callable[[int], str]
    ) -> tuple[dict[str, Tensor], dict[str, Placement]]:
        """Return the global tensors of bare rank files, and how each is placed."""
        local, only = self._spreader.gather(ranks, file_of)
        first_shards = {name: next(iter(by_rank.values())) for name, by_rank in local.items()}
        tensors, placements = {}, self._place(Parameters(first_shards), only)
        for name, by_rank in local.items():
            placement = placements[name]
            for rank in sorted(by_rank.keys() - {rank for rank, _ in placement.holders()})[:1]:
                raise DamagedCheckpointError(
                    f"Tensor {name!r} is in {file_of(rank)}, but {self.origin} does not put it "
                    f"on rank {rank}. Correct the layout's 'only' or 'spread'."
                )
            tensors[name] = join(name, placement, by_rank, file_of)
        return tensors, placements

    def replica_checks(self, checkpoint: Checkpoint) -> list[Comparison]:
        """Return the comparisons that hold the replicas of joined ranks against the layout."""

        def must_agree(name: str) -> bool:
            rule = self._first_rule(name)
            return rule is None or not self.spec.rules[rule].may_differ

        names = filter(must_agree, checkpoint.tensors)
        return sampled_replicas(checkpoint, names, self.origin, _advice_on_replicas)

    def _place(
        self, parameters: Parameters, only: Mapping[str, Only], left_out: Iterable[str] = ()
    ) -> dict[str, Placement]:
        tensors, states, weights = parameters.tensors, parameters.states, parameters.grids
        leaders = {name: state.owner for name, state in states.items()} | weights
        rules, followers = self._rules_for(tensors, leaders)
        if self._warn_unused:
            self._check_idle_rules(rules, [*followers, *left_out])
        following = {scale: weight for scale, weight in weights.items() if scale in followers}
        placements = {}
        for name, tensor in tensors.items():
            if name in following:
                continue
            whole = name in states and (states[name].is_count or states[name].is_summary)
            placement = self._placement(rules[name], tensor.ndim, only.get(name, ()), whole)
            placements[name] = by_sections(name, placement, tensor) if tensor.fusion else placement
        return placements | scales.placed_as_weights(following, tensors, placements)

    def _rules_for(
        self, names: Iterable[str], leaders: Mapping[str, str]
    ) -> tuple[dict[str, int], set[str]]:
        """Return each name's rule, and the names that took their leader's.

        A moment or a scale does, unless the first rule to match it is one that its leader misses.
        """
        found: dict[str, int | None] = {}
        followers = set()
        for name in names:
            found[name] = own = self._first_rule(name)
            if name in leaders and (own is None or self._first_rule.matches(own, leaders[name])):
                found[name] = self._first_rule(leaders[name])
                followers.add(name)
        rules = {name: rule for name, rule in found.items() if rule is not None}
        if unmatched := [name for name in found if name not in rules]:
            raise LayoutError(
                f"No rule of {self.origin} matches tensor {some_names(unmatched)}. Add a rule; "
                'a last one of {match: "*"} replicates whatever is left.'
            )
        return rules, followers

    def _check_idle_rules(self, rules: Mapping[str, int], others: Iterable[str]) -> None:
        """Warn of rules that decide for no tensor, and refuse one that seems mistyped.

        A mistyped rule would leave whole the tensors that it was meant to cut.
        """
        used = {*rules.values(), *map(self._first_rule, others)}
        fallen = [name for name, place in rules.items() if self.spec.rules[place].match == "*"]
        for place, rule in enumerate(self.spec.rules):
            if place in used:
                continue
            if any(rule.shard or ()) and (meant := _nearly_matching(rule.match, fallen)):
                raise LayoutError(
                    f"Rule {rule.match!r} of {self.origin} decides for no tensor, while {meant!r} "
                    'falls to the rule "*". Correct the rule and put it before that one, or '
                    "remove it if that tensor is not meant."
                )
            log.warning("Rule %r of %s matches no tensor.", rule.match, self.origin)

    def _placement(self, rule: int, ndim: int, dealt: Only, whole: bool) -> Placement:
        key = (rule, ndim, dealt, whole)
        if key not in self._placements:
            template = self._templates[rule]
            if whole:
                template = Placement(self.mesh, (), template.only)
            replicated = whole or self.spec.rules[rule].shard is None
            self._placements[key] = replace(
                template,
                shard=((),) * ndim if replicated else template.shard,
                storage=template.storage if ndim else (),
                only=tuple(dict((*dealt, *template.only)).items()),
            )
        return self._placements[key]

    def _template(self, place: int, rule: LayoutRule) -> Placement:
        where = f"{self.origin}: rules[{place}] ({rule.match!r})"
        shard = tuple((on,) if isinstance(on, str) else tuple(on or ()) for on in rule.shard or ())
        storage = () if rule.storage is None else (rule.storage,)
        cutting = [*(axis for axes in shard for axis in axes), *storage]
        for key, axes in (("storage", storage), ("shard", cutting), ("only", rule.only)):
            if unknown := [axis for axis in axes if axis not in self.mesh.names]:
                raise LayoutError(
                    f"{where}: {key!r} names {some_names(unknown)}, but the mesh has the axes "
                    f"{some_names(self.mesh.names)}."
                )
        used = [*cutting, *rule.only]
        if repeated := {axis for axis in used if used.count(axis) > 1}:
            raise LayoutError(
                f"{where} uses mesh axis {some_names(repeated)} more than once in 'shard', "
                "'storage' and 'only', so some elements would be on no rank. Use it once."
            )
        sections = _sections(rule, where)
        if (sections or rule.pad_to > 1) and not any(shard):
            raise LayoutError(
                f"{where}: 'sections', 'heads' and 'pad_to' need a dimension that 'shard' cuts."
            )
        only = tuple((axis, self._indices(axis, at, where)) for axis, at in rule.only.items())
        uneven = rule.uneven or self.spec.uneven
        return Placement(self.mesh, shard, only, uneven, sections, rule.pad_to, storage)

    def _indices(self, axis: str, given: int | list[int], where: str) -> tuple[int, ...]:
        size = self.mesh.axes[axis]
        indices = [given] if isinstance(given, int) else given
        if not indices or not all(-size <= index < size for index in indices):
            raise LayoutError(f"{where}: 'only' has {axis}: {given}, but that axis has {size}.")
        return tuple(sorted({index % size for index in indices}))


def _nearly_matching(glob: str, names: Iterable[str]) -> str | None:
    """Return a name whose end is, but for a letter or two, the glob's longest literal text."""
    from difflib import get_close_matches

    text = max(re.split(r"[*?]|\{n\}", glob), key=len).strip(".")
    count = text.count(".") + 1
    ends = {".".join(name.split(".")[-count:]): name for name in names}
    close = get_close_matches(text, ends, n=1, cutoff=0.9)
    return ends[close[0]] if close else None


def _advice_on_replicas(name: str) -> str:
    """Return what to do about replicas that differ.

    Ranks that number their own experts or layers from 0 look like replicas, too.
    """
    advice = "Give it a rule that cuts it"
    if numbered := re.findall(r"\b(?<!shared_)(experts|layers|blocks|h)\.\d+\.", name):
        noun = "experts" if numbered[-1] == "experts" else "layers"
        advice += (
            f", or, if each rank numbers its own {noun} from 0, add spread: "
            f"[{{match: '*{numbered[-1]}.{{n}}.*', over: <mesh axis>, local: true}}]"
        )
    return (
        f"{advice}. If it is whole on each rank and has only drifted, as batch statistics do, add "
        "may_differ: true to its rule, which takes the first rank's."
    )


def _sections(rule: LayoutRule, where: str) -> tuple[Section, ...]:
    if rule.repeat and rule.heads is None:
        raise LayoutError(f"{where}: 'repeat' needs 'heads', the number of heads to repeat.")
    if rule.sections is None and rule.heads is None:
        return ()
    listed_heads = rule.heads if isinstance(rule.heads, list) else None
    weights = rule.sections or listed_heads or [1]
    heads = rule.heads if isinstance(rule.heads, list) else [rule.heads] * len(weights)
    repeat = rule.repeat if isinstance(rule.repeat, list) else [rule.repeat] * len(weights)
    if not len(weights) == len(heads) == len(repeat):
        raise LayoutError(f"{where}: 'heads' and 'repeat' need one entry for each of 'sections'.")
    return tuple(map(Section, weights, heads, repeat))


def storage_layout(degrees: Mapping[str, int]) -> RuleLayout:
    """Return the layout of --fsdp, which chunks dimension 0 and needs no knowledge of the model."""
    rule = LayoutRule("*", storage="fsdp" if "fsdp" in degrees else None)
    return RuleLayout(LayoutSpec(mesh_of(degrees).axes, [rule]), "--fsdp", warn_unused=False)


def mesh_of(degrees: Mapping[str, int]) -> Mesh:
    return Mesh.of({axis: degrees[axis] for axis in ("pp", "ep", "fsdp", "tp") if axis in degrees})
