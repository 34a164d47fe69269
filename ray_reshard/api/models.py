"""`models`: the families, and the frameworks that each works with."""

from dataclasses import dataclass

from msgspec import structs

from ray_reshard.frameworks.registry import FRAMEWORKS, added_frameworks
from ray_reshard.mapping import block_map
from ray_reshard.mapping.block_map import Routes
from ray_reshard.model.building import model_of
from ray_reshard.model.family import family_names, named_family
from ray_reshard.model.table import find_type


@dataclass(frozen=True, slots=True, kw_only=True)
class FamilyInfo:
    """What `models` tells of one family.

    `frameworks` have their own names for it. Those also in `judged` have loaded the result.
    """

    name: str
    degrees: list[str]
    frameworks: list[str]
    judged: list[str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Models:
    """The result of `models`."""

    frameworks: list[str]
    families: list[FamilyInfo]


def models() -> Models:
    """List the families that need no --model. The other formats take any model."""
    maps = {
        framework.name: block_map.load(framework.blocks)
        for framework in (*FRAMEWORKS, *added_frameworks())
        if framework.blocks
    }
    families = []
    for name in sorted(family_names()):
        model = model_of(named_family(name), None)
        variants = model_of(structs.replace(model.family, defaults={}), None)
        works = [framework for framework in maps if not Routes(maps[framework], model).obstacle()]
        families.append(
            FamilyInfo(
                name=name,
                degrees=["tp", "pp", *["ep"] * any(variants.of_kind("experts"))],
                frameworks=["hf", *works],
                judged=[
                    *(["hf"] if find_type(name) else []),
                    *(framework for framework in works if name in maps[framework].judged),
                ],
            )
        )
    return Models(frameworks=["hf", *maps], families=families)
