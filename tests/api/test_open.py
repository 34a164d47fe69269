"""`open` gives what `convert` would write, and reads no more than it is asked for."""

import gc
import json
import os
import random
import shutil
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from safetensors import safe_open

import ray_reshard
from ray_reshard import ReshardError
from ray_reshard.containers.dcp import reader as dcp_reader
from ray_reshard.options import SCHEMES
from ray_reshard.storage import local
from tests.support import vllm
from tests.support.llama import save_llama
from tests.support.models import Bench, llama
from tests.support.routes import save_adapter
from tests.support.tensors import assert_same_bits, load_whole, random_bits, save_file
from tests.support.torch_files import in_rows, save_dcp

MIB = 1 << 20
EMBEDDING, UP = "model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.fixture
def reads(monkeypatch):
    """The length of each read of a local file."""
    lengths, read_into = [], local._Reader.read_into

    def counting(reader, offset, buffer):
        lengths.append(len(buffer))
        read_into(reader, offset, buffer)

    monkeypatch.setattr(local._Reader, "read_into", counting)
    return lengths


def finite_llama(**sizes):
    tensors, config = llama(**{"hidden": 256, "ffn": 512, "head": 64, "heads": 4} | sizes)
    draw = np.random.default_rng(0)
    return {n: draw.standard_normal(a.shape, np.float32) for n, a in tensors.items()}, config


def in_every_way(source, **options):
    with ray_reshard.open(source, **options) as opened:
        yield dict(opened.stream())
        yield {name: opened.get_tensor(name) for name in reversed(opened.keys())}
    yield ray_reshard.load(source, **options)


@pytest.fixture(scope="module")
def megatron(tmp_path_factory):
    bench = Bench(tmp_path_factory.mktemp("megatron"))
    model = bench.source(*finite_llama(layers=1))
    return model, bench.convert(model, to="megatron", tp=2)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"to": "hf", "dtype": "bf16"},
        {"names": "state_dict", "memory": "64KiB"},
        {"to": "hf", "adapter": True, "memory": "1MiB"},
        *({"to": "hf", "quantize": scheme, "memory": "1MiB"} for scheme in SCHEMES),
    ],
    ids=str,
)
def test_the_tensors_are_those_that_convert_writes(megatron, bench, tmp_path, options):
    model, source = megatron
    if "adapter" in options:
        options = options | {"adapter": save_adapter(tmp_path / "lora", model, random.Random(0))}
    target = bench.convert(source, **options)
    for found in in_every_way(source, **options):
        assert_same_bits(found, load_whole(target))
    with ray_reshard.open(source, **options) as opened:
        assert opened.config == json.loads((target / "config.json").read_text())


@pytest.mark.parametrize(
    "options",
    [{"tp": 2, "pp": 1}, {"fsdp": 3}, {"tp": 2, "fuse": True}, {"tp": 2, "quantize": "int4"}],
    ids=str,
)
def test_a_rank_has_the_tensors_of_its_file(megatron, bench, options):
    for rank, expected in enumerate(bench.ranks(megatron[1], **options)):
        for found in in_every_way(megatron[1], rank=rank, **options):
            assert_same_bits(found, expected)


def test_a_rank_has_another_frameworks_names_and_cuts(megatron, bench):
    target = bench.convert(megatron[0], to="vllm", tp=2)
    for rank, expected in enumerate(vllm.ranks_in(target)):
        assert_same_bits(ray_reshard.load(megatron[1], to="vllm", tp=2, rank=rank), expected)


@pytest.fixture(scope="module")
def sliced(tmp_path_factory):
    """Open checkpoints whose pieces are cut, transposed, fused and computed, with their values."""
    bench = Bench(tmp_path_factory.mktemp("sliced"))
    shapes = {"cube": (5, 6, 7), "scalar": (), "empty": (3, 0), "flags": (9,)}
    odd = {name: random_bits(shape, np.float16) for name, shape in shapes.items()}
    odd["flags"] = odd["flags"] > 0
    rules = [{"match": "cube", "shard": [None, "tp", None]}, {"match": "*"}]
    cut = bench.convert(bench.source(odd), layout={"mesh": {"tp": 3}, "rules": rules})
    model = bench.source(*finite_llama(layers=1))
    turned = [{"op": "transpose", "match": UP}]
    cases = [(cut, {}, odd), (model, {"transforms": turned}, {UP: load_whole(model)[UP].T})]
    for options in ({"tp": 2, "fuse": True}, {"tp": 2, "quantize": "fp8-channel"}):
        cases.append((model, options | {"rank": 1}, bench.ranks(model, **options)[1]))
    for options in ({"to": "hf", "quantize": scheme} for scheme in ("fp8", "int4", "nvfp4")):
        cases.append((model, options, bench.whole(model, **options)))
    return [(ray_reshard.open(source, **options), values) for source, options, values in cases]


