"""Finding everything that one project needs."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import anyio

from flowcage.project.links import outermost, real, repository_of
from flowcage.seam.temporary import temporary_folder
from flowcage.workspace.git import Git, split_paths
from flowcage.workspace.selection import git_for_plain_folder, repository_prefix
from flowcage.workspace.toolchains import languages
from flowcage.workspace.toolchains.credentials import holds_credential
from flowcage.workspace.toolchains.files import children, exists, is_own
from flowcage.workspace.toolchains.host import Host, Toolchains, is_system
from flowcage.workspace.toolchains.ignored import (
    IgnoredFiles,
    cargo_workspace,
    editable_sources,
    kind_of,
    linked_packages,
)
from flowcage.workspace.toolchains.installations import show_installation, show_python_of
from flowcage.workspace.toolchains.search_path import show_search_path

# A build that finds other values than it was made with starts again, or fails.
_VARIABLES = (
    *("CC", "CXX", "FC", "AR", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "CPATH", "LIBRARY_PATH", "LD_LIBRARY_PATH"),
    *("PKG_CONFIG_PATH", "CMAKE_PREFIX_PATH", "CMAKE_GENERATOR", "CONDA_BUILD_SYSROOT", "PYTHONPATH", "NODE_PATH"),
    *("RUSTFLAGS", "RUSTDOCFLAGS", "RUSTUP_TOOLCHAIN", "CARGO_INCREMENTAL"),
)
_MOST_ROUNDS = 4


async def find_toolchains(folder: Path, environ: Mapping[str, str], *, has_setup: bool = False) -> Toolchains:
    """Raises `GitFailed`, and `WorkflowError` if there is no git.

    A `setup` command may install Python packages into $HOME. So with `has_setup`, nothing is shown that would hide
    those and is not the project's: neither flowcage's own environment, nor the user's site-packages.
    """
    folder = real(folder)
    if has_setup:
        environ = await anyio.to_thread.run_sync(_without_own_environment, folder, environ)
    if await repository_prefix(folder) is not None:
        top = repository_of(folder) or folder
        return await _find(Host(folder, top, environ), Git(top), has_setup)
    with temporary_folder() as scratch:
        git = await git_for_plain_folder(folder, scratch / "git")
        return await _find(Host(folder, folder, environ), git, has_setup)


def _without_own_environment(folder: Path, environ: Mapping[str, str]) -> Mapping[str, str]:
    own = real(Path(sys.prefix))
    if sys.prefix == sys.base_prefix or own.is_relative_to(repository_of(folder) or folder) or _has(own, folder):
        return environ
    entries = [entry for entry in environ.get("PATH", "").split(os.pathsep) if real(Path(entry)) != own / "bin"]
    kept = {name: value for name, value in environ.items() if name != "VIRTUAL_ENV" or real(Path(value)) != own}
    return kept | {"PATH": os.pathsep.join(entries)}


def _has(environment: Path, project: Path) -> bool:
    return any(source.is_relative_to(project) for source in editable_sources(environment))


async def _find(host: Host, git: Git, has_setup: bool) -> Toolchains:
    ignored = IgnoredFiles(host)
    listed, manifests = await _list_ignored(git, [host.folder, *ignored.above()]), await _manifests(git, host.folder)

    def show() -> list[Path]:
        ignored.take(listed)
        environments = _show_machine(host, ignored.environments, manifests)
        if not has_setup and "VIRTUAL_ENV" not in host.shown.env:
            languages.show_user_site(host, manifests)
        return environments

    environments = await anyio.to_thread.run_sync(show)
    if host.folder != host.top:
        await _add_packages(host, git, ignored, environments)
    shown = host.shown
    shown.search_path = list(dict.fromkeys(shown.search_path))
    shown.programs, shown.packages = outermost(shown.programs), outermost(shown.packages)
    return shown


async def _list(git: Git, options: str, paths: list[Path]) -> list[str]:
    names = (f":(literal){path.relative_to(git.folder)}" for path in paths)
    return split_paths(await git("ls-files", "-z", *options.split(), "--", *names)) if paths else []


async def _list_ignored(git: Git, paths: list[Path]) -> list[str]:
    return await _list(git, "--others --ignored --exclude-standard --directory", paths)


async def _manifests(git: Git, folder: Path) -> set[str]:
    """The names of the project's files that match `MANIFESTS`."""
    patterns = (f":(glob){name}" for name in languages.MANIFESTS)
    listing = await replace(git, folder=folder)("ls-files", "-zco", "--exclude-standard", "--", *patterns)
    return {path.rpartition("/")[2] for path in split_paths(listing)}


