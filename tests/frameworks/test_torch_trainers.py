"""The folders of DeepSpeed, verl and Trainer, in cases that the reference checkpoints lack."""

import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.errors import DamagedCheckpointError, ReshardError, UnsupportedError
from tests.support.shared import shared_path
from tests.support.tensors import assert_same_bits, load_whole, random_bits
from tests.support.torch_files import Named, dtensor, in_rows, save, save_dcp

SHAPES = {"two": (2,), "seven": (7,), "matrix": (5, 3), "none": (0, 4), "last": (2, 3, 2)}
PARAMETERS = {name: random_bits(shape, seed=len(name)) for name, shape in SHAPES.items()}
MOMENTS = {name: random_bits(shape, seed=99) for name, shape in SHAPES.items()}
FROZEN = random_bits((3, 3), np.float16)
WEIGHT = random_bits((7, 4))


def merged(source, tmp_path, **options):
    ray_reshard.convert(str(source), str(tmp_path / "merged"), **options)
    return load_whole(tmp_path / "merged")


def padded(array, multiple):
    return np.pad(array.ravel(), (0, -array.size % multiple), constant_values=7)


def zero_2_partitions(arrays, ranks, alignment):
    flat = np.concatenate([padded(array, alignment) for array in arrays.values()])
    return np.split(padded(flat, 2 * ranks), ranks)


def zero_3_partitions(arrays, ranks):
    return list(np.hstack([padded(array, ranks).reshape(ranks, -1) for array in arrays.values()]))


