"""What a framework declares, each part imported only when it is used, and what it is asked."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from ray_reshard.containers.options import Bases, ReadOptions, WriteOptions
    from ray_reshard.core.checkpoint import Checkpoint
    from ray_reshard.core.shard import FileImage
    from ray_reshard.model.family import Family
    from ray_reshard.options import Options
    from ray_reshard.sharding.arrangement import Arrangement, Layout
    from ray_reshard.storage.folder import Folder
    from ray_reshard.storage.store import StoredFile

Function = str | Callable[..., Any]
"""A function, or `module:name` below this package, which is imported only once it is needed."""


def load(function: Function) -> Callable[..., Any]:
    if not isinstance(function, str):
        return function
    module, _, name = function.partition(":")
    loaded: Callable[..., Any] = getattr(import_module(f"{__package__}.{module}"), name)
    return loaded


@dataclass(frozen=True, slots=True)
class FolderReader:
    """Reads a folder in which each of `marks` matches a whole name. Subfolders end in `/`."""

    marks: tuple[str, ...]
    function: Function
    takes_source_layout: bool = False
    last_resort: bool = False
    """Whether its files also lie beside the checkpoints of other readers, which come first."""
    proof: tuple[str, str] | None = None
    """Where marks say too little: the name of a subfolder, and that of something in it."""
    before_whole_model: str = ""
    """Why it is meant, if its trainer also saves a model.safetensors beside it."""
    owns: str = ""
    """The format's names beside its marks and weights, which are thus no side files."""

    @property
    def read(self) -> "Callable[[Folder, ReadOptions], Checkpoint]":
        return load(self.function)


@dataclass(frozen=True, slots=True)
class FileReader:
    """Reads one file by its suffix: a whole checkpoint, or one of the bare files of ranks."""

    suffixes: tuple[str, ...]
    function: Function

    @property
    def read(self) -> "Callable[[StoredFile], Checkpoint]":
        return load(self.function)


@dataclass(frozen=True, slots=True)
class LayoutReader:
    """Reads another framework's description of a layout, by its suffix, for --layout.

    It returns None for a file that is not of its kind.
    """

    suffixes: tuple[str, ...]
    function: Function

    @property
    def read(self) -> "Callable[[StoredFile], Layout | None]":
        return load(self.function)


@dataclass(frozen=True, slots=True)
class Writer:
    """`files` and `markers` match the paths of the format's own files.

    No foreign file of a marker's name may stay in a target. With `listed`, loaders take every file
    that `files` matches, so no such file may stay either.

    What `holds` lacks is left out of the target and named, but for the names that
    `some_values` returns. Side files are added to the writer's files, unless it has one of the
    same name. With `one_file`, whole tensors go in one file unless --max-shard-size is given.
    """

    name: str
    function: Function
    files: str
    markers: str
    sharded: bool
    holds: tuple[Literal["values", "opaque"], ...] = ()
    some_values: "Callable[[Checkpoint], Collection[str]] | None" = None
    one_file: bool = False
    listed: bool = False
    refuses: str = ""
    """The names of tensors that could not be read back."""
    rank_files: str | None = None
    """Matches the files that one rank alone loads, with its number in a group."""
    stores_global_tensors: bool = False
    """Whether it stores no replica, so one copy of a tied weight serves every pipeline stage."""
    takes_model: bool = False
    """Whether it needs a whole model's weights, under their family's names."""
    trains: bool = False
    """Whether a trainer resumes from it, so that optimizer state belongs in it."""
    keeps_averages: bool = False
    """Whether that trainer has a place for a moving average of the weights."""
    takes_quantised: bool = False
    """Whether that model may be in any scheme."""
    takes_adapter: bool = False
    """Whether it needs the settings of the adapter that the source holds."""
    naming: str | None = None
    """A source with this naming is taken as it is, and not imported."""
    accept: Function | None = None
    """Given the `Weights` and the `Request`, refuses what cannot be written. It is asked first."""
    export: Function | None = None
    """Given the same, returns the `Weights` that the framework stores."""
    export_live: Function | None = None
    """In place of that, for a trainer that loads by a live model's names, once they are those."""
    always_live: bool = False
    """Whether it does so without --names state_dict."""
    encodes: bool = False
    """Whether it stores how the tensors differ from --base.

    `function` then takes an `EncodingRequest`, and returns an `Encoding`.
    """
    adds_files: bool = False
    """Whether a run adds to the files of the runs before it, unless it overwrites."""
    shard: Function | None = None
    """Given those, returns their `Arrangement`, if the framework has cuts of its own."""
    next_step: str = ""
    """How the target is used, unless the export has advice for this very run."""

    @property
    def needs_plain_weights(self) -> bool:
        return (self.takes_model or self.always_live) and not self.takes_quantised

    @property
    def maps_blocks(self) -> bool:
        """Whether every tensor needs a place in one of a family's blocks."""
        return self.takes_model and not self.always_live and bool(self.export or self.shard)

    @property
    def loaded(self) -> str:
        """The paths that a loader takes for the checkpoint's, whoever wrote them."""
        return f"{self.markers}|{self.files}" if self.listed else self.markers

    @property
    def write(self) -> "Callable[[Arrangement, WriteOptions], list[FileImage]]":
        return load(self.function)


