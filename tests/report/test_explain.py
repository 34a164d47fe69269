import json
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from ray_reshard.core import remap
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.mesh import Mesh
from ray_reshard.core.placement import Placement, Section
from ray_reshard.core.sources import MemorySource
from ray_reshard.report.explain import describe, explain
from ray_reshard.report.groups import group_tensors, rank_of_sources
from ray_reshard.report.page import bytes_per_rank, traffic
from tests.support.cluster import simulate
from tests.support.plans import arranged, stored

TP2, TP3, TP4 = (Mesh.of({"tp": size}) for size in (2, 3, 4))
ROWS, COLUMNS, WHOLE = (("tp",), ()), ((), ("tp",)), ((), ())


def one_tensor(shape, source, target, **options):
    checkpoint = stored({"w": (shape, source)}, **options)
    return checkpoint, arranged(checkpoint, {"w": target})


def test_like_tensors_are_explained_once():
    names = ["layers.0.up", "layers.1.up", "head"]
    source = stored({name: ((8, 8), Placement(TP4, ROWS)) for name in names})
    placements = dict.fromkeys(names, Placement(TP4, COLUMNS)) | {"head": Placement(TP4, ROWS)}
    assert describe(explain(source, arranged(source, placements))).splitlines() == [
        "layers.{0,1}.up",
        "  2 tensors of float32 [8, 8]",
        "  From: 4 parts of [2, 8] on ranks 0-3 (dimension 0 by tp)",
        "  To:   4 parts of [8, 2] on ranks 0-3 (dimension 1 by tp)",
        "  Steps: 192 B moved per tensor",
        "    1.  all-to-all, join 0, split 1  {0-3}  [2, 8] -> [8, 2]  48 B a rank",
        "  Without all-to-all, the fallback: 768 B moved per tensor",
        "    1.  all-gather dimension 0  {0-3}  [2, 8] -> [8, 8]  192 B a rank",
        "    2.  split dimension 1       {0-3}  [8, 8] -> [8, 2]  local",
        "",
        "head",
        "  1 tensor of float32 [8, 8]",
        "  From: 4 parts of [2, 8] on ranks 0-3 (dimension 0 by tp)",
        "  To:   4 parts of [2, 8] on ranks 0-3 (dimension 0 by tp)",
        "  No steps: every rank has its part already",
    ]


def test_a_cut_is_recognised_from_the_pieces_when_the_format_names_none():
    mesh = Mesh.of({"a": 2, "b": 2, "c": 2})
    placements = Placement(mesh, (("c", "a"), ())), Placement(mesh, (("b",), ("a",)))
    told, found = (
        explain(*one_tensor((8, 8), *placements, says_layout=says))[0] for says in (True, False)
    )
    assert found.source == "4 parts of [2, 8] on ranks 0-7"
    assert found.steps == told.steps != ()


def test_stages_that_differ_only_in_their_ranks_are_one_group():
    before, after = Mesh.of({"pp": 2, "tp": 2}), Mesh.of({"pp": 2, "tp": 2})
    stages = {f"layers.{n}.w": (("pp", (n,)),) for n in range(2)}
    source = stored({name: ((4, 4), Placement(before, ROWS, at)) for name, at in stages.items()})
    target = {name: Placement(after, COLUMNS, at) for name, at in stages.items()}
    (explanation,) = explain(source, arranged(source, target))
    assert explanation.tensors == tuple(stages)
    assert explanation.steps[0].groups == ((0, 1),)
    assert "ranks of layers.0.w" in explanation.notes[0]


@pytest.mark.parametrize(
    ("shape", "source", "target", "note"),
    [
        ((12, 2), Placement(TP3, ROWS), Placement(TP4, ROWS), "3 and 4 ranks have no common"),
        ((7, 2), Placement(TP2, ROWS, uneven="chunk"), Placement(TP2, COLUMNS), "unequal size"),
        ((8, 2), Placement(TP2, ROWS), Placement(TP4, ROWS, sections=(Section(),) * 2), "sections"),
        ((4, 2), Placement(TP2, ROWS), Placement(TP2, ROWS, pad_to=8), "less than the padded"),
        ((6, 2), Placement(TP2, ROWS, pad_to=8), Placement(TP2, ROWS), "unequal size"),
    ],
)
def test_what_has_no_steps_says_why_and_its_fallback_works(shape, source, target, note):
    checkpoint, arrangement = one_tensor(shape, source, target)
    (explanation,), (group,) = (
        explain(checkpoint, arrangement),
        group_tensors(checkpoint, arrangement),
    )
    assert note in explanation.notes[0]
    assert "Steps, which are the fallback" in describe([explanation])
    whole = np.zeros(explanation.shape, np.float32)
    whole[: shape[0]] = np.arange(1, shape[0] * 2 + 1).reshape(shape)
    shards = simulate(explanation.steps, group.example.source, group.example.target, whole)
    sections = np.split(whole, len(target.sections) or 1)
    for rank in range(target.mesh.size):
        parts = [np.split(s, target.mesh.size, target.main_cut)[rank] for s in sections]
        np.testing.assert_array_equal(shards[rank], np.concatenate(parts))


