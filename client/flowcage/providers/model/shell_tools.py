"""The tools of a child in a private workspace. The methods' docstrings are what the model is told.

All of them act inside the workspace, so none has a path to check.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Annotated

from anyio.to_thread import run_sync
from pydantic import Field

from flowcage.providers.model.confined import MAX_FILE_BYTES
from flowcage.providers.model.file_text import (
    MAX_OUTPUT,
    confirmation,
    numbered_lines,
    refuse_redacted,
    replaced,
    rewritten,
)
from flowcage.providers.model.tool_errors import ToolError
from flowcage.providers.model.tools import ChildTool, function_tool
from flowcage.providers.model.workspace import plain_glob
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.keys import Redactor
from flowcage.seam.text import clip
from flowcage.seam.workspace import CommandResult, WorkspaceView

# Prompts that were written for Claude Code name its tools, so models call those. Each with its names for our arguments.
_CLAUDE_CODE: dict[str, dict[str, dict[str, str | None]]] = {
    "shell": {"Bash": {"timeout": "timeout_ms", "description": None}},
    "list_files": {"Glob": {"pattern": "glob"}, "LS": {}},
    "read_file": {"Read": {"file_path": "path", "offset": "start_line", "limit": "line_count"}},
    "search_files": {"Grep": {"-n": None, "output_mode": None}},
    "write_file": {"Write": {"file_path": "path"}},
    "edit_file": {"Edit": {"file_path": "path", "old_string": "old_text", "new_string": "new_text"}},
}
_SCAN_MS = 30_000
_SCAN = """
if [ -d "$place" ]; then cd -- "$place" && set -- "$glob" "*/$glob"
elif [ -e "$place" ]; then set -- ":(literal)$place"
else echo "$place does not exist" >&2; exit 2
fi
git -c core.quotePath=false -c color.ui=false %s -- "$@"
"""

_Count = Annotated[int, Field(ge=1, le=2**31)]


@contextmanager
def _told_to_the_model() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ToolError(f"{error.filename}: {error.strerror}") from None
    except WorkflowError as error:
        if error.code == ErrorCode.INVALID_ARGUMENT:
            raise ToolError(error.message) from None
        raise


class ShellTools:
    def __init__(self, view: WorkspaceView, redactor: Redactor) -> None:
        self._view = view
        self._redactor = redactor

    @property
    def tools(self) -> list[ChildTool]:
        return [replace(function_tool(getattr(self, name)), aliases=aliases) for name, aliases in _CLAUDE_CODE.items()]

    async def shell(self, command: str, timeout_ms: _Count | None = None) -> str:
        """Run a shell command (the Bash tool), and get its output and exit code.

        Each command starts in your folder, in a new shell. Files and background jobs last from one to the next.
        There is no network, unless the user has opened some hosts. Of long output you get the start and the end.

        Args:
            command: For bash, or sh where there is none. It has no terminal and no input.
            timeout_ms: Kill it, and all that it started, after this long.
        """
        refuse_redacted(command, self._redactor)
        with _told_to_the_model():
            done = await self._view.run(command, timeout_ms=timeout_ms, max_output_bytes=MAX_OUTPUT // 2)
        parts = (done.stdout, done.stderr and f"[stderr]\n{done.stderr}", f"[exit code {done.exit_code}]")
        return "\n".join(part.removesuffix("\n") for part in parts if part)

    async def list_files(self, path: str = ".", glob: str = "*") -> str:
        """List the files under a folder, at any depth, except those that git ignores (the Glob tool).

        Args:
            path: The folder.
            glob: Keep only the files whose name or path matches, such as `*.py`.
        """
        done = await self._scan("ls-files -t --full-name --cached --others --deleted --exclude-standard", path, glob)
        lines = done.stdout.splitlines()
        deleted = {line[2:] for line in lines if line.startswith("R ")}
        files = (line if line.startswith("[") else line[2:] for line in lines if line[2:] not in deleted)
        return "\n".join(dict.fromkeys(files)) or "[no files]"

    async def search_files(self, pattern: str, path: str = ".", glob: str = "*") -> str:
        """Find the lines that match a regular expression, as `path:line:text`, except in ignored files (the Grep tool).

        Args:
            pattern: Perl's syntax. Begin with `(?i)` to ignore case.
            path: The folder or file to search.
            glob: Search only the files whose name or path matches, such as `*.py`.
        """
        done = await self._scan('grep --untracked --full-name -I -n -P -e "$pattern"', path, glob, pattern)
        return "\n".join(clip(line, 400) for line in done.stdout.splitlines()) or "[no matches]"

    async def _scan(self, git: str, path: str, glob: str, pattern: str = "") -> CommandResult:
        variables = {"place": path or ".", "glob": plain_glob(glob), "pattern": pattern}
        with _told_to_the_model():
            done = await self._view.run(_SCAN % git, env=variables, timeout_ms=_SCAN_MS, max_output_bytes=MAX_OUTPUT)
        if done.exit_code > 1:
            raise ToolError(done.stderr.strip())
        return done

    async def read_file(self, path: str, start_line: _Count = 1, line_count: _Count | None = None) -> str:
        """Read a text file (the Read tool). Each line comes after its number and a tab.

        Args:
            path: The file.
            start_line: The first line to show. A long file comes in parts.
            line_count: Show no more lines than this.
        """
        return numbered_lines(await self._read(path), start_line, line_count)

    async def _read(self, path: str, *, may_be_new: bool = False) -> bytes:
        data = b""
        with _told_to_the_model(), suppress(FileNotFoundError) if may_be_new else nullcontext():
            data = await self._view.read(path, max_bytes=MAX_FILE_BYTES)
        if b"\0" in data:
            raise ToolError(f"{path} is not text")
        return data

    async def write_file(self, path: str, content: str) -> str:
        """Create a file, or replace all of it (the Write tool).

        Args:
            path: The file. Missing folders are created.
            content: The whole text.
        """
        async with self._view.editing:
            old = await self._read(path, may_be_new=True)
            data = await run_sync(rewritten, old, content, path, self._redactor)
            with _told_to_the_model():
                await self._view.write(path, data)
        return confirmation(path, old, data)

    async def edit_file(
        self, path: str, old_text: Annotated[str, Field(min_length=1)], new_text: str, replace_all: bool = False
    ) -> str:
        """Replace a passage of a file (the Edit tool).

        Args:
            path: The file.
            old_text: The exact text to replace, without line numbers.
            new_text: What to put in its place.
            replace_all: Replace it wherever it occurs. Otherwise it must occur exactly once.
        """
        # Children share the checkout, and two edits of one file must both arrive.
        async with self._view.editing:
            edit = partial(replaced, everywhere=replace_all)
            content = await run_sync(edit, await self._read(path), old_text, new_text, path, self._redactor)
            with _told_to_the_model():
                await self._view.write(path, content)
        return f"edited {path}"
