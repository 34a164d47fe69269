"""Write the parts of the manual's reference that come from the code: `make reference`."""

import dataclasses
import re
from pathlib import Path

from click.testing import CliRunner

import ray_reshard
from ray_reshard.cli.main import program
from ray_reshard.core import limits
from ray_reshard.core.documents import MAX_YAML_BYTES
from ray_reshard.options import DECLARED

PAGES = sorted((Path(__file__).parents[1] / "docs/reference").glob("*.md"))
_PART = re.compile(r"(?s)<!-- (\w+) -->\n.*?<!-- end -->")
_RESULTS = {
    "`convert`, `average`, `merge`": "Report",
    "`plan`": "Plan",
    "`inspect`": "Inspection",
    "`stats`": "Stats",
    "`diff`": "Diff",
    "`verify`": "Verification",
    "`layouts`": "Layouts",
    "`models`": "Models",
    "`run`": "RunReport",
}
_LIMITS = {
    "bytes of a header or an index": limits.MAX_HEADER_BYTES,
    "bytes of pickled metadata": limits.MAX_METADATA_BYTES,
    "bytes of a layout, family or job file": MAX_YAML_BYTES,
    "bytes of a file": limits.MAX_FILE_BYTES,
    "tensors": limits.MAX_TENSORS,
    "pieces of tensors": limits.MAX_PIECES,
    "dimensions of a tensor": limits.MAX_DIMENSIONS,
    "layers": limits.MAX_LAYERS,
    "ranks": limits.MAX_RANKS,
    "files": limits.MAX_FILES,
    "entries of a subfolder that is copied": limits.MAX_SIDE_ENTRIES,
    "characters of a name in a pickle": limits.MAX_NAME_LENGTH,
    "levels of nested state": limits.MAX_NESTING,
    "deltas in a chain": limits.MAX_CHAIN,
}


def markdown_table(header, rows):
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (header, *rows)]
    first, *others = (f"| {line} |\n" for line in lines)
    return "".join([first, "|---" * len(header) + "|\n", *others])


def commands():
    found = (program.get_command(None, name) for name in program.list_commands(None))
    rows = [(f"`{each.name}`", each.help.strip().partition("\n")[0]) for each in found]
    return markdown_table(("command", "what it does"), rows)


def options():
    def spelt(option):
        if option.flag is None:
            return f"`{option.name}=`"
        flag = option.spelling
        return f"`{flag} {option.metavar}`" if option.metavar else f"`{flag}`"

    return markdown_table(
        ("option", "meaning"), [(spelt(each), each.text) for each in DECLARED.values()]
    )


def json():
    def keys(name):
        fields = dataclasses.fields(getattr(ray_reshard, name))
        return ", ".join(f"`{field.name}`" for field in fields)

    return markdown_table(
        ("command", "keys"), [(title, keys(name)) for title, name in _RESULTS.items()]
    )


def families():
    table = CliRunner().invoke(program, ["models"]).stdout.partition("\n\n")[0]
    return f"```text\n{table}\n```\n"


_MAKERS = {
    "commands": commands,
    "options": options,
    "json": json,
    "families": families,
    "limits": lambda: markdown_table(
        ("what", "at most"), [(k, f"{n:,}") for k, n in _LIMITS.items()]
    ),
}


def renewed(text):
    return _PART.sub(lambda part: f"<!-- {part[1]} -->\n{_MAKERS[part[1]]()}<!-- end -->", text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(renewed(page.read_text()))
