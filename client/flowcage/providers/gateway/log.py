"""The turns of a child whose requests pass through the gateway, and the stored replies that spare it paying again.

Every reply is stored whole. A program that starts again gets it back for the very same request. An agent that saves
its own state has a *checkpoint* before each request that brings results: its state, with the files as they are. After
an interruption it goes on from the last one, and gets back the replies that followed it.
"""

import asyncio
import base64
import hashlib
import zlib
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from flowcage.models.reply_content import ReplyContent, text_of
from flowcage.models.vetting import Vetted
from flowcage.providers.capture import named
from flowcage.providers.gateway.conversation import Result, latest_first
from flowcage.seam.agents import AgentRequest
from flowcage.seam.cleanup import uninterrupted
from flowcage.seam.errors import WorkflowError
from flowcage.seam.keys import Redactor
from flowcage.seam.spending import Usage
from flowcage.seam.text import clip, well_formed
from flowcage.seam.turns import Turn

_RESTARTED = "Your program was stopped and has been started again, so anything that ran in the background has ended."
GO_ON = f"{_RESTARTED} Go on with the task from where you were."
_CUT_OFF = (
    f"{_RESTARTED} "
    "You had made the calls below, whose results were lost. Each may have run in whole, in part or not at all, so "
    "look before you repeat one. Then go on with the task."
)
_LONGEST_TEXT = 50_000
_MOST_RESULTS = 256

SaveState = Callable[[str], Awaitable[object | None]]
"""Gives what has changed in an agent's own state, as JSON, up to the result with that id. It is `None` if it cannot."""


@dataclass
class Earlier:
    """What an interrupted child has to go on with."""

    states: list[Any]
    """What `SaveState` gave, in order."""
    message: str | None
    """What to tell it. There is nothing to tell one that starts as it first did."""


def packed(data: bytes | bytearray) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()


