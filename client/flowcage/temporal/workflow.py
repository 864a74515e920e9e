"""The workflow of one run. Temporal replays it, so a change to the commands that it issues needs `workflow.patched`."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

ADVANCE, CANCEL, WAKE = "flowcage.advance", "flowcage.cancel", "wake"
# Workers send the wake signal, so it is lost if none is up. A waiting run is therefore also checked this often.
_RECHECK_SECONDS = 3600
# There is no limit on retries. The store gives up on a run that kills its workers, since it knows whether the run got
# further. An activity that cannot start its run names a longer delay itself.
_RETRIES = RetryPolicy(maximum_interval=timedelta(seconds=10))
# Temporal needs some limit. The heartbeat finds dead workers, and `run_timeout_ms` bounds a run.
_LONGEST_ADVANCE = timedelta(days=365)


@dataclass(frozen=True)
class RunOrder:
    run_id: str
    heartbeat_seconds: float = 30


@dataclass(frozen=True)
class AdvanceResult:
    """The state of a run that has ended or is waiting."""

    status: str
    error_code: str | None = None
    wakes_in: float | None = None
    losses: int = 0


def workflow_id(run_id: str) -> str:
    return f"flowcage-{run_id}"


@workflow.defn(name="flowcage.run")
class RunWorkflow:
    def __init__(self) -> None:
        self._woken = False

    @workflow.signal(name=WAKE)
    def wake(self) -> None:
        """Make the workflow look at the store again. One signal too many does no harm."""
        self._woken = True

    @workflow.run
    async def run(self, order: RunOrder) -> int | None:
        """Serve the run to its end. Returns how many calls and items it lost, or `None` if it lost nothing."""
        expected = workflow_id(order.run_id)
        if workflow.info().workflow_id != expected:
            message = f"the workflow's id must be {expected}, or no answer would wake it"
            raise ApplicationError(message, type="INVALID_ARGUMENT", non_retryable=True)
        state = await self._advance(order)
        while state.status in ("queued", "suspended"):
            await self._sleep(order, state.wakes_in)
            if workflow.info().is_continue_as_new_suggested():
                workflow.continue_as_new(order)
            state = await self._advance(order)
        if state.status != "completed":
            message = f"run {order.run_id} ended as {state.status}; `flowcage show {order.run_id}` says why"
            raise ApplicationError(message, type=state.error_code or "SCRIPT_ERROR", non_retryable=True)
        return state.losses or None

    async def _advance(self, order: RunOrder) -> AdvanceResult:
        self._woken = False
        advancing: asyncio.Task[AdvanceResult] = workflow.start_activity(
            ADVANCE,
            order.run_id,
            result_type=AdvanceResult,
            start_to_close_timeout=_LONGEST_ADVANCE,
            heartbeat_timeout=timedelta(seconds=order.heartbeat_seconds),
            retry_policy=_RETRIES,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
        try:
            return await asyncio.shield(advancing)
        except asyncio.CancelledError:
            await _cancel(order)
            advancing.cancel()
            with suppress(ActivityError):
                await advancing
            raise
        except ActivityError as error:
            # The cause is raised, so that a caller finds every error's code in the same place.
            raise error.cause or error from None

    async def _sleep(self, order: RunOrder, seconds: float | None) -> None:
        try:
            with suppress(TimeoutError):
                timeout = min(seconds or _RECHECK_SECONDS, _RECHECK_SECONDS)
                await workflow.wait_condition(lambda: self._woken, timeout=timeout)
        except asyncio.CancelledError:
            await _cancel(order)
            raise


async def _cancel(order: RunOrder) -> None:
    """Cancel the run in the store, since an activity hears of a cancel only at a heartbeat.

    It is a local activity, so that it needs no free slot.
    """
    timeout = timedelta(seconds=30)
    await workflow.execute_local_activity(CANCEL, order.run_id, start_to_close_timeout=timeout, retry_policy=_RETRIES)
