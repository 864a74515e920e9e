"""Running one attempt of a run in this process, from its start to the command's exit code."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack, nullcontext, redirect_stdout, suppress

from flowcage.cli import output
from flowcage.cli.display.advice import how_to_fetch, how_to_resume, how_to_take
from flowcage.cli.display.answers import AnswerPrompt
from flowcage.cli.display.forecast import print_forecast
from flowcage.cli.display.progress import progress
from flowcage.cli.display.questions import print_waiting
from flowcage.cli.display.summary import exit_code, print_dry_run, print_summary
from flowcage.cli.setup.flags import Flags
from flowcage.cli.setup.signals import run_interruptibly
from flowcage.engine.engine import Engine
from flowcage.engine.handle import Run
from flowcage.forecast import Forecast
from flowcage.runs.client import Runs
from flowcage.runs.records import whole_record
from flowcage.runs.view import RunDetails, RunView, summary_of
from flowcage.seam.errors import WorkflowError
from flowcage.seam.results import RunResult
from flowcage.seam.stored import StoredRun


def attempt(
    engine: Engine,
    flags: Flags,
    begin: Callable[[], Awaitable[Run]],
    on_started: Callable[[str], None] | None,
    *,
    as_json: bool,
    adopted: StoredRun | None = None,
    forecast_of: Callable[[str], Forecast] | None = None,
) -> int:
    """Start a run with `begin`, show it until it ends or is left, and return the exit code.

    A background run has `on_started`, which is called with its id. `adopted` is the run's record if its attempt began
    in another process. A dry run has `forecast_of`, which is called at its end with the workflow's name.
    """
    runs = None if engine.store is None else engine.runs()
    log_lines = None if as_json else 0
    if runs and adopted:
        view = asyncio.run(runs.view(adopted, log_lines=log_lines, continuing=True))
    else:
        view = RunView(log_lines=log_lines)
    with ExitStack() as display:
        shown = None if on_started else display.enter_context(progress(view, runs, warnings=False))
        prompt = AnswerPrompt(shown.quiet if shown else nullcontext, stays_awake=on_started is not None)
        if shown:
            engine.subscribe(shown.on_event)
        engine.subscribe(prompt.on_event)

        async def prompt_then_leave(run: Run) -> None:
            await prompt.until_nobody_can_answer(engine.runs(), run.id, adopted=adopted is not None)
            await run.leave()

        beside = prompt_then_leave if runs else None
        if on_started is None:
            # A tool may print, and stdout is for the result alone.
            display.enter_context(redirect_stdout(sys.stderr))
        run, result, seconds = run_interruptibly(_run_to_the_end(engine, begin, on_started, beside))
    if result.stop_reason == "left":
        assert runs is not None
        record = asyncio.run(runs.get(run.id))
        if record.summary is None:
            return _report_waiting(runs, record, as_json=as_json)
        # Somebody has answered or cancelled it since, and it has ended elsewhere.
        result = asyncio.run(runs.wait(run.id))
    forecast = forecast_of(run.meta.name) if forecast_of else None
    if as_json:
        record = _as_stored(run, result, view, runs)
        view.catch_up(record)
        whole = whole_record(RunDetails(record, view, result.value, result.changes))
        output.out_json(whole | ({"forecast": forecast} if forecast else {}))
    elif result.stop_reason == "completed":
        output.out_json(result.value)
    if flags.dry_run:
        print_dry_run(view)
    if forecast:
        print_forecast(forecast, is_whole=result.stop_reason == "completed")
    print_summary(result, seconds)
    if result.changes:
        output.note(how_to_take(result.changes, runs, run.id))
    if result.changes is not None and result.changes.ignored:
        output.note(how_to_fetch(result.changes, runs, run.id))
    advice = how_to_resume(runs, run.id, result) if runs else None
    if advice:
        output.note(advice)
    return exit_code(result, allow_loss=flags.allow_loss)


def _report_waiting(runs: Runs, run: StoredRun, *, as_json: bool) -> int:
    if as_json:
        output.out_json(whole_record(asyncio.run(runs.details(run))))
    print_waiting(runs, run)
    return output.WAITING


async def _run_to_the_end(
    engine: Engine,
    begin: Callable[[], Awaitable[Run]],
    on_started: Callable[[str], None] | None,
    beside: Callable[[Run], Coroutine[None, None, None]] | None,
) -> tuple[Run, RunResult, float]:
    """Open the engine and run to the end. Returns the run, its result and the seconds that it took."""
    began = time.monotonic()
    result = None
    try:
        async with engine, await begin() as run:
            if on_started is not None:
                await engine.flush()
                on_started(run.id)
            side_task = asyncio.create_task(beside(run)) if beside else None
            result = await _result_of(run)
            if side_task is not None:
                side_task.cancel()
    except asyncio.CancelledError:
        # A signal during the clean-up must not cost a result that has been paid for.
        if result is None:
            raise
    # The result is read again, since children may have reported more usage while they were disposed.
    return run, await run.result(), time.monotonic() - began


def _as_stored(run: Run, result: RunResult, view: RunView, runs: Runs | None) -> StoredRun:
    """Build a record from the result, since the run may have no store, or one that has failed."""
    attempt = view.latest
    assert result.stop_reason != "left"
    created_at = attempt.began
    if runs is not None:
        # Only the store knows when a resumed run's first attempt was made.
        with suppress(WorkflowError):
            created_at = asyncio.run(runs.get(run.id)).created_at
    return StoredRun(
        id=run.id,
        meta=run.meta,
        status=result.stop_reason,
        attempt=attempt.number,
        created_at=created_at,
        started_at=attempt.began,
        ended_at=attempt.last_event_at,
        summary=summary_of(dict(result)),
        origin={},
    )


async def _result_of(run: Run) -> RunResult:
    """Wait for the result. A signal cancels the run, which then still gives one."""
    try:
        return await run.result()
    except asyncio.CancelledError as interruption:
        run.cancel(str(interruption))
        return await run.result()
