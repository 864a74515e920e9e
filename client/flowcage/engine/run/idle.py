"""Notices a script that is doing nothing: one that only waits and may be suspended, or one that can never go on."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

import anyio

from flowcage.engine.run.dispatcher import Dispatcher
from flowcage.engine.run.parts import RunParts
from flowcage.engine.run.replay import Replayer
from flowcage.engine.run.timers import Timers
from flowcage.seam.events import SuspensionReason
from flowcage.wire.session import Session

STUCK = (
    "the script awaits a promise that nothing can settle: no agent, command, question or timer is open. "
    "Look for a `new Promise` whose resolve is never called"
)
_HELD_POLL_SECONDS = 0.05
_JOBS_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Suspension:
    reason: SuspensionReason
    until: float | None
    """When the run goes on by itself. With 0, at once."""


@dataclass
class IdleWatcher:
    run: RunParts
    session: Session
    dispatcher: Dispatcher
    replayer: Replayer
    timers: Timers

    async def wait_until_stuck(self) -> None:
        """Only an answer from the host can wake a script, so one that is idle and has asked for none is stuck."""
        session, idle_at = self.session, None
        while True:
            await asyncio.sleep(self.run.setup.clock.deadlock_check)
            if session.has_open_requests:
                continue
            sent = session.sent
            await session.ping()
            if session.has_open_requests or session.sent != sent:
                continue
            # It must be seen twice, since the runtime itself settles a few promises, such as an import()'s, late.
            if idle_at == sent:
                return
            idle_at = sent

    async def wait_until_suspendable(self) -> Suspension:
        """Returns once the run could give up its sandbox, its workspace's programs and its lease, and lose nothing."""
        session, slots = self.session, self.run.slots
        quiet_seconds = self.run.setup.limits.suspend_after_ms / 1000
        sent, quiet_since = session.sent, time.monotonic()
        while True:
            if session.sent != sent or not self.dispatcher.is_idle:
                sent, quiet_since = session.sent, time.monotonic()
            with anyio.move_on_after(quiet_seconds):
                await slots.holding.wait()
                await asyncio.sleep(_HELD_POLL_SECONDS)
            self.dispatcher.put_aside_those_between_turns()
            if slots.holds and self.dispatcher.is_idle:
                # The script may have its result at hand. If it is busy, the replay will bring it back to there.
                await self._ping(quiet_seconds)
            elif session.sent == sent and self._suspension():
                await self._ping(None)
            else:
                continue
            if await self._stays_up_for_jobs(quiet_since):
                continue
            suspension = self._suspension()
            if suspension and (slots.holds or session.sent == sent):
                return suspension

    async def _ping(self, seconds: float | None) -> None:
        """A run whose sandbox was killed for want of memory is drained without it."""
        either: list[asyncio.Future[Any]] = [self.session.ping(), self.session.ended]
        await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)

    async def _stays_up_for_jobs(self, quiet_since: float) -> bool:
        """A suspension would end the workspace's background jobs. A drain cannot wait for them."""
        workspace, holds = self.run.workspace, self.run.slots.holds
        if workspace is None or self.run.slots.is_draining:
            return False
        left = quiet_since + workspace.settings.background_ms / 1000 - time.monotonic()
        if "quota" in holds:
            # The children that it refused go on only after a suspension.
            left = min(left, holds["quota"] - self.run.setup.clock.now())
        if left <= 0 or not await workspace.has_background_jobs():
            return False
        await asyncio.sleep(min(left, _JOBS_POLL_SECONDS))
        return True

    def _suspension(self) -> Suspension | None:
        questions, clock = self.run.questions, self.run.setup.clock
        if not self.dispatcher.is_idle or questions.busy:
            return None
        if holds := self.run.slots.holds:
            reason = max(holds, key=holds.__getitem__)
            return Suspension(reason, holds[reason])
        due = min(filter(None, (self.timers.next_due, questions.next_expiry)), default=None)
        if self.replayer.busy or (due is not None and due < clock.now() + clock.shortest_suspension):
            return None
        if questions:
            return Suspension("question", due)
        return Suspension("timer", due) if due else None
