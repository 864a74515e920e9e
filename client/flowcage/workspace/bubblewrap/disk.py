"""A run's disk as a folder of this machine. The process that uses it holds a lock on that folder.

contents.json        what it gets from this machine
parts/PART           a part's files, or where it is an overlay, what has changed in it
dependencies/ROLE    the lowest layer of a part, which all views share
packages/N           other packages of a monorepo
layers/NAME          frozen copies of the checkout's parts
views/VIEW           the names of a worktree's layers
work/PART            the kernel's own, for an overlay
"""

import asyncio
import fcntl
import json
import logging
import os
import secrets
import stat
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

import anyio
import platformdirs
from anyio.to_thread import run_sync

from flowcage.project.git import GitFailed
from flowcage.project.links import outermost
from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.errors import WorkflowError, unavailable
from flowcage.seam.temporary import temporary_folder
from flowcage.seam.text import one_line
from flowcage.seam.workspace import DiskAddress
from flowcage.workspace.bubblewrap.contents import (
    DEPENDENCIES,
    PACKAGES,
    PARTS,
    Contents,
    check_read_only,
    gather_contents,
)
from flowcage.workspace.bubblewrap.dependencies import match_times
from flowcage.workspace.bubblewrap.instance import BubblewrapInstance
from flowcage.workspace.bubblewrap.layers import Layers, copy_in_sandbox
from flowcage.workspace.bubblewrap.namespace import Namespace, find_bwrap, make_folder, system_paths
from flowcage.workspace.bubblewrap.settings import BubblewrapSettings
from flowcage.workspace.bubblewrap.walking import walk
from flowcage.workspace.disk import DISK_NAME, Disk
from flowcage.workspace.instance import WorkspaceInstance
from flowcage.workspace.layout import CHECKOUT, SHARED_PARTS, mounts, own_paths, part_name
from flowcage.workspace.toolchains import Toolchains
from flowcage.workspace.toolchains.programs import show_programs

_LAYERS, _VIEWS, _WORK = Path("layers"), Path("views"), Path("work")
_LEAST_FILE_BYTES = 1024
_LEAST_FREE_FILES = 10_000
_LOCK_SECONDS = 5
# A command can take away its own right to enter a folder. Only folders are changed, since a file may be a hard link.
_REMOVE = 'rm -rf -- "$@" 2>/dev/null || { find "$@" -type d ! -perm -700 -exec chmod u+rwx {} \\; ; rm -rf -- "$@"; }'
_has_overlays: dict[tuple[str, int], bool] = {}
"""By the path of bubblewrap and the device of the disk."""


def disks_folder() -> Path:
    return platformdirs.user_state_path("flowcage") / "workspaces"


