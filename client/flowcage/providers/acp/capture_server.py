"""The MCP server through which one session hands over its structured answer."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import anyio
from acp.schema import McpServerStdio
from anyio.abc import SocketStream
from anyio.streams.buffered import BufferedByteReceiveStream
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

from flowcage.providers.acp import relay
from flowcage.providers.acp.permissions import CAPTURE_SERVER
from flowcage.providers.capture import CAPTURE_TOOL, Capture, capture_tool
from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.limits import MIB, Limits
from flowcage.seam.text import as_json, well_formed

INSTRUCTION = (
    f"Give your answer by calling the `{CAPTURE_TOOL}` tool of the `{CAPTURE_SERVER}` MCP server, as your last step. "
    "Only that call counts: nobody reads what you write outside it."
)


class CaptureServer:
    """Serves the tool that takes the answer. `on_settled` runs after the first valid call, or after the last try."""

    def __init__(self, capture: Capture, limits: Limits, on_settled: Callable[[], Awaitable[None]]) -> None:
        # In JSON, an agent may escape every character, as six bytes.
        self._longest_message = 6 * limits.max_value_bytes + MIB
        self.capture = capture
        self.was_listed = False
        self._on_settled = on_settled
        self._one_at_a_time = anyio.Lock()

    @asynccontextmanager
    async def serve(self) -> AsyncIterator[McpServerStdio]:
        """Listen on a Unix socket, and yield the command of a relay from stdio to it.

        Stdio is the one transport that every ACP agent supports. The socket's private folder keeps other users out.
        """
        with TemporaryDirectory(prefix="flowcage-") as folder:
            path = str(Path(folder, "capture"))
            async with await anyio.create_unix_listener(path) as listener:
                # Not a task group, which would wrap the child's own failure in an exception group.
                serving = asyncio.create_task(listener.serve(self._serve_connection))
                try:
                    arguments = ["-I", "-S", relay.__file__, path]
                    yield McpServerStdio(name=CAPTURE_SERVER, command=sys.executable, args=arguments, env=[])
                finally:
                    serving.cancel()
                    await uninterrupted(asyncio.wait([serving]))

    async def _serve_connection(self, connection: SocketStream) -> None:
        server: Server[Any] = Server(CAPTURE_SERVER, on_list_tools=self._list_tools, on_call_tool=self._call_tool)
        lines = cast("anyio.AsyncFile[str]", _SocketLines(connection, self._longest_message))
        async with connection, stdio_server(lines, lines) as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())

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


class _SocketLines:
    """As much of a text file as the MCP SDK's stdio transport uses."""

    def __init__(self, connection: SocketStream, longest: int) -> None:
        self._connection = connection
        self._longest = longest

    async def __aiter__(self) -> AsyncIterator[str]:
        buffered = BufferedByteReceiveStream(self._connection)
        with suppress(anyio.IncompleteRead, anyio.DelimiterNotFound, anyio.BrokenResourceError):
            while True:
                yield (await buffered.receive_until(b"\n", self._longest)).decode(errors="replace")

    async def write(self, text: str) -> None:
        with suppress(anyio.BrokenResourceError):
            await self._connection.send(text.encode())

    async def flush(self) -> None:
        """Does nothing, since `write` has no buffer."""