def test_transforms_are_named_and_a_rename_keeps_its_placement():
    source = stored({name: ((4, 4), Placement(TP2, ROWS)) for name in "qk"})
    q, k = source.tensors.values()
    tensors = {
        "renamed": q,
        "turned": remap.transpose(q, [1, 0]),
        "qk": remap.concatenate([q, k], 0),
    }
    target = arranged(
        replace(source, tensors=tensors), dict.fromkeys(tensors, Placement(TP2, ROWS))
    )
    renamed, turned, fused = explain(source, target)
    assert (renamed.notes, renamed.steps) == ((), ())
    assert renamed.source.endswith("(dimension 0 by tp)")
    assert "transform" in turned.notes[0]
    assert [step.kind for step in turned.steps] == ["all_to_all"]
    assert [step.kind for step in fused.steps] == ["collect", "select"]


def test_scalars_and_empty_tensors_are_explained_as_json():
    tensors = {"step": ((), Placement(TP2, ())), "none": ((0, 4), Placement(TP2, ROWS))}
    source = stored(tensors, says_layout=False)
    target = arranged(source, {"step": Placement(TP4, ()), "none": Placement(TP4, ROWS)})
    step, none = json.loads(msgspec.json.encode(explain(source, target)))
    assert [(s["kind"], s["groups"]) for s in step["steps"]] == [("send", [[0, 2], [1, 3]])]
    assert (none["source"], none["steps"]) == ("no stored elements", [])


def test_a_name_cannot_steer_the_terminal():
    source = stored({"w\x1b[2J\n": ((2, 2), Placement(TP2, ROWS))})
    text = describe(explain(source, arranged(source, source.placements)))
    assert text.splitlines()[0] == r"'w\x1b[2J\n'"


@pytest.mark.parametrize(
    ("names", "ranks"),
    [
        (["__0_0.distcp", "__0_1.distcp", "__10_0.distcp", "__2_0.distcp"], [0, 0, 10, 2]),
        (["rank_1/net-3_500.ckpt", "rank_0/net-3_500.ckpt"], [1, 0]),
        (["m_dist0.pdparams", "m_dist1.pdparams", "m_dist0.pdopt"], [0, 1, 0]),
        (["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"], [0, 0]),
        (["mp_rank_00_000/m.pt", "mp_rank_01_000/m.pt", "mp_rank_00_001/m.pt"], [0, 1, 2]),
        (["shard-00002-model-00001-of-00001.st", "shard-00001-model-00001-of-00001.st"], [1, 0]),
        (
            ["mp_rank_00.pt", "zero_pp_rank_0_mp_rank_00.pt", "zero_pp_rank_1_mp_rank_00.pt"],
            [0, 0, 1],
        ),
        (["llama3.pt"], [0]),
    ],
)
def test_ranks_are_told_from_file_names(names, ranks):
    sources = [MemorySource(f"/step_70/{name}", b"") for name in names]
    assert rank_of_sources(Checkpoint("any", "/step_70", sources)).tolist() == ranks


def masks(placement, shape):
    held = np.zeros((placement.mesh.size, *shape))
    for rank, selection in placement.selections(shape):
        for region in selection.regions:
            held[(rank, *map(slice, region.box.start, region.box.stop))] = 1
    return held.reshape(len(held), -1)


@pytest.mark.parametrize(
    ("source", "target", "steps"),
    [
        (Placement(TP2, ROWS), Placement(TP4, COLUMNS, uneven="balanced"), (1, 1)),
        (Placement(Mesh.of({"dp": 2, "tp": 3}), ROWS), Placement(TP2, WHOLE), (1, 1)),
        (Placement(TP3, ROWS), Placement(TP4, ROWS, sections=(Section(2), Section(1))), (1, 1)),
        (
            Placement(Mesh.of({"tp": 24, "dp": 4}), ROWS),
            Placement(Mesh.of({"dp": 64, "tp": 3}), COLUMNS),
            (2, 3),
        ),
    ],
)
def test_traffic_counts_the_elements_that_two_ranks_share(source, target, steps):
    shape = (24, 6)
    (group,) = group_tensors(*one_tensor(shape, source, target))
    held, wanted = masks(source, shape), masks(target, shape)
    expected = 4 * (held / held.sum(axis=0)) @ wanted.T
    expected = expected.reshape(-1, steps[0], len(wanted) // steps[1], steps[1]).sum(axis=(1, 3))
    assert traffic(group.changes, len(held), len(wanted)).matrix == np.rint(expected).tolist()
    assert bytes_per_rank(group.changes, len(wanted)) == (4 * wanted.sum(axis=1)).tolist()
