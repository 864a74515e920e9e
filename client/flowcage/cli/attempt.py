"""Seeing one attempt of a run through, from its start to the command's exit code."""

import asyncio
import shlex
import time
from collections.abc import Awaitable, Callable

from flowcage.cli import output
from flowcage.cli.interrupts import run_interruptibly
from flowcage.cli.progress import progress
from flowcage.cli.stores import is_found_unasked
from flowcage.cli.summary import print_dry_run, print_summary
from flowcage.cli.tally import Tally
from flowcage.engine.engine import Engine
from flowcage.seam.engine import Run
from flowcage.seam.errors import ErrorCode
from flowcage.seam.results import RunResult

_REMEDIES = {
    None: "--script FILE",
    ErrorCode.AGENT_CAP: "--max-total-agents N",
    ErrorCode.BUDGET_EXCEEDED: "--budget TOKENS",
    ErrorCode.CPU_LIMIT: "--limit cpu_seconds=N",
    ErrorCode.ITEM_CAP: "--limit max_items_per_call=N",
    ErrorCode.MEMORY_LIMIT: "--limit memory_mb=N",
}


def attempt(
    engine: Engine, begin: Callable[[], Awaitable[Run]], let_go: Callable[[str], None] | None, *, dry_run: bool = False
) -> int:
    """`let_go` is given for a background run, and is told its id once it has started."""
    tally = Tally()
    if dry_run:
        engine.subscribe(tally.see)
    if let_go is None:
        with progress() as show:
            engine.subscribe(show)
            run_id, result, seconds = run_interruptibly(_see_through(engine, begin, None))
    else:
        run_id, result, seconds = run_interruptibly(_see_through(engine, begin, let_go))
    if result.stop_reason == "completed":
        output.out_json(result.value)
    if dry_run:
        print_dry_run(tally)
    print_summary(result, seconds)
    if advice := _how_to_resume(engine, run_id, result):
        output.note(advice)
    return output.EXIT_CODES[result.stop_reason]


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


def _how_to_resume(engine: Engine, run_id: str, result: RunResult) -> str | None:
    if engine.store is None or (result.stop_reason == "completed" and not result.failures):
        return None
    command = f"flowcage resume {run_id}"
    if not is_found_unasked(engine.store):
        command += f" --store {shlex.quote(str(engine.store.path))}"
    if result.stop_reason == "completed":
        return f"to run only the failed agents again: {command}"
    return f"to go on, reusing the finished calls: {command} {_REMEDIES.get(result.error_code, '')}".rstrip()
