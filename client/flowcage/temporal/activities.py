"""The workflow's activities. All that they return or raise goes into Temporal's history."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from flowcage.engine.worker import Worker
from flowcage.runs.client import Runs
from flowcage.runs.waiting import WAITING, needs_a_worker
from flowcage.seam.errors import ErrorCode, WorkflowError, describe
from flowcage.temporal.signals import SignalSender
from flowcage.temporal.workflow import ADVANCE, CANCEL, AdvanceResult

# Temporal's SDK throttles heartbeats, and sends only as many as the timeout needs.
_HEARTBEAT_SECONDS = 0.5


class Activities:
    worker: Worker

    def __init__(self, runs: Runs, signals: SignalSender) -> None:
        self._runs = runs
        self._signals = signals

    @activity.defn(name=ADVANCE)
    async def advance(self, run_id: str) -> AdvanceResult:
        """Serve a run until it ends or is suspended. If Temporal stops the activity, the run is drained and kept."""
        with _heartbeats(), _only_codes(run_id):
            if (await self._runs.get(run_id)).id != run_id:
                raise WorkflowError(ErrorCode.RUN_NOT_FOUND, f"{run_id} is only the beginning of a run's id")
            await self.worker.serve_one(run_id)
            run = await self._runs.get_settled(run_id)
        if run.summary is not None:
            return AdvanceResult(run.status, run.summary.error_code, losses=run.summary.losses)
        if run.status in WAITING and not needs_a_worker(run):
            self._signals.fell_asleep(run_id, run.wakes_at)
            return AdvanceResult(run.status, wakes_in=run.wakes_at and max(0.001, run.wakes_at - time.time()))
        # Raising makes Temporal retry, which adds nothing to the history and frees the slot meanwhile.
        why = "its scope has all the runs that it may, or see the worker's log"
        why = why if run.status in WAITING else "another process has it, or had it a moment ago"
        raise ApplicationError(f"not now: {why}", type="NOT_NOW", category=ApplicationErrorCategory.BENIGN)

    @activity.defn(name=CANCEL)
    async def cancel(self, run_id: str) -> None:
        with _only_codes(run_id):
            await self._runs.cancel(run_id, "its Temporal workflow was cancelled")


@contextmanager
def _heartbeats() -> Iterator[None]:
    async def beat() -> None:
        while True:
            activity.heartbeat()
            await asyncio.sleep(_HEARTBEAT_SECONDS)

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
        raise ApplicationError("see the worker's log", type=code) from None
