"""Finds a runner that has fallen silent."""

import asyncio
from collections.abc import Callable
from typing import Any

import anyio

from flowcage.sandbox.base import SandboxInstance
from flowcage.seam.clock import Clock
from flowcage.seam.errors import WorkflowError
from flowcage.seam.limits import Limits, stall_seconds
from flowcage.wire.messages import violation

_KEEP_ALIVE_SECONDS = 3.0
_LATE_SECONDS = 1.0
_CPU_SAMPLE_SECONDS = 3.0
_CPU_SLACK_SECONDS = 2


async def watch(
    instance: SandboxInstance,
    limits: Limits,
    clock: Clock,
    connected: asyncio.Future[Any],
    ping: Callable[[], asyncio.Future[None]],
    sent: Callable[[], int],
    is_unheard: Callable[[], bool] = lambda: False,
) -> None:
    """Raises once the runner stalls. `sent` counts the messages that it has been sent."""
    patience = stall_seconds(limits)
    beat = min(clock.heartbeat, patience / 4)
    answer, last_ping = connected, -1
    quiet = next_check = 0.0
    while True:
        # Counted in beats, not by the clock: time in which the host was away is not the runner's fault.
        if await _sleep(beat, clock) and not is_unheard():
            quiet += beat
        if not answer.done():
            if quiet >= patience and not await _still_computing(instance, limits, clock):
                cause = await instance.diagnose()
                if cause or not answer.done():
                    raise cause or _stalled(patience)
        # Once it has answered the last thing sent, a runner is at rest. Each ping would cost it CPU time.
        elif sent() == last_ping and quiet < next_check:
            continue
        elif sent() == last_ping and await _kept_alive(instance):
            next_check = quiet + min(quiet, clock.heartbeat)
        else:
            answer, last_ping = ping(), sent()
            quiet = next_check = 0.0


def _stalled(patience: float) -> WorkflowError:
    fix = "if the machine is only overloaded, raise stall_timeout_ms"
    error = violation(f"it did not answer for {patience:g} s; {fix}")
    return WorkflowError(error.code, error.message, limit="stall_timeout_ms")


async def _sleep(seconds: float, clock: Clock) -> bool:
    """False if it took far longer, as when the host was suspended or its loop was blocked."""
    start = clock.monotonic()
    await asyncio.sleep(seconds)
    return clock.monotonic() - start < seconds + _LATE_SECONDS


async def _kept_alive(instance: SandboxInstance) -> bool:
    with anyio.move_on_after(_KEEP_ALIVE_SECONDS):
        return await instance.keep_alive()
    return False


async def _still_computing(instance: SandboxInstance, limits: Limits, clock: Clock) -> bool:
    """On a crowded machine `cpu_seconds` can outlast the default patience. A timeout that was set is final."""
    if limits.stall_timeout_ms is not None:
        return False
    before = await instance.cpu_time()
    if not await _sleep(_CPU_SAMPLE_SECONDS, clock):
        return True
    after = await instance.cpu_time()
    # The kernel's limit is per process, so it would not end a runner that can start new ones.
    within_limit = after <= limits.cpu_seconds + _CPU_SLACK_SECONDS
    return within_limit and after - before >= instance.busy_core_share * _CPU_SAMPLE_SECONDS
