"""Record what vLLM makes of each model type's linear layers: `make serving-table [ARGS=TYPE...]`.

vLLM's own class loads a tiny model whose matrices can be told apart. That shows which of them it
fuses, which it never quantises, and under which name it looks for each in a quantization_config.
Where it cannot load what transformers saves, only the fusions that the class declares are recorded.
"""

import json
import os
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from ray_reshard.model.serving import TABLE, numbers_as_n
from ray_reshard.model.table import type_names
from tests.golden import notation
from tests.golden.making import by_transformers
from tests.golden.making.by_vllm import as_vllm_reads
from tests.support import tiny_models, vllm

RELEASE = vllm.RELEASES[-1]
# Some classes look at the method before they decide whether a layer may be quantised.
PROBES = {
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "compressed": {"quant_method": "compressed-tensors", "config_groups": {}, "format": "dense"},
}


def served_types():
    registry = vllm.ENVIRONMENT / f"releases/{RELEASE}/vllm/model_executor/models/registry.py"
    known = set(re.findall(r'"(\w+)": \(', registry.read_text()))
    types = {kind for kind in type_names() if tiny_models.MAIN_CLASSES.get(kind) in known}
    return sorted(types | {case.partition("-")[0] for case in notation.cases()})


def models_of(kind, scratch):
    """Yield the folders of tiny models. A family's golden cases show more of its modules."""
    cases = [case for case in notation.cases() if case.partition("-")[0] == kind]
    for case in cases:
        if f"vllm-{RELEASE} tp=2" in notation.runs(case):
            by_transformers.save_model(case, scratch / case)
            yield as_vllm_reads(case, scratch / case)
    if not cases:
        tiny_models.build(tiny_models.tiny_config(kind)).save_pretrained(scratch / kind)
        yield scratch / kind


def probes_of(model):
    config = json.loads((model / "config.json").read_text())
    for name, settings in PROBES.items():
        (probe := Path(f"{model}.{name}")).mkdir()
        os.link(model / "model.safetensors", probe / "model.safetensors")
        (probe / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
        yield vllm.job(probe, probe / "trace") | {"task": "trace", "dtype": "bfloat16"}


def entry_of(traces):
    layers, experts, plain = defaultdict(list), defaultdict(list), set()
    for layer in (layer for trace in traces for layer in trace):
        sources = [numbers_as_n(name.removesuffix(".weight")) for name in layer["sources"]]
        served = numbers_as_n(layer["asked_as"] or "")
        if layer["asked_as"] is None:
            kinds = zip(sources, layer["sources"], strict=True)
            plain |= {module for module, name in kinds if name.endswith(".weight")}
        elif layer["experts"]:
            experts[served] = sorted({*experts[served], *sources})
        elif sources not in ([], [served], *layers[served]):
            layers[served].append(sources)
    entry = {
        "layers": sorted([served, each] for served in layers for each in layers[served]),
        "experts": sorted([served, sources] for served, sources in experts.items() if sources),
        "plain": sorted(plain),
    }
    return {key: value for key, value in entry.items() if value}


def main(kinds):
    with tempfile.TemporaryDirectory() as folder:
        scratch, jobs = Path(folder), {}
        for kind in kinds:
            try:
                jobs[kind] = [job for at in models_of(kind, scratch) for job in probes_of(at)]
            except Exception as error:
                print(f"{kind}: transformers builds no tiny model: {error!r:.150}")
        every = [job for own in jobs.values() for job in own]
        vllm.run(RELEASE, every, scratch, "vllm_quantised.py")
        table = json.loads(TABLE.read_text()) if TABLE.exists() else {}
        for kind, own in jobs.items():
            files = [Path(job["saved"], "rank-0.json") for job in own]
            traces = [json.loads(file.read_text()) for file in files if file.exists()]
            table.pop(kind, None)
            if traces:
                table[kind] = entry_of(traces)
            elif own:
                if (declared := Path(own[0]["saved"], "declared.json")).exists():
                    fused = json.loads(declared.read_text())
                    table[kind] = {"branches": [group for group in fused if len(group) > 1]}
                print(f"{kind}: {vllm.failure(own[0]['saved']).strip().splitlines()[-1]:.150}")
    lines = (
        f"{json.dumps(kind)}:{json.dumps(table[kind], separators=(',', ':'))}"
        for kind in sorted(table)
    )
    TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1:] or served_types())
