"""The libraries that keep a moving average save one, and say themselves what it is."""

import copy

import lightning
import pytest
import torch
from diffusers import UNet2DModel
from diffusers.training_utils import EMAModel
from ema_pytorch import EMA
from lightning.pytorch.callbacks import WeightAveraging
from safetensors.torch import load_file
from torch.distributed import checkpoint as dcp
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch_ema import ExponentialMovingAverage
from transformers import AutoModelForCausalLM

import ray_reshard
from tests.support import torchtitan_runs as titan
from tests.support.megatron_runs import SAVED_AT
from tests.support.resumed_runs import deepspeed_client_state
from tests.support.torch_ranks import TOKENS, assert_same_tensors, llama, run_ranks

pytestmark = pytest.mark.timeout(600)


def trained(model, update, loss=lambda model, step: model(TOKENS[step], labels=TOKENS[step]).loss):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(3):
        loss(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
        update()


def with_averaged_model(model):
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    trained(model, lambda: average.update_parameters(model))
    return {"model": model.state_dict(), "swa": average.state_dict()}, average.module


def with_ema_pytorch(model):
    average = EMA(model, update_after_step=0, update_every=1)
    trained(model, average.update)
    return average.state_dict(), average.ema_model


def with_a_list(make, update):
    def save(model):
        average = make(model.parameters(), decay=0.8)
        trained(model, lambda: getattr(average, update)(model.parameters()))
        averaged = copy.deepcopy(model)
        average.copy_to(averaged.parameters())
        return {"model": model.state_dict(), "ema": average.state_dict()}, averaged

    return save


LIBRARIES = {
    "torch": with_averaged_model,
    "ema-pytorch": with_ema_pytorch,
    "torch-ema": with_a_list(ExponentialMovingAverage, "update"),
    "diffusers": with_a_list(EMAModel, "step"),
}


def assert_publishes(source, model, target, **options):
    ray_reshard.convert(source, target, to="hf", overwrite=True, **options)
    loaded, problems = AutoModelForCausalLM.from_pretrained(target, output_loading_info=True)
    assert not any(problems.values())
    assert_same_tensors(loaded.state_dict(), model.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("form", ["file", "tied", "tied dcp"])
def test_either_is_published(library, form, tmp_path):
    model = llama(tie_word_embeddings="tied" in form)
    state, averaged = LIBRARIES[library](model)
    assert not torch.equal(averaged.model.norm.weight, model.model.norm.weight)
    model.config.save_pretrained(run := tmp_path / "run")
    dcp.save(state, checkpoint_id=run) if "dcp" in form else torch.save(state, run / "last.pt")
    assert_publishes(run, model, tmp_path / "out")
    assert_publishes(run, averaged, tmp_path / "out", ema=True)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_and_deepspeed_load_both_into_live_modules(tmp_path):
    model = llama(tie_word_embeddings=True)
    state, _ = with_averaged_model(model)
    model.config.save_pretrained(run := tmp_path / "run")
    torch.save(state, run / "last.pt")
    ray_reshard.convert(run, tmp_path / "dcp", to="dcp", names="state_dict", fsdp=3)
    other = llama(seed=1, tie_word_embeddings=True)
    loaded = {**other.state_dict(), "swa": AveragedModel(other).state_dict()}
    dcp.load(loaded, checkpoint_id=tmp_path / "dcp")
    assert_same_tensors(loaded.pop("swa"), state["swa"])
    assert_same_tensors(loaded, state["model"])
    ray_reshard.convert(run, tmp_path / "zero", to="deepspeed")
    run_ranks(2, deepspeed_client_state, tmp_path / "zero", tmp_path / "again", "swa")
    averaged = AveragedModel(other)
    averaged.load_state_dict(state["swa"])
    assert_publishes(tmp_path / "again", averaged.module, tmp_path / "out", ema=True, config=run)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = llama()

    def training_step(self, tokens):
        return self.net(tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


@pytest.mark.filterwarnings("ignore")
def test_lightning_saves_the_average_in_the_place_of_the_weights(tmp_path):
    module, live = Module(), {}

    class Saving(lightning.Callback):
        def on_train_epoch_end(self, trainer, _):
            trainer.save_checkpoint(tmp_path / "run/last.ckpt")
            live["model"] = copy.deepcopy(module.net)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    batches = torch.utils.data.DataLoader(TOKENS[:3], batch_size=None)
    callbacks = [WeightAveraging(multi_avg_fn=get_ema_multi_avg_fn(0.8)), Saving()]
    lightning.Trainer(max_epochs=1, callbacks=callbacks, **quiet).fit(module, batches)
    module.net.config.save_pretrained(tmp_path / "run")
    assert not torch.equal(module.net.lm_head.weight, live["model"].lm_head.weight)
    assert_publishes(tmp_path / "run", live["model"], tmp_path / "out")
    assert_publishes(tmp_path / "run", module.net, tmp_path / "out", ema=True)


def test_diffusers_saves_it_in_a_folder_beside_the_model(tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    model = UNet2DModel(8, block_out_channels=[8], norm_num_groups=4, layers_per_block=1, **blocks)
    average = EMAModel(model.parameters(), model_cls=UNet2DModel, model_config=model.config)
    noise = torch.randn(1, 3, 8, 8)
    trained(model, lambda: average.step(model.parameters()), lambda m, n: m(noise, n).sample.std())
    model.save_pretrained(tmp_path / "unet")
    average.save_pretrained(tmp_path / "unet_ema")
    ray_reshard.convert(tmp_path / "unet", tmp_path / "out", to="hf", ema=True)
    average.copy_to(model.parameters())
    loaded = UNet2DModel.from_pretrained(tmp_path / "out")
    assert_same_tensors(loaded.state_dict(), model.state_dict())


def test_the_buffers_of_batch_norm_are_no_part_of_a_list(tmp_path):
    layers = (m for _ in range(2) for m in (torch.nn.Linear(16, 16), torch.nn.BatchNorm1d(16)))
    model, inputs = torch.nn.Sequential(*layers), torch.randn(4, 16)
    average = ExponentialMovingAverage(model.parameters(), 0.8)
    trained(model, average.update, lambda model, _: model(inputs).abs().mean())
    torch.save({"model": model.state_dict(), "ema": average.state_dict()}, tmp_path / "last.pt")
    ray_reshard.convert(tmp_path / "last.pt", tmp_path / "out", ema=True)
    average.copy_to()
    expected = model.state_dict(prefix="model.")
    assert_same_tensors(load_file(tmp_path / "out/model.safetensors"), expected)


@pytest.fixture(scope="module")
def titans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("titan")
    config, saving = (
        titan.save_config(folder / "config"),
        {"save_at": SAVED_AT, "decays": [0.5, 0.9]},
    )
    jobs = {"dcp": {"ranks": 2}, "own": {"ranks": 4, "tp": 2, "backend": "torch_checkpointing"}}
    results = titan.train(folder, {name: saving | job for name, job in jobs.items()})
    # Through the names of transformers, and back to torchtitan's fused weights.
    ray_reshard.convert(
        folder / "own", folder / "live", to="dcp", names="state_dict", config=config
    )
    ray_reshard.convert(folder / "live", folder / f"back/step-{SAVED_AT}", to="torchtitan")
    return folder, results | titan.train(folder, {"back": {"ranks": 2, "decays": [0.5, 0.9]}})


@pytest.mark.parametrize("run", ["dcp", "own"])
def test_torchtitans_are_read_from_both_of_its_formats(titans, run, tmp_path):
    folder, results = titans
    ray_reshard.convert(folder / run, tmp_path / "all", exclude=["optimizer.*"])
    averages = {f"ema.{name}": tensor for name, tensor in results[run]["saved_ema"].items()}
    assert_same_tensors(
        load_file(tmp_path / "all/model.safetensors"), results[run]["saved"] | averages
    )
    options = {"to": "hf", "config": folder / "config"}
    ray_reshard.convert(folder / run, tmp_path / "ema", ema=True, exclude=["*0p5"], **options)
    slow = {n.split(".ema_params")[0][10:]: t for n, t in averages.items() if n.endswith("0p9")}
    torch.save(slow, tmp_path / "slow.pt")
    ray_reshard.convert(tmp_path / "slow.pt", tmp_path / "expected", **options)
    assert ray_reshard.diff(tmp_path / "ema", tmp_path / "expected").equal


def test_torchtitan_goes_on_with_its_averages(titans):
    _, results = titans
    whole, resumed = results["own"]["ema"], results["back"]["ema"]
    moved = max((whole[name] - results["own"]["saved_ema"][name]).abs().max() for name in whole)
    # Without TP, Muon rounds otherwise. An average that began anew would be off by all of `moved`.
    torch.testing.assert_close(resumed, whole, rtol=0, atol=moved.item() / 5)