@settings(max_examples=400)
@given(data=st.data())
def test_a_slice_is_numpys(sliced, data):
    opened, values = data.draw(st.sampled_from(sliced))
    name = data.draw(st.sampled_from(sorted(values)))
    index = data.draw(basic_indices(values[name].shape, allow_newaxis=True))
    part = opened.get_slice(name)
    assert (part.shape, part.dtype) == (values[name].shape, values[name].dtype)
    found = part[index]
    assert_same_bits({name: found}, {name: np.asarray(values[name][index])})
    assert found.flags.c_contiguous
    assert found.flags.writeable


def test_a_slice_describes_itself_as_safetensors_does(tmp_path):
    save_llama(tmp_path)
    with (
        safe_open(tmp_path / "model.safetensors", "np") as theirs,
        ray_reshard.open(tmp_path) as ours,
    ):
        assert sorted(ours.keys()) == theirs.keys()
        for name in ours.keys():  # noqa: SIM118
            one, other = ours.get_slice(name), theirs.get_slice(name)
            assert (one.get_shape(), one.get_dtype()) == (other.get_shape(), other.get_dtype())


@pytest.mark.parametrize(
    ("index", "error"),
    [
        *((index, IndexError) for index in (64, -65, (0, 0, 0), (..., ...))),
        *((index, TypeError) for index in ([0, 1], np.array([0]), True, 0.5, "a", slice(0.5))),
        (slice(None, None, 0), ValueError),
    ],
    ids=str,
)
def test_other_indices_are_refused(tmp_path, index, error):
    save_llama(tmp_path)
    with ray_reshard.open(tmp_path) as opened, pytest.raises(error):
        opened.get_slice(EMBEDDING)[index]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"framework": "jax"}, '"np" for numpy'),
        ({"tp": 2}, "ranks 0 to 1"),
        ({"tp": 2, "rank": 2}, "ranks 0 to 1"),
        ({"quantise": "fp8"}, "no option 'quantise'.* quantize,"),
        ({"overwrite": True}, "no option 'overwrite'"),
        ({"to": "nothing"}, "nothing"),
        ({"memory": "1KiB"}, "at least 64"),
    ],
)
def test_mistakes_are_named(tmp_path, arguments, message):
    save_llama(tmp_path)
    with pytest.raises(ReshardError, match=message), ray_reshard.open(tmp_path, **arguments) as f:
        f.get_tensor(EMBEDDING)


def test_torch_is_asked_for_where_it_is_missing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ReshardError, match="needs torch"):
        ray_reshard.open(tmp_path, "pt")


def test_a_missing_name_is_a_key_error_that_names_the_nearest(tmp_path):
    save_llama(tmp_path)
    with ray_reshard.open(tmp_path) as opened:
        assert "norm.weight" not in opened
        with pytest.raises(KeyError, match=r"nearest name is 'model\.norm\.weight'") as raised:
            opened.get_tensor("norm.weight")
    assert isinstance(raised.value, ReshardError)


def test_opening_reads_metadata_and_a_slice_its_own_rows(bench, reads):
    tensors, config = llama(hidden=256, ffn=4096, vocab=8192, tied=True)
    # The last stage has a copy of the embedding to compare, and the folder has checksums.
    source = bench.convert(bench.source(tensors, config), tp=2, pp=2)
    reads.clear()
    with ray_reshard.open(source, to="hf") as opened:
        assert sum(reads) < 5 * (64 << 10)  # The start of each file.
        for name, index, copies in [
            (UP, np.s_[100:164], 1),
            (UP, np.s_[::-512], 1),
            (EMBEDDING, np.s_[4000:4200], 3),
        ]:
            reads.clear()
            assert_same_bits({name: opened.get_slice(name)[index]}, {name: tensors[name][index]})
            assert sum(reads) == copies * tensors[name][index].nbytes


