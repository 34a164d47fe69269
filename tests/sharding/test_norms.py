import math
from itertools import product

import msgspec
import pytest

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.documents import parse_yaml
from ray_reshard.core.dtypes import BY_NAME
from ray_reshard.core.errors import LayoutError
from ray_reshard.core.mesh import Mesh
from ray_reshard.core.placement import Placement
from ray_reshard.core.tensor import Tensor
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.sharding.norms import Norm, SizedNorm, require_uncut

MESH = Mesh.of({"fsdp": 2, "tp": 2, "one": 1})


def arranged(name, shape, *shard, storage=()):
    checkpoint = Checkpoint("ranks", "src", tensors={name: Tensor.zeros(shape, BY_NAME["float32"])})
    return Arrangement(checkpoint, MESH, {name: Placement(MESH, shard, storage=storage)})


@pytest.mark.parametrize("name", ["ln.weight", "ln.bias"])
@pytest.mark.parametrize("axes", [("tp",), ("fsdp", "tp")])
def test_a_cut_of_a_normalised_axis_is_refused_with_the_reason(name, axes):
    with pytest.raises(LayoutError, match=rf"'{name}'.*mesh axis 'tp'.*mean and variance"):
        require_uncut([Norm("*.weight", "*.bias")], arranged(name, (8,), axes))


@pytest.mark.parametrize(
    ("allowed", "norm"),
    [
        (arranged("g", (8,), ("fsdp",)), Norm("g")),
        (arranged("g", (8,), (), storage=("tp",)), Norm("g")),
        (arranged("g", (8,), ("one",)), Norm("g")),
        (arranged("g", (4, 8), ("tp",), ()), Norm("g")),
        (arranged("other", (8,), ("tp",)), Norm("g")),
    ],
)
def test_storage_cuts_and_cuts_before_the_normalised_axes_are_allowed(allowed, norm):
    assert require_uncut([norm], allowed) is None


def test_gamma_is_aligned_from_the_right():
    with pytest.raises(LayoutError, match="axis 1 of an input that is normalised from axis 1"):
        require_uncut([Norm("g", begin_norm_axis=-2)], arranged("g", (4, 8), ("tp",), ()))
    with pytest.raises(LayoutError, match=r"has 2 dimensions.*only 1"):
        require_uncut([Norm("g", input_rank=1)], arranged("g", (4, 8), (), ()))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (b"{gamma: g, begin_norm_axis: 3}", "from -3 to 2"),
        (b"{gamma: g, input_rank: 2, begin_norm_axis: -3}", "from -2 to 1"),
        (b"{gamma: g, axis: 1}", "unknown field `axis`"),
    ],
)
def test_a_wrong_declaration_names_its_key(text, problem):
    with pytest.raises(LayoutError, match=problem):
        parse_yaml(text, Norm, "layout.yaml", LayoutError)


def test_mindspores_example_has_five_strategies():
    norm = SizedNorm(Norm("g", "b", 3, 2), (4, 6, 32), (32,), (32,), 4)
    cuts = [strategy.input_cuts for strategy in norm.strategies(4)]
    assert cuts == [(1, 1, 1), (1, 2, 1), (2, 1, 1), (2, 2, 1), (4, 1, 1)]


def test_a_strategy_on_every_device():
    strategy = SizedNorm(Norm("g", "b", 3, 1), (8, 6, 4), (6, 4), (4,), 2).strategy((4, 1, 1), 4)
    assert msgspec.to_builtins(strategy) == {
        "input_cuts": (4, 1, 1),
        "gamma_cuts": (1, 1),
        "beta_cuts": (1,),
        "device_matrix": (4, 1, 1),
        "input_map": (2, 1, 0),
        "gamma_map": (1, 0),
        "beta_map": (0,),
        "statistics_shape": (8, 1, 1),
        "statistics_map": (2, -1, -1),
        "repeats": 1,
        "bytes_per_device": 2 * (48 + 48 + 2 + 2 + 24 + 4),
    }


def test_spare_devices_form_a_last_axis_and_shift_the_maps():
    strategy = SizedNorm(Norm("g"), (4, 6, 8), (6, 8), None, 4).strategy((2, 3, 1), 12)
    assert (strategy.device_matrix, strategy.repeats) == ((2, 3, 1, 2), 2)
    assert (strategy.input_map, strategy.statistics_map) == ((3, 2, 1), (3, 2, -1))
    assert (strategy.gamma_cuts, strategy.gamma_map, strategy.beta_map) == ((3, 1), (2, 1), None)
    assert strategy.bytes_per_device == 4 * (32 + 32 + 4 + 4 + 16)


@pytest.mark.parametrize("devices", [1, 6, 8, 12])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_exactly_the_enumerated_cuts_are_accepted(devices, axis):
    shape = (4, 6, 8)
    norm = SizedNorm(Norm("g", None, 3, axis), shape, (8,), None, 4)
    valid = []
    for cuts in product(range(1, 7), repeat=3):
        even = all(length % parts == 0 for length, parts in zip(shape, cuts, strict=True))
        if even and devices % math.prod(cuts) == 0 and set(cuts[axis:]) == {1}:
            valid.append(cuts)
        else:
            with pytest.raises(LayoutError, match="cannot be cut"):
                norm.strategy(cuts, devices)
    assert [strategy.input_cuts for strategy in norm.strategies(devices)] == valid
