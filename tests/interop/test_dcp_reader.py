"""`dcp.load` through our reader, judged by torch's own tensors. test_resuming.py resumes runs."""

import os
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import ray_reshard
from ray_reshard.core.errors import ReshardError
from tests.support.torch_ranks import assert_same_tensors, llama, run_ranks, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

CUTS = [(Shard(0), Shard(1)), (Replicate(), Shard(0)), (Shard(1), Shard(1)), (Replicate(),) * 2]


def load(state, source, **options):
    dcp.load(state, storage_reader=ray_reshard.dcp_reader(source, **options))
    return state


def saved(tensors, folder):
    save_file(tensors, folder / "a.safetensors")
    return folder / "a.safetensors"


def mixtral(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "vocab_size": 20, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads))


def trained(seed, rate, steps, decay=0.3):
    model = llama(seed)
    matrices, vectors = ([p for p in model.parameters() if (p.ndim > 1) == m] for m in (1, 0))
    groups = [{"params": matrices, "weight_decay": decay}, {"params": vectors}]
    optimizer = torch.optim.AdamW(groups, rate)
    train(model, optimizer, range(steps))
    return model, optimizer


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, (model, optimizer) = tmp_path_factory.mktemp("run"), trained(0, 0.01, 2)
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optim": moments}, checkpoint_id=folder / "dcp")
    model.config.save_pretrained(folder / "dcp")
    ray_reshard.convert(folder / "dcp", folder / "megatron", to="megatron", tp=2)
    return folder, model, optimizer


@pytest.mark.parametrize("model", [mixtral, lambda seed: llama(seed, tie_word_embeddings=True)])
@pytest.mark.parametrize("nest", [dict, lambda w: {"model": w}, lambda w: {"app": {"model": w}}])
def test_a_published_model_fills_a_live_one(model, nest, tmp_path):
    original, live = model(0), model(1)
    original.save_pretrained(tmp_path)
    load(nest(live.state_dict()), tmp_path)
    assert_same_tensors(live.state_dict(), original.state_dict())


@pytest.mark.parametrize("flattened", [False, True])
@pytest.mark.parametrize(("source", "names"), [("megatron", None), ("dcp", "state_dict")])
def test_the_optimizer_arrives_however_it_is_nested(source, names, flattened, run):
    folder, *original = run
    options = StateDictOptions(flatten_optimizer_state_dict=flattened)
    weights, moments = get_state_dict(*trained(1, 0.5, 1, decay=0.7), options=options)
    state = load({"model": weights, "optim": moments}, folder / source, names=names)
    expected = dict(zip(state, get_state_dict(*original, options=options), strict=True))
    assert_same_tensors(state["model"], expected["model"])
    assert_same_state(state["optim"], expected["optim"])


def assert_same_state(found, expected):
    if isinstance(expected, torch.Tensor):
        assert torch.equal(found, expected)
    elif isinstance(expected, dict):
        for key, value in expected.items():
            assert_same_state(found[key], value)
    elif isinstance(expected, list) and isinstance(expected[0], dict):
        assert_same_state(*(dict(enumerate(groups)) for groups in (found, expected)))
    else:
        assert sorted(found) == sorted(expected) if type(expected) is list else found == expected


def test_other_groups_are_warned_of(run, caplog):
    folder, (model, alike) = run[0], trained(1, 0.5, 0)
    for optimizer, warns in (alike, False), (torch.optim.AdamW(model.parameters()), True):
        weights, moments = get_state_dict(model, optimizer)
        load({**weights, "optimizer": moments}, folder / "megatron")
        assert ("groups are not those" in caplog.text) == warns


def test_a_state_that_is_built_from_the_metadata(run):
    state = _load_state_dict_from_keys(storage_reader=ray_reshard.dcp_reader(run[0] / "megatron"))
    assert [group["lr"] for group in state.pop("optimizer")["param_groups"]] == [0.01, 0.01]
    weights = run[1].state_dict()
    assert_same_tensors({name: state[name] for name in weights}, weights)


def test_a_plain_save_keeps_its_keys_and_objects(tmp_path):
    others = {"step": 7, "seen": Counter(a=2), "rng": (1, torch.arange(3)), "empty": torch.ones(0)}
    dcp.save({"w": torch.ones(2), "others": [others]}, checkpoint_id=tmp_path)
    blank = {"step": 0, "seen": Counter(a=0), "rng": (), "empty": torch.ones(0)}
    (found,) = load({"w": torch.zeros(2), "others": [blank]}, tmp_path)["others"]
    assert (found["step"], found["seen"], found["rng"][1].tolist()) == (7, {"a": 2}, [0, 1, 2])
    with pytest.raises(CheckpointException, match=r"Missing key.*model\.w"):
        load({"model": {"w": torch.zeros(2)}}, tmp_path)


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_runs(tmp_path):
    dcp.save({"w": torch.ones(2), "hook": Payload(tmp_path / "ran")}, checkpoint_id=tmp_path / "a")
    with pytest.raises(CheckpointException, match=r"'hook'.*add_safe_globals"):
        load({"hook": None}, tmp_path / "a")
    assert not (tmp_path / "ran").exists()


