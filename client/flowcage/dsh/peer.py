"""The connection to dsh. It is also the run's provider: each child is one of dsh's subagents."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from flowcage.seam.agents import AgentFailed, AgentReply, AgentRequest, FailureKind
from flowcage.seam.providers import StartedChild

Message = dict[str, Any]
_FAILURES: dict[str, FailureKind] = {"max-tokens": "token_limit", "refusal": "refusal"}


class SubagentError(Exception):
    """An error that dsh reported, with its message."""


class Peer:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._numbers = itertools.count(1)
        self._inboxes: dict[int, asyncio.Queue[Message]] = {}
        self._listening = True

    def send(self, message: Message) -> None:
        """Send a message without waiting. The buffer stays bounded, since the run's limits bound what it sends."""
        if not self._writer.is_closing():
            self._writer.write(json.dumps(message).encode() + b"\n")

    async def receive(self) -> Message | None:
        """Read the next message, or `None` once dsh has gone, even in the middle of a line."""
        try:
            return dict(json.loads(await self._reader.readuntil()))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    async def until_cancelled(self) -> str:
        """Pass each child its messages until dsh cancels the run or goes, and return the reason.

        From then on dsh disposes of the children without being asked.
        """
        while message := await self.receive():
            if "child" not in message:
                break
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
    async def open(self, request: AgentRequest) -> AsyncIterator[StartedChild]:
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
        why = ended["stopReason"]
        if why == "completed":
            return AgentReply(text=ended["text"], structured=ended.get("structured"))
        reason = f"dsh's subagent {self.id} ended with '{why}': {ended.get('diagnostic') or 'its session says why'}"
        raise AgentFailed(reason, kind=_FAILURES.get(why, "error"), raw_text=ended["text"] or None)


async def _next(inbox: asyncio.Queue[Message], expected: str) -> Any:
    """Wait for the message of this kind. Other kinds come only with a cancel, which is about to end this task."""
    while True:
        message = await inbox.get()
        if expected in message:
            return message[expected]
        if "fault" in message:
            raise SubagentError(message["fault"])
