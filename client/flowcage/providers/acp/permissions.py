"""Which of an agent's requests for permission are granted."""

import re
from typing import Literal

from flowcage.providers.agent_types import AgentType

Permissions = Literal["deny", "read", "edit", "allow"]

CAPTURE_SERVER = "flowcage"
CAPTURE_TOOL = "structured_output"

_READING_KINDS = {"read", "search", "think"}
EDITING_KINDS = {"edit", "delete", "move"}
_READING_TOOLS = {"Read", "Glob", "Grep", "LS"}


def narrowed(permissions: Permissions, agent_type: AgentType) -> Permissions:
    """An agent type that has only reading tools is granted no more than reading."""
    only_reads = agent_type.tools is not None and _READING_TOOLS.issuperset(agent_type.tools)
    return "read" if only_reads and permissions != "deny" else permissions


def grants(permissions: Permissions, kind: str | None) -> bool:
    kinds = {"read": _READING_KINDS, "edit": _READING_KINDS | EDITING_KINDS}.get(permissions, set())
    return permissions == "allow" or kind in kinds


def is_capture_tool(kind: str | None, name: str) -> bool:
    """Agents decorate an MCP tool's name each in their own way. A command that only mentions it is not the tool."""
    before, found, after = name.lower().partition(CAPTURE_TOOL)
    decoration = set(re.findall(r"[^\W_]+", f"{before} {after}"))
    return kind in (None, "other") and bool(found) and decoration <= {CAPTURE_SERVER, "mcp", "server", "tool"}
