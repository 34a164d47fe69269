"""Every option of peft's LoraConfig, on each kind of model and by each route.

The result must compute what the adapted model does, or the refusal must name the setting.
`make adapter-sweep` tries all, or those whose name has a word of ARGS. CI tries a seeded sample.
"""

import copy
import json
import logging
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import peft
import torch
import transformers
from peft.tuners.lora import config as variants
from peft.tuners.lora.astra import preprocess_astra
from peft.tuners.lora.corda import preprocess_corda

import ray_reshard
from tests.support.tiny_models import TOKENS, logits, tiny_model

# For each, the changes to its config, and two linear layers that are adapted by default.
QV, TIED, UNTIED = (
    ["q_proj", "v_proj"],
    {"tie_word_embeddings": True},
    {"tie_word_embeddings": False},
)
MODELS = {
    "llama": (UNTIED, QV),
    "qwen2": (TIED, QV),
    "gemma2": (TIED, QV),
    "phi3": (UNTIED, ["qkv_proj", "gate_up_proj"]),
    "gpt2": (TIED, ["c_attn", "c_proj"]),
    "gptj": (UNTIED, QV),
    "bert": (TIED, ["query", "value"]),
    "bart": (TIED, QV),
    "qwen3_moe": (UNTIED, QV),
    "mixtral": (TIED, QV),
    "gpt_oss": (UNTIED, QV),
    "llama4_text": (UNTIED, QV),
    "deepseek_v3": (UNTIED, ["kv_b_proj", "o_proj"]),
    "nemotron_h": (UNTIED, QV),
    "llava": (UNTIED, QV),
    "gemma3": (TIED, QV),
    "qwen2_5_vl": (TIED, ["q_proj", "qkv"]),
    "qwen3_5": (UNTIED, ["in_proj_qkv", "q_proj"]),
    "qwen3_vl_moe": (UNTIED, ["q_proj", "linear_fc1"]),
}
# With these a refusal is right. For any other setting it is a fault.
MAY_BE_REFUSED = {
    *("alora_invocation_tokens", "arrow_config", "init_lora_weights", "kasa_config"),
    *("layer_replication", "lora_bias", "megatron_config", "use_bdlora", "use_qalora"),
}
KEEP_THE_BASE = (False, "gaussian", "Gaussian", "eva", "orthogonal", "mica", "nora")
CHANGE_THE_BASE = ("pissa", "pissa_niter_2", "olora", "corda", "astra", "lora_ga", "loftq")


