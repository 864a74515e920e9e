"""Running one tool call for a child. Whatever goes wrong, the model is told, and the child goes on."""

import asyncio
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_ai.messages import ToolCallPart, ToolReturnPart

from flowcage.models import responses
from flowcage.providers.heartbeat import busy
from flowcage.providers.model.record import Record, fingerprint
from flowcage.providers.model.tool_errors import ToolError
from flowcage.providers.model.tools import ChildTool
from flowcage.seam.agents import AgentRequest, running_request
from flowcage.seam.errors import ErrorCode, WorkflowError, describe
from flowcage.seam.keys import Redactor
from flowcage.seam.text import one_line, well_formed
from flowcage.seam.values import decode

MAX_TOOL_OUTPUT = 50_000
OUTCOME_UNKNOWN = (
    "This call was interrupted, and its outcome is unknown: it may have taken effect in whole, in part or not at all. "
    "Check before you rely on it. If you make it again, give exactly the same arguments."
)
_WORKSPACE_GONE = (ErrorCode.SANDBOX_DIED, ErrorCode.SANDBOX_UNAVAILABLE)


def _renamed(arguments: dict[str, Any], names: Mapping[str, str | None]) -> dict[str, Any]:
    return {ours: value for name, value in arguments.items() if (ours := names.get(name, name)) is not None}


def _returned(call: ToolCallPart, text: str, *, failed: bool) -> ToolReturnPart:
    outcome: Any = "failed" if failed else "success"
    return ToolReturnPart(well_formed(call.tool_name), well_formed(text), call.tool_call_id, outcome=outcome)


@dataclass(frozen=True)
class ToolCaller:
    request: AgentRequest
    tools: Mapping[str, ChildTool]
    redactor: Redactor
    record: Record
    _finished: Counter[str] = field(default_factory=Counter)

    async def refusals(self, calls: list[ToolCallPart]) -> list[str | None]:
        """For each call, why it may not run. A person is asked about all of a reply's calls at once."""
        if not any(tool.needs_approval for tool in self.tools.values()):
            return [None] * len(calls)
        return await asyncio.gather(*(self._refusal(call, position) for position, call in enumerate(calls)))

    async def call(self, call: ToolCallPart, position: int, refusal: str | None) -> ToolReturnPart:
        """A call that an earlier attempt began is never run again: only the model can know whether that is safe."""
        kind = self._kind_of(call)
        if earlier := self.record.found("tool_result", position):
            self._finished[kind] += not earlier.state["unknown"]
            return _returned(call, earlier.text, failed=earlier.failed)
        if self.record.found("tool_call", position):
            return await self.record_result(_returned(call, OUTCOME_UNKNOWN, failed=True), position, unknown=True)
        if refusal:
            self._finished[kind] += 1
            return await self.record_result(self.result(call, refusal, failed=True), position)
        # A tool that a drain's deadline cut off would have an unknown outcome, so a drain starts none.
        async with self.request.report.between_turns():
            pass
        await self.record_call(call, position)
        # An interrupted call is not counted, so the model's second try at it gets the same key.
        key = f"{self.request.key}-{kind}-{self._finished[kind]}"
        outer = running_request.set(replace(self.request, tool_call_key=key))
        try:
            result = await self._run(call)
        finally:
            running_request.reset(outer)
        self._finished[kind] += 1
        return await self.record_result(result, position)

    async def record_call(self, call: ToolCallPart, position: int) -> None:
        arguments = responses.arguments_text(call)
        await self.record.add("tool_call", position, arguments, tool=call.tool_name, call_id=call.tool_call_id)

    async def record_result(self, result: ToolReturnPart, position: int, *, unknown: bool = False) -> ToolReturnPart:
        fields = {"tool": result.tool_name, "call_id": result.tool_call_id, "failed": result.outcome == "failed"}
        await self.record.add("tool_result", position, str(result.content), unknown=unknown, **fields)
        return result

    def _kind_of(self, call: ToolCallPart) -> str:
        """The same for the same tool and arguments, however the model spaces or orders them."""
        written = self.redactor.text(well_formed(responses.arguments_text(call)))
        try:
            return fingerprint(well_formed(call.tool_name), json.loads(written))[:16]
        except (ValueError, RecursionError):
            return ""

    def _tool_for(self, call: ToolCallPart) -> ChildTool | None:
        by_alias = (tool for tool in self.tools.values() if call.tool_name in tool.aliases)
        return self.tools.get(call.tool_name) or next(by_alias, None)

    async def _refusal(self, call: ToolCallPart, position: int) -> str | None:
        is_past = self.record.found("tool_call", position) or self.record.found("tool_result", position)
        if is_past or (tool := self._tool_for(call)) is None or not tool.needs_approval:
            return None
        try:
            arguments = self.redactor.json(self._arguments(call, tool))
        except ToolError as error:
            return str(error)
        with self.request.report.waiting():
            self.request.report.activity(f"waiting for approval of {tool.definition.name}")
            approval = await self.request.approve(tool.definition.name, arguments, self.record.place(position))
        if approval.granted:
            return None
        return "The user refused this call, so it was not made." + (approval.reason and f" Why: {approval.reason}")

    async def _run(self, call: ToolCallPart) -> ToolReturnPart:
        if (tool := self._tool_for(call)) is None:
            known = ", ".join(self.tools) or "none"
            return self.result(call, f"there is no tool {call.tool_name}; the tools are: {known}", failed=True)
        written = well_formed(responses.arguments_text(call))
        try:
            with busy(self.request, f"{call.tool_name} {one_line(self.redactor.text(written), 100)}"):
                return self.result(call, await tool.run(self._arguments(call, tool)), failed=False)
        except ToolError as error:
            return self.result(call, str(error), failed=True)
        except Exception as error:
            # No further turn can do anything in a workspace that is gone, or that git cannot list.
            has_files = self.request.workspace or tool.is_built_in
            if has_files and isinstance(error, WorkflowError) and error.code in _WORKSPACE_GONE:
                raise
            self.request.warn(f"the tool {call.tool_name} raised {type(error).__name__}, and the model was told so")
            return self.result(call, describe(error), failed=True)

    def result(self, call: ToolCallPart, text: str, *, failed: bool) -> ToolReturnPart:
        text = self.redactor.text(text)
        if len(text) > MAX_TOOL_OUTPUT:
            text = f"{text[:MAX_TOOL_OUTPUT]}\n[cut: {len(text) - MAX_TOOL_OUTPUT} more characters]"
        return _returned(call, text, failed=failed)

    def _arguments(self, call: ToolCallPart, tool: ChildTool) -> dict[str, Any]:
        written = well_formed(responses.arguments_text(call))
        try:
            arguments = decode(written.encode(), self.request.limits, "the arguments")
        except (ValueError, WorkflowError) as error:
            raise ToolError(f"the arguments are not JSON: {error}") from None
        if not isinstance(arguments, dict):
            raise ToolError("the arguments must be a JSON object")
        return _renamed(arguments, tool.aliases.get(call.tool_name, {}))
