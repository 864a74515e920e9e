"""Finding named files in a project's folders, and nowhere else."""

import re
from collections.abc import Sequence
from pathlib import Path

_NAME = re.compile(r"\w[\w. -]{0,127}")


def search_folders(start: Path, *relative: str) -> list[Path]:
    """The `relative` folders that exist under `start`, each of its parents, and home. Nearest first."""
    start = start.resolve()
    bases = dict.fromkeys([start, *start.parents, Path.home()])
    return [base / folder for base in bases for folder in relative if (base / folder).is_dir()]


def is_file_inside(path: Path, folder: Path) -> bool:
    """Links are followed first, so one that leads out of the folder does not count."""
    try:
        return path.resolve().is_relative_to(folder.resolve()) and path.is_file()
    except (OSError, RuntimeError, ValueError):
        return False


def named_files(folders: Sequence[Path], suffixes: Sequence[str]) -> dict[str, Path]:
    """Each name that `folders` offer, with its file. A script's text is only ever a key of this table."""
    found: dict[str, Path] = {}
    for folder in folders:
        for path in sorted(folder.iterdir()):
            if path.suffix in suffixes and _NAME.fullmatch(path.stem) and is_file_inside(path, folder):
                found.setdefault(path.stem, path)
    return found
