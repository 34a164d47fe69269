"""Write the manual's table of what serves where: `make serving-table`."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import ray_reshard
from ray_reshard.compute.recipes import transformers_fault
from ray_reshard.model.building import model_of
from ray_reshard.model.family import named_family
from ray_reshard.options import SCHEMES
from scripts.reference import markdown_table

PAGE = Path(__file__).parents[1] / "docs/reference/quantisation.md"
TABLE = re.compile(r"(?m)^\| families \|.*\n(\|.*\n)*")
# SGLang 1.0.1 has no class of its own for these.
NOT_IN_SGLANG = (
    "ernie4_5",
    "glm",
    "helium",
    "ministral",
    "mistral4",
    "olmo3",
    "seed_oss",
    "smollm3",
)


def cell(family, scheme):
    model = model_of(named_family(family), {"model_type": "any"})  # No defaults rule blocks out.
    kinds = {block.kind for block in model.blocks}
    if model.scope.truth("transposed"):
        return "refused"
    apart = tuple(replace(b, is_unstacked=b.kind == "stacked_experts") for b in model.blocks)
    has_experts = bool(kinds & {"experts", "stacked_experts"})
    fault = transformers_fault(replace(model, blocks=apart), scheme, has_experts=has_experts)
    # SGLang wants whole blocks in the last branch too, and there Mamba has a row for each head.
    is_ragged = scheme == "fp8" and "mamba2" in kinds
    loaders = ["V", *"S" * (family not in NOT_IN_SGLANG and not is_ragged), *"T" * (not fault)]
    stay = "interleaved_experts" in kinds and scheme != "mxfp4"
    return " ".join(loaders) + ", experts stay" * stay


def table():
    alike = defaultdict(list)
    for family in ray_reshard.models().families:
        if "vllm" in family.judged:
            alike[tuple(cell(family.name, scheme) for scheme in SCHEMES)].append(family.name)
    rows = [[", ".join(families), *cells] for cells, families in alike.items()]
    return markdown_table(["families", *(f"`{scheme}`" for scheme in SCHEMES)], rows)


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table(), PAGE.read_text()))
