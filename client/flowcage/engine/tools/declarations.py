"""The host's tools in TypeScript, for an editor or for a model that writes scripts."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakKeyDictionary

from flowcage.engine.tools.catalog import Catalog
from flowcage.schemas.typescript import comment, type_of
from flowcage.seam.tool_definitions import ToolDefinition
from flowcage.seam.tools import ScriptTool

_NEEDS_APPROVAL = "Each call waits until a person agrees, and throws if they refuse."
_declared: WeakKeyDictionary[ScriptTool, str] = WeakKeyDictionary()


def declare_tools(tools: Sequence[ScriptTool]) -> str:
    """Gives `interface Tools`, which adds to the empty one in hooks.d.ts.

    The first time for a tool of an MCP server, this blocks while the server is started, asked for its list and ended.
    """
    if new := [tool for tool in tools if tool not in _declared]:
        # In a thread, because the caller's may be running a loop.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, _declare(new)).result()
    return f"interface Tools {{\n{''.join(_declared[tool] for tool in tools)}}}"


async def _declare(tools: list[ScriptTool]) -> None:
    catalog = Catalog(tools)
    try:
        for tool in tools:
            _declared[tool] = _method(tool, await catalog.define(tool))
    finally:
        await catalog.close()


def _method(tool: ScriptTool, definition: ToolDefinition) -> str:
    about = "\n".join(filter(None, [_NEEDS_APPROVAL if tool.approve else "", definition.description]))
    mark = "" if definition.input_schema.get("required") else "?"
    takes, gives = type_of(definition.input_schema, "  "), type_of(definition.output_schema or {}, "  ")
    # Unquoted, `new` would declare a constructor.
    name = '"new"' if tool.name == "new" else tool.name
    return f"{comment(about, '  ')}  {name}(args{mark}: {takes}): Promise<{gives}>;\n"
