"""The MCP server through which one session hands over its structured answer."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, cast

import anyio
from acp.schema import McpServerStdio
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

from flowcage.providers.acp import relay
from flowcage.providers.acp.permissions import CAPTURE_SERVER
from flowcage.providers.capture import CAPTURE_TOOL, Capture, capture_tool
from flowcage.providers.sockets import serving
from flowcage.seam.connections import Connection
from flowcage.seam.limits import MIB, Limits
from flowcage.seam.temporary import temporary_folder
from flowcage.seam.text import as_json, well_formed
from flowcage.seam.workspace import WorkspaceView

INSTRUCTION = (
    f"Give your answer by calling the `{CAPTURE_TOOL}` tool of the `{CAPTURE_SERVER}` MCP server, as your last step. "
    "Only that call counts: nobody reads what you write outside it."
)
# Of what an image may have, only bash can open a connection. Without it the answer is read from the agent's message.
_RELAY = 'exec 3<>"/dev/tcp/127.0.0.1/$0" || exit; cat <&3 & cat >&3; kill $!'
_MOST_CONNECTIONS = 2


class CaptureServer:
    """Serves the tool that takes the answer. `on_settled` runs after the first valid call, or after the last try."""

    def __init__(self, capture: Capture, limits: Limits, on_settled: Callable[[], Awaitable[None]]) -> None:
        # In JSON, an agent may escape every character, as six bytes.
        self._longest_message = 6 * limits.max_value_bytes + MIB
        self.capture = capture
        self.was_listed = False
        self._on_settled = on_settled
        self._one_at_a_time = anyio.Lock()
        self._connections = 0

    @asynccontextmanager
    async def serve(self, view: WorkspaceView | None) -> AsyncIterator[McpServerStdio]:
        """Yields the command of a relay from stdio to this server. Every ACP agent supports that one transport."""
        if view is not None:
            async with view.listen(self._serve_connection) as port:
                arguments = ["-c", 'exec bash -c "$0" "$1"', _RELAY, str(port)]
                yield McpServerStdio(name=CAPTURE_SERVER, command="/bin/sh", args=arguments, env=[])
            return
        # The socket's private folder keeps other users out.
        with temporary_folder() as folder:
            path = str(folder / "capture")
            async with serving(partial(asyncio.start_unix_server, path=path), self._serve_connection):
                arguments = ["-I", "-S", relay.__file__, path]
                yield McpServerStdio(name=CAPTURE_SERVER, command=sys.executable, args=arguments, env=[])

    async def _serve_connection(self, connection: Connection) -> None:
        if self._connections >= _MOST_CONNECTIONS:
            return
        server: Server[Any] = Server(CAPTURE_SERVER, on_list_tools=self._list_tools, on_call_tool=self._call_tool)
        lines = cast("anyio.AsyncFile[str]", _Lines(connection, self._longest_message))
        self._connections += 1
        try:
            async with stdio_server(lines, lines) as (incoming, outgoing):
                await server.run(incoming, outgoing, server.create_initialization_options())
        finally:
            self._connections -= 1

    async def _list_tools(self, context: object, params: object) -> types.ListToolsResult:
        self.was_listed = True
        schema, description = capture_tool(self.capture.schema)
        # Codex asks permission for any tool that does not say that it changes nothing.
        hints = types.ToolAnnotations(read_only_hint=True, open_world_hint=False)
        tool = types.Tool(name=CAPTURE_TOOL, description=description, input_schema=schema, annotations=hints)
        return types.ListToolsResult(tools=[tool])

    async def _call_tool(self, context: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        if params.name != CAPTURE_TOOL:
            return _result(f"The only tool here is {CAPTURE_TOOL}.", is_error=True)
        async with self._one_at_a_time:
            if self.capture.is_settled:
                return _result("Your task is over. Stop now.", is_error=True)
            correction = await self.capture.offer(as_json(params.arguments or {}))
            if self.capture.is_settled:
                await self._on_settled()
        return _result(well_formed(correction or "Recorded. Stop now."), is_error=correction is not None)


def _result(text: str, *, is_error: bool) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=is_error)


class _Lines:
    """As much of a text file as the MCP SDK's stdio transport uses."""

    def __init__(self, connection: Connection, longest: int) -> None:
        self._connection = connection
        self._longest = longest

    async def __aiter__(self) -> AsyncIterator[str]:
        unended = bytearray()
        with suppress(OSError):
            while len(unended) <= self._longest and (data := await self._connection.read()):
                unended += data
                if b"\n" in data:
                    *lines, unended = unended.split(b"\n")
                    for line in lines:
                        yield line.decode(errors="replace")

    async def write(self, text: str) -> None:
        with suppress(OSError):
            await self._connection.write(text.encode())

    async def flush(self) -> None:
        """Does nothing, since `write` has no buffer."""
