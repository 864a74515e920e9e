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
from flowcage.providers.model.thread import ModelThread
from flowcage.providers.model.tools import ToolCaller
from flowcage.providers.model.transcript import TurnLog
from flowcage.seam.agents import AgentFailed, AgentReply, AgentRequest
from flowcage.seam.keys import Redactor
from flowcage.seam.text import clip, one_line, well_formed

_MOST_REMINDERS_IN_A_ROW = 2
_LAST_TURN = "You have no turns left for tools. Give your final answer now, from what you have found so far."
_ACCEPTED = "Your answer was accepted."
_NOT_RUN = "This call was not made, since the task was over."

_Outcome = AgentReply | list[ModelRequestPart]
"""The answer, or what to tell the model next."""


@dataclass(kw_only=True, repr=False)
class ModelChild:
    """One child, from its prompt to its answer."""

    request: AgentRequest
    system_prompt: str
    log: TurnLog
    thread: ModelThread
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
    _unsent: list[ModelRequestPart] = field(default_factory=list)
    """The results of the calls in the reply that had the answer. A thread's next request must bring them."""

    async def reply(self) -> AgentReply:
        try:
            reply = await self._converse()
            await self.log.finish()
            return reply
        except AgentFailed as failure:
            # `PromptRejected` says that nothing was paid, which no longer holds after a reply.
            failed = AgentFailed if self.account.usage else type(failure)
            refused = self.capture and self.capture.failure and self.capture.failure.raw_text
            reason, kind, raw_text = failure.reason, failure.kind, failure.raw_text or refused or self._last_text
        redact = self.redactor.error
        raise failed(redact(reason), kind=kind, raw_text=redact(raw_text) or None, usage=self.account.usage)

    async def _converse(self) -> AgentReply:
        about_answer = answer_instruction(self.capture.schema, native=self.native) if self.capture else ""
        instructions = await self.log.begin(well_formed(f"{self.system_prompt}\n\n{about_answer}".strip())) or None
        has_tools = bool(self.caller.tools) or (self.capture is not None and not self.native)
        earlier, parts = self.thread.opening(has_tools=has_tools)
        for message in earlier:
            self.conversation.add_earlier(message, instructions)
        for turn in range(1, self.max_turns + 1):
            is_last = turn == self.max_turns > 1 and bool(self.caller.tools)
            if is_last:
                parts += _user_message(_LAST_TURN)
            notes = [str(part.content) for part in parts if isinstance(part, UserPromptPart)]
            if turn > 1 and notes:
                await self.log.add("note", 0, "\n\n".join(notes))
            self.conversation.add(ModelRequest(parts, instructions=instructions))
            outcome = await self._take_turn(is_last)
            if isinstance(outcome, AgentReply):
                if is_last:
                    self.request.warn(
                        f"{named(self.request)} reached max_turns ({self.max_turns}), and answered with what it had"
                    )
                self._save_to_thread((instructions or "").removesuffix(about_answer).strip())
                return outcome
            parts = outcome
        raise AgentFailed(f"the model had not answered after max_turns ({self.max_turns})", kind="turn_limit")

    def _save_to_thread(self, system_prompt: str) -> None:
        """A child that goes on from its turns has their `system_prompt`, and not today's."""
        if self.request.thread is None:
            return
        # The next call has turns of its own.
        turns = [
            ModelRequest([part for part in turn.parts if getattr(part, "content", None) != _LAST_TURN])
            if isinstance(turn, ModelRequest)
            else turn
            for turn in self.conversation.turns
        ]
        self.thread.save(system_prompt, turns, self._unsent)

    async def _take_turn(self, is_last: bool) -> _Outcome:
        try:
            response = await self.log.reply(lambda: self.requester.ask(self.conversation, is_last=is_last))
        except RequestError as caught:
            garbled = caught.without_frames()
            return await self._remind(garbled.text, f"a tool call that could not be read ({garbled.message})")
        text = responses.text_of(response)
        if not (response.tool_calls or text.strip()):
            return await self._remind("", "empty")
        self.conversation.add_reply(response)
        self._reminders = 0
        if text.strip():
            self._last_text = text
        if response.tool_calls:
            return await self._run_calls(response.tool_calls, is_last)
        if self.capture is None:
            return AgentReply(text=self.redactor.text(text), usage=self.account.usage)
        correction = await self._offer(self.capture, text, answer_reminder(native=self.native))
        return self._captured(self.capture) if correction is None else _user_message(correction)

    async def _remind(self, written: str, problem: str) -> _Outcome:
        """Asks the model to go on, after a reply that was empty or garbled."""
        # Many servers insist that the two sides take turns, so the conversation needs some reply here.
        self.conversation.add_reply(ModelResponse([TextPart(written.strip() or "(no reply)")]))
        self._last_text = written or self._last_text
        problem = clip(self.redactor.text(problem), 1000)
        reminder = f"Your reply was {problem}. Go on with the task, and give your answer when it is done."
        if self.capture:
            correction = await self._offer(self.capture, written, reminder, problem)
            return self._captured(self.capture) if correction is None else _user_message(correction)
        self._reminders += 1
        if self._reminders > _MOST_REMINDERS_IN_A_ROW:
            reason = f"after {_MOST_REMINDERS_IN_A_ROW} reminders, the model's reply was still {one_line(problem, 400)}"
            raise AgentFailed(reason, kind="invalid_output")
        return _user_message(reminder)

    async def _run_calls(self, calls: list[ToolCallPart], is_last: bool) -> _Outcome:
        """Runs the calls in order, so that a read sees the edit before it. Nothing runs after a valid answer."""
        results: list[ModelRequestPart] = []
        refusals = [] if is_last else await self.caller.refusals(calls)
        for position, call in enumerate(calls):
            if self.capture and not self.native and call.tool_name == CAPTURE_TOOL:
                await self.caller.record_call(call, position)
                correction = await self._offer(self.capture, responses.arguments_text(call))
                if correction is None:
                    later = (self.caller.result(each, _NOT_RUN, failed=True) for each in calls[position + 1 :])
                    self._unsent = [*results, self.caller.result(call, _ACCEPTED, failed=False), *later]
                    return self._captured(self.capture)
                told = self.caller.result(call, correction, failed=True)
                results.append(await self.caller.record_result(told, position))
            elif not is_last:
                results.append(await self.caller.call(call, position, refusals[position]))
            else:
                results.append(self.caller.result(call, _NOT_RUN, failed=True))
        return results

    async def _offer(self, capture: Capture, text: str, reminder: str | None = None, was: str = "") -> str | None:
        correction = await capture.offer(text, reminder=reminder, was=was)
        if capture.failure and capture.is_settled:
            raise capture.failure
        return correction

    def _captured(self, capture: Capture) -> AgentReply:
        return AgentReply(structured=capture.value, usage=self.account.usage)


def _user_message(text: str) -> list[ModelRequestPart]:
    return [UserPromptPart(well_formed(text))]
