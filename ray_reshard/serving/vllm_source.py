"""The tensors for a model that vLLM has built, from a source that must fit that model."""

import json
import os
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import distributed
from vllm.transformers_utils.config import get_safetensors_params_metadata
from vllm.transformers_utils.repo_utils import try_get_local_file

from ray_reshard.containers.in_memory import as_torch
from ray_reshard.core.checkpoint import Checkpoint, LeftOut
from ray_reshard.core.errors import LayoutError, UsageError
from ray_reshard.model.bind import bind
from ray_reshard.opening import Opened, Share, Wanted, options_for
from ray_reshard.ops.config import computing_differences
from ray_reshard.options import Options
from ray_reshard.serving.shares import ShareReader
from ray_reshard.stages.checking import require_model
from ray_reshard.stages.reading import request_of

# vLLM takes published names, and cuts and fuses by itself.
_NOT_TAKEN = ("to", "names", "layout", "tp", "pp", "ep", "fsdp", "fuse", "into", "ray")
_QUANTIZATION, _TIED, _HEAD = "quantization_config", "tie_word_embeddings", "lm_head.weight"


def weights_for(
    model_config: Any,
    model: str,
    revision: str | None,
    settings: Mapping[str, Any],
    *,
    cutting: bool,
) -> Generator[tuple[str, Any], None, None]:
    """Yield whole tensors under their published names. If `cutting`, only what is used is read.

    `model` is what the server was started with. A reload puts another path into `model_config`.
    """
    given = dict(settings)
    source = given.pop("source", None)
    if source is None or model_config.model != model:
        source = _location(model_config.model, model_config.revision)
    file = try_get_local_file(model_config.hf_config_path or model, "config.json", revision)
    served = json.loads(file.read_bytes()) if isinstance(file, Path) else {}
    given = {"config": file if served else None} | given
    options_for("--load-format ray_reshard", given, but=_NOT_TAKEN)
    options = options_for("open", given | {"to": "hf"})
    opened = Opened.of(source, options)
    if settings or model_config.model != model:
        _require_same_model(opened.checkpoint, served, model_config, model)
    if options.include or options.exclude:
        _require_whole_model(opened.checkpoint, options)
    names = {name: name for name in opened.shards}
    if getattr(model_config, "word_embeddings_untied_by_checkpoint", False):
        names |= _copies_for_heads(opened, model, revision)
    if cutting:  # It stays open, since vLLM may use a tensor after it has taken the last one.
        with opened.reading(Share(distributed.get_rank(), distributed.get_world_size())):
            yield from ShareReader(opened, names, options.memory_bytes // 2).tensors()
        return
    wanted = [*map(Wanted, names.values())]
    with closing(opened), closing(opened.read(wanted, bounded=True, share=Share(0, 1))) as arrays:
        for name, stored in names.items():
            yield name, as_torch(next(arrays), opened.shards[stored].tensor.dtype)


def _location(model: str, revision: str | None) -> str:
    """To vLLM, a name that is no path and no URL is a repository of the Hub."""
    if os.path.exists(model) or "://" in model:
        return model
    return f"hf://{model}@{revision}" if revision else f"hf://{model}"


def _require_whole_model(checkpoint: Checkpoint, options: Options) -> None:
    """`convert` may write a part of a model, but vLLM overlooks most weights that are missing."""
    request = request_of(options)
    weights = bind(replace(checkpoint, left_out=LeftOut()), request.family)
    try:
        require_model(weights, request, warn=False)
    except LayoutError as error:
        raise UsageError(
            f"`include` and `exclude` must leave a whole model. {str(error).split('. ')[0]}."
        ) from None


def _require_same_model(
    checkpoint: Checkpoint, served: dict[str, Any], model_config: Any, model: str
) -> None:
    """Refuse weights that would load into vLLM's model, and compute something else there."""
    ours, built = checkpoint.config or {}, model_config.hf_config.to_dict()
    # What `built` alone changes is vLLM's doing or the user's, and what it alone matches is cured.
    left = {text.split()[0] for text in computing_differences(ours, built)}
    found = [text for text in computing_differences(ours, served) if text.split()[0] in left]
    is_free = getattr(model_config, "word_embeddings_untied_by_checkpoint", False)
    if not is_free and _TIED in built and ours.get(_TIED, built[_TIED]) != built[_TIED]:
        found.append(f"{_TIED} ({ours[_TIED]} and {built[_TIED]})")
    if found:
        raise UsageError(
            f"The configs of {checkpoint.url} and of {model} differ in {', '.join(found)}. Serve a "
            "folder that has the source's config.json, or give its values in --hf-overrides."
        )
    stored, expected = ours.get(_QUANTIZATION), built.get(_QUANTIZATION)
    if expected and not stored:
        raise UsageError(
            f"vLLM expects the quantised weights of {model}, but those of {checkpoint.url} are "
            "not quantised. Serve a model that is not either, or give `quantize`."
        )
    if stored and (not expected or computing_differences(stored, expected)):
        overrides = json.dumps({_QUANTIZATION: stored})
        raise UsageError(
            f"The weights of {checkpoint.url} are quantised in a way that the config of {model} "
            f"does not state. Add --hf-overrides '{overrides}'."
        )


def _copies_for_heads(opened: Opened, model: str, revision: str | None) -> dict[str, str]:
    """Return the embedding for each head that is tied here, and of which `model` stores a copy.

    vLLM builds such a head untied, and would not notice that nothing filled it.
    """
    copies = {}
    for head, entry in get_safetensors_params_metadata(model, revision=revision).items():
        if head.endswith(_HEAD) and head not in opened.shards:
            alike = [
                name for name, each in opened.shards.items() if [*each.shape] == entry["shape"]
            ]
            if len(alike) != 1:
                raise UsageError(
                    f"vLLM wants {head!r}, which {opened.checkpoint.url} ties to its embedding. "
                    f"Serve a folder with the config and the tokenizer of {model}, and no weights."
                )
            copies[head] = alike[0]
    return copies
