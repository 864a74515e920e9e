"""The agent loop of one child: ask the model, run its tool calls, and repeat until it answers."""

import uuid
from dataclasses import dataclass, field

from pydantic_ai.messages import (
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    TextPart,
    ToolCallPart,
    UserPromptPart,
)

from flowcage.models import responses
from flowcage.models.account import Account
from flowcage.models.errors import RequestError
from flowcage.providers.capture import CAPTURE_TOOL, Capture, named
from flowcage.providers.model.context import Conversation
from flowcage.providers.model.requester import Requester, answer_instruction, answer_reminder
from flowcage.providers.model.tools import ToolCaller
from flowcage.providers.model.transcript import TurnLog
from flowcage.seam.agents import AgentFailed, AgentReply, AgentRequest, Usage
from flowcage.seam.keys import Redactor
from flowcage.seam.text import clip, one_line, well_formed

_MOST_REMINDERS_IN_A_ROW = 2
_LAST_TURN = "You have no turns left for tools. Give your final answer now, from what you have found so far."

_Outcome = AgentReply | list[ModelRequestPart]
"""The answer, or what to tell the model next."""


@dataclass(kw_only=True, repr=False)
class ModelChild:
    request: AgentRequest
    system_prompt: str
    log: TurnLog
    conversation: Conversation
    requester: Requester
    account: Account
    caller: ToolCaller
    capture: Capture | None
    native: bool
    """Whether a structured answer comes as text, in the API's JSON Schema mode."""
    max_turns: int
    redactor: Redactor
    id: str = field(default_factory=lambda: f"model-{uuid.uuid4().hex[:12]}")
    _last_text: str = ""
    _reminders: int = 0

    @property
    def usage(self) -> Usage | None:
        return self.account.usage

    async def reply(self) -> AgentReply:
        try:
            return await self._converse()
        except AgentFailed as failure:
            # A child that has had a reply has been paid for.
            failed = AgentFailed if self.usage else type(failure)
            refused = self.capture and self.capture.failure and self.capture.failure.raw_text
            reason, kind, raw_text = failure.reason, failure.kind, failure.raw_text or refused or self._last_text
        redact = self.redactor.error
        raise failed(redact(reason), kind=kind, raw_text=redact(raw_text) or None, usage=self.usage)

    async def _converse(self) -> AgentReply:
        about_answer = answer_instruction(self.capture.schema, native=self.native) if self.capture else ""
        instructions = await self.log.begin(well_formed(f"{self.system_prompt}\n\n{about_answer}".strip())) or None
        said = _told(self.request.prompt)
        for turn in range(1, self.max_turns + 1):
            is_last = turn == self.max_turns > 1 and bool(self.caller.tools)
            said += _told(_LAST_TURN) * is_last
            if turn > 1 and (notes := [str(part.content) for part in said if isinstance(part, UserPromptPart)]):
                await self.log.add("note", 0, "\n\n".join(notes))
            self.conversation.turns.append(ModelRequest(said, instructions=instructions))
            outcome = await self._take_turn(is_last)
            if isinstance(outcome, AgentReply):
                if is_last:
                    self.request.warn(
                        f"{named(self.request)} reached max_turns ({self.max_turns}), and answered with what it had"
                    )
                return outcome
            said = outcome
        raise AgentFailed(f"the model had not answered after max_turns ({self.max_turns})", kind="turn_limit")

    async def _take_turn(self, is_last: bool) -> _Outcome:
        try:
            response = await self.log.reply(lambda: self.requester.ask(self.conversation, is_last=is_last))
        except RequestError as garbled:
            return await self._remind(garbled.text, f"a tool call that could not be read ({garbled.message})")
        text = responses.text_of(response)
        if not (response.tool_calls or text.strip()):
            return await self._remind("", "empty")
        self.conversation.add_reply(response)
        self._last_text, self._reminders = text if text.strip() else self._last_text, 0
        if response.tool_calls:
            return await self._run_calls(response.tool_calls, is_last)
        if self.capture is None:
            return AgentReply(text=self.redactor.text(text), usage=self.usage)
        correction = await self._offer(self.capture, text, answer_reminder(native=self.native))
        return self._captured(self.capture) if correction is None else _told(correction)

    async def _remind(self, written: str, fault: str) -> _Outcome:
        """After a reply that cannot go into the conversation. Many servers insist that the two sides take turns."""
        self.conversation.add_reply(ModelResponse([TextPart(written.strip() or "(no reply)")]))
        self._last_text = written or self._last_text
        fault = clip(self.redactor.text(fault), 1000)
        reminder = f"Your reply was {fault}. Go on with the task, and give your answer when it is done."
        if self.capture:
            correction = await self._offer(self.capture, written, reminder, fault)
            return self._captured(self.capture) if correction is None else _told(correction)
        self._reminders += 1
        if self._reminders > _MOST_REMINDERS_IN_A_ROW:
            reason = f"after {_MOST_REMINDERS_IN_A_ROW} reminders, the model's reply was still {one_line(fault, 400)}"
            raise AgentFailed(reason, kind="invalid_output")
        return _told(reminder)

    async def _run_calls(self, calls: list[ToolCallPart], is_last: bool) -> _Outcome:
        """In order, so that an edit precedes the read after it, and nothing runs after a capture."""
        results: list[ModelRequestPart] = []
        refusals = [] if is_last else await self.caller.refusals(calls)
        for position, call in enumerate(calls):
            if self.capture and not self.native and call.tool_name == CAPTURE_TOOL:
                await self.caller.record_call(call, position)
                correction = await self._offer(self.capture, responses.arguments_text(call))
                if correction is None:
                    return self._captured(self.capture)
                told = self.caller.result(call, correction, failed=True)
                results.append(await self.caller.record_result(told, position))
            elif not is_last:
                results.append(await self.caller.call(call, position, refusals[position]))
        return results

    async def _offer(self, capture: Capture, text: str, reminder: str | None = None, was: str = "") -> str | None:
        correction = await capture.offer(text, reminder=reminder, was=was)
        if capture.failure and capture.is_settled:
            raise capture.failure
        return correction

    def _captured(self, capture: Capture) -> AgentReply:
        return AgentReply(structured=capture.value, usage=self.usage)


def _told(text: str) -> list[ModelRequestPart]:
    return [UserPromptPart(well_formed(text))]
