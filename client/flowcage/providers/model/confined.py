"""A folder whose paths, chosen by a model, cannot lead out of it."""

import os
from collections.abc import Iterator
from pathlib import Path

from flowcage.providers.model.tool_errors import ToolError
from flowcage.workspace import host_worktrees

MAX_FILE_BYTES = 8 << 20
_PASSED_OVER = {".git", ".mypy_cache", ".venv", "__pycache__", "node_modules"}


class ConfinedFolder:
    """`.git` counts as outside: its config may hold a token, and writing to it would run code on the host."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()

    def locate(self, path: str) -> Path:
        """The real place of `path`, with every link followed. It need not exist."""
        try:
            real = (self.root / path).resolve()
            # `resolve` stops following links at a loop, and would leave the rest of the path unchecked.
            settled = real == real.resolve()
        except (OSError, RuntimeError, ValueError):
            raise ToolError(f"{path!r} is not a usable path") from None
        if not (settled and real.is_relative_to(self.root)):
            raise ToolError(f"{path} is outside the workspace: give a path relative to its root")
        if any(part.lower() == ".git" for part in real.relative_to(self.root).parts):
            raise ToolError(f"{path} is git's own data, which is off limits")
        return real

    def read(self, path: str) -> bytes:
        real = self.locate(path)
        try:
            # Opening a pipe or a device could block for good.
            if not real.is_file():
                raise ToolError(f"{path} is not a file: list_files shows what there is")
            with real.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise ToolError(f"{path} cannot be read: {error.strerror}") from None
        if len(data) > MAX_FILE_BYTES:
            raise ToolError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB")
        if b"\0" in data or data.decode(errors="replace").encode() != data:
            raise ToolError(f"{path} is not UTF-8 text")
        return data

    def write(self, path: str, data: bytes) -> None:
        real = self.locate(path)
        check_new_size(path, len(data))
        try:
            if real.exists() and not real.is_file():
                raise ToolError(f"{path} is not a file")
            real.parent.mkdir(parents=True, exist_ok=True)
            real.write_bytes(data)
        except OSError as error:
            raise ToolError(f"{path} cannot be written: {error.strerror}") from None

    def walk(self, path: str) -> Iterator[str]:
        """The files at or under `path`, relative to the root. Links to folders are not followed."""
        start = self.locate(path)
        if os.path.isfile(start):  # noqa: PTH113  (Path.is_file raises on a name that is too long)
            yield start.relative_to(self.root).as_posix()
            return
        if not os.path.isdir(start):  # noqa: PTH112
            raise ToolError(f"{path} does not exist")
        for parent, folders, files in os.walk(start):
            folders[:] = sorted(name for name in folders if not _is_passed_over(Path(parent, name)))
            for name in sorted(files):
                file = Path(parent, name)
                if name.lower() != ".git" and (not file.is_symlink() or self._leads_to_a_file(file)):
                    yield file.relative_to(self.root).as_posix()

    def _leads_to_a_file(self, link: Path) -> bool:
        try:
            return self.locate(str(link)).is_file()
        except (ToolError, OSError):
            return False


def check_new_size(path: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ToolError(f"{path} would be larger than {MAX_FILE_BYTES >> 20} MiB")


def _is_passed_over(folder: Path) -> bool:
    """Installed packages and other children's worktrees would drown a project's own files."""
    return folder.name.lower() in _PASSED_OVER or folder.match(host_worktrees.FOLDER)
