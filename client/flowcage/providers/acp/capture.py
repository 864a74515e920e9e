"""The tool through which one session hands over its structured answer."""

import asyncio
import json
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
from flowcage.providers.acp.permissions import CAPTURE_SERVER, CAPTURE_TOOL
from flowcage.providers.cleanup import uninterrupted
from flowcage.schemas.replies import violations
from flowcage.seam.limits import MIB
from flowcage.seam.text import well_formed

MAX_TRIES = 5
INSTRUCTION = (
    f"Give your answer by calling the `{CAPTURE_TOOL}` tool of the `{CAPTURE_SERVER}` MCP server, as your last step. "
    "Only that call counts: nobody reads what you write outside it."
)
_MAX_MESSAGE_BYTES = 32 * MIB


class Capture:
    """Keeps the first valid call. `on_settled` runs after that call, or after the last try."""

    def __init__(self, schema: dict[str, Any], on_settled: Callable[[], Awaitable[None]]) -> None:
        self._schema = schema
        self._on_settled = on_settled
        self._one_at_a_time = anyio.Lock()
        self.value: dict[str, Any] | None = None
        self.failed_tries = 0
        self.last_faults: list[str] = []
        self.last_text: str | None = None
        self.was_listed = False

    @property
    def is_settled(self) -> bool:
        return self.value is not None or self.failed_tries >= MAX_TRIES

    @asynccontextmanager
    async def serve(self) -> AsyncIterator[McpServerStdio]:
        """Every ACP agent can start a stdio server, and the folder keeps other users away from the socket."""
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
        lines = cast("anyio.AsyncFile[str]", _SocketLines(connection))
        async with connection, stdio_server(lines, lines) as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())

    async def _list_tools(self, context: object, params: object) -> types.ListToolsResult:
        self.was_listed = True
        # MCP's messages are UTF-8, which cannot hold a lone surrogate.
        schema = json.loads(well_formed(json.dumps(self._schema, ensure_ascii=False)))
        description = "Hand over your final answer. The first valid call ends your task."
        return types.ListToolsResult(
            tools=[types.Tool(name=CAPTURE_TOOL, description=description, input_schema=schema)]
        )

    async def _call_tool(self, context: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        if params.name != CAPTURE_TOOL:
            return _result(f"The only tool here is {CAPTURE_TOOL}.", is_error=True)
        async with self._one_at_a_time:
            if self.is_settled:
                return _result("Your task is over. Stop now.", is_error=True)
            arguments = params.arguments or {}
            faults = await violations(self._schema, arguments)
            if faults:
                self.failed_tries += 1
                self.last_faults, self.last_text = faults, json.dumps(arguments, ensure_ascii=False)
            else:
                self.value = arguments
            if self.is_settled:
                await self._on_settled()
        if not faults:
            return _result("Recorded. Stop now.", is_error=False)
        listed = "".join(f"\n- {fault}" for fault in faults)
        left = MAX_TRIES - self.failed_tries
        return _result(f"The arguments do not fit the schema:{listed}\nTries left: {left}.", is_error=True)


def _result(text: str, *, is_error: bool) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=is_error)


class _SocketLines:
    """As much of a text file as the MCP SDK's stdio transport uses."""

    def __init__(self, connection: SocketStream) -> None:
        self._connection = connection

    async def __aiter__(self) -> AsyncIterator[str]:
        buffered = BufferedByteReceiveStream(self._connection)
        with suppress(anyio.IncompleteRead, anyio.DelimiterNotFound, anyio.BrokenResourceError):
            while True:
                yield (await buffered.receive_until(b"\n", _MAX_MESSAGE_BYTES)).decode(errors="replace")

    async def write(self, text: str) -> None:
        with suppress(anyio.BrokenResourceError):
            await self._connection.send(text.encode())

    async def flush(self) -> None:
        """`write` keeps nothing back."""
