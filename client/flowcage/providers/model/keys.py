"""Reading API keys from the environment, and keeping them out of everything that leaves the provider."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from flowcage.seam.errors import misconfigured

# Anything shorter is a local server's placeholder, such as "none", and replacing it would garble ordinary text.
_SHORTEST_SECRET = 8
_SECRET_HEADER = re.compile(r"auth(?!or_)|cookie|key|password|secret|token", re.IGNORECASE)


def read_key(variable: str, needed_by: str) -> str:
    # The message leaves the value out: the usual mistake is to pass the key itself.
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", variable):
        raise misconfigured("api_key_env takes the upper-case name of an environment variable, not the key itself")
    key = os.environ.get(variable, "").strip()
    if not key:
        raise misconfigured(f"{needed_by} needs an API key: set the environment variable {variable}")
    return checked_key(key, variable)


def checked_key(key: str, source: str) -> str:
    if not (key := key.strip()):
        raise misconfigured(f"{source} is empty: set it to the key, or leave it out")
    if not (key.isascii() and key.isprintable()):
        raise misconfigured(f"{source} holds a line break or a character that is not ASCII: set it to the key alone")
    return key


def keys_among(headers: Mapping[str, str]) -> list[str]:
    """The last word, so that a token is known without its `Bearer`."""
    return [word for name, value in headers.items() if _SECRET_HEADER.search(name) for word in value.split()[-1:]]


class Redactor:
    def __init__(self, keys: Iterable[str | None]) -> None:
        # Longest first, in case one key contains another.
        self._keys = sorted({key for key in keys if key and len(key) >= _SHORTEST_SECRET}, key=len, reverse=True)

    def text(self, text: str) -> str:
        for key in self._keys:
            text = text.replace(key, "[redacted]")
        return text

    def json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.text(name): self.json(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self.json(item) for item in value]
        return self.text(value) if isinstance(value, str) else value
