"""How a run ended, and what checking a script found."""

from typing import Any, Literal

from pydantic import Field

from flowcage.seam.agents import FailureKind, Usage
from flowcage.seam.dialects import DialectName
from flowcage.seam.errors import ErrorCode
from flowcage.seam.meta import Meta
from flowcage.seam.model import Frozen

StopReason = Literal["completed", "error", "cancelled"]


class ChildFailure(Frozen):
    """Why an `agent()` call gave `null`."""

    seq: int
    label: str
    kind: FailureKind
    reason: str
    raw_text: str | None = None


class DroppedItem(Frozen):
    """An item that became `null` because its thunk or stage threw."""

    hook: Literal["parallel", "pipeline"]
    index: int
    stage: int
    error: str


class RunSummary(Frozen):
    """A result without its value."""

    stop_reason: StopReason
    error: str | None = None
    error_code: ErrorCode | None = None
    agents_started: int = 0
    """Accepted `agent()` calls, including those that were reused or never left the queue."""
    agents_ran: int = 0
    agents_reused: int = 0
    usage: Usage = Field(default_factory=Usage)
    failures: tuple[ChildFailure, ...] = ()
    dropped: tuple[DroppedItem, ...] = ()
    dropped_count: int = 0
    """All dropped items; `dropped` lists the first 4,096."""
    warnings: tuple[str, ...] = ()


class RunResult(RunSummary):
    value: Any = None


class CheckResult(Frozen):
    meta: Meta
    dialect: DialectName
    warnings: tuple[str, ...]
