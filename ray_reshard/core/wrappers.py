"""What training adds to a model's names: wrapper modules, and state beside the weights."""

import re
from collections.abc import Iterator
from functools import lru_cache

LEADING = ("model.", "module.", "state_dict.", "model_state_dict.", "app.")
PREFIXES = ("", *LEADING, *(outer + inner for outer in LEADING for inner in LEADING))
"""What weights may be nested under, while their optimizer knows them without it."""

_ANYWHERE = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_STATE = re.compile(
    r"(app\.)?((\w+_)?(optim(izer)?|scheduler|rng|data_?loader)s?(\d+|_\w+)?|(\w+_)?scaler"
    r"|train\w*_state|(global_|current_)?(step|epoch)s?|iteration|learning_rate|lr"
    r"|loss(_scale)?$|beta[12]_power)(\.|$)"
)
_STATE_OR_MODULE = re.compile(
    r"(app\.)?(\w*(optim|scheduler|rng)\w*|\w*scaler|(global_|current_)?(step|epoch)\w*|loss\w*)"
    r"(\.|$)"
)


def is_training_state(name: str) -> bool:
    return _STATE.match(name) is not None


def may_be_training_state(name: str) -> bool:
    """Modules have such names too, so ask this only of what a model is known not to have."""
    return _may_begin_state(name.partition(".")[0]) and _is_state_or_module(name)


@lru_cache(maxsize=1024)
def _may_begin_state(first: str) -> bool:
    return first == "app" or _is_state_or_module(first)


def _is_state_or_module(name: str) -> bool:
    return is_training_state(name) or _STATE_OR_MODULE.match(name) is not None


def unwrapped(name: str) -> Iterator[str]:
    """Yield a name with one more leading wrapper removed each time, starting with none.

    Only the caller can tell whether `model.` is a wrapper or a part of the model.
    """
    name = _ANYWHERE.sub("", name)
    yield name
    while name.startswith(LEADING):
        name = name.partition(".")[2]
        yield name