def unpacked(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


class GatewayLog:
    def __init__(self, request: AgentRequest, redactor: Redactor, save_state: SaveState | None = None) -> None:
        self.turns_taken = 0
        """The replies to requests that offered tools."""
        self._request = request
        self._transcript = request.transcript
        self._redactor = redactor
        self._save_state = save_state if request.transcript.is_stored else None
        self._stored: dict[str, deque[str]] = {}
        """Earlier replies, by the keys of the requests that they answer."""
        self._tools: dict[str, str] = {}
        """The tool of each call that has no result yet, by the call's id."""
        self._own_calls: set[str] = set()
        """The ids of all its calls. In a thread, its conversation also has those of earlier children."""
        self._last_checkpoint = ""
        """The id of its last result."""
        self._checkpointing = asyncio.Lock()
        self._unwritten: list[Turn] = []
        self._writing: asyncio.Task[None] | None = None

    async def begin(self, system_prompt: str, identity: str) -> Earlier:
        """Turns that were stored under another `identity` are not used."""
        with self._request.report.waiting():
            turns = await self._transcript.earlier()
        if turns and turns[0].state == {"gateway": identity}:
            return self._take_over(turns)
        if len(turns) > 1:
            self._request.warn(f"{named(self._request)} starts again, since its program, model or type has changed")
        await self.begin_afresh(system_prompt, identity)
        return Earlier([], None)

    async def begin_afresh(self, system_prompt: str, identity: str) -> None:
        self._stored, self._tools, self._last_checkpoint, self.turns_taken = {}, {}, "", 0
        await self.flush()
        await self._transcript.add(self._turn("start", system_prompt, state={"gateway": identity}))

    def _take_over(self, turns: list[Turn]) -> Earlier:
        states: list[Any] = []
        later: list[Turn] = []
        for turn in turns[1:]:
            later.append(turn)
            self.turns_taken += turn.kind == "reply" and bool(turn.state and turn.state["has_tools"])
            if turn.kind == "tool_call":
                self._tools[str(turn.call_id)] = str(turn.tool)
                self._own_calls.add(str(turn.call_id))
            elif turn.kind == "tool_result":
                self._tools.pop(str(turn.call_id), None)
                if turn.state is not None:
                    self._last_checkpoint, later = str(turn.call_id), []
                    states.append(turn.state)
        calls = [f"- {turn.tool}: {clip(turn.text, 2000)}" for turn in later if turn.kind == "tool_call"]
        if self._save_state and calls and not self._transcript.is_later_work_undone():
            return Earlier(states, "\n".join([_CUT_OFF, *calls]))
        for turn in later:
            if turn.kind == "reply" and turn.state and turn.state["body"]:
                self._stored.setdefault(turn.state["key"], deque()).append(turn.state["body"])
        return Earlier(states, GO_ON if states else None)

    async def note_request(self, request: Vetted, body: bytes | bytearray) -> str:
        """Stores the results that it brings. Returns the key under which its reply is stored and found."""
        if not self._transcript.is_stored:
            return ""
        last, told, results = self._read(request) if self._tools or self._save_state else ("", "", [])
        if self._save_state is None:
            self._add(*results)
        elif results:
            with self._request.report.waiting():
                await self._checkpoint(self._save_state, results)
        if self._save_state and (last == self._last_checkpoint or last not in self._own_calls):
            # A request that an agent builds from its saved state is worded differently, so its place must do.
            body = ascii((last, "" if told == GO_ON else told, bool(request.tools))).encode()
        return hashlib.sha256(body).hexdigest()[:32]

    def _read(self, request: Vetted) -> tuple[str, str, list[Turn]]:
        """The id of its last result, the user's last message if that follows it, and the results that are new."""
        last = told = ""
        results: list[Turn] = []
        for found in latest_first(request):
            if not isinstance(found, Result):
                told = told if last or told else found
                continue
            last = last or found.call_id
            if found.call_id not in self._tools or len(results) >= _MOST_RESULTS:
                break
            about = {"tool": self._tools.pop(found.call_id), "call_id": found.call_id, "failed": found.failed}
            results.append(self._turn("tool_result", text_of(found.content), **about))
        return last, told, results[::-1]

    async def _checkpoint(self, save_state: SaveState, results: list[Turn]) -> None:
        async with self._checkpointing:
            await self.flush()
            state = await save_state(str(results[-1].call_id))
            if state is not None:
                results[-1] = results[-1].model_copy(update={"state": state})
                self._last_checkpoint, self._stored = str(results[-1].call_id), {}
            await uninterrupted(self._transcript.add_all(results, with_files=state is not None))

    def take_stored(self, key: str) -> bytes | None:
        replies = self._stored.get(key)
        return unpacked(replies.popleft()) if replies else None

    def note_reply(
        self, request: Vetted, key: str, said: ReplyContent, body: bytearray | None, model: str, usage: Usage | None
    ) -> None:
        """`body` is `None` for a reply that the agent did not get whole."""
        self.turns_taken += bool(request.tools) and body is not None
        if not self._transcript.is_stored:
            return
        state = None
        if body is not None:
            # A reply that holds a key cannot be stored as it is, and with the key taken out it must not be acted on.
            texts = [said.text, body.decode("latin-1"), *(call.arguments for call in said.calls.values())]
            holds_a_key = any(self._redactor.text(text) != text for text in texts)
            state = {"key": key, "has_tools": bool(request.tools), "body": None if holds_a_key else packed(body)}
        self._add(self._turn("reply", said.text, failed=body is None, model=model, usage=usage, state=state))
        for call in said.calls.values():
            self._tools[call.id] = call.name
            self._own_calls.add(call.id)
            self._add(self._turn("tool_call", call.arguments, tool=call.name, call_id=call.id))

    def note(self, text: str) -> None:
        """What the host has told the agent."""
        self._add(self._turn("note", text))

    def _turn(self, kind: Any, text: str, **fields: Any) -> Turn:
        return Turn(kind=kind, text=well_formed(clip(self._redactor.text(text), _LONGEST_TEXT)), **fields)

    def _add(self, *turns: Turn) -> None:
        """They are written in the background, in their order."""
        self._unwritten += turns
        if turns and (self._writing is None or self._writing.done()):
            self._writing = asyncio.create_task(self._write())

    async def _write(self) -> None:
        # A run whose journal fails stops by itself.
        with suppress(WorkflowError):
            while self._unwritten:
                turns, self._unwritten = self._unwritten, []
                await self._transcript.add_all(turns, with_files=False)

    async def flush(self) -> None:
        if self._writing is not None and not self._writing.done():
            await asyncio.wait([self._writing])
