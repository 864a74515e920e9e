"""The calls that an agent makes to its client: progress, and requests for permission."""

from collections.abc import Callable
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
)

from flowcage.providers.acp.permissions import EDITING_KINDS, Permissions, grants, is_capture_tool


@dataclass
class _ToolCall:
    kind: str | None = None
    name: str | None = None
    title: str = ""


class SessionClient:
    """Offers the agent no files and no terminal: the SDK refuses the methods that are missing here."""

    def __init__(self, permissions: Permissions, warn: Callable[[str], None]) -> None:
        self._permissions = permissions
        self._warn = warn
        self._tool_calls: dict[str, _ToolCall] = {}
        self._chunks: list[str] = []
        self._has_moved_on = False
        self.is_stopping = False

    @property
    def last_message(self) -> str:
        """What the agent said before a tool call is commentary, unless it said nothing afterwards."""
        return "".join(self._chunks)

    async def session_update(self, session_id: str, update: object, **_: Any) -> None:
        if isinstance(update, AgentMessageChunk) and isinstance(update.content, TextContentBlock):
            if self._has_moved_on:
                self._chunks, self._has_moved_on = [], False
            self._chunks.append(update.content.text)
        elif isinstance(update, ToolCallStart | ToolCallProgress):
            self._has_moved_on |= isinstance(update, ToolCallStart)
            call = self._remember(update)
            if update.status == "completed" and call.kind in EDITING_KINDS and not grants(self._permissions, call.kind):
                self._warn("the ACP agent changed files without asking; confine it with its own settings")

    async def request_permission(
        self, session_id: str, tool_call: ToolCallUpdate, options: list[PermissionOption], **_: Any
    ) -> RequestPermissionResponse:
        if self.is_stopping:
            return _answer(None)
        call = self._remember(tool_call)
        if grants(self._permissions, call.kind) or is_capture_tool(call.kind, call.name or call.title):
            # An agent may save an "always" in the user's own settings.
            wanted = "allow_once"
        else:
            wanted = "reject_once"
            what = f"a tool of the kind {call.kind or 'other'!r}"
            self._warn(f"the ACP agent asked to use {what}, which permissions={self._permissions!r} refuses")
        chosen = next((option for option in options if option.kind == wanted), None)
        if chosen is None and wanted == "allow_once":
            self._warn("the ACP agent offered no way to allow a tool only once, so its request was not granted")
        return _answer(chosen)

    def _remember(self, update: ToolCallStart | ToolCallProgress | ToolCallUpdate) -> _ToolCall:
        """A later message about a call carries only what has changed."""
        call = self._tool_calls.setdefault(update.tool_call_id, _ToolCall())
        call.kind = update.kind or call.kind
        call.name = update.name or call.name
        call.title = update.title or call.title
        return call


def _answer(option: PermissionOption | None) -> RequestPermissionResponse:
    if option is None:
        return RequestPermissionResponse(outcome=DeniedOutcome(outcome="cancelled"))
    return RequestPermissionResponse(outcome=AllowedOutcome(outcome="selected", option_id=option.option_id))
