"""The group of commands, and how their errors end."""

import logging
from importlib import import_module
from typing import Any

import click

from ray_reshard import __version__
from ray_reshard.cli.output import MessageHandler, printable
from ray_reshard.core.errors import ReshardError, UsageError

# The module of each command, in the order of the help.
_COMMANDS = {
    **dict.fromkeys(("convert", "average", "merge", "plan"), "convert"),
    "inspect": "inspect",
    "stats": "stats",
    **dict.fromkeys(("diff", "verify", "clean"), "verify"),
    **dict.fromkeys(("layouts", "models"), "inspect"),
    "run": "run",
}
_EXAMPLES = """\b
Examples:
  ray-reshard convert hf://HuggingFaceTB/SmolLM2-135M-Instruct tp3 --tp 3
  ray-reshard convert s3://runs/step_900 s3://models/final --to hf --ray auto
  ray-reshard plan checkpoint --tp 8 --pp 4
  ray-reshard diff checkpoint tp3

Exit status: 0 done or equal, 1 failed or different, 2 wrong usage.
"""


class _Program(click.Group):
    """The group of commands, each of which is imported only when it is used."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_COMMANDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = import_module(f"{__package__}.{_COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        command.name = cmd_name
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ReshardError as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
            ctx.exit(2 if isinstance(error, UsageError) else 1)


@click.group(
    cls=_Program,
    epilog=_EXAMPLES,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="%(prog)s %(version)s")
def program() -> None:
    """Convert model checkpoints between parallel layouts and formats, bit for bit."""
    log = logging.getLogger("ray_reshard")
    log.handlers, log.propagate = [MessageHandler()], False
    log.setLevel(logging.INFO)
