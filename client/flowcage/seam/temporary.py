"""Temporary folders that a later process can remove if their owner was killed.

Beside each folder is an empty file, `NAME.lock`, on which the owner holds an `flock`. The kernel drops that when the
owner dies. Unlike a process id, it means the same in every container that shares the folder. The file is made before
the folder and removed after it. The folder itself is not locked, since NFS would not show that to other machines.
"""

import fcntl
import os
import re
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_LOCK_NAME = re.compile(r"\.?flowcage-tmp-[0-9a-f]{8}\.lock")


def scratch_folder(*, create: bool = True) -> Path:
    """Where large temporary files go. The system's own folder may be in memory."""
    import platformdirs

    return platformdirs.user_cache_path("flowcage", ensure_exists=create)


@contextmanager
def temporary_folder(parent: Path | None = None, *, hidden: bool = False) -> Iterator[Path]:
    """Yield a new, empty and private folder. To keep it, rename it.

    `sweep_temporary_folders` looks in the default `parent` and in `scratch_folder()`. Any other needs a `sweep_folder`.
    """
    parent = Path(parent or tempfile.gettempdir()).absolute()
    while True:
        folder = parent / f"{'.' * hidden}flowcage-tmp-{secrets.token_hex(4)}"
        with ExitStack() as stack:
            if _create(folder, stack):
                yield folder
                return


def _create(folder: Path, stack: ExitStack) -> bool:
    """Returns false if the name is taken, or a sweep came between making the lock's file and locking it."""
    lock = Path(f"{folder}.lock")
    try:
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        return False
    stack.callback(os.close, descriptor)
    try:
        if not _take(lock, descriptor):
            return False
    except OSError:
        # This file system has no locks, so no sweep could tell that we are alive. Without the file, none will try.
        lock.unlink(missing_ok=True)
    try:
        folder.mkdir(0o700)
    except OSError as error:
        lock.unlink(missing_ok=True)
        if isinstance(error, FileExistsError):
            return False
        raise
    stack.callback(_remove, folder, lock)
    return True


def _take(lock: Path, descriptor: int) -> bool:
    """Returns false if another process holds the lock, or has removed its file since we opened it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(descriptor), lock.lstat())
    except (BlockingIOError, FileNotFoundError):
        return False


def _remove(folder: Path, lock: Path) -> bool:
    """If the folder cannot be removed now, its lock's file stays too, and a later sweep tries again."""
    try:
        if os.path.lexists(folder):
            try:
                shutil.rmtree(folder)
            except OSError:
                _allow_removal(folder)
                shutil.rmtree(folder)
        lock.unlink(missing_ok=True)
    except (OSError, RecursionError):
        return False
    return True


def _allow_removal(top: Path) -> None:
    """A command may have left folders that are read-only."""
    folders = [top]
    while folders:
        folder = folders.pop()
        if stat.S_ISDIR(folder.lstat().st_mode):
            folder.chmod(0o700)
            folders += folder.iterdir()


def sweep_temporary_folders() -> list[str]:
    """Remove the temporary folders of this user's dead processes, and return their paths. This blocks."""
    scratch = scratch_folder(create=False)
    # The runner's code cache is filled in a draft beside it.
    parents = [scratch, scratch / "runner"]
    with suppress(FileNotFoundError):
        parents.append(Path(tempfile.gettempdir()))
    return [path for parent in parents for path in sweep_folder(parent)]


def sweep_folder(parent: Path) -> list[str]:
    """The same for those directly in `parent`. What cannot be read or removed is passed over."""
    try:
        locks = [parent / name for name in os.listdir(parent) if _LOCK_NAME.fullmatch(name)]  # noqa: PTH208
    except OSError:
        return []
    removed = []
    for lock in locks:
        with suppress(OSError):
            if _remove_if_dead(lock.with_suffix(""), lock):
                removed.append(str(lock.with_suffix("")))
    return removed


def _remove_if_dead(folder: Path, lock: Path) -> bool:
    if not _is_ours(lock, stat.S_IFREG):
        return False
    descriptor = os.open(lock, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        if not _take(lock, descriptor) or (os.path.lexists(folder) and not _is_ours(folder, stat.S_IFDIR)):
            return False
        return _remove(folder, lock)
    finally:
        os.close(descriptor)


def _is_ours(path: Path, kind: int) -> bool:
    """Whether it belongs to this user and is of that kind, and so is no link. Root too leaves others' files alone."""
    status = path.lstat()
    return stat.S_IFMT(status.st_mode) == kind and status.st_uid == os.geteuid()
