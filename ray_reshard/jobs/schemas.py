"""JSON Schemas for editors, from the types that check the files.

`python -m ray_reshard.jobs.schemas configs/schemas` writes them.
"""

import json
import sys
from pathlib import Path
from typing import Any

import msgspec

from ray_reshard.frameworks.registry import WRITERS
from ray_reshard.jobs.job import JobSpec
from ray_reshard.model.family import Family, FlatKeys, family_names
from ray_reshard.ops.spec import Transform
from ray_reshard.options import DECLARED
from ray_reshard.sharding.spec import LayoutSpec

Schema = dict[str, Any]

_VARIABLE = {"$ref": "#/$defs/Variable"}


def schemas() -> dict[str, str]:
    """Return the text of each schema by its file's name."""
    made = {
        "job.json": _job(),
        "layout.json": _with_transforms(LayoutSpec),
        "preset.json": _family(),
    }
    return {name: json.dumps(schema, indent=1) + "\n" for name, schema in made.items()}


def _with_transforms(*kinds: type) -> Schema:
    """Return the schema of a file that may list transforms.

    The first kind is the file. `transforms` is typed loosely there, and checked later.
    """
    (transforms, root, *_), definitions = msgspec.json.schema_components([list[Transform], *kinds])
    # OpenAPI's hint to the union is no part of JSON Schema.
    del transforms["items"]["discriminator"]
    for definition in definitions.values():
        if "transforms" in definition.get("properties", {}):
            definition["properties"]["transforms"] = transforms
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **root, "$defs": definitions}


def _family() -> Schema:
    """Return the schema of a family.

    The loader sets some keys, and takes `extends` and the flat ones before the type's check.
    """
    schema = _with_transforms(Family, FlatKeys)
    definitions = schema["$defs"]
    family = definitions["Family"]
    keys = {k: v for k, v in family["properties"].items() if k not in ("name", "lineage")}
    keys |= definitions.pop("FlatKeys")["properties"]
    family["properties"] = keys | {
        "extends": {"enum": family_names()},
        "with": {"type": "array", "items": {"type": "string"}},
    }
    family["anyOf"] = [{"required": [key]} for key in ("extends", "stacks", "layers")]
    # These mappings are merged with the extended family's, which have the other keys.
    for name in ("Family", "Use"):
        del definitions[name]["required"]
    return schema


def _job() -> Schema:
    schema = _with_transforms(JobSpec, LayoutSpec)
    definitions = schema["$defs"]
    for name in ("JobSpec", "TargetSpec"):
        keys = definitions[name]["properties"]
        keys["to"] = {"enum": [*WRITERS, None], "description": DECLARED["to"].text}
        keys["layout"] = {"anyOf": [{"type": ["string", "null"]}, {"$ref": "#/$defs/LayoutSpec"}]}
    for definition in definitions.values():
        keys = definition.get("properties", {})
        keys.update({key: {"anyOf": [value, _VARIABLE]} for key, value in keys.items()})
    definitions["Variable"] = {"type": "string", "pattern": r"\$\{[A-Za-z_]\w*\}"}
    return schema


if __name__ == "__main__":
    for file_name, text in schemas().items():
        Path(sys.argv[1], file_name).write_text(text)