def options_for(kind, model):
    """Return LoraConfig's keywords by the name of each case. `tokens` resizes the vocabulary."""
    names = {module: name for name, module in model.named_modules()}
    embedding, head = (
        names[end].rpartition(".")[2]
        for end in (model.get_input_embeddings(), model.get_output_embeddings())
    )
    one, two = usual = MODELS[kind][1]
    text = [name for name in names.values() if not any(map(name.__contains__, ("vis", "cls.")))]
    norm = [name for name in text if "norm" in name.lower() or "ln_" in name][-1]
    stacks = sorted({n.rpartition(".")[2] for n, p in model.named_parameters() if is_stack(n, p)})
    convolutions = [
        name
        for module, name in names.items()
        if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d | torch.nn.MultiheadAttention)
    ]
    size, rows, tie = (
        len(model.get_input_embeddings().weight),
        [100, 4, 5, 6, 77],
        "ensure_weight_tying",
    )
    grown = {"tokens": size + 3}
    cases = {
        "plain": {"task_type": "CAUSAL_LM"} if kind not in ("bert", "bart") else {},
        "notes": {"revision": "v1", "inference_mode": False, "lora_dropout": 0.1, "r": 1},
        "all-linear": {"target_modules": "all-linear"},
        "regex": {"target_modules": rf".*1\..*{one}", "lora_alpha": 0.5},
        "excluded": {"exclude_modules": [two]},
        "layers": {"layers_to_transform": [1, 3], "layers_pattern": ["layers", "layer", "h"]},
        "rslora": {"use_rslora": True, "r": 3},
        "patterns": {"rank_pattern": {two: 6}, "alpha_pattern": {rf"1\..*{one}": 3}},
        "fan_in_fan_out": {"fan_in_fan_out": True, "target_modules": [*usual, head]},
        "bias all": {"bias": "all"},
        "bias lora_only": {"bias": "lora_only"},
        "bias and copies": {"bias": "all", "modules_to_save": [norm, head]},
        "lora_bias": {"lora_bias": True},
        "dora": {"use_dora": True},
        "dora on the ends": {"use_dora": True, "target_modules": [embedding, head, one]},
        "embedding": {"target_modules": [embedding, one]},
        "head": {"target_modules": [head, one]},
        "both ends": {"target_modules": [embedding, head, one]},
        "tied factors": {"target_modules": [embedding, one], tie: True},
        "saved norm": {"modules_to_save": [norm]},
        "saved head": {"modules_to_save": [head]},
        "saved embedding": {"modules_to_save": [embedding]},
        "tied copies": {"modules_to_save": [embedding, head], tie: True},
        "grown": grown,
        "shrunk": {"tokens": size - 2},
        "grown copies": grown | {"modules_to_save": [embedding, head]},
        "grown head": grown | {"modules_to_save": [head]},
        "grown tied copies": grown | {"modules_to_save": [embedding, head], tie: True},
        "grown factors": grown | {"target_modules": [embedding, head, one]},
        "tokens": {"trainable_token_indices": rows},
        "tokens by name": {"trainable_token_indices": {embedding: rows}},
        "tokens of the head": {"trainable_token_indices": {head: rows}},
        "tokens of both": {"trainable_token_indices": {embedding: rows, head: rows}},
        "other tokens": {"trainable_token_indices": {embedding: rows, head: [9, 1]}},
        "tokens under factors": {"trainable_token_indices": rows, "target_modules": [head, one]},
        "tokens and a copy": {"trainable_token_indices": rows, "modules_to_save": [head]},
        "new tokens": grown | {"trainable_token_indices": [size + 2, 1, size]},
        "parameter": {"target_modules": [], "target_parameters": [f"{one}.weight"]},
        **{
            f"init {value}": {"init_lora_weights": value}
            for value in KEEP_THE_BASE + CHANGE_THE_BASE
        },
        "velora": {"velora_config": variants.VeloraConfig(num_groups=2, init_type="random")},
        "monteclora": {"monteclora_config": variants.MontecloraConfig(buffer_size=2)},
        "kasa": {"kasa_config": variants.KasaConfig()},
        "bdlora": {"use_bdlora": variants.BdLoraConfig([one], [two], nblocks=2)},
        "alora": {"alora_invocation_tokens": [52, 26], "task_type": "CAUSAL_LM"},
        "arrow": {"arrow_config": variants.ArrowConfig(top_k=1)},
        "qalora": {"use_qalora": True, "qalora_group_size": 4},
        "replication": {"layer_replication": [[0, 3], [1, 2]]},
        "megatron": {"megatron_config": {"num_layers": 4}, "megatron_core": "megatron.core"},
        "offload": {"runtime_config": variants.LoraRuntimeConfig(ephemeral_gpu_offload=True)},
    }
    cases["init eva"] |= {"eva_config": variants.EvaConfig()}
    cases["init corda"] |= {"corda_config": variants.CordaConfig()}
    cases["init astra"] |= {"astra_config": variants.AstraConfig()}
    cases["init lora_ga"] |= {"lora_ga_config": variants.LoraGAConfig()}
    cases["init loftq"] |= {"loftq_config": variants.LoftQConfig(loftq_bits=8)}
    if stacks:
        patterns = {"rank_pattern": {stacks[0]: 1}, "alpha_pattern": {stacks[-1]: 7}}
        cases["experts"] = {"target_parameters": stacks}
        cases["experts with patterns"] = {"target_parameters": stacks, "r": 4} | patterns
        cases |= {f"experts' {name}": {"target_parameters": [f"experts.{name}"]} for name in stacks}
        cases["experts by old names"] = {"target_modules": ["gate_proj", "up_proj", "down_proj"]}
    if convolutions:
        cases["convolutions"] = {"target_modules": [*convolutions, one]}
        cases["dora on convolutions"] = {"target_modules": [convolutions[0], one], "use_dora": True}
    return {
        name: {"r": 2, "lora_alpha": 5, "target_modules": usual} | k for name, k in cases.items()
    }


def is_stack(name, parameter):
    return parameter.ndim == 3 and ".experts." in name


def adapted(base, options, seed=0):
    """Return a model with an adapter in which all that is trained has moved, as if by training."""
    torch.manual_seed(0)
    base, options = copy.deepcopy(base), copy.deepcopy(options)
    if tokens := options.pop("tokens", None):
        base.resize_token_embeddings(tokens, mean_resizing=False)
    config = peft.LoraConfig(**options)
    _prepare(base, config)
    model = peft.get_peft_model(base, config).eval()
    torch.manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def _prepare(base, config):
    """Some initialisations first look at data."""

    def run():
        texts = torch.randint(4, 100, (8, 1, 24))
        return torch.cat([base(input_ids=text, use_cache=False).logits for text in texts])

    if config.init_lora_weights == "corda":
        preprocess_corda(base, config, run_model=lambda: run().sum())
    elif config.init_lora_weights == "astra":
        preprocess_astra(base, config, run_model=lambda: run().sum())
    elif config.init_lora_weights == "lora_ga":
        peft.preprocess_loraga(base, config, lambda: run().square().mean().backward())


def loaded(folder):
    config = json.loads((folder / "config.json").read_text())
    kind = getattr(transformers, config["architectures"][0])
    model, found = kind.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    assert not any(found.values()), found
    return model


def save_state(model, folder):
    """Save as a trainer does, with each tensor for itself, as FSDP gathers them."""
    model.peft_config["default"].save_pretrained(folder)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    torch.save({"model": state}, folder / "checkpoint.pt")


