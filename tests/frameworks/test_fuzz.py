"""Seeded damage to real files: each input ends in a result or in an error written for the user."""

import contextlib
import os
import pickle
import pickletools
import random
import re
import shutil
import tracemalloc
import zipfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from ray_reshard.containers.options import ReadOptions
from ray_reshard.containers.pickles.reader import load_bytes, load_file
from ray_reshard.containers.pickles.state import flatten
from ray_reshard.core.coverage import prove_complete
from ray_reshard.core.errors import ReshardError
from ray_reshard.stages.finding import read_checkpoint
from ray_reshard.storage.local import LocalStore
from tests.support.megatron_files import hugging_face_model
from tests.support.models import arrays
from tests.support.shared import shared_path
from tests.support.torch_files import in_rows, save_dcp, saved, saved_as_tar, saved_in_2017, zipped
from tests.support.trainer_files import save_checkpointing, save_megatron_fsdp

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "150"))
MAX_MEMORY = 32 << 20
EXTREMES = (b"\0", b"\xff", b"\x7f", b"\xff" * 4, b"\xff" * 8, b"\0" * 4, b"9" * 20, b"-1")
VALUES = (
    None,
    -1,
    0,
    1,
    3,
    2**40,
    2**70,
    0.5,
    "",
    "../x",
    (),
    (0,),
    (2**40, 2**40, 0),
    [],
    {},
    b"",
)
SMALL = arrays({"a.weight": (5, 2), "b.weight": (7,), "b.step": ()})
MADE_HERE = {
    "torch_checkpointing": lambda folder: save_checkpointing(
        folder, {"model": SMALL}, {"a.": [0, 1], "b.": [0, 2]}, {"train_state": {"step": 3}}
    ),
    "fsdp_dtensor": lambda folder: save_megatron_fsdp(folder, hugging_face_model()),
}
OPERANDS = [pickle.dumps(value, 3)[2:-1].split(b"q")[0] for value in VALUES]


def with_bytes_damaged(data, rng):
    """Mostly near the ends, where headers and directories are."""
    for _ in range(rng.choice((1, 1, 2, 5))):
        near = rng.randrange(min(len(data), 3000) or 1)
        at = rng.choice((near, max(0, len(data) - near), rng.randrange(len(data) or 1)))
        new = rng.choice((rng.choice(EXTREMES), rng.randbytes(1), rng.randbytes(1), b""))
        data = data[:at] + new + data[at + rng.choice((len(new), len(new), len(new), 1)) :]
    return data


def with_a_value_replaced(data, rng, opcodes):
    """The pickle mostly stays sound, so the damage reaches whatever interprets it."""
    at, end = rng.choice(opcodes)
    return data[:at] + rng.choice([*OPERANDS, b"h" + rng.randbytes(1)]) + data[end:]


def value_opcodes(data):
    operations = list(pickletools.genops(data))
    return [
        (at, end)
        for (opcode, _, at), (_, _, end) in pairwise(operations)
        if not opcode.stack_before and opcode.stack_after and opcode.name != "MARK"
    ]


def survive(attempt, damages):
    """Count the refusals. Memory is traced in one round of ten, as tracing is slow."""
    refused = 0
    for seed in range(ROUNDS):
        damaged = damages(random.Random(seed))
        if seed % 10 == 0:
            tracemalloc.start()
        try:
            attempt(damaged)
        except ReshardError:
            refused += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak < MAX_MEMORY
    return refused


