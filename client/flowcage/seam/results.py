"""How a run ended, and what checking a script found."""

from typing import Any, Literal

from pydantic import Field

from flowcage.seam.agents import FailureKind, Usage
from flowcage.seam.dialects import DialectName
from flowcage.seam.errors import ErrorCode
from flowcage.seam.meta import Meta
from flowcage.seam.model import Frozen, Text
from flowcage.seam.workspace import Changes

EndReason = Literal["completed", "error", "cancelled"]
StopReason = Literal[EndReason, "left"]
"""A run that was `left` has not ended: its caller let go of it, and a worker can go on with it."""


def cancelled_message(reason: str | None) -> str:
    return "the run was cancelled" + (f": {reason}" if reason else "")


class ChildFailure(Frozen):
    """Why an `agent()` call gave `null`."""

    seq: int
    label: Text
    kind: FailureKind
    reason: Text
    raw_text: Text | None = None


class DroppedItem(Frozen):
    """An item that became `null` because its thunk or stage threw."""

    hook: Literal["parallel", "pipeline"]
    index: int
    stage: int
    error: Text


class Worktree(Frozen):
    """A child's worktree on the host."""

    seq: int
    label: Text
    path: Text
    branch: Text


class RunSummary(Frozen):
    """A result without its value."""

    stop_reason: StopReason
    error: Text | None = None
    error_code: ErrorCode | None = None
    error_limit: Text | None = None
    """The setting that was passed, such as `max_value_bytes`."""
    error_seq: int | None = None
    """The call whose failure ended the run."""
    agents_started: int = 0
    """Accepted `agent()` calls, including those that were reused or never left the queue."""
    agents_ran: int = 0
    agents_reused: int = 0
    commands_started: int = 0
    """These three count `sh()` calls in the same way."""
    commands_ran: int = 0
    commands_reused: int = 0
    tools_started: int = 0
    """And these three `tools.NAME()` calls."""
    tools_ran: int = 0
    tools_reused: int = 0
    usage: Usage = Field(default_factory=Usage)
    """Of this attempt."""
    total_usage: Usage = Field(default_factory=Usage)
    """Of all attempts together."""
    usage_by_model: dict[Text, Usage] = Field(default_factory=dict)
    """`total_usage`, by the model that really answered. The name is empty where no provider gave one."""
    lost_cost: float = 0
    """The most that requests whose answers never came can have cost. It counts against `max_cost`."""
    failures: tuple[ChildFailure, ...] = ()
    recovered: tuple[int, ...] = ()
    """The `seq` of each failure that a retry made good: the same call, made again afterwards, succeeded."""
    dropped: tuple[DroppedItem, ...] = ()
    dropped_count: int = 0
    """All dropped items; `dropped` lists the first 4,096."""
    warnings: tuple[Text, ...] = ()
    worktrees: tuple[Worktree, ...] = ()
    """Those that were kept, in this attempt or an earlier one."""

    @property
    def calls_started(self) -> int:
        """Of all kinds together."""
        return self.agents_started + self.commands_started + self.tools_started

    @property
    def lost_calls(self) -> tuple[ChildFailure, ...]:
        """The failures that no retry made good."""
        recovered = set(self.recovered)
        return tuple(failure for failure in self.failures if failure.seq not in recovered)

    @property
    def losses(self) -> int:
        """How many calls and items were lost. A completed run's value is whole only if this is 0."""
        return len(self.lost_calls) + self.dropped_count


class RunResult(RunSummary):
    value: Any = None
    changes: Changes | None = None
    """What the run did to its workspace, if the engine has one."""


class CheckResult(Frozen):
    meta: Meta
    dialect: DialectName
    warnings: tuple[Text, ...]
