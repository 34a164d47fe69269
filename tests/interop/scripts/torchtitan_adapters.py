"""One release of torchtitan loads Hugging Face's files through its own adapter.

`python torchtitan_adapters.py RELEASE JOBS.json`. A job builds a debug `flavour` of a `package`
with other `sizes`, loads `model`, and writes the model's state to the file `saved`.
"""

import ast
import inspect
import json
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file, save_file
from torchtitan_peer import allow_a_cpu


class Resized(ast.NodeTransformer):
    """Flavours state their sizes as constants. `call.name` is a size in that call alone."""

    def __init__(self, sizes):
        self.sizes = sizes

    def value(self, name, node):
        return ast.parse(repr(self.sizes[name])).body[0].value if name in self.sizes else node

    def visit_Assign(self, node):
        node.value = self.value(ast.unparse(node.targets[0]), self.visit(node.value))
        return node

    def visit_Call(self, node):
        self.generic_visit(node)
        function = ast.unparse(node.func)
        for keyword in node.keywords:
            keyword.value = self.value(keyword.arg, keyword.value)
            if isinstance(keyword.value, ast.Constant) or function.endswith("RoPE.Config"):
                keyword.value = self.value(f"{function}.{keyword.arg}", keyword.value)
        given = {keyword.arg for keyword in node.keywords}
        for called, _, name in (size.rpartition(".") for size in self.sizes):
            if called == function and name not in given:
                node.keywords.append(ast.keyword(name, self.value(f"{called}.{name}", None)))
        return node


def from_flavour(job, release):
    module = f"torchtitan.models.{job['package']}{'.flavors' * (release == '0.4')}"
    flavours = dict(vars(import_module(module)))
    name = f"_{job['flavour']}"
    for function in [*job.get("helpers", ()), name]:
        tree = Resized(job["sizes"]).visit(ast.parse(inspect.getsource(flavours[function])))
        exec(ast.unparse(ast.fix_missing_locations(tree)), flavours)
    options = {}
    if release == "0.4":
        options = {"seq_len": 64, "parallelism": flavours["ParallelismConfig"]()}
    if "attn_backend" in inspect.signature(flavours[name]).parameters:
        options["attn_backend"] = "flex"
    config = flavours[name](**options)
    return config, config.build()


def from_arguments(job):
    package, sizes = import_module(f"torchtitan.models.{job['package']}"), job["sizes"]
    specification = package.get_train_spec()
    arguments = specification.model_args[job["flavour"]]
    sizes |= {"moe_inter_dim": sizes.get("moe_hidden_dim"), "multiple_of": sizes["hidden_dim"]}
    if "num_experts" in sizes:
        sizes["moe_args"] = replace(arguments.moe_args, num_experts=sizes["num_experts"])
    arguments = replace(arguments, **{key: sizes[key] for key in sizes.keys() & vars(arguments)})
    return arguments, specification.model_cls(arguments)


def adapter_class(package, release):
    folder = f"torchtitan.models.{package}{'.model' * (release == '0.2')}"
    module = import_module(f"{folder}.state_dict_adapter")
    classes = (member for _, member in inspect.getmembers(module, inspect.isclass))
    return next(kind for kind in classes if kind.__module__ == module.__name__)


def as_published(tensors, job):
    """Adapters read the files that a model's makers publish, which transformers saves otherwise."""
    firsts = [name for name in tensors if name.endswith(".experts.0.up_proj.weight")]
    for name in firsts if job.get("stacks_experts") else ():
        at, experts = name.removesuffix("0.up_proj.weight"), range(job["sizes"]["num_experts"])
        gate, up, down = (
            torch.stack([tensors.pop(f"{at}{n}.{role}_proj.weight") for n in experts])
            for role in ("gate", "up", "down")
        )
        tensors |= {f"{at}gate_up_proj": torch.cat([gate, up], 1), f"{at}down_proj": down}
    return tensors


def run(job, release):
    config, model = from_arguments(job) if release == "0.2" else from_flavour(job, release)
    for buffer in model.buffers():
        buffer.zero_()
    adapter = adapter_class(job["package"], release)(config, None)
    given = adapter.from_hf(as_published(load_file(job["model"]), job))
    missing, unexpected = model.load_state_dict(given, strict=False)
    assert not unexpected, unexpected
    assert all("expert_bias" in key for key in missing), missing
    save_file({key: t.contiguous().clone() for key, t in model.state_dict().items()}, job["saved"])


if __name__ == "__main__":
    allow_a_cpu()
    sys.modules["torchtitan.models.common.attn_gym"] = MagicMock()  # Kernels for linear attention.
    for one in json.loads(Path(sys.argv[2]).read_text()):
        run(one, sys.argv[1])
