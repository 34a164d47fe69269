"""Which entry of a checkpoint a key of a live training state means.

Scripts nest the same `get_state_dict` in many ways: the weights bare or under `model`, the
optimizer under `optim` or `optimizer`, and its groups numbered or flattened.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from ray_reshard.core.checkpoint import Checkpoint
from ray_reshard.core.errors import LayoutError
from ray_reshard.core.wrappers import unwrapped

log = logging.getLogger(__name__)

_OPTIMIZER = re.compile(r"opt(?:im(?:izers?)?)?(?:_state(?:_dict)?)?\.((?:state|param_groups)\..+)")
_GROUPS = "optimizer.param_groups."
_MEMBERS = re.compile(r"optimizer\.param_groups\.(\d+)\.params")


class LiveKeys:
    """With `exact`, a key means only the entry of that name."""

    def __init__(self, checkpoint: Checkpoint, *, exact: bool) -> None:
        self._checkpoint, self._exact = checkpoint, exact
        self._names = {*checkpoint.tensors, *checkpoint.values, *checkpoint.opaque}
        self._group_of = {
            member: match[1]
            for match in filter(None, map(_MEMBERS.fullmatch, () if exact else checkpoint.values))
            if type(members := checkpoint.values[match.string]) is list
            for member in map(str, members)
        }

    @property
    def advice(self) -> str:
        """What to try if a key is missing."""
        if self._exact:
            return 'For the names of a live Hugging Face model, pass names="state_dict".'
        return self._checkpoint.training.advice or "Check that the model is this checkpoint's."

    def find(self, key: str) -> str | None:
        if key in self._names or self._exact:
            return key if key in self._names else None
        for name in unwrapped(key):
            if inner := _OPTIMIZER.fullmatch(name):
                name = self._in_its_group(f"optimizer.{inner[1]}")
            if name in self._names:
                return name
        return None

    def __getitem__(self, key: str) -> str:
        if (name := self.find(key)) is None:
            raise KeyError(key)
        return name

    def _in_its_group(self, name: str) -> str:
        """A flattened state has each setting once for every parameter."""
        member, _, setting = name.removeprefix(_GROUPS).rpartition(".")
        return f"{_GROUPS}{self._group_of[member]}.{setting}" if member in self._group_of else name

    def require_distinct(self, keys: Iterable[str]) -> None:
        """Refuse a state in which the nesting leaves open which of two tensors is meant."""
        first_keys: dict[str, str] = {}
        for key in keys:
            name = self[key]
            is_tensor = name in self._checkpoint.tensors and name not in self._checkpoint.opaque
            if is_tensor and (first := first_keys.setdefault(name, key)) != key:
                raise LayoutError(
                    f"The keys {first!r} and {key!r} would both be loaded from tensor {name!r} of "
                    f"{self._checkpoint.url}. Load one model at a time, or pass `rename`."
                )

    def warn_of_other_groups(self, state: Mapping[str, Any]) -> None:
        """torch gives a whole live group the settings of one saved group, and says nothing."""
        live = {
            match[1]: members
            for key, members in (state.items() if self._group_of else ())
            if type(members) is list and (match := _MEMBERS.fullmatch(self.find(key) or ""))
        }
        settings: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for name, value in self._checkpoint.values.items() if live else ():
            group, _, setting = name.removeprefix(_GROUPS).partition(".")
            if name.startswith(_GROUPS) and setting not in ("params", "param_names"):
                settings[group][setting] = value
        for members in live.values():
            saved = {self._group_of[name] for name in members if name in self._group_of}
            loaded = [settings[group] for group in saved if group in live]
            if any(not loaded or settings[group] != loaded[0] for group in saved):
                log.warning(
                    "The live optimizer's groups are not those of %s, so some parameters get "
                    "other settings than they had. %s",
                    *(self._checkpoint.url, self.advice),
                )
                return