def opener(case, pattern, tmp_path):
    """Return one file's bytes, and a function that opens the checkpoint with others instead."""
    source = tmp_path / "src"
    if case in MADE_HERE:
        MADE_HERE[case](source)
    else:
        shutil.copytree(
            shared_path(f"fixtures/torch/{case}/src"), source, copy_function=shutil.copyfile
        )
    path = min(source.rglob(pattern))

    def attempt(data):
        path.write_bytes(data)
        prove_complete(read_checkpoint(LocalStore(), str(source), ReadOptions())[0])

    return path, attempt


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickles(protocol, tmp_path):
    value = {"a": [{"b": np.arange(3), "c": np.float32(1)}, {1, 2}, (b"x", 2**70)], 1: ["é", 0.5]}
    sound, path = pickle.dumps(value, protocol), tmp_path / "a.pkl"

    def attempt(data):
        path.write_bytes(data)
        with contextlib.suppress(ReshardError):
            flatten(load_file(LocalStore().stat(str(path))), "x", lambda i: bool(i.state))
        flatten(load_bytes(data, "x"), "x", lambda instance: bool(instance.state))

    opcodes = value_opcodes(sound)
    assert survive(attempt, lambda rng: with_bytes_damaged(sound, rng))
    assert survive(attempt, lambda rng: with_a_value_replaced(sound, rng, opcodes))


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        ("torch_save_tied_views", "*.bin"),
        ("dcp_edge_cases", ".metadata"),
        ("dcp_edge_cases", "__1_1.distcp"),
        ("dcp_safetensors_2x2", "*.safetensors"),
        ("hf_llama_sharded", "*.safetensors"),
        ("hf_llama_sharded", "*.index.json"),
        ("torch_checkpointing", "metadata.pkl"),
        ("fsdp_dtensor", "*.distcp"),
    ],
)
def test_damaged_bytes(case, pattern, tmp_path):
    path, attempt = opener(case, pattern, tmp_path)
    sound = path.read_bytes()
    assert survive(attempt, lambda rng: with_bytes_damaged(sound, rng))


LEGACY = {
    "python-2": (Path(__file__).parents[1] / "data/python-2/training.pth.tar").read_bytes(),
    "views": saved_in_2017(np.arange(20, dtype=np.float32)),
    "tar": saved_as_tar(np.arange(20, dtype=np.float32)).rstrip(b"\0"),
}


@pytest.mark.parametrize("case", LEGACY)
def test_torch_save_files_from_before_the_zip(case, tmp_path):
    sound, path = LEGACY[case], tmp_path / "model.pt"

    def attempt(data):
        path.write_bytes(data)
        prove_complete(read_checkpoint(LocalStore(), str(path), ReadOptions())[0])

    attempt(sound)
    opcodes = []
    for start in (match.start() for match in re.finditer(b"\x80\x02", sound)):
        with contextlib.suppress(ValueError):  # Those two bytes may also be data.
            opcodes += [(start + at, start + end) for at, end in value_opcodes(sound[start:])]
    assert survive(attempt, lambda rng: with_bytes_damaged(sound, rng))
    assert survive(attempt, lambda rng: with_a_value_replaced(sound, rng, opcodes))


def test_the_metadata_of_one_rank_among_several(tmp_path):
    weight = np.arange(24, dtype=np.float32).reshape(8, 3)
    for rank in range(4):
        shape, chunks = in_rows(weight, 2)
        tensors = {"w": (shape, [chunks[rank % 2]]), "norm": in_rows(weight[0], 1)}
        save_dcp(tmp_path, tensors, {"step": saved(3)}, file_of=lambda _, r=rank: f"__{r}_0.distcp")
        path = (tmp_path / ".metadata").rename(tmp_path / f"__{rank}.metadata")

    def attempt(data):
        path.write_bytes(data)
        prove_complete(read_checkpoint(LocalStore(), str(tmp_path), ReadOptions())[0])

    attempt(sound := path.read_bytes())
    opcodes = value_opcodes(sound)
    assert survive(attempt, lambda rng: with_bytes_damaged(sound, rng))
    assert survive(attempt, lambda rng: with_a_value_replaced(sound, rng, opcodes))


@pytest.mark.parametrize("case", ["dcp_edge_cases", "torch_checkpointing", "fsdp_dtensor"])
def test_wrong_values_in_the_metadata_of_a_distributed_checkpoint(case, tmp_path):
    path, attempt = opener(case, "*metadata*", tmp_path)
    sound = path.read_bytes()
    opcodes = value_opcodes(sound)
    assert survive(attempt, lambda rng: with_a_value_replaced(sound, rng, opcodes))


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        ("torch_save_tied_views", "*.bin"),
        ("verl_fsdp2_3ranks", "*.pt"),
        ("torch_checkpointing", "model_*.pt"),
        ("deepspeed_zero2_3ranks", "*optim_states.pt"),
        ("deepspeed_zero3_3ranks", "*model_states.pt"),
    ],
)
def test_wrong_values_in_a_torch_save_file(case, pattern, tmp_path):
    path, attempt = opener(case, pattern, tmp_path)
    with zipfile.ZipFile(path) as archive:
        records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    sound = records["data.pkl"]
    opcodes = value_opcodes(sound)

    def damage(rng):
        return zipped(records | {"data.pkl": with_a_value_replaced(sound, rng, opcodes)})

    assert survive(attempt, damage)
