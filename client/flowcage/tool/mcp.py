"""The tools, as an MCP server."""

import asyncio
import itertools
from collections.abc import Coroutine
from importlib.metadata import version
from typing import Any

import anyio

from flowcage.seam.errors import needs_extra
from flowcage.seam.text import one_line
from flowcage.tool.base import Tool, ToolResult, with_companions

with needs_extra("mcp", "the MCP server"):
    from mcp import MCPError, types
    from mcp.server import Server, ServerRequestContext
    from starlette.requests import Request

_CLAUDE_CODE_CHARS = 50_000


def as_server(*tools: Tool) -> Server[Any]:
    """Build an MCP server for tools and their companions. Their usage policies are its instructions."""
    offered = with_companions(tools)

    async def list_tools(context: ServerRequestContext[Any], params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_listing(tool) for tool in offered.values()])

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if params.name not in offered:
            message = f"there is no tool {one_line(params.name, 80)!r}; there are: {', '.join(offered)}"
            raise MCPError(types.INVALID_PARAMS, message)
        # The protocol wants a number that rises with every report, and a script's total is not known in advance.
        reports = itertools.count(1)
        answering = offered[params.name].call(
            params.arguments or {}, on_progress=lambda line: context.session.report_progress(next(reports), None, line)
        )
        result = await _while_connected(context, answering)
        return types.CallToolResult(
            content=[types.TextContent(text=result.text)], structured_content=result.data, is_error=result.is_error
        )

    return Server(
        "flowcage",
        version=version("flowcage"),
        instructions="\n\n".join(tool.usage_policy for tool in offered.values() if tool.usage_policy),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


async def _while_connected(
    context: ServerRequestContext[Any], answering: Coroutine[Any, Any, ToolResult]
) -> ToolResult:
    """Await the answer, but cancel it if the HTTP client disconnects.

    Versions of MCP before 2026 keep such a call going, though nobody can get its answer.
    """
    request = context.request
    # Only a server with an event store has `close_sse_stream`, and there the client may come back for the answer.
    if not isinstance(request, Request) or context.close_sse_stream is not None:
        return await answering
    with anyio.CancelScope() as scope:
        watching = asyncio.create_task(_cancel_on_disconnect(request, scope))
        try:
            return await answering
        finally:
            watching.cancel()
    raise MCPError(types.CONNECTION_CLOSED, "the client has gone")


async def _cancel_on_disconnect(request: Request, scope: anyio.CancelScope) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    scope.cancel()


def _listing(tool: Tool) -> types.Tool:
    annotations = types.ToolAnnotations(read_only_hint=tool.read_only)
    # Without this, Claude Code moves a longer answer than its own limit to a file.
    is_longer = (tool.max_result_chars or 0) > _CLAUDE_CODE_CHARS
    meta = {"anthropic/maxResultSizeChars": tool.max_result_chars} if is_longer else None
    return types.Tool(
        name=tool.name, description=tool.description, input_schema=tool.input_schema, annotations=annotations, meta=meta
    )
