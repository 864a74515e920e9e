"""What observers of an engine are told."""

from collections.abc import Awaitable, Callable
from typing import Literal

from flowcage.seam.agents import Usage
from flowcage.seam.meta import Meta
from flowcage.seam.model import Frozen
from flowcage.seam.results import ChildFailure, RunSummary

Outcome = Literal["completed", "failed", "cancelled"]


class RunInfo(Frozen):
    id: str
    meta: Meta


class _Event(Frozen):
    run: RunInfo


class StartEvent(_Event):
    type: Literal["workflow/start"] = "workflow/start"


class PhaseEvent(_Event):
    type: Literal["workflow/phase"] = "workflow/phase"
    title: str


class LogEvent(_Event):
    type: Literal["workflow/log"] = "workflow/log"
    message: str


class _AgentEvent(_Event):
    seq: int
    label: str
    phase: str | None = None
    child_id: str
    model: str | None = None
    reused: bool = False


class AgentStartEvent(_AgentEvent):
    type: Literal["workflow/agent-start"] = "workflow/agent-start"


class AgentEndEvent(_AgentEvent):
    type: Literal["workflow/agent-end"] = "workflow/agent-end"
    outcome: Outcome
    failure: ChildFailure | None = None
    usage: Usage | None = None


class EndEvent(_Event, RunSummary):
    type: Literal["workflow/end"] = "workflow/end"


Event = StartEvent | PhaseEvent | LogEvent | AgentStartEvent | AgentEndEvent | EndEvent
Listener = Callable[[Event], Awaitable[object] | object]
