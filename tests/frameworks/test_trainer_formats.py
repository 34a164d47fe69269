"""torch_checkpointing's and Megatron-FSDP's folders. tests/interop has the libraries make them."""

import numpy as np
import pytest

import ray_reshard
from ray_reshard import ReshardError
from ray_reshard.core.errors import IncompleteCheckpointError
from tests.support import megatron_files as megatron
from tests.support.models import Bench, arrays
from tests.support.tensors import assert_same_bits
from tests.support.torch_files import save
from tests.support.trainer_files import save_checkpointing, save_megatron_fsdp

# The last stage has a copy of the embedding, and one of its three ranks has no row of it.
WEIGHTS = arrays({"a.b.embedding": (4, 3), "a.weight": (5, 2), "b.weight": (7,)})
MOMENTS = {"state.b.weight.exp_avg": WEIGHTS["b.weight"], "state.b.weight.step": np.ones((), "f4")}
STAGES = {"a.": [1, 0], "b.": [2, 3, 4]}
LLAMA = megatron.hugging_face_model()


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.fixture
def step(tmp_path):
    items = {"model": WEIGHTS, "optimizer": MOMENTS}
    return save_checkpointing(tmp_path / "step-3", items, STAGES, {"train_state": {"step": 3}})


def test_the_ranks_of_each_stage_are_joined(step):
    expected = WEIGHTS | {f"optimizer.{name}": array for name, array in MOMENTS.items()}
    assert_same_bits(ray_reshard.load(step), expected)
    assert ray_reshard.inspect(step).values == {"train_state.step": 3}


def test_stages_that_disagree_on_a_weight_are_refused(step, bench):
    file, rows = step / "model_2.pt", WEIGHTS["a.b.embedding"][:2].tobytes()
    file.write_bytes(file.read_bytes().replace(rows, bytes(len(rows))))
    with pytest.raises(ReshardError, match=r"a\.b\.embedding"):
        bench.convert(step)


def test_a_missing_file_stops_only_what_needs_it(step, bench):
    (step / "optimizer_3.pt").unlink()
    assert_same_bits(bench.whole(step), WEIGHTS)
    with pytest.raises(IncompleteCheckpointError, match=r"optimizer_3.pt is missing.*--drop-opt"):
        bench.convert(step, to="dcp")
    (step / "model_4.pt").unlink()
    with pytest.raises(IncompleteCheckpointError, match=r"model_4\.pt is missing"):
        bench.convert(step)


@pytest.mark.parametrize("state", [{}, {"b.weight": np.zeros(2, "f4")}])
def test_a_file_of_another_save_is_refused(step, bench, state):
    save(step / "model_3.pt", state)
    with pytest.raises(ReshardError, match=r"a\.b\.embedding|b\.weight"):
        bench.convert(step)


@pytest.mark.parametrize("inside", ["", "iter_0000003"])
@pytest.mark.parametrize("experts", [False, True])
def test_megatron_fsdp_becomes_its_model(bench, tmp_path, inside, experts):
    model = megatron.hugging_face_model(experts=experts)
    sizes = {"num_experts": megatron.EXPERTS, "moe_router_topk": 2} if experts else {}
    source = save_megatron_fsdp(tmp_path / "run", model, tensor_model_parallel_size=2, **sizes)
    assert_same_bits(bench.whole(source / inside, to="hf"), model)


def test_its_moments_follow_to_another_framework(bench, tmp_path):
    moments = arrays({name: array.shape for name, array in LLAMA.items()}, seed=500)
    source = save_megatron_fsdp(tmp_path / "run", LLAMA, moments)
    found = ray_reshard.load(bench.convert(source, to="dcp", names="state_dict"))
    assert_same_bits({name: found[f"optimizer.state.{name}.exp_avg"] for name in LLAMA}, moments)
    assert found["optimizer.state.lm_head.weight.step"] == 3


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"split": False, "tensor_model_parallel_size": 2}, "rows of 2 tensor-parallel ranks"),
        ({"pipeline_model_parallel_size": 2, "num_layers": 8}, "pipeline stages"),
    ],
)
def test_what_its_names_do_not_tell_is_refused(bench, tmp_path, settings, cause):
    with pytest.raises(ReshardError, match=cause):
        bench.convert(save_megatron_fsdp(tmp_path / "run", LLAMA, **settings), to="hf")
