"""The tools that read a workspace. The methods' docstrings are what the model is told."""

import io
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import Annotated, Any

import anyio
import re2  # type: ignore[import-untyped]
from pydantic import Field

from flowcage.providers.model.confined import ConfinedFolder
from flowcage.providers.model.file_text import MAX_OUTPUT, as_text, numbered_lines
from flowcage.providers.model.tool_errors import ToolError
from flowcage.seam.text import clip, well_formed

_SCAN_SECONDS = 10
_SEARCHED_LINE_BYTES = 20_000

_Pattern = Annotated[str, Field(max_length=1000)]


class FolderReader:
    def __init__(self, folder: ConfinedFolder) -> None:
        self._folder = folder

    @property
    def tools(self) -> list[Callable[..., Any]]:
        return [self.list_files, self.read_file, self.search_files]

    async def list_files(self, path: str = ".", glob: _Pattern = "*") -> str:
        """List the files under a folder of the workspace, at any depth, except those that git ignores.

        Args:
            path: The folder, relative to the workspace's root.
            glob: Keep only the files whose name or path matches, such as `*.py`.
        """
        return await _gather(self._files(path, glob), iter, "no files")

    async def read_file(self, path: str, start_line: Annotated[int, Field(ge=1, le=2**31)] = 1) -> str:
        """Read a text file of the workspace. Each line comes after its number and a tab.

        Args:
            path: The file, relative to the workspace's root.
            start_line: The first line to show. A long file comes in parts.
        """
        return numbered_lines(await self._folder.read(path), start_line)

    async def search_files(self, pattern: _Pattern, path: str = ".", glob: _Pattern = "*") -> str:
        """Find the lines of the workspace's text files that match a regular expression, as `path:line:text`.

        Args:
            pattern: RE2 syntax, which has no lookaround or backreferences. Begin with `(?i)` to ignore case.
            path: The folder or file to search, relative to the workspace's root.
            glob: Search only the files whose name or path matches, such as `*.py`.
        """
        return await _gather(self._files(path, glob), partial(self._matches, pattern, _Deadline()), "no matches")

    async def _files(self, path: str, glob: str) -> list[str]:
        glob = plain_glob(glob)
        files = await self._folder.files(path)
        return await anyio.to_thread.run_sync(_matching, files, glob, _Deadline())

    def _matches(self, pattern: str, deadline: "_Deadline", files: list[str]) -> Iterator[str]:
        regex = _compile(pattern)
        unread = 0
        for file in files:
            deadline.check()
            try:
                data = self._folder.read_listed(file)
            except ToolError:
                unread += 1
                continue
            for number, line in enumerate(io.BytesIO(data), 1):
                deadline.check()
                if regex.search(line[:_SEARCHED_LINE_BYTES].rstrip(b"\r\n")):
                    yield f"{file}:{number}:{clip(as_text(line), 300)}"
        if unread:
            yield f"[files not searched, being binary, not UTF-8, too large or unreadable: {unread}]"


def _matching(files: list[str], glob: str, deadline: "_Deadline") -> list[str]:
    kept = []
    for file in files:
        deadline.check()
        if fnmatchcase(file, glob) or fnmatchcase(file, f"*/{glob}"):
            kept.append(file)
    return kept


def plain_glob(glob: str) -> str:
    """For fnmatch and for git, where `*` crosses folders already, and `**/` would demand at least one."""
    if re.search(r"\{[^{},]*,[^{}]*\}", glob):
        raise ToolError("a glob cannot list choices in braces: make one call for each")
    return glob.removeprefix("./").removeprefix("**/").replace("**/", "*") or "*"


class _Deadline:
    """Lets a scan in a worker thread be stopped, by the clock or by the child's cancellation."""

    def __init__(self) -> None:
        self._next_look = time.monotonic()
        self._end = self._next_look + _SCAN_SECONDS

    def check(self) -> None:
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + 0.02
            anyio.from_thread.check_cancelled()
            if now > self._end:
                raise TimeoutError


async def _gather(finding: Awaitable[list[str]], lines_of: Callable[[list[str]], Iterator[str]], if_none: str) -> str:
    kept: list[str] = []

    def collect(files: list[str]) -> None:
        room = MAX_OUTPUT
        for line in lines_of(files):
            room -= len(line) + 1
            if room < 0:
                kept.append("[there is more: narrow the path, the glob or the pattern]")
                break
            kept.append(line)

    try:
        with anyio.fail_after(_SCAN_SECONDS):
            files = await finding
        await anyio.to_thread.run_sync(collect, files)
    except TimeoutError:
        kept.append(f"[stopped after {_SCAN_SECONDS} s: narrow the path or the glob]")
    return "\n".join(kept) or f"[{if_none}]"


def _compile(pattern: str) -> Any:
    """RE2 matches in linear time and releases the GIL; Python's `re` does neither."""
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.max_mem = 1 << 20
    try:
        return re2.compile(well_formed(pattern).encode(), options)
    except re2.error as error:
        raise ToolError(f"the pattern is not valid RE2: {as_text(error.args[0])}") from None