class LocalDisk(Disk):
    _contents: Contents

    def __init__(self, name: str, settings: BubblewrapSettings) -> None:
        super().__init__(name)
        self._settings = settings
        self._folder = disks_folder() / name
        self._lock: int | None = None
        self._layers: dict[str, Layers] = {}
        self._forking = asyncio.Lock()
        self._frozen_version: int | None = None

    @cached_property
    def _agents(self) -> Toolchains:
        """Not kept on the disk, since a run may go on with an agent that has been installed anew."""
        return show_programs(self._settings.agent_programs, self._settings.folder, os.environ)

    @property
    def address(self) -> DiskAddress:
        return _address(self._folder)

    async def create(self) -> str | None:
        find_bwrap()
        check_read_only(self._settings)
        try:
            self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            # It gets its name only once it is locked, so that no sweep takes it.
            with temporary_folder(self._folder.parent, hidden=True) as draft:
                draft.chmod(0o755)
                self._lock = _try_lock(draft)
                draft.rename(self._folder)
            has_overlays = await self._try_overlays()
            self._contents, shown = await gather_contents(self._settings, self._folder, has_overlays=has_overlays)
            (self._folder / "contents.json").write_text(json.dumps(asdict(self._contents)))
        except (OSError, GitFailed) as error:
            raise unavailable(f"cannot make the workspace's disk in {self._folder.parent}: {error}") from None
        return shown

    async def _try_overlays(self) -> bool:
        """They need bubblewrap 0.11, Linux 5.11, and a file system that is not itself an overlay or on a network."""
        key = find_bwrap(), self._folder.stat().st_dev
        if key not in _has_overlays:
            lower, upper, work = (_WORK / name for name in ("lower", "upper", "trial"))
            for folder in (lower / "folder", upper, work):
                make_folder(self._folder / folder)
            namespace = Namespace(self._folder)
            for path in outermost(system_paths()):
                namespace.show(path, path)
            namespace.overlay([lower], upper, work, "/trial")
            command = namespace.command([], ["sh", "-c", "rm -r /trial/folder && mkdir /trial/folder"])
            _has_overlays[key] = (await anyio.run_process(command, check=False)).returncode == 0
        return _has_overlays[key]

    async def reopen(self) -> bool:
        check_read_only(self._settings)
        with suppress(OSError, ValueError, TypeError), anyio.move_on_after(_LOCK_SECONDS):
            # A sweep holds each lock for a moment.
            while (lock := _try_lock(self._folder)) is None:
                await anyio.sleep(0.02)
            self._lock = lock
            self._contents = Contents(**json.loads((self._folder / "contents.json").read_text()))
            return True
        return False

    @property
    def version(self) -> str:
        return str(self._contents.checksum)

    def _own_paths(self, folder: str = "") -> dict[str, str]:
        return own_paths(folder) | self._contents.places

    def instance(self, view: str, folder: str) -> WorkspaceInstance:
        contents, namespace = self._contents.with_agents(self._agents), Namespace(self._folder)
        # One that lies inside the project must be mounted even if it is also inside another.
        programs = [path for path in map(Path, contents.programs) if path.exists()]
        shown = [*outermost(system_paths()), *programs]
        for path in shown:
            namespace.show(path, path)
        # These stay out of sight even if they lie inside a visible path, as /usr/src/app does.
        for secret in (self._settings.folder.resolve(), self._folder.parent.resolve()):
            above = [path for path in shown if secret.is_relative_to(path.resolve()) and secret.is_dir()]
            for covered in {path / secret.relative_to(path.resolve()) for path in above} - {Path(folder)}:
                namespace.hide(covered)
        for number, package in enumerate(contents.packages):
            namespace.bind(PACKAGES / str(number), package, writable=False)
        for mount in mounts(view, folder):
            if mount.part in SHARED_PARTS:
                make_folder(self._folder / PARTS / mount.part)
                namespace.bind(PARTS / mount.part, mount.path)
        frozen = self._frozen_layers(view)
        for role, place in self._own_paths(folder).items():
            part, layers = part_name(view, role), self._lowest_layers(role) + frozen.get(role, [])
            make_folder(self._folder / PARTS / part)
            if layers:
                make_folder(self._folder / _WORK / part)
                namespace.overlay(layers, PARTS / part, _WORK / part, place)
            else:
                namespace.bind(PARTS / part, place)
        return BubblewrapInstance(view, folder, self._settings, namespace, contents)

    def _lowest_layers(self, role: str) -> list[Path]:
        cache = [Path(self._contents.places[role])] if role in self._contents.caches else []
        return [layer for layer in (*cache, DEPENDENCIES / role) if (self._folder / layer).is_dir()]

    def _frozen_layers(self, view: str) -> dict[str, list[Path]]:
        file = self._folder / _VIEWS / view
        listed = json.loads(file.read_text()) if file.is_file() else {}
        return {role: list(map(Path, layers)) for role, layers in listed.items()}

    async def match_times(self) -> bool:
        if self._contents.has_builds:
            files = self._folder / PARTS / part_name(CHECKOUT, "files")
            await run_sync(match_times, self._settings.folder, files, set(self._contents.copied))
        return self._contents.has_builds

    async def fork(self, view: str, version: int | None) -> bool:
        try:
            if self._contents.has_overlays:
                async with self._forking:
                    await self._freeze(view, version)
                return True
            for role in self._own_paths():
                source, target = (PARTS / part_name(name, role) for name in (CHECKOUT, view))
                make_folder(self._folder / target)
                await copy_in_sandbox(self._folder, source, target)
        except OSError as error:
            raise unavailable(f"cannot make a worktree: {one_line(str(error), 500)}") from None
        return True

    async def _freeze(self, view: str, version: int | None) -> None:
        if version is None or version != self._frozen_version:
            self._frozen_version = None
            for role in self._own_paths():
                layers = self._layers.setdefault(role, Layers(self._folder, PARTS / part_name(CHECKOUT, role)))
                await layers.freeze(_LAYERS / secrets.token_hex(4))
            self._frozen_version = version
        (self._folder / _VIEWS).mkdir(exist_ok=True)
        stacks = {role: list(map(str, layers.stack)) for role, layers in self._layers.items()}
        (self._folder / _VIEWS / view).write_text(json.dumps(stacks))

    async def remove_view(self, view: str) -> None:
        paths = [folder / part_name(view, role) for folder in (PARTS, _WORK) for role in self._own_paths()]
        async with self._forking:
            (self._folder / _VIEWS / view).unlink(missing_ok=True)
            stacks = [layers.stack for layers in self._layers.values()]
            for other in (self._folder / _VIEWS).glob("*"):
                stacks += self._frozen_layers(other.name).values()
            used = {layer.name for stack in stacks for layer in stack}
            paths += [layer for layer in (self._folder / _LAYERS).glob("*") if layer.name not in used]
        await _remove(self._folder / path for path in paths)

    async def free_bytes(self) -> int:
        assert self._lock is not None
        usage = os.statvfs(self._lock)
        is_out_of_files = usage.f_favail < min(_LEAST_FREE_FILES, usage.f_files // 100)
        return 0 if is_out_of_files else usage.f_bavail * usage.f_frsize

    async def used_bytes(self) -> int | None:
        return await run_sync(self._count, abandon_on_cancel=True)

    def _count(self) -> int | None:
        """The layers of dependencies are not the run's doing, and are mostly hard links."""
        errors: list[OSError] = []
        used = 0
        for folder in (PARTS, _LAYERS):
            for _, status in walk(self._folder / folder, on_error=errors.append):
                share = 1 if stat.S_ISDIR(status.st_mode) else max(status.st_nlink, 1)
                used += max(status.st_blocks * 512 // share, _LEAST_FILE_BYTES)
                if used > self._settings.disk_mb << 20:
                    return used
        return None if errors else used

    async def aclose(self, *, keep: bool) -> None:
        lock, self._lock = self._lock, None
        if lock is None:
            return
        try:
            if not keep:
                await _remove([self._folder])
        except WorkflowError as error:
            logging.getLogger("flowcage").warning("%s; `flowcage prune` removes what is left", error)
        finally:
            _unlock(lock)


def _address(folder: Path) -> DiskAddress:
    return {"kind": "local", "name": folder.name, "folder": str(folder.parent)}


def _try_lock(folder: Path) -> int | None:
    """Returns the descriptor that holds the lock, or `None` if another has it."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def _unlock(descriptor: int) -> None:
    # A fork of the host may hold the descriptor too, so closing alone would not do.
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


async def _remove(paths: Iterable[Path]) -> None:
    """With `rm`, since Python's own function fails in folders that are deep enough."""
    done = await uninterrupted(anyio.run_process(["/bin/sh", "-c", _REMOVE, "sh", *paths], check=False))
    if done.returncode != 0:
        raise unavailable(f"cannot remove a workspace's files: {one_line(done.stderr.decode(errors='replace'), 500)}")


def unheld_disks() -> list[DiskAddress]:
    found = []
    for folder in disks_folder().glob("*"):
        with suppress(OSError):
            if DISK_NAME.fullmatch(folder.name) and (lock := _try_lock(folder)) is not None:
                _unlock(lock)
                found.append(_address(folder))
    return found


async def remove_disk(address: DiskAddress) -> None:
    folder = Path(address["folder"], address["name"])
    if not DISK_NAME.fullmatch(address["name"]) or folder.parts[-3:-1] != disks_folder().parts[-2:]:
        raise unavailable(f"{one_line(str(folder))} is not a workspace's disk, so it was not removed")
    try:
        lock = _try_lock(folder)
    except FileNotFoundError:
        return
    except OSError as error:
        raise unavailable(f"cannot remove the workspace's disk {folder}: {error.strerror}") from None
    if lock is None:
        raise unavailable(f"the workspace's disk {folder} is in use, so it was not removed")
    try:
        await _remove([folder])
    finally:
        _unlock(lock)
