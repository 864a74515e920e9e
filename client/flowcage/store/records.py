"""What the store gives back."""

from dataclasses import dataclass
from typing import Any, Literal

from flowcage.seam.agents import Usage
from flowcage.seam.events import Event
from flowcage.seam.meta import Meta
from flowcage.seam.results import ChildFailure, RunSummary, StopReason


@dataclass(frozen=True)
class StoredRun:
    """A run as of its latest attempt. Times are seconds since the epoch."""

    id: str
    meta: Meta
    status: StopReason | Literal["running", "interrupted"]
    attempt: int
    created_at: float
    started_at: float
    ended_at: float | None
    summary: RunSummary | None
    origin: dict[str, Any]


@dataclass(frozen=True)
class StoredEvent:
    id: int
    attempt: int
    time: float
    call_key: str | None
    event: Event


@dataclass(frozen=True)
class StoredCall:
    """The reply that a resume would reuse, or else the latest ending of the call."""

    attempt: int
    prompt: str
    options: dict[str, Any]
    reply_json: str | None
    failure: ChildFailure | None
    usage: Usage | None
