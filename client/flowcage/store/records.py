"""What the store gives back."""

from dataclasses import dataclass, field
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
    """The latest ending of a call."""

    prompt: str
    options: dict[str, Any]
    reply_json: str | None
    failure: ChildFailure | None
    usage: Usage | None


@dataclass(frozen=True)
class History:
    """What a new attempt takes over from the earlier ones."""

    seed: str
    attempts: int = 0
    reusable: list[str] = field(default_factory=list)
    """The keys of finished calls and sleeps, in the order in which the script got them."""
    readings: dict[str, list[float]] = field(default_factory=dict)
