"""Watches one running child: what it reports, and how long it may take."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import copy_context
from functools import partial

import anyio

from flowcage.engine.countdown import Countdown
from flowcage.engine.run.calls import Call, CallState
from flowcage.engine.run.events import Events
from flowcage.engine.run.ledger import Ledger
from flowcage.engine.run.meter import ChildMeter, Waits
from flowcage.engine.run.setup import Setup
from flowcage.engine.run.totals import Totals
from flowcage.engine.scheduler import SlotQueue
from flowcage.seam.agents import AgentFailed, AgentRequest, Usage
from flowcage.seam.events import AgentProgressEvent
from flowcage.seam.providers import Child
from flowcage.seam.results import Worktree
from flowcage.seam.text import clip

_PROGRESS_SECONDS = 0.25
_ACTIVITY_LENGTH = 200


class Supervisor(Waits):
    """What a provider reports counts whenever it comes: before the reply, during disposal, or after the run's end."""

    task: asyncio.Task[None]

    def __init__(
        self, call: Call, setup: Setup, totals: Totals, ledger: Ledger, events: Events, slots: SlotQueue
    ) -> None:
        self.call = call
        self.meter = ChildMeter(ledger, call.ticket.key, call.model, self)
        self.request: AgentRequest | None = None
        self.approvals = 0
        """How many of its tool calls are waiting for a person."""
        self.successor: Call | None = None
        """Takes its place in the queue, once it is disposed."""
        self.child: Child | None = None
        self.has_turns = False
        """Whether the store has a transcript from which it could go on."""
        self._slots = slots
        self._between_turns = 0
        self._has_host_worktree = False
        self._setup = setup
        self._totals = totals
        self._events = events
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._countdowns: list[Countdown] = []
        self._silence: Countdown | None = None
        self._activity = ""
        self._progress_due: float | None = 0.0

    @property
    def used(self) -> Usage | None:
        return self.meter.spent.usage

    @property
    def must_step_aside(self) -> bool:
        """In a drain. A child that would have to start again is better left to finish, as one in a host worktree is."""
        can_go_on = self.has_turns and not self._has_host_worktree
        return "drain" in self._slots.holds and (can_go_on or not self.meter.has_spent)

    @property
    def is_resting(self) -> bool:
        """Whether its run could be suspended now at no cost to it."""
        return bool(self.approvals) or self.meter.waits_for_first_child

    @property
    def has_stepped_aside(self) -> bool:
        return self._between_turns > 0 and self.must_step_aside and not self.meter.has_requests_in_flight

    def limit_reply(self, on_timeout: Callable[[AgentFailed], None]) -> None:
        def count_down(milliseconds: int, reason: str) -> Countdown:
            failure = AgentFailed(f"{reason} ({milliseconds})", kind="timeout")
            self._countdowns.append(Countdown(milliseconds / 1000, partial(on_timeout, failure)))
            return self._countdowns[-1]

        limits, own = self._setup.limits, self.call.stall_ms
        if limits.agent_timeout_ms is not None:
            count_down(limits.agent_timeout_ms, "it gave no reply within agent_timeout_ms")
        # A script may be stricter than the host, but not more patient.
        if own is not None and own <= (limits.agent_stall_ms or own):
            self._silence = count_down(own, "it gave no sign of life for stallMs")
        elif limits.agent_stall_ms is not None:
            self._silence = count_down(limits.agent_stall_ms, "it gave no sign of life for agent_stall_ms")

    def limit_disposal(self, on_timeout: Callable[[], None]) -> None:
        self.stop_clocks()
        self._countdowns.append(Countdown(self._setup.limits.dispose_grace_ms / 1000, on_timeout))

    def stop_clocks(self) -> None:
        self.meter.note_answer()
        while self._countdowns:
            self._countdowns.pop().cancel()

    def close(self) -> None:
        self.stop_clocks()
        self.meter.close()
        # Both lead back here, and only the garbage collector frees a cycle.
        self.request, self.meter.waits = None, Waits()

    def set_usage(self, total: Usage | None) -> None:
        if total is not None and total is not self.meter.reported:
            self.meter.report(total)
            if self.call.state >= CallState.COMMITTING and (journal := self._setup.journal):
                journal.correct_usage(self.call.position, self.used or total)

    def read_childs_usage(self) -> None:
        """A child may keep a `usage` attribute in place of reporting."""
        total, known = getattr(self.child, "usage", None), self.meter.reported
        if isinstance(total, Usage) and (known is None or total.exceeds(known)):
            self.set_usage(total)

    def usage(self, total: Usage) -> None:
        self._on_loop(self._note_usage, Usage.model_validate(total))

    def model(self, name: str) -> None:
        self._on_loop(self.meter.name_model, str(name))

    def activity(self, text: str = "") -> None:
        self._on_loop(self._note_activity, clip(str(text), _ACTIVITY_LENGTH))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        paused = list(self._countdowns) if self.call.state < CallState.ENDED else []
        for countdown in paused:
            self._on_loop(countdown.pause)
        try:
            yield
        finally:
            for countdown in paused:
                self._on_loop(countdown.resume)

    @asynccontextmanager
    async def between_turns(self) -> AsyncIterator[None]:
        self._between_turns += 1
        try:
            await self._step_aside_for_a_drain()
            yield
            await self._step_aside_for_a_drain()
        finally:
            self._between_turns -= 1

    async def _step_aside_for_a_drain(self) -> None:
        if self.must_step_aside:
            with self.waiting():
                await anyio.sleep_forever()

    def worktree(self, path: str, branch: str, *, kept: bool = True) -> None:
        self._has_host_worktree = True
        worktree = Worktree(seq=self.call.seq, label=self.call.label, path=str(path), branch=branch)
        self._on_loop(partial(self._totals.set_worktree, worktree, kept=kept))

    async def stored(self) -> None:
        if journal := self._setup.journal:
            with self.waiting():
                await journal.flush()

    def warn(self, message: str) -> None:
        self._on_loop(self._totals.warn, message)

    def _on_loop(self, action: Callable[..., None], *arguments: object) -> None:
        """A plain function that serves as a tool runs in a thread."""
        if threading.get_ident() == self._thread:
            action(*arguments)
        else:
            self._loop.call_soon_threadsafe(action, *arguments, context=copy_context())

    def _note_usage(self, total: Usage) -> None:
        if total != self.meter.reported:
            self.set_usage(total)
            self._progressed()
        self._note_activity("")

    def _note_activity(self, text: str) -> None:
        if self._silence is not None:
            self._silence.restart()
        if text and text != self._activity:
            self._activity = text
            self._progressed()

    def _progressed(self) -> None:
        """At most one event in each short while, and it has the latest news."""
        if (due := self._progress_due) is not None:
            self._progress_due = None
            if due <= self._loop.time():
                self._announce()
            else:
                self._loop.call_at(due, self._announce)

    def _announce(self) -> None:
        self._progress_due = self._loop.time() + _PROGRESS_SECONDS
        if CallState.RUNNING <= self.call.state < CallState.ENDED:
            fields = {"seq": self.call.seq, "activity": self._activity, "usage": self.used}
            self._events.emit(AgentProgressEvent, self.call.ticket.key, **fields)
