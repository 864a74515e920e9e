"""Finding named files in a project's folders, and nowhere else."""

import functools
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from flowcage.project.links import is_home, leads_out, real
from flowcage.seam.errors import misconfigured
from flowcage.seam.text import one_line

NAME = re.compile(r"\w[\w. -]{0,127}")
_MOST_ENTRIES = 20_000


@dataclass(frozen=True)
class Folder:
    path: Path
    """A folder, or a single file that a plugin's manifest names."""
    is_users: bool = False
    """Whether it is in the home folder, where links are the user's own and may lead anywhere."""
    plugin: str | None = None
    plugin_root: Path | None = None

    def qualified(self, *names: str) -> str:
        return ":".join(filter(None, (self.plugin, *names)))

    def holds(self, file: Path) -> bool:
        try:
            if self.is_users and file.is_relative_to(self.path):
                return file.is_file()
            return file.resolve().is_relative_to(self.path.resolve()) and file.is_file()
        except (OSError, RuntimeError, ValueError):
            return False

    def files(self, suffixes: Sequence[str], *, deep: bool = False) -> Iterator[Path]:
        """The files with one of `suffixes`, sorted by name, with a folder's own files before those below it."""
        if self.path.suffix in suffixes and self.holds(self.path):
            yield self.path
        seen: set[Path] = set()
        entries = 0
        for parent, folders, names in os.walk(self.path, followlinks=self.is_users):
            entries += len(folders) + len(names)
            if entries > _MOST_ENTRIES:
                raise misconfigured(f"{self.path} holds over {_MOST_ENTRIES:,} files; move the others out of it")
            seen.add(real(Path(parent)))
            folders[:] = sorted(name for name in folders if deep and real(Path(parent, name)) not in seen)
            for file in (Path(parent, name) for name in sorted(names) if name.endswith(tuple(suffixes))):
                if self.holds(file) if os.path.islink(file) else os.path.isfile(file):  # noqa: PTH113, PTH114
                    yield file


def claude_home() -> Path:
    return Path(os.path.expanduser(os.environ.get("CLAUDE_CONFIG_DIR") or real(Path.home()) / ".claude")).absolute()


def search_folders(start: Path, *relative: str, confined: bool = False) -> list[Folder]:
    """The `relative` folders that exist under `start`, each of its parents, and home. Nearest first.

    A `confined` search is a tenant's, and looks under `start` alone.
    """
    start = real(start)
    found = []
    for base in [start] if confined else dict.fromkeys([start, *start.parents, real(Path.home())]):
        is_users = is_home(base) and not confined
        for folder in map(Path, relative):
            moved = is_users and folder.is_relative_to(".claude")
            path = claude_home() / folder.relative_to(".claude") if moved else base / folder
            # Path.is_dir raises for a folder that we may not enter.
            if os.path.isdir(path) and stays_inside(path, base, confined=confined):  # noqa: PTH112
                found.append(Folder(path, is_users))
    return found


def stays_inside(path: Path, base: Path, *, confined: bool = False) -> bool:
    """Whether `path` stays inside the project at `base` once links are followed.

    If it does not, a warning is logged for the user. The script is not told, or it could probe for files.
    """
    # A tenant is held to its own folder, since several tenants' projects may lie in one repository.
    leaves = not real(path).is_relative_to(real(base)) if confined else leads_out(path, base)
    if leaves:
        _warn_once_of_link(path)
    return not leaves


@functools.lru_cache(maxsize=256)
def _warn_once_of_link(path: Path) -> None:
    logging.getLogger("flowcage").warning(
        "%s is not read: it leads out of the project. Only links in your home folder may lead anywhere",
        one_line(str(path), 1000),
    )
