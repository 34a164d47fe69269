"""Each file beside the weights is carried over, or named."""

import json
import shutil

import pytest

import ray_reshard
from ray_reshard.core import limits
from tests.support.llama import save_llama
from tests.support.places import WHOLE_WRITERS, converted, in_format, keys_of, put, visible
from tests.support.shared import shared_path

CARRIED = [
    *("generation_config.json", "tokenizer.model", "bpe.codes", "preprocessor_config.json"),
    *(
        "chat_template.jinja",
        "additional_chat_templates/tools.jinja",
        "qformer_tokenizer/vocab.txt",
    ),
    *("README.md", "LICENSE.txt", "Notice", "USE_POLICY.md", ".gitattributes"),
]
NAMED = [
    *("credentials.json", "id_rsa", "data/train.jsonl", ".env", "wandb_config.json", "train.py"),
    *("tokenizer_data.jsonl", "trainer_state.json", "train.log", "optimizer.pt", "metadata.json"),
]
NAMED_FOLDERS = ["runs/", "wandb/", "checkpoint-5/"]


def edit(file, **keys):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | keys))


@pytest.fixture
def src(tmp_path):
    save_llama(tmp_path / "src", layers=1)
    return tmp_path / "src"


def test_only_a_models_files_are_carried_and_one_line_names_the_rest(tmp_path, src, caplog):
    carried = put(src, *CARRIED)
    put(src, *NAMED, *(f"{folder}notes.txt" for folder in NAMED_FOLDERS), ".git/HEAD")
    put(tmp_path, "home/token")
    (src / "home").symlink_to(tmp_path / "home")
    (src / "token").symlink_to(tmp_path / "home/token")
    files = visible(converted(src, tmp_path / "out", to="hf"))
    assert files.keys() == {*carried, "config.json", "model.safetensors"}
    assert carried.items() <= files.items()
    (line,) = (message for message in caplog.messages if "--carry" in message)
    assert all(repr(name) in line for name in (*NAMED, "runs/", "wandb/", "home/", "token"))
    assert "'checkpoint-5/'" in caplog.text


def test_a_link_is_followed_only_to_a_models_file(tmp_path, src, caplog):
    blob = f"blobs/{'5a' * 20}"
    put(tmp_path, "token", blob, "base/llama3.model")
    (src / "README.md").symlink_to(tmp_path / "token")
    (src / "merges.txt").symlink_to(tmp_path / blob)
    (src / "tokenizer.model").symlink_to(tmp_path / "base/llama3.model")
    assert {*ray_reshard.inspect(src).side_files} == {
        "config.json",
        "merges.txt",
        "tokenizer.model",
    }
    assert "README.md" in converted(src, tmp_path / "asked", carry=["README.md"])
    (src / "vocab.txt").symlink_to(tmp_path / "token")
    with pytest.raises(ray_reshard.ReshardError, match=r"vocab\.txt is a link to .*token"):
        ray_reshard.convert(src, tmp_path / "out")


def test_declared_code_is_carried_with_what_it_imports(tmp_path, src):
    code = {
        "modeling_acme.py": "from . import (\n  ops,  # fast\n  rope as r)\nimport torch, util\n",
        "ops.py": "def f():\n    from .kernels.fused import g\n",
        "kernels/fused.py": "from ..shared import h\nfrom .ops import i",
        "tok.py": 'VOCAB_FILES_NAMES = {"vocab_file": "acme_words.txt"}\nopen("credentials.json")',
    }
    needed = put(src, "rope.py", "util.py", "shared.py", "kernels/__init__.py", "acme_words.txt")
    put(src, *code, "train.py", "modeling_unused.py", "credentials.json", "kernels/bench.py")
    for name, text in code.items():
        (src / name).write_text(text)
    edit(src / "config.json", auto_map={"AutoModel": "modeling_acme.Acme"})
    edit(src / "tokenizer_config.json", auto_map={"AutoTokenizer": ["org/repo--tok.Tok", None]})
    found = {*ray_reshard.inspect(src).side_files} - {"config.json", "tokenizer_config.json"}
    assert found == {*code, *needed}


def test_declared_sub_modules_are_carried(src):
    put(src, "1_Pooling/config.json", "1_Pooling/notes.txt", "other/config.json")
    (src / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}, {"path": "../.."}]')
    found = ray_reshard.inspect(src).side_files
    assert {*found} == {"config.json", "modules.json", "1_Pooling/config.json"}


