"""The commands that plan or write a target: `convert`, `average`, `merge` and `plan`."""

import re
from collections import defaultdict
from datetime import timedelta
from typing import TYPE_CHECKING, Any, get_args

import click

from ray_reshard.cli import options
from ray_reshard.cli.interrupts import resumable
from ray_reshard.cli.output import echo, echo_json, echo_table, importing
from ray_reshard.core.errors import some_names
from ray_reshard.core.units import counted, format_size
from ray_reshard.options import DECLARED, Method

if TYPE_CHECKING:
    from ray_reshard.api.plan import Plan
    from ray_reshard.core.checkpoint import Quantization
    from ray_reshard.target.conversion import Report


_MOST_KINDS = 20
_CONVERT_EXAMPLES = """\b
Examples:
  ray-reshard convert llama-70b tp8 --tp 8 --pp 2
  ray-reshard convert s3://runs/step_900 final --to hf --dtype bf16
  ray-reshard convert shards merged --source-layout layout.yaml
"""

_AVERAGE_EXAMPLES = """\b
Examples:
  ray-reshard average step_800 step_900 step_1000 final --to hf
  ray-reshard average base tuned blend --weights 0.3,0.7
"""

_MERGE_EXAMPLES = """\b
Examples:
  ray-reshard merge code math both --method ties --base llama --density 0.3
  ray-reshard merge lora-a lora-b both --method task-arithmetic --base llama
  ray-reshard merge chat story blend --method slerp --weights 0.7,0.3
"""

_PLAN_EXAMPLES = """\b
Examples:
  ray-reshard plan llama-70b --tp 8 --explain
  ray-reshard plan s3://runs/step_900 --tp 8 --nodes 16 --bandwidth 25Gbit/s
"""


@click.command(cls=options.Grouped, epilog=_CONVERT_EXAMPLES)
@options.location("src")
@options.location("dst")
@options.declared("Target", "Source", "Tensors", "Safety", "Nodes", "Running")
@options.as_json
@options.verbose
def convert_command(as_json: bool, **arguments: Any) -> None:
    """Write SRC to the folder DST in another layout or format.

    Both are paths or URLs (s3://, gs://, az://, nodes://, and as a source hf://). SRC's format
    is detected. If a run is stopped, the same command resumes it.
    """
    with importing():
        from ray_reshard.api.convert import convert

    with resumable():
        report = convert(**arguments, progress=True)
    show(report, as_json=as_json)


def show(report: "Report", *, as_json: bool, sources: int = 1) -> None:
    from ray_reshard.frameworks.registry import writer_named

    if as_json:
        echo_json(report)
        return
    writer = writer_named(report.format)
    if report.already_done:
        echo(f"{report.target} holds this result already. Nothing to do.")
    else:
        others = f" and {counted(sources - 1, 'other source')}" * (sources > 1)
        echo(f"Read {report.source} ({report.source_format}){others}.")
        ranks = f" for {report.ranks:,} ranks" * (report.ranks > 1)
        echo(
            f"Wrote {counted(report.tensors, 'tensor')}{ranks} to {report.target} as "
            f"{report.format}: {format_size(report.bytes_written)} in {report.seconds:.1f} s."
        )
    for node, files in report.nodes.items():
        echo(f"{node}: {some_names(files, most=8) or 'only what every node has'}")
    if errors := report.relative_errors:
        median, worst = sorted(errors.values())[len(errors) // 2], next(iter(errors))
        echo(
            f"Quantised {counted(len(errors), 'weight')}, with a median relative error of "
            f"{median:.2%}. The worst is {worst}, with {errors[worst]:.2%}."
        )
    if step := report.advice or writer.next_step:
        echo(f"Next: {step}")
    if report.quantization:
        echo(f"It can be served at {_degrees(report.quantization)}.")
    losses = [*report.optimizer.differences]
    if report.optimizer.reason and writer.trains:
        losses.insert(0, f"The optimizer's state is lost: {report.optimizer.reason}.")
    if losses:
        echo(" ".join(losses))


def _degrees(result: "Quantization") -> str:
    if result.tp is None:
        return "TP 1. Other degrees are not known without the model's family"
    text = f"TP {', '.join(map(str, result.tp))}"
    more = [str(degree) for degree in result.tp_with_ep or () if degree not in result.tp]
    return text + f", and with expert parallelism also at {', '.join(more)}" * bool(more)


def _quantization_rows(result: "Quantization") -> list[tuple[str, str]]:
    def kinds(names: list[str]) -> str:
        alike = dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in names)
        return f"{counted(len(names), 'weight')}: {some_names(alike, most=_MOST_KINDS)}"

    by_reason = defaultdict(list)
    for name, reason in result.kept.items():
        by_reason[reason].append(name)
    return [
        ("rounded", kinds(result.rounded)),
        *(("stays", f"{kinds(names)}, since {why}") for why, names in by_reason.items()),
        ("size", f"{format_size(result.bytes_after)}, from {format_size(result.bytes_before)}"),
        ("serves at", _degrees(result)),
    ]


