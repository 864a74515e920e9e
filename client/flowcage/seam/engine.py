"""The abstract engine and run. Tools and adapters need no more than this."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum
from typing import Any, Self, TypedDict, Unpack

from flowcage.seam.dialects import DialectName
from flowcage.seam.events import Listener
from flowcage.seam.limits import Limits
from flowcage.seam.meta import Meta
from flowcage.seam.results import RunResult


class _Absent(Enum):
    ABSENT = "absent"


ABSENT = _Absent.ABSENT
"""No `args` at all. The script sees `undefined`, whereas `None` is `null`."""


class _RunOptions(TypedDict, total=False):
    meta: Any
    args: Any
    parent: Any
    subagent_provider: str | None
    max_total_agents: int | None
    budget: int | None


class StartOptions(_RunOptions, total=False):
    dialect: DialectName | None


class ResumeOptions(_RunOptions, total=False):
    script: str | None
    rerun_dependents: bool


class Run(ABC):
    """A run that has begun. Leaving `async with` disposes it."""

    id: str
    meta: Meta

    @abstractmethod
    async def result(self) -> RunResult:
        """Wait until the run has settled. A failed or cancelled run is a result, never an exception."""

    @abstractmethod
    def cancel(self, reason: str | None = None) -> None:
        """Settle the run as cancelled and stop its script and children. Does nothing to a settled run."""

    @abstractmethod
    async def dispose(self) -> None:
        """Cancel if need be, then wait at most `dispose_grace_ms` for the clean-up. Safe to repeat."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.dispose()


class WorkflowEngine(ABC):
    limits: Limits

    @abstractmethod
    def subscribe(self, listener: Listener) -> Callable[[], None]:
        """Send every run's events to `listener`, until the returned function is called."""

    @abstractmethod
    async def start(self, script: str, **options: Unpack[StartOptions]) -> Run:
        """Begin a run, or raise `WorkflowError` and leave nothing behind."""

    @abstractmethod
    async def resume(self, run_id: str, **options: Unpack[ResumeOptions]) -> Run:
        """Run a journalled run again, reusing its finished calls. An option left out keeps its stored value."""

    async def run(self, script: str, **options: Unpack[StartOptions]) -> RunResult:
        """Start, await the result and dispose. Cancelling the calling task cancels the run."""
        async with await self.start(script, **options) as run:
            return await run.result()
