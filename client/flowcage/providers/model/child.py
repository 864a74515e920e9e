"""The agent loop of one child: ask the model, run its tool calls, and repeat until it answers."""

import json
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai.direct import model_request
from pydantic_ai.exceptions import ModelRequestRejectedError, ModelUnavailableError
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models import Model
from pydantic_ai.settings import ModelSettings

from flowcage.providers.capture import CAPTURE_TOOL, Capture
from flowcage.providers.model import output, responses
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
    native: bool
    """Whether a structured answer comes as text, in the API's JSON Schema mode."""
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
        about_answer = output.instruction(self.capture.schema, native=self.native) if self.capture else ""
        instructions = f"{self.system_prompt}\n\n{about_answer}".strip()
        self._messages.append(ModelRequest(said, instructions=instructions or None))
        response = await self.retrier.send(self._attempt)
        responses.require_finished(response)
        self._messages.append(responses.sendable(response))
        return response

    async def _attempt(self) -> ModelResponse:
        response = await self._send()
        # pydantic-ai reads a missing report as zeros, which no real request costs.
        if response.usage.input_tokens or response.usage.output_tokens:
            spent = Usage(input_tokens=response.usage.input_tokens, output_tokens=response.usage.output_tokens)
            self.usage = (self.usage or Usage()) + spent
        self._last_text = responses.text_of(response)
        if reason := responses.why_broken_off(response):
            raise ModelUnavailableError(self.model.model_name, f"the server broke off the reply: {reason}")
        return response

    async def _send(self) -> ModelResponse:
        definitions = [tool.definition for tool in self.tools.values()]
        schema = self.capture.schema if self.capture else None
        try:
            return await model_request(
                self.model,
                self._messages,
                model_settings=self.model_settings | (self.effort_settings or {}),
                model_request_parameters=output.parameters(definitions, schema, native=self.native),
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
        if not self.native:
            raise AgentFailed(
                f"the model finished without a valid call to {CAPTURE_TOOL}; if it cannot call tools, "
                "set output='native'",
                kind="invalid_output",
            )
        if correction := await _offer(self.capture, self._last_text):
            return [UserPromptPart(well_formed(correction))]
        return AgentReply(structured=self.capture.value, usage=self.usage)

    async def _run_calls(self, calls: list[ToolCallPart]) -> AgentReply | list[ModelRequestPart]:
        """In order, so that an edit precedes the read after it, and nothing runs after a capture."""
        results: list[ModelRequestPart] = []
        for call in calls:
            if self.capture and not self.native and call.tool_name == CAPTURE_TOOL:
                correction = await _offer(self.capture, responses.arguments_text(call))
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
        return ToolReturnPart(well_formed(call.tool_name), well_formed(text), call.tool_call_id, outcome=outcome)


async def _offer(capture: Capture, text: str) -> str | None:
    correction = await capture.offer(text)
    if capture.failure and capture.is_settled:
        raise capture.failure
    return correction


def _arguments(call: ToolCallPart) -> dict[str, Any]:
    try:
        arguments = json.loads(responses.arguments_text(call))
    except (ValueError, RecursionError) as error:
        raise ToolError(f"the arguments are not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise ToolError("the arguments must be a JSON object")
    return arguments
