"""The agent loop of one child: ask the model, run its tool calls, and repeat until it answers."""

import json
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai.direct import model_request
from pydantic_ai.exceptions import ModelRequestRejectedError
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.settings import ModelSettings

from flowcage.providers.model.capture import CAPTURE_TOOL, Capture
from flowcage.providers.model.keys import Redactor
from flowcage.providers.model.retries import Retrier
from flowcage.providers.model.tool_errors import ToolError
from flowcage.providers.model.tools import Tool
from flowcage.seam.agents import AgentFailed, AgentReply, AgentRequest, Usage
from flowcage.seam.errors import describe
from flowcage.seam.text import well_formed

MAX_TOOL_OUTPUT = 50_000
_ABOUT_EFFORT = re.compile(r"effort|does not support thinking", re.IGNORECASE)


@dataclass(kw_only=True, repr=False)
class ModelChild:
    request: AgentRequest
    model: Model[Any]
    model_settings: ModelSettings
    effort_settings: ModelSettings | None
    system_prompt: str
    tools: Mapping[str, Tool]
    capture: Capture | None
    max_turns: int
    retrier: Retrier
    redactor: Redactor
    id: str = field(default_factory=lambda: f"model-{uuid.uuid4().hex[:12]}")
    usage: Usage | None = None
    """The total so far. None until the server reports some."""
    _messages: list[ModelMessage] = field(default_factory=list)
    _last_text: str = ""

    async def reply(self) -> AgentReply:
        try:
            return await self._converse()
        except AgentFailed as failure:
            reason, kind, raw_text = failure.reason, failure.kind, failure.raw_text or self._last_text
        redact = self.redactor.text
        raise AgentFailed(redact(reason), kind=kind, raw_text=redact(raw_text) or None, usage=self.usage)

    async def _converse(self) -> AgentReply:
        said: list[ModelRequestPart] = [UserPromptPart(well_formed(self.request.prompt))]
        for _ in range(self.max_turns):
            response = await self._take_turn(said)
            outcome = await (self._run_calls(response.tool_calls) if response.tool_calls else self._judge_text())
            if isinstance(outcome, AgentReply):
                return outcome
            said = outcome
        raise AgentFailed(f"the model had not answered after max_turns ({self.max_turns})", kind="turn_limit")

    async def _take_turn(self, said: list[ModelRequestPart]) -> ModelResponse:
        instructions = f"{self.system_prompt}\n\n{self.capture.instruction if self.capture else ''}".strip()
        self._messages.append(ModelRequest(said, instructions=instructions or None))
        response = await self.retrier.send(self._send)
        self._messages.append(response)
        # pydantic-ai reads a missing report as zeros, which no real request costs.
        if response.usage.input_tokens or response.usage.output_tokens:
            spent = Usage(input_tokens=response.usage.input_tokens, output_tokens=response.usage.output_tokens)
            self.usage = (self.usage or Usage()) + spent
        self._last_text = "".join(part.content for part in response.parts if isinstance(part, TextPart))
        _check_finished(response, self._last_text)
        return response

    async def _send(self) -> ModelResponse:
        definitions = [tool.definition for tool in self.tools.values()]
        plain = ModelRequestParameters(function_tools=definitions)
        try:
            return await model_request(
                self.model,
                self._messages,
                model_settings=self.model_settings | (self.effort_settings or {}),
                model_request_parameters=self.capture.parameters(definitions) if self.capture else plain,
            )
        except ModelRequestRejectedError as error:
            # Only asking can tell whether a compatible server's model takes an effort.
            if not (self.effort_settings and _ABOUT_EFFORT.search(str(error.body))):
                raise
        self.request.warn(f"effort '{self.request.effort}' has no effect: {self.retrier.endpoint} rejects it")
        self.effort_settings = None
        return await self._send()

    async def _judge_text(self) -> AgentReply | list[ModelRequestPart]:
        if self.capture is None:
            return AgentReply(text=self.redactor.text(self._last_text), usage=self.usage)
        if not self.capture.native:
            raise AgentFailed(
                f"the model finished without a valid call to {CAPTURE_TOOL}; if it cannot call tools, "
                "set output='native'",
                kind="invalid_output",
            )
        if correction := await self.capture.offer(self._last_text):
            return [UserPromptPart(correction)]
        return AgentReply(structured=self.capture.value, usage=self.usage)

    async def _run_calls(self, calls: list[ToolCallPart]) -> AgentReply | list[ModelRequestPart]:
        """In order, so that an edit precedes the read after it, and nothing runs after a capture."""
        results: list[ModelRequestPart] = []
        for call in calls:
            if self.capture and not self.capture.native and call.tool_name == CAPTURE_TOOL:
                correction = await self.capture.offer(_arguments_text(call))
                if correction is None:
                    return AgentReply(structured=self.capture.value, usage=self.usage)
                results.append(self._result(call, correction, failed=True))
            else:
                results.append(await self._run_tool(call))
        return results

    async def _run_tool(self, call: ToolCallPart) -> ToolReturnPart:
        tool = self.tools.get(call.tool_name)
        if tool is None:
            known = ", ".join(self.tools) or "none"
            return self._result(call, f"there is no tool {call.tool_name}; the tools are: {known}", failed=True)
        try:
            return self._result(call, await tool.run(_arguments(call)), failed=False)
        except ToolError as error:
            return self._result(call, str(error), failed=True)
        except Exception as error:
            self.request.warn(f"the tool {call.tool_name} raised {type(error).__name__}, and the model was told so")
            return self._result(call, describe(error), failed=True)

    def _result(self, call: ToolCallPart, text: str, *, failed: bool) -> ToolReturnPart:
        text = self.redactor.text(text)
        if len(text) > MAX_TOOL_OUTPUT:
            text = f"{text[:MAX_TOOL_OUTPUT]}\n[cut: {len(text) - MAX_TOOL_OUTPUT} more characters]"
        outcome: Any = "failed" if failed else "success"
        return ToolReturnPart(call.tool_name, well_formed(text), call.tool_call_id, outcome=outcome)


def _check_finished(response: ModelResponse, text: str) -> None:
    if response.finish_reason == "content_filter":
        refusal = (response.provider_details or {}).get("refusal")
        raise AgentFailed("the model refused, or its reply was filtered", kind="refusal", raw_text=refusal)
    if response.finish_reason == "length":
        written = text + "".join(_arguments_text(call) for call in response.tool_calls)
        raise AgentFailed(
            "the reply was cut off: raise max_tokens, or ask for less", kind="token_limit", raw_text=written
        )
    if response.finish_reason == "error":
        raise AgentFailed("the server broke off the reply with an error")


def _arguments_text(call: ToolCallPart) -> str:
    return json.dumps(call.args) if isinstance(call.args, dict) else call.args or "{}"


def _arguments(call: ToolCallPart) -> dict[str, Any]:
    try:
        arguments = json.loads(_arguments_text(call))
    except (ValueError, RecursionError) as error:
        raise ToolError(f"the arguments are not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise ToolError("the arguments must be a JSON object")
    return arguments
