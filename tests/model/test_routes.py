"""The result of --to hf does not depend on the formats that a model passed through."""

import pytest

from tests.support.routes import try_route


@pytest.mark.parametrize("first", range(0, 120, 20))
def test_a_route_gives_the_direct_result_or_is_refused(tmp_path, first):
    results = [try_route(seed, tmp_path / str(seed)) for seed in range(first, first + 20)]
    assert sum(result is not None for result in results) >= 5
