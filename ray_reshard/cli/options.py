"""The command line's options, made from their one declaration."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, get_args

import click

from ray_reshard.frameworks.registry import WRITERS
from ray_reshard.options import DECLARED, Declared, Degree

Function = Callable[..., Any]
Decorator = Callable[[Function], Function]


class Command(click.Command):
    """A command that refuses a second value for an option, where click would keep the last."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and isinstance(option, click.Option) and not ctx.resilient_parsing:
                is_switch = option.is_flag and not option.secondary_opts
                if not (option.multiple or is_switch):
                    flags = " or ".join([*option.opts, *option.secondary_opts])
                    ctx.fail(f"{flags} is given {count} times, and takes one value. Give it once.")
        return super().parse_args(ctx, args)


class Grouped(Command):
    """A command whose help lists the options by purpose."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                option = DECLARED.get(parameter.name or "")
                groups[option.group if option else "Output"].append(record)
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)


def path_option(flag: str, help_text: str, metavar: str = "FILE") -> Decorator:
    return click.option(flag, type=click.Path(readable=False), metavar=metavar, help=help_text)


def location(name: str, *, required: bool = True) -> Decorator:
    """Add an argument that is a path or a URL."""
    return click.argument(name, type=click.Path(readable=False), required=required)


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on stdout.")


def _show_details(context: click.Context, parameter: click.Parameter, is_given: bool) -> None:
    if is_given:
        logging.getLogger("ray_reshard").setLevel(logging.DEBUG)


verbose = click.option(
    "--verbose",
    "-v",
    is_flag=True,
    expose_value=False,
    callback=_show_details,
    help="Name everything that is left out.",
)


def declared(*names: str, but: tuple[str, ...] = ()) -> Decorator:
    """Add the options of these names or groups."""
    chosen = [
        option
        for option in DECLARED.values()
        if {option.name, option.group} & {*names}
        and option.name not in but
        and option.flag is not None
    ]

    def decorate(function: Function) -> Function:
        for option in reversed(chosen):
            function = click.option(option.spelling, option.name, **_settings(option))(function)
        return function

    return decorate


def _settings(option: Declared) -> dict[str, Any]:
    kinds = get_args(option.kind) or (option.kind,)
    settings: dict[str, Any] = {"help": option.text, "metavar": option.metavar}
    if option.name == "to":
        return settings | {
            "help": f"{', '.join(WRITERS)}. {option.text}",
            "shell_complete": _formats,
        }
    if bool in kinds:
        return settings | ({"default": None} if type(None) in kinds else {"is_flag": True})
    if Degree in kinds:
        return settings | {"type": click.IntRange(min=1)}
    if list[float] in kinds:
        return settings | {"callback": numbers}
    if option.is_path:
        settings["type"] = click.Path(readable=False)
    return settings | {"multiple": list[str] in kinds or option.kind == list[str]}


def numbers(context: click.Context, parameter: click.Parameter, text: str | None) -> object:
    """Read the value of an option that takes numbers with commas between them."""
    try:
        return None if text is None else [float(number) for number in text.split(",")]
    except ValueError:
        raise click.BadParameter("Give numbers with commas between them: 1,2,1") from None


def _formats(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    return [name for name in WRITERS if name.startswith(typed.lower())]
