"""Reading API keys from the environment, and keeping them out of replies, errors and the store."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from flowcage.seam.errors import misconfigured

REDACTED = "[redacted]"
NAMED_KEY = re.compile(r"\{\{flowcage:env:(\w+)\}\}")
# Replacing anything shorter would garble ordinary text.
_SHORTEST_SECRET = 8
# What a local server or a test database takes in place of a secret, such as "lm-studio" or "postgres", and a setting
# that only has a secret's name, such as CACHE_KEY=requirements.txt.
_PLACEHOLDER = re.compile(r"[A-Za-z][a-z_-]{0,10}|sk-no-key-required|[a-z_./-]+\.[a-z]{2,4}")
_SECRET_NAME = re.compile(
    r"auth(?!or_)|cookie|key(?!board|chain|map|ring)|passw(or)?d|passphrase|secret|token(?!iz|s)|"
    r"credential|_(pass|pwd|pat)$",
    re.IGNORECASE,
)
# These say where or what a secret is, as SSH_AUTH_SOCK does.
_ABOUT_A_SECRET = re.compile(
    r"[_-](count|dir|endpoint|env|file|host|limit|method|mode|name|path|provider|sock|type|ur[il])$|"
    r"^(XAUTHORITY|FLOWCAGE_CALL_KEY|GIT_CONFIG_KEY_\d+)$",
    re.IGNORECASE,
)
_PASSWORD_IN_A_URL = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")


def read_key(variable: str, needed_by: str) -> str:
    # The message leaves the value out: the usual mistake is to pass the key itself.
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", variable):
        raise misconfigured("api_key_env takes the upper-case name of an environment variable, not the key itself")
    key = os.environ.get(variable, "").strip()
    if not key:
        raise misconfigured(f"{needed_by} needs an API key: set the environment variable {variable}")
    return checked_key(key, variable)


def checked_key(key: str, source: str) -> str:
    key = key.strip()
    if not key:
        raise misconfigured(f"{source} is empty: set it to the key, or leave it out")
    if not (key.isascii() and key.isprintable()):
        raise misconfigured(f"{source} holds a line break or a character that is not ASCII: set it to the key alone")
    return key


def keys_among(named: Mapping[str, str]) -> list[str]:
    """The secrets in headers or in environment variables, judged by their names."""
    keys = []
    for name, value in named.items():
        keys += _PASSWORD_IN_A_URL.findall(value)
        if _SECRET_NAME.search(name) and not _ABOUT_A_SECRET.search(name):
            # A token is also known without its `Bearer`, and a private key by each of its lines.
            lines = [line for line in value.strip().splitlines() if line.strip() and not line.startswith("-----")]
            keys += [value.strip(), *(line.split()[-1] for line in lines)]
    return keys


def naming_keys(command: str) -> str:
    """`command`, with each key from the environment replaced by the name of its variable."""
    for name, value in sorted(os.environ.items(), key=lambda variable: -len(variable[1])):
        if name.isidentifier() and Redactor(keys_among({name: value})).text(value) != value:
            command = command.replace(value, f"{{{{flowcage:env:{name}}}}}")
    return command


class Redactor:
    def __init__(self, keys: Iterable[str | None]) -> None:
        # Longest first, in case one key contains another.
        self._keys = sorted({key for key in keys if key and len(key) >= _SHORTEST_SECRET}, key=len, reverse=True)
        self.real_keys = [key for key in self._keys if not _PLACEHOLDER.fullmatch(key)]
        self.has_redacted = False
        """Whether it has taken a key out of some content."""

    @classmethod
    def for_environment(cls, added: Mapping[str, str]) -> "Redactor":
        """For a program that may know the host's variables, and is given `added`."""
        new = {name: value for name, value in added.items() if os.environ.get(name) != value}
        return cls([*keys_among(os.environ), *keys_among(new)])

    @property
    def has_keys(self) -> bool:
        return bool(self.real_keys)

    def adding(self, keys: Iterable[str]) -> "Redactor":
        return Redactor([*self._keys, *keys])

    def text(self, text: str) -> str:
        """Redacts a reply or a file's content. A placeholder key stays, since there it is more likely a plain word."""
        redacted = _without(self.real_keys, text)
        self.has_redacted |= redacted != text
        return redacted

    def reply(self, text: str, warn: Callable[[str], object]) -> str:
        redacted = self.text(text)
        if redacted != text:
            warn(f"a reply held the value of a key from the environment, and has {REDACTED} in its place")
        return redacted

    def error(self, text: str) -> str:
        """Redacts an error's text. Nothing is built on that, so a placeholder goes too, in case it is a password."""
        return _without(self._keys, text)

    def json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.text(name): self.json(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self.json(item) for item in value]
        return self.text(value) if isinstance(value, str) else value


def _without(keys: list[str], text: str) -> str:
    for key in keys:
        text = text.replace(key, REDACTED)
    return text
