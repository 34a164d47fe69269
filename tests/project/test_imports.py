"""Imports between the folders run one way, and no framework is among them."""

import ast
from pathlib import Path

import ray_reshard

PACKAGE = Path(ray_reshard.__file__).parent
MAY_IMPORT = {
    "core": set(),
    "options": {"core", "planner"},
    "sharding": {"core"},
    "ops": {"core", "sharding"},
    "modeling": {"core", "sharding", "ops"},
    "compute": {"core", "sharding", "ops", "modeling"},
    "storage": {"core"},
    "containers": {"core", "sharding", "storage"},
    "discovery": {"core", "storage", "containers"},
    "mapping": {"core", "sharding", "ops", "modeling"},
    "planner": {"core"},
    "runtime": {"core", "sharding", "compute", "planner", "storage"},
    "report": {"core", "sharding", "planner", "modeling"},
}
MAY_IMPORT["frameworks"] = MAY_IMPORT.keys() - {"planner", "runtime", "report"}
MAY_IMPORT["stages"] = {*MAY_IMPORT["frameworks"], "frameworks"}
for outer in ("pipeline", "api", "jobs", "cli"):
    MAY_IMPORT[outer] = {*MAY_IMPORT}


def imports():
    """Yield each module's path in the package with each name that it imports."""
    for file in [*PACKAGE.glob("[!_]*.py"), *PACKAGE.glob("*/**/*.py")]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{file} has a relative import"
                parent = node.module.split(".") if isinstance(node, ast.ImportFrom) else []
                for alias in node.names:
                    yield file.relative_to(PACKAGE), [*parent, *alias.name.split(".")]


def test_folders_import_only_earlier_stages():
    edges = {
        (path.parts[0].removesuffix(".py"), name[1], str(path))
        for path, name in imports()
        if name[0] == "ray_reshard" and name[1:] not in ([], ["__version__"])
    }
    assert {folder for folder, _, _ in edges} == MAY_IMPORT.keys()
    assert [edge for edge in edges if edge[1] not in {edge[0], *MAY_IMPORT[edge[0]]}] == []


def test_no_framework_or_unpickler_is_imported_and_ray_stays_in_its_adapters():
    forbidden = {"torch", "transformers", "paddle", "mindspore", "safetensors", "deepspeed"}
    assert [path for path, name in imports() if name[0] in forbidden] == []
    assert [path for path, name in imports() if name[-1] in ("pickle", "Unpickler", "loads")] == []
    assert {str(path) for path, name in imports() if name[0] == "ray"} == {
        "runtime/ray_cluster.py",
        "runtime/ray_executor.py",
        "runtime/ray_nodes.py",
        "jobs/metrics.py",
    }


def test_every_public_name_exists():
    assert all(getattr(ray_reshard, name).__name__ == name for name in ray_reshard.__all__)
