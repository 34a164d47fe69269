import math
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ray_reshard.core import shape_algebra as algebra

shapes = st.lists(st.integers(1, 6), max_size=5).map(tuple)


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (algebra.left_products, [[2, 8, 32]], (2, 16, 512)),
        (algebra.right_products, [[2, 8, 32]], (512, 256, 32)),
        (algebra.from_left_products, [[2, 16, 512]], (2, 8, 32)),
        (algebra.from_right_products, [[512, 256, 32]], (2, 8, 32)),
        (algebra.unify_products, [[2, 4, 16], [8, 16]], (2, 4, 8, 16)),
        (algebra.unify_shapes, [[8, 4], [2, 16]], (2, 4, 4)),
        (algebra.unify_shapes, [[2, 4], [4, 2]], (2, 2, 2)),
        (algebra.unify_shapes, [[8, 1], [1, 8]], (1, 8, 1)),
        (algebra.unify_shapes, [[], []], ()),
        (algebra.unify_shapes, [[], [1, 1]], (1, 1)),
        (algebra.expand_products, [[512, 256, 32], [512, 32, 8]], (512, 256, 32, 8)),
        (algebra.expand_shape, [[2, 8, 32], [16, 4, 8]], (2, 8, 4, 8)),
        (algebra.expand_shape, [[2, 8, 32], [2, 4, 8]], (2, 4, 2, 4, 8)),
        (algebra.expand_shape, [[], [1]], (1,)),
    ],
)
def test_known_results(function, arguments, expected):
    assert function(*arguments) == expected


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (algebra.left_products, [[2, 0]]),
        (algebra.right_products, [[-1, 2]]),
        (algebra.from_left_products, [[2, 3, 6]]),
        (algebra.from_left_products, [[0, 4]]),
        (algebra.from_right_products, [[4, 0]]),
        (algebra.unify_products, [[0, 4], [4]]),
        (algebra.unify_shapes, [[2, 3], [3, 2]]),
        (algebra.unify_shapes, [[4], [8]]),
        (algebra.expand_shape, [[6], [4]]),
        (algebra.expand_shape, [[4], [8]]),
    ],
)
def test_what_has_no_refinement(function, arguments):
    with pytest.raises(algebra.NoRefinementError):
        function(*arguments)


@settings(derandomize=True)
@given(shapes)
def test_inverses_give_the_shape_back(shape):
    assert algebra.from_left_products(algebra.left_products(shape)) == shape
    assert algebra.from_right_products(algebra.right_products(shape)) == shape


def factorisations(number):
    if number == 1:
        return [()]
    factors = [factor for factor in range(2, number + 1) if number % factor == 0]
    return [(factor, *rest) for factor in factors for rest in factorisations(number // factor)]


def refines(fine, coarse):
    """Whether multiplying neighbours of `fine` can give `coarse`."""
    if not coarse:
        return not fine
    return any(
        math.prod(fine[:count]) == coarse[0] and refines(fine[count:], coarse[1:])
        for count in range(1, len(fine) + 1)
    )


@pytest.mark.parametrize("total", [16, 24, 36])
def test_unify_finds_the_coarsest_refinement_whenever_there_is_one(total):
    every = factorisations(total)
    for first, second in product(every, repeat=2):
        if common := [fine for fine in every if refines(fine, first) and refines(fine, second)]:
            assert algebra.unify_shapes(first, second) == min(common, key=len)
            assert algebra.expand_shape(first, second) == min(common, key=len)
        else:
            with pytest.raises(algebra.NoRefinementError):
                algebra.unify_shapes(first, second)
