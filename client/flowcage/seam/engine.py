"""The abstract engine and run. Tools and adapters need no more than this."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self, TypedDict, Unpack

from flowcage.seam.dialects import DialectName
from flowcage.seam.errors import invalid
from flowcage.seam.events import DetailListener, Listener
from flowcage.seam.limits import Limits
from flowcage.seam.meta import Meta
from flowcage.seam.results import RunResult


class SubmitOptions(TypedDict, total=False):
    meta: Any
    """Leave it out to use the script's `export const meta` header."""
    args: Any
    """Any JSON. Left out, the script sees `undefined`; `None` is `null`."""
    filename: str | None
    """Shown in errors. Also names a run that has neither `meta` nor a header."""
    subagent_provider: str | None
    max_total_agents: int | None
    budget: int | None
    """In output tokens."""
    max_cost: float | None
    """In US dollars, over all attempts."""
    dialect: DialectName | None


class StartOptions(SubmitOptions, total=False):
    parent: Any


class ResumeOptions(StartOptions, total=False):
    script: str
    rerun_dependents: bool
    """Reuse nothing that is called after a rerun call has finished. For children that change files."""
    keep_failures: bool
    """Replay the calls that failed too, so that only unfinished ones run."""
    keep_spent: bool
    """Count what earlier attempts used against `budget`, which otherwise starts afresh."""


class Run(ABC):
    """A run that has begun. Leaving `async with` disposes it."""

    id: str
    meta: Meta

    @abstractmethod
    async def result(self) -> RunResult:
        """Wait until the run has settled. A failed or cancelled run is a result, never an exception.

        After `dispose`, it also has the usage, warnings and worktrees that children reported as they were stopped.
        """

    @abstractmethod
    def cancel(self, reason: str | None = None) -> None:
        """Settle the run as cancelled and stop its script and children. Does nothing to a settled run."""

    @abstractmethod
    async def dispose(self) -> None:
        """Cancel if need be, then wait at most `dispose_grace_ms` for the clean-up. Safe to repeat."""

    async def leave(self, drain_seconds: float = 25) -> None:
        """Let go of a stored run without cancelling it, so that a worker or `Engine.adopt` can go on with it."""
        raise invalid("this engine's runs cannot be left")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.dispose()


class WorkflowEngine(ABC):
    limits: Limits

    @abstractmethod
    def subscribe(self, listener: Listener | DetailListener, *, detail: bool = False) -> Callable[[], None]:
        """Send every run's events to `listener`, until the returned function is called. `detail` adds the rest."""

    @abstractmethod
    async def start(self, script: str, **options: Unpack[StartOptions]) -> Run:
        """Begin a run, or raise `WorkflowError` and leave nothing behind."""

    @abstractmethod
    async def resume(self, run_id: str, **options: Unpack[ResumeOptions]) -> Run:
        """Run a journalled run again, reusing its finished calls. An option left out keeps its stored value."""

    async def run(self, script: str, **options: Unpack[StartOptions]) -> RunResult:
        """Start, await the result and dispose. Cancelling the calling task cancels the run."""
        async with await self.start(script, **options) as run:
            await run.result()
        # Now with what the last children reported as they were disposed.
        return await run.result()
