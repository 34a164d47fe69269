"""`${NAME}` in the values of a job file. It is filled in after parsing, so it stays text."""

import os
import re
from typing import Any

from ray_reshard.core import limits
from ray_reshard.core.errors import UsageError, some_names

# YAML's aliases let a small file hold any number of values.
_MAX_VALUES = 100_000
_REFERENCE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_]\w*)\})?")


def substitute(document: Any, origin: str) -> Any:
    unset: dict[str, None] = {}
    seen = 0

    def value_of(reference: re.Match[str]) -> str:
        if reference[0] == "$${":
            return "${"
        if reference[1] is None:
            raise UsageError(
                f"{origin} has a '${{' that is not of the form ${{NAME}}. There are no defaults "
                "or other shell forms. Write '$${' for the characters themselves."
            )
        if not (value := os.environ.get(reference[1], "")):
            unset[reference[1]] = None
        return value

    def filled(node: Any, depth: int) -> Any:
        nonlocal seen
        seen += 1
        limits.require_at_most(seen, _MAX_VALUES, "values or more", origin)
        limits.require_at_most(depth, limits.MAX_NESTING, "levels of nesting or more", origin)
        if isinstance(node, dict):
            return {key: filled(value, depth + 1) for key, value in node.items()}
        if isinstance(node, list):
            return [filled(value, depth + 1) for value in node]
        return _REFERENCE.sub(value_of, node) if isinstance(node, str) else node

    result = filled(document, 0)
    if unset:
        raise UsageError(
            f"{origin} needs {some_names(unset, 20)} from the environment, where it is unset or "
            "empty. Set it for the process that runs the job."
        )
    return result
