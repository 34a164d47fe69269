"""The card of a merged or quantised model, which must say what the model was made from."""

import logging
import os
import re
from collections.abc import Iterable
from typing import Any

import yaml

from ray_reshard.core.checkpoint import CARD, Checkpoint
from ray_reshard.core.documents import load_yaml
from ray_reshard.core.errors import DamagedCheckpointError
from ray_reshard.discovery.file_kinds import likely_step
from ray_reshard.options import Options
from ray_reshard.stages.inputs import Inputs

log = logging.getLogger(__name__)

_FRONT_MATTER = re.compile(
    r"\s*---[ \t]*\r?\n(.*?)^---[ \t]*(?:\r?\n|\Z)", re.DOTALL | re.MULTILINE
)
_NAME = r"[A-Za-z0-9][\w.-]*"
_ON_THE_HUB = re.compile(rf"hf://({_NAME})/({_NAME})@|.*/models--({_NAME})--({_NAME})/snapshots/")
_LOCAL = re.compile(r"(?i)(checkpoint|ckpt|model|out|output|result|run|save|weight)s?(_\w+)?/")
# Scores and successors are those of the model that the card was written for.
_OF_THE_SOURCE = ("base_model", "base_model_relation", "model-index", "new_version")
_MADE_BY = {
    "merge": "merging",
    "finetune": "further training",
    "quantized": "quantising",
}


def with_model_card(checkpoint: Checkpoint, inputs: Inputs, options: Options) -> Checkpoint:
    """Set the card's `base_model` and `base_model_relation`, as the Hub reads them."""
    try:
        settings, body = _parts(checkpoint)
    except DamagedCheckpointError as error:
        log.warning("The model card is copied as it is, and describes the source. %s", error)
        return checkpoint
    relation, bases = _lineage(
        inputs, options, checkpoint.url_of_side_file(CARD), _bases_in(settings)
    )
    settings = {key: value for key, value in settings.items() if key not in _OF_THE_SOURCE}
    if bases:
        settings["base_model"] = bases if len(bases) > 1 else bases[0]
    else:
        log.info("The model card %s lacks base_model. Add the source's name on the Hub.", CARD)
    settings["base_model_relation"] = relation
    front = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    origin = " and ".join(bases) or "another model"
    notice = f"> This model was made by {_MADE_BY[relation]} {origin}. Its source's card follows."
    text = f"---\n{front}---\n\n{notice}\n\n{body.lstrip()}"
    card = checkpoint.literal(CARD, text.encode(errors="surrogateescape"))
    return checkpoint.with_side_file(CARD, card)


def _parts(checkpoint: Checkpoint) -> tuple[dict[str, Any], str]:
    """Return the card's metadata and the text that follows it."""
    data, url = checkpoint.side_file(CARD), checkpoint.url_of_side_file(CARD)
    if b"\0" in data:
        raise DamagedCheckpointError(f"{url} is not in UTF-8, which the Hub needs.")
    text = data.decode("utf-8-sig", errors="surrogateescape")
    if (match := _FRONT_MATTER.match(text)) is None:
        return {}, text
    settings = load_yaml(match[1].encode(errors="surrogateescape"), url, DamagedCheckpointError)
    if not isinstance(settings, dict | None):
        raise DamagedCheckpointError(f"The metadata of {url} is no mapping.")
    return settings or {}, text[match.end() :]


def _bases_in(settings: dict[str, Any]) -> list[object]:
    stated = settings.get("base_model")
    return stated if isinstance(stated, list) else [stated]


def _lineage(
    inputs: Inputs, options: Options, card_url: str, inherited: list[object]
) -> tuple[str, list[str]]:
    """Return the relation to the base models, and those of them whose names are known."""
    source = inputs.sources[0]
    if len(inputs.sources) > 1:
        names = (_name_of(each.url, each, inherited) for each in inputs.sources)
        return "merge", [*dict.fromkeys(filter(None, names))]
    is_of_config = options.config is not None and not _is_near(card_url, source.url)
    name = _name_of(card_url if is_of_config else source.url, source, inherited)
    if not (inputs.adapters or options.merge_lora or is_of_config):
        return "quantized", [name] if name else []
    adapters = filter(None, [source, *inputs.beside, *inputs.adapters])
    stated = ((each.adapter_config or {}).get("base_model_name_or_path") for each in adapters)
    name = _name_in_url(card_url) or _first_name(stated) or name
    return "finetune", [name] if name else []


def _is_near(card_url: str, source_url: str) -> bool:
    folder = card_url.rpartition("/")[0]
    return f"{source_url}/".startswith(f"{folder}/") or folder.startswith(f"{source_url}/")


def _name_of(url: str, checkpoint: Checkpoint, inherited: list[object]) -> str | None:
    """A config keeps the name that it was loaded by, which for a tuned model is its base's."""
    loaded_by = (checkpoint.config or {}).get("_name_or_path")
    return _name_in_url(url) or _first_name([loaded_by] * (loaded_by not in inherited))


def _name_in_url(url: str) -> str | None:
    match = _ON_THE_HUB.match(url)
    return "/".join(filter(None, match.groups())) if match else None


def _first_name(texts: Iterable[object]) -> str | None:
    """A path must not get into a card: the Hub refuses it, and it tells of the user's machine."""
    for text in texts:
        if isinstance(text, str):
            if name := _name_in_url(f"{text}/"):
                return name
            is_path = _LOCAL.match(text) or likely_step(text.rpartition("/")[2]) is not None
            if re.fullmatch(rf"{_NAME}/{_NAME}", text) and not (is_path or os.path.lexists(text)):
                return text
    return None
