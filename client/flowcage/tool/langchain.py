"""The tools, for LangChain and LangGraph."""

from typing import Any

from langchain_core.tools import BaseTool, StructuredTool, ToolException

from flowcage.tool.base import Tool, with_companions


def as_tools(*tools: Tool) -> list[BaseTool]:
    """Adapt tools and their companions for `create_agent(tools=...)`.

    They are async only: use `ainvoke` or `astream`.
    """
    return [_adapt(tool) for tool in with_companions(tools).values()]


def _adapt(tool: Tool) -> BaseTool:
    async def call(**arguments: Any) -> tuple[str, Any]:
        result = await tool.call(arguments)
        if result.is_error:
            raise ToolException(result.text)
        return result.text, result.value

    return StructuredTool(
        name=tool.name,
        description=tool.description,
        args_schema=tool.input_schema,
        coroutine=call,
        response_format="content_and_artifact",
        handle_tool_error=True,
    )
