"""The tools of an MCP server, for as long as one child lives."""

import json
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from tempfile import TemporaryFile
from typing import Any, TextIO
from urllib.parse import urlsplit

import httpx2
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from pydantic_ai.tools import ToolDefinition

from flowcage.models.proxies import proxy_for
from flowcage.providers.model.settings import McpServer
from flowcage.providers.model.tools import ChildTool, ToolError, portable_name
from flowcage.schemas.portable import portable
from flowcage.seam.agents import current_request
from flowcage.seam.errors import ErrorCode, WorkflowError, describe
from flowcage.seam.keys import Redactor
from flowcage.seam.text import one_line

_START_SECONDS = 60
_CALL_SECONDS = 600
_STDERR_READ = 1 << 16
_STDERR_SHOWN = 500


@asynccontextmanager
async def mcp_tools(server: McpServer, key: str | None, redactor: Redactor) -> AsyncIterator[list[ChildTool]]:
    """Connects to `server`, and gives its tools. Leaving closes the session and ends the server's process."""
    stack = AsyncExitStack()
    try:
        # Not the host's stderr: a server may log a script's text, and a terminal would obey its escape sequences.
        stderr = stack.enter_context(TemporaryFile("a+"))  # noqa: SIM115
        try:
            client = await _connect(server, key, stderr, stack)
            server_name = portable_name(server.name or getattr(client.server_info, "name", "") or "mcp")
            tools = [_as_tool(client, server_name, listed) async for listed in _list_tools(client)]
        except Exception as error:
            name = server.command or urlsplit(server.url or "").hostname
            reason = redactor.error(describe(error)) + _stderr_tail(stderr, redactor)
            message = f"the MCP server {name} did not start ({reason}): check its entry in mcp_servers"
            raise WorkflowError(ErrorCode.AGENT_START, message) from None
        yield tools
    finally:
        # Not `async with`: the client's task groups would wrap the child's own exception in a group.
        await stack.aclose()


def _stderr_tail(stderr: TextIO, redactor: Redactor) -> str:
    start = max(0, os.fstat(stderr.fileno()).st_size - _STDERR_READ)
    said = redactor.error(os.pread(stderr.fileno(), _STDERR_READ, start).decode(errors="replace")).strip()
    return f"; it said: {one_line(said[-_STDERR_SHOWN:], _STDERR_SHOWN)}" if said else ""


async def _connect(server: McpServer, key: str | None, stderr: TextIO, stack: AsyncExitStack) -> Client:
    transport: Any
    if server.command is not None:
        inherited = {server.api_key_env: key} if server.api_key_env and key else {}
        command = StdioServerParameters(command=server.command, args=list(server.args), env=server.env | inherited)
        transport = stdio_client(command, stderr)
    else:
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        timeout = httpx2.Timeout(_START_SECONDS, read=_CALL_SECONDS)
        route = httpx2.AsyncHTTPTransport(proxy=proxy_for(str(server.url)))
        http = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=timeout, transport=route))
        transport = streamable_http_client(str(server.url), http_client=http)
    return await stack.enter_async_context(Client(transport, read_timeout_seconds=_START_SECONDS))


async def _list_tools(client: Client) -> AsyncIterator[types.Tool]:
    cursor = None
    while True:
        page = await client.list_tools(cursor=cursor)
        for tool in page.tools:
            yield tool
        cursor = page.next_cursor
        if not cursor:
            return


def _as_tool(client: Client, server_name: str, listed: types.Tool) -> ChildTool:
    async def run(arguments: dict[str, Any]) -> str:
        meta: Any = {"flowcage/toolCallKey": current_request().tool_call_key}
        try:
            result = await client.call_tool(listed.name, arguments, read_timeout_seconds=_CALL_SECONDS, meta=meta)
        except MCPError as error:
            if error.code == types.INVALID_PARAMS:
                raise ToolError(error.message) from None
            raise
        if result.is_error:
            raise ToolError(_result_text(result))
        return _result_text(result)

    schema, _ = portable(listed.input_schema)
    definition = ToolDefinition(
        name=portable_name(listed.name), description=listed.description, parameters_json_schema=schema
    )
    return ChildTool(definition, run, server_name, listed.name)


def _result_text(result: types.CallToolResult) -> str:
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(_block_text(block) for block in result.content)


def _block_text(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.EmbeddedResource) and isinstance(block.resource, types.TextResourceContents):
        return block.resource.text
    return f"[{block.type} content left out: only text is passed on]"
