"""`open` with the real torch: its tensors as results, as sources, and read on demand."""

import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import ray_reshard
from ray_reshard import ReshardError
from ray_reshard.opening import Opened
from ray_reshard.options import Options
from ray_reshard.runtime import arrays
from ray_reshard.serving.lazy_tensors import LazyTensor
from ray_reshard.serving.shares import ShareReader
from tests.support.tiny_models import tiny_model

DTYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16),
    *(torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64),
]


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.flatten().clone().view(torch.uint8).tolist()


def assert_same(found, expected):
    assert {n: bits(t) for n, t in found.items()} == {n: bits(t) for n, t in expected.items()}


def test_every_dtype_arrives_as_safetensors_loads_it(tmp_path):
    state = {
        f"{dtype}-{shape}": (torch.rand(shape) * 9).round().to(dtype)
        for dtype in DTYPES
        for shape in [(), (0, 3), (5, 6)]
    }
    save_file(state, file := tmp_path / "model.safetensors")
    expected = load_file(file)
    for source in (file, state):
        assert_same(ray_reshard.load(source, framework="pt"), expected)
        with ray_reshard.open(source, "pt") as opened:
            assert_same(dict(opened.stream()), expected)
            for name, tensor in expected.items():
                assert opened.get_slice(name).dtype == tensor.dtype
                if tensor.numel() > 1:
                    assert bits(opened.get_slice(name)[1:, ::2]) == bits(tensor[1:, ::2])


def test_a_tensor_is_the_memory_that_was_read_into(monkeypatch):
    made, arrays_for = [], arrays._arrays_for

    def recording(*arguments, **keywords):
        made.extend(new := arrays_for(*arguments, **keywords))
        return new

    monkeypatch.setattr(arrays, "_arrays_for", recording)
    (found,) = ray_reshard.load({"w": torch.ones(4, 4).bfloat16()}, framework="pt").values()
    assert found.data_ptr() == made[-1].ctypes.data


def test_views_and_parameters_are_read_as_their_values():
    base = torch.arange(24.0).reshape(2, 3, 4)
    state = {
        "permuted": base.permute(2, 0, 1),
        "stepped": base[1, :, ::2],
        "expanded": base[0, 0].expand(3, 4),
        "parameter": torch.nn.Parameter(base.bfloat16()),
        "conjugate": torch.complex(base, base).conj(),
    }
    expected = {name: tensor.detach().resolve_conj() for name, tensor in state.items()}
    assert_same(ray_reshard.load(state, framework="pt"), expected)
    base.untyped_storage().resize_(0)  # As FSDP and offloading do. `numpy()` would forbid it.
    with pytest.raises(ReshardError, match=r"'permuted' .* its memory was freed"):
        ray_reshard.open(state)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_a_live_model_converts_to_what_it_saves(tmp_path, family):
    model = tiny_model(family, tie_word_embeddings=True).bfloat16()
    model.save_pretrained(saved := tmp_path / "saved")
    ray_reshard.convert(model.state_dict(), tmp_path / "ours", to="hf", config=saved)
    assert_same(*(load_file(tmp_path / name / "model.safetensors") for name in ("ours", "saved")))
    assert ray_reshard.diff(model.state_dict(), tmp_path / "ours").equal


def test_a_step_of_the_optimizer_during_a_stream_is_an_error():
    model = torch.nn.Linear(4, 4)
    model(torch.ones(4)).sum().backward()
    with ray_reshard.open(model.state_dict(), "pt") as opened:
        next(stream := opened.stream())
        torch.optim.SGD(model.parameters(), lr=1).step()
        with pytest.raises(ReshardError, match="would mix two states"):
            next(stream)
        assert_same(dict(opened.stream()), model.state_dict())


