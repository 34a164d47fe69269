"""`layouts`: the degrees that work for a checkpoint on a number of devices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ray_reshard.core import limits
from ray_reshard.core.errors import UsageError
from ray_reshard.model.bind import Weights
from ray_reshard.model.degrees import ModelLayouts
from ray_reshard.ops.packing import repacked
from ray_reshard.options import Options
from ray_reshard.pipeline import open_source
from ray_reshard.report.layouts import (
    DegreeSearch,
    Normalisation,
    RefusedDegrees,
    WorkableDegrees,
    normalisations,
)
from ray_reshard.running import on_nodes
from ray_reshard.sharding.rules import RuleLayout
from ray_reshard.stages.editing import edited, selected
from ray_reshard.stages.exporting import model_layouts, sharded
from ray_reshard.stages.importing import imported
from ray_reshard.stages.reading import request_of
from ray_reshard.storage.retries import with_retry_budget
from ray_reshard.storage.urls import PathOrUrl, StorageOptions


@dataclass(frozen=True, slots=True, kw_only=True)
class Layouts:
    """The result of `layouts`. `workable` begins with the choice whose fullest rank holds least."""

    source: str
    devices: int
    workable: list[WorkableDegrees]
    refused: list[RefusedDegrees]
    norms: list[Normalisation] | None


@with_retry_budget
@on_nodes
def layouts(
    src: PathOrUrl,
    *,
    devices: int,
    model: PathOrUrl | None = None,
    config: PathOrUrl | None = None,
    source_layout: PathOrUrl | None = None,
    source_release: str | None = None,
    base: PathOrUrl | None = None,
    dtype: str | None = None,
    dequantize: bool = False,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    norm_input: Sequence[int] | None = None,
    layout: PathOrUrl | Mapping[str, Any] | None = None,
    ray: str | None = None,
    retry_for: float | str | None = None,
    source_storage: StorageOptions | None = None,
) -> Layouts:
    """Try every choice of tp, pp, ep and fsdp whose product is `devices`, from metadata.

    `norm_input` is the shape of a normalisation's input. It asks for the strategies of the
    norms that `layout` declares, or else of the family's.
    """
    options = Options.among(locals())
    _check(devices, norm_input, has_layout=layout is not None)
    request, source = request_of(options), open_source(src, options)

    def edited_for(**changes: Any) -> Weights:
        asked = replace(request, **changes)
        return edited(imported(selected(source, asked), asked), asked)

    flat = replace(request, layout=None, degrees={"fsdp": 1})
    chooser = DegreeSearch(
        lambda: sharded(edited_for(layout=None), flat),
        lambda: model_layouts(edited_for(layout=None, degrees={"tp": 1})),
        repacked,
    )
    norms = None
    if norm_input is not None:
        if isinstance(request.layout, RuleLayout):
            declared, checkpoint = request.layout.spec.norms, edited_for().checkpoint
        elif isinstance(chooser.by_family, ModelLayouts):
            declared, checkpoint = (
                chooser.by_family.model.family.norms,
                chooser.by_family.checkpoint,
            )
        else:
            declared, checkpoint = [], source
        norms = normalisations(declared, checkpoint.tensors, tuple(norm_input), devices)
    choices = list(chooser.choices(devices))
    workable = [choice for choice in choices if isinstance(choice, WorkableDegrees)]
    return Layouts(
        source=source.url,
        devices=devices,
        workable=sorted(workable, key=lambda choice: choice.bytes_per_rank),
        refused=[choice for choice in choices if isinstance(choice, RefusedDegrees)],
        norms=norms,
    )


def _check(devices: int, norm_input: Sequence[int] | None, *, has_layout: bool) -> None:
    if type(devices) is not int or not 1 <= devices <= limits.MAX_RANKS:
        raise UsageError(f"--devices is {devices!r}. Give a number from 1 to {limits.MAX_RANKS:,}.")
    if norm_input is None:
        if has_layout:
            raise UsageError("Here --layout only declares norms. Add --norm-input, or drop it.")
    elif not norm_input or not all(type(length) is int and length > 0 for length in norm_input):
        raise UsageError(f"--norm-input is {norm_input!r}. Give positive lengths: 8,2048,4096.")
