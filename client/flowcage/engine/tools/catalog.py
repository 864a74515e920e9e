"""Finds the definition of each listed tool, and keeps the connections to MCP servers that this takes."""

import asyncio
from collections.abc import Mapping, Sequence

from flowcage.seam.errors import ErrorCode, WorkflowError, invalid, nearest
from flowcage.seam.text import one_line
from flowcage.seam.tool_definitions import ToolDefinition, ToolServer
from flowcage.seam.tools import ScriptTool


class Catalog:
    """A server is started for the first of its tools that is looked up, and serves all of them until `close`."""

    def __init__(self, tools: Sequence[ScriptTool]) -> None:
        self._tools = {tool.name: tool for tool in tools}
        self._connections: dict[str, _Connection] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def find(self, name: str) -> ScriptTool:
        if name not in self._tools:
            raise invalid(
                f"there is no such tool; did you mean {nearest(name[:200], self._tools)}? "
                f"The host has listed: {', '.join(self._tools)}"
            )
        return self._tools[name]

    async def define(self, tool: ScriptTool) -> ToolDefinition:
        if not isinstance(tool.source, str):
            return tool.source
        assert tool.server is not None
        offered = await self._connection_to(tool.server).tools()
        if tool.source not in offered:
            has = one_line(", ".join(offered), 1000) or "none"
            message = f"the MCP server has no tool {tool.source!r}: correct the host's list. Its tools are: {has}"
            raise WorkflowError(ErrorCode.CONFIG_INVALID, message)
        return offered[tool.source]

    async def close(self) -> None:
        for connection in self._connections.values():
            connection.close()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _connection_to(self, server: ToolServer) -> "_Connection":
        key = server.model_dump_json()
        if key not in self._connections or self._connections[key].is_closed:
            connection = self._connections[key] = _Connection(server)
            self._tasks.add(connection.task)
            connection.task.add_done_callback(self._tasks.discard)
        return self._connections[key]


class _Connection:
    """A task of its own holds it, since the client must be left in the task that entered it."""

    def __init__(self, server: ToolServer) -> None:
        self._closing = asyncio.Event()
        self._settled = asyncio.Event()
        self._tools: Mapping[str, ToolDefinition] | None = None
        self._failure: Exception = ConnectionError("the connection to the MCP server was closed")
        self.task = asyncio.create_task(self._hold(server))

    @property
    def is_closed(self) -> bool:
        return self._closing.is_set() or self.task.done()

    async def tools(self) -> Mapping[str, ToolDefinition]:
        await self._settled.wait()
        if self._tools is None:
            raise self._failure
        return self._tools

    def close(self) -> None:
        self._closing.set()
        if not self._settled.is_set():
            self._settled.set()
            self.task.cancel()

    async def _hold(self, server: ToolServer) -> None:
        try:
            async with server.connect(self.close) as self._tools:
                self._settled.set()
                await self._closing.wait()
        except Exception as error:
            self._failure = error
        finally:
            self._settled.set()
