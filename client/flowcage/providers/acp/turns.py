"""An agent's messages and tool calls as turns, for people to read. An interrupted agent starts again."""

import asyncio
from contextlib import suppress
from typing import Any

from acp.schema import ToolCallProgress, ToolCallStart

from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import WorkflowError
from flowcage.seam.keys import Redactor
from flowcage.seam.spending import Usage
from flowcage.seam.text import as_json, clip
from flowcage.seam.turns import Turn

_LONGEST_RESULT = 50_000


class TurnWriter:
    """An agent does not wait for its client, so turns are stored behind it, in their order."""

    def __init__(self, request: AgentRequest, redactor: Redactor) -> None:
        self.redactor = redactor
        self._transcript = request.transcript
        self._words: list[str] = []
        self._results: dict[str, str] = {}
        """The latest output of each call that has not ended."""
        self._stored_calls: set[str] = set()
        self._ended_calls: set[str] = set()
        self._writing: asyncio.Task[None] | None = None

    def add(self, **fields: Any) -> None:
        self._writing = asyncio.create_task(self._write(self._writing, Turn(**self.redactor.json(fields))))

    def say(self, text: str) -> None:
        self._words.append(text)

    def end_message(self, usage: Usage | None = None) -> None:
        if self._words or usage:
            self.add(kind="reply", text="".join(self._words), usage=usage)
            self._words = []

    def see_call(self, update: ToolCallStart | ToolCallProgress, name: str) -> None:
        """Some agents announce a call before they know its arguments."""
        call_id, has_ended = update.tool_call_id, update.status in ("completed", "failed")
        if call_id in self._ended_calls:
            return
        if call_id not in self._stored_calls and (update.raw_input or update.status not in (None, "pending")):
            self._stored_calls.add(call_id)
            self.end_message()
            arguments = "" if update.raw_input is None else as_json(update.raw_input)
            self.add(kind="tool_call", tool=name, call_id=call_id, text=arguments)
        self._results[call_id] = _result_of(update) or self._results.get(call_id, "")
        if has_ended:
            self._ended_calls.add(call_id)
            text = clip(self.redactor.text(self._results.pop(call_id)), _LONGEST_RESULT)
            self.add(kind="tool_result", tool=name, call_id=call_id, text=text, failed=update.status == "failed")

    async def flush(self) -> None:
        if self._writing is not None:
            await asyncio.shield(self._writing)

    async def _write(self, before: asyncio.Task[None] | None, turn: Turn) -> None:
        if before is not None:
            await before
        # A run whose journal fails stops by itself.
        with suppress(WorkflowError):
            await self._transcript.add(turn)


def _result_of(update: ToolCallStart | ToolCallProgress) -> str:
    texts = [getattr(getattr(block, "content", None), "text", None) for block in update.content or ()]
    raw = update.raw_output
    return "\n".join(filter(None, texts)) or ("" if raw is None else raw if isinstance(raw, str) else as_json(raw))