def save_zero(folder, stage, ranks, alignment=1):
    step = folder / "global_step3"
    model = {
        "module": {"count": np.array(5), "frozen": FROZEN if stage < 3 else FROZEN[0, :0]},
        "buffer_names": ["count"],
        "param_shapes": [SHAPES],
        "shared_params": {"tied": "matrix"},
        "frozen_param_shapes": {"frozen": FROZEN.shape},
    }
    for rank in range(ranks):
        if stage == 3:
            weights, moments = (zero_3_partitions(a, ranks)[rank] for a in (PARAMETERS, MOMENTS))
            keys, state = ("fp32_flat_groups", "optimizer_state_dict"), {}
            fragments = {
                "frozen_param_fragments": {"frozen": zero_3_partitions({0: FROZEN}, ranks)[rank]}
            }
            save(step / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt", model | fragments)
        else:
            weights, moments = (
                zero_2_partitions(arrays, ranks, alignment)[rank]
                for arrays in (PARAMETERS, MOMENTS)
            )
            keys = ("single_partition_of_fp32_groups", "base_optimizer_state")
            state = {"param_alignment_paddings": [[-a.size % alignment for a in MOMENTS.values()]]}
            save(step / "mp_rank_00_model_states.pt", model)
        inner = {"state": {0: {"exp_avg": moments, "step": np.array(3, np.float32)}}}
        state |= {keys[0]: [weights], keys[1]: inner, "partition_count": ranks}
        name = f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        save(step / name, {"optimizer_state_dict": state})
    (folder / "latest").write_bytes(b"\xef\xbb\xbfglobal_step3\r\n")
    return step


@pytest.mark.parametrize(
    ("stage", "ranks", "alignment"), [(3, 4, 1), (3, 12, 1), (3, 1, 1), (2, 4, 1), (2, 12, 8)]
)
def test_zero_padding_is_not_read_as_data(tmp_path, stage, ranks, alignment):
    save_zero(tmp_path / "src", stage, ranks, alignment)
    expected = PARAMETERS | {f"{name}.exp_avg": moment for name, moment in MOMENTS.items()}
    expected |= {"frozen": FROZEN, "tied": PARAMETERS["matrix"], "count": np.array(5)}
    assert_same_bits(merged(tmp_path / "src", tmp_path), expected)


def test_the_step_count_of_zero_is_neither_summed_nor_cut(tmp_path):
    ray_reshard.convert(str(save_zero(tmp_path / "src", 3, 4)), str(tmp_path / "out"), fsdp=2)
    assert '"optimizer.state.0.step":3.0' in "".join(
        (tmp_path / "out/manifest.json").read_text().split()
    )


LAST = "zero_pp_rank_3_mp_rank_00_optim_states.pt"
ZERO_FAULTS = {
    f"{LAST} is missing": lambda step: (step / LAST).unlink(),
    "saved with ZeRO, but has no": lambda step: [f.unlink() for f in step.glob("*optim*")],
    "rank_4.*not of one save": lambda step: (step / LAST.replace("3", "4")).touch(),
    "'global_step3', which is missing": lambda step: step.rename(step.parent / "other"),
    "tensor or pipeline": lambda step: (step / "mp_rank_01_model_states.pt").touch(),
    "with pipeline": lambda step: (step / "layer_01-model_00-model_states.pt").touch(),
    "expert": lambda step: (step / "layer_0_expert_1_mp_rank_00_model_states.pt").touch(),
    "NVMe": lambda step: (step / "offloaded_tensors").mkdir(),
    "but its parameters 9": lambda step: save(
        step / "mp_rank_00_model_states.pt",
        {"param_shapes": [dict.fromkeys(SHAPES, ()) | {"two": (5,)}]},
    ),
}


@pytest.mark.parametrize("cause", ZERO_FAULTS)
def test_what_deepspeed_saved_otherwise_is_refused_by_name(tmp_path, cause):
    ZERO_FAULTS[cause](save_zero(tmp_path / "src", 2, 4))
    with pytest.raises(ReshardError, match=cause):
        merged(tmp_path / "src", tmp_path)


def save_verl(folder, state_of, ranks=4):
    for rank in range(ranks):
        save(folder / f"model_world_size_{ranks}_rank_{rank}.pt", state_of(rank))
        save(folder / f"optim_world_size_{ranks}_rank_{rank}.pt", {"w": WEIGHT[:1]})
    return folder


def hybrid(rank):
    rows = WEIGHT[4 * (rank % 2) :][:4]
    return {"w": dtensor(rows, WEIGHT.shape, (None, 0), divmod(rank, 2)), "plain": FROZEN}


def test_verl_with_hybrid_sharding(tmp_path, caplog):
    source = save_verl(tmp_path / "src", hybrid)
    (source / "huggingface").mkdir()
    (source / "huggingface/tokenizer.json").write_text("{}")
    assert_same_bits(merged(source, tmp_path), {"w": WEIGHT, "plain": FROZEN})
    assert (tmp_path / "merged/tokenizer.json").read_text() == "{}"
    assert "optim_world_size_4_rank_0.pt" in caplog.text


def test_plain_tensors_of_verl_that_differ_are_refused(tmp_path):
    source = save_verl(tmp_path / "src", lambda rank: hybrid(rank) | {"plain": WEIGHT[rank // 3]})
    with pytest.raises(ReshardError, match=r"'plain'.*same on every rank"):
        merged(source, tmp_path)


def test_a_partial_dtensor_is_refused(tmp_path):
    partial = [Named("torch.distributed.tensor.Partial")()]
    source = save_verl(tmp_path / "src", lambda r: {"w": dtensor(WEIGHT, (7, 4), partial, [r])})
    with pytest.raises(UnsupportedError, match=r"'w'.*Partial"):
        merged(source, tmp_path)


def test_verl_needs_every_rank(tmp_path):
    source = save_verl(tmp_path / "src", hybrid)
    with pytest.raises(UnsupportedError, match="one rank's share"):
        merged(source / "model_world_size_4_rank_0.pt", tmp_path)
    (source / "model_world_size_4_rank_3.pt").unlink()
    with pytest.raises(DamagedCheckpointError, match=r"rank_3\.pt is missing"):
        merged(source, tmp_path)


def test_a_trainers_folder_gives_its_weights(tmp_path, caplog):
    save_dcp(tmp_path / "src/pytorch_model_fsdp_0", {"model.w": in_rows(WEIGHT, 7)})
    save_dcp(tmp_path / "src/optimizer_0", {"optimizer.m": in_rows(WEIGHT, 7)})
    save(tmp_path / "src/training_args.bin", Named("transformers.TrainingArguments")())
    assert_same_bits(merged(tmp_path / "src", tmp_path), {"model.w": WEIGHT})
    assert "optimizer_0/" in caplog.text


def test_a_trainers_optimizer_goes_to_a_target_that_trains(tmp_path):
    run, source = shared_path("fixtures/torch/dcp_fsdp2_3ranks_adamw/src"), tmp_path / "src"
    ray_reshard.convert(run, source / "pytorch_model_fsdp_0", to="dcp", fsdp=2, exclude=["optim.*"])
    ray_reshard.convert(run, source / "optimizer_0", to="dcp", fsdp=2, include=["optim.*"])
    assert ray_reshard.convert(source, tmp_path / "out", to="deepspeed").optimizer.in_target
    ray_reshard.convert(run, tmp_path / "direct", to="deepspeed")
    assert ray_reshard.diff(tmp_path / "out", tmp_path / "direct").equal
    assert (
        ray_reshard.inspect(tmp_path / "out").values
        == ray_reshard.inspect(tmp_path / "direct").values
    )
