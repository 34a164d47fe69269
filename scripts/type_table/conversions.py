"""What `save_pretrained` does to a model's tensors, in the words of docs/reference/layouts.md."""

import copy
from collections import defaultdict
from itertools import takewhile

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    GroupWeightRename,
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    apply_converters,
    apply_renamings,
)

from ray_reshard.model.table import with_longest_start

# Where `save_pretrained` does not undo the renames of loading, it writes names that no published
# model has, and that vLLM does not load. These are the beginnings that differ, replaced in order.
_MISSAVED = {
    "kimi_k25": {
        "language_model.model.blocks.": "language_model.model.layers.",
        "model.mm_projector.pre_norm.": "mm_projector.pre_norm.",
        "vision_tower.encoder.patch_embed.proj.": "vision_tower.patch_embed.proj.",
    },
    "kimi_linear": {
        f"model.layers.{{i}}.block_sparse_moe.{role}_proj.": f"model.layers.{{i}}.mlp.{role}_proj."
        for role in ("gate", "up", "down")
    },
    "deepseek_v4": {
        "model.embed_tokens.": "embed.",
        **{f"model.hc_head.hc_{role}": f"hc_head_{role}" for role in ("fn", "base", "scale")},
        "model.layers.{i}.attn.norm.": "layers.{i}.attn.kv_norm.",
        "model.": "",
    },
}


class InexpressibleError(Exception):
    """Our ops cannot say what transformers does."""


def loading(model):
    """Return the renames that `from_pretrained` makes, for the table's `loads`."""
    found = []
    for step in get_model_conversion_mapping(model, add_legacy=False):
        if type(step) not in (WeightRenaming, PrefixChange, GroupWeightRename):
            continue
        scopes = [""]
        if step.scope_prefix is not None:
            base, scope = (
                f"{p}." if p else "" for p in (step.base_model_prefix, step.scope_prefix)
            )
            scopes = list(dict.fromkeys([base + scope, scope]))
        texts = {}
        for at, source in enumerate(step.source_patterns):
            regex = source.replace("*.", r".*\.") + r"(?!\w)" * source[-1].isalnum()
            texts[regex] = step.target_patterns[at if isinstance(step, GroupWeightRename) else 0]
        found.append((scopes, texts))
    prefix = model.base_model_prefix
    return {"loads": found, "base_prefix": f"{prefix}."} if found and prefix else {"loads": found}


class Conversions:
    """Gathers over observations. A length from the config is (pattern, axis, divisor)."""

    def __init__(self, patterns):
        self._patterns = patterns
        self._seen = set()
        self.names = {}
        """Each pattern after the ops, with its name in the files."""
        self.ops = []
        self.missaved, self._corrections = {}, {}
        self.either_way = []
        """Tensors that transformers loads with their last two axes in either order."""

    def add(self, seen):
        of = self._patterns.of
        self._corrections = _MISSAVED.get(seen.given["model_type"], {})
        if all(of(name)[0] in self._seen for name in seen.shapes):
            return
        forward = get_model_conversion_mapping(seen.model, add_legacy=False)
        steps = [
            step.reverse_transform() for step in forward[::-1] if not isinstance(step, PrefixChange)
        ]
        converters = [step for step in steps if isinstance(step, WeightConverter)]
        renamings = [step for step in steps if not isinstance(step, WeightConverter)]
        by_source = {source: step for step in converters for source in step.source_patterns}
        groups, members = {}, defaultdict(list)
        for name, tensor in sorted(seen.model.state_dict().items()):
            target, source = apply_converters(name, converters)
            if source is None:
                self._rename(name, name, renamings)
            elif of(name)[0] not in self._seen:
                groups.setdefault(target, copy.deepcopy(by_source[source]))
                groups[target].add_tensor(target, name, source, tensor)
                members[target].append((by_source[source].source_patterns.index(source), name))
        for target, converter in groups.items():
            names = [name for _, name in sorted(members[target])]
            if len(names) < len(converter.source_patterns):
                # Its pattern caught a lone tensor that it was not meant for.
                for name in names:
                    self._rename(name, name, renamings)
            elif of(names[0])[0] not in self._seen:
                self._convert(seen, converter, target, names, renamings)
                self._seen.update(of(name)[0] for name in names)
        self._seen.update(of(name)[0] for name in seen.shapes)

    def renames(self):
        """The fewest beginnings of names, of which the longest that fits is replaced."""
        rules = {}
        shortest = {old: _without_common_end(old, new) for old, new in self.names.items()}
        for old in sorted(shortest, key=lambda old: (len(shortest[old][0]), old)):
            rules.setdefault(*shortest[old])
        for _ in range(20):
            wrong = [
                old for old, new in self.names.items() if with_longest_start(rules, old) != new
            ]
            if not wrong:
                return {old: new for old, new in sorted(rules.items()) if old or new}
            for old in wrong:
                start, new = shortest[old]
                while (
                    start != old
                    and with_longest_start(rules | {start: new}, old) != self.names[old]
                ) or (start != old and rules.get(start, new) != new):
                    part = old[len(start) :].split(".")[0]
                    part += "." if start + part != old else ""
                    start, new = start + part, new + part
                if with_longest_start(rules, old) != self.names[old]:
                    rules[start] = new
        raise InexpressibleError("its renames follow no rule")

    def _rename(self, like, name, renamings, *, stacked=False):
        """`like` is a name in the model that has the same numbers."""
        old = self._pattern(like, name, stacked)
        new = self._pattern(like, apply_renamings(name, renamings), stacked)
        for wrong, published in self._corrections.items():
            if new.startswith(wrong):
                new, self.missaved = published + new.removeprefix(wrong), self._corrections
        if self.names.setdefault(old, new) != new:
            raise InexpressibleError(f"it renumbers {old}")

    def _pattern(self, like, name, stacked):
        """Put the variables of `like` into a name that has its numbers, in their order."""
        pairs = zip(like.split("."), self._patterns.of(like)[0].split("."), strict=True)
        pending = [(number, part) for number, part in pairs if number.isdigit()]
        parts = name.split(".")
        numbered = [at for at, part in enumerate(parts) if part.isdigit()]
        if stacked:
            parts[numbered.pop()] = "{n}"
        for number, variable in pending:
            at = next((at for at in numbered if parts[at] == number), None)
            if at is not None:
                parts[at], numbered = variable, [later for later in numbered if later > at]
            elif variable != number:
                raise InexpressibleError(f"it renumbers {like}")
        return ".".join(parts)

    def _convert(self, seen, converter, target, names, renamings):
        operations = converter.operations
        kinds = [type(operation).__name__ for operation in operations]
        try:
            made = converter.convert(target, model=seen.model, config=seen.model.config)
        except Exception as error:
            raise InexpressibleError(f"transformers cannot undo {', '.join(kinds)}") from error
        if kinds == ["Chunk"] and len({tuple(part.shape) for part in made.values()}) > 1:
            raise InexpressibleError(f"it cuts {names[0]} into parts that are not its sections")
        results, stacked = list(made), "SplitModulelist" in kinds
        for result in results:
            self._rename(names[0], result, renamings, stacked=stacked)
        sources = [self._patterns.of(name)[0] for name in names]
        targets = list(dict.fromkeys(self._pattern(names[0], name, stacked) for name in results))
        if kinds == ["Transpose"] and operations[0].check_dims and sources == targets:
            self.either_way += sources
        else:
            self.ops += _ops(kinds, operations, sources, targets, seen.shapes[names[0]])