def test_carry_adds_files(tmp_path, src, caplog):
    put(src, "a.png", "figures/b.png", "evals/x/y.json", ".env", "runs/z.txt", "extra.pt", "c.txt")

    def extra(*globs):
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        return visible(converted(src, out, carry=globs)).keys() - {
            "config.json",
            "model.safetensors",
        }

    assert extra("*.png", "evals/") == {"a.png", "figures/b.png", "evals/x/y.json"}
    assert extra("*") == {"a.png", "figures/b.png", "evals/x/y.json", "c.txt"}
    assert extra(".env", "runs/*", "*.pt", "*.jpg") == {".env", "runs/z.txt", "extra.pt"}
    assert "--carry '*.jpg' matches no file" in caplog.text


def test_a_trainers_files_go_only_to_a_training_target(tmp_path, src):
    own = put(src, "trainer_state.json", "scheduler.pt", "rng_state_0.pth")
    assert own.items() <= converted(src, tmp_path / "resumed", to="dcp").items()
    assert own.keys().isdisjoint(converted(src, tmp_path / "published", to="hf"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("given", [None, "", "config.json"])
def test_json_and_templates_are_written_as_plain_utf8(tmp_path, src, encoding, given):
    home = src if given is None else tmp_path / "base"
    texts = {"config.json": (src / "config.json").read_text()}
    texts |= {} if given else {"generation_config.json": "{}", "chat_template.jinja": "{{ 'é' }}"}
    (src / "config.json").unlink()
    home.mkdir(exist_ok=True)
    for name, text in texts.items():
        (home / name).write_bytes(text.encode(encoding))
    files = converted(
        src, tmp_path / "out", to="hf", config=None if given is None else home / given
    )
    assert {name: files[name].decode() for name in texts} == texts


def test_the_trained_tokenizer_wins_whole(tmp_path, src, caplog):
    base = tmp_path / "base"
    save_llama(base, layers=1)
    put(base, "vocab.json", "chat_template.jinja", "README.md")
    edit(base / "special_tokens_map.json", eos_token="</s>")
    edit(base / "generation_config.json", eos_token_id=2)
    (src / "config.json").unlink()
    edit(src / "tokenizer_config.json", eos_token="<end>")
    edit(src / "tokenizer.json", added_tokens=[{"id": 9, "content": "<end>"}])
    files = visible(converted(src, tmp_path / "out", to="hf", config=base))
    configs = {"config.json", "generation_config.json", "tokenizer_config.json"}
    assert files.keys() == {*configs, "tokenizer.json", "README.md", "model.safetensors"}
    assert json.loads(files["generation_config.json"]) == {"eos_token_id": [9, 2]}
    assert f"Took the tokenizer of {src}, " in caplog.text


def test_a_template_alone_is_laid_over_the_bases_tokenizer(tmp_path, src):
    save_llama(base := tmp_path / "base", layers=1)
    kept = put(base, "tokenizer.model", "special_tokens_map.json")
    put(base, "chat_template.json")
    kept |= put(src, "chat_template.jinja")
    files = visible(converted(src, tmp_path / "out", to="hf", config=base))
    assert files.keys() == {*kept, "config.json", "model.safetensors"}


@pytest.mark.parametrize("options", [{"tp": 2}, {"to": "vllm", "tp": 2}, {"to": "torch", "tp": 2}])
def test_one_ranks_file_is_not_taken_for_the_model(tmp_path, src, options):
    ray_reshard.convert(src, tmp_path / "ranks", **options)
    file = min((tmp_path / "ranks").glob("*rank*"))
    with pytest.raises(ray_reshard.ReshardError, match="is one rank's share"):
        ray_reshard.convert(file, tmp_path / "out")
    assert ray_reshard.inspect(file).tensors


@pytest.mark.parametrize(
    "name", ["mp_rank_0{}_model_states.pt", "mp_rank_0{}/model.pt", "consolidated.0{}.pth"]
)
def test_the_file_of_rank_0_is_the_model_only_if_no_other_rank_differs(tmp_path, src, name):
    ray_reshard.convert(src, tmp_path / "ranks", to="torch", tp=2)
    files = [tmp_path / "run" / name.format(rank) for rank in range(2)]
    for file, saved in zip(files, sorted((tmp_path / "ranks").glob("rank*")), strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(saved, file)
        if file == files[0]:
            assert ray_reshard.load(file)
    for file in files:
        with pytest.raises(ray_reshard.ReshardError, match="is one rank's share"):
            ray_reshard.load(file)


@pytest.mark.parametrize("to", [name for name in WHOLE_WRITERS if name != "peft"])
def test_they_pass_through_every_format_and_gain_nothing(tmp_path, src, to):
    carried = put(src, "README.md", "additional_chat_templates/a.jinja")
    put(src, "manifest.json", "strategy.json")
    assert carried.items() <= converted(src, tmp_path / "mid", **in_format(to)).items()
    back = visible(converted(tmp_path / "mid", tmp_path / "back", to="hf"))
    others = back.keys() - {"config.json", "model.safetensors"}
    assert others == carried.keys()


def test_the_step_that_a_tracker_names_gives_its_files_too(tmp_path, src):
    ray_reshard.convert(src, tmp_path / "run", to="megatron")
    put(tmp_path / "run/release", "LICENSE", "ema.pt")
    found = ray_reshard.inspect(tmp_path / "run")
    assert sorted(found.side_files) == ["LICENSE", "config.json"]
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
    edit(src / "config.json", auto_map={"AutoModel": "code.acme.Acme"})
    carried = put(tmp_path / "base", "code/acme.py") | put(src, "a/b/c.txt")
    source, options = s3.upload(src, "src"), {"config": tmp_path / "base", "carry": ["a/*"]}
    ray_reshard.convert(source, s3.url("out"), to="hf", **options)
    assert carried.items() <= keys_of(s3, "out").items()


def test_a_named_file_does_not_bring_along_the_folder_that_it_was_put_in(tmp_path, src):
    put(src, "tax-return.pdf", "tokenizer.json")
    (src / "config.json").unlink()
    assert ray_reshard.inspect(src / "model.safetensors").side_files == ["tokenizer.json"]


def test_a_data_set_is_named_and_not_copied(src, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SIDE_ENTRIES", 3)
    put(src, *(f"images/{n}.png" for n in range(4)))
    (src / "all.tar").write_bytes(bytes(1001))
    found = ray_reshard.inspect(src)
    assert (found.side_files, {*found.skipped}) == (["config.json"], {"images/", "all.tar"})


def test_a_target_inside_the_source_is_not_carried_into_itself(src):
    out = src / "exports/hf"
    own = put(out, "notes.txt")
    files = visible(converted(src, out, overwrite=True, carry=["*"]))
    assert files.keys() == {*own, "config.json", "model.safetensors"}
    assert ray_reshard.convert(src, out, carry=["*"]).already_done


def test_what_lies_around_the_weights_is_taken_or_named(tmp_path, src, caplog):
    save_llama(tmp_path / "run/step_9/policy/weights", layers=1)
    put(tmp_path / "run", "notes.txt", "step_9/config.yaml")
    trained = put(tmp_path / "run/step_9/policy/tokenizer", "tokenizer.model")
    put(src, "tokenizer.model", "speakers.pt", ".env")
    files = converted(tmp_path / "run", tmp_path / "out", to="hf", config=src)
    assert trained.items() <= files.items()
    named = ("notes.txt", "config.yaml", f"{src}/speakers.pt", f"{src}/.env")
    assert all(repr(name) in caplog.text for name in named)
    assert f"Took the tokenizer of {tmp_path}/run/step_9/policy/tokenizer," in caplog.text
    assert f"{src}/model.safetensors" not in caplog.text


@pytest.mark.parametrize("stray", ["reward.model", "dict.txt"])
def test_a_stray_file_does_not_displace_the_bases_tokenizer(tmp_path, src, stray):
    save_llama(base := tmp_path / "base", layers=1)
    kept = put(base, "spiece.model", "chat_template.jinja")
    put(src, stray)
    assert kept.items() <= converted(src, tmp_path / "out", to="hf", config=base).items()


def test_files_that_only_look_like_a_models_are_named_and_left(tmp_path, src, caplog):
    left = [*put(src, "xgb.model", "license_key.txt", "README-passwords.md"), "NOTICE"]
    put(tmp_path, ".docker/config.json")
    (src / "NOTICE").symlink_to(tmp_path / ".docker/config.json")
    kept = put(src, "tiktoken.model", "README_zh.md", "LICENSE-MODEL")
    files = visible(converted(src, tmp_path / "out", to="hf"))
    assert files.keys() == {*kept, "config.json", "model.safetensors"}
    assert all(repr(name) in caplog.text for name in left)


def test_a_tokenizer_with_its_own_code_keeps_a_vocabulary_of_any_name(src):
    put(src, "ice_text.model")
    edit(src / "tokenizer_config.json", auto_map={"AutoTokenizer": ["org/repo--tok.Tok", None]})
    assert "ice_text.model" in ray_reshard.inspect(src).side_files


@pytest.mark.parametrize(("newer", "end"), [({}, 9), ({"added_tokens_decoder": {}}, 8)])
def test_the_end_token_is_the_one_that_transformers_takes(tmp_path, src, newer, end):
    save_llama(base := tmp_path / "base", layers=1)
    edit(base / "generation_config.json", eos_token_id=2)
    edit(src / "tokenizer.json", model={"vocab": {"<a>": 8, "<b>": 9}})
    edit(src / "tokenizer_config.json", eos_token="<a>", **newer)
    edit(src / "special_tokens_map.json", eos_token="<b>")
    files = converted(src, tmp_path / "out", to="hf", config=base)
    assert json.loads(files["generation_config.json"]) == {"eos_token_id": [end, 2]}
