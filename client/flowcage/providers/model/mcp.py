"""The tools of an MCP server, for as long as one child lives."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from mcp import Client, MCPError, types
from pydantic_ai.tools import ToolDefinition

from flowcage.providers.mcp_client import call_tool, mcp_session, result_text
from flowcage.providers.model.settings import McpServer
from flowcage.providers.model.tools import ChildTool, ToolError, portable_name
from flowcage.schemas.portable import portable
from flowcage.seam.keys import Redactor

_CALL_SECONDS = 600


@asynccontextmanager
async def mcp_tools(server: McpServer, key: str | None, redactor: Redactor) -> AsyncIterator[list[ChildTool]]:
    """Connects to `server`, and gives its tools. Leaving closes the session and ends the server's process."""
    session = mcp_session(server, key, redactor, call_seconds=_CALL_SECONDS, setting="its entry in mcp_servers")
    async with session as (client, listed):
        server_name = portable_name(server.name or getattr(client.server_info, "name", "") or "mcp")
        yield [_as_tool(client, server_name, tool) for tool in listed]


def _as_tool(client: Client, server_name: str, listed: types.Tool) -> ChildTool:
    async def run(arguments: dict[str, Any]) -> str:
        try:
            result = await call_tool(client, listed.name, arguments, _CALL_SECONDS)
        except MCPError as error:
            if error.code == types.INVALID_PARAMS:
                raise ToolError(error.message) from None
            raise
        if result.is_error:
            raise ToolError(result_text(result))
        return result_text(result)

    schema, _ = portable(listed.input_schema)
    definition = ToolDefinition(
        name=portable_name(listed.name), description=listed.description, parameters_json_schema=schema
    )
    return ChildTool(definition, run, server_name, listed.name)
