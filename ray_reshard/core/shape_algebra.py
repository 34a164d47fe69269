"""Common refinements of shapes, found through their running products."""

import operator
from collections.abc import Sequence
from itertools import accumulate, pairwise

from ray_reshard.core.arrays import Shape


class NoRefinementError(ValueError):
    """The shapes have no common refinement, as [2, 3] and [3, 2] have none."""


def left_products(shape: Sequence[int]) -> Shape:
    """[2, 8, 32] gives [2, 16, 512]."""
    if any(length < 1 for length in shape):
        raise NoRefinementError(f"{list(shape)} has a length below 1")
    return tuple(accumulate(shape, operator.mul))


def right_products(shape: Sequence[int]) -> Shape:
    """[2, 8, 32] gives [512, 256, 32]."""
    return left_products(shape[::-1])[::-1]


def from_left_products(products: Sequence[int]) -> Shape:
    pairs = list(pairwise((1, *products)))
    if any(product < 1 or product % before for before, product in pairs):
        raise NoRefinementError(f"{list(products)} is no list of running products")
    return tuple(product // before for before, product in pairs)


def from_right_products(products: Sequence[int]) -> Shape:
    return from_left_products(products[::-1])[::-1]


def unify_products(first: Sequence[int], second: Sequence[int]) -> Shape:
    """Merge two lists of left products of one total: [2, 4, 16], [8, 16] give [2, 4, 8, 16]."""
    if (1, *first)[-1] != (1, *second)[-1]:
        raise NoRefinementError(f"{list(first)} and {list(second)} have different totals")
    return _merge_ascending(first, second)


def unify_shapes(first: Sequence[int], second: Sequence[int]) -> Shape:
    """Return the coarsest shape that refines both: [8, 4] and [2, 16] give [2, 4, 4]."""
    return from_left_products(unify_products(left_products(first), left_products(second)))


def expand_products(products: Sequence[int], by: Sequence[int]) -> Shape:
    """Merge two lists of right products, of which `by` may have the smaller total."""
    if max(by, default=1) > max(products, default=1):
        raise NoRefinementError(f"{list(by)} reaches past the total of {list(products)}")
    return _merge_ascending(products[::-1], by[::-1])[::-1]


def expand_shape(shape: Sequence[int], by: Sequence[int]) -> Shape:
    """Refine the tail of `shape`: [2, 8, 32] by [16, 4, 8] gives [2, 8, 4, 8]."""
    return from_right_products(expand_products(right_products(shape), right_products(by)))


def _merge_ascending(first: Sequence[int], second: Sequence[int]) -> Shape:
    if min((*first, *second), default=1) < 1:
        raise NoRefinementError(f"{list(first)} or {list(second)} has an entry below 1")
    # A length of 1 repeats a product, and keeps its place in the refinement.
    return tuple(
        product
        for product in sorted({*first, *second})
        for _ in range(max(first.count(product), second.count(product)))
    )
