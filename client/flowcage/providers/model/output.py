"""How a model is asked for a structured answer. pydantic-ai's own output types would rewrite the schema."""

from dataclasses import replace
from typing import Any

from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition

from flowcage.providers.capture import CAPTURE_TOOL, capture_tool
from flowcage.seam.text import as_json


def instruction(schema: dict[str, Any], *, native: bool) -> str:
    if native:
        # A server that constrains decoding does not show the schema to the model.
        return f"Answer with one JSON object, and nothing else, that fits this schema: {as_json(schema)}"
    return (
        f"Give your answer by calling the {CAPTURE_TOOL} tool, once your work is done. "
        "Only that call counts as an answer: any other text is discarded."
    )


def reminder(*, native: bool) -> str:
    if native:
        return "That was not JSON. Give your answer now, as one JSON object that fits the schema, and nothing else."
    return f"That was not a call to the {CAPTURE_TOOL} tool. Call it now, with your whole answer as its arguments."


def parameters(tools: list[ToolDefinition], schema: dict[str, Any] | None, *, native: bool) -> ModelRequestParameters:
    if schema is None:
        return ModelRequestParameters(function_tools=tools)
    sent, description = capture_tool(schema)
    if native:
        output = OutputObjectDefinition(sent, name=CAPTURE_TOOL)
        return ModelRequestParameters(function_tools=tools, output_mode="native", output_object=output)
    tool = ToolDefinition(
        name=CAPTURE_TOOL,
        description=description,
        parameters_json_schema=sent,
        strict=False,
        kind="output",
    )
    return ModelRequestParameters(
        function_tools=tools, output_mode="tool", output_tools=[tool], allow_text_output=False
    )


def without_the_schema(asked: ModelRequestParameters) -> ModelRequestParameters:
    """The same way of asking, for the simplest answer."""
    simplest = {"type": "object", "properties": {"word": {"type": "string"}}}
    schema = None if asked.output_mode == "text" else simplest
    plain = parameters(asked.function_tools, schema, native=asked.output_mode == "native")
    return replace(plain, allow_text_output=asked.allow_text_output)
