"""Every option of a conversion, declared once for Python, the command line and job files."""

import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import msgspec

from ray_reshard.core.errors import UsageError
from ray_reshard.core.units import parse_size

Group = Literal["Source", "Target", "Tensors", "Safety", "Nodes", "Running"]
Degree = Annotated[int, msgspec.Meta(ge=1)]

SCHEMES = ("fp8", "fp8-channel", "int8", "int4", "mxfp4", "nvfp4")
Method = Literal["linear", "task-arithmetic", "ties", "dare", "dare-ties", "slerp"]
_LARGEST_STRENGTH = 1e30


def _option(
    group: Group,
    text: str,
    metavar: str | None = None,
    *,
    flag: str | None = "",
    decides: bool = True,
) -> msgspec.Meta:
    """`flag` is by default the name with dashes, and None if there is none.

    A `metavar` with FILE or DIR makes it a path. An option `decides` what is written, or only how.
    """
    extra = {"group": group, "metavar": metavar, "flag": flag, "decides": decides}
    return msgspec.Meta(description=text, extra=extra)


class Options(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`make reference` puts their texts in the manual and in the schemas."""

    to: Annotated[
        str | None,
        _option(
            "Target", "The format [ranks with a layout or a degree, else safetensors].", "FORMAT"
        ),
    ] = None
    tp: Annotated[Degree | None, _option("Target", "Tensor-parallel degree.", "N")] = None
    pp: Annotated[Degree | None, _option("Target", "Pipeline stages.", "N")] = None
    ep: Annotated[Degree | None, _option("Target", "Expert-parallel degree.", "N")] = None
    fsdp: Annotated[Degree | None, _option("Target", "Chunk dimension 0 over N ranks.", "N")] = None
    layout: Annotated[
        str | dict[str, Any] | None,
        _option("Target", "The target's mesh and rules, in place of degrees.", "FILE"),
    ] = None
    max_shard_size: Annotated[
        int | str | None,
        _option("Target", "The most in one file of whole tensors [5GB; torch: no limit].", "SIZE"),
    ] = None
    carry: Annotated[
        str | list[str], _option("Target", "Copy these files too. May be repeated.", "GLOB")
    ] = []
    drop_optimizer: Annotated[
        bool, _option("Target", "Let a training target go without the optimizer's state.")
    ] = False
    target_storage: Annotated[
        dict[str, Any] | None,
        _option("Target", "Options of the target's file system.", flag=None, decides=False),
    ] = None

    source_layout: Annotated[
        str | None, _option("Source", "How files of ranks with no metadata are cut.", "FILE")
    ] = None
    source_release: Annotated[
        str | None, _option("Source", "The release of vLLM that saved the source.", "X.Y")
    ] = None
    config: Annotated[
        str | None, _option("Source", "The model's config.json, or a folder with it.", "FILE|DIR")
    ] = None
    model: Annotated[
        str | None,
        _option("Source", "The model's family [found from config.json].", "NAME|FILE"),
    ] = None
    base: Annotated[
        str | None,
        _option(
            "Source", "The step that a delta builds on. In merge, the model that was tuned.", "DIR"
        ),
    ] = None
    source_storage: Annotated[
        dict[str, Any] | None,
        _option("Source", "Options of the source's file system.", flag=None, decides=False),
    ] = None

    part: Annotated[
        str | None, _option("Tensors", "Take one part of a composite model, such as text.", "NAME")
    ] = None
    into: Annotated[
        str | None, _option("Tensors", "Put a text model into this composite model.", "DIR")
    ] = None
    names: Annotated[
        Literal["state_dict"] | None,
        _option("Tensors", "Name, stack and tie as a live transformers model does.", "state_dict"),
    ] = None
    rename: Annotated[
        str | list[str], _option("Tensors", "Rename tensors. May be repeated.", "OLD=NEW")
    ] = []
    ema: Annotated[
        bool, _option("Tensors", "Take the run's moving average in place of its weights.")
    ] = False
    keep_vocab: Annotated[
        bool, _option("Tensors", "Keep the rows that training added to the vocabulary.")
    ] = False
    include: Annotated[str | list[str], _option("Tensors", "Take only these tensors.", "GLOB")] = []
    exclude: Annotated[str | list[str], _option("Tensors", "Leave these tensors out.", "GLOB")] = []
    transforms: Annotated[
        str | list[dict[str, Any]],
        _option("Tensors", "A list of transforms of the tensors.", "FILE"),
    ] = []
    fuse: Annotated[
        bool | None, _option("Tensors", "Join or part q/k/v and gate/up.", flag="--fuse/--unfuse")
    ] = None
    dtype: Annotated[
        str | None, _option("Tensors", "Cast weights, for example to bf16.", "DTYPE")
    ] = None
    dequantize: Annotated[bool, _option("Tensors", "Undo quantisation, to bf16 or --dtype.")] = (
        False
    )
    quantize: Annotated[
        str | None,
        _option(
            "Tensors", f"Round to {', '.join(SCHEMES)}, or as the model in DIR is.", "SCHEME|DIR"
        ),
    ] = None
    skip_quantize: Annotated[
        str | list[str], _option("Tensors", "Do not round these modules. May be repeated.", "GLOB")
    ] = []
    group_size: Annotated[
        Degree | None, _option("Tensors", "Inputs that share a scale in --quantize int4.", "N")
    ] = None
    adapter: Annotated[
        str | list[str] | None,
        _option("Tensors", "Merge this peft adapter. May be repeated.", "DIR"),
    ] = None
    adapter_scale: Annotated[
        float | list[float] | None, _option("Tensors", "Each adapter's strength [1].", "A,B,...")
    ] = None
    merge_lora: Annotated[bool, _option("Tensors", "Merge the adapter that SRC holds.")] = False
    weights: Annotated[
        list[float] | None, _option("Tensors", "Each source's share in a mean.", flag=None)
    ] = None
    method: Annotated[
        Method | None, _option("Tensors", "How the sources are merged [linear].", flag=None)
    ] = None
    density: Annotated[
        float | None, _option("Tensors", "The share that TIES and DARE keep [0.5].", flag=None)
    ] = None
    seed: Annotated[
        int | None, _option("Tensors", "The seed of DARE's choices [0].", flag=None)
    ] = None

    overwrite: Annotated[
        bool, _option("Safety", "Replace the checkpoint in DST.", decides=False)
    ] = False
    check_replicas: Annotated[
        bool, _option("Safety", "Refuse replicas that differ.", decides=False)
    ] = False
    check_finite: Annotated[bool, _option("Safety", "Refuse NaN and infinity.", decides=False)] = (
        False
    )

    ranks_per_node: Annotated[
        Degree | None,
        _option(
            "Nodes", "Ranks on each node of a nodes:// target [an equal share].", "N", decides=False
        ),
    ] = None
    node_order: Annotated[
        str | list[str],
        _option(
            "Nodes", "The nodes of such a target, as A,B,C [all, by name].", "NODES", decides=False
        ),
    ] = []

    ray: Annotated[
        str | None,
        _option(
            "Running",
            "Run on Ray: local, auto (the running cluster) or an address [threads].",
            "ADDRESS",
            decides=False,
        ),
    ] = None
    memory: Annotated[
        int | str | None,
        _option(
            "Running", "Memory for the buffers of one process [256MiB].", "SIZE", decides=False
        ),
    ] = None
    retry_for: Annotated[
        int | float | str | None,
        _option(
            "Running", "How long to keep trying a store that fails [5m].", "TIME", decides=False
        ),
    ] = None

    @staticmethod
    def among(arguments: Mapping[str, Any]) -> "Options":
        """Pick the options out of a public function's arguments, and check their types."""
        stated = ((name, value) for name, value in arguments.items() if value is not None)
        given = {name: _plain(value) for name, value in stated if name in DECLARED}
        try:
            return msgspec.convert(given, Options)
        except msgspec.ValidationError as error:
            raise UsageError(f"{str(error).replace('`$.', '`')}.") from None

    def __repr__(self) -> str:
        """Storage options may hold keys."""
        return "Options(...)"

    @property
    def degrees(self) -> dict[str, int]:
        degrees = {"tp": self.tp, "pp": self.pp, "ep": self.ep, "fsdp": self.fsdp}
        given = {axis: degree for axis, degree in degrees.items() if degree is not None}
        if given and self.layout is not None:
            raise UsageError(f"--layout and --{next(iter(given))} both set the layout. Give one.")
        return given

    @property
    def format(self) -> str:
        return self.to or ("ranks" if self.degrees or self.layout is not None else "safetensors")

    @property
    def adapters(self) -> list[str]:
        return [self.adapter] if isinstance(self.adapter, str) else self.adapter or []

    @property
    def skipped_modules(self) -> list[str]:
        globs = self.skip_quantize
        return [globs] if isinstance(globs, str) else globs

    @property
    def strengths(self) -> list[float]:
        """The strength of each of `adapters`."""
        given, count = self.adapter_scale, len(self.adapters)
        strengths = (
            [1.0] * count if given is None else given if isinstance(given, list) else [given]
        )
        if len(strengths) != count:
            raise UsageError(
                f"--adapter-scale needs one number for each --adapter, and has {len(strengths)} "
                f"for {count}."
            )
        if not all(abs(strength) <= _LARGEST_STRENGTH for strength in strengths):
            raise UsageError("--adapter-scale takes finite numbers. 1 is the strength of training.")
        return strengths

    @property
    def merges(self) -> bool:
        return (self.method, self.density, self.seed) != (None, None, None)

    @property
    def merge_base(self) -> str | None:
        """With a method, --base is the model that the sources were tuned from, and no delta's."""
        return self.base if self.method else None

    @property
    def paths(self) -> list[str]:
        """All files and folders that the options name."""
        listed = self.adapter if isinstance(self.adapter, list) else []
        return [*self.files.values(), *listed]

    def with_paths(self, change: Callable[[str], str]) -> "Options":
        """Return the options with each of `paths` changed."""
        changed: dict[str, Any] = {name: change(path) for name, path in self.files.items()}
        if isinstance(self.adapter, list):
            changed["adapter"] = list(map(change, self.adapter))
        return msgspec.structs.replace(self, **changed)

    @property
    def files(self) -> dict[str, str]:
        """The options that name one file or folder. A plain word is a NAME, where one may be."""
        return {
            name: value
            for name, option in DECLARED.items()
            if option.is_path and isinstance(value := getattr(self, name), str)
            if not ("NAME" in (option.metavar or "") and value.replace("-", "_").isidentifier())
            if not ("SCHEME" in (option.metavar or "") and value.lower() in SCHEMES)
        }

    @property
    def memory_bytes(self) -> int:
        from ray_reshard.planner.buffers import DEFAULT_MEMORY

        return DEFAULT_MEMORY if self.memory is None else parse_size(self.memory, "--memory")

    @property
    def shard_bytes(self) -> int | None:
        size = self.max_shard_size
        return None if size is None else parse_size(size, "--max-shard-size")


class Declared(msgspec.Struct, frozen=True):
    name: str
    kind: Any
    text: str
    group: Group
    metavar: str | None
    flag: str | None
    decides: bool

    @property
    def spelling(self) -> str:
        """Its flag on the command line, if it has one."""
        return self.flag or f"--{self.name.replace('_', '-')}"

    @property
    def is_path(self) -> bool:
        return any(word in (self.metavar or "") for word in ("FILE", "DIR"))


DECLARED = {
    name: Declared(name, hint.__origin__, meta.description, **meta.extra)
    for name, hint in Options.__annotations__.items()
    for meta in hint.__metadata__
}


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    is_numpy = type(value).__module__ == "numpy" and hasattr(value, "shape")
    return value.tolist() if is_numpy else value  # type: ignore[attr-defined]
