"""What observers of an engine are told."""

from collections.abc import Awaitable, Callable
from typing import Literal

from pydantic import ConfigDict

from flowcage.seam.agents import Usage
from flowcage.seam.meta import Meta
from flowcage.seam.model import Frozen, Text
from flowcage.seam.questions import Question
from flowcage.seam.results import ChildFailure, DroppedItem, RunSummary, Worktree

CallKind = Literal["agent", "command", "tool"]
"""Whether the script called `agent()`, `sh()` or `tools.NAME()`."""
Outcome = Literal["completed", "failed", "cancelled"]
SuspensionReason = Literal["question", "timer", "pause", "quota", "drain", "rebuild"]


class RunInfo(Frozen):
    id: str
    meta: Meta


class _Event(Frozen):
    run: RunInfo
    number: int = 0
    """Counts a run's events from 1, over all its attempts."""
    time: float = 0
    """In seconds since the epoch."""
    attempt: int = 1


class StartEvent(_Event):
    type: Literal["workflow/start"] = "workflow/start"


class PhaseEvent(_Event):
    type: Literal["workflow/phase"] = "workflow/phase"
    title: Text


class LogEvent(_Event):
    type: Literal["workflow/log"] = "workflow/log"
    message: Text


class _CallEvent(_Event):
    seq: int
    kind: CallKind = "agent"
    label: Text
    phase: Text | None = None


class _AgentEvent(_CallEvent):
    child_id: Text
    model: Text | None = None
    reused: bool = False


class AgentStartEvent(_AgentEvent):
    type: Literal["workflow/agent-start"] = "workflow/agent-start"
    reason: Text | None = None
    """Why it runs, where a reply might have been reused: in a resume, or with `reuse`."""


class AgentEndEvent(_AgentEvent):
    type: Literal["workflow/agent-end"] = "workflow/agent-end"
    outcome: Outcome
    failure: ChildFailure | None = None
    usage: Usage | None = None
    """All that the call has used in this attempt, also before a suspension or a restart."""
    requested_model: Text | None = None
    """The model that the provider asked for. Here `model` is the one that answered last, where that is known."""
    recovers: tuple[int, ...] = ()
    """The `seq` of each failed call that this one repeated, and made good."""


class EndEvent(_Event, RunSummary):
    type: Literal["workflow/end"] = "workflow/end"


class AgentQueuedEvent(_CallEvent):
    """A call that has to wait for a slot. It may never start."""

    type: Literal["workflow/agent-queued"] = "workflow/agent-queued"


class AgentUnstartedEvent(_CallEvent):
    """A call that failed before it had a child, and so has neither a start nor an end."""

    type: Literal["workflow/agent-unstarted"] = "workflow/agent-unstarted"
    failure: ChildFailure


class AgentProgressEvent(_Event):
    """What a running child is doing now, and all that it has used so far."""

    type: Literal["workflow/agent-progress"] = "workflow/agent-progress"
    seq: int
    activity: Text = ""
    usage: Usage | None = None


class WarningEvent(_Event):
    type: Literal["workflow/warning"] = "workflow/warning"
    message: Text


class DroppedEvent(_Event):
    """Only for the items that a result lists."""

    type: Literal["workflow/dropped"] = "workflow/dropped"
    item: DroppedItem
    count: int = 0
    """How many items have been dropped so far, this one included. It is 0 in events of store format 2 or lower."""


class CountsEvent(_Event):
    """Sent when the other events imply lower counts: for drops beyond those listed, and before a suspension."""

    type: Literal["workflow/counts"] = "workflow/counts"
    agents_started: int
    commands_started: int
    tools_started: int = 0
    dropped_count: int


class WorktreeEvent(_Event):
    type: Literal["workflow/worktree"] = "workflow/worktree"
    worktree: Worktree
    kept: bool
    """True when it is made, and false if it is removed again."""


class QuestionEvent(_Event):
    type: Literal["workflow/question"] = "workflow/question"
    question: Question


class AnswerEvent(_Event):
    """A question is no longer open."""

    type: Literal["workflow/answer"] = "workflow/answer"
    question_id: str
    expired: bool = False


class SuspendedEvent(_Event):
    """The run has given up its sandbox and its workspace. Its children that were running go on when it does."""

    type: Literal["workflow/suspended"] = "workflow/suspended"
    reason: SuspensionReason
    until: float | None = None


class ContinuedEvent(_Event):
    """The same attempt goes on, after a suspension or the death of its process. No earlier event is repeated."""

    type: Literal["workflow/continued"] = "workflow/continued"


class UnknownEvent(_Event):
    """One that a later release stored, with the fields that it has there."""

    model_config = ConfigDict(extra="allow")
    type: str = "unknown"


Event = (
    StartEvent
    | PhaseEvent
    | LogEvent
    | AgentQueuedEvent
    | AgentStartEvent
    | AgentEndEvent
    | AgentUnstartedEvent
    | CountsEvent
    | EndEvent
    | AgentProgressEvent
    | WarningEvent
    | DroppedEvent
    | WorktreeEvent
    | QuestionEvent
    | AnswerEvent
    | SuspendedEvent
    | ContinuedEvent
    | UnknownEvent
)
"""Later releases add to these, so a listener must ignore the types that it does not know."""
Listener = Callable[[Event], Awaitable[object] | object]
