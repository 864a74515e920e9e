"""A folder whose paths, chosen by a model, cannot lead out of it, or to a file that is ignored or secret."""

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

from anyio.from_thread import check_cancelled
from anyio.to_thread import run_sync

from flowcage.project.git import GitFailed
from flowcage.providers.model.tool_errors import ToolError
from flowcage.seam.errors import unavailable
from flowcage.workspace import host_worktrees
from flowcage.workspace.selection import visible_files

MAX_FILE_BYTES = 8 << 20
# Installed packages would drown a project's own files, even where git does not ignore them.
_PASSED_OVER = {".git", ".mypy_cache", ".venv", "__pycache__", "node_modules"}


class ConfinedFolder:
    """`.git` counts as outside: its config may hold a token, and writing to it would run code on the host."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._written: set[Path] = set()
        """What the model wrote itself is no secret from it."""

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

    async def read(self, path: str) -> bytes:
        real = self.locate(path)
        if os.path.isfile(real) and real not in self._written and not await self._visible(real):  # noqa: PTH113
            raise ToolError(f"{path} is off limits: git ignores it, or it is untracked and looks like a secret")
        return await run_sync(self._content, real, path)

    def read_listed(self, path: str) -> bytes:
        """For a path that `files` gave. This blocks."""
        real = self.locate(path)
        # A tracked folder may have been replaced by a link to an ignored one.
        if not (real == self.root / path or (self.root / path).is_symlink()):
            raise ToolError(f"{path} lies behind a link")
        return self._content(real, path)

    def _content(self, real: Path, path: str) -> bytes:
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
            self._written.add(real)
        except OSError as error:
            raise ToolError(f"{path} cannot be written: {error.strerror}") from None

    async def files(self, path: str) -> list[str]:
        """The files at or under `path`, relative to the root. Links to folders are not followed."""
        start = self.locate(path)
        if not os.path.exists(start):  # noqa: PTH110  (Path.exists raises on a name that is too long)
            raise ToolError(f"{path} does not exist")
        visible = await self._visible(start)
        targets = await run_sync(self._targets, visible, len(start.relative_to(self.root).parts))
        if start != self.root and not visible.issuperset(targets.values()):
            visible |= await self._visible(self.root)
        return [file for file, target in targets.items() if target in visible]

    async def _visible(self, start: Path) -> set[str]:
        # flowcage has git ignore its worktrees, but a child may be asked to review one.
        top = next((each for each in (start, *start.parents) if each.parent.match(host_worktrees.FOLDER)), self.root)
        top = top if top.is_relative_to(self.root) and os.path.lexists(top / ".git") else self.root
        try:
            found = await visible_files(top, PurePosixPath(start.relative_to(top)))
        except (GitFailed, OSError) as error:
            raise unavailable(f"git cannot say which files of {self.root} are ignored: {error}") from None
        return found if top == self.root else {f"{top.relative_to(self.root)}/{path}" for path in found}

    def _targets(self, files: set[str], depth: int) -> dict[str, str]:
        """For each that exists, in the order to show them: the file itself, or the one that it links to."""
        targets = {}
        for file in sorted(files, key=lambda file: (file.split("/")[:-1], file)):
            check_cancelled()
            if _PASSED_OVER.isdisjoint(file.lower().split("/")[depth:-1]):
                with suppress(ToolError, OSError):
                    if (path := self.root / file).is_file():
                        targets[file] = str(self.locate(file).relative_to(self.root)) if path.is_symlink() else file
        return targets


def check_new_size(path: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ToolError(f"{path} would be larger than {MAX_FILE_BYTES >> 20} MiB")
