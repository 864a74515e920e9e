"""The tools, for the OpenAI Agents SDK."""

from typing import Any

import agents
from agents.tool_context import ToolContext

from flowcage.tool.base import Tool, with_companions


def as_tools(*tools: Tool) -> list[agents.Tool]:
    """Adapt tools and their companions for `Agent(tools=...)`. A child's `parent` is the call's `ToolContext`."""
    return [_adapt(tool) for tool in with_companions(tools).values()]


def _adapt(tool: Tool) -> agents.FunctionTool:
    async def call(context: ToolContext[Any], arguments: str) -> str:
        result = await tool.call(arguments, parent=context)
        # The SDK has no error flag, and an exception would end the parent's run.
        return f"Error: {result.text}" if result.is_error else result.text

    # A strict schema cannot describe the free-form `args`.
    return agents.FunctionTool(tool.name, tool.description, tool.input_schema, call, strict_json_schema=False)
