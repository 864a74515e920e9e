"""A session with an MCP server, for a model's child or for a script's tools."""

import json
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Protocol, TextIO
from urllib.parse import urlsplit

import httpx2
from mcp import Client, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from flowcage.models.proxies import proxy_for
from flowcage.seam.agents import current_request
from flowcage.seam.errors import ErrorCode, WorkflowError, describe
from flowcage.seam.keys import Redactor
from flowcage.seam.text import one_line

_START_SECONDS = 60
_STDERR_READ = 1 << 16
_STDERR_SHOWN = 500


class ServerAddress(Protocol):
    """The fields of `McpServer`, which imports this module when it connects."""

    @property
    def command(self) -> str | None: ...
    @property
    def args(self) -> tuple[str, ...]: ...
    @property
    def env(self) -> dict[str, str]: ...
    @property
    def cwd(self) -> Path | None: ...
    @property
    def url(self) -> str | None: ...
    @property
    def api_key_env(self) -> str | None: ...


@asynccontextmanager
async def mcp_session(
    server: ServerAddress, key: str | None, redactor: Redactor, *, call_seconds: float | None, setting: str
) -> AsyncIterator[tuple[Client, list[types.Tool]]]:
    """Connects to `server`, and lists its tools. Leaving closes the session and ends the server's process.

    `setting` is what the user should check if the server does not start.
    """
    stack = AsyncExitStack()
    try:
        # Not the host's stderr: a server may log a script's text, and a terminal would obey its escape sequences.
        stderr = stack.enter_context(TemporaryFile("a+"))  # noqa: SIM115
        try:
            client = await _connect(server, key, stderr, call_seconds, stack)
            tools = [listed async for listed in _list_tools(client)]
        except Exception as error:
            name = server.command or urlsplit(server.url or "").hostname
            reason = redactor.error(describe(error)) + _stderr_tail(stderr, redactor)
            message = f"the MCP server {name} did not start ({reason}): check {setting}"
            raise WorkflowError(ErrorCode.AGENT_START, message) from None
        yield client, tools
    finally:
        # Not `async with`: the client's task groups would wrap the child's own exception in a group.
        await stack.aclose()


async def call_tool(client: Client, name: str, arguments: dict[str, Any], seconds: float) -> types.CallToolResult:
    meta: Any = {"flowcage/toolCallKey": current_request().tool_call_key}
    return await client.call_tool(name, arguments, read_timeout_seconds=seconds, meta=meta)


def result_text(result: types.CallToolResult) -> str:
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(_block_text(block) for block in result.content)


def _stderr_tail(stderr: TextIO, redactor: Redactor) -> str:
    start = max(0, os.fstat(stderr.fileno()).st_size - _STDERR_READ)
    said = redactor.error(os.pread(stderr.fileno(), _STDERR_READ, start).decode(errors="replace")).strip()
    return f"; it said: {one_line(said[-_STDERR_SHOWN:], _STDERR_SHOWN)}" if said else ""


async def _connect(
    server: ServerAddress, key: str | None, stderr: TextIO, call_seconds: float | None, stack: AsyncExitStack
) -> Client:
    transport: Any
    if server.command is not None:
        inherited = {server.api_key_env: key} if server.api_key_env and key else {}
        command = StdioServerParameters(
            command=server.command, args=list(server.args), env=server.env | inherited, cwd=server.cwd
        )
        transport = stdio_client(command, stderr)
    else:
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        timeout = httpx2.Timeout(_START_SECONDS, read=call_seconds)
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


def _block_text(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.EmbeddedResource) and isinstance(block.resource, types.TextResourceContents):
        return block.resource.text
    return f"[{block.type} content left out: only text is passed on]"
