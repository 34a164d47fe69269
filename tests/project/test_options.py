"""The commands, the Python calls and job files agree with the one declaration."""

import inspect
import json

import msgspec
import pytest

import ray_reshard
from ray_reshard.cli.main import program
from ray_reshard.jobs.schemas import schemas
from ray_reshard.options import DECLARED, Options

UNSET = msgspec.structs.asdict(Options())
ONLY_IN_PYTHON = ("load", "open", "dcp_reader")
COMMANDS = [name for name in ray_reshard.__all__ if name.islower() and name not in ONLY_IN_PYTHON]


def keywords(name):
    return inspect.signature(getattr(ray_reshard, name)).parameters


def test_merge_takes_every_option_and_the_others_all_that_are_not_its_own():
    of_average = DECLARED.keys() - {"method", "density", "seed"}
    assert keywords("merge").keys() - {"sources", "dst", "progress"} == DECLARED.keys()
    assert keywords("average").keys() - {"sources", "dst", "progress"} == of_average
    assert keywords("convert").keys() - {"src", "dst", "progress"} == of_average - {"weights"}


def test_plan_and_load_take_what_decides_the_tensors():
    deciding = {name for name, option in DECLARED.items() if option.decides}
    assert deciding <= keywords("plan").keys()
    assert {name for name in deciding if DECLARED[name].group != "Target"} <= keywords(
        "load"
    ).keys()


@pytest.mark.parametrize("name", [*COMMANDS, "load"])
def test_defaults_are_the_declared_ones(name):
    for keyword, parameter in keywords(name).items():
        if keyword in DECLARED:
            assert (parameter.default or None) == (UNSET[keyword] or None), keyword


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_has_the_flags_of_its_function(name):
    command = program.get_command(None, name)
    flags = {parameter.name for parameter in command.params}
    inspect.signature(command.callback).bind_partial(**dict.fromkeys(flags))
    flagged = {option.name for option in DECLARED.values() if option.flag is not None}
    assert flags & flagged == keywords(name).keys() & flagged


def test_a_job_takes_every_option():
    definitions = json.loads(schemas()["job.json"])["$defs"]
    assert (
        definitions["TargetSpec"]["properties"].keys() - {"path", "stats", "whole_every"}
        == DECLARED.keys()
    )
