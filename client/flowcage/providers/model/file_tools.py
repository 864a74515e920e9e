"""The built-in tools: those for files, which act on any `Folder`, and the shell of a private workspace.

The docstrings of the tools are what the model is told.
"""

import codecs
import errno
import io
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import anyio
from anyio.to_thread import run_sync
from pydantic import Field

from flowcage.providers.folders import MAX_FILE_BYTES, Contents, Folder, ListingFailed
from flowcage.providers.model.file_text import (
    MAX_OUTPUT,
    as_text,
    confirmation,
    is_utf8,
    numbered_lines,
    refuse_redacted,
    replaced,
    rewritten,
)
from flowcage.providers.model.patterns import Glob, Regex
from flowcage.providers.model.tools import ChildTool, ToolError, built_in_tool
from flowcage.seam.errors import ErrorCode, WorkflowError, unavailable
from flowcage.seam.keys import Redactor
from flowcage.seam.text import clip
from flowcage.seam.workspace import WorkspaceView

# Prompts that were written for Claude Code name its tools, so models call those. Each has its own names for our
# arguments, and `None` drops an argument.
_ALIASES: dict[str, dict[str, dict[str, str | None]]] = {
    "shell": {"Bash": {"timeout": "timeout_ms", "description": None}},
    "list_files": {"Glob": {"pattern": "glob"}, "LS": {}},
    "read_file": {"Read": {"file_path": "path", "offset": "start_line", "limit": "line_count"}},
    "search_files": {"Grep": {"-i": "ignore_case", "-n": None, "output_mode": None}},
    "write_file": {"Write": {"file_path": "path"}},
    "edit_file": {"Edit": {"file_path": "path", "old_string": "old_text", "new_string": "new_text"}},
}
_SEARCHED_LINE_BYTES = 20_000
_SHOWN_LINE_CHARACTERS = 300

_Count = Annotated[int, Field(ge=1, le=2**31)]
_Pattern = Annotated[str, Field(max_length=1000)]


def _built_in(*functions: Callable[..., Any]) -> list[ChildTool]:
    return [replace(built_in_tool(each), aliases=_ALIASES[each.__name__]) for each in functions]


