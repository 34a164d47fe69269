import json
import shutil

import numpy as np
import pytest
import xxhash

import ray_reshard
from ray_reshard.containers.dcp import listing as dcp_listing
from ray_reshard.containers.dcp import reader as dcp_reader
from ray_reshard.containers.dcp import writer as dcp_writer
from ray_reshard.containers.options import ReadOptions
from ray_reshard.core.errors import DamagedCheckpointError, ReshardError
from ray_reshard.stages.finding import read_checkpoint
from ray_reshard.storage.local import LocalStore
from tests.support.shared import shared_path
from tests.support.tensors import assert_same_bits, load_file, load_whole, random_bits, save_file
from tests.support.torch_files import Named, in_rows, save_dcp, saved

WEIGHT = random_bits((8, 4))


class CountingStore(LocalStore):
    """Local files, read in the way of an object store, with a count of the requests."""

    remote = True
    requests = 0

    def open(self, file):
        type(self).requests += 1
        return super().open(file)


def read_remotely(folder, **options):
    CountingStore.requests = 0
    checkpoint, _ = read_checkpoint(CountingStore(), str(folder), ReadOptions(**options))
    return checkpoint, CountingStore.requests


def merged(source, tmp_path):
    ray_reshard.convert(str(source), str(tmp_path / "merged"))
    return load_whole(tmp_path / "merged")


def metadata_of(folder):
    return dcp_listing.decode(LocalStore().stat(str(folder / ".metadata")))


@pytest.mark.parametrize("case", ["dcp_edge_cases", "dcp_fsdp2_3ranks_adamw"])
def test_plain_values_survive(case, tmp_path):
    folder = shared_path(f"fixtures/torch/{case}")
    ray_reshard.convert(str(folder / "src"), str(tmp_path / "ranks"), fsdp=2)
    ray_reshard.convert(str(tmp_path / "ranks"), str(tmp_path / "dcp"), to="dcp")
    values = read_remotely(tmp_path / "dcp")[0].values
    assert json.loads(json.dumps(values)) == json.loads((folder / "values.json").read_text())


def test_opaque_items_are_copied_byte_for_byte_with_a_warning(tmp_path, caplog):
    others = {"dataloader.dp_rank_0": saved(Named("my.Cursor")(3)), "raw": b"any bytes"}
    source = save_dcp(tmp_path / "src", {"w": in_rows(WEIGHT, 2)}, others)
    ray_reshard.convert(str(source), str(tmp_path / "out"), to="dcp", fsdp=4)
    copied = {
        name: (tmp_path / "out" / file).read_bytes()[offset : offset + length]
        for name, (file, offset, length) in metadata_of(tmp_path / "out").others.items()
    }
    assert copied == others
    assert "'dataloader.dp_rank_0' may be the dataloader or RNG state" in caplog.text


def test_replicas_are_stored_once_and_sections_become_chunks(tmp_path):
    tensors = {"gate_up": WEIGHT, **{f"norm{n}": random_bits((64,), seed=n) for n in range(4)}}
    source = save_file(tmp_path / "model.safetensors", tensors)
    layout = tmp_path / "layout.yaml"
    layout.write_text(
        'mesh: {tp: 2}\nrules: [{match: gate*, shard: [tp, null], sections: [1, 1]}, {match: "*"}]'
    )
    ray_reshard.convert(str(source), str(tmp_path / "out"), to="dcp", layout=str(layout))
    listing = metadata_of(tmp_path / "out")
    names = [listing.tensors[number].name for number in listing.tensor]
    ranks = [listing.item(row).file[2] for row in range(len(names))]
    rows = {listing.start[row, 0]: ranks[row] for row, n in enumerate(names) if n == "gate_up"}
    assert rows == {0: "0", 4: "0", 2: "1", 6: "1"}
    holders = [rank for name, rank in zip(names, ranks, strict=True) if name != "gate_up"]
    assert sorted(holders) == ["0", "0", "1", "1"]
    assert_same_bits(merged(tmp_path / "out", tmp_path), tensors)


def test_large_shards_become_moderate_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(dcp_writer, "MAX_CHUNK_BYTES", 100)
    tensors = {"stacked": random_bits((2, 7, 11))}
    source = save_file(tmp_path / "model.safetensors", tensors)
    ray_reshard.convert(str(source), str(tmp_path / "out"), to="dcp")
    shapes = set(map(tuple, metadata_of(tmp_path / "out").shape.tolist()))
    assert shapes == {(1, 2, 11), (1, 1, 11)}
    assert_same_bits(merged(tmp_path / "out", tmp_path), tensors)


def test_two_rows_go_to_four_ranks_and_back(tmp_path):
    tensors = {"w": WEIGHT[:2], "zeros": np.zeros((4, 3), np.float32), "step": np.array(9)}
    source = save_file(tmp_path / "model.safetensors", tensors)
    for target in ("dcp", "torch"):
        ray_reshard.convert(str(source), str(tmp_path / target / "cut"), to=target, fsdp=4)
        assert_same_bits(merged(tmp_path / target / "cut", tmp_path / target), tensors)


def test_opening_costs_requests_by_the_kind_of_chunk_or_by_the_file(tmp_path):
    tensors = {f"w{n}": in_rows(random_bits((40, 3), seed=n), 20) for n in range(30)}
    source = save_dcp(tmp_path, tensors, file_of=lambda item: f"__{item % 20}_0.distcp")
    predicted, requests = read_remotely(source)
    assert (len(predicted.predictions), requests) == (600, 2)
    checked, requests = read_remotely(source, predict=False)
    assert (checked.predictions, requests) == (None, 22)
    assert all(checked.tensors[name].has_same_pieces(predicted.tensors[name]) for name in tensors)


