"""Files in the formats from before PyTorch 1.6, judged by what torch.load makes of them."""

import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import ray_reshard
from ray_reshard.core.errors import IncompleteCheckpointError, ReshardError
from tests.interop.test_torch import VALUES, every_kind_of_tensor
from tests.support.torch_files import saved_as_tar, saved_in_2017
from tests.support.torch_ranks import assert_same_tensors, llama, logits

PYTHON_2 = Path(__file__).parents[1] / "data/python-2"


def save(value, path, **options):
    path.parent.mkdir(exist_ok=True)
    torch.save(value, path, _use_new_zipfile_serialization=False, **options)
    return path


def through_torch(source, tmp_path, **options):
    ray_reshard.convert(source, tmp_path / "out", to="torch", **options)
    return torch.load(tmp_path / "out/pytorch_model.bin", weights_only=True)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("name", ["a.pt", "a.ckpt"])
def test_every_dtype_and_view(protocol, name, tmp_path):
    tensors = every_kind_of_tensor()
    tensors["tied"] = tensors["float32"]
    source = save(tensors | VALUES, tmp_path / name, pickle_protocol=protocol)
    loaded = through_torch(source, tmp_path)
    assert {name: loaded.pop(name) for name in VALUES} == VALUES
    assert_same_tensors(loaded, tensors)
    assert loaded["tied"].data_ptr() == loaded["float32"].data_ptr()


@pytest.mark.parametrize("pad", range(4))
def test_data_at_any_alignment_is_cast_and_averaged(pad, tmp_path):
    weight = torch.randn(300, 70)
    source = save({"w": weight, "t": weight.t(), "pad": "x" * (pad + 2)}, tmp_path / "a.pt")
    expected = {"w": weight.bfloat16(), "t": weight.t().bfloat16()}
    ray_reshard.convert(source, tmp_path / "cast", to="safetensors", dtype="bf16")
    ray_reshard.average([source, source], tmp_path / "mean", to="safetensors", dtype="bf16")
    for target in ("cast", "mean"):
        assert_same_tensors(load_file(tmp_path / target / "model.safetensors"), expected)


def test_a_file_of_python_2(tmp_path):
    source = PYTHON_2 / "training.pth.tar"
    loaded = through_torch(source, tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("__main__.Old", type("Old", (), {}), raising=False)
        expected = torch.load(source, weights_only=False, encoding="latin1")
    for name in ("arr", "old", "args"):
        del expected[name]
    assert loaded.pop("é") == expected.pop("é")
    assert loaded.pop("optimizer").keys() == expected.pop("optimizer").keys()
    assert_same_tensors(loaded.pop("state_dict"), expected.pop("state_dict"))
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0, check_dtype=False)


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
@pytest.mark.parametrize("saved", [saved_in_2017, saved_as_tar])
def test_the_earliest_files(saved, tmp_path):
    source = tmp_path / "a.pth"
    source.write_bytes(saved(np.arange(20, dtype=np.float32)))
    assert_same_tensors(through_torch(source, tmp_path), torch.load(source, weights_only=False))


def test_parts_with_an_index_on_s3(s3, tmp_path):
    model = llama(tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path / "src")
    state = model.state_dict()
    file_of = {name: f"pytorch_model-{n % 3 + 1:05}-of-00003.bin" for n, name in enumerate(state)}
    for file in set(file_of.values()):
        save(
            {name: state[name] for name in state if file_of[name] == file}, tmp_path / "src" / file
        )
    (tmp_path / "src/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": file_of}))
    ray_reshard.convert(s3.upload(tmp_path / "src", "src"), tmp_path / "out", to="hf")
    published = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(logits(published), logits(model))


def test_an_early_bert_with_its_old_names(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    config = transformers.BertConfig(num_hidden_layers=1, vocab_size=101, **sizes)
    model = transformers.BertForMaskedLM(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    config.architectures = ["BertForMaskedLM"]
    config.save_pretrained(tmp_path / "src")
    state = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in model.state_dict().items()
        if name != "cls.predictions.decoder.bias"
    }
    state["bert.embeddings.position_ids"] = torch.arange(512).expand(1, -1)
    save(state, tmp_path / "src/pytorch_model.bin")
    ray_reshard.convert(tmp_path / "src", tmp_path / "out", to="hf")
    published = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "out")
    assert torch.equal(logits(published), logits(model))


def test_files_of_ranks(tmp_path):
    weight = torch.randn(4, 6)
    for rank, part in enumerate(weight.chunk(3, dim=1)):  # Each saves all of the storage.
        save({"w": part}, tmp_path / f"src/rank_{rank}.pt")
    layout = tmp_path / "layout.yaml"
    layout.write_text("mesh: {tp: 3}\nrules: [{match: w, shard: [null, tp]}]")
    loaded = through_torch(tmp_path / "src", tmp_path, source_layout=layout)
    assert_same_tensors(loaded, {"w": weight})


def test_no_storage_is_read_to_open_a_file(tmp_path):
    source = save({str(n): torch.ones(1 << 20) for n in range(8)}, tmp_path / "a.pt")
    ray_reshard.inspect(source)
    tracemalloc.start()
    ray_reshard.inspect(source)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_no_code_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    source = save({"w": torch.ones(2), "hook": Payload()}, tmp_path / "a.pt")
    assert list(through_torch(source, tmp_path)) == ["w"]
    assert not (tmp_path / "ran").exists()


def test_a_save_in_progress_is_told_from_a_damaged_one(tmp_path):
    source = save({"w": torch.ones(9), "b": torch.ones(3)}, tmp_path / "a.pt")
    whole = source.read_bytes()
    for length in (n for n in range(len(whole)) if whole[n - 1 : n] != b"."):
        source.write_bytes(whole[:length])
        with pytest.raises(IncompleteCheckpointError, match=r"a\.pt"):
            ray_reshard.inspect(source)


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("several objects", lambda data: data * 2),
        ("3 stray bytes", lambda data: data + b"abc"),
        ("not where the sizes before it say", lambda data: data[:-44] + b"\1" + data[-43:]),
        (r"Net.*state_dict\(\)", lambda _: (PYTHON_2 / "module.pth").read_bytes()),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(cause, change, tmp_path):
    source = save({"w": torch.ones(9)}, tmp_path / "a.pt")
    source.write_bytes(change(source.read_bytes()))
    with pytest.raises(ReshardError, match=rf"a\.pt.*{cause}"):
        ray_reshard.inspect(source)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "odd",
    [
        lambda: torch.ones(3, dtype=torch.complex128),
        lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
        lambda: torch.eye(3).to_sparse(),
    ],
)
def test_a_tensor_that_cannot_be_cut_is_named(odd, tmp_path):
    source = save({"w": torch.ones(2), "odd": odd()}, tmp_path / "a.pt")
    with pytest.raises(ReshardError, match="Tensor 'odd'"):
        ray_reshard.inspect(source)