def _show_machine(host: Host, ignored: list[Path], manifests: set[str]) -> list[Path]:
    """Show what lies outside the repository. Returns the Python environments that the project may be installed in."""
    # One that is not ignored comes with the project's files.
    visible = [path for path in children(host.folder) if is_own(path) and kind_of(path) == "environment"]
    own = list(dict.fromkeys((*ignored, *visible)))
    for environment in own:
        show_python_of(host, environment)
    active = [host.place(name, "") for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if host.environ.get(name)]
    kept = languages.environments_kept_for(host)[:1]
    outside = [path for path in (*active, *kept) if show_installation(host, path)]
    _activate(host, own, outside, active)
    show_search_path(host)
    languages.show_named_installations(host)
    for show in (languages.show_rust, languages.show_go, languages.show_java, languages.show_node):
        show(host, manifests)
    _pass_variables(host)
    return [*own, *outside, *(Path(entry).parent for entry in host.shown.search_path)]


def _pass_variables(host: Host) -> None:
    def is_read_only(entry: str) -> bool:
        path = Path(os.path.normpath(entry))
        is_shown = is_system(path) or any(map(path.is_relative_to, host.shown.programs))
        return is_shown and not path.is_relative_to(host.top)

    values = {name: host.environ.get(name, "") for name in _VARIABLES}
    # The program that keeps a view's limits gets this variable too, and must load nothing that a command has written.
    values["LD_LIBRARY_PATH"] = os.pathsep.join(filter(is_read_only, values["LD_LIBRARY_PATH"].split(os.pathsep)))
    host.shown.env |= {name: value for name, value in values.items() if value and not holds_credential(value)}


def _activate(host: Host, own: list[Path], outside: list[Path], active: list[Path]) -> None:
    """Put the project's environment first. An active one may only be flowcage's own, or conda's base."""

    def distance(environment: Path) -> tuple[int, bool, bool]:
        steps = Path(os.path.relpath(environment, host.folder)).parts
        return len(steps), environment.name != ".venv", environment.name != "venv"

    preferred = [path for path in active if path in own or (path in outside and _has(path, host.folder))]
    # conda's environments have their place in PATH already.
    rest = [path for path in outside if exists(path / "pyvenv.cfg")]
    for chosen in [*preferred, *sorted(own, key=distance), *sorted(rest, key=active.__contains__)][:1]:
        host.shown.search_path.append(str(chosen / "bin"))
        if exists(chosen / "pyvenv.cfg"):
            # Otherwise `uv run` would go to the network, to check the environment or to make another.
            host.shown.env |= {"VIRTUAL_ENV": str(chosen), "UV_PROJECT_ENVIRONMENT": str(chosen), "UV_NO_SYNC": "1"}


async def _add_packages(host: Host, git: Git, ignored: IgnoredFiles, environments: list[Path]) -> None:
    """Add the other packages of a monorepo that the dependencies lead to, and then what those depend on."""
    files, wanted = cargo_workspace(host)
    tracked = await _list(git, "--cached", [file for file in files if is_own(file)])
    host.shown.dependencies += filter(is_own, (host.top / path for path in tracked))
    # Cargo builds beside the topmost manifest, which is outside the copy.
    host.shown.homes += [file.with_name("target") for file in files[:1]]
    wanted += [source for path in dict.fromkeys(environments) for source in editable_sources(path)]
    for _ in range(_MOST_ROUNDS):
        wanted += [package for folder in ignored.node_modules for package in linked_packages(folder)]
        taken = (host.folder, *host.shown.packages)
        others = [
            path
            for path in dict.fromkeys(wanted)
            if path.is_relative_to(host.top) and is_own(path) and path.is_dir() and not host.folder.is_relative_to(path)
            if not any(path.is_relative_to(folder) for folder in taken)
        ]
        # A folder with no tracked file is no package, but may be where the user keeps secrets.
        folders = {path.rpartition("/")[0] for path in await _list(git, "--cached", others)}
        filled = {parent for folder in folders for parent in (host.top / folder / "file").parents}
        found = outermost([path for path in others if path in filled])
        if not found:
            return
        host.shown.packages += found
        ignored.take(await _list_ignored(git, found))
        for package in found:
            host.name(package)
