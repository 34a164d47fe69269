"""torch itself writes the sources and loads the targets."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers import AutoModelForCausalLM

import ray_reshard
from ray_reshard.core.dtypes import DTYPES
from tests.support import torch_jobs
from tests.support.torch_ranks import assert_same_tensors, llama, logits, run_ranks, train


def convert(source, target, **options):
    ray_reshard.convert(str(source), str(target), **options)
    return target


def every_kind_of_tensor():
    bits = torch.randint(0, 2, (6, 32), dtype=torch.uint8, generator=torch.manual_seed(0))
    noise = torch.randn(6, 8, 5)
    return {
        **{dtype.name: bits.clone().view(getattr(torch, dtype.name)) for dtype in DTYPES},
        "permuted": noise.permute(2, 0, 1),
        "gapped": noise[1::2, 3:, 2],
        "expanded": noise[0, 0].expand(3, 5),
        "parameter": torch.nn.Parameter(noise[4]),
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 3),
    }


VALUES = {"none": None, "big": 2**70, "text": "é", "bytes": b"", "set": {1}, "tuple": (0.5, [1])}


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_what_is_written(tmp_path, mmap):
    tensors = every_kind_of_tensor()
    torch.save(tensors | VALUES, tmp_path / "a.pt")
    target = convert(tmp_path / "a.pt", tmp_path / "out", to="torch")
    loaded = torch.load(target / "pytorch_model.bin", weights_only=True, mmap=mmap)
    assert {name: loaded.pop(name) for name in VALUES} == VALUES
    assert_same_tensors(loaded, tensors)


def test_each_rank_loads_its_own_file(tmp_path):
    weight = torch.randn(7, 3)
    save_file({"w": weight}, tmp_path / "a.safetensors")
    target = convert(tmp_path / "a.safetensors", tmp_path / "out", to="torch", fsdp=3)
    for rank, chunk in enumerate(weight.chunk(3)):
        loaded = torch.load(target / f"rank-{rank:05}.pt", weights_only=True, mmap=True)
        assert_same_tensors(loaded, {"w": chunk})


def test_dcp_loads_what_is_written_and_the_other_way_round(tmp_path):
    tensors = {name: tensor.detach() for name, tensor in every_kind_of_tensor().items()}
    dcp.save({"a.b": tensors, "list": [VALUES]}, checkpoint_id=tmp_path / "src")
    target = convert(tmp_path / "src", tmp_path / "out", to="dcp", fsdp=4)
    dcp_to_torch_save(target, tmp_path / "a.pt")
    loaded = torch.load(tmp_path / "a.pt", weights_only=False)
    assert loaded["list"] == [VALUES]
    assert_same_tensors(loaded["a.b"], tensors)


def test_an_optimizer_resumes_from_nested_state(tmp_path):
    def start(seed):
        model = llama(seed, tie_word_embeddings=True)
        return model, torch.optim.AdamW(model.parameters(), lr=0.01 + seed)

    model, optimizer = start(0)
    train(model, optimizer, range(2))
    torch.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, tmp_path / "a.pt")
    expected = train(model, optimizer, range(2, 5))
    target = convert(tmp_path / "a.pt", tmp_path / "out", to="torch")
    state = torch.load(target / "pytorch_model.bin", weights_only=True)
    head, embedding = (state["model"][f"{n}.weight"] for n in ("lm_head", "model.embed_tokens"))
    assert head.data_ptr() == embedding.data_ptr()
    model, optimizer = start(1)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optim"])
    assert train(model, optimizer, range(2, 5)) == expected


def test_transformers_loads_files_with_an_index(tmp_path):
    llama().save_pretrained(tmp_path / "src")
    target = convert(tmp_path / "src", tmp_path / "out", to="torch", max_shard_size=30_000)
    assert len(list(target.glob("pytorch_model-*.bin"))) > 2
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(target)), logits(llama()))


def test_a_torch_save_file_past_4_gib(tmp_path):
    """`skip_data` leaves holes for the data, so the file takes no room."""
    with torch.serialization.skip_data():
        huge = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage(0)).resize_(4 << 30)
        torch.save({"huge": huge, "after": torch.empty(5)}, tmp_path / "a.pt")
    start = torch._C.PyTorchFileReader(str(tmp_path / "a.pt")).get_record_offset("data/1")
    with open(tmp_path / "a.pt", "r+b") as file:
        file.seek(start)
        file.write(torch.arange(5.0).numpy().tobytes())
    target = convert(tmp_path / "a.pt", tmp_path / "out", include=["after"])
    assert_same_tensors(load_file(target / "model.safetensors"), {"after": torch.arange(5.0)})


def test_training_goes_on_from_two_ranks_to_three(tmp_path):
    run_ranks(2, torch_jobs.train_and_save_midway, tmp_path)
    target = convert(tmp_path / "saved", tmp_path / "out", to="dcp", fsdp=3)
    run_ranks(3, torch_jobs.resume, target, tmp_path / "resumed.pt")
    expected = torch.load(tmp_path / "losses.pt")[3:]
    assert torch.load(tmp_path / "resumed.pt") == pytest.approx(expected, rel=1e-6)


def test_training_starts_from_safetensors(tmp_path):
    model = llama()
    model.save_pretrained(tmp_path / "src")
    target = convert(tmp_path / "src", tmp_path / "out", to="dcp", fsdp=3)
    run_ranks(3, torch_jobs.train_from_weights, target, tmp_path / "losses.pt")
    expected = train(model, torch.optim.AdamW(model.parameters(), lr=0.01), range(4))
    assert torch.load(tmp_path / "losses.pt") == pytest.approx(expected, rel=1e-6)
