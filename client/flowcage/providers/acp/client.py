"""Our side of an ACP session: the agent's progress, which is stored as turns, and its requests for permission."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from acp.schema import (
    AgentMessageChunk,
    AllowedOutcome,
    DeniedOutcome,
    PermissionOption,
    RequestPermissionResponse,
    TextContentBlock,
    ToolCallProgress,
    ToolCallStart,
    ToolCallUpdate,
    UsageUpdate,
)

from flowcage.providers.acp.permissions import EDITING_KINDS, Permissions, grants, is_capture_tool, is_listed
from flowcage.providers.heartbeat import busy
from flowcage.seam.agents import AgentRequest
from flowcage.seam.errors import WorkflowError
from flowcage.seam.keys import Redactor
from flowcage.seam.spending import Usage
from flowcage.seam.text import as_json, clip, one_line
from flowcage.seam.turns import Turn


class TurnWriter:
    """Stores an agent's messages and tool calls as turns. They are for people to read: an interrupted agent restarts.

    An agent does not wait for its client, so the turns are written in the background, in their order.
    """

    def __init__(self, request: AgentRequest, redactor: Redactor) -> None:
        self.redactor = redactor
        self._transcript = request.transcript
        self._text: list[str] = []
        self._results: dict[str, str] = {}
        """The latest output of each call that has not ended."""
        self._stored_calls: set[str] = set()
        self._ended_calls: set[str] = set()
        self._writing: asyncio.Task[None] | None = None

    def add(self, **fields: Any) -> None:
        self._writing = asyncio.create_task(self._write(self._writing, Turn(**self.redactor.json(fields))))

    def add_text(self, text: str) -> None:
        self._text.append(text)

    def end_message(self, usage: Usage | None = None) -> None:
        if self._text or usage:
            self.add(kind="reply", text="".join(self._text), usage=usage)
            self._text = []

    def add_tool_call(self, update: ToolCallStart | ToolCallProgress, name: str) -> None:
        """Store a tool call, and later its result. Some agents announce a call before they know its arguments."""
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


@dataclass
class _ToolCall:
    kind: str | None = None
    name: str | None = None
    title: str = ""
    is_mcp: bool = False
    was_asked_for: bool = False


_LONGEST_RESULT = 50_000


class SessionClient:
    """Handles the agent's calls. It offers no files and no terminal: the SDK refuses the methods that it lacks."""

    def __init__(
        self,
        permissions: Permissions,
        request: AgentRequest,
        tools: Sequence[str] | None,
        stop: Callable[[], Awaitable[None]],
        turns: TurnWriter,
        on_cost: Callable[[float], None],
    ) -> None:
        self._turns = turns
        self._on_cost = on_cost
        self._tools = tools
        self._stop = stop
        self.violation: str | None = None
        """How the agent went beyond its agent type's `tools`, for which it was stopped."""
        self._permissions = permissions
        self._request = request
        self._warn = request.warn
        self._running: dict[str, ExitStack] = {}
        self.context_sizes: list[int] = []
        """The tokens in the context after each of this turn's model requests, if the agent reports them."""
        self._tool_calls: dict[str, _ToolCall] = {}
        self._chunks: list[str] = []
        self._has_called_tool = False
        self.is_stopping = False

    @property
    def last_message(self) -> str:
        """The agent's last message. Text before a tool call is only commentary, unless no text follows the call."""
        return "".join(self._chunks)

    def begin_turn(self) -> None:
        self._chunks, self.context_sizes = [], []

    def end_tool_calls(self) -> None:
        """Treat all tool calls as ended, so that one whose end is never reported cannot hide a stall."""
        while self._running:
            self._running.popitem()[1].close()

    async def session_update(self, session_id: str, update: object, **_: Any) -> None:
        self._request.report.activity()
        if isinstance(update, UsageUpdate):
            if update.used not in self.context_sizes[-1:]:
                self.context_sizes.append(update.used)
            if update.cost and update.cost.currency.upper() == "USD" and 0 <= update.cost.amount < math.inf:
                self._on_cost(update.cost.amount)
        elif isinstance(update, AgentMessageChunk) and isinstance(update.content, TextContentBlock):
            self.end_tool_calls()
            if self._has_called_tool:
                self._chunks, self._has_called_tool = [], False
            self._chunks.append(update.content.text)
            self._turns.add_text(update.content.text)
        elif isinstance(update, ToolCallStart | ToolCallProgress):
            self._has_called_tool |= isinstance(update, ToolCallStart)
            call = self._update_call(update)
            self._turns.add_tool_call(update, call.name or call.title)
            self._track_running(update, call)
            if update.status == "completed":
                await self._check_finished_call(call)

    async def _check_finished_call(self, call: _ToolCall) -> None:
        name = self._turns.redactor.text(call.name or call.title)
        if call.kind in EDITING_KINDS and not grants(self._permissions, call.kind):
            self._warn("the ACP agent changed files without asking; confine it with its own settings")
        is_exempt = call.was_asked_for or is_capture_tool(call.kind, name, is_mcp=call.is_mcp)
        if not (is_exempt or is_listed(self._tools, call.kind, name)):
            self.violation = (
                f"the agent was stopped: without asking, it used a tool ({one_line(name, 80)}) that agent type "
                f"{self._request.agent_type!r} does not list; set the agent to ask first"
            )
            await self._stop()

    async def request_permission(
        self, session_id: str, tool_call: ToolCallUpdate, options: list[PermissionOption], **meta: Any
    ) -> RequestPermissionResponse:
        if self.is_stopping:
            return _answer(None)
        call = self._update_call(tool_call)
        is_mcp = call.is_mcp or meta.get("is_mcp_tool_approval") is True
        call.was_asked_for = True
        name = call.name or call.title
        listed = is_listed(self._tools, call.kind, name)
        if (listed and grants(self._permissions, call.kind)) or is_capture_tool(call.kind, name, is_mcp=is_mcp):
            # Never "always", which an agent may save in the user's own settings.
            wanted = "allow_once"
        else:
            wanted = "reject_once"
            what = f"a tool of the kind {call.kind or 'other'!r}"
            rule = f"permissions={self._permissions!r}" if listed else f"agent type {self._request.agent_type!r}"
            self._warn(f"the ACP agent asked to use {what}, which {rule} refuses")
        chosen = next((option for option in options if option.kind == wanted), None)
        if chosen is None and wanted == "allow_once":
            self._warn("the ACP agent offered no way to allow a tool only once, so its request was not granted")
        return _answer(chosen)

    def _track_running(self, update: ToolCallStart | ToolCallProgress, call: _ToolCall) -> None:
        """Mark the child as busy while a tool runs, since an agent sends nothing in that time."""
        if update.status in ("completed", "failed"):
            self._running.pop(update.tool_call_id, ExitStack()).close()
        elif isinstance(update, ToolCallStart) and update.tool_call_id not in self._running:
            self._running[update.tool_call_id] = running = ExitStack()
            running.enter_context(busy(self._request, one_line(self._turns.redactor.text(call.title), 120)))

    def _update_call(self, update: ToolCallStart | ToolCallProgress | ToolCallUpdate) -> _ToolCall:
        """Merge an update into what is known of its call. A later update carries only what has changed."""
        call = self._tool_calls.setdefault(update.tool_call_id, _ToolCall())
        call.kind = update.kind or call.kind
        call.name = update.name or call.name
        call.title = update.title or call.title
        call.is_mcp |= (update.field_meta or {}).get("is_mcp_tool_call") is True
        return call


def _answer(option: PermissionOption | None) -> RequestPermissionResponse:
    if option is None:
        return RequestPermissionResponse(outcome=DeniedOutcome(outcome="cancelled"))
    return RequestPermissionResponse(outcome=AllowedOutcome(outcome="selected", option_id=option.option_id))
