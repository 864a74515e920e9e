"""Waiting for a live run, and saying in one line how far it has got."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable
from contextlib import AsyncExitStack, ExitStack, suppress

from flowcage.engine.engine import Engine
from flowcage.engine.handle import Run
from flowcage.runs.text import cost_of
from flowcage.runs.view import CallStatus, RunView
from flowcage.seam.events import Event, SuspendedEvent
from flowcage.seam.results import RunResult
from flowcage.seam.text import one_line
from flowcage.tool.base import OnProgress

LOG_LINES = 10
"""How many of a script's last log lines a model may be shown."""
_PAUSE_SECONDS = 0.25
# Some clients restart their timeout at each report, so one slow child must not mean silence.
_HEARTBEAT_SECONDS = 10.0
_background: set[asyncio.Task[None]] = set()


def progress_line(view: RunView) -> str:
    """Say in one line how far a run has got."""
    attempt = view.latest
    parts = [f"phase {one_line(attempt.phase, 80)}"] if attempt.phase else []
    parts.append(f"agents: {_counts(attempt.agents)}")
    if attempt.commands.total():
        parts.append(f"commands: {_counts(attempt.commands)}")
    if attempt.tools.total():
        parts.append(f"tool calls: {_counts(attempt.tools)}")
    if cost := cost_of(attempt.usage):
        parts.append(cost)
    if attempt.log:
        parts.append(f"last log: {one_line(attempt.log[-1].message)}")
    return "; ".join(parts)


def _counts(statuses: Counter[CallStatus]) -> str:
    done = statuses["completed"] + statuses["reused"]
    queued = f", {statuses['queued']} queued" if statuses["queued"] else ""
    return f"{done} done, {statuses['failed']} failed, {statuses['running']} running{queued}"


async def run_to_the_end(
    engine: Engine, starting: Awaitable[Run], on_progress: OnProgress | None
) -> tuple[Run, RunResult | None, RunView]:
    """Start a run and wait for its result. The run is disposed however this ends, unless it goes on.

    The result is `None` if the run is suspended for something other than its own timer, and so goes to the background,
    or if the engine has left it to another worker.
    """
    view, changed, waiting = RunView(log_lines=LOG_LINES), asyncio.Event(), asyncio.Event()

    def listen(event: Event) -> None:
        if event.run.id == run.id:
            view.apply(event)
            changed.set()
            if isinstance(event, SuspendedEvent) and event.reason != "timer":
                waiting.set()

    async with AsyncExitStack() as owning:
        run = await owning.enter_async_context(await starting)
        with ExitStack() as undo:
            # The listener misses only the start event, since the script begins once this task has yielded.
            undo.callback(engine.subscribe(listen))
            if on_progress is not None:
                heading = f"{one_line(run.meta.name, 80)} ({run.id})"
                undo.callback(asyncio.create_task(_report(heading, view, changed, on_progress)).cancel)
            if not await _settles(run, waiting):
                owning.pop_all()
                keep_in_background(run)
                return run, None, view
    # The result is read again, since children may have reported more usage while they were disposed.
    result = await run.result()
    return run, None if result.stop_reason == "left" else result, view


def keep_in_background(run: Run) -> None:
    """Let a run go on, and dispose it when it ends."""

    async def dispose_when_settled() -> None:
        async with run:
            await run.result()

    task = asyncio.create_task(dispose_when_settled())
    _background.add(task)
    task.add_done_callback(_background.discard)


async def _settles(run: Run, waiting: asyncio.Event) -> bool:
    """Wait until the run has a result or `waiting` is set, and return whether it has one."""
    settled, suspended = asyncio.create_task(run.result()), asyncio.create_task(waiting.wait())
    try:
        await asyncio.wait([settled, suspended], return_when=asyncio.FIRST_COMPLETED)
        return settled.done()
    except asyncio.CancelledError:
        run.cancel("the tool call was aborted, or timed out")
        raise
    finally:
        settled.cancel()
        suspended.cancel()


async def _report(heading: str, view: RunView, changed: asyncio.Event, on_progress: OnProgress) -> None:
    """Send a line of progress whenever the run changes. A slow receiver gets fewer, and never holds up the run."""
    try:
        while True:
            changed.clear()
            await on_progress(f"{heading}: {progress_line(view)}")
            await asyncio.sleep(_PAUSE_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEARTBEAT_SECONDS):
                    await changed.wait()
    except Exception:
        logging.getLogger("flowcage").exception("on_progress raised, and gets no more reports")
