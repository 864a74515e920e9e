"""Which of an agent's requests for permission are granted."""

import re
from typing import Literal

from flowcage.providers.agent_types import AgentType
from flowcage.providers.capture import CAPTURE_TOOL

Permissions = Literal["deny", "read", "edit", "allow"]

CAPTURE_SERVER = "flowcage"

_READING_KINDS = {"read", "search", "think"}
EDITING_KINDS = {"edit", "delete", "move"}
_READING_TOOLS = {"Read", "Glob", "Grep", "LS"}
_DECORATION = rf"(?:{CAPTURE_SERVER}|mcp|server|tool)"
_CAPTURE_NAME = re.compile(
    rf"(?:{_DECORATION}[_.:/ -]{{1,3}})*{CAPTURE_TOOL}(?: \((?:{_DECORATION} ?)+\))?", re.IGNORECASE
)


def narrowed(permissions: Permissions, agent_type: AgentType) -> Permissions:
    """An agent type that has only reading tools is granted no more than reading."""
    only_reads = agent_type.tools is not None and _READING_TOOLS.issuperset(agent_type.tools)
    return "read" if only_reads and permissions != "deny" else permissions


def grants(permissions: Permissions, kind: str | None) -> bool:
    kinds = {"read": _READING_KINDS, "edit": _READING_KINDS | EDITING_KINDS}.get(permissions, set())
    return permissions == "allow" or kind in kinds


def is_capture_tool(kind: str | None, name: str) -> bool:
    """Agents decorate an MCP tool's name each in their own way. A command that only mentions it is not the tool."""
    return kind in (None, "other") and _CAPTURE_NAME.fullmatch(name) is not None
