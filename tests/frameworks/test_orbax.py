"""Orbax's files, made by tensorstore as Orbax has it make them."""

import json
import shutil
import sys
import tempfile
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import tensorstore as ts
from hypothesis import given, settings
from hypothesis import strategies as st

import ray_reshard
from ray_reshard.core import compressed
from ray_reshard.frameworks.orbax import write
from tests.support.tensors import assert_same_bits, load_ranks, load_whole, random_bits, save_file

MIB = 1 << 20
ZSTD = {"id": "zstd", "level": 1}


def save(folder, arrays, chunks, *, ocdbt=True, inner=None, compressor=ZSTD, **fields):
    """With `inner` chunks it is zarr 3. The database gets a tree of several levels."""
    for name, array in arrays.items():
        store = {"driver": "file", "path": f"{folder}/{name}/"}
        if ocdbt:
            config = {"max_decoded_node_bytes": 600, "max_inline_value_bytes": 50}
            store = {"driver": "ocdbt", "base": f"file://{folder}/", "path": name, "config": config}
        spec = {"driver": "zarr", "metadata": {"chunks": chunks, "compressor": compressor}}
        if inner:
            shard = {"chunk_shape": inner, "codecs": ["bytes", "zstd"]}
            grid = {"name": "regular", "configuration": {"chunk_shape": chunks}}
            codecs = [{"name": "sharding_indexed", "configuration": shard}]
            spec = {"driver": "zarr3", "metadata": {"chunk_grid": grid, "codecs": codecs}}
        made = ts.open(spec | {"kvstore": store}, create=True, dtype=array.dtype, shape=array.shape)
        with ts.Transaction() as transaction:
            made.result().with_transaction(transaction).write(array).result()
    leaves = {
        name: {
            "key_metadata": [{"key": key, "key_type": 2} for key in name.split(".")],
            "value_metadata": {"value_type": "jax.Array"},
        }
        for name in arrays
    }
    (folder / "_METADATA").write_text(json.dumps({"tree_metadata": leaves, **fields}))
    return folder


