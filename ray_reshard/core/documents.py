"""JSON and YAML files, checked against a type."""

import io
import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ray_reshard.core.errors import DamagedCheckpointError, IncompleteCheckpointError, ReshardError

T = TypeVar("T")

MAX_YAML_BYTES = 16 << 20


def parse_json(data: bytes, kind: type[T], url: str) -> T:
    """Parse a checkpoint's small JSON file as Python's writers make it, NaN included."""
    try:
        return msgspec.convert(json.loads(data), kind)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        cut_short = isinstance(error, json.JSONDecodeError)
        raise (IncompleteCheckpointError if cut_short else DamagedCheckpointError)(
            f"{url} is not the JSON that was expected: {error}. Copy the file again."
        ) from None


def parse_yaml(data: bytes, kind: type[T], url: str, error_type: type[ReshardError]) -> T:
    """Parse a file that a user wrote. Errors name the line or the key."""
    return check_document(load_yaml(data, url, error_type), kind, url, error_type)


def check_document(document: object, kind: type[T], url: str, error_type: type[ReshardError]) -> T:
    if document is None:
        raise error_type(f"{url} is empty. Check that it is the right file, and that it was saved.")
    try:
        return msgspec.convert(document, kind, strict=False)
    except msgspec.ValidationError as error:
        raise error_type(f"{url}: {error}. Correct that key.") from None


def load_own_yaml(file: Path) -> Any:
    """Load a file of an installed package, with the quick parser."""
    import yaml

    return yaml.load(file.read_bytes(), yaml.CSafeLoader)


def load_yaml(data: bytes, url: str, error_type: type[ReshardError]) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            seen = set()
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in seen:
                        problem = f"the key {key.value!r} is given twice"
                        raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                    seen.add(key.value)
            return super().construct_mapping(node, deep)

    if len(data) > MAX_YAML_BYTES:
        raise error_type(f"{url} has {len(data):,} bytes; the limit is {MAX_YAML_BYTES:,}.")
    try:
        # From a stream, errors do not quote the line, which may hold a secret.
        return yaml.load(io.BytesIO(data), Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        problem = " ".join(str(error).replace('in "<file>", ', "at ").split())
        advice = ". Put quotes round text that begins with *." if "an alias" in problem else ""
        if "flow mapping" in problem:
            advice = ". Inside {...}, put quotes round text that has braces, such as {step}."
        raise error_type(f"{url} is not valid YAML: {problem}{advice}") from None