def test_a_bucket_is_read_in_few_requests_and_each_rank_takes_its_share(bench, s3, proxy):
    tensors, config = llama(layers=4, hidden=1024, head=64, ffn=1024, vocab=4096)
    size = sum(array.nbytes for array in tensors.values())
    url = s3.upload(bench.convert(bench.source(tensors, config), to="megatron", tp=2), "run")
    with ray_reshard.open(url, to="hf") as opened:
        assert sum(request.received for request in proxy.requests) < size / 100
        proxy.requests.clear()
        assert_same_bits(dict(opened.stream()), tensors)
    assert sum(request.is_read for request in proxy.requests) < len(tensors)
    source = s3.upload(bench.source(tensors, config), "model")
    proxy.requests.clear()
    parts = [ray_reshard.load(source, fsdp=4, rank=rank)[UP] for rank in range(4)]
    assert_same_bits({UP: np.concatenate(parts)}, {UP: tensors[UP]})
    assert sum(request.received for request in proxy.requests) < 1.1 * size


def test_single_reads_from_a_bucket_sample_its_checksums_as_they_grow(bench, s3):
    tensors, config = llama(hidden=512, head=64, ffn=1024, vocab=2048)
    url = s3.upload(bench.convert(bench.source(tensors, config), tp=2), "run")
    with ray_reshard.open(url) as opened:
        assert_same_bits({name: opened.get_tensor(name) for name in tensors}, tensors)


