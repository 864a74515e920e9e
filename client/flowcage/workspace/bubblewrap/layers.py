"""Frozen copies of one part of the checkout, for worktrees to use as the lower layers of their overlays.

A lower layer must not change while it is mounted, and the checkout does. So the first layer is a copy of the part, and
each later one holds what has changed since.
"""

import os
import posixpath
import stat
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from subprocess import DEVNULL
from typing import NamedTuple

import anyio
from anyio.to_thread import run_sync

from flowcage.project.links import outermost
from flowcage.seam.errors import ErrorCode, WorkflowError, unavailable
from flowcage.seam.text import one_line
from flowcage.workspace.bubblewrap.namespace import STANDARD_PATH, Namespace, make_folder, system_paths
from flowcage.workspace.bubblewrap.walking import walk
from flowcage.workspace.git import join_paths

_MOST_LAYERS = 16
_MOST_ENTRIES = 200_000
# A file's times come from a coarse clock, so one that is this new could change again and keep them.
_TICK_NS = 20_000_000
_COPY = "cd /from && exec xargs -0 cp -a --reflink=auto --parents -t /to --"
_XARGS_SOME_FAILED = 123


class _Entry(NamedTuple):
    mode: int
    version: int | None
    """Changes whenever a file does, or `None` if it is unknown. A folder has one only if it hides those below it."""


Listing = dict[str, _Entry]


class Layers:
    def __init__(self, disk: Path, part: Path) -> None:
        self.stack: list[Path] = []
        """The lowest first. Like `part`, they are relative to `disk`."""
        self._disk = disk
        self._part = part
        self._listing: Listing | None = None
        """Of the part, as the stack has it."""

    async def freeze(self, layer: Path) -> None:
        """Bring the stack up to date. If the part has changed, that makes the folder `layer`."""
        new = await run_sync(_list, self._disk / self._part)
        old = self._listing
        if new is not None and old is not None and not await run_sync(_differences, old, new):
            return
        is_first = new is None or old is None or len(self.stack) >= _MOST_LAYERS
        if new is None or old is None or is_first:
            make_folder(self._disk / layer)
            await copy_in_sandbox(self._disk, self._part, layer)
        else:
            await copy_in_sandbox(self._disk, self._part, layer, await run_sync(_prepare, self._disk / layer, old, new))
        if new is not None:
            await run_sync(_add_latecomers, self._disk / layer, new)
        self.stack, self._listing = [layer] if is_first else [*self.stack, layer], new


def _list(top: Path) -> Listing | None:
    """Returns `None` if there are too many entries to keep."""
    newest, listing = time.time_ns() - _TICK_NS, {}
    for path, status in islice(walk(top), _MOST_ENTRIES):
        version = hash((status.st_ino, status.st_ctime_ns, status.st_size)) if status.st_ctime_ns < newest else None
        if stat.S_ISDIR(status.st_mode):
            version = 0
            with suppress(OSError):
                if "user.overlay.opaque" in os.listxattr(f"{top}/{path}", follow_symlinks=False):
                    version = status.st_ino
        listing[path] = _Entry(status.st_mode, version)
    return listing if len(listing) < _MOST_ENTRIES else None


def _differences(old: Listing, new: Listing) -> list[str]:
    """The paths that were added, changed or removed, with a folder before what it holds."""
    changed = [path for path, entry in new.items() if entry.version is None or old.get(path) != entry]
    return sorted([*changed, *old.keys() - new.keys()])


def _prepare(layer: Path, old: Listing, new: Listing) -> list[str]:
    """Make the layer with its folders and its whiteouts, and return the paths that must be copied into it."""

    def make(folder: str) -> None:
        if not (layer / folder).is_dir():
            make(posixpath.dirname(folder))
            make_folder(layer / folder)
            (layer / folder).chmod(new[folder].mode & 0o777 | 0o700)

    make_folder(layer)
    to_copy, settled = [], set()
    for path in _differences(old, new):
        parent = posixpath.dirname(path)
        was_a_folder = path in old and stat.S_ISDIR(old[path].mode)
        if parent in settled:
            settled.add(path)
        elif was_a_folder and path in new and stat.S_ISDIR(new[path].mode) and not new[path].version:
            make(path)
        elif settled.isdisjoint(map(str, Path(path).parents)):
            settled.add(path)
            make(parent)
            if path in new:
                to_copy.append(path)
            else:
                os.mknod(layer / path, stat.S_IFCHR, 0)
    return to_copy


def _add_latecomers(layer: Path, listing: Listing) -> None:
    """A file that came between the listing and the copy is in the layer, so its removal must be noticed."""
    for path, status in islice(walk(layer), _MOST_ENTRIES):
        if path not in listing and not stat.S_ISCHR(status.st_mode):
            listing[path] = _Entry(status.st_mode, None)


async def copy_in_sandbox(disk: Path, source: Path, target: Path, paths: Sequence[str] | None = None) -> None:
    """Copy `paths`, or everything. Not on the host, since a command could swap a folder for a link meanwhile."""
    paths = os.listdir(disk / source) if paths is None else paths  # noqa: PTH208
    if not paths:
        return
    namespace = Namespace(disk)
    for path in outermost(system_paths()):
        namespace.show(path, path)
    namespace.bind(source, "/from", writable=False)
    namespace.bind(target, "/to")
    command = namespace.command(["--die-with-parent"], ["sh", "-c", _COPY])
    environment = {"PATH": ":".join(STANDARD_PATH)}
    done = await anyio.run_process(command, input=join_paths(list(paths)), stdout=DEVNULL, check=False, env=environment)
    said = one_line(done.stderr.decode(errors="replace").strip()[-500:], 500)
    if b"No space left" in done.stderr:
        raise WorkflowError(ErrorCode.SIZE_LIMIT, f"the disk that holds the workspace is full: {said}", limit="disk_mb")
    # It fails for a file that has just gone, or that nobody may read. An option that it lacks is another matter.
    if done.returncode not in (0, _XARGS_SOME_FAILED) or b"sage:" in done.stderr or b"--help" in done.stderr:
        raise unavailable(f"cannot make a worktree, which needs GNU cp and xargs: {said}")
