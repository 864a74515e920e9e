"""Checks of a constructor's arguments, which raise `CONFIG_INVALID`."""

import os
from pathlib import Path

from flowcage.seam.errors import misconfigured


def checked_count(setting: str, value: int) -> int:
    if type(value) is not int or value < 1:
        raise misconfigured(f"{setting} must be a positive whole number, not {value!r}")
    return value


def existing_folder(cwd: str | os.PathLike[str] | None) -> Path:
    folder = Path(os.path.expanduser(cwd or ".")).resolve()
    if not folder.is_dir():
        raise misconfigured(f"cwd must be an existing folder, and {folder} is not")
    return folder
