"""Whether a folder on the host has changed, for children whose reads are unknown."""

import os
from pathlib import Path, PurePosixPath

from anyio.to_thread import run_sync

from flowcage.project.git import GitFailed
from flowcage.project.links import is_home
from flowcage.seam.errors import WorkflowError
from flowcage.workspace.selection import visible_files
from flowcage.workspace.trees import folders_of

# The kernel's clock for files lags by up to a tick.
_TICK_SECONDS = 0.01
_THE_FOLDER = "its folder"


async def changed_since(folder: Path, time: float) -> str | None:
    """Name something in `folder` that git does not ignore, and that has changed since `time` or may have."""
    folder = Path(os.path.realpath(folder))
    if is_home(folder) or folder == folder.parent:
        return _THE_FOLDER
    try:
        files = await visible_files(folder, PurePosixPath())
    except (GitFailed, OSError, WorkflowError):
        return _THE_FOLDER

    def is_changed(path: str) -> bool:
        try:
            return (folder / path).lstat().st_ctime >= time - _TICK_SECONDS
        except OSError:
            # Its folder's time tells when it went.
            return False

    def find() -> str | None:
        folders = {"", *(each for path in files for each in folders_of(path))}
        found = next(filter(is_changed, [*sorted(files), *sorted(folders, reverse=True)]), None)
        return _THE_FOLDER if found == "" else found

    return await run_sync(find)
