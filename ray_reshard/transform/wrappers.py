"""What training adds to a model's names: wrapper modules, and state beside the weights."""

import re
from collections.abc import Iterator

_ANYWHERE = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_LEADING = re.compile(r"(model|module|state_dict|model_state_dict|app)\.")
_TRAINING_STATE = re.compile(
    r"(app\.)?(\w*optim\w*|\w*scheduler\w*|\w*rng\w*|\w*scaler|data_?loader\w*|train\w*_state"
    r"|(global_|current_)?(step|epoch)\w*|iteration|learning_rate|lr|loss\w*|beta[12]_power)(\.|$)"
)


def is_training_state(name: str) -> bool:
    return _TRAINING_STATE.match(name) is not None


def unwrapped(name: str) -> Iterator[str]:
    """Yield a name with one more leading wrapper removed each time, starting with none.

    Only the caller can tell whether `model.` is a wrapper or a part of the model.
    """
    name = _ANYWHERE.sub("", name)
    yield name
    while wrapper := _LEADING.match(name):
        name = name[wrapper.end() :]
        yield name
