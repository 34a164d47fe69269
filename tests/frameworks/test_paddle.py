import json
import os
import shutil

import numpy as np
import pytest

import ray_reshard
from ray_reshard.core.errors import IncompleteCheckpointError
from ray_reshard.storage.store import StoredFile
from tests.support import paddle_files as pd
from tests.support.outcomes import layout_file, merged, refusal
from tests.support.shared import shared_path
from tests.support.tensors import (
    DTYPES,
    assert_same_bits,
    load_file,
    load_ranks,
    random_bits,
    save_file,
)

CASES = {
    "static_pp2_tp2_adam": "model_dist2.pdopt",
    "static_mesh2x2_bf16": "model_dist3.pdparams",
    "legacy_tp2_fp16": "model_state_rank1.pdmodel",
    "dcp_mesh2x2_pp_uneven": "2_0.distcp",
    "dcp_flat_safetensors": "1_0.safetensors",
}
W = random_bits((8, 6))
ROWS = pd.attr([2], [0, -1])


def fixture(case):
    folder = shared_path(f"fixtures/paddle/{case}")
    return folder / "src", load_file(folder / "full.safetensors")


def writable_copy(case, tmp_path):
    source = shutil.copytree(fixture(case)[0], tmp_path / "src", copy_function=shutil.copyfile)
    source.chmod(0o755)
    return source


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("by_way_of", ["safetensors", "paddle", "paddle-static", "mindspore"])
def test_a_reference_checkpoint_keeps_its_bits_through_each_format(case, by_way_of, tmp_path):
    source, expected = fixture(case)
    ray_reshard.convert(source, tmp_path / "out", to=by_way_of)
    assert_same_bits(merged(tmp_path / "out", tmp_path), expected)


@pytest.mark.parametrize("case", ["static_pp2_tp2_adam", "static_mesh2x2_bf16"])
def test_a_pdattr_as_the_layout_gives_the_files_that_paddle_wrote(case, tmp_path):
    source, expected = fixture(case)
    whole = save_file(tmp_path / "whole.safetensors", expected)
    layout = source / "model_dist0.pdattr"
    ray_reshard.convert(whole, tmp_path / "out", to="paddle-static", layout=layout)
    ray_reshard.convert(whole, tmp_path / "ranks", layout=layout)
    written = zip(pd.load_static(tmp_path / "out"), load_ranks(tmp_path / "ranks"), strict=True)
    for ((arrays, attrs), native), theirs in zip(written, pd.load_static(source), strict=True):
        assert_same_bits(arrays, theirs[0])
        assert_same_bits(native, theirs[0])
        assert attrs == theirs[1]
    assert set(pd.load(tmp_path / "out/model_dist0.pdopt")) == set(
        pd.load(source / "model_dist0.pdopt")
    )
    assert_same_bits(merged(tmp_path / "ranks", tmp_path), expected)


def test_dist_attrs_in_json_are_a_layout_with_groups_in_any_order(tmp_path):
    attrs = {"w": pd.attr([2, 2], [1, 0], [3, 0, 2, 1]), "b": pd.attr([3], [0], [1, 2, 3])}
    tensors = {"w": W, "b": random_bits((7,))}
    layout = tmp_path / "attrs.JSON"
    layout.write_text(json.dumps(attrs), encoding="utf-8-sig")
    source = save_file(tmp_path / "model.safetensors", tensors)
    ray_reshard.convert(source, tmp_path / "ranks", layout=layout)
    for rank, stored in enumerate(load_ranks(tmp_path / "ranks")):
        held = [name for name in attrs if rank in attrs[name]["process_group"]]
        assert_same_bits(stored, {n: pd.shard_of(tensors[n], attrs[n], rank) for n in held})
    assert_same_bits(merged(pd.save_static(tmp_path / "src", tensors, attrs), tmp_path), tensors)
    assert "ascending" in refusal(source, tmp_path, to="paddle-static", layout=layout)
    layout.write_text(json.dumps({"w": attrs["w"]}))
    assert "no dist_attr for tensor 'b'" in refusal(source, tmp_path, layout=layout)


