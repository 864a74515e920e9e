"""A run while this engine has it: from its sandbox's start to its end or suspension. `_live` owns all of that."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property
from typing import Any, Self

import anyio

from flowcage.engine.countdown import Countdown
from flowcage.engine.listeners import Listeners
from flowcage.engine.run.deadlock import STUCK, wait_until_stuck
from flowcage.engine.run.dispatcher import Dispatcher
from flowcage.engine.run.events import Events
from flowcage.engine.run.files import Files
from flowcage.engine.run.ledger import Ledger
from flowcage.engine.run.questions import Questions
from flowcage.engine.run.replay import Replayer
from flowcage.engine.run.requests import Requests, error_text
from flowcage.engine.run.rest import Rest, Suspension
from flowcage.engine.run.resumption import unused_replies_warning
from flowcage.engine.run.setup import Setup
from flowcage.engine.run.timers import Timers
from flowcage.engine.run.totals import Totals
from flowcage.engine.scheduler import SlotQueue
from flowcage.seam import values
from flowcage.seam.dialects import DIALECTS
from flowcage.seam.errors import ErrorCode, WorkflowError, describe
from flowcage.seam.events import ContinuedEvent, EndEvent, StartEvent, SuspendedEvent
from flowcage.seam.logs import current_run
from flowcage.seam.results import RunResult, RunSummary, StopReason, cancelled_message
from flowcage.seam.text import LONG_TEXT
from flowcage.seam.workspace import Changes
from flowcage.store.base import CutOff
from flowcage.store.records import Command
from flowcage.wire import messages as m
from flowcage.wire.messages import violation
from flowcage.wire.protocol import ERROR_LENGTH
from flowcage.wire.session import Session

_MOMENT_SECONDS = 0.02
_log = logging.getLogger("flowcage")


class RunState(IntEnum):
    PREPARED = auto()
    """The sandbox has parsed the script. Its body has not begun."""
    RUNNING = auto()
    SUSPENDING = auto()
    """It will go on later, here or elsewhere. Its children are put aside with no outcome."""
    SETTLING = auto()
    """It has its ending: the first of a result, an error and a cancel. The script is no longer heard."""
    DONE = auto()
    """It has its result or is suspended. Its children and its sandbox may still be going away."""


@dataclass(frozen=True)
class Ending:
    stop_reason: StopReason
    error: str | None = None
    code: ErrorCode | None = None
    limit: str | None = None
    seq: int | None = None
    value: Any = None
    value_json: bytes = b"null"
    by_the_script: bool = False

    def why(self) -> dict[str, Any]:
        """Fields of a `RunSummary`."""
        error = {"error": self.error, "error_code": self.code, "error_limit": self.limit, "error_seq": self.seq}
        return {"stop_reason": self.stop_reason, **error}


class LiveRun:
    task: asyncio.Task[None]
    """Done once nothing is left of it."""

    def __init__(
        self, setup: Setup, session: Session, slots: SlotQueue, listeners: Listeners, snapshots: list[bytes]
    ) -> None:
        self.id, self.meta, self.is_stored = setup.id, setup.checked.meta, setup.journal is not None
        self.state = RunState.PREPARED
        self.result: RunResult | None = None
        self.on_settled: Callable[[LiveRun], None] = lambda _: None
        """Called once it is DONE, and again if late reports change its result."""
        self._setup = setup
        self._session = session
        self._loop = asyncio.get_running_loop()
        self._context = copy_context()
        self._working = anyio.CancelScope()
        self._ending: Ending | Suspension = _cancelled("its event loop was shut down")
        self._changes: Changes | None = None
        self._clocks: list[Countdown | asyncio.Task[None]] = []
        self._events = events = Events(setup, listeners)
        self._totals = totals = Totals(events, setup.history)
        self._ledger = ledger = Ledger(setup, lambda: slots.running, self._stop)
        self._files = files = Files(setup.workspace, setup.journal, snapshots, totals.warn) if setup.workspace else None
        self._questions = questions = Questions(setup.journal, events) if setup.journal else None
        self._replayer = replayer = Replayer(setup, session, lambda: ledger.output_tokens, self._stop)
        self._timers = Timers(setup, replayer)
        self._dispatcher = Dispatcher(setup, slots, replayer, files, questions, ledger, totals, events, self._stop)
        self._requests = Requests(setup, session, self._dispatcher, replayer, self._timers, questions, totals, events)

    @classmethod
    def create(
        cls, setup: Setup, session: Session, slots: SlotQueue, listeners: Listeners, snapshots: list[bytes]
    ) -> Self:
        """The body starts only once the caller has yielded, so a cancel right after `start()` comes first."""
        context = copy_context()
        context.run(current_run.set, setup.id)
        run = context.run(cls, setup, session, slots, listeners, snapshots)
        run.task = asyncio.create_task(run._live(), context=context.copy())
        run.task.add_done_callback(run._finish_come_what_may)
        session.ended.add_done_callback(run._on_session_end)
        if journal := setup.journal:
            journal.on_failure = run._stop
            journal.on_command = lambda command: context.copy().run(run._obey, command)
            journal.cancel_requested.add_done_callback(lambda asked: run.cancel(asked.result()))
        return run

    @property
    def last_stored_event(self) -> int:
        assert self._setup.journal is not None
        return self._setup.journal.lease.last_stored_event

    def announce_start(self) -> None:
        """Call it before yielding, so that the first event comes in the task that started the run."""
        self._events.emit(StartEvent)
        if self._setup.continuing:
            self._events.emit(ContinuedEvent)
        for warning in self._setup.checked.warnings:
            self._totals.warn(warning)
        for worktree in () if self._setup.continuing else self._setup.history.worktrees:
            self._totals.set_worktree(worktree, kept=True)

    def cancel(self, reason: str | None = None) -> None:
        if self.state < RunState.SUSPENDING:
            self._end(ending := _cancelled(reason))
            if self._setup.journal is not None:
                self._setup.journal.cancel_reason = reason or ""
            elif self._files is None:
                # With nothing to store, listeners have heard the end by the time that this returns.
                self._context.copy().run(self._settle_at_once, ending)

    def drain(self, seconds: float) -> None:
        """Start no more children or requests, give what is running this long, and leave the run to the next worker."""
        if self.state < RunState.SUSPENDING:
            self._dispatcher.slots.hold("drain")
            self._clocks.append(Countdown(seconds, lambda: self._end(Suspension("drain", 0))))

    async def _live(self) -> None:
        try:
            with self._working:
                await self._work()
        except WorkflowError as error:
            self._stop(error)
        except Exception as error:
            _log.exception("run %s met a fault in flowcage itself", self.id)
            self._end(Ending("error", f"a fault in flowcage itself stopped the run: {describe(error)}"))
        finally:
            self._end(self._ending)
            deadline = self._loop.time() + self._setup.limits.dispose_grace_ms / 1000
            children = self._dispatcher.abandon_children(for_good=isinstance(self._ending, Ending))
            if isinstance(ending := self._ending, Suspension):
                await self._suspend(ending, children, deadline)
            else:
                if self.state is not RunState.DONE:
                    await self._settle(ending, children, deadline)
                await self._clean_up(ending, children, deadline)

    async def _work(self) -> None:
        if self.state is not RunState.PREPARED:
            return
        self.state = RunState.RUNNING
        setup, history = self._setup, self._setup.history
        if (timeout := self._deadline) is not None:
            self._clocks.append(Countdown(max(0, timeout - time.time()), self._time_out))
        self._clocks.append(asyncio.create_task(self._fail_when_stuck()))
        if self._questions is not None:
            self._clocks.append(asyncio.create_task(self._suspend_when_at_rest(self._questions)))
        go = m.Go(
            setup.plan.args_json, DIALECTS[setup.checked.dialect], setup.max_total_agents, setup.plan.budget, None
        )
        if setup.journal is not None:
            go.seed, go.readings = history.seed, history.readings.pop(m.FIRST_TURN, ())
        self._session.send(go)
        while (last_word := await self._requests.act_on(await self._session.receive())) is None:
            if setup.journal is not None and setup.journal.flooded:
                await setup.journal.settle()
            self._session.handled()
        self._stop_clocks()
        self._end(await self._completed(last_word) if isinstance(last_word, m.Completed) else self._failed(last_word))

    @cached_property
    def _deadline(self) -> float | None:
        """In seconds since the epoch. It runs on while the attempt is suspended."""
        timeout, began = self._setup.limits.run_timeout_ms, self._setup.history.progress.started_at or time.time()
        return None if timeout is None else began + timeout / 1000

    async def _suspend_when_at_rest(self, questions: Questions) -> None:
        quiet = self._setup.limits.suspend_after_ms / 1000
        self._end(await Rest(self._session, self._dispatcher, self._replayer, self._timers, questions, quiet).wait())

    async def _fail_when_stuck(self) -> None:
        await wait_until_stuck(self._session)
        self._end(Ending("error", STUCK))

    def _obey(self, command: Command) -> bool:
        if self.state is not RunState.RUNNING or self._questions is None:
            return False
        match command.kind:
            case "answer":
                self._questions.hear(command.data["id"], command.data["answer"])
            case "pause":
                slots = self._dispatcher.slots
                slots.hold("pause") if command.data["paused"] else slots.unhold("pause")
            case "stop_child" | "restart_child":
                return self._dispatcher.steer(command.data["key"], restart=command.kind == "restart_child")
            case _:
                self._totals.warn(f"a later release asked the run to {command.kind}, which this one cannot do")
        return True

    async def _completed(self, completed: m.Completed) -> Ending:
        text = completed.value_json
        if len(text) > LONG_TEXT:
            # Parsing needs the room that the children's prompts and the unwritten rows take.
            if children := self._dispatcher.abandon_children():
                await asyncio.wait(children, timeout=_MOMENT_SECONDS)
            if self._setup.journal:
                await self._setup.journal.settle()
        try:
            value = values.decode(text, self._setup.limits, "the result")
        except ValueError:
            raise violation("its result is not JSON") from None
        return Ending("completed", value=value, value_json=text, by_the_script=True)

    def _failed(self, failed: m.Failed) -> Ending:
        message = error_text(failed.error, ERROR_LENGTH) or "the script failed"
        code = ErrorCode(failed.code) if failed.code else None
        seq = next((error.seq for error in self._dispatcher.thrown if error.message in message), None)
        return Ending("error", message, code, failed.limit or None, seq, by_the_script=True)

    def _time_out(self) -> None:
        message = f"the run took longer than run_timeout_ms ({self._setup.limits.run_timeout_ms})"
        self._stop(WorkflowError(ErrorCode.TIMEOUT, message, limit="run_timeout_ms"))

    def _on_session_end(self, ended: asyncio.Future[WorkflowError | None]) -> None:
        if error := ended.result():
            self._stop(error)
        else:
            self.cancel("the engine was closed")

    def _stop(self, error: WorkflowError) -> None:
        if isinstance(error, CutOff):
            self._end(Suspension("drain", 0))
        else:
            self._end(Ending("error", error.message, error.code, error.limit, error.seq))

    def _end(self, ending: Ending | Suspension) -> None:
        """Stop everything, at once. It may be called from anywhere, so it tells the listeners nothing."""
        if self.state >= RunState.SUSPENDING:
            return
        self.state = RunState.SETTLING if isinstance(ending, Ending) else RunState.SUSPENDING
        self._ending = ending
        self._working.cancel()
        self._stop_clocks()
        self._requests.close()
        self._replayer.close()
        self._dispatcher.stop()
        if isinstance(ending, Ending) and ending.by_the_script:
            self._session.close()
        else:
            self._session.cancel()

    def _stop_clocks(self) -> None:
        while self._clocks:
            self._clocks.pop().cancel()
        self._ledger.went_on()

    async def _suspend(self, suspension: Suspension, children: list[asyncio.Task[None]], deadline: float) -> None:
        journal = self._setup.journal
        assert journal is not None
        await self._wait_for(children, deadline)
        self._leave_behind(children)
        if self._files is not None:
            await self._files.finish()
        due_at = min((when for when in (suspension.until, self._deadline) if when is not None), default=None)
        last_event = self._events.record_last(SuspendedEvent, reason=suspension.reason, until=due_at or None)
        if journal.lease.lost:
            journal.abandon()
        else:
            await journal.suspend(due_at if due_at != 0 else time.time(), queued=suspension.reason == "drain")
        if journal.lease.lost:
            # As after a crash, whoever takes the run up goes on from what was committed.
            _log.warning("run %s stopped here, and will go on from the store: %s", self.id, journal.lease.lost)
            self.state = RunState.DONE
            self.on_settled(self)
        elif journal.failure is not None:
            self._set_result(Ending("error", journal.failure.message, journal.failure.code))
        else:
            self.state = RunState.DONE
            self._events.announce(last_event)
            self.on_settled(self)
        await self._wait_for([self._session.removed], deadline)
        if self._files is not None:
            await self._files.closing

    async def _wait_for(self, work: Sequence[asyncio.Future[None]], deadline: float) -> None:
        if work:
            await asyncio.wait(work, timeout=max(0, deadline - self._loop.time()))

    def _leave_behind(self, children: list[asyncio.Task[None]]) -> None:
        for task in children:
            if task.cancel():
                _log.warning("a child of run %s outlived dispose_grace_ms", self.id)

    async def _settle(self, ending: Ending, children: list[asyncio.Task[None]], deadline: float) -> None:
        """Store the ending, give up the lease, and only then tell anybody."""
        self._events.end_open_children(self._ledger.spent_before)
        journal = self._setup.journal
        if journal is not None and self._setup.continuing and not ending.by_the_script:
            # The replay may not have come as far as the attempt had.
            with suppress(WorkflowError), anyio.move_on_after(self._setup.limits.dispose_grace_ms / 1000):
                await journal.settle()
                self._totals.catch_up(await journal.call(journal.store.summary_so_far, self.id))
        if self._files is not None:
            await self._wait_for(children, deadline)
            await self._files.finish()
            self._changes = await self._files.changes()
        last_event = self._sum_up(ending)
        if journal is not None:
            grace = self._setup.limits.dispose_grace_ms / 1000
            await asyncio.wait([journal.finish(self._told, ending.value_json)], timeout=grace)
            # A result that could not be stored is still the caller's.
            if journal.failure is not None and journal.failure.code != ending.code:
                self._totals.warn(f"the end of the run was not stored: {journal.failure}")
            elif not journal.written:
                self._totals.warn("the end of the run is not stored yet: the run store is locked or slow")
        self._events.announce(last_event)
        self._set_result(ending)

    def _settle_at_once(self, ending: Ending) -> None:
        self._dispatcher.abandon_children()
        self._events.announce(self._sum_up(ending))
        self._set_result(ending)

    def _sum_up(self, ending: Ending) -> EndEvent:
        unused, new_calls = self._replayer.unused_replies(), self._dispatcher.recorder.new_calls
        unused_warning = unused_replies_warning(unused, new_calls, script_ended=ending.by_the_script)
        for warning in filter(None, [unused_warning, *self._ledger.overshoots()]):
            self._totals.warn(warning)
        self._told = self._summary(ending)
        return self._events.record_last(EndEvent, **dict(self._told))

    async def _clean_up(self, ending: Ending, children: list[asyncio.Task[None]], deadline: float) -> None:
        # If the script ended by itself nothing is running in its sandbox, so nobody need wait for the removal.
        await self._wait_for(children if ending.by_the_script else [*children, self._session.removed], deadline)
        self._leave_behind(children)
        if children and (summary := self._summary(ending)) != self._told:
            self._set_result(ending)
            if journal := self._setup.journal:
                await asyncio.wait([journal.amend(summary)], timeout=self._setup.limits.dispose_grace_ms / 1000)
        if self._files is not None:
            await self._files.closing

    def _summary(self, ending: Ending) -> RunSummary:
        return RunSummary(**ending.why(), **self._totals.summary(), **self._ledger.summary())

    def _set_result(self, ending: Ending) -> None:
        self.result = RunResult(value=ending.value, changes=self._changes, **dict(self._summary(ending)))
        self.state = RunState.DONE
        self.on_settled(self)

    def _finish_come_what_may(self, task: asyncio.Task[None]) -> None:
        """`_live` may have been cancelled by a closing loop, or met a fault of ours. Nobody may wait for ever."""
        if not task.cancelled() and (error := task.exception()):
            _log.error("run %s could not be settled in order", self.id, exc_info=error)
        if self.state is not RunState.DONE:
            self._end(self._ending)
            if self._setup.journal is not None:
                self._setup.journal.abandon()
            ending = self._ending if isinstance(self._ending, Ending) else _cancelled("it could not be suspended")
            self.result, self.state = RunResult(value=ending.value, **ending.why()), RunState.DONE
            self.on_settled(self)


def _cancelled(reason: str | None) -> Ending:
    return Ending("cancelled", cancelled_message(reason), ErrorCode.CANCELLED)
