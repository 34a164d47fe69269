"""Name patterns with captures: `{n}` is a number, `{word}` and `*` are any text."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import count

_CAPTURE = re.compile(r"(\*|\{[A-Za-z]\w*\})")

Captures = Mapping[str, str]


class NamePattern:
    """Matches whole names, and makes them. The k-th `*` of one pattern fills another's k-th."""

    def __init__(self, text: str) -> None:
        parts, stars = _CAPTURE.split(text), count()
        self._literals = parts[::2]
        self.keys = [f"_{next(stars)}" if part == "*" else part[1:-1] for part in parts[1::2]]
        regex = re.escape(self._literals[0])
        for place, key in enumerate(self.keys):
            text = r"\d{1,9}" if key == "n" else ".*?"
            regex += f"(?P={key})" if key in self.keys[:place] else f"(?P<{key}>{text})"
            regex += re.escape(self._literals[place + 1])
        self._regex = re.compile(regex, re.DOTALL)

    def find(self, names: Iterable[str]) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield the names that match, with their captures."""
        hint = max(self._literals, key=len)
        for name in names:
            if hint in name and (match := self._regex.fullmatch(name)):
                yield name, match.groupdict()

    def fill(self, captures: Captures) -> str:
        name = self._literals[0]
        for key, literal in zip(self.keys, self._literals[1:], strict=True):
            name += captures[key] + literal
        return name


pattern = lru_cache(maxsize=1024)(NamePattern)
