"""The tools that change a child's own worktree. The methods' docstrings are what the model is told."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

from flowcage.providers.model.confined import ConfinedFolder, check_new_size
from flowcage.providers.model.tool_errors import ToolError


class Editor:
    def __init__(self, folder: ConfinedFolder) -> None:
        self._folder = folder

    @property
    def tools(self) -> list[Callable[..., Any]]:
        return [self.write_file, self.edit_file]

    def write_file(self, path: str, content: str) -> str:
        """Create a file in the workspace, or replace all of it.

        Args:
            path: The file, relative to the workspace's root. Missing folders are created.
            content: The whole text.
        """
        self._folder.write(path, content.encode())
        return f"wrote {path}"

    async def edit_file(self, path: str, old_text: Annotated[str, Field(min_length=1)], new_text: str) -> str:
        """Replace one passage of a file in the workspace.

        Args:
            path: The file, relative to the workspace's root.
            old_text: The exact text to replace, without line numbers. It must occur exactly once.
            new_text: What to put in its place.
        """
        self._folder.write(path, replaced(await self._folder.read(path), old_text, new_text, path))
        return f"edited {path}"


def replaced(data: bytes, old_text: str, new_text: str, path: str, *, everywhere: bool = False) -> bytes:
    old, new = old_text.encode(), new_text.encode()
    # `read_file` does not show carriage returns, so the model cannot know of them.
    if data.count(b"\r\n") == data.count(b"\n") > 0:
        old, new = (text.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n") for text in (old, new))
    if (count := data.count(old)) != 1 and not (everywhere and count):
        raise ToolError(f"old_text occurs {count} times in {path}: copy a passage that occurs exactly once")
    check_new_size(path, len(data) + count * (len(new) - len(old)))
    return data.replace(old, new)
