"""Which of a repository's ignored files are dependencies or builds, and which other packages these lead to.

Only what git lists as untracked is looked at. So a marker such as pyvenv.cfg counts if a tool on this machine wrote it,
and not if it came with a clone.
"""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from flowcage.project.links import real
from flowcage.workspace.toolchains.credentials import has_secret_url, holds_credential, sets_own_variables
from flowcage.workspace.toolchains.files import children, exists, is_own, matches, own_text_of, parsed, text_of
from flowcage.workspace.toolchains.host import Host
from flowcage.workspace.toolchains.installations import activate_script, parts_of, site_packages

_GENERATED = re.compile(
    r"(_version|__version__|version)\.py|.+\.so|\.pnp\.(cjs|loader\.mjs|data\.json)|install-state\.gz"
)
_LOCKS = ("Cargo.lock", "uv.lock", "poetry.lock", "go.work", "go.work.sum")
_PLACEHOLDERS = (".gitkeep", ".gitignore", ".keep")
_NOT_SEARCHED = ("__pycache__", ".tox", ".nox", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".hypothesis")
_DEPTH = 2
_MOST_SEARCHED = 30


def kind_of(folder: Path) -> str | None:
    def has(name: str) -> bool:
        return exists(folder / name) and is_own(folder / name)

    if folder.name == "node_modules" or (folder.parent.name == ".yarn" and folder.name in ("cache", "unplugged")):
        return "packages"
    if (folder.suffix == ".egg-info" and has("PKG-INFO")) or (folder.name == "vendor" and has("modules.txt")):
        return "packages"
    if (has("pyvenv.cfg") or has("conda-meta/history")) and has("bin"):
        return "environment"
    if has(".rustc_info.json") or (folder.name == "target" and has("CACHEDIR.TAG")):
        return "cargo"
    if has("meson-private/coredata.dat"):
        return "build"
    # CMake refuses a folder that was made elsewhere, too.
    is_cmake = has("CMakeCache.txt") and f"CACHEFILE_DIR:INTERNAL={folder}\n" in text_of(folder / "CMakeCache.txt")
    return "build" if is_cmake else None


