"""Storing a child's turns in its run's journal, and replaying them.

After an interruption the child's loop runs again from the top, and is given the stored replies and tool results until
they run out. So whatever the loop counts, such as its turns and its tries at a schema, needs no restoring.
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
from flowcage.seam.agents import AgentRequest
from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.keys import REDACTED, Redactor
from flowcage.seam.spending import Usage
from flowcage.seam.text import encodable
from flowcage.seam.turns import Transcript, Turn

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
        self._earlier: deque[tuple[ModelResponse | RequestError, list[Turn]]] = deque()
        """Each reply that is still to be replayed, with the turns that followed it."""
        self._followed: list[Turn] = []
        self._conversation = secrets.token_hex(8)
        self._replies = 0
        self.request_state: dict[str, Any] = {}
        """The child's cache breakpoint and output limit. They are stored with each reply, and restored by `begin`."""

    async def begin(self, instructions: str) -> str:
        """Loads the stored turns, and returns the instructions to use.

        A child that goes on keeps its stored instructions, whatever the date and git's status are now.
        """
        with self._request.report.waiting():
            turns = await self._request.transcript.earlier()
        if turns:
            start, *rest = turns
            state = start.state if isinstance(start.state, dict) else {}
            if self._identity.matches(state.get("fingerprint")) and self._load(rest):
                self._conversation = state["conversation"]
                for turn in rest:
                    self.request_state |= turn.state.get("asking", {})
                # It may now finish with no request at all, which is not a failure to report usage.
                self._account.add(Usage(cost=0))
                # A stored redaction may stand for a key, so the child must not write it into a file.
                self._redactor.has_redacted |= any(REDACTED in turn.text for turn in rest if turn.kind == "tool_result")
                return start.text
            if rest:
                self._request.warn(
                    f"{named(self._request)} starts again, since its model, system prompt or tools have changed"
                )
        state = {"fingerprint": self._identity.digest(), "conversation": self._conversation}
        await self._store(kind="start", text=instructions, state=state)
        return instructions

    async def reply(self, ask: Callable[[], Awaitable[ModelResponse]]) -> ModelResponse:
        """Gives the next stored reply, or else stores what `ask` gives. A garbled call raises `RequestError`."""
        self._replies += 1
        if self._earlier:
            reply, self._followed = self._earlier.popleft()
        else:
            self._followed, paid = [], len(self._account.paid)
            try:
                reply = await ask()
            except RequestError as garbled:
                reply = garbled
            # The usage includes that of requests which had to be repeated.
            usage = Usage.total(self._account.paid[paid:]) if self._account.paid[paid:] else None
            fields = _fields(reply)
            fields["state"]["asking"] = self.request_state
            await self._store(kind="reply", usage=usage, **fields)
        if isinstance(reply, RequestError):
            raise reply
        return reply

    async def note_cut_off(self, limit: int) -> None:
        """Stores the limit, so that a child which is interrupted now does not pay for the same cut-off reply again."""
        self.request_state["cut_off_at"] = limit
        text = f"The reply reached the limit of {limit:,} tokens."
        await self._store(kind="note", text=text, state={"position": -1, "asking": self.request_state})

    def call_id(self, position: int) -> str:
        """Names one tool call of the latest reply. A child that starts again never uses the name a second time."""
        return f"{self._request.key}-{self._conversation}-{self._replies}-{position}"

    def found(self, kind: str, position: int) -> Turn | None:
        """Gives what an earlier attempt stored about the tool call at `position` in the latest reply."""
        return next((turn for turn in self._followed if turn.kind == kind and turn.state["position"] == position), None)

    async def add(self, kind: str, position: int, text: str, *, unknown: bool = False, **fields: Any) -> None:
        """Stores a turn that follows from the latest reply, unless it is stored already."""
        if not (self._earlier or self.found(kind, position)):
            await self._store(kind=kind, text=text, state={"position": position, "unknown": unknown}, **fields)

    def _load(self, turns: list[Turn]) -> bool:
        try:
            for turn in turns:
                if turn.kind == "reply":
                    self._earlier.append((_reply_of(turn), []))
                elif self._earlier:
                    self._earlier[-1][1].append(turn)
        except ValidationError:
            # Another release of pydantic-ai wrote it.
            self._earlier.clear()
            return False
        return True

    async def _store(self, **fields: Any) -> None:
        if type(self._request.transcript) is not Transcript:
            with self._request.report.waiting():
                # What has been paid for, or done, must be kept even by a run that is stopping.
                await uninterrupted(self._request.transcript.add(Turn(**self._redactor.json(fields))))


def _fields(reply: ModelResponse | RequestError) -> dict[str, Any]:
    if isinstance(reply, RequestError):
        return {"text": reply.text, "failed": True, "state": encodable({"garbled": reply.message})}
    state = json.loads(_RESPONSE.dump_json(responses.sendable(reply), fallback=str))
    return {"text": responses.text_of(reply), "model": reply.model_name, "state": {"response": state}}


def _reply_of(turn: Turn) -> ModelResponse | RequestError:
    if turn.failed:
        return RequestError("garbled", turn.state["garbled"], text=turn.text)
    return _RESPONSE.validate_json(json.dumps(turn.state["response"]))
