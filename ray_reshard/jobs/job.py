"""The job file: its types, its variables, and every mistake that can be found before any work.

docs/reference/jobs.md describes each key.
"""

import os
import posixpath
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
import xxhash

from ray_reshard.core import limits
from ray_reshard.core.documents import MAX_YAML_BYTES, check_document, load_yaml
from ray_reshard.core.errors import ReshardError, UsageError, some_names
from ray_reshard.frameworks.registry import writer_named
from ray_reshard.jobs.steps import STEP, SavedStep
from ray_reshard.ops.casting import parse_dtype
from ray_reshard.ops.spec import parse_transforms
from ray_reshard.options import DECLARED, Options
from ray_reshard.sharding.spec import Count, Strict
from ray_reshard.stages.merging import merge_of
from ray_reshard.stages.reading import given_family
from ray_reshard.storage.urls import PathOrUrl, find_file

Location = Annotated[str, msgspec.Meta(min_length=1)]


# YAML's aliases let a small file hold any number of values.
_MAX_VALUES = 100_000
_WHOLE_EVERY = 10
_REFERENCE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_]\w*)\})?")


class Every(Strict, frozen=True):
    """The steps that are divisible by a number."""

    every: Count


StepSelection = Literal["latest", "all"] | Every


class TargetSpec(Options, frozen=True, kw_only=True):
    """A folder to write, and the options of convert that hold for it alone."""

    path: Location
    stats: Annotated[
        bool, msgspec.Meta(description="Write the step's statistics to the file at 'path'.")
    ] = False
    whole_every: Annotated[
        Annotated[int, msgspec.Meta(ge=1, le=limits.MAX_CHAIN)] | None,
        msgspec.Meta(description="With 'to: delta' and no base: write every Nth step whole [10]."),
    ] = None


class JobSpec(Options, frozen=True, kw_only=True):
    """A source, its targets, and the options of convert that hold for all of them."""

    source: Location
    select: StepSelection = "latest"
    average: Count = 1
    merge_with: list[Location] = []
    targets: Annotated[list[TargetSpec], msgspec.Meta(min_length=1)]


@dataclass(frozen=True, slots=True)
class JobTarget:
    """One target of a job.

    `place` counts from 0 in the job's list. The path and the options may hold `{step}`.
    """

    place: int
    path: str
    options: Options
    stats: bool = False
    whole_every: int | None = None
    """Set if each step is a delta on the one before, but for one in so many."""

    def at(self, step: SavedStep) -> "JobTarget":
        return replace(self, path=step.fill(self.path), options=self.options.with_paths(step.fill))

    @property
    def options_hash(self) -> str:
        """A hash of the options that decide what is written. One that is not set adds nothing."""
        given, unset = msgspec.structs.asdict(self.options), msgspec.structs.asdict(Options())
        deciding = {k: v for k, v in given.items() if DECLARED[k].decides and v != unset[k]}
        return xxhash.xxh3_64_hexdigest(ascii(sorted(deciding.items())).encode())


@dataclass(frozen=True, slots=True)
class JobFile:
    """A job as it is run: checked, and with its paths resolved."""

    name: str
    source: str
    select: StepSelection
    targets: list[JobTarget]
    average: int = 1
    """How many steps, up to the selected one, make each result."""
    merge_with: tuple[str, ...] = ()
    """More sources of each result, which follow those."""

    @property
    def followed(self) -> list[str]:
        """The paths whose `{step}` stands for the steps: the source, or else the adapters."""
        adapters = (path for target in self.targets for path in target.options.adapters)
        paths = [self.source] if STEP in self.source else dict.fromkeys(adapters)
        return [path for path in paths if STEP in path]


def read_job(location: PathOrUrl) -> JobFile:
    file = find_file(location, "The job")
    document = load_yaml(file.read_all(MAX_YAML_BYTES), file.url, UsageError)
    document = substitute(document, file.url)
    if isinstance(document, dict) and isinstance(document.get("select"), str):
        document["select"] = document["select"].lower()
    spec = check_document(document, JobSpec, file.url, UsageError)
    folder = posixpath.dirname(file.url)
    try:
        targets = [
            _target(place, spec, target, document["targets"][place], folder)
            for place, target in enumerate(spec.targets)
        ]
        job = JobFile(
            posixpath.splitext(file.name)[0],
            _from(folder, spec.source),
            spec.select,
            targets,
            spec.average,
            tuple(_from(folder, location) for location in spec.merge_with),
        )
        _check_steps(job)
        _check_targets(targets)
    except ReshardError as error:
        raise UsageError(f"{file.url}: {error}") from None
    return job


