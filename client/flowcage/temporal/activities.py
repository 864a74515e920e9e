"""The workflow's activities. All that they return or raise goes into Temporal's history."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from flowcage.engine.worker import Worker
from flowcage.runs.client import Runs
from flowcage.runs.waiting import WAITING, needs_a_worker
from flowcage.seam.errors import ErrorCode, WorkflowError, describe
from flowcage.temporal.shares import ShareWaker
from flowcage.temporal.signals import SignalSender
from flowcage.temporal.workflow import ADVANCE, CANCEL, AdvanceResult

# Temporal's SDK throttles heartbeats, and sends only as many as the timeout needs.
_HEARTBEAT_SECONDS = 0.5
_LONGEST_RETRY_SECONDS = 300


class Activities:
    worker: Worker

    def __init__(self, runs: Runs, signals: SignalSender, shares: ShareWaker) -> None:
        self._runs = runs
        self._signals = signals
        self._shares = shares

    @activity.defn(name=ADVANCE)
    async def advance(self, run_id: str) -> AdvanceResult:
        """Serve a run until it ends or is suspended. If Temporal stops the activity, the run is drained and kept."""
        with _heartbeats(), _only_codes(run_id):
            before = await self._runs.get(run_id)
            if before.id != run_id:
                raise WorkflowError(ErrorCode.RUN_NOT_FOUND, f"{run_id} is only the beginning of a run's id")
            was_due = needs_a_worker(before)
            outcome = await self.worker.serve_one(run_id)
            run = await self._runs.get_settled(run_id)
        if outcome == "served":
            self._shares.place_freed(run.scope)
        if run.summary is not None:
            return AdvanceResult(run.status, run.summary.error_code, losses=run.summary.losses)
        if run.status not in WAITING:
            raise _not_now("another process has it, or had it a moment ago", _backoff())
        wakes_in = run.wakes_at and max(0.001, run.wakes_at - time.time())
        if outcome == "not_started" and was_due and not run.paused:
            # The store puts off a run that could not start, and an earlier retry would not even try.
            raise _not_now("it could not start; see the worker's log", _backoff(at_least=wakes_in or 0))
        if not needs_a_worker(run):
            self._signals.fell_asleep(run_id, run.wakes_at)
            return AdvanceResult(run.status, wakes_in=wakes_in)
        if outcome == "scope_full" and run.scope is not None:
            # Every retry is billed, so the workflow sleeps until a worker sees room for its run.
            self._shares.began_to_wait(run_id, run.scope)
            return AdvanceResult(run.status)
        raise _not_now("it is left for the next worker", None)

    @activity.defn(name=CANCEL)
    async def cancel(self, run_id: str) -> None:
        with _only_codes(run_id):
            await self._runs.cancel(run_id, "its Temporal workflow was cancelled")


def _not_now(why: str, delay: timedelta | None) -> ApplicationError:
    """Raising makes Temporal retry, which adds nothing to the history and frees the slot meanwhile."""
    benign = ApplicationErrorCategory.BENIGN
    return ApplicationError(f"not now: {why}", type="NOT_NOW", category=benign, next_retry_delay=delay)


def _backoff(at_least: float = 0) -> timedelta:
    """The delay for a cause that may last. It doubles with each attempt, since each is billed."""
    doubled = 2 ** min(activity.info().attempt - 1, _LONGEST_RETRY_SECONDS.bit_length())
    return timedelta(seconds=min(max(doubled, at_least), _LONGEST_RETRY_SECONDS))


@contextmanager
def _heartbeats() -> Iterator[None]:
    async def beat() -> None:
        while True:
            # A heartbeat is billed, and an activity that ends at once needs none.
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            activity.heartbeat()

    beating = asyncio.create_task(beat())
    try:
        yield
    finally:
        beating.cancel()


@contextmanager
def _only_codes(run_id: str) -> Iterator[None]:
    """Pass on only an error's code. Its text may quote a run, so it goes to the log alone."""
    try:
        yield
    except Exception as error:
        logging.getLogger("flowcage").warning("run %s: %s", run_id, describe(error), extra={"run_id": run_id})
        code = error.code.value if isinstance(error, WorkflowError) else type(error).__name__
        if code == ErrorCode.RUN_NOT_FOUND:
            message = "the worker's store has no run with that whole id: it was removed, or is in another store"
            raise ApplicationError(message, type=code, non_retryable=True) from None
        raise ApplicationError("see the worker's log", type=code, next_retry_delay=_backoff()) from None
