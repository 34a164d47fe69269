"""PyTorch's formats and those of its trainers, read and written without torch."""

from ray_reshard.core.limits import MAX_NAME_LENGTH
from ray_reshard.frameworks.framework import FileReader, FolderReader, Framework, Writer

TOO_LONG = f".{{{MAX_NAME_LENGTH + 1},}}"
DCP_FILES = r"__\d+_\d+\.distcp"
DCP_RANK_FILES = r"__(\d+)_0\.distcp"
DCP_SAFETENSORS_FILES = r"shard-(\d+)-model-(\d+)-of-(\d+)\.safetensors"
RANK_FILES = r"rank-\d+\.pt"
VERL_FILES = r"model_world_size_(\d+)_rank_(?P<rank>\d+)\.pt"
ACCELERATE_FILES = r"pytorch_model_fsdp_0_rank(?P<rank>\d+)\.bin"

FRAMEWORK = Framework(
    "pytorch",
    (
        FolderReader((rf"(__\d+)?\.metadata|{DCP_FILES}",), "pytorch.dcp:read"),
        FolderReader((DCP_SAFETENSORS_FILES,), "pytorch.dcp:read_safetensors"),
        FolderReader((VERL_FILES,), "pytorch.trainers:read_verl"),
        FolderReader(
            (f"pytorch_model_fsdp_0/|{ACCELERATE_FILES}",),
            "pytorch.trainers:read_trainer",
            before_whole_model="from which Trainer resumes",
        ),
        FolderReader((r"manifest\.json", RANK_FILES), "pytorch.files:read_ranks"),
        FileReader((".pt", ".pth", ".bin", ".pt.tar", ".pth.tar"), "pytorch.files:read_file"),
        Writer(
            "dcp",
            "pytorch.dcp:write",
            files=DCP_FILES,
            rank_files=DCP_RANK_FILES,
            markers=r"(__\d+)?\.metadata",
            sharded=True,
            holds=("values", "opaque"),
            stores_global_tensors=True,
            trains=True,
            keeps_averages=True,
            export_live="pytorch.optimizer:exported",
            next_step="Load the folder with dcp.load, on any number of ranks.",
        ),
        Writer(
            "torch",
            "pytorch.files:write",
            files=rf"pytorch_model-\d+-of-\d+\.bin|{RANK_FILES}",
            rank_files=r"rank-(\d+)\.pt",
            markers=r"pytorch_model\.bin(\.index\.json)?|manifest\.json",
            sharded=True,
            holds=("values",),
            one_file=True,
            refuses=TOO_LONG,
            next_step="Load the files with torch.load.",
        ),
    ),
    saved_run="pytorch.optimizer:read_run",
)
