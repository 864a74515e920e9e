"""How a model is asked for a structured answer. pydantic-ai's own output types would rewrite the schema."""

import json
from typing import Any

from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition

from flowcage.providers.capture import CAPTURE_DESCRIPTION, CAPTURE_TOOL


def instruction(schema: dict[str, Any], *, native: bool) -> str:
    if native:
        # A server that constrains decoding does not show the schema to the model.
        return f"Answer with one JSON object, and nothing else, that fits this schema: {json.dumps(schema)}"
    return (
        f"Give your answer by calling the {CAPTURE_TOOL} tool, once your work is done. "
        "Only that call counts as an answer: any other text is discarded."
    )


def parameters(tools: list[ToolDefinition], schema: dict[str, Any] | None, *, native: bool) -> ModelRequestParameters:
    if schema is None:
        return ModelRequestParameters(function_tools=tools)
    if native:
        output = OutputObjectDefinition(schema, name=CAPTURE_TOOL)
        return ModelRequestParameters(function_tools=tools, output_mode="native", output_object=output)
    tool = ToolDefinition(
        name=CAPTURE_TOOL, description=CAPTURE_DESCRIPTION, parameters_json_schema=schema, kind="output"
    )
    return ModelRequestParameters(
        function_tools=tools, output_mode="tool", output_tools=[tool], allow_text_output=False
    )
