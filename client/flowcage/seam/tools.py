"""The tools that a host lists for its scripts, which call them as `tools.NAME({...})`."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from flowcage.seam.errors import misconfigured
from flowcage.seam.text import one_line
from flowcage.seam.tool_definitions import ToolDefinition, ToolServer

_NAME = re.compile(r"(?!__)[A-Za-z_][A-Za-z0-9_]{0,63}")
# JavaScript looks these up by itself, so the runner never sends them to the host.
RESERVED_NAMES = {
    *("then", "toJSON", "constructor", "toString", "toLocaleString", "valueOf"),
    *("hasOwnProperty", "isPrototypeOf", "propertyIsEnumerable"),
}


class ScriptTool:
    """A tool for scripts, with settings. A plain function in `tools=[...]` stands for `ScriptTool(function)`.

    Args:
        tool: A function, plain or async. With `server`, the name of one of that MCP server's tools.
        name: What scripts call it. By default the tool's own name, with `_` for a dot or a dash.
        approve: Every call waits until a person agrees.
        timeout_seconds: The call throws after this long. The wait for a person does not count.

    Raises:
        WorkflowError: For a bad name or setting, or a parameter that JSON cannot give.
    """

    def __init__(
        self,
        tool: Callable[..., Any] | str,
        *,
        server: ToolServer | None = None,
        name: str | None = None,
        approve: bool = False,
        timeout_seconds: float = 600,
    ) -> None:
        if not isinstance(server, ToolServer | None):
            raise misconfigured(f"a tool's server must be an McpServer(...), not {type(server).__name__}")
        if not (callable(tool) if server is None else isinstance(tool, str)):
            raise misconfigured(
                f"a tool for scripts is a function, or ScriptTool('NAME', server=McpServer(...)) for each of a "
                f"server's tools that they may call; this is of type {type(tool).__name__}"
            )
        self.name = _checked_name(_own_name(tool) if name is None else name)
        if type(approve) is not bool:
            raise misconfigured(f"the tool {self.name}: approve must be True or False, not {approve!r}")
        if type(timeout_seconds) not in (int, float) or not 0 < timeout_seconds < math.inf:
            raise misconfigured(f"the tool {self.name}: timeout_seconds must be above 0, not {timeout_seconds!r}")
        self.approve = approve
        self.timeout_seconds = timeout_seconds
        self.server = server
        self.source: ToolDefinition | str
        """A function's definition, or the server's name for the tool."""
        if isinstance(tool, str):
            self.source = tool
        else:
            from flowcage.seam.function_tools import define_function

            self.source = define_function(self.name, tool)

    def __repr__(self) -> str:
        return f"<ScriptTool {self.name}>"


Tools = Sequence[Callable[..., Any] | ScriptTool]
"""What an engine or a scope takes as its tools."""


def checked_tools(given: Tools) -> tuple[ScriptTool, ...]:
    if not isinstance(given, Iterable) or isinstance(given, str | Mapping | ToolServer):
        raise misconfigured(f"tools must be a list of functions and ScriptTools, not {type(given).__name__}")
    tools: dict[str, ScriptTool] = {}
    for each in given:
        tool = each if isinstance(each, ScriptTool) else ScriptTool(each)
        if tool.name in tools:
            raise misconfigured(f"two tools are named {tool.name}: give one another name, with ScriptTool(name=...)")
        tools[tool.name] = tool
    return tuple(tools.values())


def _own_name(tool: Any) -> str:
    if isinstance(tool, str):
        return re.sub(r"[.-]", "_", tool)
    # A partial has its function's name, and a callable object its class's.
    function = getattr(tool, "func", tool)
    return str(getattr(function, "__name__", type(function).__name__))


def _checked_name(name: object) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)) or name in RESERVED_NAMES:
        raise misconfigured(
            f"a script cannot call a tool named {one_line(repr(name), 100)}: give it a name of up to 64 ASCII letters, "
            "digits and underscores that JavaScript's objects do not have, with ScriptTool(name=...)"
        )
    return name