def assert_computes_alike(ours, theirs):
    # A delta net's recurrence magnifies float32's rounding, also between peft's own two forms.
    most = 1e-3 if any("linear_attn" in name for name in ours.state_dict()) else 1e-4
    for tokens in (TOKENS, torch.arange(len(ours.get_input_embeddings().weight))[None, -8:]):
        torch.testing.assert_close(
            logits(ours, tokens), logits(theirs, tokens), rtol=1e-4, atol=most
        )


def towers(model):
    """Text reaches no tower, so those are compared by their weights."""
    return {name: tensor for name, tensor in model.state_dict().items() if "vis" in name}


class Trial:
    """One adapter on one model. Each route converts it, and returns the result as a model."""

    ROUTES = ("saved", "merged_state", "state_as_adapter", "state_to_peft", "mean")

    def __init__(self, base, options, folder):
        self.base, self.options, self.folder = base, options, folder
        self.model = adapted(base, options)
        logits(self.model)
        self.is_resized = "tokens" in options
        self.save(self.model, "adapter")
        save_state(self.model, folder / "run")
        base.save_pretrained(folder / "base")

    def save(self, model, name):
        model.save_pretrained(self.folder / name, save_embedding_layers=self.is_resized or "auto")

    def publish(self, source, **options):
        ray_reshard.convert(
            self.folder / source, self.folder / "out", to="hf", overwrite=True, **options
        )
        return loaded(self.folder / "out")

    def with_peft(self, adapter):
        base = loaded(self.folder / "base")
        if self.is_resized:
            base.resize_token_embeddings(self.options["tokens"], mean_resizing=False)
        return peft.PeftModel.from_pretrained(base, self.folder / adapter)

    def check(self, ours):
        assert_computes_alike(ours, self.model)
        if towers(ours) and not isinstance(ours, peft.PeftModel):
            theirs = adapted(self.base, self.options).merge_and_unload()
            torch.testing.assert_close(towers(ours), towers(theirs), rtol=1e-4, atol=1e-5)
        if not isinstance(ours, peft.PeftModel):
            ends = (ours.get_input_embeddings().weight, ours.get_output_embeddings().weight)
            was_tied = (
                self.base.get_input_embeddings().weight is self.base.get_output_embeddings().weight
            )
            assert (
                not (was_tied and torch.equal(*ends))
                or ends[0] is ends[1]
                or self.base.config.is_encoder_decoder
            )

    def saved(self):
        self.check(self.publish("base", adapter=self.folder / "adapter"))

    def merged_state(self):
        config = self.folder / "base"
        if self.is_resized:
            self.model.config.save_pretrained(config := self.folder / "resized")
        self.check(self.publish("run", merge_lora=True, config=config))

    def state_as_adapter(self):
        self.check(self.publish("base", adapter=self.folder / "run"))

    def state_to_peft(self):
        folder = self.folder
        ray_reshard.convert(folder / "run", folder / "peft", to="peft", config=folder / "base")
        self.check(self.with_peft("peft"))

    def mean(self):
        """The mean adapter, as peft loads it, must compute what the mean of the models does."""
        folder = self.folder
        self.save(adapted(self.base, self.options, seed=1), "second")
        sources = [folder / "adapter", folder / "second"]
        ray_reshard.average(sources, folder / "mean", to="peft", weights=[1, 3])
        one, two = (self.publish("base", adapter=source).state_dict() for source in sources)
        one = {name: tensor.clone() for name, tensor in one.items()}
        expected = loaded(folder / "out")
        expected.load_state_dict({name: (one[name] + 3 * two[name]) / 4 for name in one})
        assert_computes_alike(self.with_peft("mean"), expected)
        assert_computes_alike(self.publish("base", adapter=folder / "mean"), expected)

    def outcome(self, route):
        try:
            getattr(self, route)()
        except ray_reshard.ReshardError as error:
            allowed = MAY_BE_REFUSED | ({"use_dora"} if route == "mean" else set())
            if self.options.get("init_lora_weights", False) in KEEP_THE_BASE:
                allowed -= {"init_lora_weights"}
            if any(key in str(error) for key in allowed & self.options.keys()):
                return "refused"
            raise
        return "right"


def base_model(kind):
    return tiny_model(kind, **MODELS[kind][0])


def main(words):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    counts = Counter()
    for kind in MODELS:
        for name, options in options_for(kind, base := base_model(kind)).items():
            if words and not any(word in f"{kind}: {name}" for word in words):
                continue
            with tempfile.TemporaryDirectory() as folder:
                try:
                    trial = Trial(base, options, Path(folder))
                except Exception as error:
                    counts["peft refuses"] += 1
                    print(f"{kind}: {name}: peft refuses: {error!r:.100}")
                    continue
                for route in Trial.ROUTES:
                    try:
                        counts[trial.outcome(route)] += 1
                    except Exception as error:
                        counts["FAULT"] += 1
                        print(f"FAULT {kind}: {name}: {route}: {error!r:.400}", flush=True)
    print(dict(counts))
    return bool(counts["FAULT"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
