import json

import pytest

import ray_reshard
from tests.support.llama import save_llama
from tests.support.outcomes import merged
from tests.support.tensors import assert_same_bits, save_file


@pytest.mark.parametrize("to", ["mindspore", "paddle", "paddle-static"])
@pytest.mark.parametrize("degrees", [{"tp": 2, "pp": 2}, {"tp": 8}, {"fsdp": 4}])
@pytest.mark.parametrize("tied", [False, True])
def test_a_family_at_given_degrees_goes_there_and_back(to, degrees, tied, tmp_path):
    source = tmp_path / "llama"
    tensors = save_llama(source)
    if tied:
        del tensors["lm_head.weight"]
        save_file(source / "model.safetensors", tensors)
        config = json.loads((source / "config.json").read_text()) | {"tie_word_embeddings": True}
        (source / "config.json").write_text(json.dumps(config))
    ray_reshard.convert(source, tmp_path / "out", to=to, **degrees)
    assert_same_bits(merged(tmp_path / "out", tmp_path, to="hf"), tensors)


@pytest.mark.parametrize("to", ["mindspore", "paddle", "paddle-static"])
def test_a_checkpoint_on_s3_is_replaced_by_one_of_fewer_ranks_and_read_back(to, s3, tmp_path):
    tensors = save_llama(tmp_path / "llama")
    ray_reshard.convert(tmp_path / "llama", s3.url("out"), to=to, tp=4)
    ray_reshard.convert(tmp_path / "llama", s3.url("out"), to=to, tp=2, overwrite=True)
    assert_same_bits(merged(s3.url("out"), tmp_path), tensors)


@pytest.mark.parametrize("to", ["mindspore", "paddle", "paddle-static"])
def test_a_local_checkpoint_is_replaced_by_one_of_fewer_ranks(to, tmp_path):
    tensors = save_llama(tmp_path / "llama")
    ray_reshard.convert(tmp_path / "llama", tmp_path / "out", to=to, tp=4)
    ray_reshard.convert(tmp_path / "llama", tmp_path / "out", to=to, tp=2, overwrite=True)
    assert_same_bits(merged(tmp_path / "out", tmp_path), tensors)
