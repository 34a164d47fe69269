"""Has the real frameworks make the golden files: `make golden`, or `ARGS="-f vllm llama"`."""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import yaml

from tests.golden import notation
from tests.golden.making import by_megatron, by_torchtitan, by_transformers, by_vllm
from tests.golden.making.tracing import Tracer, UntraceableError, shapes

MAKERS = {"megatron": by_megatron, "torchtitan": by_torchtitan, "vllm": by_vllm}
HEADING = "# Made by `make golden` with the real frameworks. See ../notation.py.\n"


def live_state(model, weights):
    """Only a model whose `state_dict()` differs from its files has this section."""
    state = by_transformers.state_dict(model)
    same = all(np.array_equal(weights.get(name), state[name]) for name in state)
    return {} if same else {"state_dict": {"tensors": Tracer(weights).entries([state])}}


def shortest(saved, earlier):
    """Return a section whole, or as its differences from an earlier one."""
    forms = [saved]
    for run, other in earlier.items():
        ours, theirs = saved["tensors"], other["tensors"]
        changed = [key for key in sorted(ours | theirs) if ours.get(key) != theirs.get(key)]
        forms.append({"like": run} | saved | {"tensors": {key: ours.get(key) for key in changed}})
    return min(forms, key=lambda form: len(repr(form)))


def write(case, config, weights, runs):
    alike = defaultdict(list)
    for run, saved in sorted(runs.items()):
        alike[run.partition(" ")[2], repr(saved)].append(run)
    sections = {"transformers": shapes({name: array.shape for name, array in weights.items()})}
    earlier = {}
    for (degrees, _), members in alike.items():
        title = ", ".join(run.split()[0] for run in members) + f" at {degrees}" * bool(degrees)
        alike_runs = {run: saved for run, saved in earlier.items() if run[:4] == title[:4]}
        sections[title] = shortest(runs[members[0]], alike_runs)
        earlier[members[0]] = runs[members[0]]
    texts = [f"{HEADING}config: {yaml.dump(config, width=96, default_flow_style=True)}"]
    texts += [yaml.dump({key: sections[key]}, sort_keys=False, width=1000) for key in sections]
    (notation.FILES / f"{case}.yaml").write_text("\n".join(texts))


def main(cases, frameworks, scratch):
    models = {case: scratch / "models" / case for case in cases}
    made = {case: by_transformers.save_model(case, model) for case, model in models.items()}
    runs = {}
    for case, (_, weights) in made.items():
        before = notation.runs(case) if case in notation.cases() else {}
        kept = {run: before[run] for run in before if not run.startswith(("state", *frameworks))}
        runs[case] = kept
        if case not in by_transformers.PUBLISHED or "state_dict" in before:
            runs[case] |= live_state(models[case], weights)
    for framework in frameworks:
        (scratch / framework).mkdir()
        for case, run, ranks, more in MAKERS[framework].saves(models, scratch / framework):
            try:
                if isinstance(ranks, str):
                    raise UntraceableError(ranks)
                saved = {"tensors": Tracer(made[case][1]).entries(ranks)}
            except UntraceableError as error:
                print(f"No record of {case} in {run}: {str(error)[-900:]}", file=sys.stderr)
                continue
            runs[case][run] = saved | more
    for case in cases:
        write(case, *made[case], runs[case])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(by_transformers.CASES))
    parser.add_argument("-f", "--framework", action="append", choices=MAKERS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(arguments.cases, arguments.framework or list(MAKERS), Path(folder))
