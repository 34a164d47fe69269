"""One safetensors file, or several with an index."""

from typing import TYPE_CHECKING

from ray_reshard.containers.index import index_text, shard_groups
from ray_reshard.containers.options import WriteOptions
from ray_reshard.containers.safetensors import file_image, read_header
from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import UnsupportedError, UsageError
from ray_reshard.core.shard import FileImage
from ray_reshard.frameworks.framework import Request
from ray_reshard.ops.config import is_of_diffusers
from ray_reshard.sharding.arrangement import Arrangement
from ray_reshard.storage.store import StoredFile

if TYPE_CHECKING:
    from ray_reshard.model.bind import Weights


def read_file(file: StoredFile) -> Checkpoint:
    header = read_header(file, source=0)
    checkpoint = Checkpoint("safetensors", file.url, [file], header.tensors)
    if "tensor_names" in header.metadata:
        raise UnsupportedError(
            f"{file.url} is quantised by torchao, whose tensors load only with entries of the "
            "header that no target holds. Convert the unquantised model, and quantise the result."
        )
    if header.metadata.keys() - {"format"}:
        checkpoint.skipped["__metadata__"] = "the notes in a safetensors header are not copied"
    return checkpoint


def write(arrangement: Arrangement, options: WriteOptions) -> list[FileImage]:
    """A diffusers model gets the file that its library would save, in name and in order."""
    of_diffusers = is_of_diffusers(arrangement.checkpoint.config)
    stem = "diffusion_pytorch_model" if of_diffusers else "model"
    groups = shard_groups(arrangement.checkpoint, options.max_shard_size)
    for group in groups:
        group.sort(
            key=lambda shard: (-arrangement.alignment(shard.name), shard.name * of_diffusers)
        )
    if len(groups) == 1:
        return [file_image(f"{stem}.safetensors", groups[0], marker=True)]
    files = {
        f"{stem}-{number:05}-of-{len(groups):05}.safetensors": group
        for number, group in enumerate(groups, 1)
    }
    index = FileImage(f"{stem}.safetensors.index.json", [index_text(files)], marker=True)
    return [*map(file_image, files, files.values()), index]


def accept(weights: "Weights", request: Request) -> None:
    model = weights.model
    if request.options.fuse not in (None, bool(model and model.family.stored_fused)):
        raise UsageError(
            f"--to {request.writer.name} decides which branches are fused. Drop --fuse or "
            "--unfuse, or use --to safetensors."
        )
