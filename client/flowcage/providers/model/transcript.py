"""Storing a child's turns in its run's journal, and replaying them.

After an interruption the child's loop runs again from the top, and is given the stored replies and tool results until
they run out. So whatever the loop counts, such as its turns and its tries at a schema, needs no restoring.
A check is the same, except that the built-in tools run again, and the replies end where a result differs.
"""

import hashlib
import json
import secrets
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_ai.messages import ModelResponse
from pydantic_ai.tools import ToolDefinition

from flowcage.models import responses
from flowcage.models.account import Account
from flowcage.models.errors import RequestError
from flowcage.providers.capture import named
from flowcage.providers.model.check import Check, Exchange, exchanges_of
from flowcage.seam.agents import AgentRequest
from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.keys import REDACTED, Redactor
from flowcage.seam.spending import Usage
from flowcage.seam.text import encodable
from flowcage.seam.turns import Recorded, Transcript, Turn

_RESPONSE = TypeAdapter(ModelResponse)


def fingerprint(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()


@dataclass(frozen=True)
class ChildIdentity:
    """What a child's turns depend on. Those that were stored under another identity are not replayed."""

    vendor: str
    model: str
    system_prompt: object
    """The parts of it that stay the same from day to day."""
    tools: Collection[ToolDefinition]
    built_in_names: Collection[str]
    native_output: bool
    briefing: object = None
    """What it was told of its role and of the project."""

    def grounds(self) -> str:
        """What must be the same for a finished conversation to be checked. The model may differ if the user says so."""
        return fingerprint(self.briefing, sorted(self.built_in_names), self.native_output)[:32]

    def digest(self, built_in: Mapping[str, Sequence[object]] | None = None) -> str:
        """A built-in tool counts by its name alone, so that a release may reword it, unless `built_in` describes it."""
        offered = []
        for tool in sorted(self.tools, key=lambda tool: tool.name):
            if tool.name in self.built_in_names:
                offered.append([tool.name, *(built_in or {}).get(tool.name, ())])
            else:
                offered.append([tool.name, tool.description, tool.parameters_json_schema])
        return fingerprint(self.vendor, self.model, self.system_prompt, offered, self.native_output)

    def matches(self, stored: object) -> bool:
        if stored == self.digest():
            return True
        # In store format 2 the digest included the built-in tools' wording of that time.
        wordings = json.loads(Path(__file__).with_name("format_2_tools.json").read_bytes())
        return any(stored == self.digest(built_in) for built_in in wordings.values())


class TurnLog:
    """One child's stored turns."""

    def __init__(self, request: AgentRequest, identity: ChildIdentity, account: Account, redactor: Redactor) -> None:
        self._request = request
        self._identity = identity
        self._account = account
        self._redactor = redactor
        self._earlier: deque[Exchange] = deque()
        """Those that are still to be replayed."""
        self._followed: list[Turn] = []
        """What is stored already of the turns that follow the latest reply."""
        self._checked: Exchange | None = None
        """The latest exchange, if it came from a check."""
        self._check: Check | None = None
        self._held: list[Turn] = []
        """The turns of the check, which are stored when it ends."""
        self._conversation = secrets.token_hex(8)
        self._replies = 0
        self.request_state: dict[str, Any] = {}
        """The child's cache breakpoint and output limit. They are stored with each reply, and restored by `begin`."""

    async def begin(self, instructions: str) -> str:
        """Loads the stored turns, and returns the instructions to use.

        A child that goes on keeps its stored instructions, whatever the date and git's status are now.
        """
        transcript = self._request.transcript
        with self._request.report.waiting():
            recorded = await transcript.to_check()
            if self._begin_check(recorded, instructions):
                return self._held[0].text
            if recorded.is_finished:
                await transcript.diverge([], "its instructions or its tools have changed")
            turns = await transcript.earlier()
        latest = turns or (recorded.conversations[0] if recorded.conversations and not recorded.is_finished else [])
        if turns and self._identity.matches(_state(turns[0]).get("fingerprint")) and self._take_over(turns):
            self._earlier.extend(exchanges_of(turns))
            self._restore_request_state(turns)
            return turns[0].text
        if len(latest) > 1:
            self._request.warn(
                f"{named(self._request)} starts again, since its model, system prompt or tools have changed"
            )
        await self._store(self._start_turn(instructions))
        return instructions

    def _start_turn(self, instructions: str) -> Turn:
        identity = self._identity
        state = {"fingerprint": identity.digest(), "grounds": identity.grounds(), "conversation": self._conversation}
        return self._turn(kind="start", text=instructions, state=state)

    def _begin_check(self, recorded: Recorded, instructions: str) -> bool:
        def may_serve(start: Turn) -> bool:
            is_same_child = recorded.is_finished or self._identity.matches(_state(start).get("fingerprint"))
            return is_same_child and _state(start).get("grounds") == self._identity.grounds()

        usable = [turns for turns in recorded.conversations if may_serve(turns[0])]
        if not usable or (usable[0] is not recorded.conversations[0] and not recorded.is_finished):
            return False
        # The latest goes last, so that the child has its name.
        usable = [turns for turns in usable[::-1] if self._take_over(turns)][::-1]
        if usable:
            self._check = Check(recorded, usable)
            self._held = [self._start_turn(instructions if recorded.is_another_runs else usable[0][0].text)]
        return bool(usable)

    def _take_over(self, turns: list[Turn]) -> bool:
        try:
            for exchange in exchanges_of(turns):
                _reply_of(exchange.reply)
        except ValidationError:
            # Another release of pydantic-ai wrote it.
            return False
        self._conversation = turns[0].state["conversation"]
        # It may now finish with no request at all, which is not a failure to report usage.
        self._account.add(Usage(cost=0))
        # A stored redaction may stand for a key, so the child must not write it into a file.
        self._redactor.has_redacted |= any(REDACTED in turn.text for turn in turns if turn.kind == "tool_result")
        return True

    def _restore_request_state(self, turns: list[Turn]) -> None:
        for turn in turns:
            self.request_state |= turn.state.get("asking", {})

    async def reply(self, ask: Callable[[], Awaitable[ModelResponse]]) -> ModelResponse:
        """Gives the next stored reply, or else stores what `ask` gives. A garbled call raises `RequestError`."""
        self._replies += 1
        self._checked = checked = self._check.next_exchange() if self._check else None
        if checked is not None:
            reply = _reply_of(checked.reply)
            self._followed = [
                turn
                for turn in checked.followed
                if not checked.is_repeated(turn.state["position"]) or turn.kind == "note"
            ]
            self._held += [checked.reply.model_copy(update={"usage": None}), *self._followed]
        elif self._earlier:
            exchange = self._earlier.popleft()
            reply, self._followed = _reply_of(exchange.reply), exchange.followed
        else:
            await self._diverge()
            self._followed, paid = [], len(self._account.paid)
            try:
                reply = await ask()
            except RequestError as garbled:
                reply = garbled
            # The usage includes that of requests which had to be repeated.
            usage = Usage.total(self._account.paid[paid:]) if self._account.paid[paid:] else None
            fields = _fields(reply)
            fields["state"]["asking"] = self.request_state
            await self._store(self._turn(kind="reply", usage=usage, **fields))
        if isinstance(reply, RequestError):
            raise reply
        return reply

    async def finish(self) -> None:
        """The child has its answer."""
        if self._check is not None:
            self._check = None
            await self._request.transcript.confirm(self._held)

    async def _diverge(self) -> None:
        """Ends the check, if there is one. All that the child does from here on is new."""
        check, self._check = self._check, None
        if check is None:
            return
        self._restore_request_state(self._held if check.reason else check.latest)
        if check.reason:
            # An approval that the old conversation had used up must not serve again.
            self._conversation = secrets.token_hex(8)
            self._held[0] = self._start_turn(self._held[0].text)
        with self._request.report.waiting():
            await self._request.transcript.diverge(self._held, check.reason)

    async def note_cut_off(self, limit: int) -> None:
        """Stores the limit, so that a child which is interrupted now does not pay for the same cut-off reply again."""
        self.request_state["cut_off_at"] = limit
        text = f"The reply reached the limit of {limit:,} tokens."
        await self._store(self._turn(kind="note", text=text, state={"position": -1, "asking": self.request_state}))

    def call_id(self, position: int) -> str:
        """Names one tool call of the latest reply. A child that starts again never uses the name a second time."""
        return f"{self._request.key}-{self._conversation}-{self._replies}-{position}"

    def found(self, kind: str, position: int) -> Turn | None:
        """Gives what an earlier attempt stored about the tool call at `position` in the latest reply."""
        return next((turn for turn in self._followed if turn.kind == kind and turn.state["position"] == position), None)

    def is_repeated(self, position: int) -> bool:
        """Whether that tool call has run before, and runs again for a check."""
        return self._checked is not None and self._checked.is_repeated(position)

    def was_approved(self, position: int) -> bool:
        """Whether a person approved the tool call that a check repeats."""
        return self._checked is not None and self._checked.kind_of_tool(position) == "approved"

    async def end_check(self, reason: str) -> None:
        if self._check is not None:
            self._check.reason = reason
        await self._diverge()

    async def before_running(self, position: int) -> None:
        if not self.is_repeated(position):
            await self._diverge()

    async def add(self, kind: str, position: int, text: str, *, about: Mapping[str, Any] = {}, **fields: Any) -> None:
        """Stores a turn that follows from the latest reply, unless it is stored already."""
        if self._earlier or self.found(kind, position):
            return
        turn = self._turn(kind=kind, text=text, state={"position": position, "unknown": False, **about}, **fields)
        if self._check is not None and self.is_repeated(position) and kind != "note":
            self._held.append(turn)
            if kind == "tool_result" and not self._check.matches(position, self._held[-2], turn):
                await self._diverge()
        else:
            await self._diverge()
            await self._store(turn)

    def _turn(self, **fields: Any) -> Turn:
        return Turn(**self._redactor.json(fields))

    async def _store(self, turn: Turn) -> None:
        if type(self._request.transcript) is not Transcript:
            with self._request.report.waiting():
                # What has been paid for, or done, must be kept even by a run that is stopping.
                await uninterrupted(self._request.transcript.add(turn))


def _state(turn: Turn) -> dict[str, Any]:
    return turn.state if isinstance(turn.state, dict) else {}


def _fields(reply: ModelResponse | RequestError) -> dict[str, Any]:
    if isinstance(reply, RequestError):
        return {"text": reply.text, "failed": True, "state": encodable({"garbled": reply.message})}
    state = json.loads(_RESPONSE.dump_json(responses.sendable(reply), fallback=str))
    return {"text": responses.text_of(reply), "model": reply.model_name, "state": {"response": state}}


def _reply_of(turn: Turn) -> ModelResponse | RequestError:
    if turn.failed:
        return RequestError("garbled", turn.state["garbled"], text=turn.text)
    return _RESPONSE.validate_json(json.dumps(turn.state["response"]))