def many_tensors(folder, count=48, size=MIB):
    tensors = {f"t{n:02}": random_bits((size // 1024, 256), seed=n) for n in range(count)}
    save_file(folder / "model.safetensors", tensors)
    return tensors


def test_a_stream_reads_ahead_and_stays_within_its_memory(tmp_path, reads):
    many_tensors(tmp_path)
    with ray_reshard.open(tmp_path, memory="8MiB") as opened:
        reads.clear()
        tracemalloc.start()
        for count, _ in enumerate(opened.stream(), 1):
            assert sum(reads) <= (count + 4) * MIB
            while sum(reads) < min(count + 2, 48) * MIB:  # They are read with no help from us.
                threading.Event().wait(0.001)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 10 * MIB


@pytest.mark.parametrize("ending", ["dropped", "closed", "raised"])
def test_a_stream_that_is_left_half_way_leaves_no_thread(tmp_path, ending):
    many_tensors(tmp_path, 16)
    before, opened = set(threading.enumerate()), ray_reshard.open(tmp_path, memory="8MiB")
    next(stream := opened.stream())
    assert set(threading.enumerate()) - before
    if ending == "dropped":
        del stream
        gc.collect()
    elif ending == "raised":
        with pytest.raises(ZeroDivisionError):
            stream.throw(ZeroDivisionError())
    else:
        opened.close()
    assert not set(threading.enumerate()) - before
    if ending != "closed":
        assert len(dict(opened.stream())) == 16


def test_nothing_is_read_after_closing(tmp_path):
    tensors = save_llama(tmp_path)
    with ray_reshard.open(tmp_path) as opened:
        part, begun, unbegun = opened.get_slice(UP), opened.stream(), opened.stream()
        name, kept = next(begun)
    opened.close()
    uses = [opened.keys, opened.stream, lambda: opened.get_tensor(UP), lambda: part[0]]
    for use in (*uses, lambda: next(begun), lambda: next(unbegun)):
        with pytest.raises(ReshardError, match="is closed"):
            use()
    assert_same_bits({name: kept}, {name: tensors[name]})


def test_threads_share_one_checkpoint(megatron, bench):
    options = {"to": "hf", "quantize": "nvfp4"}
    expected = bench.whole(megatron[0], **options)
    with ray_reshard.open(megatron[1], **options) as opened, ThreadPoolExecutor(6) as pool:
        streams = [pool.submit(lambda: dict(opened.stream())) for _ in range(3)]
        singly = dict(zip(expected, pool.map(opened.get_tensor, expected), strict=True))
        for found in (singly, *(stream.result() for stream in streams)):
            assert_same_bits(found, expected)


@pytest.mark.parametrize("change", ["rewritten", "replaced", "same time", "shortened", "removed"])
def test_a_file_that_changes_meanwhile_is_an_error(tmp_path, change):
    many_tensors(tmp_path, 16)
    file = tmp_path / "model.safetensors"
    os.utime(file, ns=(10**9, 10**9))
    other = file.read_bytes()[:-1] + b"!"
    with ray_reshard.open(tmp_path, memory="4MiB") as opened:
        next(stream := opened.stream())
        if change == "removed":
            file.unlink()
        elif change == "shortened":
            os.truncate(file, 8 * MIB)
        elif change == "rewritten":
            file.write_bytes(other)
        else:
            (new := tmp_path / "new").write_bytes(other)
            os.utime(new, ns=(10**9, 10**9 + (change == "replaced") * 10**9))
            new.replace(file)
        for read in (lambda: list(stream), lambda: opened.get_slice("t00")[0]):
            with pytest.raises(ReshardError, match=r"model\.safetensors"):
                read()


def test_an_object_that_changes_meanwhile_is_an_error(tmp_path, s3):
    save_llama(tmp_path / "one")
    save_llama(tmp_path / "other", layers=3)
    with ray_reshard.open(s3.upload(tmp_path / "one", "model")) as opened:
        s3.upload(tmp_path / "other", "model")
        with pytest.raises(ReshardError, match="changed"):
            opened.get_tensor(UP)


def test_a_wrong_prediction_is_put_right_in_the_middle_of_a_stream(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(dcp_reader, "MAX_CHUNKS_CHECKED_AHEAD", 1)
    tensors = {f"t{n}": random_bits((128, 128), seed=n) for n in range(6)}
    stored = {name: in_rows(array, 2) for name, array in tensors.items()}
    corner, chunk = stored["t4"][1][0]
    stored["t4"][1][0] = corner, np.asfortranarray(chunk)
    with ray_reshard.open(save_dcp(tmp_path / "src", stored), memory="128KiB") as opened:
        assert_same_bits(dict(opened.stream()), tensors)
    assert caplog.text.count("Planning again") == 1


def flip_a_bit(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("vocabulary", [100, 4096])
def test_a_false_tie_is_refused_by_each_read_that_relies_on_it(bench, vocabulary):
    tensors, config = llama(vocab=vocabulary)
    tensors["lm_head.weight"] = tensors[EMBEDDING].copy()
    tensors["lm_head.weight"][-1, -1] = 1
    tie = [{"op": "tie", "copy": "lm_head.weight", "original": EMBEDDING}]
    source = bench.source(tensors, config)
    for read in (
        lambda opened: next(opened.stream()),
        lambda opened: opened.get_tensor(EMBEDDING),
        lambda opened: opened.get_slice(EMBEDDING)[-2:],
    ):
        with ray_reshard.open(source, transforms=tie) as opened:
            for _ in range(2):
                with pytest.raises(ReshardError, match="should be tied"):
                    read(opened)
    with pytest.raises(ReshardError, match="should be tied"):
        ray_reshard.load(source, transforms=tie, fsdp=2, rank=1)


@pytest.mark.parametrize("width", [16, 1024])
def test_a_file_from_another_model_is_found_by_its_checksums(bench, width):
    tensors, config = llama(hidden=width, ffn=width)
    ours = bench.convert(bench.source(tensors, config), tp=2)
    theirs = bench.convert(bench.source({n: -a for n, a in tensors.items()}, config), tp=2)
    (theirs / "rank-00001.safetensors").replace(ours / "rank-00001.safetensors")
    for read in (lambda f: next(f.stream()), lambda f: [*map(f.get_tensor, f.keys())]):
        with ray_reshard.open(ours) as opened, pytest.raises(ReshardError, match="rank-00001"):
            read(opened)


def test_bad_values_are_refused_as_convert_refuses_them(bench):
    tensors = {"fine": np.ones(8, np.float32), "large": np.full((4, 4), 1e9, np.float32)}
    source = bench.source(tensors | {"broken": np.array([1, np.nan], ml_dtypes.bfloat16)})
    with ray_reshard.open(source, dtype="fp16", check_finite=True) as opened:
        assert opened.get_tensor("fine").tolist() == [1] * 8
        with pytest.raises(ReshardError, match=r"'large' .* too large for float16"):
            opened.get_slice("large")[1]
        with pytest.raises(ReshardError, match="'broken' holds NaN"):
            opened.get_tensor("broken")


def test_replicas_are_compared_on_request(tmp_path, bench):
    save_llama(tmp_path / "model")
    source = bench.convert(
        tmp_path / "model", layout={"mesh": {"dp": 2}, "rules": [{"match": "*"}]}
    )
    shutil.rmtree(source / ".ray-reshard")
    flip_a_bit(source / "rank-00001.safetensors", -1)
    opened = ray_reshard.open(source, check_replicas=True)
    with opened, pytest.raises(ReshardError, match="replicas"):
        list(opened.stream())
