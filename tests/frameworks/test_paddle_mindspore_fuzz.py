"""A damaged file is read or refused with a message, and never raises anything else."""

import os
import random
import shutil

import pytest

from ray_reshard.containers.options import ReadOptions
from ray_reshard.core.coverage import prove_complete
from ray_reshard.core.errors import ReshardError
from ray_reshard.stages.finding import read_checkpoint
from ray_reshard.storage.local import LocalStore
from tests.support.shared import shared_path

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "120"))
FILES = [
    ("mindspore/dp_mp_both_dims", "strategy.ckpt"),
    ("mindspore/optimizer_shard_adam", "strategy.json"),
    ("mindspore/pipeline_2stages", "strategy/ckpt_strategy_rank_4.ckpt"),
    ("mindspore/bf16_safetensors_no_redundancy", "strategy.ckpt"),
    ("mindspore/dp_mp_both_dims", "rank_0/net-3_100.ckpt"),
    ("paddle/static_pp2_tp2_adam", "model_dist0.pdattr"),
    ("paddle/static_pp2_tp2_adam", "model_dist0.pdparams"),
    ("paddle/legacy_tp2_fp16", "dist_attr_rank0.pdattr"),
    ("paddle/legacy_tp2_fp16", "model_state_rank0.pdmodel"),
    ("paddle/dcp_mesh2x2_pp_uneven", "0.metadata"),
    ("paddle/dcp_mesh2x2_pp_uneven", "0_0.distcp"),
    ("paddle/dcp_flat_safetensors", "0.metadata"),
]
SPLICES = [b"\xff" * 9 + b"\x01", b"\xff\xff\xff\x7f", b"\x00", b"\x01", b"-1", b"9", b"N", b"]"]


def damaged(data, rng):
    at = rng.randrange(len(data))
    match rng.randrange(6):
        case 0:
            return data[:at]
        case 1:
            return data[:at] + data[at + rng.randint(1, 8) :]
        case 2:
            splice = rng.choice(SPLICES)
            return data[:at] + splice + data[at + len(splice) :]
        case 3:
            return data[:at] + rng.randbytes(1) + data[at + 1 :]
    return data[:at] + bytes([(data[at] + rng.choice([-2, -1, 1, 2])) % 256]) + data[at + 1 :]


@pytest.mark.parametrize(("case", "name"), FILES)
def test_damage_is_read_or_refused(case, name, tmp_path):
    reference = shared_path(f"fixtures/{case}/src")
    source = shutil.copytree(reference, tmp_path / "src", copy_function=shutil.copyfile)
    data, rng, refused = (source / name).read_bytes(), random.Random(f"{case}/{name}"), 0
    for _ in range(ROUNDS):
        (source / name).write_bytes(damaged(data, rng))
        try:
            prove_complete(read_checkpoint(LocalStore(), str(source), ReadOptions())[0])
        except ReshardError:
            refused += 1
    assert refused > ROUNDS // 5
