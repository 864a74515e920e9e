"""Reading files that may be missing, huge, malformed or put there by a stranger. Nothing here raises."""

import json
import os
import stat
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from flowcage.project.links import real
from flowcage.seam.limits import MIB


def text_of(file: Path) -> str:
    """The start of a regular file, or nothing."""
    with suppress(OSError, ValueError):
        if stat.S_ISREG(file.stat().st_mode):
            with file.open("rb") as opened:
                return opened.read(MIB).decode(errors="replace")
    return ""


def own_text_of(file: Path) -> str:
    """The same for a file in a repository, where a link could lead to any of the user's files."""
    return text_of(file) if is_own(file) else ""


def is_own(path: Path) -> bool:
    """Whether `path` exists, and no link is on the way to it."""
    return exists(path) and real(path) == path


def exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110  (never raises)


def children(folder: Path) -> list[Path]:
    with suppress(OSError, ValueError):
        return sorted(folder.iterdir())
    return []


def matches(folder: Path, *patterns: str) -> list[Path]:
    with suppress(OSError, ValueError, NotImplementedError, IndexError):
        return [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    return []


def parsed(text: str, *keys: str, is_json: bool = False) -> Any:
    """The value under `keys` in TOML or JSON, or `None`."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        value = json.loads(text) if is_json else tomllib.loads(text)
        for key in keys:
            value = value[key]
        return value
    return None
