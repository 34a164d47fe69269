"""Reading golden files, which say what a real framework stores of each tensor of a tiny model.

    model.layers.{0,1}.self_attn.qkv_proj.weight:
      0: 16x16 = q_proj.weight[0:8] + k_proj.weight[0:4] + v_proj.weight[0:4]

Braces give alternatives, and `key[2]` is one slice of a stacked tensor. Below a key are the ranks
that hold it, unless all hold the same. A value is a shape, and the parts of transformers' tensors
that fill it: `+` puts them below each other and `|` side by side. A name is the end of the name of
a tensor that has the key's numbers (its layer, then its expert). An index lists numbers and
ranges. `.T` swaps the last two axes, and `zeros[n]` is padding. `- 1` follows a norm that is
stored less 1, and `-exp` precedes what is stored as its negative exponential. A section that is
`like` another lists only what differs, and null for what it lacks.
"""

import json
import re
from functools import cache
from itertools import product, takewhile
from pathlib import Path

import numpy as np
import yaml

from tests.support.tensors import save_file
from tests.support.vllm import decay

FILES = Path(__file__).with_name("files")
TERM = re.compile(r"(?P<name>[\w.]+?)(\[(?P<index>.*)\])?(?P<swapped>\.T)?")
INTEGERS = re.compile(r".*\.tid2eid")
JOINS = {" + ": 0, " | ": -1}


@cache
def golden(case):
    return yaml.load((FILES / f"{case}.yaml").read_text(), yaml.CSafeLoader)


def cases():
    return sorted(file.stem for file in FILES.glob("*.yaml"))


@cache
def runs(case):
    """Return what was saved by each target at each set of degrees: `vllm-0.32 tp=2`."""
    found = {}
    for title, saved in golden(case).items():
        if title not in ("config", "transformers"):
            targets, _, degrees = title.partition(" at ")
            tensors = found.get(saved.get("like"), {}).get("tensors", {}) | saved["tensors"]
            whole = {"tensors": {key: tensors[key] for key in sorted(tensors) if tensors[key]}}
            whole |= {key: saved[key] for key in ("chunks", "stages") if key in saved}
            found |= {f"{target} {degrees}".strip(): whole for target in targets.split(", ")}
    return found


def options_of(run):
    target, *degrees = run.split()
    return {"to": target} | {axis: int(n) for axis, n in (one.split("=") for one in degrees)}


def module_of(key):
    """Return the layer of a key, or the key itself. `stages` says which stages hold each."""
    return re.match(r".*?\.\d+\.|.*", key)[0]


def unfolded(entries):
    def keys(folded):
        parts = [part.split(",") for part in re.split("[{}]", folded)]
        return map("".join, product(*parts))

    return {key: value for folded, value in entries.items() for key in keys(folded)}


def shape_of(text):
    return () if text == "scalar" else tuple(map(int, str(text).split("x")))


def traceable(shapes):
    """Return random weights in which no value occurs twice, and none is 0 or 1."""
    sizes = [int(np.prod(shape)) for shape in shapes.values()]
    total = sum(sizes)
    odd = 2 * np.random.default_rng(0).permutation(total) - (total | 1)
    values = np.split((odd / 2 ** (total.bit_length() + 1)).astype(np.float32), np.cumsum(sizes))
    made = {name: part.reshape(shapes[name]) for name, part in zip(shapes, values, strict=False)}
    for name in filter(INTEGERS.fullmatch, made):
        made[name] = (made[name] * 2**24 + 2**23).astype(np.int64)
    return made


@cache
def weights(case):
    shapes = unfolded(golden(case)["transformers"])
    return traceable({name: shape_of(shape) for name, shape in shapes.items()})


def save_model(folder, case):
    save_file(folder / "model.safetensors", weights(case), {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(golden(case)["config"]))
    return folder


@cache
def _numbers(name):
    return [part for part in re.split(r"[.\[\]]", name) if part.isdigit()]


def meant(ending, key, names):
    """Return the names with that ending which share most of the key's numbers."""

    def shared(name):
        pairs = zip(_numbers(name), _numbers(key), strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

    found = [name for name in names if name == ending or name.endswith(f".{ending}")]
    most = max(map(shared, found))
    return [ending] if ending in found else [name for name in found if shared(name) == most]


def _positions(text, length):
    everything = np.arange(length)
    ranges = [[int(n) if n else None for n in word.split(":")] for word in text.split()]
    return np.concatenate([everything[slice(*one) if one[1:] else one] for one in ranges])


def _term(text, key, source):
    name, index, swapped = TERM.fullmatch(text).group("name", "index", "swapped")
    (whole,) = meant(name, key, source)
    array = source[whole]
    for axis, positions in enumerate(index.split(",") if index else ()):
        array = array.take(_positions(positions, array.shape[axis]), axis)
    return array.squeeze().swapaxes(-1, -2) if swapped else array


def evaluated(text, key, source):
    shape, content = text.split(" = ")
    shape = shape_of(shape)
    if re.fullmatch(r"-?[\d.]+", content):
        return np.full(shape, float(content), np.float32)
    if content.endswith(" - 1"):
        return evaluated(text.removesuffix(" - 1"), key, source) - 1
    if content.startswith("-exp "):
        return decay(evaluated(text.replace("-exp ", ""), key, source))
    join = next((join for join in JOINS if join in content), None)
    if join is None:
        return _term(content, key, source).reshape(shape)
    parts = []
    for term in content.split(join):
        padding = re.fullmatch(r"zeros\[(\d+)\]", term)
        sizes = list(shape)
        sizes[JOINS[join]] = int(padding[1]) if padding else -1
        part = np.zeros(sizes, np.float32) if padding else _term(term, key, source)
        parts.append(part.reshape(sizes))
    return np.concatenate(parts, JOINS[join])


def _stacked(slices):
    while nested := [key for key in slices if key.endswith("]")]:
        outer = max(nested, key=lambda key: key.count("[")).rpartition("[")[0]
        count = sum(key.rpartition("[")[0] == outer for key in nested)
        slices[outer] = np.stack([slices.pop(f"{outer}[{n}]") for n in range(count)])
    return slices


def held_by(rank, entries, source):
    """Return the tensors of one rank."""
    texts = {}
    for key, value in unfolded(entries).items():
        for ranks, text in (value if isinstance(value, dict) else {rank: value}).items():
            if str(rank) in str(ranks).split():
                texts[key] = text
    return _stacked({key: evaluated(text, key, source) for key, text in texts.items()})
