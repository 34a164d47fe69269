"""The examples in configs/, and the schemas. tests/infra runs nightly.yaml, which needs Ray."""

import json

import jsonschema
import numpy as np
import pytest
import yaml

import ray_reshard
from ray_reshard.jobs.schemas import schemas
from tests.support.command import run
from tests.support.jobs import ROOT, save_trained_llama
from tests.support.minio import KEY, SECRET, running_minio
from tests.support.tensors import (
    assert_same_bits,
    load_file,
    load_ranks,
    load_whole,
    random_bits,
    save_file,
)

CONFIGS = ROOT / "configs"
DOWN = "model.layers.1.mlp.down_proj.weight"


def run_example(name, **variables):
    run("run", CONFIGS / f"{name}.yaml", env={key: str(value) for key, value in variables.items()})


def test_training_to_serving(tmp_path):
    save_trained_llama(tmp_path / "run/step_900")
    weights = save_trained_llama(tmp_path / "run/step_1000", seed=1)
    run_example("training-to-serving", RUN=tmp_path / "run", MODELS=tmp_path)
    (folder,) = (tmp_path / "serving").iterdir()
    assert folder.name == "1000"
    for rank, columns in enumerate(np.split(weights[DOWN], 4, axis=1)):
        stored = load_file(folder / f"model-rank-{rank}-part-0.safetensors")
        assert_same_bits({DOWN: stored[DOWN]}, {DOWN: columns})


def test_resume_on_another_size(tmp_path):
    state = {
        "model.w": random_bits((10, 4)),
        "optimizer.state.w.exp_avg": random_bits((10, 4), seed=1),
        "optimizer.state.w.step": np.array(50, np.float32),
    }
    whole = save_file(tmp_path / "state.safetensors", state)
    ray_reshard.convert(whole, tmp_path / "run/step_50", to="dcp", fsdp=2)
    run_example("resume-on-another-size", RUN=tmp_path / "run", RESUMED=tmp_path / "new", GPUS=3)
    assert len(list((tmp_path / "new/step_50").glob("*.distcp"))) == 3
    assert_same_bits(ray_reshard.load(tmp_path / "new/step_50"), state)


def test_publish_to_hugging_face(tmp_path):
    weights = save_trained_llama(step := tmp_path / "step")
    (base := tmp_path / "base").mkdir()
    (step / "config.json").rename(base / "config.json")
    (base / "tokenizer.json").write_text('{"version": "1.0"}')
    release = tmp_path / "release"
    run_example("publish-to-hugging-face", CHECKPOINT=step, BASE_MODEL=base, RELEASE=release)
    assert_same_bits(load_whole(release), weights)
    assert (release / "tokenizer.json").read_text() == '{"version": "1.0"}'
    assert json.loads((release / "config.json").read_text())["model_type"] == "llama"


def test_two_endpoints(tmp_path, minio):
    save_trained_llama(tmp_path / "step")
    training = minio.new_bucket()
    training.upload(tmp_path / "step", "run/step_5")
    with running_minio(tmp_path / "minio") as other:
        archive = other.new_bucket()
        variables = {"RUN": training.url("run"), "MODELS": archive.url("models")}
        for side, server in (("TRAINING", minio), ("ARCHIVE", other)):
            access = {"ENDPOINT": server.endpoint, "KEY": KEY, "SECRET": SECRET}
            variables |= {f"{side}_{name}": value for name, value in access.items()}
        run_example("two-endpoints", **variables)
        ranks = load_ranks(archive.download("models/5", tmp_path / "got"))
    for rank, columns in zip(ranks, np.hsplit(load_whole(tmp_path / "step")[DOWN], 2), strict=True):
        assert_same_bits({DOWN: rank[DOWN]}, {DOWN: columns})


def test_the_schemas_are_those_of_the_code():
    stored = {file.name: file.read_text() for file in (CONFIGS / "schemas").iterdir()}
    assert stored == schemas(), "run: python -m ray_reshard.jobs.schemas configs/schemas"


def validator(kind):
    return jsonschema.Draft202012Validator(json.loads(schemas()[f"{kind}.json"]))


@pytest.mark.parametrize(
    ("kind", "folder"),
    [
        ("job", "configs"),
        ("layout", "configs/layouts"),
        ("preset", "ray_reshard/model/families"),
    ],
)
def test_the_schemas_accept_our_files(kind, folder):
    checker, files = validator(kind), list((ROOT / folder).glob("*.yaml"))
    checker.check_schema(checker.schema)
    assert files
    for file in files:
        checker.validate(yaml.safe_load(file.read_text()))


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("job", "{source: a, targets: [{path: b, tp: four}]}"),
        ("job", "{source: a, targets: [{path: b, to: onnx}]}"),
        ("job", "{source: a, targets: [{path: b, layout: {mesh: {}, rule: []}}]}"),
        ("job", "{source: a, targets: [{path: b}], transforms: [{op: rename, from: a}]}"),
        ("layout", "{mesh: {tp: 2}, rules: [{match: a, shards: [tp]}]}"),
        ("preset", "{extends: lama}"),
        ("preset", "{base: model.}"),
    ],
)
def test_the_schemas_catch_mistakes(kind, text):
    assert not validator(kind).is_valid(yaml.safe_load(text))
