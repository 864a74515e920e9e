"""Reading and following a stored run, which any process may own."""

import math
from collections.abc import Callable

import anyio

from flowcage.runs.client import Runs
from flowcage.runs.view import AttemptView, RunView
from flowcage.runs.waiting import WAITING, is_stranded, needs_an_answer
from flowcage.seam.events import Event
from flowcage.seam.stored import StoredRun
from flowcage.store.run_store import RunStore
from flowcage.store.store import Store

UNFINISHED = ("running", "interrupted", *WAITING)
_POLL_SECONDS = 0.1


def read_view(store: Store, run: StoredRun, *, log_lines: int | None = None, goes_on: bool = False) -> RunView:
    """Every attempt up to that of `run`, even if it has been resumed since. This blocks.

    If the run `goes_on`, its calls are not taken for interrupted.
    """
    view = RunView(log_lines=log_lines)
    for stored in store.events(run.id):
        if stored.attempt <= run.attempt:
            view.apply(stored.event, stored.call_key)
    if not goes_on:
        view.catch_up(run)
    if run.summary is None:
        view.spend = store.spend(run.id)
    for attempt in view.attempts.values():
        _add_late_usage(store, run.id, attempt)
    return view


def _add_late_usage(store: Store, run_id: str, attempt: AttemptView) -> None:
    """The events of a child that was stopped or killed may lack its last report. The store's charges have it."""
    cut_short = [call for call in attempt.calls.values() if call.status != "completed" and not call.replayed]
    spent = store.spend_by_call(run_id, attempt.number) if any(call.key for call in cut_short) else {}
    for call in cut_short:
        if (
            (found := spent.get(call.key or ""))
            and found.usage
            and not (call.usage and call.usage.exceeds(found.usage))
        ):
            call.usage, call.model = found.usage, found.model or call.model


async def follow(
    store: RunStore,
    run: StoredRun,
    see: Callable[[Event], None] | None = None,
    *,
    seconds: float = math.inf,
    is_attended: Callable[[], bool] = lambda: False,
) -> StoredRun:
    """The run once it has ended, is interrupted or needs a person, or as it is after `seconds`.

    `see` gets each event, from the start of this attempt. While it `is_attended`, the person is there.
    """
    runs = Runs(store)
    first_attempt, last_seen, deadline = run.attempt, 0, anyio.current_time() + seconds
    while True:
        if see is not None:
            # The status was read before these, so none of an ended run's is missed.
            async for event in runs.events(run.id, after=last_seen):
                if event.attempt <= run.attempt:
                    last_seen = event.number
                    if event.attempt >= first_attempt:
                        see(event)
        is_stuck = (needs_an_answer(run) and not is_attended()) or is_stranded(run)
        if run.status not in ("running", *WAITING) or is_stuck or anyio.current_time() >= deadline:
            return run
        await anyio.sleep(_POLL_SECONDS)
        run = await runs.get(run.id)


async def cancel(store: RunStore, run: StoredRun, reason: str, *, seconds: float) -> StoredRun:
    """Cancel a run unless it has ended, and wait up to `seconds` for its owner to obey."""
    if run.status not in UNFINISHED:
        return run
    await (runs := Runs(store)).cancel(run.id, reason)
    return await follow(store, await runs.get(run.id), seconds=seconds)