def _ops(kinds, operations, sources, targets, shape):
    first, source, target = next(iter(operations), None), sources[0], targets[0]
    rename = [{"op": "rename", "from": source, "to": target}] if source != target else []
    equal = {"sections": [1] * max(len(sources), len(targets))}
    match kinds:
        case ["SplitModulelist"] if first.dim == 0:
            return [{"op": "unstack", "from": source, "to": target}]
        case ["Chunk", "SplitModulelist"] if first.dim == 1 and operations[1].dim == 0:
            fused = f"{target.partition('{n}')[0]}{{n}}.{source.rpartition('.')[2]}.weight"
            return [
                {"op": "unstack", "from": source, "to": fused},
                {"op": "split", "from": fused, "to": targets, **equal},
            ]
        case ["Chunk"] if first.num_shards_attribute is None:
            return [{"op": "split", "from": source, "to": targets, "axis": first.dim, **equal}]
        case ["Concatenate"]:
            sections = {"sections": [(name, first.dim, "1") for name in sources]}
            return [{"op": "fuse", "from": sources, "to": target, "axis": first.dim, **sections}]
        case ["Transpose"] if not first.check_dims:
            axes = list(range(len(shape)))
            axes[first.dim0], axes[first.dim1] = axes[first.dim1], axes[first.dim0]
            return [{"op": "transpose", "match": source, "axes": axes}, *rename]
        case ["PermuteForRope", *rest] if first.inverse:
            heads = ".".join(filter(None, [first.subconfig_key, "num_attention_heads"]))
            turned = [
                {"op": "rotary", "match": name, "head_size": (name, 0, heads), "to": "pairs"}
                for name in sources
                if any(part in name for part in first.permute_layer_names or [""])
            ]
            return turned + _ops(rest, operations[1:], sources, targets, shape)
        case ["Concatenate", "Interleave"] if first.dim == operations[1].dim:
            groups = {"axis": first.dim, "groups": (source, first.dim, "1"), **equal}
            return [{"op": "fuse", "from": sources, "to": target, **groups}]
        case ["Interleave"] if first.inverse:
            halves, both = [f"{source}_first", f"{source}_second"], {"axis": first.dim, **equal}
            return [
                {"op": "split", "from": source, "to": halves, **both},
                {
                    "op": "fuse",
                    "from": halves,
                    "to": target,
                    "groups": (source, first.dim, "2"),
                    **both,
                },
            ]
        case [] | ["_IdentityOp"]:
            return rename
    raise InexpressibleError(f"no op does {' then '.join(kinds)}")


def _without_common_end(old, new):
    pairs = zip(old.split(".")[::-1], new.split(".")[::-1], strict=False)
    length = len(".".join(part for part, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return old[: len(old) - length], new[: len(new) - length]
