"""`verify` and `clean`: checking a finished target, and removing an unfinished one."""

from dataclasses import dataclass, replace

from msgspec import structs

from ray_reshard.core.errors import DamagedCheckpointError, ReshardError
from ray_reshard.core.shard import FileImage, Shard
from ray_reshard.options import Options
from ray_reshard.planner.tasks import Planner
from ray_reshard.running import on_nodes, predicting_first, resources_for
from ray_reshard.runtime import progress as progress_styles
from ray_reshard.runtime.copying import Copying, Nowhere
from ray_reshard.runtime.resources import Resources
from ray_reshard.stages.reading import read, refuse_idle_base
from ray_reshard.storage.folder import Folder
from ray_reshard.storage.local import LocalStore
from ray_reshard.storage.retries import with_retry_budget
from ray_reshard.storage.state import FOLDER, RECEIPT, TargetState, unfinished
from ray_reshard.storage.urls import PathOrUrl, StorageOptions, locate
from ray_reshard.target import staging
from ray_reshard.target.dependents import holds_delta
from ray_reshard.target.folder import Target, claiming, without_comparing_nodes
from ray_reshard.target.verify import Damage, find_damage


@dataclass(frozen=True, slots=True, kw_only=True)
class Verification:
    """The result of `verify`, which is true if every byte is as it was written."""

    target: str
    intact: bool
    files: int
    bytes: int
    damage: list[Damage]

    def __bool__(self) -> bool:
        return self.intact


@with_retry_budget
@on_nodes
def verify(
    dst: PathOrUrl,
    *,
    base: PathOrUrl | None = None,
    ray: str | None = None,
    memory: int | str | None = None,
    retry_for: float | str | None = None,
    target_storage: StorageOptions | None = None,
    progress: bool = False,
) -> Verification:
    """Check a folder that `convert` wrote. Raises a ReshardError if it cannot be checked.

    A delta is also rebuilt, which checks all of its base that it needs. `base` says where that has
    moved.
    """
    options = Options.among(locals())
    target = Target(*locate(dst, options.target_storage))
    state = TargetState.read(target.store, target.url)
    if state.run and (state.run.is_committing or not state.receipt):
        raise unfinished(target.url, state.run)
    folder = Folder.open(target.store, target.url)
    is_delta = holds_delta(folder, state.receipt)
    if state.receipt is None and not is_delta:
        raise ReshardError(
            f"{target.url} has no {RECEIPT}, so there are no checksums to verify. Name a folder "
            "that 'ray-reshard convert' wrote, or compare two checkpoints with 'ray-reshard diff'."
        )
    if not is_delta:
        refuse_idle_base(options, [])
    style = progress_styles.shown if progress else progress_styles.silent
    with resources_for(options, style) as resources:
        damage = find_damage(target, state.receipt, resources) if state.receipt else []
        if is_delta and not damage:
            of_source = structs.replace(options, source_storage=options.target_storage)
            damage = _damage_in_rebuilding(target.url, of_source, resources)
    sizes = (
        [*state.receipt.files.values()]
        if state.receipt
        else [f.size for f in folder.files.values()]
    )
    return Verification(
        target=target.url, intact=not damage, files=len(sizes), bytes=sum(sizes), damage=damage
    )


def _damage_in_rebuilding(url: str, options: Options, resources: Resources) -> list[Damage]:
    """Make every byte that a delta stands for, and return the first fault."""

    def attempt(predict: bool) -> None:
        step = read(url, options, None, predict=predict, optimizer=True)
        refuse_idle_base(options, [step])
        items = [*step.tensors.items(), *step.opaque.items(), *step.training.files.items()]
        images = [FileImage("step", [Shard.whole(name, tensor) for name, tensor in items])]
        planner = Planner(images, step.sources, step.predictions)
        rebuilding = replace(resources, progress=lambda _, n: resources.progress("Rebuilding", n))
        list(
            Copying(planner, LocalStore(), rebuilding).run([Nowhere()], (), url, check_finite=False)
        )

    try:
        predicting_first(attempt)
    except DamagedCheckpointError as error:
        return [Damage(file="", tensor=None, offset=0, length=0, problem=str(error))]
    return []


@with_retry_budget
@on_nodes
def clean(
    dst: PathOrUrl,
    *,
    ray: str | None = None,
    retry_for: float | str | None = None,
    target_storage: StorageOptions | None = None,
) -> bool:
    """Remove the unfinished run in a target, and abort its uploads. Return whether there was one.

    A whole checkpoint, other files and other people's uploads stay. A run that is alive is refused.
    """
    target = without_comparing_nodes(Target(*locate(dst, target_storage)))
    store, url = target.store, target.url
    if not TargetState.read(store, url).names:
        store.prune([target.url_of(f"{FOLDER}/")], url)
        return False
    with claiming(target):
        run = TargetState.read(store, url).run
        if run is None:
            staging.sweep(target)
        else:
            staging.discard(target, run)
    store.prune([target.url_of(FOLDER)], url.rpartition("/")[0])
    return run is not None