def test_the_heads_that_torch_writes_are_predicted_rightly():
    checkpoint, _ = read_remotely(shared_path("fixtures/torch/dcp_fsdp2_3ranks_adamw/src"))
    assert len(checkpoint.predictions) == sum(len(t.pieces) for t in checkpoint.tensors.values())
    for source, offset, length, predicted in checkpoint.predictions.tolist():
        head = checkpoint.sources[source].read(offset, length)
        assert xxhash.xxh3_64_intdigest(head) == predicted % 2**64


def test_opening_a_torch_save_file_costs_no_request_for_each_tensor():
    checkpoint, requests = read_remotely(shared_path("fixtures/torch/verl_fsdp2_3ranks/src"))
    assert len(checkpoint.tensors) == 21
    assert requests <= 2 * 3 + 1


def one_chunk_transposed(folder):
    shape, chunks = in_rows(WEIGHT, 2)
    return save_dcp(
        folder, {"w": (shape, [(chunks[0][0], np.asfortranarray(WEIGHT[:4])), chunks[1]])}
    )


def test_a_chunk_keeps_its_own_strides(tmp_path):
    assert_same_bits(merged(one_chunk_transposed(tmp_path / "src"), tmp_path), {"w": WEIGHT})


def test_many_local_chunks_are_predicted_and_a_wrong_prediction_is_put_right(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(dcp_reader, "MAX_CHUNKS_CHECKED_AHEAD", 1)
    assert_same_bits(merged(one_chunk_transposed(tmp_path / "src"), tmp_path), {"w": WEIGHT})
    assert "Planning again" in caplog.text


def test_a_hole_is_refused(tmp_path):
    shape, chunks = in_rows(WEIGHT, 4)
    source = save_dcp(tmp_path / "src", {"w": (shape, chunks[:2] + chunks[3:])})
    with pytest.raises(DamagedCheckpointError, match=r"'w'.*rows 4-5"):
        merged(source, tmp_path)


def swap(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


DAMAGE = {
    r"__0_0\.distcp is missing": lambda src: (src / "__0_0.distcp").unlink(),
    r"\.metadata is missing": lambda src: (src / ".metadata").unlink(),
    "lacks '__0.metadata'": lambda src: (src / ".metadata").rename(src / "__1.metadata"),
    r"'w' ends at .*__0_0\.distcp.*truncated": lambda src: swap(src / "__0_0.distcp", b"3\n", b""),
    "Git LFS": lambda src: (src / "__0_0.distcp").write_text("version https://git-lfs.github"),
    "not inside": lambda src: swap(src / ".metadata", b"__0_0.distcp", b"../00.distcp"),
    "metadata says float16": lambda src: swap(src / ".metadata", b"float32", b"float16"),
    "'w'.*torch.quint4x": lambda src: swap(src / ".metadata", b"float32", b"quint4x"),
    "SAFETENSORS": lambda src: swap(src / "__0_0.distcp", b"PK\3\4\x14\0\x08\0\0\0", b'12345678{"'),
    "stream extension": lambda src: save_dcp(
        src, {"w": in_rows(WEIGHT, 2)}, transform_descriptors=["stream.zstd/1"]
    ),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, cause):
    DAMAGE[cause](save_dcp(tmp_path / "src", {"w": in_rows(WEIGHT, 2)}))
    with pytest.raises(ReshardError, match=cause):
        merged(tmp_path / "src", tmp_path)


def test_a_threads_empty_file_is_no_foreign_weight_but_another_saves_file_is(tmp_path, caplog):
    source = save_dcp(tmp_path / "src", {"w": in_rows(WEIGHT, 2)})
    (source / "__0_1.distcp").touch()
    shutil.copy(source / "__0_0.distcp", source / "__7_0.distcp")
    assert_same_bits(merged(source, tmp_path), {"w": WEIGHT})
    assert "Left out '__7_0.distcp': weights beside" in caplog.text
    assert "__0_1" not in caplog.text


def test_the_safetensors_variant_without_an_inner_shard_is_refused(tmp_path):
    source = tmp_path / "src"
    fixture = shared_path("fixtures/torch/dcp_safetensors_2x2/src")
    shutil.copytree(fixture, source, ignore=shutil.ignore_patterns("shard-00002-*"))
    with pytest.raises(DamagedCheckpointError, match=r"no file .shard-00002-"):
        merged(source, tmp_path)


def test_a_wrong_prediction_on_s3_is_caught_and_put_right(s3, tmp_path):
    source = s3.upload(one_chunk_transposed(tmp_path / "src"), "src")
    assert_same_bits(ray_reshard.load(source), {"w": WEIGHT})
    assert_same_bits(merged(source, tmp_path), {"w": WEIGHT})


def test_from_s3_to_s3_through_both_writers(s3, tmp_path):
    folder = shared_path("fixtures/torch/dcp_fsdp2_3ranks_adamw")
    ray_reshard.convert(s3.upload(folder / "src", "src"), s3.url("dcp"), to="dcp", fsdp=2)
    ray_reshard.convert(s3.url("dcp"), s3.url("torch"), to="torch")
    assert_same_bits(merged(s3.url("torch"), tmp_path), load_file(folder / "full.safetensors"))


def test_a_layouts_padding_is_no_part_of_the_global_tensor(tmp_path):
    source = save_file(tmp_path / "model.safetensors", {"vocabulary": WEIGHT[:5]})
    layout = {"mesh": {"tp": 4}, "rules": [{"match": "*", "shard": ["tp", None], "pad_to": 8}]}
    ray_reshard.convert(source, tmp_path / "out", to="dcp", layout=layout)
    assert_same_bits(merged(tmp_path / "out", tmp_path), {"vocabulary": WEIGHT[:5]})
