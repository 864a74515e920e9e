"""Seeing one attempt of a run through, from its start to the command's exit code."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from flowcage.cli import output
from flowcage.cli.flags import Flags
from flowcage.cli.hints import how_to_resume
from flowcage.cli.interrupts import run_interruptibly
from flowcage.cli.progress import progress
from flowcage.cli.summary import exit_code, print_dry_run, print_summary
from flowcage.cli.tally import Tally
from flowcage.engine.engine import Engine
from flowcage.seam.engine import Run
from flowcage.seam.results import RunResult


def attempt(
    engine: Engine, flags: Flags, begin: Callable[[], Awaitable[Run]], let_go: Callable[[str], None] | None
) -> int:
    """`let_go` is given for a background run, and is told its id once it has started."""
    tally = Tally()
    if flags.dry_run:
        engine.subscribe(tally.see)
    if let_go is None:
        with progress() as show:
            engine.subscribe(show)
            run_id, result, seconds = run_interruptibly(_see_through(engine, begin, None))
    else:
        run_id, result, seconds = run_interruptibly(_see_through(engine, begin, let_go))
    if result.stop_reason == "completed":
        output.out_json(result.value)
    if flags.dry_run:
        print_dry_run(tally)
    print_summary(result, seconds)
    if engine.store is not None and (advice := how_to_resume(engine.store, run_id, result)):
        output.note(advice)
    return exit_code(result, fail_on_loss=flags.fail_on_loss)


async def _see_through(
    engine: Engine, begin: Callable[[], Awaitable[Run]], let_go: Callable[[str], None] | None
) -> tuple[str, RunResult, float]:
    began = time.monotonic()
    result = None
    try:
        async with engine, await begin() as run:
            if let_go is not None:
                let_go(run.id)
            result = await _result_of(run)
    except asyncio.CancelledError:
        # A signal during the clean-up must not cost a result that has been paid for.
        if result is None:
            raise
    return run.id, result, time.monotonic() - began


async def _result_of(run: Run) -> RunResult:
    try:
        return await run.result()
    except asyncio.CancelledError as interruption:
        run.cancel(str(interruption))
        return await run.result()
