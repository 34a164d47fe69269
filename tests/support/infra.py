"""The files in infra/."""

import pytest
import yaml

from tests.support.jobs import ROOT
from tests.support.minio import find_tool

INFRA = ROOT / "infra"


def tool(name):
    return find_tool(name) or pytest.skip(f"{name} is not installed: it is on conda-forge")


def manifests():
    files = (INFRA / "kubernetes").glob("*.yaml")
    return {item["kind"]: item for file in files for item in yaml.safe_load_all(file.read_text())}


def entry_commands():
    """Of the CronJob and of Compose."""
    pod = manifests()["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]
    services = yaml.safe_load((INFRA / "compose.yaml").read_text())["services"]
    return [pod["containers"][0]["command"], services["job"]["command"]]
