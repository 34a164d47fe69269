"""`ray-reshard run`."""

import logging
import time
from contextlib import ExitStack, suppress
from functools import cache
from typing import TYPE_CHECKING

import click
import msgspec

from ray_reshard.cli import interrupts, options
from ray_reshard.cli.output import echo, echo_json, importing
from ray_reshard.core.errors import UsageError
from ray_reshard.core.units import format_size, parse_duration

if TYPE_CHECKING:
    from ray_reshard.jobs.logs import JsonLines
    from ray_reshard.jobs.report import RunReport
    from ray_reshard.jobs.run import Runner

_RUN_EXAMPLES = """\b
Examples:
  ray-reshard run configs/nightly.yaml
  ray-reshard run configs/training-to-serving.yaml --watch 5m
"""


def _seconds(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    with suppress(UsageError):
        if seconds := parse_duration(text, "--watch"):
            return seconds
    raise click.BadParameter(f"{text!r} is no interval. Write it like 30s, 5m or 1h.")


@click.command(cls=options.Command, epilog=_RUN_EXAMPLES)
@options.location("job")
@click.option(
    "--watch",
    metavar="INTERVAL",
    callback=_seconds,
    help="Look again this long after each pass (30s, 5m, 1h), until SIGTERM or Ctrl-C.",
)
@options.as_json
@click.pass_context
def run_command(ctx: click.Context, job: str, watch: float | None, as_json: bool) -> None:
    """Convert the checkpoints that the file JOB selects, unless that is done already.

    Logs are JSON lines on stderr. A checkpoint that is still being written is left for the next
    run. The status is 1 if any conversion failed.
    """
    with importing():
        from ray_reshard.jobs.job import read_job
        from ray_reshard.jobs.logs import JsonLines, log_event
        from ray_reshard.jobs.run import Runner

    parsed = read_job(job)
    with ExitStack() as stack:
        runner = Runner(parsed, stack)
        _log_with(JsonLines(parsed.name, runner.secrets))

        @cache
        def stopped() -> int:
            log_event("stopped", "Stopped by a signal. The next run goes on from here.")
            return int(watch is None or runner.report().failed > 0)

        interrupts.if_cut_off(stopped)
        try:
            log_event("started", f"Looking at {parsed.source}.")
            _make_pass(runner, as_json)
            while watch is not None:
                time.sleep(watch)
                _make_pass(runner, as_json)
            status = int(runner.report().failed > 0)
        except (KeyboardInterrupt, SystemExit):  # While Ray starts, its own handler exits.
            status = stopped()
    ctx.exit(status)


def _log_with(formatter: "JsonLines") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.getLogger().handlers = [handler]
    logging.captureWarnings(True)
    ours = logging.getLogger("ray_reshard")
    ours.handlers = [handler]
    ours.setLevel(logging.INFO)


def _make_pass(runner: "Runner", as_json: bool) -> None:
    from ray_reshard.jobs.logs import log_event

    try:
        runner.make_pass()
    finally:
        report = runner.report()
        totals = msgspec.to_builtins(report)
        del totals["outcomes"]
        log_event("report", _summary(report), **totals)
        if as_json:
            echo_json(report)
        else:
            echo(_summary(report))


def _summary(report: "RunReport") -> str:
    return (
        f"{report.converted} converted, {report.skipped} skipped, {report.unfinished} unfinished, "
        f"{report.busy} busy, {report.failed} failed: {format_size(report.bytes_written)} in "
        f"{report.seconds:.1f} s."
    )