@settings(max_examples=20)
@given(data=st.data(), ocdbt=st.booleans(), zarr3=st.booleans(), ndim=st.integers(1, 3))
def test_any_grid_of_chunks_is_read(tmp_path_factory, data, ocdbt, zarr3, ndim):
    shape, inner, count = (data.draw(st.tuples(*[st.integers(1, n)] * ndim)) for n in (7, 4, 2))
    arrays = {f"params.{n}": random_bits(shape, seed=n) for n in range(2)}
    chunks, folder = np.multiply(inner, count).tolist(), tmp_path_factory.mktemp("in")
    save(folder, arrays, chunks, ocdbt=ocdbt, inner=list(inner) if zarr3 else None)
    assert_same_bits(ray_reshard.load(folder), arrays)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Chunks of 16 MiB, cut across the rows of the files that are made of them."""
    arrays = {name: random_bits((4096, 2048), seed=seed) for seed, name in enumerate("abc")}
    return save(tmp_path_factory.mktemp("large"), arrays, [4096, 1024]), arrays


@pytest.fixture
def fetched(monkeypatch):
    counts, readinto = [], compressed._Range.readinto

    def counting(self, buffer):
        counts.append(readinto(self, buffer))
        return counts[-1]

    monkeypatch.setattr(compressed._Range, "readinto", counting)
    return counts


ROWS = {"mesh": {"tp": 4}, "rules": [{"match": "*", "shard": ["tp", None]}]}
TRANSPOSE = [{"op": "transpose", "match": "*"}]


@pytest.mark.parametrize("memory", [8 * MIB, 256 * MIB])
@pytest.mark.parametrize("case", ["whole", "rows", "transposed"])
def test_chunks_are_read_about_once_as_planned_and_within_memory(
    large, tmp_path, fetched, case, memory
):
    source, arrays = large
    options = {"to": "ranks", "memory": memory}
    options |= {"rows": {"layout": ROWS}, "transposed": {"transforms": TRANSPOSE}}.get(case, {})
    plan = ray_reshard.plan(source, **options)
    import pyarrow.parquet  # noqa: F401  Its import is no part of the buffers.

    tracemalloc.start()
    ray_reshard.convert(source, tmp_path / "out", **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < memory + 4 * MIB
    assert 96 * MIB <= sum(fetched) <= 1.1 * 96 * MIB
    assert plan.bytes_to_read == pytest.approx(sum(fetched), rel=0.03)
    ranks = load_ranks(tmp_path / "out")
    for name, array in arrays.items():
        found = np.concatenate([rank[name] for rank in ranks])
        assert found.tobytes() == (array.T if case == "transposed" else array).tobytes()
    shutil.rmtree(tmp_path / "out")


def test_diff_reads_chunks_about_once(large, tmp_path, fetched):
    source, arrays = large
    changed = arrays["c"].copy()
    changed.view("u4")[-1, -1] ^= 1
    save_file(tmp_path / "model.safetensors", arrays | {"c": changed})
    result = ray_reshard.diff(source, tmp_path, memory=16 * MIB)
    assert [difference.tensor for difference in result.differences] == ["c"]
    assert sum(fetched) <= 1.1 * 96 * MIB


def test_a_stream_reads_chunks_about_once_and_a_slice_only_its_own(large, fetched):
    source, arrays = large
    with ray_reshard.open(source, memory=16 * MIB) as opened:
        assert_same_bits(dict(opened.stream()), arrays)
        assert sum(fetched) <= 1.1 * 96 * MIB
        fetched.clear()
        assert opened.get_slice("b")[::-7, 5].tobytes() == arrays["b"][::-7, 5].tobytes()
        assert sum(fetched) <= 1.1 * 16 * MIB


def test_computations_read_their_chunks_once(tmp_path, fetched):
    values = np.random.default_rng(0).uniform(-4, 4, (2048, 4096)).astype(ml_dtypes.float8_e4m3fn)
    scales = np.float32(2) ** (np.arange(16 * 32, dtype="f4").reshape(16, 32) % 5)
    source = save(tmp_path / "in", {"a.weight": values, "a.weight_scale_inv": scales}, [1024, 512])
    options = {"dequantize": True, "dtype": "fp32", "to": "safetensors", "memory": 16 * MIB}
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    (source / "config.json").write_text(json.dumps(config))
    ray_reshard.convert(source, tmp_path / "out", **options)
    expected = values.astype("f4") * np.kron(scales, np.ones((128, 128), "f4"))
    assert_same_bits(load_whole(tmp_path / "out"), {"a.weight": expected})
    assert sum(fetched) == ray_reshard.plan(source, **options).bytes_to_read < values.nbytes


def test_no_room_for_a_chunk_is_explained(large, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "nowhere"))
    with pytest.raises(ray_reshard.ReshardError, match="set TMPDIR"):
        ray_reshard.load(large[0], memory=MIB)


SMALL = {"w": random_bits((8, 64))}


def test_without_tensorstore_only_ocdbt_is_refused(tmp_path, monkeypatch):
    database = save(tmp_path / "a", SMALL, [4, 64])
    plain = save(tmp_path / "b", SMALL, [4, 64], ocdbt=False, compressor={"id": "gzip"})
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(ray_reshard.ReshardError, match=r"pip install 'ray-reshard\[orbax\]'"):
        ray_reshard.inspect(database)
    ray_reshard.convert(plain, tmp_path / "out", to="orbax")
    assert_same_bits(ray_reshard.load(tmp_path / "out"), SMALL)


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def data_file(folder):
    return max((folder / "d").iterdir(), key=lambda path: path.stat().st_size)


def claim_chunks(folder, chunks):
    path = folder / "w/.zarray"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"shape": chunks, "chunks": chunks}))


OPEN_STEP = '{"commit_timestamp_nsecs": null}'
DAMAGE = {
    "lost chunk": (False, lambda f: (f / "w/1.0").unlink(), r"chunk at \[4, 0\] of the array 'w'"),
    "short chunk": (
        False,
        lambda f: cut_short(f / "w/1.0"),
        r"'w' at byte 0 of .*w/1\.0 is damaged",
    ),
    "long chunk": (False, lambda f: claim_chunks(f, [2, 64]), "holds more than 512 bytes"),
    "huge chunk": (False, lambda f: claim_chunks(f, [1 << 40] * 2), "the limit is"),
    "lost array": (False, lambda f: shutil.rmtree(f / "w"), "metadata of the array 'w'"),
    "lost data": (True, lambda f: data_file(f).unlink(), r"d/\w+ is missing"),
    "short data": (True, lambda f: cut_short(data_file(f)), r"d/\w+ is shorter"),
    "short manifest": (
        True,
        lambda f: cut_short(f / "manifest.ocdbt"),
        "manifest.ocdbt is damaged",
    ),
    "lost tree": (True, lambda f: (f / "_METADATA").unlink(), "_METADATA is missing"),
    "open": (True, lambda f: (f / "_CHECKPOINT_METADATA").write_text(OPEN_STEP), "not finished"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_damage_is_named_and_nothing_is_written(tmp_path, case):
    ocdbt, damage, message = DAMAGE[case]
    damage(save(tmp_path / "in", SMALL, [4, 64], ocdbt=ocdbt))
    with pytest.raises(ray_reshard.ReshardError, match=message):
        ray_reshard.convert(tmp_path / "in", tmp_path / "out", to="safetensors")
    assert not (tmp_path / "out/model.safetensors").exists()


def test_chunks_of_zeros_may_be_absent_only_where_orbax_left_them_out(tmp_path):
    arrays = {"w": np.float32([0, 0, 1, 2])}
    assert_same_bits(ray_reshard.load(save(tmp_path / "a", arrays, [2], inner=[2])), arrays)
    save(tmp_path / "b", arrays, [2], inner=[2], store_array_data_equal_to_fill_value=True)
    with pytest.raises(ray_reshard.ReshardError, match="is missing"):
        ray_reshard.load(tmp_path / "b")
    with pytest.raises(ray_reshard.ReshardError, match="may be zeros or lost"):
        ray_reshard.load(save(tmp_path / "c", arrays, [2], inner=[2], ocdbt=False))


def test_an_unsupported_dtype_must_be_excluded(tmp_path):
    save(tmp_path, SMALL | {"z": np.ones((4, 64), "c16")}, [4, 64])
    with pytest.raises(ray_reshard.ReshardError, match="its dtype is <c16"):
        ray_reshard.load(tmp_path)
    assert_same_bits(ray_reshard.load(tmp_path, exclude=["z"]), SMALL)


@pytest.mark.parametrize("shape", [(), (0, 3), (13,), (7, 11), (3, 5, 17)])
def test_tensorstore_reads_what_is_written(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(write, "CHUNK_BYTES", 24)
    arrays = {"a.w": random_bits(shape)}
    save_file(tmp_path / "in.safetensors", arrays)
    ray_reshard.convert(tmp_path / "in.safetensors", tmp_path / "out", to="orbax")
    array = ts.open({"driver": "zarr", "kvstore": f"file://{tmp_path}/out/a.w/"}).result()
    assert_same_bits({"a.w": array.read().result()}, arrays)
    assert_same_bits(ray_reshard.load(tmp_path / "out"), arrays)


@pytest.mark.parametrize("name", ["../w", "/w", "_METADATA", ".ray-reshard", "v/0", "w" * 300])
def test_a_name_that_is_no_folder_is_refused(tmp_path, name):
    save_file(tmp_path / "in.safetensors", {name: SMALL["w"], "v": SMALL["w"]})
    with pytest.raises(ray_reshard.ReshardError, match="cannot name one"):
        ray_reshard.convert(tmp_path / "in.safetensors", tmp_path / "out", to="orbax")


@pytest.mark.parametrize("ocdbt", [True, False])
def test_overwriting_removes_the_old_save_and_nothing_else(tmp_path, ocdbt):
    target = save(tmp_path / "out", {"old": SMALL["w"]}, [4, 64], ocdbt=ocdbt)
    (target / "logs").mkdir()
    (target / "logs/0").write_text("mine")
    source = save(tmp_path / "in", SMALL, [4, 64])
    ray_reshard.convert(source, target, to="safetensors", overwrite=True)
    assert_same_bits(load_whole(target), SMALL)
    assert (target / "logs/0").read_text() == "mine"
    assert not any((target / name).exists() for name in ("old", "manifest.ocdbt", "_METADATA"))


@pytest.mark.parametrize("to", ["orbax", "safetensors"])
def test_overwriting_removes_all_of_a_save_with_items(tmp_path, to):
    target = tmp_path / "out"
    save(target / "state", {"old": SMALL["w"]}, [4, 64])
    (target / "state/ocdbt.process_0").mkdir()
    for name in ("orbax.checkpoint", "state/ocdbt.process_0/manifest.ocdbt", "notes.txt"):
        (target / name).touch()
    (target / "_CHECKPOINT_METADATA").write_text("{}")
    ray_reshard.convert(save(tmp_path / "in", SMALL, [4, 64]), target, to=to, overwrite=True)
    assert_same_bits(ray_reshard.load(target), SMALL)
    assert not (target / "state").exists()
    assert not (target / "orbax.checkpoint").exists()
    assert (target / "notes.txt").exists()


@pytest.mark.parametrize(("prefix", "is_marked"), [("ema_00", True), ("", True), ("", False)])
def test_a_managers_latest_step_is_read_also_if_we_wrote_it(tmp_path, prefix, is_marked):
    save(tmp_path / f"run/{prefix}10/default", {"old": SMALL["w"]}, [4, 64])
    if is_marked:
        (tmp_path / f"run/{prefix}10/_CHECKPOINT_METADATA").write_text("{}")
    source = save(tmp_path / "in", SMALL, [4, 64])
    ray_reshard.convert(source, tmp_path / f"run/{prefix}11/default", to="orbax")
    assert_same_bits(ray_reshard.load(tmp_path / "run"), SMALL)
