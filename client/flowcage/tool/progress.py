"""How far a run has got, as one line."""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import suppress

from flowcage.seam.engine import Run, WorkflowEngine
from flowcage.seam.events import AgentEndEvent, AgentStartEvent, Event, LogEvent, PhaseEvent
from flowcage.seam.results import RunResult
from flowcage.seam.text import one_line
from flowcage.tool.base import OnProgress

_PAUSE_SECONDS = 0.25
# Some clients restart their timeout at each report, so one slow child must not mean silence.
_HEARTBEAT_SECONDS = 10.0


class Tally:
    def __init__(self) -> None:
        self._running = self._done = self._failed = 0
        self._phase = self._log = ""

    def see(self, event: Event) -> None:
        match event:
            case AgentStartEvent():
                self._running += 1
            case AgentEndEvent():
                self._running -= 1
                self._done += event.outcome == "completed"
                self._failed += event.outcome == "failed"
            case PhaseEvent():
                self._phase = event.title
            case LogEvent():
                self._log = event.message

    def __str__(self) -> str:
        phase = f"phase {one_line(self._phase, 80)}; " if self._phase else ""
        log = f"; last log: {one_line(self._log)}" if self._log else ""
        return f"{phase}agents: {self._done} done, {self._failed} failed, {self._running} running{log}"


async def see_through(
    engine: WorkflowEngine, starting: Awaitable[Run], on_progress: OnProgress | None
) -> tuple[Run, RunResult]:
    """Wait for a run to start and settle. It is disposed however this ends."""
    async with await starting as run:
        if on_progress is None:
            return run, await _result(run)
        tally, changed = Tally(), asyncio.Event()

        def listen(event: Event) -> None:
            if event.run.id == run.id:
                tally.see(event)
                changed.set()

        # Nothing is missed: the script begins only once this task has yielded.
        unsubscribe = engine.subscribe(listen)
        reporting = asyncio.create_task(
            _report(f"{one_line(run.meta.name, 80)} ({run.id})", tally, changed, on_progress)
        )
        try:
            return run, await _result(run)
        finally:
            unsubscribe()
            reporting.cancel()


async def _result(run: Run) -> RunResult:
    try:
        return await run.result()
    except asyncio.CancelledError:
        run.cancel("the tool call was aborted, or timed out")
        raise


async def _report(heading: str, tally: Tally, changed: asyncio.Event, on_progress: OnProgress) -> None:
    """A slow receiver gets fewer reports, and never holds up the run."""
    try:
        while True:
            changed.clear()
            await on_progress(f"{heading}: {tally}")
            await asyncio.sleep(_PAUSE_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEARTBEAT_SECONDS):
                    await changed.wait()
    except Exception:
        logging.getLogger("flowcage").exception("on_progress raised, and gets no more reports")