def test_twelve_ranks_are_read_by_number_and_written_to_sort_as_text(tmp_path):
    tensors, attrs = {"w": random_bits((24,))}, {"w": pd.attr([12], [0])}
    source = pd.save_static(tmp_path / "src", tensors, attrs)
    (source / "model_dist0.pdparams.tmp").write_bytes(b"left over")
    ray_reshard.convert(source, tmp_path / "out", to="paddle-static", fsdp=12)
    parts = [arrays["w"] for arrays, _ in pd.load_static(tmp_path / "out")]
    assert_same_bits({"w": np.concatenate(parts)}, tensors)
    assert_same_bits(merged(tmp_path / "out", tmp_path), tensors)


RULES = [
    {"shard": ["tp", "dp"]},
    {"shard": [["dp", "tp"], None]},
    {"shard": [None, "tp"], "uneven": "chunk"},
    {"shard": [None, "tp"], "uneven": "balanced"},
    {"shard": ["tp", None], "heads": 2, "repeat": True},
    {"shard": ["tp", None], "only": {"dp": 1}},
]


@pytest.mark.parametrize("rule", RULES)
def test_a_layout_file_becomes_dist_attrs_with_the_same_shards(rule, tmp_path):
    tensors = {"w": W, "none": random_bits((0, 2)), "step": np.array(7)}
    source = save_file(tmp_path / "model.safetensors", tensors)
    layout = layout_file(tmp_path, {"dp": 2, "tp": 4}, {"match": "w"} | rule, {"match": "*"})
    ray_reshard.convert(source, tmp_path / "out", to="paddle-static", layout=layout)
    ray_reshard.convert(source, tmp_path / "ranks", layout=layout)
    pairs = zip(pd.load_static(tmp_path / "out"), load_ranks(tmp_path / "ranks"), strict=True)
    for rank, ((arrays, attrs), native) in enumerate(pairs):
        assert_same_bits(arrays, native)
        if rule.get("uneven") != "balanced":
            assert_same_bits(arrays, {n: pd.shard_of(tensors[n], attrs[n], rank) for n in attrs})
    assert_same_bits(merged(tmp_path / "out", tmp_path), tensors)


@pytest.mark.parametrize(
    "rule", [*RULES, {"shard": ["tp", None], "sections": [1, 1], "storage": "dp"}]
)
def test_a_dynamic_checkpoint_stores_each_element_once_where_its_metadata_says(rule, tmp_path):
    tensors = {"w": W, "none": random_bits((0, 2)), "step": np.array(7)}
    source = save_file(tmp_path / "model.safetensors", tensors)
    layout = layout_file(tmp_path, {"dp": 2, "tp": 4}, {"match": "w"} | rule, {"match": "*"})
    ray_reshard.convert(source, tmp_path / "out", to="paddle", layout=layout)
    stored = dict.fromkeys(tensors, 0)
    for index, file in pd.load(tmp_path / "out/0.metadata").storage_metadata.items():
        key, corner = index.tensor_key, np.add(index.global_offset, index.local_shape)
        piece = pd.load(tmp_path / "out" / file)[key]
        box = tuple(map(slice, index.global_offset, corner))
        assert_same_bits({key: piece}, {key: tensors[key][(*box, ...)]})
        stored[key] += piece.size
    assert stored == {name: array.size for name, array in tensors.items()}
    assert_same_bits(merged(tmp_path / "out", tmp_path), tensors)


def test_nested_keys_and_float8_survive_a_dynamic_checkpoint(tmp_path):
    source, _ = fixture("dcp_mesh2x2_pp_uneven")
    ray_reshard.convert(source, tmp_path / "out", to="paddle", fsdp=3)
    ours, theirs = (pd.load(folder / "0.metadata") for folder in (tmp_path / "out", source))
    assert ours.flat_mapping == theirs.flat_mapping
    tensors = {tag: random_bits((4,), DTYPES[tag]) for tag in ("F8_E4M3", "F8_E5M2", "I8")}
    source = save_file(tmp_path / "model.safetensors", tensors)
    ray_reshard.convert(source, tmp_path / "eight", to="paddle", fsdp=2)
    assert_same_bits(merged(tmp_path / "eight", tmp_path), tensors)


