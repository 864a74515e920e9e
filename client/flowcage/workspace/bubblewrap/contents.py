"""What a run's workspace gets from this machine. That is decided once, when its disk is made, and kept on it."""

import os
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath

from anyio.to_thread import run_sync

from flowcage.project.links import outermost, refuse_home
from flowcage.seam.errors import misconfigured
from flowcage.workspace.bubblewrap.dependencies import copy_dependency, copy_files, replace_file
from flowcage.workspace.bubblewrap.namespace import STANDARD_PATH, make_folder, system_paths
from flowcage.workspace.bubblewrap.settings import BubblewrapSettings
from flowcage.workspace.bubblewrap.walking import walk
from flowcage.workspace.layout import CHECKOUT, part_name
from flowcage.workspace.selection import visible_files
from flowcage.workspace.toolchains import Toolchains, find_toolchains

# Folders of a disk.
PARTS, DEPENDENCIES, PACKAGES = Path("parts"), Path("dependencies"), Path("packages")
_CACHE_DEPTH = 2


@dataclass
class Contents:
    """A role names one of a view's own parts. Besides those of `layout.own_paths`, a view has those in `places`."""

    has_overlays: bool
    programs: list[str] = field(default_factory=list)
    """Mounted read-only."""
    places: dict[str, str] = field(default_factory=dict)
    """The path for each further role."""
    caches: list[str] = field(default_factory=list)
    """The roles whose lowest layer is the host's folder at that path."""
    packages: list[str] = field(default_factory=list)
    """The paths of the copies in PACKAGES, which are numbered."""
    files: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    copied: list[str] = field(default_factory=list)
    """The project's dependencies and builds, relative to it."""
    has_builds: bool = False
    checksum: int = 0
    """Of the dependencies."""

    def with_agents(self, agents: Toolchains) -> "Contents":
        shown = [*map(Path, self.programs), *system_paths()]
        programs = [str(path) for path in agents.programs if not any(map(path.is_relative_to, shown))]
        # Last, so that the project's own programs come first.
        env = self.env | {"PATH": ":".join(dict.fromkeys([*self.env["PATH"].split(":"), *agents.search_path]))}
        return replace(self, programs=[*self.programs, *programs], files=agents.files | self.files, env=env)

    def add_place(self, path: Path) -> str:
        role = f"place{len(self.places)}"
        self.places[role] = str(path)
        return role

    def add_copy(self, path: Path, folder: Path) -> Path:
        """Return where on the disk a dependency of the project in `folder` is to be copied."""
        if path.is_relative_to(folder):
            role, inside = "files", path.relative_to(folder)
            self.copied.append(str(inside))
        elif package := next(filter(path.is_relative_to, self.packages), None):
            return PACKAGES / str(self.packages.index(package)) / path.relative_to(package)
        elif path.is_dir():
            role, inside = self.add_place(path), Path()
        else:
            self.packages.append(str(path))
            return PACKAGES / str(len(self.packages) - 1)
        return (DEPENDENCIES / role if self.has_overlays else PARTS / part_name(CHECKOUT, role)) / inside


def check_read_only(settings: BubblewrapSettings) -> None:
    for path in settings.read_only:
        if not path.exists():
            raise misconfigured(f"the workspace's read_only names {path}, which does not exist")
        if path.resolve() == Path("/") or any(Path(place).is_relative_to(path) for place in ("/proc", "/dev", "/tmp")):
            raise misconfigured(f"the workspace's read_only cannot hold {path}; name the folders that are needed")
        refuse_home(path, "read_only")


async def gather_contents(
    settings: BubblewrapSettings, disk: Path, *, has_overlays: bool
) -> tuple[Contents, str | None]:
    """Find what the workspace needs, and copy to `disk` what is not mounted. Also returns a line for the user."""
    folder = settings.folder.resolve()
    found = Toolchains()
    if settings.toolchains and folder.is_dir():
        found = await find_toolchains(folder, os.environ, has_setup=bool(settings.setup))
    contents = Contents(has_overlays, files=found.files, has_builds=bool(found.builds))

    # git must be able to write where the copy has files of its own, so such a folder cannot be mounted read-only.
    asked_for, read_only = [], []
    for path in settings.read_only:
        inside = path.parent.resolve() / path.name
        if not inside.is_relative_to(folder):
            read_only.append(path)
        elif inside != folder and await visible_files(folder, PurePosixPath(inside.relative_to(folder))):
            asked_for.append(inside)
        elif inside != folder:
            read_only.append(inside)

    def unless_mounted(paths: list[Path]) -> list[Path]:
        mounted = [path for path in read_only if not folder.is_relative_to(path.resolve())]
        return [path for path in paths if not any(map(path.is_relative_to, mounted))]

    contents.programs = list(map(str, (*read_only, *found.programs, *(() if has_overlays else found.caches))))
    for path in unless_mounted(found.homes):
        contents.add_place(path)
    for path in unless_mounted(found.caches) if has_overlays else ():
        contents.caches.append(role := contents.add_place(path))
        await run_sync(_copy_top_folders, path, disk / DEPENDENCIES / role)
    for number, path in enumerate(unless_mounted(found.packages)):
        contents.packages.append(str(path))
        await run_sync(copy_files, path, disk / PACKAGES / str(number), await visible_files(path, PurePosixPath()))
    project_files = [folder / path for path in await visible_files(folder, PurePosixPath())] if found.builds else []
    for path in outermost(unless_mounted([*found.dependencies, *found.builds, *asked_for])):
        layer = contents.add_copy(path, folder)
        options = {"is_build": path in found.builds, "may_link": has_overlays, "is_asked_for": path in asked_for}
        checksum = await run_sync(partial(copy_dependency, path, disk / layer, project_files, **options))
        contents.checksum += 0 if options["is_build"] else checksum
        # A mount point there would keep a command from deleting the dependency.
        for file in [file for file in map(Path, contents.files) if file.is_relative_to(path)]:
            replace_file(disk / layer / file.relative_to(path), contents.files.pop(str(file)))

    shown = [*system_paths(), *read_only]
    shown += [path.parent for path in read_only if path.is_file()]
    search_path = [str(path / "bin") for path in settings.read_only if (path / "bin").is_dir()] + found.search_path
    search_path += [entry for entry in os.get_exec_path() if any(map(Path(entry).is_relative_to, shown))]
    contents.env = found.env | {"PATH": ":".join(dict.fromkeys([*search_path, *STANDARD_PATH]))}
    return contents, found.describe()


def _copy_top_folders(cache: Path, layer: Path) -> None:
    """A folder has the owner that it has in the highest layer. With these the workspace can add to root's cache too."""
    make_folder(layer)
    for path, _ in walk(cache, lambda path: path.count("/") >= _CACHE_DEPTH):
        if (cache / path).is_dir() and not (cache / path).is_symlink():
            make_folder(layer / path)
