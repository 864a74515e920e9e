"""The tools that change a child's own worktree. The methods' docstrings are what the model is told."""

import os
from collections.abc import Callable
from typing import Annotated, Any

from anyio.to_thread import run_sync
from pydantic import Field

from flowcage.providers.model.confined import ConfinedFolder
from flowcage.providers.model.file_text import confirmation, replaced, rewritten
from flowcage.seam.keys import Redactor


class Editor:
    def __init__(self, folder: ConfinedFolder, redactor: Redactor) -> None:
        self._folder = folder
        self._redactor = redactor

    @property
    def tools(self) -> list[Callable[..., Any]]:
        return [self.write_file, self.edit_file]

    async def write_file(self, path: str, content: str) -> str:
        """Create a file in the workspace, or replace all of it.

        Args:
            path: The file, relative to the workspace's root. Missing folders are created.
            content: The whole text.
        """
        data = await self._folder.read(path) if os.path.lexists(self._folder.locate(path)) else b""
        self._folder.write(path, new := await run_sync(rewritten, data, content, path, self._redactor))
        return confirmation(path, data, new)

    async def edit_file(self, path: str, old_text: Annotated[str, Field(min_length=1)], new_text: str) -> str:
        """Replace one passage of a file in the workspace.

        Args:
            path: The file, relative to the workspace's root.
            old_text: The exact text to replace, without line numbers. It must occur exactly once.
            new_text: What to put in its place.
        """
        data = await self._folder.read(path)
        self._folder.write(path, await run_sync(replaced, data, old_text, new_text, path, self._redactor))
        return f"edited {path}"