def shell_tool(view: WorkspaceView, redactor: Redactor, cwd: str | None = None) -> ChildTool:
    async def shell(command: str, timeout_ms: _Count | None = None) -> str:
        """Run a shell command (the Bash tool), and get its output and exit code.

        Each command starts in your folder, in a new shell. Files and background jobs last from one to the next.
        There is no network, unless the user has opened some hosts. Of long output you get the start and the end.

        Args:
            command: For bash, or sh where there is none. It has no terminal and no input.
            timeout_ms: Kill it, and all that it started, after this long.
        """
        refuse_redacted(command, redactor)
        try:
            done = await view.run(command, cwd=cwd, timeout_ms=timeout_ms, max_output_bytes=MAX_OUTPUT // 2)
        except WorkflowError as error:
            if error.code == ErrorCode.INVALID_ARGUMENT:
                raise ToolError(error.message) from None
            raise
        parts = (done.stdout, done.stderr and f"[stderr]\n{done.stderr}", f"[exit code {done.exit_code}]")
        return "\n".join(part.removesuffix("\n") for part in parts if part)

    return _built_in(shell)[0]


class FileTools:
    def __init__(self, folder: Folder, redactor: Redactor, *, scan_seconds: float = 10) -> None:
        self._folder = folder
        self._redactor = redactor
        self._scan_seconds = scan_seconds

    def tools(self, *, editable: bool) -> list[ChildTool]:
        editing = (self.write_file, self.edit_file) if editable else ()
        return _built_in(self.list_files, self.read_file, self.search_files, *editing)

    async def list_files(self, path: str = ".", glob: _Pattern = "*") -> str:
        """List the files under a folder, at any depth, except those that git ignores (the Glob tool).

        Args:
            path: The folder.
            glob: Keep only the files whose name or path matches, such as `*.py`.
        """
        scan = _Scan(self._scan_seconds)
        with _as_tool_errors(path), scan.within_limits():
            for file in await self._files(path, glob, scan):
                scan.add(file)
        return "\n".join(scan.lines) or "[no files]"

    async def search_files(
        self, pattern: _Pattern, path: str = ".", glob: _Pattern = "*", ignore_case: bool = False
    ) -> str:
        """Find the lines that match a regular expression, as `path:line:text`, except in ignored files (the Grep tool).

        Args:
            pattern: RE2 syntax, which has no lookaround or backreferences.
            path: The folder or file to search.
            glob: Search only the files whose name or path matches, such as `*.py`.
            ignore_case: The same as beginning the pattern with `(?i)`.
        """
        scan, skipped = _Scan(self._scan_seconds), 0
        regex = await run_sync(partial(Regex, pattern, ignore_case=ignore_case))
        with _as_tool_errors(path), scan.within_limits():
            files = await self._files(path, glob, scan)
            async with aclosing(self._folder.search(files, regex.keywords)) as batches:
                async for contents in batches:
                    skipped += await run_sync(_search, contents, regex, scan)
            if skipped:
                scan.add(f"[files not searched, being binary, not UTF-8, too large or unreadable: {skipped}]")
        return "\n".join(scan.lines) or "[no matches]"

    async def read_file(self, path: str, start_line: _Count = 1, line_count: _Count | None = None) -> str:
        """Read a text file (the Read tool). Each line comes after its number and a tab.

        Args:
            path: The file.
            start_line: The first line to show. A long file comes in parts.
            line_count: Show no more lines than this.
        """
        with _as_tool_errors(path):
            data = await self._read_text(path)
        note = "" if is_utf8(data) else "\n[the file is not UTF-8, so some of its bytes are shown as \ufffd]"
        return numbered_lines(data, start_line, line_count) + note

    async def write_file(self, path: str, content: str) -> str:
        """Create a file, or replace all of it (the Write tool).

        Args:
            path: The file. Missing folders are created.
            content: The whole text.
        """
        old = b""
        async with self._folder.editing:
            with _as_tool_errors(path):
                with suppress(FileNotFoundError):
                    old = await self._read_text(path)
                new = await run_sync(rewritten, old, content, path, self._redactor)
                await self._folder.write(path, new)
        return confirmation(path, old, new)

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
        edit = partial(replaced, everywhere=replace_all)
        async with self._folder.editing:
            with _as_tool_errors(path):
                old = await self._read_text(path)
                await self._folder.write(path, await run_sync(edit, old, old_text, new_text, path, self._redactor))
        return f"edited {path}"

    async def _read_text(self, path: str) -> bytes:
        data = await self._folder.read(path)
        if b"\0" in data:
            raise ToolError(f"{path} is binary, or not UTF-8 text")
        return data

    async def _files(self, path: str, glob: str, scan: "_Scan") -> list[str]:
        pattern = Glob(glob)

        def matching(files: list[str]) -> list[str]:
            kept = []
            for file in files:
                scan.check_time()
                if pattern.matches(file):
                    kept.append(file)
            return kept

        return await run_sync(matching, await self._folder.list(path))


class _OutputFull(Exception):
    pass


class _Scan:
    """The output of one listing or search, which is limited in length and in time."""

    def __init__(self, seconds: float) -> None:
        self.lines: list[str] = []
        self._room = MAX_OUTPUT
        self._seconds = seconds
        self._next_check = time.monotonic()
        self._deadline = self._next_check + seconds

    @contextmanager
    def within_limits(self) -> Iterator[None]:
        """Leaves the block at either limit, and adds a line that says which."""
        try:
            with anyio.fail_after(self._seconds):
                yield
        except TimeoutError:
            self.lines.append(f"[stopped after {self._seconds:g} s: narrow the path or the glob]")
        except _OutputFull:
            self.lines.append("[there is more: narrow the path, the glob or the pattern]")

    def add(self, line: str) -> None:
        self._room -= len(line) + 1
        if self._room < 0:
            raise _OutputFull
        self.lines.append(line)

    def check_time(self) -> None:
        """Stops a worker thread at the deadline, or when the child is cancelled."""
        now = time.monotonic()
        if now >= self._next_check:
            self._next_check = now + 0.02
            anyio.from_thread.check_cancelled()
            if now > self._deadline:
                raise TimeoutError


def _search(contents: Contents, regex: Regex, scan: _Scan) -> int:
    """Adds the matching lines to `scan`. Returns how many files may hold a match that is not shown. This blocks."""
    skipped = 0
    for file, data in contents.items():
        scan.check_time()
        if data is None:
            skipped += 1
        elif b"\0" in data:
            skipped += any(_matching_lines(data, regex, scan))
        else:
            # ASCII is the same in nearly every encoding, but any other character would be missed.
            skipped += not (regex.is_ascii or is_utf8(data))
            for number, line in _matching_lines(data, regex, scan):
                scan.add(f"{file}:{number}:{clip(as_text(line), _SHOWN_LINE_CHARACTERS)}")
    return skipped


def _matching_lines(data: bytes, regex: Regex, scan: _Scan) -> Iterator[tuple[int, bytes]]:
    if regex.keywords.occur_in(data):
        for number, line in enumerate(io.BytesIO(data.removeprefix(codecs.BOM_UTF8)), 1):
            scan.check_time()
            if regex.matches(line[:_SEARCHED_LINE_BYTES].rstrip(b"\r\n")):
                yield number, line


@contextmanager
def _as_tool_errors(path: str) -> Iterator[None]:
    """Words a folder's errors for the model."""
    try:
        yield
    except ListingFailed as error:
        raise unavailable(str(error.strerror)) from None
    except OSError as error:
        # One text for both: what is off limits on the host was not copied into a workspace, so it is missing there.
        if isinstance(error, FileNotFoundError) or error.errno == errno.EPERM:
            reason = "No such file or folder, or it is off limits (outside the project, ignored by git, or a secret)"
        elif isinstance(error, IsADirectoryError):
            reason = "it is not a file: list_files shows what there is"
        elif error.errno == errno.EFBIG:
            reason = f"it is larger than {MAX_FILE_BYTES >> 20} MiB"
        else:
            reason = str(error.strerror)
        raise ToolError(f"{clip(path, 1000)}: {reason}") from None
