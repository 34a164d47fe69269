"""The files that pages are made of, and the hashes by which a page's policy admits only those."""

import base64
import hashlib
from importlib.resources import files


def asset(name: str) -> str:
    return (files("ray_reshard.report") / name).read_text(encoding="utf-8")


def digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
