"""dsh, at the other end of a socket. It is also the provider: each child is one of its subagents."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from flowcage.seam.agents import AgentFailed, AgentReply, AgentRequest, FailureKind
from flowcage.seam.providers import Child

Message = dict[str, Any]
_FAILURES: dict[str, FailureKind] = {"max-tokens": "token_limit", "refusal": "refusal"}


class SubagentError(Exception):
    """dsh's own words."""


class Peer:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._numbers = itertools.count(1)
        self._inboxes: dict[int, asyncio.Queue[Message]] = {}
        self._listening = True

    def send(self, message: Message) -> None:
        """It never waits. What a run can send is bounded by its limits."""
        if not self._writer.is_closing():
            self._writer.write(json.dumps(message).encode() + b"\n")

    async def receive(self) -> Message | None:
        """`None` once dsh has gone, even in the middle of a line."""
        try:
            return dict(json.loads(await self._reader.readuntil()))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    async def until_cancelled(self) -> str:
        """Hands the children their messages, and gives the reason. From then on dsh disposes of them unasked."""
        while (message := await self.receive()) and "child" in message:
            if inbox := self._inboxes.get(message["child"]):
                inbox.put_nowait(message)
        self._listening = False
        for inbox in self._inboxes.values():
            inbox.put_nowait({"disposed": True})
        return str(message["cancel"]) if message else "DeepSeek Harness has gone"

    async def close(self) -> None:
        self._writer.close()
        with suppress(ConnectionError):
            await self._writer.wait_closed()

    @asynccontextmanager
    async def open(self, request: AgentRequest) -> AsyncIterator[Child]:
        number = next(self._numbers)
        inbox = self._inboxes[number] = asyncio.Queue()
        wanted = {name: getattr(request, name) for name in ("prompt", "label", "schema", "provider", "model")}
        self.send({"child": number, "open": {name: value for name, value in wanted.items() if value is not None}})
        try:
            yield _Subagent(await _next(inbox, "started"), inbox)
        finally:
            self.send({"child": number, "dispose": True})
            while self._listening and "disposed" not in await inbox.get():
                pass
            del self._inboxes[number]


@dataclass
class _Subagent:
    id: str
    inbox: asyncio.Queue[Message]

    async def reply(self) -> AgentReply:
        ended = await _next(self.inbox, "ended")
        if (why := ended["stopReason"]) == "completed":
            return AgentReply(text=ended["text"], structured=ended.get("structured"))
        reason = f"dsh's subagent {self.id} ended with '{why}': {ended.get('diagnostic') or 'its session says why'}"
        raise AgentFailed(reason, kind=_FAILURES.get(why, "error"), raw_text=ended["text"] or None)


async def _next(inbox: asyncio.Queue[Message], expected: str) -> Any:
    # Anything else comes with a cancel, which is about to end this task.
    while expected not in (message := await inbox.get()):
        if "fault" in message:
            raise SubagentError(message["fault"])
    return message[expected]
