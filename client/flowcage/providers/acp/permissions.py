"""Which of an agent's requests for permission are granted."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Literal

from flowcage.providers.capture import CAPTURE_TOOL
from flowcage.providers.tool_rules import our_name

Permissions = Literal["deny", "read", "edit", "allow"]

CAPTURE_SERVER = "flowcage"

_READING_KINDS = {"read", "search", "think"}
EDITING_KINDS = {"edit", "delete", "move"}
_TOOLS_OF_KIND = {
    **dict.fromkeys(("read", "search"), frozenset({"read_file", "list_files", "search_files"})),
    **dict.fromkeys(EDITING_KINDS, frozenset({"edit_file", "write_file", "notebookedit"})),
    "execute": frozenset({"shell"}),
    "fetch": frozenset({"webfetch", "websearch"}),
}
_DECORATION = rf"(?:{CAPTURE_SERVER}|mcp|server|tool)"
_CAPTURE_NAME = re.compile(
    rf"(?:{_DECORATION}[_.:/ -]{{1,3}})*{CAPTURE_TOOL}(?: \((?:{_DECORATION} ?)+\))?", re.IGNORECASE
)


def is_listed(tools: Sequence[str] | None, kind: str | None, name: str) -> bool:
    """Whether an agent type's `tools` allow a call. A rule for only some uses, like `Bash(git:*)`, allows none."""
    if tools is None or kind == "think":
        return True
    listed = {our_name(tool) for tool in tools}
    if kind in _TOOLS_OF_KIND:
        return bool(listed & _TOOLS_OF_KIND[kind])
    word = our_name(name.partition(" ")[0])
    return any(
        fnmatchcase(word, tool) or (tool.startswith("mcp__") and word.startswith(f"{tool}__")) for tool in listed
    )


def grants(permissions: Permissions, kind: str | None) -> bool:
    kinds = {"read": _READING_KINDS, "edit": _READING_KINDS | EDITING_KINDS}.get(permissions, set())
    return permissions == "allow" or kind in kinds


def is_capture_tool(kind: str | None, name: str, *, is_mcp: bool = False) -> bool:
    """Whether a tool call is to the tool that takes the structured answer.

    Each agent decorates an MCP tool's name in its own way, and a shell command that only mentions the name must not
    match. `is_mcp` says that the agent marked the call as an MCP call, since Codex gives those a command's kind.
    """
    return (is_mcp or kind in (None, "other")) and _CAPTURE_NAME.fullmatch(name) is not None
