"""A child's turns: what a person reads of it, and what lets a later attempt go on where it stopped."""

from typing import Any, Literal

from flowcage.seam.model import Frozen, Text
from flowcage.seam.spending import Usage


class Turn(Frozen):
    """The provider redacts its keys from all of it."""

    kind: Literal["start", "reply", "tool_call", "tool_result", "note"]
    """`start` opens a conversation. `tool_call` is stored just before the tool runs."""
    text: Text = ""
    """The system prompt, the model's words, the arguments as JSON, the result, or what the host told the model."""
    tool: Text | None = None
    call_id: Text | None = None
    failed: bool = False
    model: Text | None = None
    usage: Usage | None = None
    state: Any = None
    """JSON of the provider's own, which it needs in order to go on. It is never shown."""
    attempt: int = 0
    time: float = 0
    """This and `attempt` are set by the engine."""


class Transcript:
    """`request.transcript`. This base keeps nothing, like a run with no store."""

    async def earlier(self) -> list[Turn]:
        """If this child was interrupted in an earlier attempt, its turns from the last `start` on."""
        return []

    async def add(self, turn: Turn) -> None:
        """Returns once the turn can no longer be lost. A `tool_result` is committed with the workspace's files."""
