"""Each file beside the weights is carried over, or named."""

import pytest

import ray_reshard
from ray_reshard.core import limits
from ray_reshard.frameworks.registry import WRITERS
from tests.support.llama import save_llama
from tests.support.places import converted, in_format, keys_of, put, visible
from tests.support.shared import shared_path

CARRIED = [
    *(
        "utils.py",
        "kernels/ops/fused.cu",
        "modules.json",
        "1_Pooling/config.json",
        ".gitattributes",
    ),
    *("USE_POLICY.md", "figures/loss curve.png", "bpe.codes", "metadata.json", "logo.svg"),
    "package/optim/schedule.py",
]
NAMED = ["trainer_state.json", "train.log", ".env", "optimizer.pt", "2_Dense/model.safetensors"]
NAMED_FOLDERS = ["runs/", "wandb/", "checkpoint-5/"]


@pytest.fixture
def src(tmp_path):
    save_llama(tmp_path / "src", layers=1)
    return tmp_path / "src"


def test_what_is_carried_and_what_is_named(tmp_path, src, caplog):
    carried = put(src, *CARRIED)
    put(src, *NAMED, *(f"{folder}notes.txt" for folder in NAMED_FOLDERS), ".git/HEAD")
    (src / "data").symlink_to(tmp_path)
    files = visible(converted(src, tmp_path / "out", to="hf"))
    assert files.keys() == {*carried, "config.json", "model.safetensors"}
    assert carried.items() <= files.items()
    assert all(repr(name) in caplog.text for name in (*NAMED, *NAMED_FOLDERS, "data/"))


@pytest.mark.parametrize("to", [name for name in WRITERS if name != "peft"])
def test_they_pass_through_every_format_and_gain_nothing(tmp_path, src, to):
    carried = put(src, "utils.py", "kernels/fused.cu")
    put(src, "manifest.json", "strategy.json")
    assert carried.items() <= converted(src, tmp_path / "mid", **in_format(to)).items()
    back = visible(converted(tmp_path / "mid", tmp_path / "back", to="hf"))
    others = back.keys() - {"config.json", "model.safetensors", "manifest.json", "strategy.json"}
    assert others == (set() if to == "orbax" else {"kernels/fused.cu"}) | {"utils.py"}


def test_the_step_that_a_tracker_names_gives_its_files_too(tmp_path, src):
    ray_reshard.convert(src, tmp_path / "run", to="megatron")
    put(tmp_path / "run/release", "code/utils.py", "ema.pt")
    found = ray_reshard.inspect(tmp_path / "run")
    assert found.side_files == ["config.json", "code/utils.py"]
    assert "ema.pt" in found.skipped


def test_no_file_of_a_format_is_taken_for_a_side_file():
    for source in shared_path("fixtures").glob("*/*/src"):
        try:
            names = ray_reshard.inspect(source).side_files
        except ray_reshard.ReshardError:
            continue
        assert set(names) <= {"config.json", "generation_config.json"}, source


def test_the_base_gives_its_code_and_a_bucket_its_subfolders(tmp_path, src, s3):
    save_llama(tmp_path / "base", layers=1)
    carried = put(tmp_path / "base", "kernels/fused.cu") | put(src, "a/b/c.txt")
    ray_reshard.convert(s3.upload(src, "src"), s3.url("out"), to="hf", config=tmp_path / "base")
    assert carried.items() <= keys_of(s3, "out").items()


def test_a_named_file_does_not_bring_along_the_folder_that_it_was_put_in(tmp_path, src):
    put(src, "tax-return.pdf", "tokenizer.json")
    (src / "config.json").unlink()
    assert ray_reshard.inspect(src / "model.safetensors").side_files == ["tokenizer.json"]


def test_a_data_set_is_named_and_not_copied(src, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SIDE_ENTRIES", 3)
    monkeypatch.setattr(limits, "MAX_SIDE_FILE_BYTES", 1000)
    put(src, *(f"images/{n}.png" for n in range(4)))
    (src / "all.tar").write_bytes(bytes(1001))
    found = ray_reshard.inspect(src)
    assert (found.side_files, {*found.skipped}) == (["config.json"], {"images/", "all.tar"})


def test_a_target_inside_the_source_is_not_carried_into_itself(src):
    out = src / "exports/hf"
    own = put(out, "notes.txt")
    files = visible(converted(src, out, overwrite=True))
    assert files.keys() == {*own, "config.json", "model.safetensors"}
    assert ray_reshard.convert(src, out).already_done


def test_what_lies_around_the_weights_is_taken_or_named(tmp_path, src, caplog):
    save_llama(tmp_path / "run/step_9/policy/weights", layers=1)
    put(tmp_path / "run", "notes.txt", "step_9/config.yaml")
    trained = put(tmp_path / "run/step_9/policy/tokenizer", "tokenizer.model")
    put(src, "tokenizer.model", "speakers.pt", ".env")
    files = converted(tmp_path / "run", tmp_path / "out", to="hf", config=src)
    assert trained.items() <= files.items()
    named = ("notes.txt", "config.yaml", f"{src}/speakers.pt", f"{src}/.env")
    assert all(repr(name) in caplog.text for name in named)
    assert "tokenizer.model" not in caplog.text
    assert f"{src}/model.safetensors" not in caplog.text
