"""The list of what is shown, and the checks that every path of this machine passes to get on it."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from flowcage.project.links import real
from flowcage.workspace.git import some
from flowcage.workspace.toolchains.credentials import has_secret_url, without_secret_urls
from flowcage.workspace.toolchains.files import exists, text_of

SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
"""What every workspace shows."""
_MOST_NAMED = 6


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
    names: list[str] = field(default_factory=list)
    """What the user would call the things above."""
    withheld: list[str] = field(default_factory=list)
    """The names of dependencies and builds that are not shown, because they hold a credential."""

    def describe(self) -> str | None:
        """One line for the user, or `None` if nothing is shown."""
        shown = f"the workspace shows {some(self.names, _MOST_NAMED)}" if self.names else ""
        hidden = f"a credential keeps {some(self.withheld)} out of the workspace, unless `read_only` names it"
        return "; ".join(filter(None, (shown, hidden if self.withheld else ""))) or None


def is_system(path: Path) -> bool:
    return f"{path}/".startswith(tuple(f"{folder}/" for folder in SYSTEM))


def home_of(environ: Mapping[str, str]) -> Path:
    return Path(environ["HOME"]) if environ.get("HOME", "").startswith("/") else Path.home()


class Host:
    """The user's machine, as seen from the project in `folder`, whose repository starts at `top`."""

    def __init__(self, folder: Path, top: Path, environ: Mapping[str, str]) -> None:
        self.folder = folder
        self.top = top
        self.environ = environ
        self.home = home_of(environ)
        self.shown = Toolchains()
        self.installations: set[Path] = set()
        self._real_home = real(self.home)

    def place(self, variable: str, default: str | Path) -> Path:
        """The folder that a variable names, or else `default`, which may be relative to the home folder."""
        value = self.environ.get(variable, "")
        return Path(os.path.normpath(value)) if value.startswith("/") else self.home / default

    @property
    def data(self) -> Path:
        return self.place("XDG_DATA_HOME", ".local/share")

    def is_shared(self, folder: Path) -> bool:
        """Whether a folder holds the user's own things, whatever has been installed among them."""
        folder = real(folder)
        general = (self.home / ".local", self.data, self.home / ".config", self.home / ".cache", Path("/opt"))
        return self._real_home.is_relative_to(folder) or folder in map(real, general)

    def is_outside(self, path: Path) -> bool:
        """Whether the repository has no say in where `path` leads."""
        return not any(real(step).is_relative_to(self.top) for step in (path, *path.parents))

    def add(self, paths: list[Path], path: Path) -> bool:
        """Put `path` on one of the lists in `shown`, if it exists and is fit to show."""
        if not exists(path) or self.is_shared(path) or not self.is_outside(path):
            return False
        if path not in paths:
            paths.append(path)
        return True

    def name(self, path: Path) -> None:
        # pipx and uv keep each tool in an environment of its own.
        name = path.name if path.parts[-3:-1] in (("pipx", "venvs"), ("uv", "tools")) else self.short(path)
        if name not in self.shown.names:
            self.shown.names.append(name)

    def short(self, path: Path) -> str:
        if path.is_relative_to(self.top):
            return os.path.relpath(path, self.folder)
        return f"~/{path.relative_to(self.home)}" if path.is_relative_to(self.home) else str(path)

    def remove_secret_urls(self, files: Iterable[Path]) -> None:
        for file in files:
            if has_secret_url(text := text_of(file)):
                self.shown.files[str(file)] = without_secret_urls(text)