@pytest.mark.parametrize(
    ("to", "dtype", "rule", "cause"),
    [
        ("paddle", "U16", {}, "uint16"),
        ("paddle", "U32", {}, "uint32"),
        ("paddle-static", "F8_E5M2", {}, "float8_e5m2"),
        ("paddle-static", "F32", {"shard": ["tp", None], "sections": [1, 1]}, "sections"),
        ("paddle-static", "F32", {"shard": ["tp", None], "storage": "dp"}, "one mesh axis"),
    ],
)
def test_what_paddle_cannot_hold_is_refused_by_name(to, dtype, rule, cause, tmp_path):
    source = save_file(tmp_path / "model.safetensors", {"w": random_bits((8, 2), DTYPES[dtype])})
    layout = layout_file(tmp_path, {"dp": 2, "tp": 2}, {"match": "w"} | rule)
    message = refusal(source, tmp_path, to=to, layout=layout)
    assert "'w'" in message
    assert cause in message


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_are_found_under_every_pickle_protocol(protocol, tmp_path):
    tensors = {"large": random_bits((700, 600)), "columns": W.T, "a": W, "tied": W}
    tensors |= {"none": random_bits((0,)), "scalar": np.array(True), "byte": np.ones(1, np.int8)}
    path = pd.dump(tmp_path / "model.pdparams", tensors, protocol)
    assert_same_bits(merged(path, tmp_path), tensors)
    layout = layout_file(
        tmp_path, {"tp": 7}, {"match": "large", "shard": ["tp", None]}, {"match": "*"}
    )
    ray_reshard.convert(path, tmp_path / "ranks", layout=layout)
    assert (
        load_ranks(tmp_path / "ranks")[3]["large"].tobytes() == tensors["large"][300:400].tobytes()
    )


def test_an_array_in_slices_is_joined(tmp_path):
    state = {"w@@.0": W.ravel()[:20], "w@@.1": W.ravel()[20:]}
    state["UnpackBigParamInfor@@"] = {"w": {"OriginShape": W.shape, "slices": list(state)}}
    assert_same_bits(merged(pd.dump(tmp_path / "m.pdparams", state, 3), tmp_path), {"w": W})


def test_finding_arrays_does_not_read_them(tmp_path, monkeypatch):
    tensors = {f"w{n}": random_bits((1 << 19,)) for n in range(4)}
    source = pd.save_static(tmp_path / "src", tensors, dict.fromkeys(tensors, pd.attr([2], [0])))
    lengths, read = [], StoredFile.read
    monkeypatch.setattr(StoredFile, "read", lambda f, at, n: lengths.append(n) or read(f, at, n))
    ray_reshard.inspect(source)
    assert 0 < sum(lengths) < 200_000


def test_no_code_in_a_pickle_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    source = pd.save_static(tmp_path / "src", {"w": W}, {"w": ROWS})
    pd.dump(source / "model_dist0.pdparams", {"w": W[:4], "hook": Payload()})
    assert_same_bits(merged(source, tmp_path), {"w": W})
    pd.dump(source / "model_dist0.pdattr", {"w": Payload()})
    assert "model_dist0.pdattr" in refusal(source, tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("case", "name"), CASES.items())
def test_a_truncated_file_and_a_missing_rank_are_refused_by_name(case, name, tmp_path):
    source = writable_copy(case, tmp_path)
    (source / name).write_bytes((source / name).read_bytes()[:-100])
    message = refusal(source, tmp_path, IncompleteCheckpointError)
    assert name in message
    assert "truncated" in message
    (source / name).unlink()
    assert name in refusal(source, tmp_path, IncompleteCheckpointError)


