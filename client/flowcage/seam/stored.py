"""What a store gives back about its runs."""

from dataclasses import dataclass, field
from typing import Any, Literal

from flowcage.seam.events import Event
from flowcage.seam.meta import Meta
from flowcage.seam.questions import Question
from flowcage.seam.results import ChildFailure, EndReason, RunSummary
from flowcage.seam.spec import Launch
from flowcage.seam.spending import Usage

Status = Literal[EndReason, "running", "interrupted", "queued", "suspended"]


@dataclass(frozen=True)
class StoredRun:
    """A run as of its latest attempt. Times are seconds since the epoch."""

    id: str
    meta: Meta
    status: Status
    attempt: int
    created_at: float
    started_at: float
    ended_at: float | None
    summary: RunSummary | None
    origin: dict[str, Any]
    """The user's own notes. flowcage stores them and never reads them."""
    scope: str | None = None
    paused: bool = False
    questions: tuple[Question, ...] = ()
    """Those that are waiting for an answer."""
    wakes_at: float | None = None
    """For a suspended run that will go on by itself."""
    launch: Launch = field(default_factory=Launch)


@dataclass(frozen=True)
class Backlog:
    """The ids of one scope's runs that have a place under its `max_concurrent_runs`, and of those that need one."""

    running: list[str] = field(default_factory=list)
    due: list[str] = field(default_factory=list)
    """In the order in which they should start."""


@dataclass(frozen=True)
class StoredEvent:
    id: int
    attempt: int
    time: float
    call_key: str | None
    event: Event


@dataclass(frozen=True)
class StoredCall:
    """The reply that a resume would reuse, or else the latest try of the call, which may still be running."""

    attempt: int
    prompt: str
    options: dict[str, Any]
    reply_json: str | None
    failure: ChildFailure | None
    usage: Usage | None