def _target(
    place: int, job: JobSpec, target: TargetSpec, written: dict[str, Any], folder: str
) -> JobTarget:
    """Return a target with the job's options and its own.

    A key that is `written` in the target takes the place of the job's, even as null.
    """
    keys = Options.__struct_fields__
    options = Options(**{key: getattr(target if key in written else job, key) for key in keys})
    _refuse_meaningless(options)
    if target.stats:
        options = _of_stats(options, place, written).with_paths(partial(_from, folder))
        return JobTarget(place, _from(folder, target.path), options, stats=True)
    path, every = _from(folder, target.path), _whole_every(place, target, options)
    return JobTarget(place, path, options.with_paths(partial(_from, folder)), whole_every=every)


def _whole_every(place: int, target: TargetSpec, options: Options) -> int | None:
    writer = writer_named(options.format)
    is_chain = writer.encodes and not writer.adds_files and options.base is None
    if target.whole_every and not is_chain:
        raise UsageError(
            f"targets[{place}] has 'whole_every', which is only for 'to: delta' without 'base'."
        )
    if writer.encodes and options.base is None and not (is_chain and STEP in target.path):
        advice = f", or put {STEP} in its path for a chain of steps" * is_chain
        raise UsageError(f"targets[{place}] needs a base to compare with. Give 'base'{advice}.")
    return (target.whole_every or _WHOLE_EVERY) if is_chain else None


def _of_stats(options: Options, place: int, written: dict[str, Any]) -> Options:
    """The job's other options are meant for its other targets."""
    used = {name for name, option in DECLARED.items() if option.group in ("Source", "Running")}
    used |= {"include", "exclude", "target_storage"}
    if "base" not in written and (options.method or writer_named(options.format).encodes):
        used.remove("base")
    if idle := sorted(written.keys() - used - {"path", "stats"}):
        raise UsageError(f"targets[{place}] has 'stats', which has no use for {some_names(idle)}.")
    return Options(**{name: getattr(options, name) for name in used})


def _refuse_meaningless(options: Options) -> None:
    _ = (
        options.strengths,
        options.degrees,
        writer_named(options.format),
        options.memory_bytes,
        options.shard_bytes,
    )
    if not isinstance(options.transforms, str):
        parse_transforms(options.transforms, "the options")
    if options.dtype is not None:
        parse_dtype(options.dtype)
    if "model" not in options.files:
        given_family(options)


def _from(folder: str, location: str) -> str:
    if unknown := [field for field in re.findall(r"\{[^{}]*\}", location) if field != STEP]:
        raise UsageError(f"a path has {unknown[0]}, but the only field is {STEP}.")
    if "://" in location:
        return location.rstrip("/")
    location = os.path.expanduser(location)
    protocol, separator, rest = folder.rpartition("://")
    path = posixpath.normpath(posixpath.join(rest, location))
    return path if posixpath.isabs(location) else protocol + separator + path


def _check_steps(job: JobFile) -> None:
    if any(re.match(r"[^/]+://[^/]*\{", path) for path in job.followed):
        kind = "source" if STEP in job.source else "adapter"
        raise UsageError(f"{STEP} is in the {kind}'s bucket or host. It must be in the path.")
    paths = [path for t in job.targets for path in (t.path, *t.options.paths)]
    paths += job.merge_with
    if not job.followed and (job.select != "latest" or any(STEP in path for path in paths)):
        raise UsageError(
            f"the source has no {STEP}, and no adapter has, so there is none to select or to put "
            f"in another path. Write it like runs/step_{STEP}."
        )
    if job.average > 1 and STEP not in job.source:
        advice = " For the mean of a run's adapters, make them the source, with 'to: peft'."
        raise UsageError(
            f"'average' takes the last steps, but the source has no {STEP}."
            + advice * bool(job.followed)
        )
    count = job.average + len(job.merge_with)
    for target in job.targets:
        if (weights := target.options.weights) is not None and len(weights) != count:
            more = f", and 'merge_with' has {len(job.merge_with)}" * bool(job.merge_with)
            raise UsageError(
                f"'weights' has {len(weights)} numbers, but 'average' is {job.average}{more}."
            )
        if target.options.merges:
            merge_of(target.options, count)
        if STEP not in target.path and job.select != "latest":
            raise UsageError(
                f"every selected step would go to the one folder of targets[{target.place}]. "
                f"Put {STEP} in its path, or select the latest."
            )


def _check_targets(targets: list[JobTarget]) -> None:
    places = Counter((target.path, repr(target.options.target_storage)) for target in targets)
    if max(places.values()) > 1:
        raise UsageError("two targets have the same path. Give each its own folder.")
    clusters = dict.fromkeys(target.options.ray for target in targets if target.options.ray)
    if len(clusters) > 1:
        raise UsageError(
            f"the targets name the Ray clusters {some_names(clusters)}, and a run joins only "
            "one. Make a job for each."
        )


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