class IgnoredFiles:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._taken: set[Path] = set()
        self.environments: list[Path] = []
        self.node_modules: list[Path] = []

    def above(self) -> list[Path]:
        """What looks like a dependency or a build in the folders between the project and its repository's top."""
        host = self._host
        parents = [folder for folder in host.folder.parents if folder.is_relative_to(host.top)]
        entries = [path for parent in parents for path in children(parent) if not host.folder.is_relative_to(path)]
        return [path for path in entries if path.name in _LOCKS or (path.is_dir() and kind_of(path))]

    def take(self, listed: list[str]) -> None:
        """Take what belongs in the workspace from git's list of ignored paths, in which a folder ends in a slash."""
        top = self._host.top
        for entry in sorted(listed):
            *_, above, name = f"/{entry.removesuffix('/')}".split("/")
            if entry.endswith("/") and name not in _NOT_SEARCHED:
                self._take_folder(top / entry, _DEPTH)
            elif name in _LOCKS or _GENERATED.fullmatch(name):
                self._take_file(top / entry)
            elif above and name in ("CMakeCache.txt", "build.ninja"):
                self._take_kept_folder((top / entry).parent, {top / each for each in listed})
        self._take_own_rules({top / entry for entry in listed if entry.endswith("/")})

    def _take_own_rules(self, ignored: set[Path]) -> None:
        """A folder may be ignored only by a .gitignore inside it. Without that, its parts would count as new files."""
        shown = self._host.shown
        above = {folder for path in (*shown.dependencies, *shown.builds) for folder in path.parents}
        rules = (folder / ".gitignore" for folder in above if not ignored.isdisjoint((folder, *folder.parents)))
        shown.dependencies += sorted(file for file in rules if is_own(file) and file not in shown.dependencies)

    def _is_new(self, path: Path) -> bool:
        return path not in self._taken and self._taken.isdisjoint(path.parents) and is_own(path)

    def _take_file(self, file: Path) -> None:
        if self._is_new(file) and file.is_file():
            self._taken.add(file)
            text = "" if file.suffix in (".so", ".gz") else text_of(file)
            if has_secret_url(text) or (file.suffix == ".py" and holds_credential(text)):
                self._host.shown.withheld.append(self._host.short(file))
            else:
                self._host.shown.dependencies.append(file)

    def _take_kept_folder(self, folder: Path, ignored: set[Path]) -> None:
        """Take a build folder that git keeps by a placeholder, and so lists file by file."""
        entries = [path for path in children(folder) if path.name not in _PLACEHOLDERS]
        if self._is_new(folder) and ignored.issuperset(entries) and kind_of(folder) == "build":
            self._take_build(folder, [path for path in entries if path.is_dir() or path.suffix in (".txt", ".ninja")])

    def _take_folder(self, folder: Path, depth: int) -> None:
        # A clone in an ignored folder has brought its own markers.
        if not self._is_new(folder) or os.path.lexists(folder / ".git"):
            return
        shown = self._host.shown
        match kind_of(folder):
            case "packages":
                shown.dependencies.append(folder)
                self.node_modules += [folder] if folder.name == "node_modules" else []
            case "environment":
                shown.dependencies += filter(is_own, parts_of(folder))
                self.environments.append(folder)
                if is_own(activate := folder / "bin/activate") and sets_own_variables(activate):
                    shown.files[str(activate)] = activate_script(folder)
            case "cargo":
                profiles = [path.parent for path in matches(folder, "*/.fingerprint", "*/*/.fingerprint")]
                shown.builds += filter(is_own, (*profiles, folder / ".rustc_info.json", folder / "CACHEDIR.TAG"))
            case "build":
                self._take_build(folder, [folder])
                return
            case _:
                inner = [path for path in children(folder)[:_MOST_SEARCHED] if path.is_dir()] if depth else []
                for path in inner:
                    self._take_folder(path, depth - 1)
                return
        self._taken.add(folder)
        if folder.suffix != ".egg-info" and (folder.name != "node_modules" or len(self.node_modules) == 1):
            self._host.name(folder)

    def _take_build(self, folder: Path, parts: list[Path]) -> None:
        self._taken.add(folder)
        # An option given to the build is repeated in many of its files.
        options = text_of(folder / "CMakeCache.txt") + text_of(folder / "meson-private/cmd_line.txt")
        if any(holds_credential(line) for line in options.splitlines() if not line.startswith(("//", "#"))):
            self._host.shown.withheld.append(self._host.short(folder))
        else:
            self._host.shown.builds += filter(is_own, parts)
            self._host.name(folder)


def editable_sources(environment: Path) -> list[Path]:
    """The folders that the editable installs of an environment name."""
    found = []
    for packages in site_packages(environment):
        for file in matches(packages, "*.pth", "*.egg-link"):
            found += [line.strip() for line in text_of(file).splitlines() if line.startswith("/")]
        for file in matches(packages, "*.dist-info/direct_url.json"):
            if parsed(text := text_of(file), "dir_info", "editable", is_json=True):
                found.append(unquote(str(parsed(text, "url", is_json=True)).removeprefix("file://")))
    return [real(Path(path)) for path in found if path.startswith("/") and "\0" not in path]


def linked_packages(node_modules: Path) -> list[Path]:
    entries = children(node_modules)
    entries += [path for scope in entries if scope.name.startswith("@") for path in children(scope)]
    links = [path for path in entries if path.is_symlink() and "node_modules" not in path.readlink().parts]
    return [real(path) for path in links]


def cargo_workspace(host: Host) -> tuple[list[Path], list[Path]]:
    """The files and the member folders of a Cargo workspace above the project. Cargo does not start without them."""
    for root in host.folder.parents if exists(host.folder / "Cargo.toml") else ():
        if not root.is_relative_to(host.top):
            break
        if isinstance(table := parsed(own_text_of(root / "Cargo.toml"), "workspace"), dict):
            members = table["members"] if isinstance(table.get("members"), list) else []
            patterns = [each for each in members if isinstance(each, str) and re.fullmatch(r"\w[\w/*-]*", each)]
            folders = [root / "src", *(path for each in patterns if "**" not in each for path in matches(root, each))]
            return [root / "Cargo.toml", root / "Cargo.lock"], folders
    return [], []