@click.command(cls=options.Grouped, epilog=_AVERAGE_EXAMPLES)
@click.argument("sources", metavar="SRC SRC...", nargs=-1, type=click.Path(readable=False))
@options.location("dst")
@click.option("--weights", metavar="A,B,...", callback=options.numbers, help="Each source's share.")
@click.option("--plan", "only_plan", is_flag=True, help="Show the cost, and write nothing.")
@options.declared("Target", "Source", "Tensors", "Safety", "Nodes", "Running")
@options.as_json
@options.verbose
def average_command(as_json: bool, only_plan: bool, **arguments: Any) -> None:
    """Write the mean of checkpoints to the folder DST.

    They may have any formats and layouts. The options are those of convert.
    """
    _combine("average", arguments, as_json=as_json, only_plan=only_plan)


@click.command(cls=options.Grouped, epilog=_MERGE_EXAMPLES)
@click.argument("sources", metavar="SRC...", nargs=-1, type=click.Path(readable=False))
@options.location("dst")
@click.option(
    "--method",
    type=click.Choice(get_args(Method)),
    default="linear",
    metavar="METHOD",
    help=f"{', '.join(get_args(Method))} [linear].",
)
@options.path_option("--base", "The model that the sources were tuned from.", "DIR")
@click.option("--weights", metavar="A,B,...", callback=options.numbers, help="Each source's [1].")
@click.option("--density", type=float, metavar="SHARE", help=DECLARED["density"].text)
@click.option("--seed", type=int, metavar="N", help=DECLARED["seed"].text)
@click.option("--plan", "only_plan", is_flag=True, help="Show the cost, and write nothing.")
@options.declared("Target", "Source", "Tensors", "Safety", "Nodes", "Running", but=("base",))
@options.as_json
@options.verbose
def merge_command(as_json: bool, only_plan: bool, **arguments: Any) -> None:
    """Merge tuned models or adapters into the folder DST.

    They may have any formats and layouts, and be quantised. Every method but linear and slerp adds
    their differences from --base to that model. The other options are those of convert.
    """
    _combine("merge", arguments, as_json=as_json, only_plan=only_plan)


def _combine(function: str, arguments: dict[str, Any], *, as_json: bool, only_plan: bool) -> None:
    if only_plan:
        from ray_reshard.api.plan import plan

        for name in ("check_replicas", "check_finite"):
            del arguments[name]
        _show_plan(plan(arguments.pop("sources"), **arguments), as_json=as_json)
        return
    with importing():
        from ray_reshard.api import convert

    with resumable():
        report = getattr(convert, function)(**arguments, progress=True)
    show(report, as_json=as_json, sources=len(arguments["sources"]))


@click.command(cls=options.Grouped, epilog=_PLAN_EXAMPLES)
@options.location("src")
@options.location("dst", required=False)
@options.declared("Target", "Source", "Tensors", "overwrite", "Nodes", "Running")
@click.option("--explain", is_flag=True, help="Show the collectives that would do the same.")
@options.path_option("--html", "Draw the plan on one self-contained page.")
@click.option("--nodes", type=click.IntRange(min=1), metavar="N", help="Estimate for N nodes.")
@click.option("--bandwidth", metavar="RATE", help="Of one node, as 1GB/s or 25Gbit/s.")
@options.as_json
@options.verbose
def plan_command(as_json: bool, **arguments: Any) -> None:
    """Show what a conversion would read, write and hold.

    Only metadata is read. DST is not changed.
    """
    with importing():
        from ray_reshard.api.plan import plan

    _show_plan(plan(**arguments), as_json=as_json)


def _show_plan(result: "Plan", *, as_json: bool) -> None:
    if as_json:
        echo_json(result)
        return
    echo_table(_rows(result))
    if result.steps is not None:
        from ray_reshard.report.explain import describe

        echo(f"\n{describe(result.steps)}")


def _rows(result: "Plan") -> list[tuple[str, str]]:
    from ray_reshard.core.mesh import Mesh

    def traffic(nbytes: int, requests: int) -> str:
        return f"{format_size(nbytes)} ({nbytes:,} bytes) in {counted(requests, 'request')}"

    peak, buffers = format_size(result.peak_memory_bytes), format_size(result.buffer_bytes)
    rows = [
        ("source", f"{result.source} ({result.source_format})"),
        ("target", f"{result.format}, {Mesh.of(result.mesh)}, {counted(result.files, 'file')}"),
        ("tensors", f"{result.tensors:,}"),
        ("optimizer", str(result.optimizer)),
        ("read", traffic(result.bytes_to_read, result.read_requests)),
        ("write", traffic(result.bytes_to_write, result.write_requests)),
        ("tasks", f"{result.tasks:,}"),
        ("peak memory", f"at most {peak} in one process, {buffers} of it buffers"),
    ]
    if result.first_pass_bytes:
        first = f"{format_size(result.first_pass_bytes)} of that, for scales of whole tensors"
        rows.insert(4, ("first pass", first))
    if result.quantization:
        rows += _quantization_rows(result.quantization)
    for label, paths in (("--overwrite removes", result.removed), ("stays in DST", result.kept)):
        if paths:
            rows.append((label, some_names(paths, most=20)))
    if estimate := result.estimate:
        cluster = f"{counted(estimate.nodes, 'node')} at {format_size(estimate.bandwidth)}/s"
        time = timedelta(seconds=round(estimate.seconds))
        rows.append(("estimate", f"{time} on {cluster}; bottleneck: {estimate.bottleneck}"))
        if estimate.request_dollars:
            least = timedelta(seconds=round(estimate.store_seconds))
            price = f"${estimate.request_dollars:,.2f} at S3's prices"
            rows.append(("requests", f"at least {least} at the rate of one S3 prefix; {price}"))
    return rows
