"""The bits depend on neither the memory, the cuts, the executor nor a resume."""

import contextlib
import itertools

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import ray_reshard
from ray_reshard.core.errors import StorageError
from ray_reshard.options import SCHEMES
from ray_reshard.planner import parts
from ray_reshard.runtime import copying
from tests.support.command import run
from tests.support.models import Bench
from tests.support.quantised import FP8, adapter_for, floats, times, with_adapter
from tests.support.tensors import assert_same_bits, load_file, load_ranks, save_file

SIZES = {"layers": 1, "hidden": 256, "heads": 4, "kv_heads": 2, "head": 128, "ffn": 768}


class Models:
    """Two checkpoints, each whole and cut in two ways, and a plain and a DoRA adapter."""

    def __init__(self, folder):
        self.bench, self.sources, self._expected = Bench(folder), [], {}
        for seed in range(2):
            tensors, config = floats(seed, **SIZES)
            whole = self.bench.source(tensors, config)
            cuts = ({"tp": 2, "fuse": True}, {"to": "dcp", "fsdp": 3})
            self.sources.append([whole, *(self.bench.convert(whole, **cut) for cut in cuts)])
        self.adapters = [
            None,
            *(adapter_for(tensors, folder / f"lora{n}", use_dora=n > 0) for n in (0, 1)),
        ]
        factors = load_file(file := self.adapters[2] / "adapter_model.safetensors")
        lengths = {
            n.replace("lora_B.weight", "lora_magnitude_vector"): 1 + a[:, 0]
            for n, a in factors.items()
            if "lora_B" in n
        }
        save_file(file, factors | lengths)

    def expected(self, count, **options):
        if (key := (count, *options.values())) not in self._expected:
            self._expected[key] = ray_reshard.load([s[0] for s in self.sources[:count]], **options)
        return self._expected[key]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("models"))


def stopping_after(count):
    run_job, calls = copying._Job.__call__, itertools.count()

    def call(job):
        if next(calls) >= count:
            raise StorageError("The disk is gone.")
        return run_job(job)

    return call


@settings(max_examples=12, phases=[Phase.generate], report_multiple_bugs=False)
@given(
    layouts=st.lists(st.integers(0, 2), min_size=1, max_size=2),
    adapter=st.integers(0, 2),
    scheme=st.sampled_from([*SCHEMES, None]),
    cut=st.sampled_from(
        [{}, {"tp": 2}, {"fsdp": 3}, {"tp": 2, "fsdp": 2}, {"to": "dcp", "fsdp": 2}]
    ),
    memory=st.sampled_from(["700KiB", "5MiB", None]),
    stop=st.integers(0, 3),
)
def test_the_bits_are_always_the_same(
    models, tmp_path_factory, layouts, adapter, scheme, cut, memory, stop
):
    edits = {"adapter": models.adapters[adapter], "quantize": scheme}
    sources = [each[layout] for each, layout in zip(models.sources, layouts, strict=False)]
    out = tmp_path_factory.mktemp("out")

    def write(**more):
        options = edits | cut | more | {"fuse": False}
        if len(sources) == 1:
            return ray_reshard.convert(sources[0], out, **options)
        return ray_reshard.average(sources, out, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "part_size", lambda size: 128 << 10)
        with pytest.MonkeyPatch.context() as failing:
            failing.setattr(copying._Job, "__call__", stopping_after(stop))
            with contextlib.suppress(StorageError):
                write(memory="1MiB")
        write(memory=memory)
    assert_same_bits(ray_reshard.load(out), models.expected(len(sources), **edits))


def test_a_stopped_run_does_only_the_rest(bench, tmp_path, monkeypatch):
    weight = np.random.default_rng(0).normal(0, 1, (1024, 4096)).astype("f2")
    source = bench.source({f"{n}.weight": weight for n in range(10)})
    monkeypatch.setattr(copying._Job, "__call__", stopping_after(2))
    with pytest.raises(StorageError):
        ray_reshard.convert(source, tmp_path / "out", quantize="int8", memory="1MiB")
    monkeypatch.undo()
    report = ray_reshard.convert(source, tmp_path / "out", quantize="int8")
    assert 0 < report.bytes_written < 10 * weight.size
    assert ray_reshard.diff(source, tmp_path / "out", quantize="int8").equal


def test_ray_gives_the_bits_of_threads(models, tmp_path):
    edits = {"adapter": models.adapters[2], "quantize": "nvfp4"}
    arguments = ["--adapter", edits["adapter"], "--quantize", "nvfp4", "--tp", 2, "--ray", "local"]
    run("average", models.sources[0][1], models.sources[1][2], tmp_path / "out", *arguments)
    assert_same_bits(ray_reshard.load(tmp_path / "out"), models.expected(2, **edits))


def test_ray_merges_and_measures_as_threads_do(models, tmp_path):
    base, source = models.sources[0][1], models.sources[1][2]
    sources, options = [source, models.adapters[1]], ["--method", "ties", "--base", base]
    run("merge", *sources, tmp_path / "out", *options, "--tp", 2, "--ray", "local")
    expected = ray_reshard.load(sources, method="ties", base=base)
    assert_same_bits(ray_reshard.load(tmp_path / "out"), expected)
    figures = [run("stats", source, "--json", *more).stdout for more in ([], ["--ray", "local"])]
    assert figures[0] == figures[1]


def test_from_and_to_s3(models, s3):
    edits = {"adapter": models.adapters[1], "quantize": "int4"}
    s3.upload(models.sources[0][2], "in")
    ray_reshard.convert(s3.url("in"), s3.url("out"), tp=2, **edits)
    assert_same_bits(ray_reshard.load(s3.url("out")), models.expected(1, **edits))


def test_shards_and_an_adapter_become_fp8_at_tp_8_in_one_command(bench, tmp_path):
    tensors, config = floats(layers=1, hidden=128, heads=8, kv_heads=2, head=128, ffn=1024)
    source = bench.convert(bench.source(tensors, config), to="dcp", fsdp=3)
    adapter, out = adapter_for(tensors, tmp_path / "adapter"), tmp_path / "out"
    run("convert", source, out, "--adapter", adapter, "--quantize", "fp8", "--tp", 8)
    expected = bench.ranks(bench.source(with_adapter(tensors, adapter), config), tp=8)
    for rank, plain in zip(load_ranks(out), expected, strict=True):
        for name in (name for name in plain if "_proj" in name):
            assert rank[name].dtype == FP8
            values = times(rank[name], rank[f"{name}_scale_inv"])
            np.testing.assert_allclose(values, plain[name], rtol=1 / 15.9, atol=1e-6)
