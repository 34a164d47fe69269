"""Random layouts, and what plain numpy says that each rank holds under them."""

import itertools
import math

import numpy as np
from hypothesis import strategies as st

shapes = st.lists(st.sampled_from([0, 1, 1, 2, 3, 4, 5, 6, 7, 12, 13]), max_size=4).map(tuple)


@st.composite
def layouts(draw, shapes_by_name):
    """A layout file's content, with one rule for each tensor."""
    sizes = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3).filter(_few_ranks))
    mesh = dict(zip("abc", sizes, strict=False))
    rules = [draw(_rules(name, shape, mesh)) for name, shape in shapes_by_name.items()]
    return {"mesh": mesh, "uneven": draw(st.sampled_from(["chunk", "balanced"])), "rules": rules}


def _few_ranks(sizes):
    return math.prod(sizes) <= 12


@st.composite
def _rules(draw, name, shape, mesh):
    rule = {"match": name, "shard": [[] for _ in shape], "only": {}}
    for axis in draw(st.permutations(list(mesh))):
        use = draw(st.sampled_from([*range(len(shape)), *range(len(shape)), "only", None]))
        if use == "only":
            rule["only"][axis] = draw(st.integers(-mesh[axis], mesh[axis] - 1))
        elif use is not None:
            rule["shard"][use].append(axis)
    cut = next((length for length, axes in zip(shape, rule["shard"], strict=True) if axes), 0)
    fitting = [weights for weights in ([1, 1], [2, 1], [4, 1, 1]) if cut % sum(weights) == 0]
    if cut and fitting and draw(st.booleans()):
        rule["sections"] = draw(st.sampled_from(fitting))
    return rule


def expected_ranks(tensors, layout):
    mesh, rules = layout["mesh"], {rule["match"]: rule for rule in layout["rules"]}
    ranks = []
    for position in itertools.product(*map(range, mesh.values())):
        at = dict(zip(mesh, position, strict=True))
        ranks.append(
            {
                name: _shard(array, rules[name], mesh, at, layout["uneven"])
                for name, array in tensors.items()
                if all(at[a] == i % mesh[a] for a, i in rules[name].get("only", {}).items())
            }
        )
    return ranks


def _shard(array, rule, mesh, at, uneven):
    weights = rule.get("sections", [1])
    for dimension, axes in enumerate(rule["shard"]):
        if axes:
            sizes = [mesh[axis] for axis in axes]
            part = np.ravel_multi_index([at[axis] for axis in axes], sizes)
            edges = np.cumsum(weights)[:-1] * array.shape[dimension] // sum(weights)
            sections = np.split(array, edges, dimension)
            cuts = [_split(each, math.prod(sizes), dimension, uneven)[part] for each in sections]
            array, weights = np.concatenate(cuts, dimension), [1]
    return array


def _split(array, parts, dimension, uneven):
    if uneven == "balanced":
        return np.array_split(array, parts, dimension)
    size = math.ceil(array.shape[dimension] / parts)
    return np.split(array, [size * part for part in range(1, parts)], dimension)
