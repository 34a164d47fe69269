"""settings.yaml, as types."""

from functools import cache
from pathlib import Path
from typing import Any

from ray_reshard.core.documents import check_document, load_own_yaml
from ray_reshard.core.errors import LayoutError
from ray_reshard.model.family import Sizes
from ray_reshard.model.formulas import Formula
from ray_reshard.sharding.spec import Strict


class Requirement(Strict, frozen=True):
    values: dict[str, list[Any]] = {}
    holds: Sizes = {}
    when: Formula = True


class Derivation(Strict, frozen=True):
    model_type: str
    architecture: str
    when: Formula = True
    keys: Sizes = {}
    nullable: list[str] = []
    without: list[str] = []
    complete: bool = False
    unless: dict[str, str] = {}


class Settings(Strict, frozen=True):
    requires: list[Requirement]
    configs: list[Derivation]


@cache
def settings() -> Settings:
    file = Path(__file__).with_suffix(".yaml")
    return check_document(load_own_yaml(file), Settings, file.name, LayoutError)
