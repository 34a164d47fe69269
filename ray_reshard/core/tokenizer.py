"""A tokenizer's files, which are one thing: mixing two folders' would undo what was trained."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from ray_reshard.core.checkpoint import CONFIG, Checkpoint

log = logging.getLogger(__name__)

MORE_TEMPLATES = "additional_chat_templates"
_VOCABULARIES = (
    r"tokenizer(\.[\d.]+)?\.json|tokenizer\.model(\.v\w+)?|tekken\.json|\w[\w.-]*\.(model|tiktoken|spm)"
    r"|(entity_|target_)?vocab(-src|-tgt)?\.(json|txt|bpe|bin)|merges\.txt|bpe\.codes"
    r"|prophetnet\.tokenizer|(byte_maps|emoji|normalizer|word_pronunciation|word_shape)\.json"
)
_OTHER_MODEL = re.compile(r"(?!.*(token|piece|spm|bpe|vocab)).*\.model", re.IGNORECASE)
SETTINGS = "tokenizer_config.json"
# transformers lets these override a tokenizer_config.json that has no added_tokens_decoder.
_OLDER_SETTINGS = ("special_tokens_map.json", "added_tokens.json")
_TEMPLATES = rf"chat_template\.(jinja|json)|{MORE_TEMPLATES}/[\w.-]+\.jinja"
TOKENIZER_FILES = "|".join(
    [_VOCABULARIES, *map(re.escape, (SETTINGS, *_OLDER_SETTINGS, "dict.txt")), _TEMPLATES]
)
GENERATION_CONFIG = "generation_config.json"
_PROCESSOR = re.compile(r"\w*processor_config\.json")


def is_tokenizer_file(path: str) -> bool:
    return re.fullmatch(TOKENIZER_FILES, path) is not None


def needs_own_tokenizer(path: str) -> bool:
    """Whether only a tokenizer with code of its own could load it. Few of `*.model` are its."""
    return _OTHER_MODEL.fullmatch(path.rpartition("/")[2]) is not None


def superseded(trained: Checkpoint, earlier: Iterable[str]) -> list[str]:
    """Return the files of an earlier tokenizer that must not lie beside the trained one's.

    That is all of them, unless the trained side has no vocabulary and so is no tokenizer alone.
    """
    held, earlier = trained.side_files, list(filter(is_tokenizer_file, earlier))
    if not earlier or any(re.fullmatch(_VOCABULARIES, name) for name in held):
        return earlier
    has_template = any(re.fullmatch(_TEMPLATES, name) for name in held)
    has_template = has_template or "chat_template" in trained.json_file(SETTINGS)
    return [
        name
        for name in earlier
        if name in held
        or (has_template and re.fullmatch(_TEMPLATES, name))
        or (SETTINGS in held and name == _OLDER_SETTINGS[0])
    ]


def announce_tokenizer(taken: str, other: str) -> None:
    log.info("Took the tokenizer of %s, which was trained last, and not that of %s.", taken, other)


def with_trained_files(base: Checkpoint, trained: Checkpoint) -> Checkpoint:
    """Give a model the tokenizer, processor and generation config of its adapter."""
    taken = {
        name: content
        for name, content in trained.side_files.items()
        if is_tokenizer_file(name) or name == GENERATION_CONFIG or _PROCESSOR.fullmatch(name)
    }
    if unused := superseded(trained, base.side_files):
        announce_tokenizer(_folder(trained), _folder(base))
    kept = {name: content for name, content in base.side_files.items() if name not in unused}
    result = replace(base, side_files=kept | taken)
    return result if GENERATION_CONFIG in taken else with_end_token(result, lambda: base)


def _folder(checkpoint: Checkpoint) -> str:
    return re.sub(r"/(adapter_|pytorch_)?model\.\w+$", "", checkpoint.url)


def with_end_token(checkpoint: Checkpoint, base: Callable[[], Checkpoint]) -> Checkpoint:
    """Make generation stop at an end token that the base's tokenizer lacks, as Trainer does."""
    name = GENERATION_CONFIG if GENERATION_CONFIG in checkpoint.side_files else CONFIG
    settings = checkpoint.json_file(name)
    stated = settings.get("eos_token_id")
    ends = stated if isinstance(stated, list) else [stated]
    if stated is None or (end := special_token(checkpoint, "eos_token")) is None or end in ends:
        return checkpoint
    if end == special_token(base(), "eos_token"):
        return checkpoint
    log.info("The tokenizer's end token is %d, so %s now lists it too.", end, name)
    return checkpoint.with_json_file(name, settings | {"eos_token_id": [end, *ends]})


def largest_token(checkpoint: Checkpoint) -> int:
    """Return the largest id that the tokenizer's files list, or -1."""
    return max((number for _, number in _tokens(checkpoint)), default=-1)


def special_token(checkpoint: Checkpoint, key: str) -> int | None:
    """Return the id of the token that the tokenizer's settings name under such a key."""
    newer, older = map(checkpoint.json_file, (SETTINGS, _OLDER_SETTINGS[0]))
    first, second = (newer, older) if "added_tokens_decoder" in newer else (older, newer)
    token = first.get(key) or second.get(key)
    text = token.get("content") if isinstance(token, dict) else token
    return next((number for own, number in _tokens(checkpoint) if text and own == text), None)


def _tokens(checkpoint: Checkpoint) -> Iterator[tuple[object, int]]:
    """Yield the text and id of each token, the added ones first."""
    pairs: list[tuple[object, object]] = [*checkpoint.json_file(_OLDER_SETTINGS[1]).items()]
    decoder = checkpoint.json_file(SETTINGS).get("added_tokens_decoder")
    for key, token in decoder.items() if isinstance(decoder, dict) else ():
        if key.isdecimal() and len(key) < 10:
            pairs.append((token.get("content") if isinstance(token, dict) else token, int(key)))
    yield from ((text, number) for text, number in pairs if isinstance(number, int))
    tokenizer, pairs = checkpoint.json_file("tokenizer.json"), []
    if isinstance(added := tokenizer.get("added_tokens"), list):
        pairs += ((t.get("content"), t.get("id")) for t in added if isinstance(t, dict))
    match tokenizer.get("model"):
        case {"vocab": dict(vocabulary)}:
            pairs += vocabulary.items()
        case {"vocab": list(scored)}:
            pairs += ((p[0] if isinstance(p, list) and p else p, n) for n, p in enumerate(scored))
    yield from ((text, number) for text, number in pairs if isinstance(number, int))
