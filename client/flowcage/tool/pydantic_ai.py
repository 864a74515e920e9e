"""The tools, for pydantic-ai."""

from typing import Any

import pydantic_ai

from flowcage.tool.base import Tool, with_companions


def as_tools(*tools: Tool) -> list[pydantic_ai.Tool[Any]]:
    """Adapt tools and their companions for `Agent(tools=...)`. A child's `parent` is the call's `RunContext`."""
    return [_adapt(tool) for tool in with_companions(tools).values()]


def _adapt(tool: Tool) -> pydantic_ai.Tool[Any]:
    async def call(context: pydantic_ai.RunContext[Any], /, **arguments: Any) -> str:
        result = await tool.call(arguments, parent=context)
        if result.is_error:
            # ModelRetry would, by default, end the parent's run at its second mistake.
            raise pydantic_ai.ToolFailed(result.text)
        return result.text

    adapted = pydantic_ai.Tool[Any].from_schema(call, tool.name, tool.description, tool.input_schema, takes_ctx=True)
    # A strict schema cannot describe the free-form `args`.
    adapted.strict = False
    return adapted
