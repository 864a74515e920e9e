"""Writing the ignored files that a run kept into a folder of the user's. The tree of them is untrusted."""

import errno
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from flowcage.project.git import GitFailed
from flowcage.seam.errors import ErrorCode, WorkflowError, invalid
from flowcage.seam.limits import MIB
from flowcage.seam.spool import Spool
from flowcage.seam.text import one_line
from flowcage.workspace.git import Git, some
from flowcage.workspace.path_checks import is_ordinary_path
from flowcage.workspace.stored_files import StoredFiles
from flowcage.workspace.trees import REGULAR, Listing, list_tree, with_sizes

_LONGEST_LISTING = 16 * MIB
_SIZE_TO_CHANGES_RATIO = 4
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_IN_THE_WAY = (errno.EEXIST, errno.ENOTDIR, errno.ELOOP)


async def fetch_files(base: Spool, snapshots: Sequence[bytes], paths: Sequence[str], destination: Path) -> list[str]:
    """Write the files at or under `paths`, or all if there are none, and return their paths. All arrive, or none."""
    stored = StoredFiles.read(base, snapshots)
    if "ignored:." not in stored.state:
        return list(_select({}, paths))
    async with stored.repository() as git:
        try:
            kept = await list_tree(git, stored.state["ignored:."], limit=_LONGEST_LISTING)
            files = await with_sizes(git, _select(kept, paths))
            _check(files, stored.most_mb * _SIZE_TO_CHANGES_RATIO, destination)
            await _write(git, files, destination)
        except GitFailed as error:
            raise WorkflowError(ErrorCode.STORE_FAILED, f"cannot read the run's ignored files: {error}") from None
    return sorted(files)


def _select(kept: Listing, paths: Sequence[str]) -> Listing:
    selected: Listing = {} if paths else kept
    for asked in paths:
        start = str(PurePosixPath(asked))
        found = {path: entry for path, entry in kept.items() if start == "." or f"{path}/".startswith(f"{start}/")}
        if not found:
            has = f"it kept: {some(sorted(kept), 20)}" if kept else "it kept none"
            raise invalid(f"the run kept no ignored file at {one_line(asked)!r}, a path from the project's top; {has}")
        selected |= found
    return selected


def _check(files: Listing, most_mb: int, destination: Path) -> None:
    odd = [path for path, file in files.items() if file.mode not in REGULAR or file.size < 0]
    if refused := sorted({*odd, *(path for path in files if not is_ordinary_path(path))}):
        raise invalid(f"only regular files with ordinary paths can be fetched, so name others than: {some(refused)}")
    if sum(file.size for file in files.values()) > most_mb * MIB:
        raise WorkflowError(ErrorCode.SIZE_LIMIT, f"those files hold more than {most_mb} MiB; fetch fewer at a time")
    if existing := sorted(path for path in files if os.path.lexists(destination / path)):
        raise invalid(f"nothing was fetched, since {destination} already has {some(existing)}; name another folder")


async def _write(git: Git, files: Listing, destination: Path) -> None:
    with ExitStack() as undo:
        for path, entry in files.items():
            try:
                with _create(destination, path, 0o777 if entry.mode == "100755" else 0o666, undo) as file:
                    await git("cat-file", "blob", entry.oid, into=file)
            except OSError as error:
                reason = "a file or a link is in its way" if error.errno in _IN_THE_WAY else error.strerror
                raise invalid(
                    f"nothing was fetched: cannot write {one_line(path)} in {destination}: {reason}"
                ) from None
        undo.pop_all()


def _create(destination: Path, path: str, mode: int, undo: ExitStack) -> BinaryIO:
    """Open a new file, following no link below `destination`."""
    destination.mkdir(parents=True, exist_ok=True)
    *folders, name = path.split("/")
    place, descriptor = destination, os.open(destination, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for folder in folders:
            place /= folder
            with suppress(FileExistsError):
                os.mkdir(folder, dir_fd=descriptor)
                undo.callback(place.rmdir)
            parent, descriptor = descriptor, os.open(folder, _FOLDER, dir_fd=descriptor)
            os.close(parent)
        file = os.fdopen(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=descriptor), "wb")
        undo.callback((place / name).unlink)
        return file
    finally:
        os.close(descriptor)
