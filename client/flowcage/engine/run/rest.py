"""Tells when a stored run only waits, and may give up its sandbox, its workspace and its lease."""

import asyncio
import time
from dataclasses import dataclass

import anyio

from flowcage.engine.run.dispatcher import Dispatcher
from flowcage.engine.run.questions import Questions
from flowcage.engine.run.replay import Replayer
from flowcage.engine.run.timers import Timers
from flowcage.seam.events import SuspensionReason
from flowcage.wire.session import Session

# For a timer that is due sooner, the replay would cost more than the sandbox does.
_LEAST_SLEEP_SECONDS = 10
_HELD_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Suspension:
    reason: SuspensionReason
    until: float | None
    """When it goes on by itself."""


@dataclass
class Rest:
    session: Session
    dispatcher: Dispatcher
    replayer: Replayer
    timers: Timers
    questions: Questions
    quiet_seconds: float

    async def wait(self) -> Suspension:
        session, slots = self.session, self.dispatcher.slots
        while True:
            sent = session.sent
            with anyio.move_on_after(self.quiet_seconds):
                await slots.holding.wait()
                await asyncio.sleep(_HELD_POLL_SECONDS)
            self.dispatcher.dispose_of_those_aside()
            if slots.holds and self.dispatcher.resting:
                # The script may have its result at hand. If it is busy, the replay will bring it back to there.
                await asyncio.wait([session.ping()], timeout=self.quiet_seconds)
            elif session.sent == sent and self._suspension():
                await session.ping()
            else:
                continue
            if (slots.holds or session.sent == sent) and (suspension := self._suspension()):
                return suspension

    def _suspension(self) -> Suspension | None:
        if not self.dispatcher.resting or self.questions.busy:
            return None
        if holds := self.dispatcher.slots.holds:
            reason = max(holds, key=holds.__getitem__)
            return Suspension(reason, holds[reason])
        due = min(filter(None, (self.timers.next_due, self.questions.next_expiry)), default=None)
        if self.replayer.busy or (due is not None and due < time.time() + _LEAST_SLEEP_SECONDS):
            return None
        return Suspension("question", due) if self.questions else Suspension("timer", due) if due else None
