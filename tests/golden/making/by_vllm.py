"""vLLM loads transformers' files by its own rules, and saves what each rank then holds."""

import shutil
from collections import defaultdict
from pathlib import Path

from tests.golden.making.by_transformers import FOR_VLLM, edit_config
from tests.golden.making.tracing import folded
from tests.golden.notation import module_of, options_of
from tests.support import vllm
from tests.support.tensors import load_whole, save_file

DEGREES = ["tp=2", "tp=2 pp=2"]
# Its stages save different layers under the same keys.
WITHOUT_STAGES = ["glm5_next"]
WITH_REPEATED_HEADS = ["llama", "phi3", "olmoe", "minimax_m2", "qwen3_moe"]


def saves(models, scratch):
    """Yield each case, the run, the tensors of its ranks or why there are none, and the stages."""
    models = {case: as_vllm_reads(case, model) for case, model in models.items()}
    for release in vllm.RELEASES:
        jobs = {}
        for case, model in models.items():
            for degrees in DEGREES + ["tp=4"] * (case in WITH_REPEATED_HEADS):
                options = options_of(run := f"vllm-{release} {degrees}")
                del options["to"]
                # Release 0.20 gives the files of all stages the same names.
                if "pp" not in options or (release != "0.20" and case not in WITHOUT_STAGES):
                    jobs[case, run] = vllm.job(model, scratch / case / run, **options)
        vllm.run(release, list(jobs.values()), scratch)
        for (case, run), job in jobs.items():
            if failure := vllm.failure(job["saved"]):
                yield case, run, failure, {}
            else:
                ranks = vllm.ranks_in(job["saved"])
                ranks = [vllm.comparable(rank, load_whole(job["model"])) for rank in ranks]
                yield case, run, *_by_tensor_rank(ranks, job["tp"])


def as_vllm_reads(case, model):
    """Return a copy as its makers publish it, where vLLM does not take what transformers saves."""
    copy = Path(shutil.copytree(model, f"{model}.for-vllm"))
    edit_config(copy, FOR_VLLM.get(case, {}))
    if case == "qwen3_vl_moe":
        tensors = load_whole(model)
        experts = {name: tensors[name].swapaxes(1, 2) for name in tensors if ".experts." in name}
        save_file(copy / "model.safetensors", tensors | experts, {"format": "pt"})
    return copy


def _by_tensor_rank(ranks, tp):
    joined, stages = [{} for _ in range(tp)], defaultdict(set)
    for number, tensors in enumerate(ranks):
        for key, array in tensors.items():
            assert (joined[number % tp].setdefault(key, array) == array).all(), key
            stages[module_of(key)].add(number // tp)
    held = {module: " ".join(map(str, sorted(stages[module]))) for module in sorted(stages)}
    held = {module: int(text) if text.isdigit() else text for module, text in held.items()}
    return joined, {"stages": folded(held)} if len(ranks) > tp else {}
