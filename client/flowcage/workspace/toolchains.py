"""What a bubblewrap workspace shows of this machine, so that a project's tests run as in the user's terminal."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Toolchains:
    """Each path is absolute, and appears in the workspace at that same path."""

    programs: list[Path] = field(default_factory=list)
    """Folders and files that are mounted read-only."""
    homes: list[Path] = field(default_factory=list)
    """Folders that a tool writes to. Each is new and empty, but for the other paths here that lie inside it."""
    caches: list[Path] = field(default_factory=list)
    """Folders of downloaded packages. They are mounted, and what the run adds to one stays in the workspace."""
    dependencies: list[Path] = field(default_factory=list)
    """Ignored folders and files of the project's repository, of which each run gets a copy that it may change."""
    builds: list[Path] = field(default_factory=list)
    """The same, for folders that a build tool rewrites, and compares with the times of the sources."""
    packages: list[Path] = field(default_factory=list)
    """Other folders of a monorepo that the dependencies lead to. Their visible files are copied, read-only."""
    files: dict[str, str] = field(default_factory=dict)
    """Settings files with their credentials taken out: the text, by its path."""
    search_path: list[str] = field(default_factory=list)
    """What leads `PATH`."""
    env: dict[str, str] = field(default_factory=dict)

    def describe(self) -> str | None:
        """One line for the user, or `None` if nothing is shown."""
        return None


async def find_toolchains(folder: Path, environ: Mapping[str, str]) -> Toolchains:
    return Toolchains()


def is_left_out(folder: Path, path: str) -> bool:
    """Whether a file in a folder of `dependencies` or `builds` may hold a credential. `path` is relative to it."""
    return False
