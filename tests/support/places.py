"""What a target holds, on disk or in a bucket, as others see it."""

import json
import re
from contextlib import suppress

import ray_reshard
from ray_reshard.frameworks.registry import WRITERS
from tests.support.llama import files_of
from tests.support.tensors import load_file, save_file

WHOLE_WRITERS = {name: writer for name, writer in WRITERS.items() if not writer.encodes}
"""The formats that need no base."""
MARKERS = r"(manifest|delta)\.json|model\.safetensors(\.index\.json)?|\.metadata|strategy\.\w+"


def keys_of(bucket, path):
    """Like `files_of`, for a folder of a bucket."""
    keys = bucket.fs.find(bucket.url(path))
    return {key.removeprefix(f"{bucket.name}/{path}/"): bucket.fs.cat_file(key) for key in keys}


def open_uploads(bucket):
    """Return keys and ids. Without a prefix, MinIO lists those of other buckets too."""
    if bucket.server.protocol != "s3":
        return []  # Their parts are among the keys.
    found = bucket.fs.call_s3("list_multipart_uploads", Bucket=bucket.name).get("Uploads", [])
    ours = []
    for key, upload in sorted((upload["Key"], upload["UploadId"]) for upload in found):
        with suppress(FileNotFoundError):
            bucket.fs.call_s3("list_parts", Bucket=bucket.name, Key=key, UploadId=upload)
            ours.append((key, upload))
    return ours


def visible(files):
    return {name: data for name, data in files.items() if not name.startswith(".ray-reshard/")}


def passes_as_checkpoint(url, files):
    """Whether we read it, or it has a file by which a framework would."""
    try:
        ray_reshard.inspect(url)
    except ray_reshard.ReshardError:
        return any(re.fullmatch(MARKERS, name) for name in files)
    return True


def assert_whole_or_nothing(url, files, *wholes):
    """Return whether it passes as a checkpoint, having checked that it then is one."""
    passes = passes_as_checkpoint(url, files)
    is_whole = visible(files) in map(visible, wholes)
    assert is_whole or not passes, f"{url} passes as a checkpoint with {sorted(files)}"
    return passes


def converted(source, folder, **options):
    ray_reshard.convert(source, folder, **options)
    return files_of(folder)


def put(folder, *paths):
    """Write files of a user's own, and return them as `files_of` would."""
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(f'"{path}"')
    return {path: (folder / path).read_bytes() for path in paths}


def ready_for(to, source):
    """Give a saved Llama what that format needs: for peft, an adapter."""
    if to == "peft":
        tensors, module = load_file(source / "model.safetensors"), "model.layers.0.self_attn.q_proj"
        tensors[f"{module}.base_layer.weight"] = weight = tensors.pop(f"{module}.weight")
        tensors[f"{module}.lora_A.default.weight"] = weight[:2]
        tensors[f"{module}.lora_B.default.weight"] = weight[:, :2]
        wrapped = {f"base_model.model.{name}": array for name, array in tensors.items()}
        save_file(source / "model.safetensors", wrapped)
        settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]}
        (source / "adapter_config.json").write_text(json.dumps(settings))
    return source


def in_format(to):
    """Options for that format, on two ranks if it has ranks."""
    degree = "fsdp" if to.startswith("torchtitan") else "tp"
    return {"to": to, degree: 2 if WRITERS[to].sharded else None}
