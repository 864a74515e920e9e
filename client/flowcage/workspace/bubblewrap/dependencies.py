"""Giving a run its own copy of a project's dependencies and builds. These functions block.

The host's folders are not mounted, since the user goes on working in them: a build that they made meanwhile would pass
for the run's own. A copy can also leave credentials out.
"""

import fcntl
import filecmp
import os
import shutil
import stat
import zlib
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from anyio.from_thread import check_cancelled

from flowcage.workspace.bubblewrap.namespace import give_to_user, make_folder
from flowcage.workspace.bubblewrap.walking import walk
from flowcage.workspace.toolchains import is_left_out, is_private_setting

_LARGE_BYTES = 256 * 1024
_COMPILED = (".a", ".o", ".rlib", ".rmeta", ".so")
_FICLONE = 0x40049409


def copy_dependency(
    source: Path, target: Path, project_files: list[Path], *, is_build: bool, may_link: bool, is_asked_for: bool
) -> int:
    """Copy a folder or a file with its times. `may_link` allows hard links, where `target` will never be written to.

    Returns a checksum of the files' names, sizes and times.
    """

    def skip(path: str) -> bool:
        check_cancelled()
        # rustc's own cache is most of a `target`, and cargo does not miss it.
        is_rustcs = is_build and path.endswith("/incremental") and (source / path).with_name(".fingerprint").exists()
        if is_rustcs or is_asked_for:
            return is_rustcs
        return is_left_out(source, path) or (is_build and is_private_setting(source, path, project_files))

    def can_link(path: str, status: os.stat_result) -> bool:
        # A build tool rewrites its records in place, but replaces what it compiles.
        if not may_link or (is_build and not (path.endswith(_COMPILED) or status.st_mode & stat.S_IXUSR)):
            return False
        # The workspace cannot edit a file that belongs to another user, only replace it. Few large ones are edited.
        is_ours = status.st_uid == os.getuid() != 0
        return is_ours or (status.st_size >= _LARGE_BYTES and bool(status.st_mode & stat.S_IROTH))

    make_folder(target.parent)
    status = source.lstat()
    _copy_entry(str(source), str(target), status, lambda *_: False)
    checksum = _checksum(source.name, status)
    if stat.S_ISDIR(status.st_mode):
        for path, status in walk(source, skip):
            _copy_entry(f"{source}/{path}", f"{target}/{path}", status, can_link)
            checksum += _checksum(path, status)
    return checksum


def _checksum(path: str, status: os.stat_result) -> int:
    if stat.S_ISDIR(status.st_mode) or path.endswith(".pyc"):
        return 0
    return zlib.crc32(os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns}"))


def copy_files(source: Path, target: Path, paths: Iterable[str]) -> None:
    make_folder(target)
    # A link comes after the files, so that none of them is written through it.
    for path in sorted(paths, key=lambda path: (source / path).is_symlink()):
        if os.path.lexists(source / path) and (source / path).parent.resolve() == (source / path).parent:
            make_folder((target / path).parent)
            _copy_entry(f"{source}/{path}", f"{target}/{path}", (source / path).lstat(), lambda *_: False)


def replace_file(file: Path, text: str) -> None:
    """Put a new file in a copy. What was there may be a link to the user's own."""
    make_folder(file.parent)
    file.unlink(missing_ok=True)
    file.write_text(text)
    give_to_user(file)


def _copy_entry(source: str, target: str, status: os.stat_result, can_link: Callable[..., bool]) -> None:
    if stat.S_ISDIR(status.st_mode):
        os.makedirs(target, 0o755, exist_ok=True)  # noqa: PTH103
    elif stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(source), target)  # noqa: PTH115, PTH211
    elif not stat.S_ISREG(status.st_mode):
        return
    else:
        with suppress(OSError):
            if can_link(source, status):
                os.link(source, target, follow_symlinks=False)
                return
        try:
            _copy_content(source, target, status)
        except (FileNotFoundError, PermissionError):
            return
    give_to_user(target)


def _copy_content(source: str, target: str, status: os.stat_result) -> None:
    with open(source, "rb", 0) as reading, open(target, "xb") as writing:  # noqa: PTH123
        try:
            fcntl.ioctl(writing, _FICLONE, reading.fileno())
        except OSError:
            shutil.copyfileobj(reading, writing)
            writing.flush()
        os.fchmod(writing.fileno(), status.st_mode & 0o777)
        os.utime(writing.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))


def match_times(original: Path, copy: Path, copied: Collection[str]) -> None:
    """Give each file of `copy` the time of its original, if the two are equal. Then a build that is warm stays so.

    `copied` are the paths that have their times already. No command may have run in `copy` yet.
    """
    for path, status in walk(copy, copied.__contains__):
        with suppress(OSError):
            theirs = (original / path).lstat()
            if stat.S_ISREG(status.st_mode) and filecmp.cmp(original / path, copy / path, shallow=False):
                os.utime(copy / path, ns=(theirs.st_atime_ns, theirs.st_mtime_ns))
