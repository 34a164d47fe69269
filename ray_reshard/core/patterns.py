"""The one language of patterns on whole tensor names.

`*` and `{word}` are any text, dots included, and `{n}` is a number. `?` is one character, and
`[kv]` one of those.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import translate
from functools import lru_cache
from itertools import count
from time import thread_time
from typing import TYPE_CHECKING

from ray_reshard.core.errors import UnsupportedError

if TYPE_CHECKING:
    import regex

NUMBER = "{n}"
_MOST_SPELT_OUT = 1_000_000
_CAPTURE = re.compile(r"(\*|\{[A-Za-z]\w*\})")

Captures = Mapping[str, str]


class Pattern:
    """Captures parts of names, and makes names. The k-th `*` of one fills another's k-th."""

    def __init__(self, text: str) -> None:
        parts, stars = _CAPTURE.split(text), count()
        self._between = parts[::2]
        self.keys = [f"_{next(stars)}" if part == "*" else part[1:-1] for part in parts[1::2]]
        regex = _fixed(self._between[0])
        for place, key in enumerate(self.keys):
            text = r"\d{1,9}" if key == "n" else ".*?"
            regex += f"(?P={key})" if key in self.keys[:place] else f"(?P<{key}>{text})"
            regex += _fixed(self._between[place + 1])
        self.fullmatch = re.compile(regex, re.DOTALL).fullmatch
        self._hint = max((re.split(r"[?[]", part)[0] for part in self._between), key=len)

    def find(self, names: Iterable[str]) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield the names that match, with their captures."""
        for name in names:
            if self._hint in name and (match := self.fullmatch(name)):
                yield name, match.groupdict()

    def fill(self, captures: Captures) -> str:
        name = self._between[0]
        for key, text in zip(self.keys, self._between[1:], strict=True):
            name += captures[key] + text
        return name


pattern = lru_cache(maxsize=1024)(Pattern)


def _fixed(text: str) -> str:
    """Brackets also match themselves, as in `layers[0]`."""
    if "?" not in text and "[" not in text:
        return re.escape(text)
    return f"(?:{re.escape(text)}|{translate(text)[:-2]})"


class FirstMatch:
    """Finds the first of many patterns that matches a name, in one pass and with no captures."""

    def __init__(self, patterns: Sequence[str]) -> None:
        globs = (_CAPTURE.sub(lambda m: NUMBER if m[0] == NUMBER else "*", p) for p in patterns)
        self._regexes = [translate(glob).replace(re.escape(NUMBER), r"\d+") for glob in globs]
        choices = (f"(?P<glob{place}>{regex})" for place, regex in enumerate(self._regexes))
        self._pattern = re.compile("|".join(choices) or "(?!)")

    def __call__(self, name: str) -> int | None:
        match = self._pattern.match(name)
        return int(match.lastgroup.removeprefix("glob")) if match and match.lastgroup else None

    def matches(self, place: int, name: str) -> bool:
        return re.match(self._regexes[place], name) is not None


class _MatchingTime:
    """The seconds left for a checkpoint's regular expressions. Each name tried adds a little."""

    most, each = 2.0, 1e-4
    left = most


def matches_untrusted(expression: str, name: str) -> bool:
    """Return whether a regular expression from a checkpoint matches the start of a name.

    It raises a ValueError if it is none, and refuses one that would backtrack for ever.
    """
    compiled, time, began = _compiled(expression), _MatchingTime, thread_time()
    try:
        found = compiled.match(name, timeout=time.most)
        time.left = min(time.most, time.left + time.each - (thread_time() - began))
        if time.left > 0:
            return found is not None
    except (TimeoutError, MemoryError):
        pass
    time.left = time.most
    raise _too_slow(expression)


@lru_cache(maxsize=1 << 16)
def _compiled(expression: str) -> "regex.Pattern[str]":
    import regex  # Unlike `re`, it can give up.

    counts = re.findall(r"\{(\d{1,30})", expression)  # It spells counted repeats out.
    if len(expression) * math.prod(max(1, int(n)) for n in counts) > _MOST_SPELT_OUT:
        raise _too_slow(expression)
    try:
        return regex.compile(expression)
    except (regex.error, RecursionError) as error:
        raise ValueError(str(error)) from None


def _too_slow(expression: str) -> UnsupportedError:
    return UnsupportedError(
        f"The pattern {expression[:200]!r} in the config of a source or an adapter takes too long "
        "to match. Write it without repeats inside repeats, or list the modules by name."
    )