@dataclass(frozen=True, slots=True)
class EncodingRequest:
    """What a writer that `encodes` is given."""

    source: "Checkpoint"
    checkpoint: "Checkpoint"
    """The source as the options have changed it."""
    images: "list[FileImage]"
    """Its side files."""
    base: "Checkpoint | None"
    base_url: str
    bases: "Bases"
    target_url: str
    earlier_files: dict[str, int]
    """The sizes of the target's files that a writer which `adds_files` is to keep."""
    source_without_optimizer: "Callable[[], Checkpoint]"
    """Reads the source as a target that does not train would."""
    converted_base: "Callable[[], Checkpoint | None]"
    """Puts the base through the same options as the source, unless they are refused."""


@dataclass(frozen=True, slots=True)
class Naming:
    """A framework's own names, which a reader states, or which begin as `marks` does.

    Given a `Checkpoint` and the `Family` of --model, `function` returns it under the family's
    names. `values` are those that it needs beside the tensors. With `side_file`, marks count only
    beside that file.
    """

    name: str
    function: Function
    marks: str
    values: tuple[str, ...] = ()
    side_file: str | None = None
    pads: bool = False
    """Whether it pads the vocabulary at any degree."""


Entry = FolderReader | FileReader | LayoutReader | Naming | Writer


@dataclass(frozen=True, slots=True)
class Framework:
    """Another package adds one as an entry point of the group `ray_reshard.frameworks`."""

    name: str
    entries: tuple[Entry, ...]
    blocks: Path | None = None
    """Its map of blocks, if it names or arranges a model's tensors in its own way."""
    saved_run: Function | None = None
    """Given a `Checkpoint` with values in this framework's spelling, returns their `Run`."""


MODEL_AXES = frozenset({"tp", "pp", "ep"})


@dataclass(frozen=True, slots=True)
class Request:
    """What the user asked of the tensors, with every file already read."""

    options: "Options"
    writer: Writer
    degrees: Mapping[str, int]
    """Those of tp, pp, ep and fsdp that were given. Empty if there is a `layout`."""
    layout: "Layout | None"
    family: "Family | None"
    """The one that --model names."""
    transforms: "tuple[list[dict[str, Any]], str]" = ([], "")
    """The ops on the stored names, and what messages call their origin."""
    is_live: bool = False
    """Whether the target is to have a live model's names, and its optimizer's."""
    averages: bool = False
    is_mixed: bool = False
    """Whether the sources to average differ in their names or forms, and so must be imported."""

    @property
    def takes_model(self) -> bool:
        """Whether the target is a whole model, with no wrapper."""
        options = self.options
        asked = (options.names, options.part, options.into, self.is_mixed)
        return self.writer.takes_model or any(asked)

    @property
    def writes_model(self) -> bool:
        """Whether a loader takes the target's tensors for the model of its config."""
        return self.writer.takes_model or self.options.names is not None

    @property
    def changes_model(self) -> bool:
        """Whether the tensors that are written may differ from the source's in more than dtype."""
        return self.edits_model or self.averages or self.layout is not None

    def keeps_names(self, checkpoint: "Checkpoint") -> bool:
        """Whether the source has the target framework's own names, and so is not imported."""
        is_own = self.writer.naming is not None and self.writer.naming == checkpoint.naming
        return is_own and self.options.part is None and self.options.into is None

    @property
    def edits_model(self) -> bool:
        """Whether the arithmetic needs the weights under their model's names."""
        options = self.options
        # Most merges look at whole tensors, so it matters which are fused or stacked.
        merges = options.method not in (None, "linear") or options.merge_base
        return any((options.adapter, options.merge_lora, options.quantize, self.is_mixed, merges))

    @property
    def cuts_model(self) -> bool:
        return any(self.degrees.get(axis, 1) > 1 for axis in MODEL_AXES)
