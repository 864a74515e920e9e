"""What observers of an engine are told."""

from collections.abc import Awaitable, Callable
from typing import Literal

from pydantic import ConfigDict

from flowcage.seam.agents import Usage
from flowcage.seam.meta import Meta
from flowcage.seam.model import Frozen, Text
from flowcage.seam.questions import Question
from flowcage.seam.results import ChildFailure, DroppedItem, RunSummary, Worktree

Outcome = Literal["completed", "failed", "cancelled"]
SuspensionReason = Literal["question", "timer", "pause", "quota", "drain"]


class RunInfo(Frozen):
    id: str
    meta: Meta


class _Event(Frozen):
    run: RunInfo
    number: int = 0
    """Counts a run's events from 1, over all its attempts, the detailed ones included."""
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


class _AgentEvent(_Event):
    seq: int
    label: Text
    phase: Text | None = None
    child_id: Text
    model: Text | None = None
    reused: bool = False


class AgentStartEvent(_AgentEvent):
    type: Literal["workflow/agent-start"] = "workflow/agent-start"


class AgentEndEvent(_AgentEvent):
    type: Literal["workflow/agent-end"] = "workflow/agent-end"
    outcome: Outcome
    failure: ChildFailure | None = None
    usage: Usage | None = None
    """All that the call has used in this attempt, also before a suspension or a restart."""
    requested_model: Text | None = None
    """The model that the provider asked for. Here `model` is the one that answered last, where that is known."""


class EndEvent(_Event, RunSummary):
    type: Literal["workflow/end"] = "workflow/end"


Event = StartEvent | PhaseEvent | LogEvent | AgentStartEvent | AgentEndEvent | EndEvent
"""All that a listener gets, unless it asks for detail. It gains no member."""


class AgentQueuedEvent(_Event):
    """A call that has to wait for a slot. It may never start."""

    type: Literal["workflow/agent-queued"] = "workflow/agent-queued"
    seq: int
    label: Text
    phase: Text | None = None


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


DetailEvent = (
    Event
    | AgentQueuedEvent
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
"""Later releases add to these."""
Listener = Callable[[Event], Awaitable[object] | object]
DetailListener = Callable[[DetailEvent], Awaitable[object] | object]