def test_tensors_of_any_dtype_and_strides_are_filled_and_others_in_place(tmp_path):
    weight = torch.randn(5, 7).bfloat16()
    source = saved({name: weight.clone() for name in "abcd"} | {"n": torch.tensor(3)}, tmp_path)
    around = torch.zeros(7, 7, dtype=torch.bfloat16)
    state = {"a": around[1:6], "b": torch.zeros(5, 7), "c": around.new_zeros(7, 5).t()}
    state |= {"d": torch.nn.Parameter(around.new_zeros(5, 7)), "n": torch.tensor(0)}
    assert load(state, source).pop("n") == 3
    assert all(torch.equal(tensor.bfloat16(), weight) for tensor in state.values())
    assert not around[[0, 6]].any()
    around.untyped_storage().resize_(0)  # FSDP frees its tensors so.


@pytest.mark.parametrize(
    ("state", "named"),
    [
        (lambda w: {"a": w, "absent": w.clone()}, "Missing key.*absent"),
        (lambda w: {"a": w[:1]}, "Size mismatch"),
        (lambda w: {"a": w, "b": w}, "the live model ties"),
        (lambda w: {"a": w, "model": {"a": w.clone()}}, "would both be loaded"),
        (lambda w: {"codes": w}, "dequantize"),
        (lambda w: {"b": w.half()}, "too large"),
    ],
)
def test_what_does_not_fit_is_an_error(state, named, tmp_path):
    ones = torch.ones(2, 2)
    source = saved({"a": ones, "b": ones * 1e6, "codes": ones.to(torch.int8)}, tmp_path)
    with pytest.raises(CheckpointException, match=named):
        load(state(torch.zeros(2, 2)), source)


def test_mistakes_are_refused_at_once(tmp_path):
    with pytest.raises(ReshardError, match="does not exist"):
        ray_reshard.dcp_reader(tmp_path / "absent")
    with pytest.raises(ReshardError, match="no option 'tp'"):
        ray_reshard.dcp_reader(tmp_path, tp=2)


def test_options_shape_the_tensors_and_another_id_is_another_source(tmp_path):
    weight, state = torch.randn(3, 3), {"v": torch.zeros(3, 3)}
    reader = ray_reshard.dcp_reader({"w": weight}, rename="w=v", dtype="bf16")
    dcp.load(state, storage_reader=reader)
    assert torch.equal(state["v"], weight.bfloat16().float())
    dcp.load(state, storage_reader=reader, checkpoint_id=saved({"w": -weight}, tmp_path))
    assert torch.equal(state["v"], -weight.bfloat16().float())


def on_a_mesh(folder, url, environment):
    os.environ.update(environment)
    mesh, expected = init_device_mesh("cpu", (2, 2)), torch.load(folder / "expected.pt")
    for source, cuts in ((folder / "tp", CUTS), (url, [(Shard(0), Shard(0))])):
        state = {
            name: distribute_tensor(torch.zeros_like(whole), mesh, cuts[n % len(cuts)])
            for n, (name, whole) in enumerate(expected.items())
        }
        load(state, source)
        assert_same_tensors(
            {name: tensor.full_tensor() for name, tensor in state.items()}, expected
        )
    dist.barrier()


def test_ranks_of_any_mesh_read_only_their_own_boxes(s3, proxy, tmp_path):
    expected = {f"w{n}": torch.randn(1031, 515) for n in range(8)} | {"few": torch.randn(1, 3)}
    torch.save(expected, tmp_path / "expected.pt")
    rules = [{"match": "w*", "shard": [None, "tp"]}, {"match": "*"}]
    ray_reshard.convert(expected, tmp_path / "tp", layout={"mesh": {"tp": 5}, "rules": rules})
    dcp.save(expected, checkpoint_id=tmp_path / "dcp")
    environment = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    run_ranks(4, on_a_mesh, tmp_path, s3.upload(tmp_path / "dcp", "dcp"), environment)
    reads = [request for request in proxy.requests if request.is_read]
    held = sum(tensor.nbytes for tensor in expected.values())
    assert held <= sum(request.received for request in reads) <= 1.1 * held