@pytest.mark.parametrize(
    ("case", "lost", "named"),
    [
        ("static_pp2_tp2_adam", "model_dist[23].*", "model_dist2"),
        ("static_pp2_tp2_adam", "*.pdattr", "model_dist0.pdattr"),
        ("legacy_tp2_fp16", "*rank1*", "rank1"),
        ("dcp_mesh2x2_pp_uneven", "*.metadata", "0.metadata"),
    ],
)
def test_missing_stages_and_metadata_are_refused_by_name(case, lost, named, tmp_path):
    source = writable_copy(case, tmp_path)
    for path in source.glob(lost):
        path.unlink()
    assert named in refusal(source, tmp_path, IncompleteCheckpointError)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model_dist1.pdparams", {"w": W[4:, :5]}, "[4, 5]"),
        ("model_dist1.pdparams", {"w": W[4:].view(np.int32)}, "int32"),
        ("model_dist1.pdparams", {"w": W[4:].astype(">f4")}, "little-endian"),
        ("model_dist1.pdparams", {}, "missing"),
        ("model_dist1.pdattr", {"w": pd.attr([2], [0])}, "dims_mapping"),
        ("model_dist1.pdattr", {"w": pd.attr([2], [-1, 0])}, "[4, 12]"),
        ("model_dist1.pdattr", {"w": pd.attr([2], [0, 0])}, "distinct axes"),
        ("model_dist1.pdattr", {"w": pd.attr([3], [0, -1], [0, 1])}, "process_shape"),
    ],
)
def test_a_dist_attr_that_disagrees_with_the_files_is_refused(name, content, cause, tmp_path):
    source = pd.save_static(tmp_path / "src", {"w": W}, {"w": ROWS})
    pd.dump(source / name, content)
    message = refusal(source, tmp_path)
    assert all(word in message for word in ("'w'", name, cause)), message


def test_one_of_several_static_saves_is_chosen_by_its_pdattr(tmp_path):
    pd.save_static(tmp_path / "src", {"w": W[::-1]}, {"w": ROWS}, "epoch1")
    source = pd.save_static(tmp_path / "src", {"w": W}, {"w": ROWS}, "epoch2")
    assert "--source-layout" in refusal(source, tmp_path)
    chosen = source / "epoch2_dist0.pdattr"
    assert_same_bits(merged(source, tmp_path, source_layout=chosen), {"w": W})


def old_metadata(*pieces):
    """As Paddle 2.6 writes it: no dtype, no global shape, and no shape in the index."""
    return pd.Record(
        state_dict_metadata={
            "w": [pd.Record(global_offset=(row, 0), local_shape=(4, 6)) for row, _ in pieces]
        },
        storage_metadata={
            pd.Record(tensor_key="w", global_offset=(row, 0)): file for row, file in pieces
        },
    )


def test_old_metadata_with_replicas_is_read_and_checked_against_the_arrays(tmp_path):
    source = tmp_path / "src"
    for rank, rows in enumerate([W[:4], W[4:], W[4:]]):
        pd.dump(source / f"{rank}_0.distcp", {"w": rows, "StructuredToParameterName@@": {}})
    pieces = [(0, "0_0.distcp"), (4, "1_0.distcp"), (4, "2_0.distcp")]
    pd.dump(source / "0.metadata", old_metadata(*pieces))
    assert_same_bits(merged(source, tmp_path), {"w": W})
    pd.dump(source / "1_0.distcp", {"w": W[:, :3]})
    assert "'w' is float32 [8, 3] in 1_0.distcp" in refusal(source, tmp_path)
    pd.dump(source / "0.metadata", old_metadata(pieces[2]))
    assert "rows 0-3" in refusal(source, tmp_path)
    pd.dump(source / "0.metadata", old_metadata((0, "../0_0.distcp")))
    assert "not inside" in refusal(source, tmp_path)


def test_a_target_that_lacks_a_weight_of_its_dist_attrs_is_refused(tmp_path):
    pd.dump(tmp_path / "to.pdattr", dict.fromkeys(["w", "w_moment1_0", "head"], ROWS))
    source, options = (
        save_file(tmp_path / "w.safetensors", {"w": W}),
        {"layout": tmp_path / "to.pdattr"},
    )
    assert "lists 'head', which" in refusal(source, tmp_path, **options)
    ray_reshard.convert(source, tmp_path / "out", exclude=["head"], **options)


def test_a_tensor_that_stale_metadata_does_not_list_is_not_dropped(tmp_path):
    source = tmp_path / "src"
    ray_reshard.convert(save_file(tmp_path / "w.safetensors", {"w": W}), source, to="paddle")
    pd.dump(source / "0_0.distcp", {"w": W, "added": W})
    assert "does not list it" in refusal(source, tmp_path)
    assert_same_bits(merged(source, tmp_path, exclude=["added"]), {"w": W})
