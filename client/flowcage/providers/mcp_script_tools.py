"""The tools of an MCP server, as scripts call them."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cache, partial
from typing import Any

from mcp import Client, MCPError, types

from flowcage.providers.mcp_client import ServerAddress, call_tool, mcp_session, result_text
from flowcage.schemas.replies import violations
from flowcage.schemas.vetting import vet_schema
from flowcage.seam.errors import ErrorCode, WorkflowError
from flowcage.seam.keys import Redactor
from flowcage.seam.tool_definitions import BadArguments, Invocation, ToolDefinition

_FAULTS_SHOWN = 10
_MOST_SCHEMA_NODES = 20_000
# The engine enforces each tool's own `timeout_seconds`.
_NO_TIMEOUT = 10**9
# With one of these, a schema may allow names that its `properties` lacks.
_MORE_NAMES = {"additionalProperties", "patternProperties", "unevaluatedProperties", "allOf", "anyOf", "oneOf", "$ref"}


@asynccontextmanager
async def script_tools(
    server: ServerAddress, key: str | None, redactor: Redactor, on_lost: Callable[[], object]
) -> AsyncIterator[dict[str, ToolDefinition]]:
    setting = "its McpServer(...), or its table under tool_servers"
    async with mcp_session(server, key, redactor, call_seconds=None, setting=setting) as (client, listed):
        yield {tool.name: _define(client, tool, on_lost) for tool in listed}


def _define(client: Client, tool: types.Tool, on_lost: Callable[[], object]) -> ToolDefinition:
    schema = tool.input_schema
    if "properties" in schema and not _MORE_NAMES & schema.keys():
        # Most servers would ignore a misspelt argument.
        schema = schema | {"additionalProperties": False}

    @cache
    def vet() -> None:
        try:
            vet_schema(schema, _MOST_SCHEMA_NODES)
        except WorkflowError as error:
            message = f"its arguments cannot be checked against the MCP server's schema, so it is not called: {error}"
            raise WorkflowError(ErrorCode.UNSUPPORTED_SCHEMA, message) from None

    async def bind(arguments: dict[str, Any]) -> Invocation:
        vet()
        if faults := await violations(schema, arguments):
            raise BadArguments("; ".join(faults[:_FAULTS_SHOWN]))
        return partial(call, arguments)

    async def call(arguments: dict[str, Any]) -> Any:
        try:
            result = await call_tool(client, tool.name, arguments, _NO_TIMEOUT)
        except MCPError as error:
            if error.code == types.CONNECTION_CLOSED:
                on_lost()
            raise
        if result.is_error:
            raise WorkflowError(ErrorCode.AGENT_RESULT, result_text(result))
        return result_text(result) if result.structured_content is None else result.structured_content

    return ToolDefinition(tool.description or "", schema, tool.output_schema or {"type": "string"}, bind)
