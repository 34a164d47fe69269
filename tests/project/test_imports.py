"""Imports between the folders run one way, and no framework is among them."""

import ast
from pathlib import Path

import ray_reshard
from ray_reshard.frameworks.registry import FRAMEWORKS, WRITERS

PACKAGE = Path(ray_reshard.__file__).parent
MAY_IMPORT = {
    "core": set(),
    "options": {"core", "planner"},
    "sharding": {"core"},
    "ops": {"core", "sharding"},
    "model": {"core", "sharding", "ops", "storage", "containers"},
    "kernels": {"core"},
    "compute": {"core", "kernels", "sharding", "ops", "storage", "model"},
    "storage": {"core"},
    "containers": {"core", "sharding", "storage"},
    "discovery": {"core", "storage", "containers"},
    "mapping": {"core", "sharding", "ops", "model"},
    "planner": {"core"},
    "runtime": {"core", "kernels", "planner", "storage"},
    "report": {"core", "sharding", "planner", "model"},
}
MAY_IMPORT["frameworks"] = MAY_IMPORT.keys() - {"planner", "runtime", "report"}
MAY_IMPORT["stages"] = {*MAY_IMPORT["frameworks"], "frameworks"}
for outer in ("pipeline", "running", "opening", "serving", "target", "api", "jobs", "cli"):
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
    forbidden = {"transformers", "paddle", "mindspore", "safetensors", "deepspeed"}
    assert [path for path, name in imports() if name[0] in forbidden] == []
    # Only a caller who hands over torch's tensors, or asks for them, gets to these.
    assert {str(path) for path, name in imports() if name[0] in ("torch", "vllm")} == {
        "api/storage_reader.py",
        "containers/in_memory.py",
        *(f"serving/{name}.py" for name in ("lazy_tensors", "vllm_loader", "vllm_source")),
    }
    assert [path for path, name in imports() if name[-1] in ("pickle", "Unpickler", "loads")] == []
    assert {str(path) for path, name in imports() if name[0] == "ray"} == {
        "runtime/ray_cluster.py",
        "runtime/ray_executor.py",
        "runtime/ray_nodes.py",
        "jobs/metrics.py",
    }


def test_every_public_name_exists():
    assert all(getattr(ray_reshard, name).__name__ == name for name in ray_reshard.__all__)


def texts(file):
    """Yield the names and the strings of a module's code, but not its comments or docstrings."""
    tree = ast.parse(file.read_text())
    documents = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.Constant)
            and isinstance(node.value, str)
            and id(node) not in documents
        ):
            yield node.value
        yield from (getattr(node, key, None) or "" for key in ("id", "attr", "name"))


def test_no_stage_names_a_framework():
    names = {framework.name for framework in FRAMEWORKS} | WRITERS.keys()
    names -= {"native", "ranks"}  # Our own.
    stages = [PACKAGE / "pipeline.py", *PACKAGE.glob("stages/*.py")]
    named = [
        (file.name, text)
        for file in stages
        for text in texts(file)
        if text.partition(".")[0] in names
    ]
    imported = [
        (str(path), name[2])
        for path, name in imports()
        if PACKAGE / path in stages and name[1:2] == ["frameworks"] and name[2] in names
    ]
    assert (named, imported) == ([], [])


def test_no_python_branches_on_a_family():
    """Mistral's own files are a framework too, which has the name of a family."""
    families = {file.stem for file in PACKAGE.glob("model/families/*.yaml")}
    families |= {file.stem for file in PACKAGE.glob("model/types/*_*.json")}
    own = [
        f for f in PACKAGE.rglob("*.py") if f.parent.name != "mistral" and f.name != "registry.py"
    ]
    named = [
        (str(file.relative_to(PACKAGE)), text)
        for file in own
        for text in texts(file)
        if text.lower().strip("_") in families or "gpt_oss" in text.lower()
    ]
    assert named == []