def test_what_holds_no_whole_values_is_refused_with_what_to_do():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        part = DTensor.from_local(torch.ones(2, 2), init_device_mesh("cpu", (1,)), [Shard(0)])
    finally:
        dist.destroy_process_group()
    for source, advice in [
        ({"w": part}, r"'w' .* DTensor.* full_tensor\(\)"),
        ({"w": torch.empty(2, device="meta")}, "Load it first"),
        ({"w": torch.eye(2).to_sparse()}, "to_dense"),
        ({"w": torch.nn.Linear(2, 2)}, "state_dict"),
        (torch.nn.Linear(2, 2), "state_dict"),
    ]:
        with pytest.raises(ReshardError, match=advice):
            ray_reshard.open(source)


def lazy(real, boxes):
    def read(box):
        boxes.append(box)
        return real[tuple(map(slice, box.start, box.stop))].clone()

    def fill(box, target):
        target[:] = read(box).view(-1).view(torch.uint8).numpy()
        return True

    return LazyTensor.of(tuple(real.shape), real.dtype, read, fill)


STEPS = [
    lambda t: t.narrow(0, len(t) // 2, len(t) - len(t) // 2),
    lambda t: t.narrow(-1, 0, t.shape[-1] // 2),
    lambda t: t[..., 1::2],
    lambda t: t[-1:].squeeze(0).unsqueeze(-1),
    lambda t: t.transpose(0, -1),
    lambda t: t.chunk(2, dim=-1)[-1],
    lambda t: t.reshape(-1),
    lambda t: t.reshape(1, *t.shape).expand(2, *t.shape),
    lambda t: t.unflatten(0, (2, -1)) if len(t) and not len(t) % 2 else t,
    lambda t: t.contiguous().view(torch.int16).view(t.dtype) if t.stride(-1) == 1 else t,
    lambda t: t.contiguous(),
    lambda t: t.to("cpu").data,
    lambda t: t.double(),
    lambda t: torch.cat([t, t]),
    lambda t: t[torch.arange(len(t)).flip(0)],
    lambda t: t if 0 in t.stride() else t.mul_(2),
]


@settings(max_examples=300)
@given(steps=st.lists(st.sampled_from(STEPS), max_size=5), inference=st.booleans())
def test_a_lazy_tensor_behaves_as_a_real_one(steps, inference):
    with torch.inference_mode(inference):
        real = torch.arange(4 * 6 * 8.0).reshape(4, 6, 8)
        ours = first = lazy(real.clone(), [])
        theirs = real
        for step in steps:
            ours, theirs = step(ours), step(theirs)
        assert torch.equal(torch.empty(theirs.shape, dtype=theirs.dtype).copy_(ours), theirs)
        assert torch.equal(torch.empty_like(theirs).copy_(ours), theirs)
        assert ours.tolist() == theirs.tolist()
        assert np.array_equal(first.numpy(), real.numpy())


def test_a_lazy_tensor_reads_only_the_box_of_a_view():
    boxes = []
    tensor = lazy(torch.zeros(4, 6, 8), boxes)
    torch.empty(4, 3).copy_(tensor[2].narrow(0, 3, 3).t().chunk(2)[1])
    assert [str(box) for box in boxes] == ["[2:3, 3:6, 4:8]"]


@pytest.mark.parametrize(
    ("layers", "experts", "wasted"),
    [(range(8), range(8), 0), (range(4, 8), range(8), 0), (range(8), range(2, 6), 2)],
    ids=["tp", "pp", "ep"],
)
def test_a_ranks_share_is_read_ahead_and_about_once(monkeypatch, layers, experts, wasted):
    names = {(i, e): f"layers.{i}.experts.{e}.weight" for i in range(8) for e in range(8)}
    state = {name: torch.rand(8, 8) for name in names.values()}
    opened, asked, waited = Opened.of(state, Options()), [], []
    read = opened.read

    def counting(wanted):
        is_waited_for = threading.current_thread() is threading.main_thread()
        (waited if is_waited_for else asked).extend(wanted)
        return read(wanted)

    monkeypatch.setattr(opened, "read", counting)
    own = {names[i, e] for i in layers for e in experts}
    for name, tensor in ShareReader(opened, {name: name for name in state}, 1024).tensors():
        if name in own:
            assert torch.equal(tensor[:, 4:], state[name][:, 4:])
    assert len(waited) == 1
    assert len(own) <= len(waited) + len(asked) <= len(own) + 8 * wasted
