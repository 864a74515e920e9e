"""A child's turns: what a person reads of it, and what lets a later attempt go on where it stopped."""

from typing import Any, Literal, NamedTuple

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
    """This, `attempt` and `reached` are set by the engine."""
    reached: Literal["workspace", "network"] | None = None
    """On a `tool_result`, how far the tool reached. A `tool_call` that was cut off has `workspace` if it was undone."""


class Recorded(NamedTuple):
    """A child's earlier conversations, whose replies stand as far as its tools give what they gave."""

    conversations: list[list[Turn]]
    """The latest first. Each begins with its `start`."""
    is_finished: bool = False
    """Whether the call had a reply."""
    is_another_runs: bool = False


class ThreadSoFar(NamedTuple):
    states: list[Any]
    """What each earlier call that had a reply gave to `add_to_thread`, in order."""
    has_failed: bool = False
    """Whether the last call did. It has added nothing, but may have changed files."""


class Transcript:
    """`request.transcript`. This base keeps nothing, like a run with no store."""

    is_stored = False

    async def earlier(self) -> list[Turn]:
        """If this child was interrupted in an earlier attempt, its turns from the last `start` on."""
        return []

    async def to_check(self) -> Recorded:
        """For a provider that `can_check`. If it draws on these, `confirm` or `diverge` must follow."""
        return Recorded([])

    async def confirm(self, turns: list[Turn]) -> None:
        """Every read gave what it gave, so the reply is reused. `turns` are those of the check."""

    async def diverge(self, turns: list[Turn], reason: str | None) -> None:
        """The child goes on from `turns`. There is no `reason` if the latest conversation has merely run out."""

    async def add(self, turn: Turn) -> None:
        """Returns once the turn can no longer be lost. A `tool_result` is committed with the workspace's files."""

    async def add_all(self, turns: list[Turn], *, with_files: bool) -> None:
        """In one commit. A child that goes on finds the files as they were at its last turns `with_files`."""

    def is_later_work_undone(self) -> bool:
        """After `earlier`: whether nothing is left of what the child did after those turns."""
        return False

    async def thread_so_far(self) -> ThreadSoFar:
        """For a call with a `thread`."""
        return ThreadSoFar([])

    def add_to_thread(self, state: Any, conversation: Any) -> None:
        """Before a reply in a thread: what this call has added to the conversation, as JSON with no keys in it.

        The keys of the thread's later calls depend on `conversation`. It is `state` without what may differ in a
        check that confirms the reply, such as the date.
        """
