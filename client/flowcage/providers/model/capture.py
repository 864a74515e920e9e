"""Structured output: how a child is asked for it, and how each try is judged."""

import json
from typing import Any

from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition

from flowcage.providers.model.keys import Redactor
from flowcage.schemas.replies import violations
from flowcage.seam.agents import AgentFailed
from flowcage.seam.errors import WorkflowError
from flowcage.seam.limits import Limits
from flowcage.seam.text import clip, well_formed
from flowcage.seam.values import decode

CAPTURE_TOOL = "structured_output"
MAX_TRIES = 5


class Capture:
    """One child's schema and tries. pydantic-ai's own output types would rewrite the schema, and validate it too."""

    def __init__(self, schema: dict[str, Any], redactor: Redactor, *, native: bool) -> None:
        self.native = native
        self.value: Any = None
        self._schema = _encodable(schema)
        self._redactor = redactor
        self._tries = 0

    @property
    def instruction(self) -> str:
        if self.native:
            # A server that constrains decoding does not show the schema to the model.
            return f"Answer with one JSON object, and nothing else, that fits this schema: {json.dumps(self._schema)}"
        return (
            f"Give your answer by calling the {CAPTURE_TOOL} tool, once your work is done. "
            "Only that call counts as an answer: any other text is discarded."
        )

    def parameters(self, tools: list[ToolDefinition]) -> ModelRequestParameters:
        if self.native:
            output = OutputObjectDefinition(self._schema, name=CAPTURE_TOOL)
            return ModelRequestParameters(function_tools=tools, output_mode="native", output_object=output)
        tool = ToolDefinition(
            name=CAPTURE_TOOL,
            description="Submit the final answer. A valid call ends your turn.",
            parameters_json_schema=self._schema,
            kind="output",
        )
        return ModelRequestParameters(
            function_tools=tools, output_mode="tool", output_tools=[tool], allow_text_output=False
        )

    async def offer(self, text: str) -> str | None:
        """Commit `text` as `value`, or give the correction for the model. The last failed try raises `AgentFailed`."""
        self._tries += 1
        try:
            value = self._redactor.json(decode(well_formed(text).encode(), Limits(), "the answer"))
        except (ValueError, WorkflowError) as error:
            faults = [f"(root): not usable JSON: {error}"]
        else:
            faults = await violations(self._schema, value)
        if not faults:
            self.value = value
            return None
        if self._tries >= MAX_TRIES:
            reason = f"the answer broke the schema {MAX_TRIES} times, at last with {clip('; '.join(faults), 1000)}"
            raise AgentFailed(reason, kind="invalid_output", raw_text=text)
        return "\n".join(["The answer does not fit the schema. Correct each of these, and send it again:", *faults])


def _encodable(schema: dict[str, Any]) -> dict[str, Any]:
    """A copy in which half an emoji, as from a script's `slice`, cannot break the request's UTF-8."""
    copy: dict[str, Any] = json.loads(well_formed(json.dumps(schema, ensure_ascii=False)))
    return copy
